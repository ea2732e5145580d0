import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

import jaxdisc as jd

from helpers import (
    all_nan,
    assert_close,
    assert_same,
    coins,
    column,
    distances64,
    f32,
    f64,
    finite_differences,
    grid,
    grid_planes,
    margin64,
    normal,
    scores64,
    separable,
    signs,
)

pytestmark = pytest.mark.usefixtures("measured")

PLANE, X, Y = (normal(0, 3), f32(0.4)), normal(1, 6, 3), f32([0, 1, 1, 0, 1, 0])
LINE = [1.0], 0.0
LABELS = st.lists(st.booleans(), min_size=6, max_size=6).map(f32)


def clearance(plane, x, y, **options):
    return jd.clearance(plane, x, **options)


def smooth_margin(plane, x, y, **options):
    return jd.smooth_margin(plane, x, y, temperature=0.5, **options)


def geometric_loss(plane, x, y, **options):
    return jd.margin_loss(plane, x, y, geometric=True, **options)


METRIC = [jd.margin, clearance, smooth_margin, geometric_loss]
DIFFERENTIABLE = [*METRIC, jd.margin_loss, jd.objective]


def test_margin_is_signed_and_clearance_is_not():
    x, y = column([-1, 2]), [1, 1]
    assert jd.margin(LINE, x, y) == -1
    assert jd.clearance(LINE, x) == 1
    assert not jd.separates(LINE, x, y)


def test_clearance_of_one_point():
    assert_close(jd.clearance(([3.0, 4.0], -5.0), [3.0, 4.0]), 4)


@pytest.mark.parametrize(("label", "accuracy"), [(-1, 1), (1, 0)])
def test_a_point_on_the_plane_is_not_separated(label, accuracy):
    plane, x, y = (f32([1]), f32(-1)), column([1]), [label]
    assert jd.margin(plane, x, y) == 0
    assert not jd.separates(plane, x, y)
    assert jd.accuracy(plane, x, y) == accuracy
    assert_close(jax.grad(jd.margin)(plane, x, y), ([label], label))
    assert np.isfinite(np.append(*jax.grad(jd.clearance)(plane, x))).all()


@pytest.mark.parametrize(
    "y",
    [
        *(np.array([0, 1], t) for t in (int, np.uint8, np.uint64, bool, np.float16, np.float32)),
        *(np.array([-1, 1], t) for t in (np.int8, float)),
        np.array([[0], [1]]),
    ],
    ids=lambda y: f"{y.dtype}{y.tolist()}",
)
def test_every_form_of_labels_means_the_same(y):
    x = column([-2, 3])
    assert_close(jd.functional_margins(LINE, x, y), [2, 3])
    assert_close(jd.margin(LINE, x, y), 2)


@pytest.mark.parametrize("row", [0, 4097, 9999])
def test_a_nan_survives_every_reduction(row):
    y = f32(np.arange(10_000) % 2)
    x = column(signs(y) * np.linspace(1, 2, len(y)))
    assert jd.separates(LINE, x, y)
    x[row] = np.nan
    assert all_nan([f(LINE, x, y) for f in (*DIFFERENTIABLE, jd.accuracy)])
    assert not jd.separates(LINE, x, y)


@pytest.mark.parametrize("plane", [(f32([1, np.nan, 1]), f32(0)), (PLANE[0], f32(np.nan))])
def test_a_nan_plane_never_scores(plane):
    assert all_nan([f(plane, X, Y) for f in (*DIFFERENTIABLE, jd.accuracy)])
    assert not jd.separates(plane, X, Y)


def test_without_a_normal_only_scores_are_defined():
    flat = f32([0, 0, 0]), f32(2)
    assert all_nan([f(flat, X, Y) for f in (*METRIC, jd.geometric_margins)])
    assert not jd.separates(flat, X, np.ones_like(Y))
    assert_close(jd.functional_margins(flat, X, Y), 2 * signs(Y))
    assert jd.accuracy(flat, X, Y) == 0.5
    assert_close(jd.margin_loss(flat, X, Y), np.logaddexp(0, [-2, 2]).mean())


@pytest.mark.parametrize("f", DIFFERENTIABLE)
def test_gradients_match_finite_differences_and_padding_changes_nothing(f, x64):
    w, b, x = map(f64, (*PLANE, X))
    expected = finite_differences(lambda w, b, x: f((w, b), x, Y), w, b, x)

    def padded(w, b, x):
        return f((w, b), x, np.append(Y, [7, np.nan, -1]), where=np.arange(9) < 6)

    filler = np.full((3, 3), [[np.nan], [np.inf], [1e308]])
    value, grads = jax.jit(jax.value_and_grad(padded, (0, 1, 2)))(w, b, np.vstack([x, filler]))
    assert_close(value, f((w, b), x, Y), rtol=1e-14)
    expected[2] = np.vstack([expected[2], np.zeros((3, 3))])
    assert_close(grads, expected, rtol=1e-6, atol=1e-8)


