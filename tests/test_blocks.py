"""Jobs large enough to go through rows in blocks, with a row count that no block size divides."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logsumexp
from sklearn.metrics import roc_auc_score

import jaxdisc as jd

from helpers import (
    assert_close,
    coins,
    distances64,
    f32,
    f64,
    margin64,
    margin_loss64,
    normal,
    on_cpu,
    scores64,
    signs,
    spec,
    working_memory,
)

P, N, D = 512, 9001, 4
PLANES = normal(0, P, D), normal(1, P)
X, Y, KEPT = normal(2, N, D), f32(coins(3, N)), coins(4, N, p=0.8)
WEIGHT = f32(np.abs(normal(5, N)) * coins(6, N, p=0.9))
PADDED_X, PADDED_Y = np.where(KEPT[:, None], X, np.nan), np.where(KEPT, Y, 7)
MB = 2**20


def stacked(f):
    return f


def mapped(f):
    return lambda planes, *args, **options: jax.vmap(lambda p: f(p, *args, **options))(planes)


both_forms = pytest.mark.parametrize("form", [stacked, mapped])


def smooth_margin(plane, x, y, **options):
    return jd.smooth_margin(plane, x, y, temperature=0.5, **options)


def clearance(plane, x, y, **options):
    return jd.clearance(plane, x, **options)


def total(f):
    return lambda *args: f(*args).sum()


@on_cpu
@both_forms
def test_these_jobs_are_blocked(form):
    assert working_memory(form(jd.margin), PLANES, X, Y) < 4 * P * N


@both_forms
def test_masked_reductions(form):
    gamma = (signs(Y) * distances64(PLANES, X))[:, KEPT]
    for f, expected, atol in [
        (jd.margin, gamma.min(-1), 0),
        (clearance, np.abs(gamma).min(-1), 1e-6),
        (smooth_margin, -0.5 * logsumexp(-gamma / 0.5, axis=-1), 0),
        (jd.accuracy, (gamma > 0).mean(-1), 0),
    ]:
        assert_close(form(f)(PLANES, PADDED_X, PADDED_Y, where=KEPT), expected, atol=atol)


@pytest.mark.parametrize("row", [0, 1, N // 2, N - 1])
def test_every_block_is_read(row):
    x = X.copy()
    x[row] = [100, -50, 20, 10]
    assert_close(jd.margin(PLANES, x, Y), margin64(PLANES, x, Y), atol=1e-5)
    x[row] = np.nan
    assert np.isnan(jd.margin(PLANES, x, Y)).all()


def test_labels_and_masks_for_each_problem():
    planes = PLANES[0][:256], PLANES[1][:256]
    y, where = signs(coins(7, 256, N)), coins(8, 256, N)
    assert_close(jd.margin(planes, X, y, where=where), margin64(planes, X, y, where))
    y[3, -1], where[3, -1] = 0, True
    with pytest.raises(ValueError, match=r"problem 3 .*\(-1, 0, 1\)"):
        jd.margin(planes, X, y, where=where)


@both_forms
def test_margin_moves_with_its_nearest_row(form):
    def f(planes, x):
        return form(jd.margin)(planes, x, PADDED_Y, where=KEPT).sum()

    w, gamma = f64(PLANES[0]), np.where(KEPT, signs(Y) * distances64(PLANES, X), np.inf)
    row, length = gamma.argmin(-1), np.linalg.norm(w, axis=-1, keepdims=True)
    slope = signs(Y)[row, None] / length
    dw, dx = slope * X[row] - gamma.min(-1, keepdims=True) * w / length**2, np.zeros((N, D))
    np.add.at(dx, row, slope * w)
    grads = jax.jit(jax.grad(f, (0, 1)))(PLANES, PADDED_X)
    assert_close(grads, ((dw, slope[:, 0]), dx), atol=1e-5)


@both_forms
@pytest.mark.parametrize("masked", [False, True])
def test_loss_and_its_gradients(form, masked, x64):
    planes, kept = tuple(map(f64, PLANES)), KEPT if masked else np.ones(N, bool)

    def f(planes, x, weight):
        options = {"sample_weight": weight, "where": kept} if masked else {}
        values = form(jd.margin_loss)(planes, x, np.where(kept, Y, 7), **options)
        return values.sum(), values

    s, m = f64(WEIGHT) * kept if masked else np.ones(N), signs(Y) * scores64(planes, X)
    means = margin_loss64(planes, X, Y, weight=s)
    df = -signs(Y) * expit(-m) * s / s.sum()
    ds = masked * kept * (np.logaddexp(0, -m) - means[:, None]).sum(0) / s.sum()
    grad = jax.jit(jax.grad(f, (0, 1, 2), has_aux=True))
    actual = grad(planes, np.where(kept[:, None], f64(X), np.nan), f64(WEIGHT))
    expected = ((df @ X, df.sum(-1)), df.T @ planes[0], ds), means
    assert_close(actual, expected, rtol=1e-10, atol=1e-13)


def test_forward_mode_through_blocks():
    def f(x):
        return jd.margin_loss(PLANES, x, Y)

    dx, m = normal(9, N, D), signs(Y) * scores64(PLANES, X)
    expected = np.mean(-signs(Y) * expit(-m) * (f64(PLANES[0]) @ dx.T), axis=-1)
    assert_close(jax.jit(lambda x: jax.jvp(f, (x,), (dx,))[1])(X), expected, atol=1e-7)


def test_one_plane_against_a_large_x():
    x, y, plane = normal(0, 2**16 + 1, 64), f32(coins(1, 2**16 + 1)), (normal(2, 64), f32(0.3))
    assert_close(jd.margin(plane, x, y), margin64(plane, x, y))
    df = -signs(y) * expit(-signs(y) * scores64(plane, x)) / len(x)
    actual = jax.jit(jax.value_and_grad(jd.margin_loss, (0, 1)))(plane, x, y)
    assert_close(actual[0], margin_loss64(plane, x, y))
    assert_close(actual[1][0], (df @ x, df.sum()), atol=1e-6)
    assert_close(actual[1][1], np.outer(df, plane[0]), rtol=1e-4, atol=1e-12)


def test_accuracy_counts_past_the_integers_of_float32():
    n = 2**24 + 2**22

    @jax.jit
    def accuracy(w):
        return jd.accuracy((w, 0.0), jnp.ones((n, 1)), jnp.arange(n) >= 2**20)

    assert_close(accuracy(f32([1])), 1 - 2**20 / n, rtol=1e-6)


def job(n):
    return (spec(4096, 128), spec(4096)), spec(n, 128), spec(n)


@on_cpu
@both_forms
@pytest.mark.parametrize("gradient", [False, True])
def test_memory_of_margin_does_not_grow_with_rows(form, gradient):
    f = jax.grad(total(form(jd.margin))) if gradient else form(jd.margin)
    small, large = (working_memory(f, *job(n)) for n in (100_000, 1_000_000))
    assert max(small, large) <= 64 * MB
    assert large <= 1.02 * small


@on_cpu
@both_forms
@pytest.mark.parametrize("f", [clearance, jd.accuracy, smooth_margin, jd.margin_loss])
def test_memory_of_the_other_reductions(form, f):
    def masked(planes, x, y, where):
        return form(f)(planes, x, y, where=where).sum()

    measured = masked if f is jd.accuracy else jax.value_and_grad(masked)
    assert working_memory(measured, *job(1_000_000), spec(1_000_000, dtype=bool)) <= 64 * MB


@on_cpu
def test_memory_of_a_gradient_for_each_plane():
    assert working_memory(mapped(jax.grad(jd.margin_loss)), *job(1_000_000)) <= 64 * MB


def descend(plane, x, y):
    gradient = jax.grad(lambda plane: jd.margin(plane, x, y) + jd.margin_loss(plane, x, y))
    return jax.lax.scan(lambda plane, _: (gradient(plane), None), plane, length=3)


NARROW_JOBS = {
    "margin": jd.margin,
    "gradients in a loop": descend,
    "decision": lambda plane, x, _: jd.decision(plane, x),
    "project": lambda plane, x, _: jd.project(plane, x),
    "auc": jd.auc,
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", NARROW_JOBS)
def test_narrow_x_is_never_widened_whole(name, dtype):
    x, y = spec(1_000_000, 64, dtype=dtype), spec(1_000_000)
    assert working_memory(NARROW_JOBS[name], (spec(64), spec()), x, y) <= 64 * MB


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8])
def test_narrow_x_gives_the_scores_and_gradients_of_its_values(dtype):
    x, y = (8 * normal(0, 2, 2**15 + 1, 64)).astype(dtype), coins(1, 2**15 + 1)
    planes, r = (normal(2, 3, 64), normal(3, 3)), normal(4, 3, *x.shape[:-1])
    scores, pull_back = jax.vjp(lambda planes: jd.decision(planes, x), planes)
    assert_close(scores.reshape(3, -1), scores64(planes, f32(x).reshape(-1, 64)), atol=1e-4)
    assert_close(pull_back(r)[0], (np.tensordot(r, f64(x), 2), f64(r).sum((1, 2))), atol=1e-2)
    rows = x.reshape(-1, 64)[: len(y)]
    assert_close(
        jd.auc(planes, rows, y), [roc_auc_score(y, f) for f in scores64(planes, f32(rows))]
    )


@on_cpu
def test_the_gradient_of_a_margin_in_narrow_x_is_never_wide():
    gradient = jax.grad(total(jd.margin), 1)
    x = spec(1_000_000, 64, dtype=jnp.bfloat16)
    assert working_memory(gradient, (spec(8, 64), spec(8)), x, spec(1_000_000)) < 4 * x.size * 0.6

    x, y = np.ones((2**16 + 1, 64), jnp.bfloat16), np.ones(2**16 + 1)
    x[0, 0], x[40_000, 1], x[-1, 2] = 0.5, 0.25, 0
    expected = np.zeros(x.shape)
    expected[0, 0], expected[40_000, 1], expected[-1, 2] = 1, 1, 2
    actual = jax.jit(gradient)((np.eye(64, dtype=np.float32)[[0, 1, 2, 2]], 0.0), x, y)
    assert_close(f32(actual), expected)
