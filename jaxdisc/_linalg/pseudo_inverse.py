"""The pseudo-inverse of a shrunk covariance, with its rank judged in each feature's own unit."""

import math
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.covariance import Covariance
from jaxdisc._linalg.factor import inverse_root, rank_revealing_factor, row_basis
from jaxdisc._linalg.least_norm import least_norm_root, null_noise
from jaxdisc._linalg.moments import gram
from jaxdisc._linalg.row_space import GRAM_CONDITION, RowSpace, by_gram
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul, norm, positive_or_one
from jaxdisc._runtime.sparse import kept_rows

# An error of this share of w is not worth another factorisation.
_HARMLESS = 1e-4
# Enough steps of power iteration to find a norm within a small factor.
_POWER_STEPS = 3
# A projection leaves eps of a vector inside the span, which a ridge far below the largest variance
# magnifies. Each repeat leaves eps of that.
_PROJECTIONS = 4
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
        span: For wide data, a basis of the rows of Σ. The squares are in its coordinates.
        ridge: What S is outside that span.
    """

    root: Array
    null: Array
    span: RowSpace | None
    ridge: Array

    def times(self, v: Array) -> Array:
        """Return S⁺v."""
        return self._apply(self.root, xp.where(self.ridge > 0, 1 / self.ridge, 0), v)

    def refined(self, shrunk: Shrunk, v: Array) -> Array:
        """Return S⁺v after a step of iterative refinement, which wins back what squaring lost."""
        w = self.times(v)
        # Outside the span w is right already, and the residual is only rounding.
        return w + self._apply(self.root, xp.zeros_like(self.ridge), v - shrunk.times(w))

    def null_part(self, v: Array) -> Array:
        """Return the projection of v on the null space."""
        return self._apply(self.null, (self.ridge == 0).astype(v.dtype), v)

    @property
    def is_singular(self) -> Array:
        return xp.any(self.null != 0) | ((self.ridge == 0) & (self.span is not None))

    def _apply(self, square: Array, outside: Array, v: Array) -> Array:
        if self.span is None:
            return matmul(matmul(v, square), square.T)
        span = self.span

        def project(_: Array, parts: tuple[Array, Array]) -> tuple[Array, Array]:
            more = span.project(parts[1])
            return parts[0] + more, parts[1] - span.lift(more)

        start = xp.zeros((len(v), len(square)), v.dtype), v
        inside, rest = xp.fori_loop(0, xp.where(outside > 0, _PROJECTIONS, 1), project, start)
        return span.lift(matmul(matmul(inside, square), square.T)) + outside * rest


class Reduced(NamedTuple):
    """The rows of a covariance and their Gram matrix, in the coordinates of a `span` if wide."""

    z: Array
    matrix: Array
    rounding: Array
    span: RowSpace | None


def reduced(covariance: Covariance) -> Reduced:
    """Do the part of the factorisation that is the same for every shrinkage."""
    z, share, variances, rounding, implied, matrix = xp.stop_gradient(covariance)
    if matrix is not None:
        return Reduced(z, matrix, rounding, None)
    (n, d), spanning = z.shape, (share > 0) & ~xp.any(implied, axis=0)
    rows = kept_rows(z, spanning)

    def by_qr() -> tuple[Array, Array]:
        """Let a far row count in full, so that it gets its own axis."""
        own, basis_times = row_basis(lambda which: rows[:, which], variances, xp.ones_like(share))
        return kept_rows(own, spanning), basis_times(None)

    coordinates, span = by_gram(rows, spanning, by_qr)
    picks = implied.astype(z.dtype)
    coordinates += matmul(picks.T, span.project(matmul(picks, z)))

    # A direction's error is a mean of its features'. Those of d features add up in n directions.
    errors = xp.square(rounding) + (_CENTRING * epsilon(z)) ** 2 * variances
    squares = RowSpace(*map(xp.square, span))
    total, weight = squares.project(xp.stack([errors, xp.ones_like(errors)]))
    rounding = xp.sqrt(total / positive_or_one(weight)) * (1 + math.sqrt(d / n))
    # A QR fills its basis up with directions that hold only rounding. They belong outside the span.
    real = (matmul(share, xp.square(coordinates)) > xp.square(rounding)).astype(z.dtype)
    coordinates, span = coordinates * real[None], span._replace(turn=span.turn * real[None])
    return Reduced(coordinates, gram(coordinates, share), rounding * real, span)


def pseudo_inverse(shrunk: Shrunk, rows: Reduced) -> PseudoInverse:
    """Factor S by Cholesky's method, or if that would lose too much, by QR and an SVD."""
    share, keep, ridge = xp.stop_gradient((shrunk.covariance.share, shrunk.keep, shrunk.ridge))
    matrix, rounding = xp.plus_diagonal(keep * rows.matrix, ridge), xp.sqrt(keep) * rows.rounding
    squares, identity = xp.diagonal(matrix), xp.eye(len(matrix), dtype=matrix.dtype)
    varies = squares > xp.square(rounding)
    both = varies[:, None] & varies[None]
    root = xp.where(both, inverse_root(xp.where(both, matrix, identity)), 0)
    # Every direction must stand clear of the rounding of x, and of that of the Gram matrix.
    noise = rounding + xp.sqrt(squares * epsilon(matrix) ** -GRAM_CONDITION)
    sound = _spectral_norm(noise[:, None] * root) < 1

    def thorough() -> tuple[Array, Array]:
        r = rank_revealing_factor(rows.z, keep * share, xp.zeros_like(squares))
        r = xp.qr_r(xp.concatenate([r, xp.sqrt(ridge) * identity]))
        # A constant feature has no size of its own, and a large one would blur the null space.
        least = epsilon(r) * xp.sqrt(xp.min(xp.where(squares > 0, squares, xp.max(squares))))
        return least_norm_root(r, xp.maximum(rounding, least), xp.ones_like(squares))[:2]

    root, null = xp.when(~sound, thorough, (root, xp.where(both, 0, identity)))
    return PseudoInverse(root, null, rows.span, ridge)


