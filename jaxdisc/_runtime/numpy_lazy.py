"""Arrays like x that are made only as their rows are read, so that huge x is never copied."""

import dataclasses
import functools
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdisc._runtime import plan
from jaxdisc._runtime.lanes import joining, matmul

#: x of more entries than this would take over 1 GiB in float32.
HUGE = 2**28
# The Gram matrix of wide rows takes them in so many panels. More need less memory and more time.
_PANELS = 16


class Lazy:
    """`function(x, *per_row)`, which can be indexed by rows, and which `np.asarray` makes whole."""

    ndim = 2

    def __init__(self, function: Callable[..., Any], *arrays: Any, entrywise: bool = False) -> None:
        self.function, self.arrays, self.entrywise = function, arrays, entrywise
        n, first = len(arrays[0]), self[:1]
        self.shape, self.size, self.dtype = (n, first.size), n * first.size, first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        if type(rows) is np.ndarray and rows.ndim == 1 and len(rows) > self.block:
            result = np.empty((len(rows), self.shape[1]), self.dtype)
            for part in _slices(len(rows), self.block):
                result[part] = self[rows[part]]
            return result
        return self.function(*(a[rows] for a in self.arrays))

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self[np.arange(len(self))]

    @property
    def block(self) -> int:
        """How many rows to make at a time. They may be made of far wider ones."""
        x = self.arrays[0]
        return x.block if isinstance(x, Lazy) else max(plan.NUMPY.block // x.shape[1], 1)

    @property
    def T(self) -> "Transposed":
        return Transposed(self)

    def columns(self, index: np.ndarray) -> "Lazy":
        def take(x: np.ndarray) -> np.ndarray:
            return x.take(index, axis=-1, mode="clip")

        if self.entrywise:  # Then the other columns need not be made.
            return Lazy(lambda x: self.function(take(x)), *self.arrays)
        return Lazy(take, self)


@dataclasses.dataclass(frozen=True)
class Transposed:
    """The transpose of `Lazy` rows. Anything but a `product` makes it whole."""

    rows: Lazy

    def __array__(self, *_: Any, **__: Any) -> Any:
        return np.asarray(self.rows).T


def product(a: Any, b: Lazy | Transposed) -> Any:
    """Return a times the rows or their transpose. If a is `Lazy` too, it must be those rows."""
    if isinstance(b, Lazy):
        return sum(matmul(a[..., part], b[part]) for part in _slices(len(b), b.block))
    if type(a) is Lazy:
        return _gram(a)
    parts = [matmul(a, b.rows[part].T) for part in _slices(len(b.rows), b.rows.block)]
    return joining(np.concatenate)(parts, -1)


def _gram(x: Lazy) -> np.ndarray:
    """Return x xᵀ, while holding one panel of the rows and a part of another."""
    gram, rows = np.empty((len(x), len(x)), x.dtype), np.arange(len(x))
    size = -(-len(x) // _PANELS)
    for panel in _slices(len(x), size):
        held = x[rows[panel]]
        for part in _slices(min(panel.stop, len(x)), -(-size // 4)):
            gram[panel, part] = held @ x[rows[part]].T
            gram[part, panel] = gram[panel, part].T.copy()
        del held
    return gram


def _slices(n: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, n, size))


def lazily(function: Callable[..., Any], x: Any, *per_row: Any) -> Any:
    """Return `function(x, *per_row)`, an array like x. A large one is `Lazy`."""
    return function(x, *per_row) if x.size <= plan.NUMPY.sweep else Lazy(function, x, *per_row)


def rowwise(function: Callable[..., Any], x: Any, *per_row: Any) -> Any:
    """Return the same, which is `Lazy` only if x is."""
    return Lazy(function, x, *per_row) if type(x) is Lazy else function(x, *per_row)


def read_as(x: Any, dtype: Any) -> Any:
    """Return x in a float dtype. It is `Lazy` if it is huge, and of another dtype or in a file."""
    if type(x) is np.ndarray and x.size > HUGE and (x.dtype != dtype or _is_mapped(x)):
        return Lazy(functools.partial(cast, dtype=dtype), x, entrywise=True)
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
