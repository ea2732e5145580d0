"""Sparse x in evaluation, `search` and `fit`, against float64 arithmetic on its dense form."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from scipy import sparse
from scipy.special import expit, logsumexp

import jaxdisc as jd
from jaxdisc import plot
from jaxdisc._inputs.data import as_data
from jaxdisc._runtime import convert, jax_sparse, numpy_sparse, plan
from jaxdisc._runtime.sparse import Sparse, to_scipy
from jaxdisc._solvers import design

from helpers import (
    all_nan,
    assert_close,
    assert_same,
    coins,
    compilations,
    distances64,
    f32,
    f64,
    finite_differences,
    logistic_optimum,
    margin64,
    margin_loss64,
    normal,
    objective64,
    on_cpu,
    scores64,
    signs,
    spec,
    working_memory,
)

N, D, P = 301, 24, 5
X = normal(0, N, D) * coins(1, N, D, p=0.15)
X[7], X[100:200] = normal(2, D), 0
X[-1], X[:, 0] = 0, 0
Y, KEPT, WEIGHT = f32(coins(3, N)), coins(4, N, p=0.8), np.abs(normal(5, N)) * coins(6, N, p=0.9)
PLANE, PLANES = (normal(7, D), f32(0.3)), (normal(8, P, D), normal(9, P))
SPOILED = np.where(~KEPT[:, None] & (np.arange(D) == 3), np.nan, X)
CSR = sparse.csr_array(X)


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    """Keep small x sparse, and cut it into blocks as a large one would be."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "SMALL_MATRIX", 0)
        patch.setattr(jax_sparse, "_FEWEST_ENTRIES", 1)
        patch.setattr(plan, "CPU", plan.CPU._replace(block=64 * P, sweep=64 * P))
        assert isinstance(convert.as_matrix(CSR), Sparse)
        yield


def untidy(x):
    """Return the entries of x in halves and in no order, with some zeros."""
    rows, columns = np.nonzero((x != 0) | coins(10, *x.shape, p=0.01))
    order = np.random.default_rng(0).permutation(2 * len(rows)) % len(rows)
    return x[rows, columns][order] / 2, np.c_[rows, columns][order]


def untidy_coo(x):
    values, index = untidy(x)
    return sparse.coo_array((values, tuple(index.T.astype(np.int64))), x.shape)


def untidy_csr(x):
    values, index = untidy(x)
    order = np.argsort(index[:, 0], kind="stable")
    starts = np.searchsorted(index[order, 0], np.arange(len(x) + 1))
    return sparse.csr_array((values[order], index[order, 1], starts), x.shape)


def untidy_bcoo(x):
    values, index = untidy(x)
    padded = np.r_[values, f32([9])], np.int32(np.r_[index, [x.shape]])
    return BCOO(jax.device_put(padded), shape=x.shape)


def bcsr(x):
    return BCSR.from_scipy_sparse(sparse.csr_array(x))


FORMS = [
    *(getattr(sparse, f"{name}_array") for name in ("csr", "csc", "bsr", "dok", "lil")),
    sparse.csr_matrix,
    untidy_coo,
    untidy_csr,
    untidy_bcoo,
    bcsr,
]


@pytest.mark.parametrize("form", FORMS)
def test_sparse_as_users_hold_it(form):
    assert_close(jd.decision(PLANES, form(X)), scores64(PLANES, X), atol=1e-6)


def test_the_callers_matrix_is_left_as_it_is():
    x = untidy_csr(X)
    before = x.data.copy(), x.indices.copy()
    jd.decision(PLANES, x)
    assert_same((x.data, x.indices), before)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_integer_and_bool_values(dtype):
    x = np.ceil(np.abs(X)).astype(dtype)
    assert_close(jd.decision(PLANES, sparse.csr_array(x)), scores64(PLANES, x), atol=1e-5)


@pytest.mark.parametrize("form", [untidy_bcoo, bcsr])
def test_traced_matrices(form):
    assert_close(jax.jit(jd.decision)(PLANES, form(X)), scores64(PLANES, X), atol=1e-6)


