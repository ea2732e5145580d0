"""Pick a few rows without a key, and without gathering the rest from other devices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import positive_or_one
from jaxdisc._runtime.shards import shards

# A median of medians of three, three levels deep.
_MEDIAN_ROWS = 27
# Multiples of this fill the unit interval evenly.
_GOLDEN = (5**0.5 - 1) / 2


def spread_rows(n: int, kept: Array | None) -> Array | np.ndarray:
    """Return the indices of a few kept rows, evenly spread, for `rough_median`."""
    places = (np.arange(_MEDIAN_ROWS, dtype=np.float32) + 0.5) / _MEDIAN_ROWS
    if kept is None:
        return (places * n).astype(np.int32)
    running = xp.cumsum(kept.reshape(shards(n), -1), axis=1, dtype=xp.int32)
    totals = running[:, -1]
    ranks = (places * xp.sum(totals).astype(jnp.float32)).astype(xp.int32)
    within = ranks[None] - (xp.cumsum(totals, dtype=xp.int32) - totals)[:, None]
    return xp.minimum(xp.sum(xp.vmap(xp.count_up_to)(running, within), axis=0), n - 1)


def sample_places(weight: Array, reach: Any, size: int, draw: Array) -> tuple[Array, Array, Array]:
    """Return the places of about `size` rows, weights that make their sums unbiased, and chances.

    A row's chance follows its weight times its `reach`, and the heaviest rows are all taken,
    once. Each `draw` gives other rows.
    """
    count = shards(len(weight))
    size = -(-size // count)
    places = xp.arange(size, dtype=weight.dtype) + (_GOLDEN * (draw + 1).astype(weight.dtype)) % 1

    def from_shard(weight: Array, chance: Array) -> tuple[Array, Array, Array]:
        chance = _capped(chance, size)
        running = xp.cumsum(chance)
        rows = xp.minimum(xp.count_up_to(running, places), len(weight) - 1)
        weight, chance = (xp.take(a, rows) for a in (weight, chance))
        return rows, xp.where((places < running[-1]) & (chance > 0), weight / chance, 0), chance

    rows, weights, chances = xp.vmap(from_shard)(
        weight.reshape(count, -1),
        (weight * reach).reshape(count, -1),
    )
    return rows, weights.ravel(), chances.ravel()


def lots(n: int, draw: Array, dtype: jnp.dtype) -> Array:
    """Return n numbers that look uniform on (0, 1]. Each `draw` gives others."""
    tickets = xp.arange(n, dtype=xp.uint32) + (draw.astype(xp.uint32) << 20)
    # Multiplying twice with a shift between breaks the lattice that multiples alone would form.
    mixed = tickets * xp.uint32(int(_GOLDEN * 2**32))
    mixed = (mixed ^ mixed >> 15) * xp.uint32(int(_GOLDEN * 2**32))
    return (mixed.astype(dtype) + 1) / 2.0**32


def _capped(chance: Array, size: int) -> Array:
    """Return `min(t · chance, 1)` for the t, up to a limit, at which that sums to `size`."""
    chance = chance / positive_or_one(xp.sum(chance)) * size

    def bisect(bit: Array, t: Array) -> Array:
        wider = t * xp.exp2(xp.exp2((4 - bit).astype(t.dtype)))
        return xp.where(xp.sum(xp.minimum(wider * chance, 1)) <= size, wider, t)

    return xp.minimum(xp.fori_loop(0, 9, bisect, xp.ones((), chance.dtype)) * chance, 1)


def rough_median(sample: Array) -> Array:
    """Return an entry near the median along the first axis, whose length is a power of 3."""
    while len(sample) > 1:
        # The median of three is the greatest of the pairs' minima. XLA would redo a chain of
        # comparisons for each row that is centred, but computes a reduction once.
        three = sample.reshape(3, -1, *sample.shape[1:])
        sample = xp.max(xp.minimum(three, xp.concatenate([three[1:], three[:1]])), axis=0)
    return sample[0]
