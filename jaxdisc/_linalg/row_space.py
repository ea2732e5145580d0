"""The span of wide rows, in which a problem has as many unknowns as rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import metric_coordinates
from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import inverse_root
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul

# A Gram matrix will do while the trace of its inverse, at a unit diagonal, is under this power of
# eps. Its basis is then orthonormal to the remaining digits, and the proofs' sums mend the rest.
GRAM_CONDITION = -0.625


class RowSpace(NamedTuple):
    """The `[d, n]` basis `rowsᵀ turn`. With no `turn` it is orthonormal to rounding."""

    rows: Array
    turn: Array | None = None

    def lift(self, u: Array) -> Array:
        """Return the direction with these coordinates."""
        return matmul(u if self.turn is None else matmul(u, self.turn.T), self.rows)

    def project(self, w: Array) -> Array:
        """Return the coordinates of a direction."""
        u = matmul(w, self.rows.T)
        return u if self.turn is None else matmul(u, self.turn)


def by_householder(x: Array, kept: Array, centred: bool) -> tuple[Array, Array, RowSpace]:
    """Return a centre, the coordinates of the centred rows, and their basis."""
    z, centre, unit, basis, *_ = metric_coordinates(x, kept, centred, x.dtype)
    assert basis is not None
    return centre, z * unit[0], RowSpace(basis.T)


def by_gram(
    design: Design, kept: Array, centred: bool, fallback: Callable[..., Any] = by_householder
) -> tuple[Array, Array, RowSpace]:
    """Return the same from a Cholesky factor, or the `fallback`'s if squaring loses too much."""
    rows = xp.where(kept[:, None], design.rows(None), 0)
    gram = matmul(rows, rows.T)
    padded = xp.plus_diagonal(gram, (~kept).astype(gram.dtype))
    turn, squares = inverse_root(padded), xp.diagonal(padded)
    sound = xp.sum(matmul(squares, turn * turn)) < epsilon(gram) ** GRAM_CONDITION
    sound = sound & xp.all(squares > xp.finfo(gram.dtype).tiny ** 0.5)

    def thorough() -> tuple[Array, Array, RowSpace]:
        centre, z, basis = fallback(design.z, kept, centred)
        return centre, z, basis._replace(turn=xp.eye(len(z), dtype=z.dtype))

    return xp.when(~sound, thorough, (design.offset, matmul(gram, turn), RowSpace(rows, turn)))