def test_vmap_over_matrices():
    both = np.stack([X, -X[::-1]])
    index = np.int32([np.argwhere(a) for a in both])
    x = BCOO(jax.device_put((np.stack([a[a != 0] for a in both]), index)), shape=both.shape)
    margins = jax.jit(jax.vmap(lambda x: jd.margin(PLANE, x, Y)))(x)
    assert_close(margins, [margin64(PLANE, a, Y) for a in both])
    with pytest.raises(ValueError, match=r"sparse x must have shape \[n, d\].*vmap"):
        jd.decision(PLANE, x)


def test_a_matrix_with_no_entries_and_a_single_point():
    assert_close(jd.decision(PLANE, sparse.csr_array((N, D))), np.full(N, 0.3))
    assert_close(jd.decision(PLANE, sparse.coo_array(X[7])), scores64(PLANE, X[7:8])[0])


def test_values_of_each_row():
    f, gamma = scores64(PLANE, X), distances64(PLANE, X)
    assert_same((jd.predict(PLANE, CSR), jd.side(PLANE, CSR)), (f > 0, np.sign(f)))
    assert_close(jd.distance(PLANE, CSR), np.abs(gamma), atol=1e-6)
    assert_close(jd.functional_margins(PLANE, CSR, Y), signs(Y) * f, atol=1e-6)
    assert_close(jd.geometric_margins(PLANE, CSR, Y), signs(Y) * gamma, atol=1e-6)


