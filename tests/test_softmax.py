"""`solve_softmax`, against Newton's method in float64 and against scikit-learn."""

import functools
import warnings

import jax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import entr, log_softmax, softmax
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.linear_model import LogisticRegression

import jaxdisc as jd
from jaxdisc._runtime import convert, costs
from jaxdisc._solvers import stages

from helpers import assert_close, coins, f32, f64, normal, pick, working
from oracles.l1 import check_l1
from oracles.softmax import check_softmax, softmax_optimum


def blobs(n, d, classes, seed=0):
    y = np.arange(n) % classes
    return f32(normal(seed, n, d) + 2 * normal(seed + 1, classes, d)[y] / np.sqrt(d)), y


def assert_optimal(result, x, y, cost=1.0, fit_intercept=True):
    assert result.status == jd.Status.CONVERGED
    check_softmax(
        working(x), y, working(cost * np.ones(len(y))), fit_intercept, jax.device_get(result)
    )


@pytest.mark.parametrize("load", [load_iris, load_wine])
@pytest.mark.parametrize("C", [1e-3, 1, 1e3])
def test_it_matches_scikit_learn_on_unscaled_data(load, C, rtol):
    x, y = load(return_X_y=True)
    result = jd.solve_softmax(x, y, C=C)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=1000)
    peer.fit(f64(working(x)), y, np.full(len(y), C))
    assert np.linalg.norm(result.plane.w - peer.coef_) <= rtol**0.5 * np.linalg.norm(peer.coef_)
    assert_optimal(result, x, y, C)


def test_the_gap_is_a_few_lines_of_numpy(rtol):
    x, y = load_digits(return_X_y=True)
    (w, b), q, objective, gap, *_ = jax.tree.map(f64, jd.solve_softmax(x, y, C=0.1))
    primal = np.sum(w * w) / 2 - 0.1 * log_softmax(x @ w.T + b, axis=1)[np.arange(len(y)), y].sum()
    r = 0.1 * ((y == np.arange(10)[:, None]) - q)
    dual = 0.1 * entr(q).sum() - np.sum((r @ (x - x.mean(axis=0))) ** 2) / 2
    assert np.abs(r.sum(axis=1)).max() < rtol * np.abs(r).sum() / 100
    assert_close(objective, primal, rtol / 10)
    assert primal - dual <= gap + rtol * primal / 20 <= 1.05 * rtol * primal


def test_sigmoids_are_not_a_softmax():
    y = np.arange(500) // 100
    x = 4 * y[:, None] + normal(0, 500, 1)
    scores = f64(jd.decision(jd.solve_softmax(x, y).plane, x))
    assert 0.08 < -log_softmax(scores, axis=0)[y, np.arange(500)].mean() < 0.16


@settings(max_examples=25)
@given(
    st.integers(0, 2**16),
    st.integers(2, 6),
    st.sampled_from([2, 7, 50]),
    st.integers(-4, 3),
    st.booleans(),
)
def test_random_problems(seed, classes, d, power, fit_intercept):
    (x, y), weight = blobs(30, d, classes, seed), f32(np.exp(normal(seed, 30)))
    x = f32(x * np.logspace(-1, 2, d) + 5)
    options = {"C": 10.0**power, "sample_weight": weight, "fit_intercept": fit_intercept}
    assert_optimal(
        jd.solve_softmax(x, y, **options), x, y, f32(10.0**power) * weight, fit_intercept
    )


@pytest.mark.parametrize("traced", [False, True])
def test_a_batch_with_a_class_that_a_fold_lacks(traced):
    (x, y), C = blobs(60, 5, 4), f32([[0.1], [10]])
    where = np.stack([coins(0, 60, p=0.8), y != 3, y == 0])
    x[0], where[:, 0] = np.nan, False
    run = functools.partial(jd.solve_softmax, n_classes=4)
    where = where if traced else where[:2]
    result = (jax.jit(run) if traced else run)(x, y, C=C, where=where)
    for i, j in np.ndindex(2, 2):
        assert_optimal(pick(result, (i, j)), x, y, C[i] * where[j])
    lacking = pick(result, (1, 1))
    assert lacking.plane.b[3] == -np.inf and not lacking.plane.w[3].any()
    assert jd.solve_softmax(x, y, C=10, where=where[1], init=lacking).steps <= 2
    assert_optimal(jd.solve_softmax(x, y, where=where[0], init=lacking), x, y, where[0])
    if traced:
        assert np.all(result.status[:, 2] == jd.Status.ONE_CLASS)
        assert np.isnan(result.plane.w[:, 2]).all()


