"""`solve` on each form of the design: sparse, matrix-free, and in the basis of a Gram matrix.

Limits are lowered so that small data takes each form. `exact` shares no code with jaxdisc.
"""

import functools
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxdisc as jd
from jaxdisc._runtime import convert, costs

from helpers import assert_close, coins, f32, f64, normal, on_cpu, overlapping, pick, signs, working
from oracles import exact
from oracles.families import Problem
from oracles.hinge import check_solution


@pytest.fixture(autouse=True)
def stays_sparse(monkeypatch):
    monkeypatch.setattr(convert, "SMALL_MATRIX", 0)


def words(n, d, seed=0, share=0.1):
    """Return mostly zero x, whose columns range from common to rare, and noisy labels."""
    rng = np.random.default_rng(seed)
    x = rng.random((n, d)) * (rng.random((n, d)) < share * np.geomspace(4, 0.1, d))
    score = x @ rng.normal(size=d) + 0.3 * rng.normal(size=n)
    return f32(x), score > np.median(score)


def with_numbers(x, seed=0):
    """Return x with a column of years and one of dollars."""
    rng = np.random.default_rng(seed)
    return f32(np.c_[x, rng.integers(1990, 2020, len(x)), rng.lognormal(6, 1, len(x))])


def assert_proved(result, x, y, loss="logistic", C=1.0, where=True, fit_intercept=True):
    """Check the status, the gap and w against the reference solver."""
    assert result.status == jd.Status.CONVERGED
    x, ones = working(x), working(np.ones(len(x)))
    problem = Problem(x, signs(y), ones.astype(bool) & where, ones, working(C))
    check_solution(problem, jax.device_get(result), loss, fit_intercept)


def solve(x, y, loss="logistic", **options):
    return jd.solve(x, y, loss=getattr(jd.losses, loss), **options)


