import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from scipy import stats

import jaxdisc as jd

from helpers import (
    EPS,
    all_nan,
    assert_close,
    assert_same,
    column,
    distances64,
    f32,
    f64,
    finite_differences,
    grid,
    grid_planes,
    normal,
    scores64,
)

pytestmark = pytest.mark.usefixtures("measured")

PLANE, X = (normal(0, 3), f32(0.4)), normal(1, 5, 3)
# No point of the grid is this far from a plane of the grid, so it bounds every rounding error.
GRID_ERROR = 256 * EPS
OF_POINTS = [
    jd.decision,
    jd.side,
    jd.predict,
    jd.signed_distance,
    jd.distance,
    jd.project,
    jd.reflect,
]
METRIC = OF_POINTS[3:]


def test_a_score_is_not_a_distance():
    plane, x = ([3.0, 4.0], -5.0), [3.0, 4.0]
    assert_close(jd.decision(plane, x), 20)
    assert_close(jd.distance(plane, x), 4)
    assert_close(jd.project(plane, x), [0.6, 0.8])


def test_the_intercept_counts():
    plane, x = ([1.0, 0.0], -2.0), [0.0, 0.0]
    assert_close(jd.signed_distance(plane, x), -2)
    assert_close(jd.project(plane, x), [2, 0])
    assert_close(jd.reflect(plane, x), [4, 0])
    assert_close(jd.closest_to_origin(plane), [2, 0])


def test_a_point_on_the_plane_is_on_neither_side():
    plane, x = ([1.0], -1.0), column([0, 1, 2])
    assert_same(jd.side(plane, x), f32([-1, 0, 1]))
    assert_same(jd.predict(plane, x), np.array([False, False, True]))


@pytest.mark.parametrize("f", METRIC)
def test_gradients_are_finite_on_the_plane(f):
    grads = jax.jit(jax.grad(lambda *a: f(*a).sum(), (0, 1)))((f32([1]), f32(-1)), column([1]))
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(grads))


def test_atol_is_a_distance():
    assert_same(jd.side(([100.0], 0.0), column([-0.2, 0.05, 0.2]), atol=0.1), f32([-1, 0, 1]))


@pytest.mark.parametrize("scale", [1e20, 1e-25, 1e37, 1e-37])
def test_the_norm_neither_overflows_nor_underflows(scale):
    assert_close(jd.distance(([3 * scale, 4 * scale], 0.0), [3.0, 4.0]), 5)
    scaled = f32(PLANE[0] * scale), f32(PLANE[1] * scale)
    for f in OF_POINTS[1:]:
        assert_close(f(scaled, X), f(PLANE, X), atol=1e-6)
    for f in (jd.normalize, jd.closest_to_origin, jd.basis):
        assert_close(f(scaled), f(PLANE), atol=1e-6)


@pytest.mark.parametrize(("dtype", "d"), [(jnp.bfloat16, 257), (jnp.float16, 2049)])
def test_half_precision_sums_are_kept_in_float32(dtype, d):
    ones = np.ones(d, dtype)
    f = jd.decision((ones, f32(0.5 - d)), ones)
    assert (f.dtype, f) == (np.float32, 0.5)
    assert jd.decision((ones, 0.0), ones) == d
    assert_close(jd.margin((ones, f32(0.5 - d)), ones[None], [1]), 0.5 / np.sqrt(d))


def test_every_plane_meets_every_point():
    w, b, x = normal(2, 2, 4, 3), normal(3, 2, 4), normal(4, 5, 6, 3)
    f = scores64((w, b), x.reshape(-1, 3)).reshape(2, 4, 5, 6)
    length = np.linalg.norm(f64(w), axis=-1)[..., None, None]
    shift = (f / length**2)[..., None] * w[:, :, None, None]
    expected = [f, np.sign(f), f > 0, f / length, abs(f) / length, x - shift, x - 2 * shift]
    for function, value in zip(OF_POINTS, expected, strict=True):
        assert_close(function((w, b), x), value, atol=2e-6)
    assert_close(jd.decision((w, 1.0), x), f - b[..., None, None] + 1, atol=2e-6)


def test_vmap_pairs_planes_with_points():
    w, b = normal(2, 5, 3), normal(3, 5)
    paired = jax.vmap(jd.signed_distance)(jd.Hyperplane(w, b), X)
    assert_close(paired, np.diag(distances64((w, b), X)))


@pytest.mark.parametrize("offset", [0.7, f32([-2, -1, 0, 1, 2])])
def test_projection_to_an_offset(offset):
    unit = PLANE[0] / np.linalg.norm(f64(PLANE[0]))
    expected = X - np.outer(distances64(PLANE, X) - offset, unit)
    assert_close(jd.project(PLANE, X, offset=offset), expected, atol=1e-6)


