"""Products with sparse x in a compiled program: a gather, and then a sum over segments."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.batching import if_mapped
from jaxdisc._runtime.sparse import Sparse

# Many planes take n + d entries at a time, so that each holds no more than its operand and its
# result. They take at least this many, to spread the cost of a turn of the loop.
_FEWEST_ENTRIES = 2**13


def products(w: Array, x: Sparse) -> Array:
    """Return the dot products of `w: [*P, d]` with the rows of x."""
    return jnp.moveaxis(_times(jnp.moveaxis(w, -1, 0), x.values, x.columns, x.rows, len(x)), 0, -1)


def row_sum(r: Array, x: Sparse) -> Array:
    """Return `Σ rᵢ xᵢ` for `r: [n]`."""
    return _times(r, x.values, x.rows, x.columns, x.width)


def _times(v: Array, values: Array, sources: Array, targets: Array, count: int) -> Array:
    """Return `count` sums, in which each entry adds `value · v[source]` to its target."""
    run = functools.partial(_in_turns, v, values, sources, targets, count)
    mapped = max(len(v) + count, _FEWEST_ENTRIES)
    alone = xp.current_plan().sweep // max(math.prod(v.shape[1:]), 1)
    if mapped >= min(alone, len(values)):
        return run(mapped)
    return if_mapped((v, values, sources), lambda: run(mapped), lambda: run(alone))


def _in_turns(
    v: Array, values: Array, sources: Array, targets: Array, count: int, most: int
) -> Array:
    def add(total: Array, values: Array, sources: Array, targets: Array) -> Array:
        terms = _take(v, sources) * values.astype(v.dtype).reshape(-1, *(1,) * (v.ndim - 1))
        return total.at[targets].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

    total, size = jnp.zeros((count, *v.shape[1:]), v.dtype), len(values)
    turns = -(-size // most)
    if turns <= 1:
        return add(total, values, sources, targets)
    length = -(-size // turns)

    def turn(total: Array, first: Array) -> tuple[Array, None]:
        # The last slice overlaps the one before it.
        start = jnp.minimum(first, size - length)
        part, *places = (
            lax.dynamic_slice_in_dim(a, start, length) for a in (values, sources, targets)
        )
        unseen = start + jnp.arange(length, dtype=start.dtype) >= first
        return add(total, jnp.where(unseen, part, jnp.zeros_like(part)), *places), None

    firsts = jnp.arange(0, size, length, dtype=jnp.int32)
    return xp.scan(jax.checkpoint(turn, prevent_cse=False), total, firsts)[0]


def segment_sum(terms: Array, segments: Array, count: int) -> Array:
    return jax.ops.segment_sum(terms, segments, count, mode="promise_in_bounds")


def segment_max(terms: Array, segments: Array, count: int) -> Array:
    return jnp.zeros(count, terms.dtype).at[segments].max(terms, mode="promise_in_bounds")


def dense_rows(x: Sparse, rows: Array) -> Array:
    """Return some rows as a dense array, in time that follows its size and not that of x."""
    shape, rows = (*rows.shape, x.width), rows.ravel()
    first, end = _take(x.starts, rows), _take(x.starts, rows + 1)
    places = first[:, None] + jnp.arange(min(x.width, x.size), dtype=first.dtype)[None]
    stored, places = places < end[:, None], jnp.minimum(places, x.size - 1)
    columns = jnp.where(stored, _take(x.columns, places), x.width)
    dense = jnp.zeros((len(rows), x.width), x.dtype).at[jnp.arange(len(rows))[:, None], columns]
    return dense.set(_take(x.values, places), mode="drop").reshape(shape)


def row_range(x: Sparse, first: Array, end: Array, depth: int, size: int) -> Sparse:
    """Return the rows from `first` up to `end`, padded to `depth` rows and `size` entries."""
    starts = _take(x.starts, jnp.minimum(first + jnp.arange(depth + 1, dtype=first.dtype), end))
    places = starts[0] + jnp.arange(size, dtype=starts.dtype)
    stored, places = places < starts[-1], jnp.minimum(places, x.size - 1)
    return Sparse(
        jnp.where(stored, _take(x.values, places), jnp.zeros((), x.dtype)),
        jnp.where(stored, _take(x.rows, places) - first, depth - 1),
        jnp.where(stored, _take(x.columns, places), 0),
        starts - starts[0],
        x.width,
    )


def _take(a: Array, index: Array) -> Array:
    return jnp.asarray(a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