@pytest.mark.parametrize("loss", exact.LOSSES)
@pytest.mark.parametrize("shape", [(300, 40), (60, 200)], ids=["factored", "matrix-free"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_sparse_x_gives_the_optimum_of_its_dense_form(loss, shape, fit_intercept, rtol):
    x, y = words(*shape)
    result = solve(scipy.sparse.csr_array(working(x)), y, loss, fit_intercept=fit_intercept)
    assert_proved(result, x, y, loss, fit_intercept=fit_intercept)


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge", "hinge"])
@pytest.mark.parametrize("shape", [(300, 40), (60, 200)], ids=["factored", "matrix-free"])
def test_sparse_x_may_have_unscaled_columns(loss, shape):
    x, y = words(*shape)
    x = with_numbers(x)
    assert_proved(solve(scipy.sparse.csc_matrix(x), y, loss), x, y, loss)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
@pytest.mark.parametrize("shape", [(300, 40), (60, 200)], ids=["factored", "matrix-free"])
def test_a_sparse_batch_with_masks(loss, shape):
    (x, y), C = words(*shape), f32([[0.1], [10]])
    where = coins(1, 4, len(x), p=0.8)
    x[0, 0], where[:, 0] = np.nan, False
    result = solve(scipy.sparse.coo_array(x), y, loss, C=C, where=where)
    for i, j in np.ndindex(2, 4):
        assert_proved(pick(result, (i, j)), x, y, loss, C[i, 0], where[j])


@pytest.mark.parametrize(
    ("loss", "shape"), [("logistic", (60, 200)), ("hinge", (60, 200)), ("squared_hinge", (900, 20))]
)
def test_traced_sparse_x_and_the_derivative_in_c(loss, shape):
    x, y = words(*shape)

    def outputs(C, x):
        result = solve(x, y, loss, C=C)
        return (result.objective, result.plane.w), result

    run = jax.jit(jax.jacfwd(outputs, has_aux=True))
    (dobjective, dw), result = run(1.0, BCOO.fromdense(x, nse=np.count_nonzero(x) + 9))
    assert_proved(result, x, y, loss)
    m = signs(y) * (f64(x) @ f64(result.plane.w) + float(result.plane.b))
    assert_close(dobjective, exact.LOSSES[loss].value(m).sum(), rtol=2e-3)
    if loss == "hinge":  # Its support points are not known without a factorisation.
        assert np.isnan(dw).all()
        return
    low, high = (
        exact.smooth_optimum(f64(x), signs(y), np.full(len(x), C), loss, True).w
        for C in (1 - 1e-5, 1 + 1e-5)
    )
    assert np.linalg.norm(dw - (high - low) / 2e-5) < 2e-3 * np.linalg.norm(dw)


@on_cpu
def test_memory_follows_the_nonzeros():
    def peak(n):
        x = scipy.sparse.random_array((n, n), density=20 / n, format="csr", dtype="f", rng=0)
        tracemalloc.start()
        try:
            assert jd.solve(x, coins(0, n)).status == jd.Status.CONVERGED
            return tracemalloc.get_traced_memory()[1] / (8 * x.nnz)
        finally:
            tracemalloc.stop()

    assert max(peak(3000), peak(30_000)) < 5


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(costs, "LARGEST_SQUARE", 0)


@pytest.mark.parametrize("loss", exact.LOSSES)
@pytest.mark.parametrize("shape", [(200, 60), (70, 70), (50, 300)])
def test_dense_x_past_the_largest_square(loss, shape, no_room, rtol):
    x, y = overlapping(*shape)
    assert_proved(solve(working(x), y, loss), x, y, loss)


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge"])
def test_unscaled_columns_converge_with_no_hessian(loss, no_room):
    x, y = overlapping(120, 120)
    x = f32((x + 3) * np.logspace(-2, 3, 120))
    assert_proved(solve(x, y, loss), x, y, loss)


def gradient_error(x, y):
    """Return the relative error of the slope of Σw along a random change of x."""
    change, cost = normal(5, *x.shape), np.ones(len(x))
    slope = np.sum(f64(jax.jit(jax.grad(lambda x: jd.solve(x, y).plane.w.sum()))(x)) * change)
    low, high = (
        exact.smooth_optimum(f64(x) + t * f64(change), signs(y), cost, "logistic", True).w.sum()
        for t in (-1e-5, 1e-5)
    )
    return abs(slope / ((high - low) / 2e-5) - 1)


def test_the_gradient_with_no_hessian(no_room):
    assert gradient_error(*overlapping(80, 70)) < 2e-3


@pytest.mark.parametrize("traced", [False, True])
def test_a_hessian_finishes_what_matrix_free_steps_leave(traced, monkeypatch):
    monkeypatch.setattr(costs, "matrix_free_steps", lambda size: 10)
    (x, y), C = overlapping(90, 50), f32([1e-4, 1e4])
    run = functools.partial(solve, loss="squared_hinge")
    result = (jax.jit(run) if traced else run)(x, y, C=C)
    assert result.steps[0] < 10 < result.steps[1]
    for i in range(2):
        assert_proved(pick(result, i), x, y, "squared_hinge", C[i])


WIDE = {
    "plain": lambda x: x,
    "offset": lambda x: x + 1000,
    "one large column": lambda x: x * np.r_[1e4, np.ones(x.shape[1] - 1)],
    "copies": lambda x: x[np.arange(len(x)) // 2],
    "low rank": lambda x: x[:, :5] @ normal(3, 5, x.shape[1]),
    "timestamps": lambda x: x * np.r_[1e16, np.ones(x.shape[1] - 1)],
    "tiny": lambda x: x * 1e-12,
}


@pytest.mark.parametrize("kind", WIDE)
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_wide_data_in_the_basis_of_a_gram_matrix(kind, loss, rtol, monkeypatch):
    monkeypatch.setattr(costs, "_QUICK_QR", 0)
    x, y = overlapping(30, 400)
    x, where = working(WIDE[kind](x)), np.arange(30) > 2
    assert_proved(solve(x, y, loss, where=where), x, y, loss, where=where)


def test_the_gradient_after_a_gram_matrix(monkeypatch):
    monkeypatch.setattr(costs, "_QUICK_QR", 0)
    assert gradient_error(*overlapping(21, 150)) < 2e-3
