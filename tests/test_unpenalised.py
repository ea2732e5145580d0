"""C = inf, and the squared loss."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import RidgeClassifier
from test_softmax import blobs

import jaxdisc as jd
from jaxdisc._runtime import convert, numpy_backend

from helpers import (
    assert_close,
    coins,
    column,
    f32,
    f64,
    logistic_optimum,
    normal,
    on_cpu,
    overlapping,
    pick,
    separable,
    signs,
    unscaled,
    working,
)
from oracles.softmax import softmax_optimum

ridge = functools.partial(jd.solve, loss=jd.losses.squared)


def assert_near(result, w, b, rtol):
    assert np.all(result.status == jd.Status.CONVERGED)
    assert np.linalg.norm(f64(result.plane.w) - w) <= rtol**0.5 * np.linalg.norm(w)
    assert_close(result.plane.b, b, 3 * rtol**0.5, atol=rtol**0.5)


def test_no_penalty(rtol):
    x, y = [[0]] * 10 + [[1]] * 10, [1] * 2 + [0] * 8 + [1] * 7 + [0] * 3
    result = jd.solve(x, y, C=np.inf)
    assert_near(result, [np.log(28 / 3)], np.log(1 / 4), rtol)
    least = -(2 * np.log(0.2) + 8 * np.log(0.8) + 7 * np.log(0.7) + 3 * np.log(0.3))
    assert_close(result.objective, least, rtol)
    assert_close(result.dual, [0.8] * 2 + [0.2] * 8 + [0.3] * 7 + [0.7] * 3, rtol**0.5)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_unscaled_weighted_data(fit_intercept, rtol):
    (x, y), weight = overlapping(400, 8), f32(np.exp(normal(1, 400)))
    x = unscaled(x)
    result = jd.solve(working(x), y, C=np.inf, sample_weight=weight, fit_intercept=fit_intercept)
    assert_near(result, *logistic_optimum(x, y, weight=weight, fit_intercept=fit_intercept), rtol)


def test_it_gives_the_least_w(rtol):
    x, y = overlapping(200, 3)
    w, b = logistic_optimum(x, y)
    result = jd.solve(working(np.c_[x, 2 * x[:, 0], np.full(200, 7)]), y, C=np.inf)
    assert_near(result, [w[0] / 5, w[1], w[2], 2 * w[0] / 5, 0], b, rtol)


def with_a_pure_level():
    x, y = overlapping(300, 4)
    return np.c_[unscaled(x), (y > 0) & (np.arange(300) < 9)], y


UNBOUNDED = {
    "two points": lambda: (column([-1, 1]), [-1, 1]),
    "a tie": lambda: (column([0, 0, 1]), [0, 1, 1]),
    "separable": lambda: separable(300, 5, gap=0.0),
    "a pure level": with_a_pure_level,
    "breast cancer": lambda: load_breast_cancer(return_X_y=True),
    "iris": lambda: load_iris(return_X_y=True),
}


@pytest.mark.parametrize("name", UNBOUNDED)
def test_no_optimum(name, rtol):
    solver = jd.solve_softmax if name == "iris" else jd.solve
    x, y = UNBOUNDED[name]()
    with pytest.warns(jd.ConvergenceWarning, match="finite C, or use max_margin"):
        result = solver(working(x), y, C=np.inf)
    assert result.status == jd.Status.UNBOUNDED and np.isfinite(result.plane.w).all()


@pytest.mark.parametrize("overlap", [1e-1, 1e-3])
def test_a_slight_overlap_has_an_optimum(overlap, rtol):
    x, y = working([[-1], [0], [overlap], [1]]), [0, 1, 0, 1]
    assert_near(jd.solve(x, y, C=np.inf), *logistic_optimum(x, y), rtol)


def test_a_softmax_with_no_penalty(rtol):
    x, y = blobs(200, 3, 4)
    w, b, least = softmax_optimum(f64(x), y, np.ones(200), 4, True, penalty=0.0)
    result = jd.solve_softmax(working(x), y, C=np.inf)
    assert_near(result, w, b, rtol)
    assert_close(result.objective, least, rtol)


def test_a_batch_may_mix_finite_and_infinite_c():
    (x, y), where = overlapping(100, 3), coins(0, 2, 100, p=0.7)
    result = jd.solve(x, y, C=[[1], [np.inf]], where=where, init=(np.ones(3), 0))
    for (i, C), j in zip(enumerate([1, None]), [0, 1], strict=True):
        assert_near(pick(result, (i, j)), *logistic_optimum(x, y, C=C, weight=where[j]), 1e-4)


def test_the_gradient_with_no_penalty():
    (x, y), dx, dweight = overlapping(60, 3), normal(3, 60, 3), normal(4, 60)
    labels = np.stack([y, x[:, 0] > 0])

    def ours(t):
        result = jd.solve(x + t[0] * dx, labels, C=np.inf, sample_weight=1 + t[1] * dweight)
        return result.plane.w[0].sum() + result.plane.b[0], result.status

    def reference(t):
        return sum(
            map(np.sum, logistic_optimum(x + t[0] * f64(dx), y, weight=1 + t[1] * f64(dweight)))
        )

    gradient, status = jax.jit(jax.grad(ours, has_aux=True))(np.zeros(2, "f"))
    assert list(status) == [jd.Status.CONVERGED, jd.Status.UNBOUNDED]
    assert_close(gradient, [(reference(t) - reference(-t)) / 2e-4 for t in 1e-4 * np.eye(2)], 2e-3)


def test_dependent_columns_have_a_derivative_only_in_the_weights():
    x, y = overlapping(40, 1)

    def slope(t, weight):
        both = jax.numpy.concatenate([x, t * x], axis=1)
        return ridge(both, y, C=np.inf, sample_weight=jax.numpy.ones(40).at[0].set(weight)).plane.w[
            0
        ]

    dt, dweight = jax.jit(jax.grad(slope, (0, 1)))(1.0, 1.0)
    low, high = (least_squares(x, y, np.inf, np.r_[s, np.ones(39)])[0][0] for s in (0.999, 1.001))
    assert np.isnan(dt)
    assert_close(dweight, (high - low) / 0.002 / 2, 2e-3)


def test_what_needs_a_penalty_is_refused():
    x, y = overlapping(30, 4)
    with pytest.raises(ValueError, match="hard margin use max_margin"):
        jd.solve(x, y, C=np.inf, loss=jd.losses.hinge)
    with pytest.raises(ValueError, match="no more features than rows"):
        jd.solve(x[:3], [0, 1, 0], C=np.inf)
    with pytest.raises(ValueError, match="not finite"):
        jd.solve(np.where(x > 2, np.nan, x), y, C=np.inf)
    with pytest.raises(ValueError, match="needs room for a Hessian"):
        jd.solve(scipy.sparse.eye_array(4000, 3000), coins(0, 4000), C=np.inf)


def least_squares(x, y, C, weight=None):
    peer = RidgeClassifier(alpha=1 / (2 * C), solver="svd").fit(f64(x), y, weight)
    return peer.coef_.ravel(), peer.intercept_[0]


@pytest.mark.parametrize("C", [1e-4, 1, 1e3, np.inf])
@pytest.mark.parametrize("shape", [(200, 10), (20, 60)])
def test_the_squared_loss_is_the_ridge_classifier(shape, C, rtol):
    x, y = overlapping(*(shape if np.inf > C else (100, 4)))
    x, weight = unscaled(x), f32(1 + coins(0, len(x)))
    result = ridge(working(x), y, C=C, sample_weight=weight)
    assert_near(result, *least_squares(x, y, C, f64(weight)), rtol)
    if np.inf > C:
        alpha, x = f64(result.dual), f64(x) - f64(x).mean(axis=0)
        dual = (
            np.sum(alpha - alpha**2 / (4 * C * f64(weight)))
            - np.sum((alpha * signs(y) @ x) ** 2) / 2
        )
        assert float(result.objective) - dual <= float(result.gap + rtol * result.objective / 50)


def test_ridge_on_sparse_x(monkeypatch):
    monkeypatch.setattr(convert, "SMALL_MATRIX", 0)
    x, y = overlapping(40, 90)
    assert_near(
        ridge(scipy.sparse.csr_array(x * (x > 1)), y), *least_squares(x * (x > 1), y, 1), 1e-4
    )


@on_cpu
def test_labelings_share_one_factorisation(monkeypatch):
    factored, factor = [], numpy_backend._inverse_lower
    monkeypatch.setattr(
        numpy_backend, "_inverse_lower", lambda a: factored.append(a.shape) or factor(a)
    )
    x, y = normal(0, 300, 12), coins(1, 200, 300)
    result = ridge(x, y, C=[[0.1], [1]], where=np.arange(300) < 250)
    assert len(factored) == 1 and np.max(result.steps) <= 2
    assert_near(pick(result, (1, 150)), *least_squares(x[:250], y[150, :250], 1), 1e-4)


def test_the_gradient_of_a_ridge_head():
    (x, y), dx = overlapping(10, 25), normal(3, 10, 25)
    labels = np.stack([y, 1 - y])
    slope = jax.jit(jax.grad(lambda t: ridge(x + t * dx, labels).plane.w[0].sum()))(0.0)
    low, high = (least_squares(x + t * f64(dx), y, 1)[0].sum() for t in (-1e-5, 1e-5))
    assert_close(slope, (high - low) / 2e-5, 1e-3)


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
@pytest.mark.parametrize("n", [200, 20_000])
def test_a_sentinel_keeps_a_column_that_is_otherwise_rounding(n):
    # In float32 these ids have a few levels. Least squares can fit the sentinel's row with them.
    x, y = overlapping(n, 2)
    x = f32(np.c_[x, 5e8 + np.arange(n) % 500])
    x[0, 2] = 1e8
    w, b = map(f64, jd.solve(x, y, loss="squared", C=np.inf).plane)
    assert abs(x[0] @ w + b - (2 * y[0] - 1)) < 1e-2


@pytest.mark.filterwarnings("ignore:.*UNBOUNDED")
@pytest.mark.parametrize("solver", [jd.solve, jd.solve_softmax])
@pytest.mark.parametrize("sentinel", [-9999, 99_999_999])
@pytest.mark.parametrize("columns", [1, 2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_a_far_row_that_a_column_isolates_leaves_no_optimum(solver, sentinel, columns, seed):
    g = np.random.default_rng(seed)
    x = np.c_[np.ones(200), 1.7e12 + 1e8 * g.random(200), g.normal(size=(200, 2))]
    y = (x[:, 2] + g.logistic(size=200) > 0) * (1 + (solver is jd.solve_softmax) * (x[:, 3] > -0.3))
    y = np.where(g.random(200) < 0.2, g.permutation(y), y)
    x[0, :columns] = sentinel
    assert solver(x, y, C=np.inf).status == jd.Status.UNBOUNDED


@pytest.mark.filterwarnings("ignore:.*UNBOUNDED")
@pytest.mark.parametrize("seed", range(8))
def test_separable_rows_beside_far_ones_end_on_a_plane_that_separates(seed):
    g = np.random.default_rng(seed)
    x = g.normal(size=(160, 5))
    x[:3] *= 1e6
    y = x @ g.normal(size=5) > 0
    result = jd.solve(x, y, C=np.inf)
    assert result.status == jd.Status.UNBOUNDED
    assert np.array_equal(x @ np.asarray(result.plane.w, float) + float(result.plane.b) > 0, y)
