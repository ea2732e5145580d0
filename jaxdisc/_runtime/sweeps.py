"""A solver's passes over the rows of x: in blocks, for one problem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import trailing
from jaxdisc._runtime.shards import shards


def sweep_rows(
    step: Callable[..., Any], start: Any, x: Array, weight: Array, *, fewest: int = 4
) -> tuple[Any, Any]:
    """Run `total, out[block] = step(total, x[block], weight[block])` on each shard of the rows.

    Unlike `fold_rows` it compiles `step` once, since the last block overlaps the one before it.
    So `step` must ignore rows of weight 0, and keep the shape of
    `start`. Its second result is None or holds `[rows]` arrays.

    Returns:
        The shards' totals, stacked, and `out` for all rows.
    """
    (n, d), count = x.shape, shards(len(x))
    values = xp.current_plan().sweep
    length = n // count
    depth = -(-length // -(-length // max(values // d, fewest)))
    blocks = -(-length // depth)

    def sweep(x: Array, weight: Array) -> tuple[Any, Any]:
        if blocks == 1:
            return step(start, x, weight)

        # Without the checkpoint, a gradient would keep a copy of every block.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def body(total: Any, block: Array) -> Any:
            first = jnp.minimum(block * depth, length - depth)
            rows, weights = (lax.dynamic_slice_in_dim(a, first, depth) for a in (x, weight))
            unseen = trailing(first + jnp.arange(depth) >= block * depth, weight.ndim)
            return step(total, rows, jnp.where(unseen, weights, jnp.zeros_like(weights)))

        def joined(out: Array) -> Array:
            return jnp.concatenate([out[:-1].ravel(), out[-1, blocks * depth - length :]])

        total, out = xp.scan(body, start, jnp.arange(blocks))
        return total, jax.tree.map(joined, out)

    if count == 1:
        total, out = sweep(x, weight)
        return jax.tree.map(lambda a: a[None], total), out
    totals, out = jax.vmap(sweep)(
        x.reshape(count, length, d), weight.reshape(count, length, *weight.shape[1:])
    )
    return totals, jax.tree.map(jnp.ravel, out)


def sum_rows(term: Callable[[Array, Array], Array], x: Array, weight: Array, **how: Any) -> Array:
    """Return the sum of `term(x[block], weight[block])`, to which rows of weight 0 add nothing."""
    zero = jnp.zeros_like(jax.eval_shape(term, x, weight))
    totals, _ = sweep_rows(
        lambda total, *block: (total + term(*block), None), zero, x, weight, **how
    )
    return jnp.sum(totals, axis=0)
