"""`offset` and `penalty_factor` in `solve` and `MarginClassifier`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCSR
from scipy.optimize import minimize

import jaxdisc as jd
from jaxdisc import Status
from jaxdisc.sklearn import MarginClassifier

from closed_forms64 import assert_near
from helpers import all_nan, assert_close, coins, f32, f64, finite_differences, normal, signs
from oracles.regression import check_regression

X = normal(0, 120, 5)
Y, OFFSET = X[:, 0] - X[:, 1] + 2 * normal(1, 120) > 0, normal(2, 120)
FACTOR = f32([0, 2, 0.1, 0, 1])
SMOOTH = ["logistic", "squared_hinge", "smooth_hinge", "exponential", "squared"]


def assert_optimal(result, x, y, offset, factor, loss="logistic", ratio=None, C=1.0):
    assert result.status == Status.CONVERGED
    offset, cost = np.zeros(len(y)) + offset, np.zeros(len(y)) + C
    check_regression(x, y, cost, offset, factor, loss, ratio, jax.device_get(result))


@pytest.mark.parametrize("ratio", [None, 0.7])
@pytest.mark.parametrize("loss", SMOOTH)
@pytest.mark.parametrize("factor", [None, FACTOR, FACTOR + 0.01], ids=["none", "zeros", "positive"])
def test_each_loss_reaches_its_optimum(loss, ratio, factor, rtol):
    x = f64(X) if rtol < 1e-4 else X
    result = jd.solve(x, Y, loss=loss, C=0.1, l1_ratio=ratio, penalty_factor=factor, offset=OFFSET)
    assert_optimal(result, x, Y, OFFSET, factor, loss, ratio, 0.1)


def test_a_lasso_matches_a_bounded_quasi_newton_method():
    def value(v):
        f = f64(X) @ (v[:5] - v[5:10]) + v[10] + OFFSET
        return FACTOR @ (v[:5] + v[5:10]) + 0.1 * np.logaddexp(0, -signs(Y) * f).sum()

    bounds = [(0, None)] * 10 + [(None, None)]
    best = minimize(value, np.zeros(11), bounds=bounds, tol=1e-14)
    result = jd.solve(X, Y, C=0.1, l1_ratio=1, penalty_factor=FACTOR, offset=OFFSET)
    assert_near(result.plane.w, best.x[:5] - best.x[5:10], 1e-2)
    assert result.plane.w[4] == 0 and result.objective - result.gap <= best.fun * (1 + 1e-6)


@pytest.mark.parametrize("ratio", [None, 0.7])
@pytest.mark.parametrize("shape", [(9000, 70), (40, 300), (300, 2500)], ids=str)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_tall_wide_and_sparse_rows(shape, sparse, ratio):
    n, d = shape
    x = normal(3, n, d) * coins(4, n, d, p=0.05)
    x[:, 0], x[:, 7] = 40 + 10 * normal(5, n), coins(6, n)
    y, offset = (x[:, 0] - 40) / 10 + x[:, 1:4].sum(axis=1) + normal(7, n) > 0, normal(8, n)
    factor = np.where(np.isin(np.arange(d), [0, 7]), 0, 1 + np.arange(d) % 3)
    given = scipy.sparse.csr_array(x) if sparse else x
    result = jd.solve(given, y, l1_ratio=ratio, penalty_factor=factor, offset=offset)
    assert result.status == Status.CONVERGED
    # The optimality conditions, since the oracle would factor a square of the long side.
    w, b = map(f64, result.plane)
    r = signs(y) / (1 + np.exp(signs(y) * (f64(x) @ w + b + offset)))
    v, rho = r @ (x - x.mean(axis=0)) - (1 - (ratio or 0)) * factor * w, (ratio or 0) * factor
    missed = np.where(w == 0, np.maximum(np.abs(v) - rho, 0), v - rho * np.sign(w))
    assert np.linalg.norm(missed / np.linalg.norm(x - x.mean(0), axis=0).clip(1)) < 2e-2
    assert abs(r.sum()) < 1e-3 * np.abs(r).sum()


@pytest.mark.parametrize("ratio", [None, 0.7])
@pytest.mark.parametrize("traced", [False, True])
def test_under_jit_and_vmap(ratio, traced):
    def solve(x, offset, factor):
        factor = factor if traced else FACTOR
        return jd.solve(x, Y, l1_ratio=ratio, penalty_factor=factor, offset=offset)

    offsets = np.stack([OFFSET, 50 - OFFSET])
    results = jax.jit(jax.vmap(solve, (None, 0, None)))(X, offsets, FACTOR)
    for i, offset in enumerate(offsets):
        assert_optimal(
            jax.tree.map(lambda a, i=i: a[i], results), X, Y, offset, FACTOR, ratio=ratio
        )


def test_compiled_sparse_rows():
    x = normal(3, 2000, 600) * coins(4, 2000, 600, p=0.02)
    x[:, 5] = normal(5, 2000)
    y, factor = x[:, :9].sum(axis=1) + normal(6, 2000) > 0, f32(np.arange(600) != 5)
    solve = jax.jit(lambda x: jd.solve(x, y, penalty_factor=factor))
    assert_optimal(solve(BCSR.from_scipy_sparse(scipy.sparse.csr_array(x))), x, y, 0, factor)


@pytest.mark.parametrize("ratio", [None, 0.7])
@pytest.mark.parametrize("n", [120, 30_000])
@pytest.mark.parametrize("factor", [None, np.resize(FACTOR, 30)], ids=["none", "zeros"])
def test_a_batch_of_folds_offsets_and_values_of_c(ratio, n, factor):
    x, offsets, Cs = normal(0, n, 30), 3 + normal(1, 2, n), f32([0.01, 0.1, 1])
    y, kept = x[:, 0] + 3 * normal(2, n) > 0, coins(3, 2, n, p=0.9)
    options = {"offset": np.where(kept, offsets, np.nan), "where": kept, "penalty_factor": factor}
    results = jd.solve(x, y, C=Cs[:, None], l1_ratio=ratio, **options)
    for i, j in (0, 1), (2, 0):
        one = jax.tree.map(lambda a, i=i, j=j: a[i, j], results)
        assert_optimal(one, x, y, offsets[j], factor, ratio=ratio, C=Cs[i] * kept[j])


@settings(max_examples=20)
@given(st.sampled_from(SMOOTH), st.floats(-1e4, 1e4), st.integers(0, 99))
def test_a_constant_offset_only_moves_b(loss, shift, seed):
    x = normal(seed, 120, 5) + Y[:, None]
    plain, moved = (jd.solve(x, Y, loss=loss, offset=a) for a in (None, np.full(120, shift)))
    assert_near(moved.plane.w, plain.plane.w, 2e-2)
    assert_close(f64(moved.plane.b) + shift, plain.plane.b, atol=0.05)


@settings(max_examples=20)
@given(st.sampled_from(SMOOTH), st.integers(0, 99))
def test_a_factor_is_a_change_of_unit(loss, seed):
    unit = 10 ** f64(normal(seed, 5))
    scaled = jd.solve(X / unit, Y, loss=loss).objective
    assert_close(jd.solve(X, Y, loss=loss, penalty_factor=unit**2).objective, scaled, 2e-4)


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_factors_of_0_are_no_penalty(loss):
    expected = jd.solve(X, Y, loss=loss, C=np.inf, offset=OFFSET, penalty_factor=FACTOR)
    found = jd.solve(X, Y, loss=loss, penalty_factor=np.zeros(5), offset=OFFSET)
    assert_optimal(expected, X, Y, OFFSET, np.zeros(5), loss)
    assert_near(found.plane.w, expected.plane.w, 2e-2)


def test_an_offset_that_separates_leaves_an_optimum():
    offset = 3 * signs(Y)
    assert_optimal(jd.solve(X, Y, C=np.inf, offset=offset), X, Y, offset, np.zeros(5))


def test_an_offset_that_clears_a_hinge_gives_the_middle_b():
    result = jd.solve(X, Y, loss="squared_hinge", offset=np.where(Y, 9, -3))
    assert (result.status, result.objective) == (Status.CONVERGED, 0)
    assert_close(result.plane, (np.zeros(5), -3))


@pytest.mark.parametrize("ratio", [None, 0.5])
def test_dependent_free_columns_get_the_least_w(ratio):
    levels = np.arange(120)[:, None] % 3 == np.arange(3)
    x, factor = f32(np.c_[X, levels, np.ones(120)]), [1] * 5 + [0] * 4
    result = jd.solve(x, Y, l1_ratio=ratio, penalty_factor=factor)
    assert_optimal(result, x, Y, 0, factor, ratio=ratio)
    assert abs(result.plane.w[5:8].sum()) < 1e-6 and result.plane.w[8] == 0


@pytest.mark.parametrize("ratio", [None, 1.0])
@pytest.mark.parametrize("loss", ["logistic", "exponential"])
@pytest.mark.parametrize("isolated", [Y, Y & (X[:, 2] > 1)], ids=["complete", "quasi-complete"])
def test_a_free_column_that_isolates_a_class_leaves_no_optimum(isolated, loss, ratio):
    options = {"loss": loss, "l1_ratio": ratio, "penalty_factor": [1] * 5 + [0]}
    with pytest.warns(jd.ConvergenceWarning, match="UNBOUNDED.*penalty_factor"):
        assert jd.solve(np.c_[X, isolated], Y, **options).status == Status.UNBOUNDED


@pytest.mark.parametrize("ratio", [None, 1.0])
@pytest.mark.parametrize("loss", ["squared_hinge", "smooth_hinge"])
@pytest.mark.parametrize("isolated", [X[:, 0] > 0, Y], ids=["complete", "quasi-complete"])
def test_a_hinge_converges_where_free_columns_leave_it_flat(isolated, loss, ratio):
    x, factor = f32(np.c_[X, isolated & (X[:, 2] > 1)]), [0, 1, 1, 1, 1, 0]
    result = jd.solve(x, isolated, loss=loss, l1_ratio=ratio, penalty_factor=factor)
    assert result.status == Status.CONVERGED
    assert np.abs(result.plane.w).max() < 1e3
    if isolated is not Y:
        assert result.objective == 0 and not result.plane.w[1:5].any()
        assert jd.functional_margins(result.plane, x, isolated).min() >= 1


@pytest.mark.parametrize("ratio", [None, 1.0])
@pytest.mark.parametrize(("alone", "others"), [(1, 5), (2, 9), (5, 40)])
def test_free_rows_on_the_straight_part_of_a_hinge_take_a_finite_step(alone, others, ratio):
    x, y = [[0]] * alone + [[1]] * (others + 1), [0] * (alone + 1) + [1] * others
    result = jd.solve(x, y, loss="smooth_hinge", l1_ratio=ratio, penalty_factor=[0])
    assert result.status == Status.CONVERGED and result.plane.w[0] < 100
    assert_close(result.objective, 1.5 - 0.5 / others, 1e-4)


@pytest.mark.parametrize("ratio", [None, 1.0])
def test_free_columns_that_fit_the_labels_exactly_converge(ratio):
    x = [[0, 3], [1, 1], [0, 2], [1, 7]]
    result = jd.solve(x, [0, 1, 0, 1], loss="squared", l1_ratio=ratio, penalty_factor=[0, 1])
    assert (result.status, result.objective) == (Status.CONVERGED, 0)
    assert_close(result.plane, ([2, 0], -1))


@pytest.mark.parametrize("ratio", [None, 0.5])
def test_derivatives(ratio, x64):
    mix = f64(normal(9, 5))

    def output(x, factor, offset, C, weight, rho):
        terms = {"penalty_factor": factor, "offset": offset, "sample_weight": weight}
        result = jd.solve(x, Y[:40], C=C, l1_ratio=ratio and rho, rtol=1e-14, **terms)
        return jnp.vdot(result.plane.w, mix) + result.plane.b + result.objective

    weight = f64(np.arange(40) % 4)
    at = f64(X[:40]), f64(FACTOR), f64(OFFSET[:40]), f64(0.3), weight, f64(0.5)
    gradient = jax.jit(jax.grad(output, range(6)))(*at)
    for i, found in enumerate(gradient):  # One-sided, since a factor and a weight may be 0.
        way = np.abs(f64(normal(i, *at[i].shape)))
        values = [output(*at[:i], at[i] + t * way, *at[i + 1 :]) for t in (0, 1e-4, 2e-4)]
        expected = (4 * values[1] - 3 * values[0] - values[2]) / 2e-4
        assert_close(np.sum(found * way), expected, 1e-4, 1e-6)


def test_the_derivative_in_an_offset_alone(x64):
    def b(offset):
        return jd.solve(
            f64(X[:30]), Y[:30], loss="squared_hinge", offset=offset, rtol=1e-14
        ).plane.b

    (expected,) = finite_differences(b, f64(OFFSET[:30]))
    assert_close(jax.jit(jax.jacfwd(b))(f64(OFFSET[:30])), expected, 1e-4, 1e-7)


BAD = [
    ({"penalty_factor": [1, -1, 1, 1, 1]}, "penalty_factor must be .* -1 for column 1"),
    ({"penalty_factor": [1, 1, np.nan, 1, 1]}, "penalty_factor must be .* nan for column 2"),
    ({"penalty_factor": [1, 1]}, r"penalty_factor has shape \(2,\)"),
    ({"penalty_factor": 1.0}, r"penalty_factor has shape \(\)"),
    ({"penalty_factor": FACTOR, "loss": "hinge"}, "penalty_factor needs a smooth loss"),
    ({"offset": OFFSET, "loss": "hinge"}, "offset needs a smooth loss"),
    ({"offset": OFFSET[1:]}, r"offset has shape \(119,\)"),
    ({"offset": [OFFSET] * 2, "C": [1, 2, 3]}, r"offset has shape \(2, 120\)"),
    ({"offset": np.where(np.arange(120) == 7, np.inf, 0)}, "row 7 has offset inf"),
]


@pytest.mark.parametrize(("options", "message"), BAD)
def test_bad_values_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jd.solve(X, Y, **options)


def test_bad_traced_values_get_a_status():
    x, good = normal(0, 120, 70), np.ones(70, np.float32)
    solve = jax.jit(
        jax.vmap(lambda f, o: jd.solve(x, Y, loss="squared", penalty_factor=f, offset=o))
    )
    result = solve(f32([good, -good, 0 * good, good]), f32([OFFSET] * 3 + [np.nan * OFFSET]))
    assert result.status.tolist() == [0, Status.BAD_C, Status.BAD_C, Status.NOT_FINITE]
    assert all_nan(result.plane.w[1:])


def test_the_estimator_takes_factors():
    frame = pd.DataFrame(f64(X), columns=list("abcde"))
    model = MarginClassifier(l1_ratio=0.7, penalty_factor=FACTOR.tolist()).fit(frame, Y)
    assert_near(model.coef_[0], jd.solve(X, Y, l1_ratio=0.7, penalty_factor=FACTOR).plane.w, 1e-2)
    with pytest.raises(ValueError, match="penalty_factor must be .*'b'"):
        MarginClassifier(penalty_factor=[0, -1, 0, 0, 0]).fit(frame, Y)
    with pytest.raises(ValueError, match="penalty_factor needs two classes"):
        model.fit(frame, np.arange(120) % 3)
    assert model.set_params(loss="squared").fit(frame, np.arange(120) % 3).coef_.shape == (3, 5)
