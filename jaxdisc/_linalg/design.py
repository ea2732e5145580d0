"""The design matrix: rows measured from a centre, which are never formed."""

from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import matmul
from jaxdisc._runtime.shards import take


class Design(NamedTuple):
    """The `[n, k]` matrix of the rows `z − offset`."""

    z: Array
    offset: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.z.shape

    @property
    def size(self) -> Size:
        return Size.of(self.z)

    def matvec(self, u: Array, c: Array | float = 0.0) -> Array:
        """Return the scores `(zᵢ − offset)·u + c`."""
        return xp.products(u, self.z) + (c - matmul(self.offset, u))

    def rmatvec(self, r: Array) -> Array:
        """Return `Σ rᵢ (zᵢ − offset)`."""
        return xp.row_sum(r, self.z) - xp.sum(r) * self.offset

    def rows(self, places: Array | None) -> Array:
        """Return the rows at these places, or all."""
        return take(places, self.z) - self.offset[None]

    def centred(self, weight: Array) -> "Design":
        """Return the rows measured from their weighted mean, if they have any weight."""
        total = xp.sum(weight)
        return Design(self.z, xp.where(total > 0, xp.row_sum(weight, self.z) / total, self.offset))

    def gram(self, weight: Array) -> Array:
        """Return `Σ weightᵢ (zᵢ − offset)(zᵢ − offset)ᵀ`."""

        def term(z: Array, root: Array) -> Array:
            a = root[:, None] * (z - self.offset[None])
            return matmul(a.T, a)

        return xp.sum_rows(term, self.z, xp.sqrt(weight), fewest=ROWS_PER_COLUMN * self.shape[1])


#: A block has at least this many rows a column. Each updates a square, which must pay off.
ROWS_PER_COLUMN = 8
