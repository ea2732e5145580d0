"""Go through the rows of x in blocks, in NumPy. The arguments are those of `row_blocks`.

NumPy's elementwise work uses one core, so each thread takes a range of the rows.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdisc._runtime import plan
from jaxdisc._runtime.lanes import joining
from jaxdisc._runtime.row_blocks import Step, block_rows
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._runtime.threads import available, threaded_map

# JAX copies an array from the host unless its address is a multiple of this.
_ALIGNMENT = 64
# A matrix product of this many rows spends little of its time on packing the planes.
_PACKED_ROWS = 512


def fold_rows(
    step: Step,
    merge: Step,
    start: Any,
    x: Any,
    per_row: Any,
    *,
    planes: int = 1,
    copies: bool = True,
    numbered: bool = False,
    blocks: int = 1,
    **_: Any,
) -> Any:
    """Return `total` after `total = step(total, x[block], per_row[..., block])` for all blocks."""
    size = _dense_rows(x, planes, copies, blocks)
    fold = functools.partial(_fold, step, start, x, per_row, size, numbered)
    if size >= len(x) or (count := min(available(), -(-len(x) // size))) == 1:
        return fold((0, len(x)))
    totals = threaded_map(fold, itertools.pairwise(len(x) * i // count for i in range(count + 1)))
    return merge(jax.tree.map(lambda *each: joining(np.stack)(each), *totals))


def fold_sparse_rows(
    step: Step, start: Any, x: Sparse, per_row: Any, *, planes: int = 1, **_: Any
) -> Any:
    """Do as `fold_rows` does, with `step(total, x[block], per_row[..., block], i, None)`."""
    unpadded = functools.partial(step, real=None)
    return _fold(unpadded, start, x, per_row, _sparse_rows(x, planes), True, (0, len(x)))


def map_rows(function: Callable[[Any], Any], x: Any, *, planes: int = 1, **_: Any) -> Any:
    """Return `function(x)`, which turns `[n, d]` into `[..., n]`, a block of rows at a time."""
    return blockwise(function, x, -1, planes)


def blockwise(function: Callable[[Any], Any], x: Any, axis: int, planes: int) -> Any:
    """Return `function(x)`, in which each point of x gives its own entry of one axis.

    The blocks go straight into memory that JAX can take over. A compiled program fuses the steps of
    `function`, and needs none.
    """
    if x.ndim != 2:
        flat = blockwise(function, x.reshape(-1, x.shape[-1]), axis, planes)
        axis %= flat.ndim
        return flat.reshape(flat.shape[:axis] + x.shape[:-1] + flat.shape[axis + 1 :])
    size = _sparse_rows(x, planes) if type(x) is Sparse else _dense_rows(x, planes)
    if size >= len(x):
        return function(x)
    first = function(_cut(x, 0, size))
    axis %= first.ndim
    result = _aligned((*first.shape[:axis], len(x), *first.shape[axis + 1 :]), first.dtype)

    def fill(start: int) -> None:
        block = function(_cut(x, start, min(start + size, len(x)))) if start else first
        result[(slice(None),) * axis + (slice(start, start + size),)] = block

    list(threaded_map(fill, range(0, len(x), size)))
    return result


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _fold(
    step: Step, total: Any, x: Any, per_row: Any, size: int, numbered: bool, rows: tuple[int, int]
) -> Any:
    for first, end in itertools.pairwise([*range(*rows, size), rows[1]]):
        own = jax.tree.map(lambda a, block=slice(first, end): a[..., block], per_row)
        index = [np.arange(first, end, dtype=np.uint32)] if numbered else []
        total = step(total, _cut(x, first, end), own, *index)
    return total


def _dense_rows(x: Any, planes: int, copies: bool = True, blocks: int = 1) -> int:
    """Return the rows in a block. BLAS packs the planes for each, so many planes get more room."""
    packed = min(_PACKED_ROWS, 2 * plan.NUMPY.block // (planes + x.shape[1]))
    return max(block_rows(x, planes, 1, copies, blocks)[1], packed)


def _sparse_rows(x: Sparse, planes: int) -> int:
    """Return the rows in a block. It reads all of each plane, so it gets about as many entries."""
    filling = min(x.width * len(x) // max(x.size, 1), x.width)
    return len(x) if planes == 1 else max(plan.NUMPY.block // planes, filling, 1)


def _cut(x: Any, first: int, end: int) -> Any:
    if end - first == len(x):
        return x
    if type(x) is not Sparse:
        return x[first:end]
    stored, starts = slice(x.starts[first], x.starts[end]), x.starts[first : end + 1]
    rows = x.rows[stored] - first
    return Sparse(x.values[stored], rows, x.columns[stored], starts - starts[0], x.width)
