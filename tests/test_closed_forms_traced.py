"""The closed forms under JAX's transformations. Each program serves several kinds of data."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse
from jax import numpy as jnp
from jax.experimental.sparse import BCOO
from jax.sharding import Mesh, PartitionSpec

import jaxdisc as jd

from closed_forms64 import KINDS, assert_near, assert_plane, fisher64, leace64, midplane64, one_hot
from helpers import all_nan, assert_close, coins, f32, f64, normal, pick, spec, working_memory

SHAPES = {"tall": (12, 6), "wide": (12, 16)}
Y, KEPT = np.arange(12) % 2 == 1, np.arange(12) != 4
CONCEPTS = one_hot(Y)[[0, 1, 2, 3, 0]]


def outputs(x, points):
    """Return the three closed forms of the kept rows, as one vector."""
    erased = jd.erase(jd.eraser(x, CONCEPTS, where=KEPT), points)
    planes = jd.mean_difference(x, Y, where=KEPT), jd.fisher(x, Y, where=KEPT)
    return jnp.concatenate([a.ravel() for a in jax.tree.leaves((planes, erased))])


def outputs64(x, points):
    x, y = x[KEPT], Y[KEPT]
    parts = *midplane64(x, y), *fisher64(x, y, "auto"), leace64(x, CONCEPTS[:, KEPT], points)
    return np.concatenate([np.ravel(a) for a in parts])


@jax.jit
def both_modes(x, points, tangent, cotangent):
    value, forward = jax.linearize(lambda x: outputs(x, points), x)
    return value, forward(tangent), jax.linear_transpose(forward, x)(cotangent)[0]


def path(kind, n, d):
    """Return x as a function of a number, at a constant rank."""
    if kind == "repeated eigenvalues":
        # Orthonormal rows or columns, centred within each class of the kept rows.
        classes, own = np.c_[Y, ~Y][KEPT], f64(normal(0, 11, 9))
        left = np.linalg.qr(np.c_[classes, own])[0][:, 2 : 2 + min(d, 9)]
        x = left @ np.linalg.qr(f64(normal(1, d, d)))[0][: left.shape[1]]
        x = np.insert(x, 4, 0, axis=0) + np.outer(Y, normal(2, d))
        return lambda t: x + t * f64(normal(3, n, d))
    if kind == "full rank":
        return lambda t: normal(2, n, d) + t * f64(normal(3, n, d))
    left, right = f64(normal(4, 2, n, 4)), f64(normal(5, 2, 4, d))
    return lambda t: (left[0] + t * left[1]) @ (right[0] + t * right[1])


@pytest.mark.parametrize("kind", ["full rank", "low rank", "repeated eigenvalues"])
@pytest.mark.parametrize("shape", SHAPES)
def test_derivatives_match_finite_differences(shape, kind):
    x, step = path(kind, *SHAPES[shape]), 1e-5
    points, tangent = normal(6, 2, SHAPES[shape][1]), (x(step) - x(-step)) / (2 * step)
    expected = (outputs64(x(step), points) - outputs64(x(-step), points)) / (2 * step)
    cotangent, spoilt = normal(7, len(expected)), f32(np.where(KEPT[:, None], x(0), np.nan))
    value, forward, backward = both_modes(spoilt, points, f32(tangent), cotangent)
    assert_close(value, outputs64(x(0), points), 1e-4, 1e-4)
    assert_near(forward, expected, 1e-4)
    assert_close(np.sum(f64(backward) * tangent), cotangent @ expected, 1e-3)
    assert np.all(backward[4] == 0)


def test_second_derivatives_of_a_least_norm_plane():
    left, right = normal(4, 2, 12, 4), normal(5, 2, 4, 6)

    def intercept(t):
        return jd.fisher((left[0] + t * left[1]) @ (right[0] + t * right[1]), Y, shrinkage=0).b

    x, step = path("low rank", 12, 6), 1e-4
    before, at, after = (fisher64(x(t), Y, 0)[1] for t in (-step, 0, step))
    expected = (before - 2 * at + after) / step**2
    assert_close(jax.jit(jax.grad(jax.grad(intercept)))(0.0), expected, 1e-3)


def test_a_nan_point_spoils_only_itself():
    eraser, points = jd.eraser(normal(0, 12, 6), Y), normal(1, 3, 6)
    gradient = jax.jit(jax.grad(lambda eraser, x: jd.erase(eraser, x)[:2].sum()))
    spoilt = f32(np.r_[points[:2], [[0, 0, np.inf, 0, 0, 0]]])
    assert_close(gradient(eraser, spoilt), gradient(eraser, points))
    assert all_nan(jd.erase(eraser, spoilt)[2])


@jax.jit
def batch(x, y, where):
    def first(x):
        planes = jd.fisher(x, y, shrinkage=jnp.array([[0], [0.1], [2]]), where=where)
        return planes.b[1, 0], planes

    return jax.grad(first, has_aux=True)(x)


@pytest.mark.parametrize("kind", [name for name, (x, _) in KINDS.items() if x.shape == (200, 12)])
def test_compiled_planes_are_accurate_and_a_bad_problem_is_alone(kind):
    x, y = KINDS[kind]
    x, kept = f32(np.r_[x, np.full((1, 12), np.nan)]), np.arange(201) < 200
    y = np.append(y, 1)
    labels, where = f32([y, 2 * y, 0 * y, y, y]), np.array([kept] * 3 + [kept | True, kept & False])
    gradient, planes = batch(x, labels, where)
    for i, a in enumerate([0, 0.1]):
        assert_plane(pick(planes, (i, 0)), fisher64(x[kept], y[kept], a), x[kept])
    assert all_nan(pick(planes, np.s_[:, 1:])) and all_nan(pick(planes, 2))
    assert np.isfinite(gradient).all()


def test_erasers_in_a_scan_of_a_vmap_in_shards():
    x, y = normal(0, 2, 1, 2, 12, 6), f32([Y, 0 * Y])

    def erased(x, y):
        return jd.erase(jd.eraser(x, y), x)

    mesh, split = Mesh(np.array(jax.devices()[:2]), ("shards",)), PartitionSpec("shards")
    each = functools.partial(jax.lax.map, lambda x: jax.vmap(erased)(x[0], y))
    actual = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=split, out_specs=split))(x)
    assert_close(actual[1, 0], leace64(x[1, 0, 0], Y, x[1, 0, 0]), atol=1e-5)
    assert all_nan(actual[:, 1])


def test_sparse_rows_in_a_program():
    x, y = normal(0, 1500, 1000) * coins(1, 1500, 1000, p=0.01), coins(2, 1500)
    x[:, 7] = 1e4 + normal(3, 1500)
    plane = jax.jit(jd.mean_difference)(BCOO.from_scipy_sparse(scipy.sparse.coo_array(x)), y)
    assert_close(plane.w, midplane64(x, y)[0], atol=1e-6)


def test_thousands_of_problems_hold_a_few_at_a_time():
    x, masks = spec(4096, 256), spec(2000, 4096, dtype=bool)
    memory = working_memory(lambda x, y, kept: jd.fisher(x, y, where=kept), x, masks, masks)
    assert memory < 100 * 4096 * 256 * 4
