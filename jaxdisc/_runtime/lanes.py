"""A batch of problems in NumPy: arrays with a hidden first axis, as under `jax.vmap`.

An array that all problems share stays a plain one, so a product with x is one matrix product.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Lanes(NDArrayOperatorsMixin):
    """One array for each problem. Shapes, indices and axes are those of one problem's array."""

    __slots__ = ("data", "dtype", "ndim", "shape")

    def __init__(self, data: np.ndarray) -> None:
        self.data, self.dtype = data, data.dtype
        self.ndim, self.shape = data.ndim - 1, data.shape[1:]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        # Ignoring `out` makes `a += b` bind a new array, as it does in JAX.
        return Lanes(ufunc(*aligned(inputs))) if method == "__call__" else NotImplemented

    def __getitem__(self, index: Any) -> "Lanes":
        return Lanes(self.data[(slice(None), *(index if isinstance(index, tuple) else (index,)))])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Lanes"]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("the problems of a batch may disagree; use xp.where or xp.when")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Lanes":
        return Lanes(self.data.transpose(0, *range(self.ndim, 0, -1)))

    def astype(self, dtype: Any) -> "Lanes":
        return Lanes(self.data.astype(dtype, copy=False))

    def reshape(self, *shape: Any) -> "Lanes":
        shape = shape[0] if shape and isinstance(shape[0], tuple) else shape
        return Lanes(self.data.reshape(len(self.data), *shape))

    def ravel(self) -> "Lanes":
        return self.reshape(-1)


def count(arrays: Sequence[Any]) -> int | None:
    """Return the number of problems, or None if all the arrays are shared."""
    return next((len(a.data) for a in arrays if type(a) is Lanes), None)


def values(a: Any) -> Any:
    """Return the values of all problems."""
    return a.data if type(a) is Lanes else a


def aligned(arrays: Sequence[Any]) -> list[Any]:
    """Return plain arrays that broadcast as one problem's would, with the problems in front."""
    rank, plain = 0, list(arrays)
    for a in arrays:
        if (ndim := getattr(a, "ndim", 0)) > rank:
            rank = ndim
    for i, a in enumerate(arrays):
        if type(a) is Lanes:
            plain[i] = (
                a.data if a.ndim == rank else a.data[(slice(None),) + (None,) * (rank - a.ndim)]
            )
    return plain


def spread(a: Any, size: int) -> np.ndarray:
    """Return the values of each of `size` problems, as a view."""
    return a.data if type(a) is Lanes else np.broadcast_to(a, (size, *np.shape(a)))


def picked(tree: Any, index: Any) -> Any:
    """Return some of the problems, or with an integer the plain arrays of one."""
    wrap = (lambda a: a) if np.ndim(index) == 0 else Lanes
    return jax.tree.map(lambda a: wrap(a.data[index]) if type(a) is Lanes else a, tree)


def in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of plain arrays that also takes a batch, one problem at a time."""

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        if (size := count(arguments)) is None:
            return function(*arguments, **options)
        results = [function(*picked(arguments, i), **options) for i in range(size)]
        return jax.tree.map(lambda *each: Lanes(np.stack(each)), *results)

    return run


def stacked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that NumPy can apply to a stack of matrices, for a batch too."""

    @functools.wraps(function)
    def run(a: Any, **options: Any) -> Any:
        found = function(values(a), **options)
        return jax.tree.map(Lanes, found) if type(a) is Lanes else found

    return run


def reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reduction, such as `np.add.reduce`, that also takes a batch."""

    def run(a: Any, axis: Any = None, **options: Any) -> Any:
        if type(a) is not Lanes:
            return function(a, axis=axis, **options)
        if axis is None:
            return Lanes(function(a.data.reshape(len(a.data), -1), axis=1, **options))
        return Lanes(function(a.data, axis=axis + (axis >= 0), **options))

    return run


def joining(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `np.stack` or `np.concatenate`, for a batch too."""

    def run(arrays: Sequence[Any], axis: int = 0) -> Any:
        if (size := count(arrays)) is None:
            return function(arrays, axis)
        return Lanes(function([spread(a, size) for a in arrays], axis + (axis >= 0)))

    return run


def matmul(a: Any, b: Any) -> Any:
    """Return the product of vectors or matrices."""
    if type(b) is not Lanes:
        if type(a) is not Lanes:
            return np.matmul(a, b)
        flat = np.matmul(a.data.reshape(-1, a.shape[-1]), b)
        return Lanes(flat.reshape(a.data.shape[:-1] + b.shape[1:]))
    if type(a) is not Lanes and b.ndim == 1:
        return Lanes(np.matmul(b.data, a.T))
    left = a[None] if a.ndim == 1 else a
    right = b[:, None] if b.ndim == 1 else b
    product = np.matmul(values(left), right.data)
    return Lanes(product.reshape(len(product), *a.shape[:-1], *b.shape[1:]))
