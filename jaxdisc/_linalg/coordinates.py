"""Coordinates in which unscaled, offset or wide data can be fitted. They ignore the labels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.double_word import exact_mean
from jaxdisc._linalg.factor import rank_revealing_factor, row_basis
from jaxdisc._linalg.sampling import rough_median, spread_rows
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, matmul, positive_or_one, power_of_two
from jaxdisc._runtime.sparse import Sparse

# A row this many times farther out than the median row is an outlier.
_OUTLIER = 10
#: No entry of z exceeds this, so that squares stay finite.
LARGEST = 2.0**40
# Features are often computed, so a direction is real only if its spread exceeds that of this
# many roundings.
_ROUNDINGS = 8


class Columns(NamedTuple):
    """For each feature, a central value, and the usual and the greatest distance from it."""

    centre: Array
    usual: Array
    peak: Array


class Coordinates(NamedTuple):
    """Rows `z = ((x − centre) / unit) basis`, which are 0 where removed.

    Attributes:
        z: `[n, k]`, with k = d for tall data and about n for wide data. It may be `Sparse`.
        centre: `[d]`, and 0 without an intercept.
        unit: `[d]`.
        basis: `[d, k]`, or None for the identity.
        robust_weight: `[n]`: 1 for ordinary rows, 0 for removed ones, and for an outlier the
            weight that leaves it no more effect on a covariance than the farthest other row.
        range_projector: `[k, k]`: projects coefficients off the directions that are only
            rounding. Or None.
        rounding: `[k]`: how far apart rounding may leave two rows in each column of z. Or None.
    """

    z: Any
    centre: Array
    unit: Array
    basis: Array | None
    robust_weight: Array
    range_projector: Array | None = None
    rounding: Array | None = None

    def plane(self, u: Array, c: Array) -> Hyperplane:
        """Return the plane of x whose scores are `z·u + c`."""
        w = (u if self.basis is None else matmul(self.basis, u)) / self.unit
        return Hyperplane(w, c - matmul(self.centre, w))

    @property
    def stretch(self) -> Array:
        """`[k]`, such that `‖w‖ = ‖stretch · u‖` in `metric_coordinates`."""
        if self.basis is None:
            return 1 / self.unit
        return xp.full(self.z.shape[1], 1 / self.unit[0])


def sample_centre(
    x: Any, kept: Array | None, centred: bool, dtype: jnp.dtype, rows: Array | None = None
) -> tuple[Array, Array]:
    """Return a central value of each feature, and the few rows that it was taken from.

    A mean would follow an outlier, and round the other rows away.
    """
    sample = xp.take(x, spread_rows(len(x), kept) if rows is None else rows).astype(dtype)
    sample = xp.where(xp.isfinite(sample), sample, 0)
    return rough_median(sample) if centred else xp.zeros(x.shape[1], dtype), sample


def central_point(x: Array, kept: Array | None, centred: bool) -> Array:
    """Return a point near the kept rows. In sparse x only nearly full columns can be far from 0."""
    if not isinstance(x, Sparse):
        return sample_centre(x, kept, centred, x.dtype)[0]
    if not centred:
        return xp.zeros(x.width, x.dtype)
    sample = x[spread_rows(len(x), kept)[1::3]]
    full, origin = xp.all((sample != 0) & xp.isfinite(sample), axis=0), xp.zeros(x.width, x.dtype)
    return xp.only_if(xp.any(full), lambda: xp.where(full, rough_median(sample), 0), lambda: origin)


def centre_for_means(x: Any, kept: Array) -> Array:
    """Return a point near the kept rows, which is 0 wherever one of them is sparse."""
    centre = central_point(xp.stop_gradient(x), kept, True)
    if not isinstance(x, Sparse):
        return centre
    stored, weight = x.with_values((x.values != 0).astype(x.dtype)), kept.astype(x.dtype)
    return xp.where(xp.row_sum(weight, stored) == xp.sum(weight), centre, 0)


def _rows_by_size(x: Array, rows: Any, dtype: jnp.dtype) -> Array:
    """Return the indices of a few rows, in order of size.

    In this order, far rows can't carry a median of medians unless they are the majority. In
    another, 8 of 27 can.
    """
    rows = xp.asarray(rows)
    return rows[xp.argsort(xp.sum(xp.abs(x[rows].astype(dtype)), axis=1))]


def describe_columns(x: Array, kept: Array, centred: bool, dtype: jnp.dtype, rows: Any) -> Columns:
    """Describe the kept rows. Medians come from the few `rows`, as `spread_rows` picks them."""
    centre, sample = sample_centre(x, kept, centred, dtype, rows)

    def step(peak: Array, x: Array, kept: Array) -> tuple[Array, None]:
        return xp.maximum(peak, xp.max(xp.abs(_centred(x, kept, centre)), axis=0)), None

    peak = xp.max(xp.sweep_rows(step, xp.zeros_like(centre), x, kept)[0], axis=0)
    usual = rough_median(xp.abs(sample - centre[None]))
    return Columns(centre, xp.where(usual > 0, xp.maximum(usual, peak / LARGEST), peak), peak)


def _centred(x: Array, kept: Array, centre: Array) -> Array:
    return xp.where(kept[:, None], xp.asarray(x, centre.dtype) - centre[None], 0)


def _robust_weights(x: Array, kept: Array, columns: Columns, rows: Any) -> Array:
    def step(_: None, x: Array, kept: Array) -> tuple[None, Array]:
        distance = xp.abs(_centred(x, kept, columns.centre))
        return None, xp.max(distance * (1 / positive_or_one(columns.usual))[None], axis=1)

    return outlier_weights(xp.sweep_rows(step, None, x, kept)[1], kept, rows)


def outlier_weights(distance: Array, kept: Array, rows: Array | None = None) -> Array:
    """Return `Coordinates.robust_weight`, given how far out each row lies."""
    sample = distance[spread_rows(len(distance), kept) if rows is None else rows]
    limit = _OUTLIER * positive_or_one(rough_median(sample))
    return xp.where(kept, xp.square(limit / xp.maximum(distance, limit)), 0)


def _in_units(x: Array, kept: Array, columns: Columns, unit: Array, rows: Any) -> Coordinates:
    z = _centred(x, kept, columns.centre) * (1 / unit)[None]
    return Coordinates(z, columns.centre, unit, None, _robust_weights(x, kept, columns, rows))


def _moments(x: Array, coordinates: Coordinates, centred: bool) -> tuple[Array, Array, Array]:
    """Return each row's share of the weight, and the mean and spread of z. They read x, not z."""
    share = coordinates.robust_weight / positive_or_one(xp.sum(coordinates.robust_weight))

    def average(of: Callable[[Array], Array]) -> Array:
        def term(x: Array, share: Array) -> Array:
            return matmul(
                share, of(_centred(x, share > 0, coordinates.centre) * (1 / coordinates.unit)[None])
            )

        return xp.sum_rows(term, x, share)

    mean = average(lambda z: z) if centred else xp.zeros_like(coordinates.centre)
    return share, mean, xp.sqrt(average(lambda z: xp.square(z - mean[None])))


