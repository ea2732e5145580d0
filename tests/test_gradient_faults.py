"""A derivative at `CONVERGED` is right or NaN, and NaN reaches only what uses it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdisc as jd
from jaxdisc import Status, Verdict

from helpers import assert_close, f32, f64, normal, overlapping, signs, working
from oracles import exact

SHAPE = 300, 6


@functools.cache
def gradients(loss):
    """Return the gradient in x of `output · (w, b)` and the status, for a batch of problems."""

    def value(x, y, C, output):
        result = jd.solve(x, y, loss=getattr(jd.losses, loss), C=C)
        return jd.to_augmented(result.plane) @ output, result

    return jax.jit(jax.vmap(jax.grad(value, has_aux=True)))


def exact_hinge_gradient(x, y, C, output, start):
    """Differentiate the optimality conditions on the exact optimum's support points."""
    (n, d), sign, centre = x.shape, signs(y), np.median(f64(x), axis=0)
    w, _, alpha = exact.hinge_optimum(f64(x), sign, C, True, start)
    if not w.any():
        return np.zeros_like(f64(x))
    if not ((alpha > 0) & (alpha < C)).any():
        return np.outer(sign * alpha, output[:d])
    free, unit = (alpha > 0) & (alpha < C), np.r_[f64(x).std(axis=0), 1]
    a = (sign[:, None] * np.c_[f64(x) - centre, np.ones(n)] / unit[None])[free]
    system = np.block([[np.diag(np.r_[unit[:d] ** -2, 0]), a.T], [a, np.zeros((len(a),) * 2)]])
    right = np.r_[output[:d] - output[d] * centre, output[d]] / unit
    adjoint, pull = np.linalg.solve(system, np.r_[right, np.zeros(len(a))]), np.zeros(n)
    pull[free] = adjoint[d + 1 :]
    return sign[:, None] * (np.outer(alpha, adjoint[:d] / unit[:d]) - np.outer(pull, w))


HAZARDS = {
    "offset": lambda x: (x + 1000, 1.0),
    "small C": lambda x: (x, 1e-5),
    "tiny C": lambda x: (x, 1e-9),
    "dollars": lambda x: (x * np.r_[4e4, np.ones(5)][None] + np.r_[1e5, np.zeros(5)][None], 1.0),
}


def problems(hazard, count=24):
    drawn = [overlapping(*SHAPE, seed=10 * seed) for seed in range(count)]
    (x, C), y = zip(*(HAZARDS[hazard](x) for x, _ in drawn), strict=True), [y for _, y in drawn]
    return f32(x), f32(y), f32(C), normal(1, count, SHAPE[1] + 1) * f32([[1] * SHAPE[1] + [0]])


def assert_near(found, expected, rtol):
    assert np.linalg.norm(found - expected) <= rtol * np.linalg.norm(expected)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_float32_misjudges_no_support_point(hazard):
    x, y, C, output = problems(hazard)
    found, result = jax.device_get(gradients("hinge")(x, y, C, output))
    assert np.all(result.status == Status.CONVERGED)
    for k in range(len(x)):
        start = result.plane.w[k], result.plane.b[k], result.dual[k]
        expected = exact_hinge_gradient(x[k], y[k], float(C[k]), f64(output[k]), start)
        assert_near(found[k], expected, 1e-2)


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge"])
def test_smooth_gradients_in_float32_are_those_of_x64(loss):
    for hazard in HAZARDS:
        arguments = problems(hazard)
        found, result = gradients(loss)(*arguments)
        assert np.all(np.asarray(result.status) == Status.CONVERGED)
        with jax.enable_x64(True):
            expected = np.asarray(gradients(loss)(*map(f64, arguments))[0])
        for single, double in zip(np.asarray(found), expected, strict=True):
            assert_near(single, double, 1e-2)


def test_nearly_dependent_support_points(x64):
    """Features of rank 2 that were computed in float32 put many rows within 1e-7 of the margin."""
    x = np.maximum(normal(0, 40, 19, 2) @ normal(1, 40, 2, 3) + 1 + normal(2, 40, 1, 3) / 2, 0)
    x, y, step = (
        f64(x),
        signs(normal(3, 40, 19) + x[..., 0] > np.median(x[..., 0], 1)[:, None]),
        1e-10,
    )

    def total(scale, x, y):
        return jd.solve(scale * x, y, loss=jd.losses.hinge).plane.w.sum()

    slopes = jax.jit(jax.vmap(jax.grad(total), (None, 0, 0)))(1.0, x, y)
    for slope, x_k, y_k in zip(slopes, x, y, strict=True):
        # Scaling x by s is the same as scaling C by s², and w by 1/s.
        low, high = (
            exact.hinge_optimum(x_k, y_k, s * s, True).w.sum() / s for s in (1 - step, 1 + step)
        )
        assert_close(slope, (high - low) / (2 * step), 1e-3, 1e-4)


