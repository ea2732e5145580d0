"""The span of wide rows, in which a problem has as many unknowns as rows."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.factor import inverse_root
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul

# A Gram matrix will do while the trace of its inverse, at a unit diagonal, is under this power of
# eps. Its basis is then orthonormal to the remaining digits.
GRAM_CONDITION = -0.625


class RowSpace(NamedTuple):
    """The `[d, n]` basis `rowsᵀ turn`."""

    rows: Array
    turn: Array

    def lift(self, u: Array) -> Array:
        """Return the direction with these coordinates."""
        return matmul(matmul(u, self.turn.T), self.rows)

    def project(self, w: Array) -> Array:
        """Return the coordinates of a direction."""
        return matmul(matmul(w, self.rows.T), self.turn)


def by_gram(
    rows: Array, kept: Array, by_qr: Callable[[], tuple[Array, Array]]
) -> tuple[Array, RowSpace]:
    """Return the coordinates of some rows, which are 0 unless `kept`, and their basis.

    Both come from a Cholesky factor, or from `by_qr` if squaring loses too much.
    """
    gram = matmul(rows, rows.T)
    padded = xp.plus_diagonal(gram, (~kept).astype(gram.dtype))
    turn, squares = inverse_root(padded), xp.diagonal(padded)
    sound = xp.sum(matmul(squares, turn * turn)) < epsilon(gram) ** GRAM_CONDITION
    sound = sound & xp.all(squares > xp.finfo(gram.dtype).tiny ** 0.5)

    def thorough() -> tuple[Array, RowSpace]:
        z, basis = by_qr()
        return z, RowSpace(basis.T, xp.eye(len(z), dtype=z.dtype))

    return xp.when(~sound, thorough, (matmul(gram, turn), RowSpace(rows, turn)))
