"""Sparse x: one record for SciPy's formats and JAX's, which both backends can multiply."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.tangents import opaque


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sparse:
    """An `[n, width]` matrix in compressed rows, with no entry stored twice.

    Row i holds the entries from `starts[i]` up to `starts[i + 1]`. Any past `starts[n]` are
    padding, with the value 0, the last row and the first column.
    """

    values: Array
    rows: Array
    columns: Array
    starts: Array
    width: int = dataclasses.field(metadata={"static": True})
    ndim = 2

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def size(self) -> int:
        """The number of stored values, as in SciPy."""
        return len(self.values)

    def with_values(self, values: Array) -> "Sparse":
        """Return a matrix with other values in the same places."""
        return dataclasses.replace(self, values=values)

    def astype(self, dtype: Any) -> "Sparse":
        return self if self.dtype == dtype else self.with_values(self.values.astype(dtype))

    def __getitem__(self, rows: Array) -> Array:
        """Return the rows at a vector of indices, as a dense array."""
        return xp.dense_rows(self, rows)


def kept_rows(x: Any, kept: Array) -> Any:
    """Return dense or sparse x with 0 in the rows that are not kept."""
    if isinstance(x, Sparse):
        return x.with_values(xp.where(xp.take(kept, x.rows), x.values, 0))
    return xp.where(kept[:, None], x, 0)


def is_sparse(value: Any) -> bool:
    """Return whether `value` is a sparse matrix of SciPy's, of JAX's or of ours."""
    # Importing JAX's classes would slow every import of jaxdisc.
    return (
        isinstance(value, Sparse)
        or scipy.sparse.issparse(value)
        or type(value).__module__.startswith("jax.experimental.sparse")
    )


def from_scipy(matrix: Any) -> Sparse:
    """Return a matrix of any format, which is left as it is. Repeated entries add up."""
    if max(matrix.nnz, *matrix.shape) >= 2**31:
        raise ValueError(f"x has shape {matrix.shape} and {matrix.nnz} nonzeros, over 2**31 - 1")
    csr = matrix.tocsr()
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    columns, starts = (a.astype(np.int32, copy=False) for a in (csr.indices, csr.indptr))
    rows = np.repeat(np.arange(csr.shape[0], dtype=np.int32), np.diff(starts))
    return Sparse(csr.data[: len(rows)], rows, columns[: len(rows)], starts, csr.shape[1])


def to_scipy(x: Sparse) -> Any:
    """Return a concrete matrix as SciPy's, without copying it."""
    return scipy.sparse.csr_array((x.values, x.columns, x.starts), x.shape)


def from_jax(matrix: Any) -> Sparse:
    """Return a `BCOO` or `BCSR`, which may be traced."""
    from jax.experimental.sparse import BCSR

    coo = matrix.to_bcoo() if isinstance(matrix, BCSR) else matrix
    coo = coo.update_layout(n_batch=0, n_dense=0)
    values = opaque("there is no derivative in sparse x; pass x.todense()", coo.data)
    (n, d), (rows, columns) = coo.shape, coo.indices.astype(jnp.int32).T
    rows = jnp.where((rows < n) & (columns < d), rows, n)
    rows, columns, values = lax.sort((rows, columns, values), num_keys=2)
    # Copies of an entry are now neighbours, and share a place. Unused places keep row n.
    new = (rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))
    place = jnp.where(rows < n, jnp.cumsum(new.at[:1].set(True), dtype=jnp.int32) - 1, len(rows))
    values = jnp.zeros_like(values).at[place].add(values, mode="drop")
    columns = jnp.zeros_like(columns).at[place].set(columns, mode="drop")
    rows = jnp.full_like(rows, n).at[place].set(rows, mode="drop")
    starts = jnp.searchsorted(rows, jnp.arange(n + 1, dtype=jnp.int32)).astype(jnp.int32)
    return Sparse(values, jnp.minimum(rows, n - 1), columns, starts, d)