def metric_coordinates(
    x: Array, kept: Array, centred: bool, dtype: jnp.dtype, rows: Any, extra: Array | None = None
) -> Coordinates:
    """Return coordinates for a problem that depends on ‖w‖. They keep all that the rows span.

    Those of wide data also span the direction `extra`.
    """
    n, d = x.shape
    columns = describe_columns(x, kept, centred, dtype, rows)
    # Scaling small features up would only make their penalty overflow.
    unit = power_of_two(xp.maximum(columns.usual, 1))
    if d <= n:
        return _in_units(x, kept, columns, unit, rows)
    coordinates = _in_units(x, kept, columns, xp.full_like(unit, xp.max(unit)), rows)
    shrink = xp.pad(
        xp.sqrt(coordinates.robust_weight), (0, int(extra is not None)), constant_values=1
    )
    extra = None if extra is None else extra / power_of_two(xp.max(xp.abs(extra)))

    def features(which: Array) -> Array:
        z = _centred(x[:, which], kept, coordinates.centre[which]) * (1 / coordinates.unit[0])
        return z if extra is None else xp.concatenate([z, extra[None, which]])

    z, basis_times = row_basis(features, _moments(x, coordinates, False)[2], shrink)
    return coordinates._replace(z=xp.where(kept[:, None], z[:n], 0), basis=basis_times(None))


def affine_coordinates(
    x: Array, kept: Array, centred: bool, dtype: jnp.dtype, rows: Any
) -> Coordinates:
    """Return coordinates for a problem that no change of units affects.

    They drop the directions whose spread is only rounding, which nothing else would hold back.
    """
    n, d = x.shape
    # Taking far rows for the usual ones would make the others' spread look like rounding.
    rows = _rows_by_size(x, rows, dtype)
    columns = describe_columns(x, kept, centred, dtype, rows)
    coordinates = _in_units(x, kept, columns, power_of_two(columns.usual), rows)
    z, centre, unit, _, robust_weight, *_ = coordinates
    share, mean, spread = _moments(x, coordinates, centred)
    noise = dot_rounding(z, d) * (_ROUNDINGS * spread + xp.abs(centre / unit))
    varying = (spread > noise).astype(dtype)
    noise = xp.where(spread > noise, noise, 1)

    # In units of each column's noise, a direction is real if its spread exceeds 1.
    if d <= n:
        z = z * varying[None]
        mean = exact_mean(z, share) if centred else mean
        r = rank_revealing_factor(z, share, mean)
        size, directions = xp.principal_axes(r / noise[None])
        null = xp.where(size[:, None] > 1, 0, directions)
        range_projector = xp.eye(d, dtype=dtype) - matmul(null.T, null)
        range_projector = range_projector * (varying / noise)[:, None] * (varying * noise)[None]
        return Coordinates(
            z,
            centre,
            unit,
            None,
            robust_weight,
            range_projector,
            dot_rounding(z, d) * spread * varying,
        )

    def features(which: Array) -> Array:
        z = _centred(x[:, which], kept, centre[which]) / unit[None, which]
        return _centred(z, kept, mean[which]) * (varying / noise)[None, which]

    z, basis_times = row_basis(features, varying * spread / noise, xp.sqrt(robust_weight))
    size, directions = xp.principal_axes(xp.sqrt(share)[:, None] * z)
    real = xp.where(size[:, None] > math.sqrt(d / n), directions / size[:, None], 0).T
    z = xp.where(kept[:, None], matmul(z, real), 0)
    # An infinite unit gives a feature that is only rounding the coefficient 0.
    units = xp.where(varying > 0, unit * noise, xp.inf)
    rounding = xp.sqrt(xp.sum(real * real, axis=0))
    return Coordinates(
        z, centre + mean * unit, units, basis_times(real), robust_weight, None, rounding
    )


def projected(coordinates: Coordinates, x: Array, kept: Array) -> Coordinates:
    """Return the coordinates with each row of z computed from its own row of x alone.

    The QR of wide data spreads each row's rounding over the others, so that copies differ in z.
    """
    if coordinates.basis is None:
        return coordinates
    return coordinates._replace(
        z=matmul(_centred(x, kept, coordinates.centre) / coordinates.unit[None], coordinates.basis)
    )
