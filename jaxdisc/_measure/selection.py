"""Select by score, a block at a time: each row's best plane, and each plane's nearest rows."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.lax import PrecisionLike

from jaxdisc._measure.plane_groups import each_plane
from jaxdisc._measure.reductions import fold_planes
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.scores import rescaled, scores
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import poison, power_of_two, ranked, same_rank
from jaxdisc._runtime.plan import group_size
from jaxdisc._runtime.row_blocks import map_rows, rows_at

# Choosing k rows from a block costs little beside its product, if it has so many times k rows. But
# a product with fewer planes than this is limited by reading x.
_ROWS_PER_CHOICE, _FEWEST_PLANES = 1024, 64
# So a large k takes up to this many of the plan's blocks as one.
_MOST_BLOCKS = 4


def best_plane(planes: Hyperplane, x: Array, precision: PrecisionLike) -> Array:
    """Return the first of the `[*P, K]` planes whose score is highest, or -1 if one is NaN."""
    # One power of two for all K keeps the scores in range, and changes no order.
    sizes = jnp.maximum(jnp.max(jnp.abs(planes.w), axis=-1), jnp.abs(planes.b))
    unit = power_of_two(jnp.max(sizes, -1, keepdims=True, where=jnp.isfinite(sizes), initial=0))
    planes = Hyperplane(xp.divide(planes.w, unit[..., None]), xp.divide(planes.b, unit))

    # On a CPU two plain reductions take half the time of an argmax.
    def best(x: Array) -> Array:
        f = scores(planes, x, precision)
        index = lax.broadcasted_iota(jnp.int32, f.shape, f.ndim - 2)
        highest = jnp.where(f == jnp.max(f, axis=-2, keepdims=True), index, f.shape[-2])
        return jnp.min(jnp.where(jnp.isnan(f), -1, highest), axis=-2)

    return map_rows(best, x, operands=planes, planes=max(planes.b.size, 1))


def nearest_rows(
    plane: Hyperplane, x: Array, rows: Rows, k: int, precision: PrecisionLike
) -> tuple[Array, Array]:
    """Return the k least distances of a plane of floats, and their rows."""
    plane, length = rescaled(plane)
    heights, index = _least_heights(k, precision, plane, x, rows)
    heights, length = same_rank((heights, length[..., None]))
    undefined = (heights[..., :1] < 0) | jnp.isnan(length)
    # Dividing the inf past the kept rows would spoil the gradient.
    distances = jnp.where(index < 0, jnp.inf, jnp.where(index < 0, 0, heights) / length)
    return poison(distances, undefined), jnp.where(undefined, -1, index)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _least_heights(
    k: int, precision: PrecisionLike, plane: Hyperplane, x: Array, rows: Rows
) -> tuple[Array, Array]:
    """Return the k least |f|, with NaN read as -inf, and their rows."""
    block, wanted = xp.current_plan().block, _ROWS_PER_CHOICE * k
    most = max(block // wanted, _FEWEST_PLANES)
    blocks = min(-(-wanted * _FEWEST_PLANES // block), _MOST_BLOCKS)

    def search(x: Array, plane: Hyperplane, rows: Rows, group: int) -> tuple[Array, Array]:
        def step(best: Any, x: Array, rows: Rows, index: Array) -> tuple[Array, Array]:
            heights = ranked(jnp.abs(scores(plane, x, precision)), rows.kept)
            heights, places = _candidates(heights, k, best[0][-1])
            new = heights, xp.take(index, places).astype(jnp.int32)
            return _least(k, *map(jnp.concatenate, zip(best, new, strict=True)))

        def merge(best: tuple[Array, Array]) -> tuple[Array, Array]:
            return _least(k, *map(jnp.ravel, best))

        start = jnp.full(k, jnp.inf, plane.w.dtype), jnp.full(k, -1, jnp.int32)
        sizes: Any = {"planes": group, "outer": 1, "blocks": blocks}
        return fold_planes(step, merge, start, plane, x, rows, numbered=True, **sizes)

    return each_plane(search, plane, x, rows, min(most, group_size(4 * k)))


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


def _candidates(values: Array, k: int, limit: Array) -> tuple[Array, Array]:
    """Return some values and their places, in order, with all of the k least under the limit.

    Those lie in the k runs of neighbours whose minima are least, and minima are cheap.
    """
    n = values.shape[0]
    width = 0 if jax.export.is_symbolic_dim(n) else math.isqrt(n // k)
    if width < 2:
        return values, jnp.arange(n)
    width = 1 << (width.bit_length() - 1)
    end = n - n % width
    runs = values[:end].reshape(-1, width)
    # Runs past the limit then tie, which spares the selection most of its work.
    chosen = jnp.sort(_places_of_least(jnp.minimum(jnp.min(runs, axis=1), limit), k), stable=False)
    places = (width * chosen[:, None] + jnp.arange(width, dtype=chosen.dtype)[None]).ravel()
    places = jnp.concatenate([places, jnp.arange(end, n, dtype=places.dtype)])
    return jnp.concatenate([xp.take(runs, chosen).ravel(), values[end:]]), places


def _least(k: int, values: Array, index: Array) -> tuple[Array, Array]:
    places = _places_of_least(values, k)
    return xp.take(values, places), xp.take(index, places)


def _places_of_least(values: Array, k: int) -> Array:
    """Return the places of the k least values, the earlier first on a tie."""
    # The compiler would gather the shards for `top_k`, but sorts each where it lies.
    return xp.top_k(-values, k) if xp.device_count() == 1 else jnp.argsort(values)[:k]
