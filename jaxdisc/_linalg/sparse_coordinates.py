"""Coordinates that keep sparse x sparse: each column is scaled, and only full ones are centred."""

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.coordinates import (
    LARGEST,
    Columns,
    Coordinates,
    central_point,
    outlier_weights,
)
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, positive_or_one, power_of_two
from jaxdisc._runtime.sparse import Sparse, kept_rows


def column_peaks(x: Sparse) -> Array:
    """Return the largest size of an entry in each column."""
    return xp.segment_max(xp.abs(x.values), x.columns, x.width)


def centred_columns(
    x: Sparse, kept: Array, centred: bool, dtype: jnp.dtype
) -> tuple[Sparse, Columns]:
    """Return the kept rows less a centre, and describe them. Only a full column has a centre.

    Any other lies within √n deviations of 0, so products can leave its centring until the end.
    """
    x = kept_rows(x.astype(dtype), kept)
    full = _column_sums(x, (x.values != 0).astype(xp.int32)) == xp.sum(kept, dtype=xp.int32)
    centre = xp.where(full, central_point(x, kept, centred), 0)
    x = x.with_values(xp.where(x.values != 0, x.values - xp.take(centre, x.columns), 0))
    # Most medians would be 0. The geometric mean of the other entries also resists an outlier.
    logs = _column_sums(x, xp.log(positive_or_one(xp.abs(x.values))))
    count, peak = _column_sums(x, (x.values != 0).astype(dtype)), column_peaks(x)
    usual = xp.clip(xp.exp(logs / positive_or_one(count)), peak / LARGEST, peak)
    return x, Columns(centre, usual, peak)


def sparse_coordinates(
    x: Sparse, kept: Array, centred: bool, dtype: jnp.dtype, metric: bool
) -> Coordinates:
    """Return coordinates whose z is sparse, for a problem that depends on ‖w‖ if `metric`.

    If it doesn't, they drop the columns whose spread is only rounding.
    """
    x, columns = centred_columns(x, kept, centred, dtype)
    centre, usual, peak = columns
    if metric:  # Scaling small features up would only make their penalty overflow.
        unit = power_of_two(xp.maximum(usual, 1))
    else:
        varying = peak > dot_rounding(peak, x.size // len(x)) * xp.abs(centre)
        unit = xp.where(varying, power_of_two(usual), xp.inf)
    return in_units(x, kept, columns, unit)


def in_units(x: Sparse, kept: Array, columns: Columns, unit: Array) -> Coordinates:
    """Return the coordinates of `centred_columns` that are divided by `unit`."""
    sizes = xp.abs(x.values) / xp.take(positive_or_one(columns.usual), x.columns)
    distance = xp.maximum(xp.segment_max(sizes, x.rows, len(x)), 1)
    z = x.with_values(x.values / xp.take(unit, x.columns))
    return Coordinates(z, columns.centre, unit, None, outlier_weights(distance, kept))


def _column_sums(x: Sparse, terms: Array) -> Array:
    return xp.segment_sum(terms, x.columns, x.width)