def test_reductions_skip_masked_rows():
    x, y = sparse.csr_array(SPOILED), np.where(KEPT, Y, 7)
    gamma = (signs(Y) * distances64(PLANES, X))[:, KEPT]
    assert_close(jd.clearance(PLANES, x, where=KEPT), np.abs(gamma).min(-1), atol=1e-6)
    assert_close(jd.accuracy(PLANES, x, y, where=KEPT), (gamma > 0).mean(-1))
    smooth = jd.smooth_margin(PLANES, x, y, temperature=0.5, where=KEPT)
    assert_close(smooth, -0.5 * logsumexp(-gamma / 0.5, axis=-1))
    assert all_nan(jd.accuracy(PLANES, x, Y, where=np.ones(N, bool)))


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.sampled_from([1, 2, 12, D]))
def test_every_row_counts_once_however_the_entries_lie(seed, length):
    rng, x = np.random.default_rng(seed), np.zeros((N, D), np.float32)
    rows = (rng.integers(N) + np.arange(min(960 // length, N))) % N
    x[rows, :length] = rng.normal(size=(len(rows), length))
    x[rng.integers(N, size=300), rng.integers(D, size=300)] = 1
    value = jd.margin_loss(PLANES, sparse.csr_array(x), Y)
    assert_close(value, margin_loss64(PLANES, x, Y))


def test_a_nan_in_the_plane_reaches_rows_that_lack_its_column():
    w = PLANES[0].copy()
    w[1, 0] = np.nan
    assert_close(jd.decision((w, PLANES[1]), CSR), scores64((w, PLANES[1]), X), atol=1e-6)


def test_gradients_of_the_objective():
    def total(planes, weight, C):
        x = sparse.csr_array(SPOILED)
        return jd.objective(planes, x, Y, C=C, sample_weight=weight, where=KEPT).sum()

    m, s = signs(Y) * scores64(PLANES, X), f64(WEIGHT) * KEPT
    df, terms = -2 * s * signs(Y) * expit(-m), np.logaddexp(0, -m).sum(0)
    expected = (PLANES[0] + df @ X, df.sum(-1)), 2 * KEPT * terms, s @ terms
    assert_close(jax.jit(jax.grad(total, (0, 1, 2)))(PLANES, WEIGHT, 2.0), expected, atol=1e-4)


def test_mapped_margins_move_with_their_nearest_rows():
    def margin(plane):
        return jd.margin(plane, sparse.csr_array(SPOILED), Y, where=KEPT)

    w, gamma = f64(PLANES[0]), np.where(KEPT, signs(Y) * distances64(PLANES, X), np.inf)
    row, length = gamma.argmin(-1), np.linalg.norm(w, axis=-1, keepdims=True)
    slope = signs(Y)[row, None] / length
    dw = slope * X[row] - gamma.min(-1, keepdims=True) * w / length**2
    actual = jax.jit(jax.vmap(jax.value_and_grad(margin)))(PLANES)
    assert_close(actual, (gamma.min(-1), (dw, slope[:, 0])), atol=1e-6)


@pytest.mark.parametrize("small", [0, 2**20])
def test_there_is_no_derivative_in_sparse_x(small, monkeypatch):
    monkeypatch.setattr(convert, "SMALL_MATRIX", small)
    x = untidy_bcoo(X)

    def loss(values):
        return jd.margin_loss(PLANE, BCOO((values, x.indices), shape=x.shape), Y)

    with pytest.raises(TypeError, match="no derivative in sparse x"):
        jax.eval_shape(jax.grad(loss), x.data)


@pytest.mark.parametrize("form", [sparse.csr_array, bcsr])
def test_functions_of_dense_rows_refuse(form, monkeypatch):
    monkeypatch.setattr(convert, "SMALL_MATRIX", 2**20)
    x = form(X)
    for name, call in {
        "project": lambda: jd.project(PLANE, x),
        "reflect": lambda: jd.reflect(PLANE, x),
        "augment": lambda: jd.augment(x),
        "a plot": lambda: plot.margins(PLANE, x, Y),
    }.items():
        with pytest.raises(TypeError, match=f"sparse, but {name} works with dense rows"):
            call()


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"x has shape \(301, 23\), but w has shape \(24,\)"):
        jd.margin(PLANE, CSR[:, 1:], Y)
    with pytest.raises(ValueError, match="x has no rows"):
        jd.fit(CSR[:0], Y[:0])
    with pytest.raises(TypeError, match="real numbers"):
        jd.decision(PLANE, CSR * 1j)


@pytest.mark.parametrize("mapped", [False, True])
@on_cpu
def test_many_planes_hold_no_array_of_all_rows_or_entries(mapped):
    planes, n, d, stored = 512, 200_000, 1000, 2_000_000

    def total(plane, values, index, y):
        def loss(plane):
            return jd.margin_loss(plane, BCOO((values, index), shape=(n, d)), y)

        return (jax.vmap(loss) if mapped else loss)(plane).sum()

    job = (spec(planes, d), spec(planes)), spec(stored), spec(stored, 2, dtype=np.int32), spec(n)
    assert working_memory(jax.grad(total), *job) < 4 * planes * n / 4


def test_a_stream_of_minibatches_is_gradient_descent_and_compiles_once():
    s = jd.search(optax.sgd(0.5))
    state, (w, b) = s.init(PLANE), map(f64, PLANE)
    batches = [normal(k, 64, D) * coins(k, 64, D, p=0.125) for k in range(12)]
    assert len({np.count_nonzero(x) for x in batches}) > 6
    with compilations() as compiled:
        for x in batches:
            state, _ = s.step(state, sparse.csr_array(x), Y[:64])
            df = -signs(Y[:64]) * expit(-signs(Y[:64]) * (x @ w + b)) / 64
            w, b = w - 0.5 * df @ x, b - 0.5 * df.sum()
    assert len(compiled) == 1
    assert_close(state.plane, (w, b), atol=1e-6)


def table(seed):
    """Return columns of all sizes, three of them far from 0, and labels that depend on them."""
    x = normal(seed, N, D) * coins(seed + 1, N, D, p=0.1)
    x[:, :3] = normal(seed + 2, N, 3)
    y = np.random.default_rng(seed).random(N) < expit(x @ normal(seed + 3, D))
    x[:, :3] += f32([1000, -3000, 20])
    x[5, 2] = 0
    return f32(x * np.logspace(-2, 4, D)), y


def test_fit_converges_on_unscaled_and_offset_columns():
    (x, y), folds = table(0), np.arange(N) % 3 != np.arange(3)[:, None]
    result = jd.fit(sparse.csr_array(x), y, C=10.0, where=folds)
    assert_same(result.status, np.full(3, jd.Status.CONVERGED))
    assert result.steps.max() < 200
    for fold, w, b in zip(folds, *result.plane, strict=True):
        best = objective64(logistic_optimum(x[fold], y[fold], C=10), x[fold], y[fold], C=10)
        assert_close(objective64((w, b), x[fold], y[fold], C=10), best, rtol=1e-4)

    x[~folds[0]] *= -5
    changed = jd.fit(sparse.csr_array(x), y, C=10.0, where=folds)
    if jax.default_backend() == "cpu":  # A GPU adds sparse products in no fixed order.
        assert_same(changed.plane.w[0], result.plane.w[0])
    x[4, 9] = np.inf
    with pytest.raises(ValueError, match=r"problem 0 .*x\[4, 9\] is not finite"):
        jd.fit(sparse.csr_array(x), y, C=10.0, where=folds)


def test_fit_separates_in_spite_of_an_outlier():
    x = table(4)[0]
    f = (x - np.median(x, axis=0)) @ (normal(0, D) / np.logspace(-2, 4, D) * (np.arange(D) != 2))
    y = f > 0
    row = np.argmax(np.abs(x[:, 10]) * ((x[:, 10] * normal(0, D)[10] > 0) == y))
    x[row, 10] *= 1e6
    result = jd.fit(sparse.csr_array(x), y)
    assert result.status == jd.Status.SEPARATED
    assert margin64(result.plane, x, y) > 0


def test_a_users_optimizer_steps_from_the_plane_between_the_means():
    x, y, options = X[KEPT], Y[KEPT], {"geometric": True, "rtol": 0, "max_steps": 1, "where": KEPT}
    negative, positive = (f64(x[y == k]).mean(axis=0) for k in (0, 1))
    w = (positive - negative) / np.linalg.norm(positive - negative)
    b = -w @ (positive + negative) / 2
    dw, db = finite_differences(lambda *plane: margin_loss64(plane, x, y, geometric=True), w, b)
    result = jd.fit(sparse.csr_array(SPOILED), Y, optimizer=optax.sgd(1.0), **options)
    assert_close(result.plane, (w - dw, b - db), atol=1e-6)


NOON = 1.7e9 + np.sort(np.r_[np.linspace(-40_000, 40_000, N - 2), 10.25, 10.5])
LATE = NOON > 1.7e9 + 10.3


@pytest.mark.parametrize(
    ("x", "where", "message"),
    [
        (np.c_[X, 1e9 + LATE], None, "column 24 of x runs from 1000000000.0 to 1000000001.0"),
        (np.c_[X, (1e9 + LATE) * KEPT], KEPT, "column 24 of x runs from"),
        (np.c_[X != 0, 2**60 + LATE], None, "column 24 of x runs from"),
        (1e-50 * f64(X), None, "column 1 of x runs from"),
        (np.c_[X, NOON * (np.arange(N) > 20)], None, "in column 24 of x the classes meet"),
    ],
)
def test_digits_lost_in_float32_are_refused_as_in_dense_x(x, where, message):
    errors = []
    for form in (np.asarray, sparse.csr_array):
        with pytest.raises(ValueError, match=message) as error:
            jd.fit(form(x), LATE, where=where)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_harmless_columns_pass_the_checks():
    x = np.c_[X, np.ones(N), 1e9 * KEPT, 1 - 2.0**-30 * Y]
    narrow = as_data(sparse.csr_array(x), LATE, None, None)[0]
    assert_same(to_scipy(narrow).toarray(), f32(x))


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["direct", "jit"])
def test_large_x_is_solved_in_its_own_dtype(fit_intercept, way, monkeypatch):
    monkeypatch.setattr(design, "COPIED", 0)
    monkeypatch.setattr(numpy_sparse, "_WIDENED_PART", 100)
    result = way(lambda x: jd.solve(x, Y, fit_intercept=fit_intercept))(
        BCSR.fromdense(X) if way is jax.jit else CSR
    )
    w = logistic_optimum(X, Y, C=1, fit_intercept=fit_intercept)[0]
    assert result.status == jd.Status.CONVERGED
    assert np.linalg.norm(f64(result.plane.w) - w) <= 1e-2 * np.linalg.norm(w)
