"""The span of wide rows, in which a problem has as many unknowns as rows."""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.covariance import Covariance
from jaxdisc._linalg.dependence import independent_rows
from jaxdisc._linalg.factor import inverse_root, row_basis
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul, norm
from jaxdisc._runtime.sparse import kept_rows

#: A Gram matrix will do while its inverse, at a unit diagonal, is under this power of eps. What is
#: computed from it is then right to the remaining digits.
GRAM_CONDITION = -0.625


class RowSpace(NamedTuple):
    """The `[d, n]` basis `rowsᵀ turn`, whose columns are orthonormal or 0."""

    rows: Array
    turn: Array

    def lift(self, u: Array) -> Array:
        """Return the direction with these coordinates."""
        return matmul(matmul(u, self.turn.T), self.rows)

    def project(self, w: Array) -> Array:
        """Return the coordinates of a direction."""
        return matmul(matmul(w, self.rows.T), self.turn)


def row_space(covariance: Covariance) -> tuple[Array, RowSpace]:
    """Return the coordinates of a covariance's rows, and their basis.

    Both come from a Cholesky factor, or from a QR if the rows are nearly dependent.
    """
    z, share = covariance.z, covariance.share
    # In each group, the mean and the other rows imply the heaviest one.
    members = xp.where(covariance.groups, share[None], 0)
    implied = xp.vmap(at_greatest)(members) & (members > 0)
    spanning = (share > 0) & ~xp.any(implied, axis=0)
    rows = kept_rows(z, spanning)
    gram = matmul(rows, rows.T)
    padded = xp.plus_diagonal(gram, (~spanning).astype(z.dtype))
    span, squares = RowSpace(rows, inverse_root(padded)), xp.diagonal(gram)
    picks = implied.astype(z.dtype)
    coordinates = matmul(gram, span.turn) + matmul(picks.T, span.project(matmul(picks, z)))

    # Every direction must stand clear of the rounding of x, and of that of the Gram matrix.
    relative = epsilon(z) ** -GRAM_CONDITION + xp.square(covariance.slack)
    noise = xp.where(spanning, relative * squares + xp.sum(xp.square(covariance.rounding)), 0)
    sound = xp.sum(matmul(noise, xp.square(span.turn))) < 1
    sound = sound & xp.all(xp.diagonal(padded) > xp.finfo(z.dtype).tiny ** 0.5)

    # This basis is as large as x. As the rows times a square, it would be far from orthonormal.
    def by_qr() -> tuple[Array, RowSpace]:
        rows, real = independent_rows(covariance)
        basis = row_basis(lambda which: rows[:, which], norm(rows.T), xp.ones_like(share))[1](None)
        basis = xp.where(real[None], basis, 0)
        identity = xp.eye(len(z), dtype=z.dtype)
        return matmul(xp.asarray(kept_rows(z, share > 0)), basis), RowSpace(basis.T, identity)

    return xp.when(~sound, by_qr, (coordinates, span))
