"""Products with sparse x in a direct call, by SciPy's kernels."""

from typing import Any

import numpy as np

from jaxdisc._runtime.lanes import Lanes, in_turn, picked
from jaxdisc._runtime.sparse import Sparse, to_scipy


def products(w: Any, x: Sparse) -> Any:
    """Return the dot products of `w: [d]` with the rows of x."""
    return _times(x, w, transposed=False)


def row_sum(r: Any, x: Sparse) -> Any:
    """Return `Σ rᵢ xᵢ` for `r: [n]`."""
    return _times(x, r, transposed=True)


def _times(x: Sparse, v: Any, transposed: bool) -> Any:
    if type(x.values) is Lanes:
        each = [_times(*picked((x, v), i), transposed) for i in range(len(x.values.data))]
        return Lanes(np.stack(each))
    matrix = to_scipy(x).T if transposed else to_scipy(x)
    if type(v) is Lanes:
        return Lanes(np.ascontiguousarray((matrix @ v.data.T).T))
    return matrix @ v


@in_turn
def segment_sum(terms: Any, segments: Any, count: int) -> Any:
    """Return the sum of the terms that each of `count` segments is given."""
    return np.bincount(segments, terms, count).astype(terms.dtype, copy=False)


@in_turn
def dense_rows(x: Sparse, rows: Any) -> Any:
    """Return the rows at a vector of indices, as a dense array."""
    return to_scipy(x)[rows].toarray()