def without_null_noise(shrunk: Shrunk, rows: Reduced, v: Array, w: Array) -> Array:
    """Return `w = S⁺v` for one vector, less its part in the null space of Σ if that is rounding.

    Only the ridge holds w there, so a small one would magnify the rounding of v.
    """
    shrunk, v, fixed = xp.stop_gradient((shrunk, v, w))
    covariance, one = shrunk.covariance, xp.ones_like(shrunk.ridge)
    spread = xp.sqrt(covariance.variances)

    def cleaned() -> Array:
        inverse = pseudo_inverse(Shrunk(covariance, one, 0 * one), rows)
        part = inverse.null_part(inverse.null_part(v[None]))[0]
        # The null space is known as closely as rounding leaves the rows, so far out it is less so.
        reach = 1 + xp.sqrt(xp.abs(matmul(v, inverse.times(v[None])[0])))
        noise = null_noise(spread, covariance.rounding) * reach
        is_rounding = norm(part) <= norm(noise * part / positive_or_one(norm(part)))
        return xp.where(is_rounding, fixed - inverse.null_part(fixed[None])[0], fixed)

    magnified = epsilon(v) * norm(spread + xp.abs(v)) > _HARMLESS * shrunk.ridge * norm(fixed)
    return xp.straight_through(xp.when(magnified & (shrunk.ridge > 0), cleaned, fixed), w)


def _spectral_norm(a: Array) -> Array:
    """Estimate the greatest singular value from below, starting from the longest row."""
    v = matmul(at_greatest(xp.sum(a * a, axis=1)).astype(a.dtype), a)
    for _ in range(_POWER_STEPS):
        v = matmul(matmul(a, v / positive_or_one(norm(v))), a)
    return xp.sqrt(norm(v))
