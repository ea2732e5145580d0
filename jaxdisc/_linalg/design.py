"""The design matrix: dense or sparse rows measured from a centre, which are never formed."""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import matmul
from jaxdisc._runtime.shards import take
from jaxdisc._runtime.sparse import Sparse

#: A block has at least this many rows a column. Each updates a square, which must pay off.
ROWS_PER_COLUMN = 8
# A sparse column counts as full if rows with under this share of the weight lack it.
_FULL = 1e-3


class Design(NamedTuple):
    """The `[n, k]` matrix of the rows `z − offset`, where z is an array or `Sparse`."""

    z: Any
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
        """Return the rows at these places, or all, as a dense array."""
        if places is None and isinstance(self.z, Sparse):
            places = xp.arange(len(self.z), dtype=xp.int32)[None]
        return take(places, self.z) - self.offset[None]

    def columns(self, index: Array) -> "Design":
        """Return a copy of some columns. Only NumPy can take those of sparse rows."""
        return Design(xp.take_columns(self.z, index), xp.take(self.offset, index))

    def centred(self, weight: Array) -> "Design":
        """Return the rows measured from their weighted mean, if they have any weight."""
        total = xp.sum(weight)
        mean = xp.where(total > 0, xp.divide(xp.row_sum(weight, self.z), total), self.offset)
        return self._replace(offset=mean)

    def mean(self, weight: Array, centred: bool) -> Array:
        """Return the weighted mean of the rows, or 0 if they are not to be `centred`."""
        return (self.centred(weight) if centred else self).offset - self.offset

    def gram(self, weight: Array) -> Array:
        """Return `Σ weightᵢ (zᵢ − offset)(zᵢ − offset)ᵀ`."""
        (n, k), root = self.shape, xp.sqrt(weight)

        def term(z: Array, root: Array) -> Array:
            a = root[:, None] * (z - self.offset[None])
            return matmul(a.T, a)

        if not isinstance(self.z, Sparse):
            return xp.sum_rows(term, self.z, root, fewest=ROWS_PER_COLUMN * k)
        size = min(max(k, xp.current_plan().sweep // k), n)

        def add(block: Array, total: Array) -> Array:
            index = block * size + xp.arange(size, dtype=xp.int32)
            rows = xp.minimum(index, n - 1)
            return total + term(self.z[rows], xp.where(index < n, xp.take(root, rows), 0))

        blocks = xp.int32(-(-n // size))
        return xp.fori_loop(xp.int32(0), blocks, add, xp.zeros((k, k), root.dtype))

    def squares(self, weight: Array) -> Array:
        """Return the diagonal of `gram`."""
        x, offset = self
        if not isinstance(x, Sparse):
            return xp.sum_rows(lambda z, w: matmul(w, xp.square(z - offset[None])), x, weight)

        def centred() -> Array:
            (z, stored), total = stored_entries(self), xp.sum(weight)
            absent = total - xp.row_sum(weight, stored)
            # In a full column that difference is only rounding, which its offset would multiply.
            absent = xp.where(absent > _FULL * total, absent, 0)
            return xp.row_sum(weight, x.with_values(z * z)) + absent * offset * offset

        plain = xp.row_sum(weight, x.with_values(x.values * x.values))
        return xp.when(xp.any(offset != 0), centred, plain)


def stored_entries(design: Design) -> tuple[Array, Sparse]:
    """Return the centred entries where sparse z is not 0, and the matrix that is 1 there."""
    x, offset = design
    stored = x.values != 0
    z = xp.where(stored, x.values - xp.take(offset, x.columns), 0)
    return z, x.with_values(stored.astype(x.dtype))


class MatrixFree(Design):
    """A design of which the solvers factor no square, even if there is room for one."""

    __slots__ = ()

    @property
    def size(self) -> Size:
        return Size.of(self.z)._replace(factored=False)
