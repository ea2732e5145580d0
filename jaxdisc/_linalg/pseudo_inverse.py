"""The pseudo-inverse of a shrunk covariance, without the directions that are only rounding."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg.covariance import Covariance
from jaxdisc._linalg.dependence import column_range
from jaxdisc._linalg.factor import inverse_root, r_factor
from jaxdisc._linalg.moments import gram
from jaxdisc._linalg.row_space import GRAM_CONDITION, RowSpace, row_space
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul, norm, positive_or_one

# The bound on the rounding of a mean is usually at least this many times too great.
_OVERSTATED = 32
# Enough steps of power iteration to find a norm within a small factor.
_POWER_STEPS = 3
# A projection leaves eps of a vector inside the span, which a ridge far below the largest variance
# magnifies. Each repeat leaves eps of that.
_PROJECTIONS = 4


class Shrunk(NamedTuple):
    """`S = keep · Σ + ridge · I`."""

    covariance: Covariance
    keep: Array
    ridge: Array

    def times(self, v: Array) -> Array:
        """Return S times each row of `v: [k, d]`."""
        return self.keep * self.covariance.times(v) + self.ridge * v


class PseudoInverse(NamedTuple):
    """S⁺. Its methods act on each row of `v: [k, d]`.

    Attributes:
        root: A square whose product with its transpose is S⁺ on the range of Σ.
        null: For tall data, a square whose columns are 0 or an orthonormal basis of the rest.
        span: For wide data, a basis of that range. `root` is in its coordinates.
        ridge: What S is outside the range.
        holds_means: Whether the groups' means are known to differ only by rounding out there.
    """

    root: Array
    null: Array | None
    span: RowSpace | None
    ridge: Array
    holds_means: Array

    def parts(self, v: Array) -> tuple[Array, Array]:
        """Return the coordinates of v in the range of Σ, and its part outside."""
        if (span := self.span) is None:
            assert self.null is not None
            return v, matmul(matmul(v, self.null), self.null.T)

        def project(_: Array, parts: tuple[Array, Array]) -> tuple[Array, Array]:
            more = span.project(parts[1])
            return parts[0] + more, parts[1] - span.lift(more)

        start = xp.zeros((len(v), len(self.root)), v.dtype), v
        return xp.fori_loop(0, xp.where(self.ridge > 0, _PROJECTIONS, 1), project, start)

    def times(self, v: Array, outside: bool = True) -> Array:
        """Return S⁺v, or only its part in the range of Σ."""
        inside, rest = self.parts(v)
        w = matmul(matmul(inside, self.root), self.root.T)
        w = w if self.span is None else self.span.lift(w)
        return w + xp.where(self.ridge > 0, 1 / self.ridge, 0) * rest if outside else w

    def refined(self, shrunk: Shrunk, v: Array) -> Array:
        """Return S⁺v after a step of iterative refinement, which wins back what squaring lost."""
        w = self.times(v)
        # Outside the range w is right already, and the residual is only rounding.
        return w + self.times(v - shrunk.times(w), outside=False)

    def null_part(self, v: Array) -> Array:
        """Return the projection of v on the null space of S."""
        return xp.where(self.ridge == 0, self.parts(v)[1], 0)

    @property
    def is_singular(self) -> Array:
        return (self.ridge == 0) & (True if self.null is None else xp.any(self.null != 0))


class Reduced(NamedTuple):
    """The rows of a covariance and their Gram matrix, in the coordinates of a `span` if wide."""

    z: Array
    matrix: Array
    span: RowSpace | None


def reduced(covariance: Covariance) -> Reduced:
    """Do the part of the factorisation that is the same for every shrinkage."""
    covariance = xp.stop_gradient(covariance)
    if covariance.matrix is not None:
        return Reduced(covariance.z, covariance.matrix, None)
    coordinates, span = row_space(covariance)
    return Reduced(coordinates, gram(coordinates, covariance.share), span)


def pseudo_inverse(shrunk: Shrunk, rows: Reduced, v: Array, dtype: Any) -> PseudoInverse:
    """Factor S by Cholesky's method, or by QR if that could spoil S⁺v in this dtype."""
    (covariance, keep, ridge), v = xp.stop_gradient((shrunk, v))
    matrix = xp.plus_diagonal(keep * rows.matrix, ridge)
    squares, identity = xp.diagonal(matrix), xp.eye(len(matrix), dtype=matrix.dtype)
    varies = squares > 0
    both = varies[:, None] & varies[None]
    root = xp.where(both, inverse_root(xp.where(both, matrix, identity)), 0)
    squaring = xp.sqrt(squares * epsilon(matrix) ** -GRAM_CONDITION)

    def by_qr(basis: Array) -> Array:
        """Return the root in a basis whose columns may be 0. A ridge needs the identity."""
        r = r_factor(rows.z, keep * covariance.share, xp.zeros_like(squares))
        basis = xp.where(ridge > 0, identity, basis)
        diagonal = xp.where(xp.any(basis != 0, axis=0), xp.sqrt(ridge), 1)
        stacked = xp.concatenate([matmul(r, basis), identity * diagonal[None]])
        return matmul(basis, xp.inverse_upper(xp.qr_r(stacked)))

    if rows.span is not None:
        sound = _spectral_norm(squaring[:, None] * root) < 1
        root = xp.when(~sound, lambda: by_qr(xp.where(both, identity, 0)), root)
        inverse = PseudoInverse(root, None, rows.span, ridge, sound)
        return inverse._replace(holds_means=_spans(inverse, covariance, v))

    def thorough() -> tuple[Array, Array, Array]:
        basis, null, holds_means = column_range(covariance)
        root = by_qr(basis)
        return root - matmul(null, matmul(null.T, root)), null, holds_means

    # Every direction must stand clear of the rounding of x, and of that of the Gram matrix.
    noise = xp.where(covariance.variances > 0, covariance.noise, 0)
    sound = _spectral_norm((xp.sqrt(keep) * noise + squaring)[:, None] * root) < 1
    # Where only the ridge holds w, it must not magnify the rounding of v.
    held = 2 * ridge * xp.square(_spectral_norm(xp.where(noise[:, None] > 0, root, 0))) > 1
    harmless = _OVERSTATED * float(np.finfo(dtype).eps) ** 0.5
    size = norm(matmul(matmul(v, root), root.T).ravel())
    sound = sound & ~(held & (xp.max(noise) > harmless * ridge * size))
    quick = root, xp.where(both, 0, identity), xp.zeros_like(sound)
    root, null, holds_means = xp.when(~sound, thorough, quick)
    return PseudoInverse(root, null, None, ridge, holds_means)


def _spans(inverse: PseudoInverse, covariance: Covariance, v: Array) -> Array:
    """Return whether the part of v outside the span is only rounding, in every feature."""
    inside, rest = inverse.parts(v)
    # The span is known as closely as rounding leaves the rows, so far out it is less so.
    reach = 1 + norm(matmul(inside, inverse.root))
    constant = (covariance.variances == 0)[None] & (v == 0)
    return xp.all((xp.abs(rest) <= reach[:, None] * covariance.noise[None]) | constant)


def _spectral_norm(a: Array) -> Array:
    """Estimate the greatest singular value from below, starting from the longest row."""
    v = matmul(at_greatest(xp.sum(a * a, axis=1)).astype(a.dtype), a)
    for _ in range(_POWER_STEPS):
        v = matmul(matmul(a, v / positive_or_one(norm(v))), a)
    return xp.sqrt(norm(v))
