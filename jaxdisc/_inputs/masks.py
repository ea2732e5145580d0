"""Rows that no problem keeps. A direct call on large x pays for them as little as it can."""

from typing import Any

import numpy as np
from jax import Array

from jaxdisc._measure.rows import Rows
from jaxdisc._runtime import numpy_lazy
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.sparse import Sparse, from_scipy, kept_rows, to_scipy
from jaxdisc._solvers.design import COPIED

# Up to this share of the rows, it is worth copying those that are kept.
_FEW = 1 / 3
# Up to this many times as long as any used row, a removed one can't make a product overflow.
_HARMLESS = 2.0**10


def without_harm(x: Any, used: Array) -> Any:
    """Return x with 0 in the rows that are not used, or as it is if a weight of 0 removes them."""
    # A program would reserve the copy even under a condition, and clearing the rows in each
    # product makes its steps up to 1.7 times as slow.
    if xp.has_derivatives or isinstance(x, Sparse) or x.size <= COPIED:
        return kept_rows(x, used)
    if used.all():
        return x
    squares = xp.map_rows(lambda x: np.vecdot(x, x), x)
    bound = _HARMLESS**2 * np.max(squares, where=used, initial=0)
    if np.all(squares <= bound) and np.isfinite(bound):
        return x
    # Clearing them in each pass takes several times as long as one copy.
    return xp.lazily(kept_rows, x, used) if x.size > numpy_lazy.HUGE else kept_rows(x, used)


def few_kept(x: Any, rows: Rows) -> np.ndarray | None:
    """Return the indices of the rows that some problem keeps, if they are few among many."""
    if x.size <= COPIED or rows.kept is None:
        return None
    index = np.flatnonzero(rows.kept.reshape(-1, len(x)).any(axis=0))
    return index if 0 < len(index) <= _FEW * len(x) else None


def gathered_rows(x: Any, rows: Rows, index: np.ndarray) -> tuple[Any, Rows]:
    """Return the data of these rows."""
    own = from_scipy(to_scipy(x)[index]) if isinstance(x, Sparse) else x[index]
    return own, Rows._make(a if a is None else a[..., index] for a in rows)


def scattered(values: Any, index: np.ndarray, filler: Any) -> np.ndarray:
    """Return the gathered rows' values among `[..., n]` filler. A bad problem's are all NaN."""
    result = (0 * values[..., :1] + filler).astype(values.dtype)
    result[..., index] = values
    return result