def test_forward_mode_and_second_derivatives_of_margin(x64):
    w, b, x = map(f64, (*PLANE, X))
    slope = jax.jit(jax.jacfwd(lambda w: jd.margin((w, b), x, Y)))
    assert_close(slope(w), *finite_differences(lambda w: margin64((w, b), x, Y), w), rtol=1e-6)
    rows = [finite_differences(lambda w, k=k: f64(slope(w))[k], w)[0] for k in range(3)]
    assert_close(jax.jit(jax.jacrev(slope))(w), rows, rtol=1e-6)


def test_masks_and_labels_broadcast_with_planes():
    plane = normal(2, 4, 1, 3), normal(3, 4, 1)
    where = np.array([[1, 1, 1, 0, 0, 1], [0, 1, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0]], bool)
    y = f32(coins(4, 3, 6))
    distances = distances64(plane, X)
    gamma = np.where(where, signs(y) * distances, np.inf)[:, :2]
    right = (((distances > 0) == y) & where).sum(-1)[:, :2]
    for f, expected in {
        jd.margin: gamma.min(-1),
        clearance: np.abs(gamma).min(-1),
        smooth_margin: -0.5 * logsumexp(-gamma / 0.5, axis=-1),
        jd.accuracy: right / where[:2].sum(-1),
    }.items():
        assert_close(f(plane, X, y, where=where), np.c_[expected, np.full(4, np.nan)], atol=1e-6)
    assert_same(jd.separates(plane, X, y, where=where), np.c_[gamma.min(-1) > 0, np.zeros(4)])
    assert_close(jd.geometric_margins(plane, X, y), signs(y) * distances, atol=1e-6)
    assert_close(jd.functional_margins(plane, X, y), signs(y) * scores64(plane, X), atol=1e-6)


def test_accuracy_ignores_masked_rows():
    x, y = column([-1, 2, 3, np.nan]), [0, 1, 0, 9]
    assert_close(jd.accuracy(LINE, x, y, where=[True, True, True, False]), 2 / 3)


@given(grid_planes(3), grid(6, 3), LABELS, st.sampled_from([1e-25, 1e-3, 7.0, 1e20]))
def test_scaling_a_plane_changes_no_margin(plane, x, y, scale):
    scaled = f32(plane[0] * scale), f32(plane[1] * scale)
    expected = signs(y) * distances64(plane, x)
    assert_close(jd.geometric_margins(scaled, x, y), expected, atol=1e-5)
    assert_close(jd.margin(scaled, x, y), expected.min(), atol=1e-5)
    assert_close(jd.clearance(scaled, x), np.abs(expected).min(), atol=1e-5)


@given(grid_planes(3), grid(6, 3), LABELS, grid(3, 3), grid(3))
def test_a_rigid_motion_changes_no_margin(plane, x, y, matrix, shift):
    turn = np.linalg.qr(f64(matrix))[0]
    w = turn @ plane[0]
    moved = (f32(w), f32(plane[1] - w @ shift)), f32(x @ turn.T + shift)
    assert_close(jd.geometric_margins(*moved, y), jd.geometric_margins(plane, x, y), atol=2e-5)
    assert_close(jd.margin(*moved, y), jd.margin(plane, x, y), atol=2e-5)


@given(grid_planes(3), grid(6, 3), st.sampled_from(["none", "flipped", "on the plane"]))
def test_margin_is_positive_iff_every_point_is_strictly_on_its_side(plane, x, fault):
    if fault == "on the plane":
        plane = plane[0], f32(-plane[0] @ x[0])
    f = scores64(plane, x)
    y = f32(f > 0)
    y[0] = 1 - y[0] if fault == "flipped" else y[0]
    expected = np.all(signs(y) * f > 0)
    assert (jd.margin(plane, x, y) > 0) == expected
    assert jd.separates(plane, x, y) == expected


@pytest.mark.parametrize("t", [1e-30, 1e-6, 0.01, 1.0, 1e4])
def test_smooth_margin_is_a_close_lower_bound(t):
    x, y = separable(6, 3)
    value = jd.smooth_margin(PLANE, x, y, temperature=t)
    assert_close(value, -t * logsumexp(-signs(y) * distances64(PLANE, x) / t))
    assert value <= jd.margin(PLANE, x, y)


def test_a_cold_smooth_margin_has_the_gradient_of_the_margin():
    grad = jax.jit(jax.grad(lambda plane, t: jd.smooth_margin(plane, X, Y, temperature=t)))
    expected = finite_differences(lambda w, b: margin64((w, b), X, Y), *PLANE)
    for t in (1e-3, 1e-9, 1e-20):
        assert_close(grad(PLANE, t), expected, atol=1e-6)


@pytest.mark.parametrize(
    "f", [jd.functional_margins, jd.geometric_margins, jd.separates, jd.accuracy, *METRIC[:3]]
)
def test_products_take_the_precision_given(f):
    def program(**options):
        return jax.jit(functools.partial(f, **options)).lower(PLANE, X, Y).as_text()

    assert "precision = [HIGHEST, HIGHEST]" in program()
    assert "HIGHEST" not in program(precision="default")