def test_a_linear_solve_that_gives_up_gives_nan(monkeypatch):
    x, y = overlapping(*SHAPE)
    monkeypatch.setattr("jaxdisc._solvers.preconditioners._LINEAR_STEPS", 0)
    slope, result = jax.grad(
        lambda C: ((result := jd.solve(x[:97], y[:97], C=C)).plane.w[0], result), has_aux=True
    )(1.0)
    assert result.status == Status.CONVERGED and np.isnan(slope)


@pytest.mark.parametrize("loss", ["logistic", "exponential"])
def test_a_row_far_in_the_tail_spoils_no_second_derivative(loss):
    def curvature(x, y):
        def w(C):
            return jd.solve(x, y, C=C, loss=getattr(jd.losses, loss)).plane.w[0]

        return jax.jit(jax.hessian(w))(1.0)

    x, y = f32([[-1], [1], [0.5], [-0.5], [1e5]]), f32([0, 1, 0, 1, 1])
    assert_close(curvature(x, y), curvature(x[:4], y[:4]), 1e-4)


def test_the_probabilities_of_a_masked_row_have_no_derivative():
    x, y, where = normal(0, 30, 2), np.arange(30) % 3, np.arange(30) != 3
    slopes = jax.jit(jax.jacfwd(lambda C: jd.solve_softmax(x, y, where=where, C=C).dual))(1.0)
    assert not slopes[:, 3].any() and slopes[:, 4].all()


def test_weights_that_would_make_b_jump_have_no_derivative():
    x, y = f32([[-3], [0], [1], [8]]), f32([-1, -1, 1, 1])

    def slope(C, weight):
        return jd.solve(x, y, loss=jd.losses.hinge, C=C, sample_weight=weight).plane.w[0]

    gradient = jax.jit(jax.grad(slope, (0, 1)))
    in_C, in_weight = gradient(f32(1e-3), f32(np.ones(4)))
    assert_close(in_C, 12.0)  # Every row is at its bound, so w = C Σyx.
    assert np.isnan(in_weight).all()
    assert np.isfinite(gradient(f32(1e-3), f32([1, 1, 1, 1.5]))[1]).all()


def test_an_unused_max_margin_adds_nothing_to_a_gradient():
    def total(x, used):
        result = jd.max_margin(x[:, None], [[0, 1, 1], [1, 0, 1], [1, 1, 1], [0, 2, 1]])
        used |= result.verdict == int(Verdict.SEPARABLE)
        return jnp.sum(jnp.where(used, result.lower, 0))

    gradient, x = jax.jit(jax.grad(total)), f32([0, 1, 2])
    assert_close(gradient(x, np.zeros(4, bool)), [-0.5, 0.5, 0], 0, 1e-4)
    for k in (1, 2, 3):
        assert np.isnan(gradient(x, np.arange(4) == k)).all()


@pytest.mark.parametrize(
    ("loss", "mode"), [("logistic", jax.grad), ("hinge", jax.grad), ("logistic", jax.jacfwd)]
)
def test_an_unused_bad_problem_adds_nothing_to_a_gradient(loss, mode):
    x, y = overlapping(20, 3)
    x[0] = np.nan
    y, where, C = np.tile(y, (7, 1)), np.tile(np.arange(20) > 0, (7, 1)), f32(np.ones(7))
    good = y.copy(), where.copy(), C.copy()
    y[1], y[2, 1], where[3], where[4, 0], C[5], C[6] = 1, 2, False, True, np.nan, -1

    def total(shared, y, where, C):
        result = jd.solve(
            shared[0], y, loss=getattr(jd.losses, loss), C=C, sample_weight=shared[1], where=where
        )
        values = result.plane.w.sum(axis=1) + result.plane.b + result.objective
        return jnp.sum(jnp.where(np.arange(7) == 0, values, 0))

    gradient, shared = jax.jit(mode(total)), (x, f32(np.ones(20)))
    expected = gradient(shared, *good)
    assert all(np.isfinite(a).all() and a.any() for a in expected)
    assert_close(gradient(shared, y, where, C), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("solver", ["hinge", "logistic", "max_margin"])
def test_few_shot_episodes_have_no_nan_gradient(solver):
    classes = np.arange(25) % 5
    x = np.maximum(normal(0, 200, 5, 64)[:, classes] + normal(1, 200, 25, 64), 0)
    x[100:] /= np.linalg.norm(x[100:], axis=2, keepdims=True)
    y = classes == np.arange(5)[:, None]

    def value(x):
        if solver == "max_margin":
            result = jd.max_margin(x, y)
        else:
            result = jd.solve(x, y, loss=getattr(jd.losses, solver))
        return jnp.sum(jd.decision(result.plane, x[:3] + 1) ** 2), result.status

    found, status = jax.jit(jax.vmap(jax.grad(value, has_aux=True)))(working(x))
    assert np.all(np.asarray(status) == Status.CONVERGED) and np.isfinite(found).all()
