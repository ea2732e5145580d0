"""Arrays like x that are made only as their rows are read, so that huge x is never copied."""

import functools
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdisc._runtime import costs, plan

#: x of more entries than this would take over 1 GiB in float32.
HUGE = 2**28
# So many rows are gathered at a time, since they may be made of far wider ones.
_GATHERED = 1024


class Lazy:
    """`function(x, *per_row)`, which can be indexed by rows, and which `np.asarray` makes whole."""

    ndim = 2

    def __init__(self, function: Callable[..., Any], *arrays: Any) -> None:
        self.function, self.arrays = function, arrays
        n, first = len(arrays[0]), self[:1]
        self.shape, self.size, self.dtype = (n, first.size), n * first.size, first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        if type(rows) is np.ndarray and rows.ndim == 1 and len(rows) > _GATHERED:
            parts = np.array_split(rows, -(-len(rows) // _GATHERED))
            return np.concatenate([self[part] for part in parts])
        return self.function(*(a[rows] for a in self.arrays))

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self[:]


def lazily(function: Callable[..., Any], x: Any, *per_row: Any) -> Any:
    """Return `function(x, *per_row)`, an array like x. A large one is `Lazy`."""
    return function(x, *per_row) if x.size <= plan.NUMPY.sweep else Lazy(function, x, *per_row)


def rowwise(function: Callable[..., Any], x: Any, *per_row: Any) -> Any:
    """Return the same, which is `Lazy` only if x is."""
    return Lazy(function, x, *per_row) if type(x) is Lazy else function(x, *per_row)


def read_as(x: Any, dtype: Any) -> Any:
    """Return x in a float dtype. It is `Lazy` if it is huge, and of another dtype or in a file.

    Wide rows that can be factored are copied, since their span is as large in any case.
    """
    if type(x) is np.ndarray and x.size > HUGE and (x.dtype != dtype or _is_mapped(x)):
        size = costs.Size.of(x)
        if size.d <= size.n or not size.factored:
            return Lazy(functools.partial(cast, dtype=dtype), x)
    return x if x.dtype == dtype else x.astype(dtype)


def cast(x: Any, dtype: Any) -> Any:
    """Return `x.astype(dtype)`, which NumPy is slow at for 16-bit floats."""
    if x.dtype.name == "bfloat16":  # It is the upper half of a float32.
        x = np.left_shift(x.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    elif x.dtype == np.float16:
        x = _each_float16().take(x.view(np.uint16))
    return x.astype(dtype, copy=False)


@functools.cache
def _each_float16() -> np.ndarray:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _is_mapped(x: Any) -> bool:
    return isinstance(x, mmap.mmap) or (isinstance(x, np.ndarray) and _is_mapped(x.base))
