"""Read JAX's sparse matrices. Their module is imported only once a user has passed one."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxdisc._runtime.batching import when
from jaxdisc._runtime.programs import bounded_jit
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._runtime.tangents import opaque
from jaxdisc._runtime.target import on_one_cpu


def as_coordinates(matrix: Any) -> Any:
    """Return a `BCOO` or `BCSR` as SciPy's if it lies on one CPU, and otherwise as a plain `BCOO`.

    Its values may be traced, but have no derivative.
    """
    from jax.experimental.sparse import BCOO

    if matrix.ndim == 2 and on_one_cpu(matrix):
        return as_scipy(matrix)
    coo = _plain_bcoo(matrix)
    values = opaque("there is no derivative in sparse x; pass x.todense()", coo.data)
    return BCOO((values, coo.indices), shape=coo.shape)


def _plain_bcoo(matrix: Any) -> Any:
    coo = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    return coo.update_layout(n_batch=0, n_dense=0)


def as_scipy(matrix: Any) -> Any:
    """Return a concrete `[n, d]` `BCOO` or `BCSR` on the host."""
    if matrix.n_batch or matrix.n_dense:
        matrix = _plain_bcoo(matrix)
    values, index = np.asarray(matrix.data), np.asarray(matrix.indices)
    if jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4:
        values = values.astype(np.float32)  # SciPy has no narrower float.
    if hasattr(matrix, "indptr"):
        return scipy.sparse.csr_array((values, index, np.asarray(matrix.indptr)), matrix.shape)
    rows, columns = index.T
    used = (rows < matrix.shape[0]) & (columns < matrix.shape[1])  # The others are padding.
    return scipy.sparse.coo_array((values[used], (rows[used], columns[used])), matrix.shape)


def from_bcoo(coo: Any) -> Sparse:
    """Return a plain `BCOO`, which may be traced. Repeated entries add up."""
    return _compressed(coo.data, coo.indices, coo.shape)


@bounded_jit("shape")
def _compressed(values: Array, index: Array, shape: tuple[int, int]) -> Sparse:
    (n, d), index = shape, index.astype(jnp.int32)
    if not len(values):
        values, index = jnp.pad(values, (0, 1)), jnp.pad(index, [(0, 1), (0, 0)])
    used = (index[:, 0] < n) & (index[:, 1] < d)
    entries = jnp.where(used, index[:, 0], n), jnp.where(used, index[:, 1], 0), values
    down, across = jnp.diff(entries[0]), jnp.diff(entries[1])
    unsorted = jnp.any((down < 0) | ((down == 0) & (across < 0)))
    rows, columns, values = when(unsorted, lambda: lax.sort(entries, num_keys=2), entries)
    # Copies of an entry are now neighbours, and share a place. Unused places keep row n.
    new = (rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))
    place = jnp.where(rows < n, jnp.cumsum(new.at[:1].set(True), dtype=jnp.int32) - 1, len(rows))
    values = jnp.zeros_like(values).at[place].add(values, mode="drop")
    columns = jnp.zeros_like(columns).at[place].set(columns, mode="drop")
    rows = jnp.full_like(rows, n).at[place].set(rows, mode="drop")
    starts = jnp.searchsorted(rows, jnp.arange(n + 1, dtype=jnp.int32)).astype(jnp.int32)
    return Sparse(values, jnp.minimum(rows, n - 1), columns, starts, d)
