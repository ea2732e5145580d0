"""A covariance matrix, held as the rows that it is made of."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import LARGEST, sample_centre
from jaxdisc._linalg.design import Design
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul, positive_or_one, power_of_two


class Covariance(NamedTuple):
    """`Σ = zᵀ diag(share) z`.

    Attributes:
        z: `[n, d]` rows, each less the mean of its group.
        share: `[n]` weights, which sum to 1.
        variances: `[d]`: the diagonal of Σ.
        rounding: `[d]`: the spread that rounding x could give each feature.
        spanning: `[n]`: the rows with a share, less one of each group, which the others imply.
        matrix: Σ, or None for wide data, where it would be a square of the long side.
    """

    z: Array
    share: Array
    variances: Array
    rounding: Array
    spanning: Array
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
    """The mean of each group, as `centre + unit · shift`. The two parts keep twice the digits."""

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
    fixed, kept = xp.stop_gradient(x), xp.stop_gradient(share) > 0
    groups = [xp.ones_like(kept)] if positive is None else [~positive, positive]
    samples = [sample_centre(fixed, kept & group, True, x.dtype) for group in groups]
    centres = [centre for centre, _ in samples]
    unit = _middle_unit(xp.concatenate([sample - centres[0][None] for _, sample in samples]))

    def of_each_row(values: Sequence[Array]) -> Array:
        first, last = values[0][None], values[-1][None]
        return first if positive is None else xp.where(positive[:, None], last, first)

    z = x - of_each_row(centres)
    z *= 1 / unit
    own = [xp.where(group, share, 0) for group in groups]
    shifts = [matmul(weight / positive_or_one(xp.sum(weight)), z) for weight in own]
    z -= of_each_row(shifts)

    matrix = gram(z, share) if len(z) >= z.shape[1] else None
    variances = xp.sum(share[:, None] * z * z, axis=0) if matrix is None else xp.diagonal(matrix)
    size = xp.maximum(xp.abs(centres[0]), xp.abs(centres[-1])) / unit
    rounding = xp.where(variances > 0, epsilon(z) * size, 0)
    spanning = kept & ~at_greatest(own[0]) & ~at_greatest(own[-1])
    return Covariance(z, share, variances, rounding, spanning, matrix), Means(centres, shifts, unit)


def gram(z: Array, share: Array) -> Array:
    """Return `zᵀ diag(share) z`, summed in blocks of rows but differentiated as one product."""
    fixed, weight = xp.stop_gradient((z, share))
    value = Design(fixed, xp.zeros(z.shape[1], z.dtype)).gram(weight)
    return xp.straight_through(value, matmul(z.T * share[None], z)) if xp.has_derivatives else value


def _middle_unit(sample: Array) -> Array:
    """Return a unit between the sizes of the columns, in which their squares stay in range."""
    size = xp.max(xp.abs(sample), axis=0)
    high = xp.max(size)
    low = xp.maximum(xp.min(xp.where(size > 0, size, high)), high / LARGEST**2)
    return power_of_two(xp.sqrt(high) * xp.sqrt(low))
