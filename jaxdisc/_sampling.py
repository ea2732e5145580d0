"""Pick a few rows without a key, and without gathering the rest from other devices."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdisc._blocks import stripes

# A median of medians of three, three levels deep.
_MEDIAN_ROWS = 27


def rows_at(mass: Array, positions: Array) -> Array:
    """Return the row at which the running sum of `mass` first exceeds each position."""
    running = jnp.cumsum(mass.reshape(stripes(len(mass)), -1), axis=1)
    totals = running[:, -1]
    within = positions[None] - (jnp.cumsum(totals) - totals)[:, None]
    before = jax.vmap(lambda a, v: jnp.searchsorted(a, v, side="right"))(running, within)
    return jnp.minimum(jnp.sum(before, axis=0), len(mass) - 1)


def spread_rows(kept: Array) -> Array:
    """Return the indices of a few kept rows, evenly spread, for `rough_median`."""
    mass = kept.astype(jnp.int32)
    whole, part = jnp.divmod(jnp.sum(mass), 2 * _MEDIAN_ROWS)
    odd = 2 * jnp.arange(_MEDIAN_ROWS, dtype=whole.dtype) + 1
    return rows_at(mass, (odd * whole + odd * part // (2 * _MEDIAN_ROWS)).astype(jnp.int32))


def rough_median(sample: Array) -> Array:
    """Return an entry near the median along the first axis, whose length is a power of 3."""
    while len(sample) > 1:
        a, b, c = jnp.split(sample, 3)
        sample = jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))
    return sample[0]
