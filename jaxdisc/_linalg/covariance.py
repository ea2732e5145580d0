"""A covariance matrix, held as the rows that it is made of."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import LARGEST, sample_centre
from jaxdisc._linalg.moments import gram, mean_from
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul, power_of_two

# Features within this factor of 1 need no change of unit.
_ORDINARY = 2.0**16
# Rounding a mean matters if it lies this many ranges of its feature from the origin.
_FAR = 4


class Covariance(NamedTuple):
    """`Σ = zᵀ diag(share) z`.

    Attributes:
        z: `[n, d]` rows, each less the mean of its group.
        share: `[n]` weights, which sum to 1.
        variances: `[d]`: the diagonal of Σ.
        rounding: `[d]`: the spread that rounding x could give each feature.
        implied: `[groups, n]` flags of one row in each group, which the others and the mean imply.
        matrix: Σ, or None for wide data, where it would be a square of the long side.
    """

    z: Array
    share: Array
    variances: Array
    rounding: Array
    implied: Array
    matrix: Array | None

    @property
    def varies(self) -> Array:
        """Which features vary by more than rounding."""
        return self.variances > xp.square(self.rounding)

    @property
    def mean_variance(self) -> Array:
        """tr Σ / d."""
        return xp.sum(self.variances / len(self.variances))

    def times(self, v: Array) -> Array:
        """Return Σ times each row of `v: [k, d]`."""
        return matmul(xp.products(v, self.z) * self.share[None], self.z)

    def squared_norm(self, scale: Array) -> Array:
        """Return `‖diag(scale) Σ diag(scale)‖²`, in the Frobenius norm."""
        if self.matrix is not None:
            return xp.sum(xp.square(self.matrix * scale[:, None] * scale[None]))
        z = self.z * scale[None]
        products = matmul(self.share[:, None] * z, z.T)
        return xp.sum(products * products.T)


class Means(NamedTuple):
    """The mean of each group, as `centre + shift` to keep more digits, and the unit of z."""

    centres: list[Array]
    shifts: list[Array]
    unit: Array


def pooled_covariance(
    x: Array, share: Array, positive: Array | None = None
) -> tuple[Covariance, Means]:
    """Return the covariance of `x / unit` within two classes, or within all rows, and the means.

    Rows are first measured from a median of their group. That is exact for features far from the
    origin, and leaves exactly 0 of a constant one.
    """
    fixed, kept = xp.stop_gradient(x), share > 0
    groups = [xp.ones_like(kept)] if positive is None else [~positive, positive]
    samples = [sample_centre(fixed, kept & group, True, x.dtype) for group in groups]
    centres = [centre for centre, _ in samples]
    size = xp.maximum(xp.abs(centres[0]), xp.abs(centres[-1]))
    both = xp.concatenate([sample for _, sample in samples])
    spread = xp.max(xp.abs(both - centres[0][None]), axis=0)
    unit = _middle_unit(spread)

    def of_each_row(values: Sequence[Array]) -> Array:
        if positive is None:
            return values[0][None]
        return xp.take(xp.stack(values), positive.astype(xp.int32))

    own = [xp.where(group, share, 0) for group in groups]
    shifts = [mean_from(x, centre, weight) for centre, weight in zip(centres, own, strict=True)]
    z = xp.only_if(
        xp.any(size > _FAR * spread),
        lambda: (x - of_each_row(centres)) - of_each_row(shifts),
        lambda: x - of_each_row([c + s for c, s in zip(centres, shifts, strict=True)]),
    )
    z = xp.only_if(unit != 1, lambda: z * (1 / unit), lambda: z)
    # A row of weight 0 keeps its derivative in that weight, but must overflow no product.
    limit = xp.where(kept, xp.inf, xp.full_like(share, LARGEST))[:, None]
    z = xp.only_if(~xp.all(kept), lambda: xp.clip(z, -limit, limit), lambda: z)

    matrix = gram(z, share) if len(z) >= z.shape[1] else None
    variances = xp.sum(share[:, None] * z * z, axis=0) if matrix is None else xp.diagonal(matrix)
    rounding = xp.where(variances > 0, epsilon(z) * size / unit, 0)
    implied = xp.stack([at_greatest(weight) for weight in own])
    return Covariance(z, share, variances, rounding, implied, matrix), Means(centres, shifts, unit)


def _middle_unit(size: Array) -> Array:
    """Return a unit between the sizes of the columns, in which their squares stay in range."""
    high = xp.max(size)
    low = xp.maximum(xp.min(xp.where(size > 0, size, high)), high / LARGEST**2)
    ordinary = (high < _ORDINARY) & (low > 1 / _ORDINARY)
    return xp.where(ordinary, 1, power_of_two(xp.sqrt(high) * xp.sqrt(low)))
