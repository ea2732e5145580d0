"""The pseudo-inverse of a shrunk covariance, with its rank judged in each feature's own unit."""

import math
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.covariance import Covariance, gram
from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import inverse_root, plus_diagonal, r_factor
from jaxdisc._linalg.least_norm import least_norm_root
from jaxdisc._linalg.row_space import GRAM_CONDITION, by_gram
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul, norm, positive_or_one

# Enough steps of power iteration to find a norm within a small factor.
_POWER_STEPS = 3
# Centring a row and taking its coordinates may round it this many times.
_CENTRING = 4


class Shrunk(NamedTuple):
    """`S = keep · Σ + ridge · I`."""

    covariance: Covariance
    keep: Array
    ridge: Array

    def times(self, v: Array) -> Array:
        """Return S times each row of `v: [k, d]`."""
        return self.keep * self.covariance.times(v) + self.ridge * v


class PseudoInverse(NamedTuple):
    """S⁺, to about three digits or better. Its methods act on each row of `v: [k, d]`.

    Attributes:
        root: A square whose product with its transpose is S⁺.
        null: A square whose columns are 0, or an orthonormal basis of the null space.
        span: For wide data, `[n, d]` rows that are 0 or orthonormal and span those of Σ. The
            squares are in their coordinates.
        ridge: What S is outside that span.
    """

    root: Array
    null: Array
    span: Array | None
    ridge: Array

    def times(self, v: Array) -> Array:
        """Return S⁺v."""
        return self._apply(self.root, xp.where(self.ridge > 0, 1 / self.ridge, 0), v)

    def null_part(self, v: Array) -> Array:
        """Return the projection of v on the null space."""
        return self._apply(self.null, (self.ridge == 0).astype(v.dtype), v)

    @property
    def is_singular(self) -> Array:
        return xp.any(self.null != 0) | ((self.ridge == 0) & (self.span is not None))

    def _apply(self, square: Array, outside: Array, v: Array) -> Array:
        if self.span is None:
            return matmul(matmul(v, square), square.T)
        inside = xp.products(v, self.span)
        rest = v - matmul(inside, self.span)
        # A small ridge magnifies whatever one projection leaves inside the span, so project twice.
        inside = matmul(matmul(inside, square), square.T) - outside * xp.products(rest, self.span)
        return matmul(inside, self.span) + outside * rest


class Reduced(NamedTuple):
    """The rows of a covariance and their Gram matrix, in the coordinates of a `span` if wide."""

    z: Array
    matrix: Array
    rounding: Array
    span: Array | None


def reduced(covariance: Covariance) -> Reduced:
    """Do the part of the factorisation that is the same for every shrinkage."""
    z, share, variances, rounding, spanning, matrix = xp.stop_gradient(covariance)
    if matrix is not None:
        return Reduced(z, matrix, rounding, None)
    n, d = z.shape
    basis = by_gram(Design(z, xp.zeros(d, z.dtype)), spanning, False)[2]
    assert basis.turn is not None
    span = matmul(basis.turn.T, basis.rows)
    z = matmul(xp.where(share[:, None] > 0, z, 0), span.T)
    # The errors of d features add up in the n directions that the rows span.
    errors = xp.square(rounding) + (_CENTRING * epsilon(z)) ** 2 * variances
    rounding = xp.sqrt(xp.products(errors, xp.square(span))) * (1 + math.sqrt(d / n))
    return Reduced(z, gram(z, share), rounding, span)


def pseudo_inverse(shrunk: Shrunk, rows: Reduced) -> PseudoInverse:
    """Factor S by Cholesky's method, or if that would lose too much, by QR and an SVD."""
    share, keep, ridge = xp.stop_gradient((shrunk.covariance.share, shrunk.keep, shrunk.ridge))
    matrix, rounding = plus_diagonal(keep * rows.matrix, ridge), xp.sqrt(keep) * rows.rounding
    squares, identity = xp.diagonal(matrix), xp.eye(len(matrix), dtype=matrix.dtype)
    varies = squares > xp.square(rounding)
    both = varies[:, None] & varies[None]
    root = xp.where(both, inverse_root(xp.where(both, matrix, identity)), 0)
    # Every direction must stand clear of the rounding of x, and of that of the Gram matrix.
    noise = rounding + xp.sqrt(squares * epsilon(matrix) ** -GRAM_CONDITION)
    sound = _spectral_norm(noise[:, None] * root) < 1

    def thorough() -> tuple[Array, Array]:
        r = r_factor(rows.z, keep * share, xp.zeros_like(squares))
        r = xp.qr_r(xp.concatenate([r, xp.sqrt(ridge) * identity]))
        return least_norm_root(r, rounding, xp.ones_like(squares))[:2]

    root, null = xp.when(~sound, thorough, (root, xp.where(both, 0, identity)))
    return PseudoInverse(root, null, rows.span, ridge)


def _spectral_norm(a: Array) -> Array:
    """Estimate the greatest singular value from below, starting from the longest row."""
    v = matmul(at_greatest(xp.sum(a * a, axis=1)).astype(a.dtype), a)
    for _ in range(_POWER_STEPS):
        v = matmul(matmul(a, v / positive_or_one(norm(v))), a)
    return xp.sqrt(norm(v))