@pytest.mark.parametrize(
    "form", ["sampled", "in turn", "shared", "matrix-free", "sparse", "sparse and wide"]
)
def test_each_form_of_the_hessian(form, monkeypatch):
    shapes = {"sampled": (9000, 60), "in turn": (9000, 61), "sparse and wide": (40, 90)}
    x, y = blobs(*shapes.get(form, (200, 30)), 5)
    x *= coins(1, *x.shape, p=0.2)
    monkeypatch.setattr(convert, "SMALL_MATRIX", 0)
    if form == "in turn":
        monkeypatch.setattr(costs, "hessians_at_once", lambda size: False)
    if form in ("shared", "matrix-free"):
        monkeypatch.setattr(costs, "own_hessians", lambda size: False)
    if form == "matrix-free":
        monkeypatch.setattr(costs, "LARGEST_SQUARE", 0)
    given = scipy.sparse.csr_array(x) if "sparse" in form else x
    assert_optimal(jd.solve_softmax(given, y), x, y)


@pytest.mark.parametrize("traced", [False, True])
def test_many_classes_start_with_one_hessian(traced):
    x, y = blobs(1200, 200, 8)
    assert stages.quick_stages(costs.Size.of(x)._replace(classes=8), 2, False)[0].shared
    where = np.stack([coins(0, 1200, p=0.1 + 0.1 * y), y != 3])
    run = functools.partial(jd.solve_softmax, n_classes=8)
    result = (jax.jit(run) if traced else run)(x, y, where=where)
    for i, mask in enumerate(where):
        assert_optimal(pick(result, i), x, y, mask)


def test_a_thousand_classes():
    x, y = blobs(2000, 20, 1000)
    result = jd.solve_softmax(x, y)
    (w, b), x = map(f64, result.plane), f64(x)
    r = (y == np.arange(1000)[:, None]) - softmax(w @ x.T + b[:, None], axis=0)
    assert result.status == jd.Status.CONVERGED
    assert np.linalg.norm(w - r @ (x - x.mean(axis=0))) < 0.015 * np.linalg.norm(w)


def test_w_is_zero_where_x_tells_nothing():
    result = jd.solve_softmax([[1], [1], [1], [1], [3], [3], [3], [3]], [0, 0, 1, 2] * 2)
    assert result.status == jd.Status.CONVERGED and not np.any(result.plane.w)
    assert_close(softmax(result.plane.b), [0.5, 0.25, 0.25], 1e-3)


@pytest.mark.parametrize(
    ("n", "d", "unit", "mode"),
    [(80, 3, 1e4, jax.jacfwd), (20, 30, 1, jax.grad)],
    ids=["tall and large", "wide"],
)
def test_derivatives_match_finite_differences(n, d, unit, mode):
    (x, y), weight = blobs(n, d, 3), f32(1 + coins(0, n))
    x, dx, dweight = f32(unit * x), f32(unit * normal(3, n, d)), normal(4, n)
    mix = f32(normal(5, 3, d + 1) * np.r_[np.full(d, unit), 1])

    def ours(t):
        result = jd.solve_softmax(
            x + t[0] * dx, y, C=2 + t[1], sample_weight=weight + t[2] * dweight
        )
        return (mix * jd.to_augmented(result.plane)).sum() + result.objective

    def reference(t):
        cost = (2 + t[1]) * (weight + t[2] * f64(dweight))
        w, b, objective = softmax_optimum(x + t[0] * f64(dx), y, cost, 3, True)
        return np.sum(mix * np.c_[w, b]) + objective

    expected = [(reference(t) - reference(-t)) / 2e-5 for t in 1e-5 * np.eye(3)]
    assert_close(jax.jit(mode(ours))(np.zeros(3, "f")), expected, 2e-3)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, -1], {}, "integers from 0 up, but holds -1"),
        ([0, 1, 1.5], {}, "but holds 1.5"),
        ([0, 1, np.nan], {}, "but holds nan"),
        ([0, 1, 2], {"n_classes": 2}, "from 0 to 1, but holds 2"),
        ([2, 2, 2], {}, "only one class"),
        ([0, 1, 10**9], {}, "number the classes from 0"),
        ([0, 1, 2], {"init": (np.zeros((2, 1)), 0)}, "a plane for each of 3 classes"),
    ],
)
def test_bad_input_names_its_cause(y, options, message):
    with pytest.raises(ValueError, match=message):
        jd.solve_softmax([[0], [1], [2]], y, **options)


@pytest.mark.parametrize("y", [[0, 0, 1, 1], [1, 1, 2, 2], [0, 1, 2, 2]])
def test_l1_reads_a_gap_that_float32_loses_between_any_classes(y):
    x = np.array([[0], [1e9], [1e9 + 1], [2e9]])
    with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
        result = jd.solve_softmax(x, y, l1_ratio=0.75)
    check_l1(x, np.array(y), np.ones(4), "softmax", 0.75, True, result)


@pytest.mark.parametrize("filler", [-1, 9, 255, np.nan])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_filler_label_is_no_class(filler, fit_intercept):
    (x, y), where = blobs(300, 3, 3), np.arange(300) > 1
    result = jd.solve_softmax(
        x, np.where(where, y, filler), where=where, fit_intercept=fit_intercept
    )
    assert result.plane.w.shape == (3, 3)
    assert_optimal(result, x, y, where, fit_intercept)


def test_traced_labels_need_a_count():
    with pytest.raises(TypeError, match="pass n_classes"):
        jax.eval_shape(jd.solve_softmax, *blobs(9, 2, 3))
