import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdisc as jd

from helpers import (
    LOSSES,
    assert_close,
    coins,
    f32,
    f64,
    finite_differences,
    margin_loss64,
    normal,
    objective64,
    scores64,
    signs,
)

pytestmark = pytest.mark.usefixtures("measured")

PLANE, X, Y = (normal(0, 3), f32(0.4)), normal(1, 6, 3), f32([0, 1, 1, 0, 1, 0])
WEIGHT = f32([1, 2, 0, 3, 1, 0.5])


@pytest.mark.parametrize("name", LOSSES)
def test_margin_loss_is_a_weighted_mean(name):
    value = jd.margin_loss(PLANE, X, Y, loss=getattr(jd.losses, name), sample_weight=WEIGHT)
    assert_close(value, margin_loss64(PLANE, X, Y, name, WEIGHT))


@pytest.mark.parametrize("scale", [1, 1e20, 1e-25])
def test_geometric_loss_ignores_the_scale_of_the_plane(scale):
    value = jd.margin_loss((f32(PLANE[0] * scale), f32(PLANE[1] * scale)), X, Y, geometric=True)
    assert_close(value, margin_loss64(PLANE, X, Y, geometric=True))


def test_objective_broadcasts_c_and_leaves_b_free():
    planes, C = (normal(2, 4, 3), f32([0, 1, 10, 100])), f32([[0], [0.1], [10]])
    value = jd.objective(planes, X, Y, C=C, sample_weight=WEIGHT)
    assert_close(value, objective64(planes, X, Y, C=f64(C), weight=WEIGHT))


def test_weights_are_repeats():
    repeats = [1, 2, 0, 1, 0, 2]
    repeated = jd.objective(PLANE, np.repeat(X, repeats, axis=0), np.repeat(Y, repeats))
    assert_close(jd.objective(PLANE, X, Y, sample_weight=repeats), repeated)


@pytest.mark.parametrize(
    ("f", "reference"), [(jd.margin_loss, margin_loss64), (jd.objective, objective64)]
)
def test_a_row_of_weight_zero_adds_nothing_but_keeps_its_derivative(f, reference):
    both = jax.jit(jax.value_and_grad(lambda p, s, x, y: f(p, x, y, sample_weight=s), (0, 1)))
    dw, db, ds = finite_differences(
        lambda w, b, s: reference((w, b), X, Y, weight=s), *PLANE, WEIGHT
    )
    expected = reference(PLANE, X, Y, weight=WEIGHT)
    assert_close(both(PLANE, WEIGHT, X, Y), (expected, ((dw, db), ds)), atol=1e-6)

    x, y = X.copy(), Y.copy()
    x[2], y[2], ds[2] = np.nan, 9, 0
    assert_close(both(PLANE, WEIGHT, x, y), (expected, ((dw, db), ds)), atol=1e-6)


def test_a_removed_row_may_overflow_the_loss():
    x = X.copy()
    x[2] = -1e3 * PLANE[0]

    def f(plane):
        return jd.margin_loss(plane, x, Y, loss=jd.losses.exponential, sample_weight=WEIGHT)

    def reference(w, b):
        return margin_loss64((w, b), X, Y, "exponential", WEIGHT)

    expected = reference(*PLANE), finite_differences(reference, *PLANE)
    assert_close(jax.jit(jax.value_and_grad(f))(PLANE), expected)


def test_a_mean_of_no_rows_is_nan():
    assert np.isnan(jd.margin_loss(PLANE, X, Y, sample_weight=0 * WEIGHT))


def test_a_loss_may_close_over_a_traced_value():
    def f(centre):
        return jd.margin_loss(PLANE, X, Y, loss=lambda m: (m - centre) ** 2)

    centres, m = f32([0, 1]), signs(Y) * scores64(PLANE, X)
    assert_close(jax.jit(jax.vmap(jax.grad(f)))(centres), 2 * (centres - m.mean()))


def test_a_loss_need_not_be_hashable():
    @dataclasses.dataclass
    class Scaled:
        scale: float

        def __call__(self, m):
            return self.scale * jd.losses.logistic(m)

    loss = Scaled(2.0)
    assert_close(jd.margin_loss(PLANE, X, Y, loss=loss), 2 * margin_loss64(PLANE, X, Y))
    loss.scale = 3.0
    assert_close(jd.margin_loss(PLANE, X, Y, loss=loss), 3 * margin_loss64(PLANE, X, Y))


def test_a_loss_that_swallows_nan_does_not_hide_it():
    x = X.copy()
    x[0] = np.nan
    assert np.isnan(jd.margin_loss(PLANE, x, Y, loss=lambda m: jnp.where(m < 0, 1.0, 0.0)))


def test_a_loss_must_be_elementwise():
    with pytest.raises(ValueError, match="elementwise"):
        jd.margin_loss(PLANE, X, Y, loss=jnp.mean)


def test_the_hessian_is_that_of_logistic_regression():
    a, p = np.c_[X, np.ones(6)], 1 / (1 + np.exp(scores64(PLANE, X)))
    hessian = jax.jit(jax.hessian(lambda v: jd.objective(jd.from_augmented(v), X, Y, C=2.0)))
    expected = np.diag([1, 1, 1, 0]) + 2 * (a.T * p * (1 - p)) @ a
    assert_close(hessian(np.append(*PLANE)), expected, atol=1e-6)


def test_labelings_may_share_their_weights():
    plane, x, y, weight = (normal(0, 2), 0.5), normal(1, 10, 2), coins(2, 3, 10), np.arange(10)
    expected = margin_loss64(plane, x, y, weight=weight)
    assert_close(jd.margin_loss(plane, x, y, sample_weight=weight), expected)
