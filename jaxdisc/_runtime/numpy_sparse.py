"""Products with sparse x in a direct call, by SciPy's kernels."""

import functools
import itertools
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array

from jaxdisc._runtime.lanes import Lanes, in_turn, picked
from jaxdisc._runtime.sparse import Sparse, to_scipy
from jaxdisc._runtime.threads import available, threaded_map

# A thread is worth waking for this many nonzeros.
_LEAST_PART = 2**18
# SciPy widens a part's values before it multiplies them, so a part has only about so many.
_WIDENED_PART = 2**21
# A product takes this many vectors at a time, which fill a line of the cache.
_COLUMNS = 16
# Up to this share of the rows, it pays to copy them and multiply only those.
_FEW_ROWS = 0.4


def products(w: Any, x: Sparse) -> Any:
    """Return the dot products of `w: [d]` or `[P, d]` with the rows of x."""
    if w.ndim > 1:
        return _times(x, Lanes(w), transposed=False).data
    return _times(x, w, transposed=False)


def row_sum(r: Any, x: Sparse) -> Any:
    """Return `Σ rᵢ xᵢ` for `r: [n]`. Most of a hinge's rᵢ are 0, and their rows are skipped."""
    if Lanes not in (type(r), type(x.values)) and x.size >= 2 * _LEAST_PART:
        rows = np.flatnonzero(r != 0)
        if len(rows) <= _FEW_ROWS * len(r):
            return _part(x, 0, len(x), transposed=False)[rows].T @ r[rows]
    return _times(x, r, transposed=True)


def _times(x: Sparse, v: Any, transposed: bool) -> Any:
    if type(x.values) is Lanes:
        each = [_times(*picked((x, v), i), transposed) for i in range(len(x.values.data))]
        return Lanes(np.stack(each))
    count = min(available(), x.size // _LEAST_PART) if x.size >= 2 * _LEAST_PART else 1
    if type(v) is Lanes:
        matrix = _part(x, 0, len(x), transposed)
        size = min(max(-(-len(v.data) // count), 1), _COLUMNS)
        product = np.empty((len(v.data), matrix.shape[0]), np.result_type(v.dtype, x.dtype))

        def fill(first: int) -> None:
            product[first : first + size] = (matrix @ v.data[first : first + size].T).T

        list((threaded_map if count > 1 else map)(fill, range(0, len(v.data), size)))
        return Lanes(product)
    if v.dtype != x.dtype:
        count = max(count, x.size // _WIDENED_PART)
    if count == 1:
        return _part(x, 0, len(x), transposed) @ v

    def times(rows: tuple[int, int]) -> np.ndarray:
        return _part(x, *rows, transposed) @ (v[slice(*rows)] if transposed else v)

    cuts = x.rows[np.arange(1, count) * (x.size // count)].tolist()
    parts = threaded_map(times, itertools.pairwise([0, *cuts, len(x)]))
    return functools.reduce(np.add, parts) if transposed else np.concatenate(list(parts))


def _part(x: Sparse, first: int, end: int, transposed: bool) -> Any:
    """Return a range of rows, or its transpose. SciPy's constructors would copy the views."""
    shape, stored = (end - first, x.width), slice(x.starts[first], x.starts[end])
    part = csc_array(shape[::-1], dtype=x.dtype) if transposed else csr_array(shape, dtype=x.dtype)
    part.data, part.indices = x.values[stored], x.columns[stored]
    part.indptr = x.starts[first : end + 1] - x.starts[first]
    return part


@in_turn
def segment_sum(terms: Any, segments: Any, count: int) -> Any:
    """Return the sum of the terms that each of `count` segments is given."""
    return np.bincount(segments, terms, count).astype(terms.dtype, copy=False)


@in_turn
def segment_max(terms: Any, segments: Any, count: int) -> Any:
    """Return the greatest term of each segment, or 0 if that is greater."""
    greatest = np.zeros(count, terms.dtype)
    np.maximum.at(greatest, segments, terms)
    return greatest


def dense_rows(x: Sparse, rows: Any) -> Any:
    """Return the rows at a vector of indices, as a dense array."""
    return in_turn(lambda a, rows: to_scipy(x.with_values(a))[rows].toarray())(x.values, rows)
