"""Products with sparse x in a compiled program: a gather, and then a sum over segments."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdisc._runtime.sparse import Sparse


def products(w: Array, x: Sparse) -> Array:
    """Return the dot products of `w: [*P, d]` with the rows of x."""
    terms = _take(jnp.moveaxis(w, -1, 0), x.columns)
    terms *= x.values.astype(w.dtype).reshape(-1, *(1,) * (w.ndim - 1))
    return jnp.moveaxis(segment_sum(terms, x.rows, len(x)), 0, -1)


def row_sum(r: Array, x: Sparse) -> Array:
    """Return `Σ rᵢ xᵢ` for `r: [n]`."""
    return segment_sum(_take(r, x.rows) * x.values.astype(r.dtype), x.columns, x.width)


def segment_sum(terms: Array, segments: Array, count: int) -> Array:
    return jax.ops.segment_sum(terms, segments, count, mode="promise_in_bounds")


def dense_rows(x: Sparse, rows: Array) -> Array:
    """Return some rows as a dense array, in time that follows its size and not that of x."""
    first, end = _take(x.starts, rows), _take(x.starts, rows + 1)
    places = first[:, None] + jnp.arange(min(x.width, x.size), dtype=first.dtype)[None]
    stored, places = places < end[:, None], jnp.minimum(places, x.size - 1)
    columns = jnp.where(stored, _take(x.columns, places), x.width)
    dense = jnp.zeros((len(rows), x.width), x.dtype)
    return dense.at[jnp.arange(len(rows))[:, None], columns].set(
        _take(x.values, places), mode="drop"
    )


def _take(a: Array, index: Array) -> Array:
    return jnp.asarray(a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
