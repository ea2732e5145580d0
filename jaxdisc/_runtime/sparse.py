"""Sparse x: one record for SciPy's formats and JAX's, which both backends can multiply."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.threads import threaded_map

# Padding reaches a power of two up to this size, and a multiple of an eighth of one beyond it.
_FINER_BUCKETS = 2**17
# The places in so many rows can nearly always be numbered in 32 bits.
_BLOCK_ROWS = 2048


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sparse:
    """An `[n, width]` matrix in compressed rows, with no entry stored twice.

    Row i holds the entries from `starts[i]` up to `starts[i + 1]`, in any order. Any past
    `starts[n]` are padding, with the value 0, the last row and the first column.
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

    def __abs__(self) -> "Sparse":
        return self.with_values(abs(self.values))

    def __getitem__(self, rows: Array) -> Array:
        """Return the rows at a vector of indices, as a dense array."""
        return xp.dense_rows(self, rows)


def kept_rows(x: Any, kept: Array) -> Any:
    """Return dense or sparse x with 0 in the rows that are not kept."""
    if isinstance(x, Sparse):
        return x.with_values(xp.where(xp.take(kept, x.rows), x.values, 0))
    return xp.rowwise(lambda x, kept: xp.where(kept[..., None], x, 0), x, kept)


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
    x = _from_csr(csr)
    if csr.has_canonical_format or not _may_repeat(x):
        return x
    csr = csr.copy()
    csr.sum_duplicates()
    return _from_csr(csr)


def _may_repeat(x: Sparse) -> bool:
    """Return False only if no entry is stored twice. It is far quicker than sorting the rows."""

    def repeats(ends: tuple[int, int]) -> bool:
        rows, columns = (a[slice(*ends)].view(np.uint32) for a in (x.rows, x.columns))
        keys = np.sort(rows * np.uint32(x.width) + columns)
        return bool(np.any(keys[1:] == keys[:-1]))

    return any(threaded_map(repeats, itertools.pairwise([*x.starts[::_BLOCK_ROWS], x.size])))


def in_column_order(x: Any) -> Any:
    """Return x with the entries of each sparse row sorted. Those of a traced matrix already are."""
    unsorted = isinstance(x, Sparse) and isinstance(x.values, np.ndarray)
    return _from_csr(to_scipy(x).sorted_indices()) if unsorted else x


def _from_csr(csr: Any) -> Sparse:
    columns, starts = (a.astype(np.int32, copy=False) for a in (csr.indices, csr.indptr))
    rows: Any = np.repeat(np.arange(csr.shape[0], dtype=np.int32), np.diff(starts))
    return Sparse(csr.data[: len(rows)], rows, columns[: len(rows)], starts, csr.shape[1])


def bucketed(x: Any) -> Any:
    """Pad sparse x from the host to a round size, so that one program serves similar matrices."""
    if not isinstance(x, Sparse) or not isinstance(x.values, np.ndarray):
        return x
    power = 1 << max(x.size - 1, 0).bit_length()
    step = max(min(power, _FINER_BUCKETS), power // 8)
    spare = -x.size % step if x.size else 1

    def padded(a: Array, filler: int = 0) -> Any:
        return np.pad(a, (0, spare), constant_values=filler)

    rows = padded(x.rows, len(x) - 1)
    return Sparse(padded(x.values), rows, padded(x.columns), x.starts, x.width)


def to_scipy(x: Sparse) -> Any:
    """Return a concrete matrix as SciPy's, without copying it."""
    return scipy.sparse.csr_array((x.values, x.columns, x.starts), x.shape)
