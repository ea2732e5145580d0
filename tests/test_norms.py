"""Distances in the norms 1, 2 and inf, and the accuracy that survives a change of some size."""

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxdisc as jd

from helpers import (
    assert_close,
    coins,
    column,
    f32,
    f64,
    finite_differences,
    normal,
    scores64,
    signs,
)

pytestmark = pytest.mark.usefixtures("measured")

PLANES, X, Y = (normal(0, 2, 3), normal(1, 2)), normal(2, 40, 3), coins(3, 40)
DUAL = {1: np.inf, 2: 2, np.inf: 1}
LINE = [1.0], 0.0


def margins64(planes, ord):
    return signs(Y) * scores64(planes, X) / np.linalg.norm(planes[0], DUAL[ord], -1, keepdims=True)


@pytest.mark.parametrize("ord", [1, np.inf])
def test_a_distance_is_the_least_change_that_reaches_the_plane(ord):
    w, b = f64(PLANES[0][0]), f64(PLANES[1][0])
    # The variables are the change, and bounds on its entries: one each, or one for all.
    bounds = np.eye(3) if ord == 1 else np.ones((3, 1))
    cost, within = (
        np.r_[0, 0, 0, bounds.max(0)],
        np.block([[s * np.eye(3), -bounds] for s in (1, -1)]),
    )
    reach = [np.r_[w, 0 * cost[3:]]], [-(w @ X[0] + b)]
    least = linprog(cost, within, np.zeros(6), *reach, bounds=(None, None)).fun
    for scale in (1, 1e-25, 1e20):
        assert_close(jd.distance((f32(scale * w), f32(scale * b)), X[0], ord=ord), least)


@pytest.mark.parametrize("ord", [1, np.inf])
def test_margins_divide_by_the_dual_norm(ord):
    def measure(planes):
        return (
            jd.signed_distance(planes, X, ord=ord),
            jd.geometric_margins(planes, X, Y, ord=ord),
            jd.margin(planes, X, Y, ord=ord),
            jd.clearance(planes, X, ord=ord),
            jax.grad(lambda planes: jd.margin(planes, X, Y, ord=ord).sum())(planes),
        )

    gamma = margins64(PLANES, ord)
    slope = finite_differences(lambda *p: margins64(p, ord).min(-1).sum(), *map(f64, PLANES))
    expected = signs(Y) * gamma, gamma, gamma.min(-1), np.abs(gamma).min(-1), slope
    assert_close(jax.jit(measure)(PLANES), expected, atol=1e-6)


@pytest.mark.parametrize("ord", DUAL)
def test_robust_accuracy_counts_the_margins_past_each_radius(ord):
    radii, kept = f32([0, 0.3, 1]), coins(4, 40)
    expected = (margins64(PLANES, ord)[:, kept] > radii[:, None, None]).mean(-1)

    def curve(radius):
        x = np.where(kept[:, None], X, np.nan)
        return jd.accuracy(PLANES, x, Y, where=kept, radius=radius, ord=ord)

    assert_close(curve(radii[:, None]), expected)
    assert_close(jax.vmap(curve)(radii), expected)


def test_a_margin_must_exceed_the_radius():
    x, y = column([0, 1, 2]), [0, 1, 1]
    assert jd.accuracy(LINE, x, y) == 1
    assert_close(jd.accuracy(LINE, x, y, radius=[0, 1, np.inf]), [2 / 3, 1 / 3, 0])


def test_robust_accuracy_is_undefined_without_a_plane_or_a_radius():
    accuracy = jax.jit(lambda w, radius: jd.accuracy((w, 1.0), [[1.0]], [1], radius=radius))
    assert_close(accuracy(column([0, 1, 1, 1]), f32([1, -1, np.nan, 1])), [np.nan] * 3 + [1])


def test_bad_norms_and_radii_are_named():
    for ord in (0, 3, "inf", None, [1, 2]):
        with pytest.raises(ValueError, match="ord must be 1, 2 or inf"):
            jd.margin(PLANES, X, Y, ord=ord)
    with pytest.raises(TypeError, match="static"):
        jax.jit(jd.distance)(PLANES, X, ord=1)
    with pytest.raises(ValueError, match="radius must be at least 0"):
        jd.accuracy(PLANES, X, Y, radius=-1)
    with pytest.raises(ValueError, match=r"radius has shape \(3,\)"):
        jd.accuracy(PLANES, X, Y, radius=[1, 2, 3])
