"""A covariance matrix, held as the rows that it is made of."""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import LARGEST, sample_centre
from jaxdisc._linalg.moments import gram
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, matmul, power_of_two

# Features within this factor of 1 need no change of unit.
_ORDINARY = 2.0**16
# Features are often computed, so a direction is real only if it exceeds this many roundings.
_ROUNDINGS = 8


class Covariance(NamedTuple):
    """`Σ = zᵀ diag(share) z`, for the features `x · gain`.

    Attributes:
        x: `[n, d]` rows as they were given, which are right to `x_eps`.
        gain: `[d]`.
        groups: `[groups, n]` flags of the rows that share a mean.
        z: The features less the mean of their group, or 0 if that is only rounding. NumPy may hold
            them `lazily`.
        share: `[n]` weights, which sum to 1.
        variances: `[d]`: the diagonal of Σ.
        rounding: `[d]`: the spread that rounding could give each feature at its means.
        matrix: Σ, without a derivative. It is None for wide data, where it would be too large.
    """

    x: Array
    x_eps: Any
    gain: Array
    groups: Array
    z: Array
    share: Array
    variances: Array
    rounding: Array
    matrix: Array | None

    @property
    def slack(self) -> Array:
        """The share of a feature's spread that may be rounding, in x or in our own sums."""
        return _ROUNDINGS * xp.maximum(self.x_eps, dot_rounding(self.share, max(self.x.shape)))

    @property
    def noise(self) -> Array:
        """`[d]`: the most spread that rounding could give each feature."""
        return self.rounding + self.slack * xp.sqrt(self.variances)

    @property
    def mean_variance(self) -> Array:
        """tr Σ / d."""
        return xp.sum(self.variances / len(self.variances))

    def times(self, v: Array) -> Array:
        """Return Σ times each row of `v: [k, d]`."""
        return matmul(matmul(v, self.z.T) * self.share[None], self.z)

    def scaled(self, gain: Array) -> "Covariance":
        """Return the covariance of the features times `[d]` factors."""
        return self._replace(
            gain=self.gain * gain,
            z=xp.rowwise(lambda z: z * gain[None], self.z),
            variances=self.variances * gain * gain,
            rounding=self.rounding * gain,
            matrix=None if self.matrix is None else self.matrix * gain[:, None] * gain[None],
        )


def pooled_covariance(
    x: Array, x_eps: float, share: Array, centre: Array, shifts: Array, groups: Array
) -> Covariance:
    """Return the covariance within groups of rows, whose means are `centre + shifts`."""
    kept, means = share > 0, centre[None] + shifts
    sample = sample_centre(xp.stop_gradient(x), kept, False, share.dtype)[1]
    gain = 1 / _middle_unit(xp.max(xp.abs(sample - centre[None]), axis=0))

    def centred(x: Array, kept: Array, group: Array) -> Array:
        z = x - (means if len(means) == 1 else xp.take(means, group))
        z = xp.only_if(gain != 1, lambda: z * gain, lambda: z)
        # A row of weight 0 keeps its derivative in that weight, but must overflow no product.
        limit = xp.where(kept, xp.inf, xp.full(len(z), LARGEST, z.dtype))[:, None]
        return xp.only_if(~xp.all(kept), lambda: xp.clip(z, -limit, limit), lambda: z)

    def squares() -> Array:
        return matmul(share, xp.lazily(xp.square, z))

    tall = len(x) >= x.shape[1]
    z = (xp.lazily if tall else xp.rowwise)(centred, x, kept, xp.argmax(groups, axis=0))
    matrix = gram(z, share) if tall else None
    variances = squares() if matrix is None else xp.diagonal(matrix)
    if tall and xp.has_derivatives:
        variances = xp.straight_through(variances, squares())

    errors = x_eps * xp.abs(means) + _ROUNDINGS * dot_rounding(share, len(x)) * xp.abs(shifts)
    rounding = xp.stop_gradient(gain * xp.max(errors, axis=0))
    gains = xp.full_like(rounding, gain)
    whole = Covariance(x, x_eps, gains, groups, z, share, variances, rounding, matrix)
    blurred = (variances <= xp.square(rounding)) & (variances > 0)
    return xp.only_if(xp.any(blurred), lambda: _without(whole, blurred), lambda: whole)


def _without(covariance: Covariance, features: Array) -> Covariance:
    """Return the covariance with no spread in the flagged features, and the same derivatives."""
    cleared = covariance.scaled((~features).astype(covariance.share.dtype))
    z = xp.straight_through(cleared.z, covariance.z)
    return covariance._replace(z=z, variances=cleared.variances, matrix=cleared.matrix)


def _middle_unit(size: Array) -> Array:
    """Return a unit between the sizes of the columns, in which their squares stay in range."""
    high = xp.max(size)
    low = xp.maximum(xp.min(xp.where(size > 0, size, high)), high / LARGEST**2)
    ordinary = (high < _ORDINARY) & (low > 1 / _ORDINARY)
    return xp.where(ordinary, 1, power_of_two(xp.sqrt(high) * xp.sqrt(low)))
