"""Pick a few rows without a key, and without gathering the rest from other devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdisc._runtime.numerics import positive_or_one
from jaxdisc._runtime.shards import shards

# A median of medians of three, three levels deep.
_MEDIAN_ROWS = 27
# Up to this many rows, comparing with each beats a binary search.
_SHORT = 256
# Multiples of this fill the unit interval evenly.
_GOLDEN = (5**0.5 - 1) / 2


def spread_rows(n: int, kept: Array | None) -> Array | np.ndarray:
    """Return the indices of a few kept rows, evenly spread, for `rough_median`."""
    places = (np.arange(_MEDIAN_ROWS, dtype=np.float32) + 0.5) / _MEDIAN_ROWS
    if kept is None:
        return (places * n).astype(np.int32)
    running = jnp.cumsum(kept.reshape(shards(n), -1), axis=1, dtype=jnp.int32)
    totals = running[:, -1]
    ranks = (places * jnp.sum(totals).astype(jnp.float32)).astype(jnp.int32)
    within = ranks[None] - (jnp.cumsum(totals, dtype=jnp.int32) - totals)[:, None]
    how = "compare_all" if n <= _SHORT else "scan"
    before = jax.vmap(lambda a, v: jnp.searchsorted(a, v, "right", method=how))(running, within)
    return jnp.minimum(jnp.sum(before, axis=0), n - 1)


def sample_rows(
    z: Array, weight: Array, reach: Array, size: int, draw: Array
) -> tuple[Array, Array]:
    """Return about `size` rows with new weights, whose weighted sums estimate those of all rows.

    A row's chance follows its weight times its `reach`, and the heaviest rows are all taken,
    once. Each `draw` gives other rows.
    """
    count = shards(len(z))
    size = -(-size // count)
    places = jnp.arange(size, dtype=weight.dtype) + (_GOLDEN * (draw + 1).astype(weight.dtype)) % 1

    def from_shard(z: Array, weight: Array, chance: Array) -> tuple[Array, Array]:
        chance = _capped(chance, size)
        running = jnp.cumsum(chance)
        rows = jnp.minimum(jnp.searchsorted(running, places, side="right"), len(z) - 1)
        drawn = (places < running[-1]) & (chance[rows] > 0)
        return z[rows], jnp.where(drawn, weight[rows] / chance[rows], 0)

    rows, weights = jax.vmap(from_shard)(
        z.reshape(count, -1, z.shape[1]),
        weight.reshape(count, -1),
        (weight * reach).reshape(count, -1),
    )
    return rows.reshape(-1, z.shape[1]), weights.ravel()


def lots(n: int, draw: Array, dtype: jnp.dtype) -> Array:
    """Return n numbers that look uniform on (0, 1]. Each `draw` gives others."""
    tickets = jnp.arange(n, dtype=jnp.uint32) + (draw.astype(jnp.uint32) << 20)
    # Multiplying twice with a shift between breaks the lattice that multiples alone would form.
    mixed = tickets * jnp.uint32(_GOLDEN * 2**32)
    mixed = (mixed ^ mixed >> 15) * jnp.uint32(_GOLDEN * 2**32)
    return (mixed.astype(dtype) + 1) / 2.0**32


def _capped(chance: Array, size: int) -> Array:
    """Return `min(t · chance, 1)` for the t, up to a limit, at which that sums to `size`."""
    chance = chance / positive_or_one(jnp.sum(chance)) * size

    def bisect(bit: Array, t: Array) -> Array:
        wider = t * jnp.exp2(jnp.exp2((4 - bit).astype(t.dtype)))
        return jnp.where(jnp.sum(jnp.minimum(wider * chance, 1)) <= size, wider, t)

    return jnp.minimum(lax.fori_loop(0, 9, bisect, jnp.ones((), chance.dtype)) * chance, 1)


def rough_median(sample: Array) -> Array:
    """Return an entry near the median along the first axis, whose length is a power of 3."""
    while len(sample) > 1:
        a, b, c = jnp.split(sample, 3)
        sample = jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))
    return sample[0]
