"""Coordinates that keep sparse x sparse: each column is scaled, and only full ones are centred."""

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.coordinates import (
    LARGEST,
    Columns,
    Coordinates,
    outlier_weights,
    sample_centre,
)
from jaxdisc._runtime.numerics import dot_rounding, positive_or_one, power_of_two
from jaxdisc._runtime.sparse import Sparse, kept_rows


def column_peaks(x: Sparse) -> Array:
    """Return the largest size of an entry in each column."""
    return jnp.zeros(x.width, x.dtype).at[x.columns].max(jnp.abs(x.values))


def centred_columns(
    x: Sparse, kept: Array, centred: bool, dtype: jnp.dtype
) -> tuple[Sparse, Columns]:
    """Return the kept rows less a centre, and describe them. Only a full column has a centre.

    Any other lies within √n deviations of 0, so products can leave its centring until the end.
    """
    x = kept_rows(x.astype(dtype), kept)
    full = _column_sums(x, (x.values != 0).astype(jnp.int32)) == jnp.sum(kept, dtype=jnp.int32)
    centre = jnp.where(full, sample_centre(x, kept, centred, dtype)[0], 0)
    x = x.with_values(jnp.where(x.values != 0, x.values - centre[x.columns], 0))
    # Most medians would be 0. The geometric mean of the other entries also resists an outlier.
    logs = _column_sums(x, jnp.log(positive_or_one(jnp.abs(x.values))))
    count, peak = _column_sums(x, (x.values != 0).astype(dtype)), column_peaks(x)
    usual = jnp.clip(jnp.exp(logs / positive_or_one(count)), peak / LARGEST, peak)
    return x, Columns(centre, usual, peak)


def sparse_coordinates(
    x: Sparse, kept: Array, centred: bool, dtype: jnp.dtype, metric: bool
) -> Coordinates:
    """Return coordinates whose z is sparse, for a problem that depends on ‖w‖ if `metric`.

    If it doesn't, they drop the columns whose spread is only rounding.
    """
    x, (centre, usual, peak) = centred_columns(x, kept, centred, dtype)
    if metric:  # Scaling small features up would only make their penalty overflow.
        unit = power_of_two(jnp.maximum(usual, 1))
    else:
        varying = peak > dot_rounding(peak, x.size // len(x)) * jnp.abs(centre)
        unit = jnp.where(varying, power_of_two(usual), jnp.inf)
    sizes = jnp.abs(x.values) / positive_or_one(usual)[x.columns]
    distance = jnp.ones(len(x), dtype).at[x.rows].max(sizes)
    z = x.with_values(x.values / unit[x.columns])
    return Coordinates(z, centre, unit, None, outlier_weights(distance, kept))


def _column_sums(x: Sparse, terms: Array) -> Array:
    return jnp.zeros(x.width, terms.dtype).at[x.columns].add(terms)
