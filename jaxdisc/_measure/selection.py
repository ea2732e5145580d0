"""Select by score, a block at a time: each row's best plane, and each plane's nearest rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.lax import PrecisionLike

from jaxdisc._measure.plane_groups import each_plane
from jaxdisc._measure.reductions import fold_planes
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.scores import rescaled, rescaled_together, scores
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import poison, ranked, same_rank
from jaxdisc._runtime.plan import group_size
from jaxdisc._runtime.row_blocks import rows_at
from jaxdisc._runtime.tangents import custom_jvp

# Choosing k rows from a block costs little beside its product, if it has so many times k rows. But
# a product with fewer planes than this is limited by reading x.
_ROWS_PER_CHOICE, _FEWEST_PLANES = 1024, 64
# So a large k takes up to this many of the plan's blocks as one.
_MOST_BLOCKS = 4


def best_plane(planes: Hyperplane, x: Array, precision: PrecisionLike) -> Array:
    """Return the first of the `[*P, K]` planes whose score is highest, or -1 if one is NaN."""
    planes = rescaled_together(planes)

    def best(x: Array) -> Array:
        return xp.first_greatest(scores(planes, x, precision))

    return xp.map_rows(best, x, operands=planes, planes=max(planes.b.size, 1))


def nearest_rows(
    plane: Hyperplane, x: Array, rows: Rows, k: int, precision: PrecisionLike
) -> tuple[Array, Array]:
    """Return the k least distances of a plane of floats, and their rows."""
    plane, length = rescaled(plane)
    heights, index = _least_heights(k, precision, plane, x, rows)
    heights, length = same_rank((heights, length[..., None]))
    undefined = (heights[..., :1] < 0) | xp.isnan(length)
    # Dividing the inf past the kept rows would spoil the gradient.
    distances = xp.where(index < 0, xp.inf, xp.where(index < 0, 0, heights) / length)
    return poison(distances, undefined), xp.where(undefined, -1, index)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _least_heights(
    k: int, precision: PrecisionLike, plane: Hyperplane, x: Array, rows: Rows
) -> tuple[Array, Array]:
    """Return the k least |f|, with NaN read as -inf, and their rows."""
    block, wanted = xp.current_plan().block, _ROWS_PER_CHOICE * k
    most = max(block // wanted, _FEWEST_PLANES)
    blocks = min(-(-wanted * _FEWEST_PLANES // block), _MOST_BLOCKS)

    def search(x: Array, plane: Hyperplane, rows: Rows, group: int) -> tuple[Array, Array]:
        def step(best: Any, x: Array, rows: Rows, index: Array) -> tuple[Array, Array]:
            heights = ranked(xp.abs(scores(plane, x, precision)), rows.kept)
            heights, places = xp.candidates(heights, k, best[0][-1])
            new = heights, xp.take(index, places).astype(xp.int32)
            return _least(k, *map(xp.concatenate, zip(best, new, strict=True)))

        def merge(best: tuple[Array, Array]) -> tuple[Array, Array]:
            return _least(k, *(a.ravel() for a in best))

        start = xp.full(k, xp.inf, plane.w.dtype), xp.full(k, -1, xp.int32)
        sizes: Any = {"planes": group, "outer": 1, "blocks": blocks}
        return fold_planes(step, merge, start, plane, x, rows, numbered=True, **sizes)

    return each_plane(search, plane, x, rows, min(most, group_size(4 * k)), xp.map_axes)


@_least_heights.defjvp
def _least_heights_jvp(k: int, precision: PrecisionLike, primals: Any, tangents: Any) -> Any:
    # Each distance moves as its row does, so derivatives need those rows alone.
    heights, index = _least_heights(k, precision, *lax.stop_gradient(primals))

    def at_nearest(plane: Hyperplane, x: Array) -> Array:
        points = rows_at(x, jnp.maximum(index, 0)).astype(heights.dtype)
        points = jnp.where(index[..., None] < 0, 0, points)
        w, b, points = same_rank((plane.w[..., None, :], plane.b[..., None, None], points))
        height = jnp.abs(jnp.sum(w * points, axis=-1) + b[..., 0])
        return heights + (height - lax.stop_gradient(height))

    heights, change = jax.jvp(at_nearest, primals[:2], tangents[:2])
    return (heights, index), (change, zero_from_primal(index))


def _least(k: int, values: Array, index: Array) -> tuple[Array, Array]:
    places = xp.places_of_least(values, k)
    return xp.take(values, places), xp.take(index, places)