def test_a_far_point_projects_onto_the_plane_to_the_rounding_of_its_image():
    p = jd.project(PLANE, f32(X + 1e4 * PLANE[0]))
    assert_close(distances64(PLANE, p), np.zeros(5), atol=4 * EPS * np.abs(p).max())


@given(grid_planes(3), grid(5, 3))
def test_a_projection_lies_on_the_plane_and_stays_there(plane, x):
    p = jd.project(plane, x)
    assert_close(distances64(plane, p), np.zeros(5), atol=GRID_ERROR)
    assert_close(jd.project(plane, p), p, rtol=0, atol=GRID_ERROR)


@given(grid_planes(3), grid(5, 3))
def test_distance_is_the_length_of_the_way_to_the_projection(plane, x):
    way = np.linalg.norm(x - f64(jd.project(plane, x)), axis=-1)
    assert_close(jd.distance(plane, x), way, rtol=0, atol=GRID_ERROR)


@given(grid_planes(3), grid(5, 3))
def test_reflection_swaps_sides_and_undoes_itself(plane, x):
    image = jd.reflect(plane, x)
    assert_close(distances64(plane, image), -distances64(plane, x), rtol=0, atol=2 * GRID_ERROR)
    assert_close(jd.reflect(plane, image), x, rtol=0, atol=4 * GRID_ERROR)


@given(grid_planes(3))
def test_the_basis_and_the_normal_are_orthonormal(plane):
    w, b = map(f64, plane)
    length = np.linalg.norm(w)
    assert_close(jd.normalize(plane), (w / length, b / length))
    assert_close(jd.closest_to_origin(plane), -b * w / length**2)
    frame = np.vstack([jd.basis(plane), w / length])
    assert_close(frame @ frame.T, np.eye(3), rtol=0, atol=8 * EPS)


def test_basis_of_many_planes_and_of_a_point():
    w = normal(0, 2, 4, 3)
    assert_close(np.einsum("pqkd,pqd->pqk", jd.basis((w, 0.0)), w), np.zeros((2, 4, 2)), atol=1e-6)
    assert jd.basis(([2.0], 1.0)).shape == (0, 1)


@given(grid_planes(3), grid(5, 3))
def test_augmented_vectors_put_the_intercept_last(plane, x):
    w_hat = jd.to_augmented(plane)
    assert_same(w_hat, np.append(*plane))
    assert_same(f64(jd.augment(x)) @ f64(w_hat), scores64(plane, x))
    assert_same(jd.from_augmented(w_hat), plane)


def test_random_planes_are_uniform_on_the_sphere():
    w, b = jd.random_plane(jax.random.key(0), 3, shape=(2000,))
    assert_close(np.linalg.norm(w, axis=-1), np.ones(2000))
    assert_close(b, np.zeros(2000))
    # On the sphere in three dimensions, each coordinate is uniform.
    assert all(stats.kstest(a, stats.uniform(-1, 2).cdf).pvalue > 0.01 for a in f64(w).T)
    assert_same(jd.random_plane(jax.random.key(0), 3, shape=(2000,)).w, w)


def test_without_a_normal_only_scores_are_defined():
    flat = np.zeros(3, np.float32), f32(2)
    assert all_nan([f(flat, X) for f in METRIC])
    assert all_nan([f(flat) for f in (jd.normalize, jd.closest_to_origin, jd.basis)])
    assert_close(jd.decision(flat, X), np.full(5, 2))
    assert_close(jd.side(flat, X), np.ones(5))
    assert jd.predict(flat, X).all()


@pytest.mark.parametrize("f", OF_POINTS)
def test_a_nan_spoils_its_own_point_alone(f):
    x = X.copy()
    x[0, 1] = np.nan
    values = np.asarray(f(PLANE, x))
    assert not values[0] if f is jd.predict else all_nan(values[0])
    assert_same(values[1:], np.asarray(f(PLANE, X))[1:])


@pytest.mark.parametrize(
    "f",
    [
        jd.decision,
        *METRIC,
        pytest.param(lambda plane, x: jd.basis(plane), id="basis"),
        pytest.param(lambda plane, x: jd.closest_to_origin(plane), id="closest_to_origin"),
    ],
)
def test_gradients_match_finite_differences(f, x64):
    @jax.jit
    def scalar(w, b, x):
        return jnp.sin(f((w, b), x)).sum()

    args = tuple(map(f64, (*PLANE, X)))
    grads = jax.jit(jax.grad(scalar, (0, 1, 2)))(*args)
    assert_close(grads, finite_differences(scalar, *args), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("f", OF_POINTS)
def test_products_take_the_precision_given(f):
    def program(**options):
        return jax.jit(lambda x: f(PLANE, x, **options)).lower(X).as_text()

    assert "precision = [HIGHEST, HIGHEST]" in program()
    assert "HIGHEST" not in program(precision="default")
