"""Selecting, ranking and counting in a direct call."""

from typing import Any

import numpy as np

from jaxdisc._runtime import lanes
from jaxdisc._runtime.lanes import Lanes, in_turn

# Up to this many times k candidates, sorting them all is quicker than finding the kth first.
_SPARE = 8


@in_turn
def top_k(a: Any, size: int) -> Any:
    """Return the indices of the greatest entries."""
    return np.sort(np.argpartition(-a, size - 1)[:size])


@in_turn
def compare_pairs(values: Any, first: Any, second: Any) -> Any:
    """Count the pairs from two subsets in which the first value is greater, equal and less."""
    firsts, seconds = (np.sort(values.compress(subset)) for subset in (first, second))
    below = np.searchsorted(seconds, firsts)
    tied = np.append(seconds, values.dtype.type(np.nan))[below] == firsts
    greater, equal = (
        below.sum(),
        np.sum(np.searchsorted(seconds, firsts[tied], "right") - below[tied]),
    )
    return np.array([greater, equal, len(firsts) * len(seconds) - greater - equal], values.dtype)


@in_turn
def count_up_to(ordered: Any, limits: Any) -> Any:
    """Return how many of the ordered entries are at most each limit."""
    return np.searchsorted(ordered, limits, side="right")


def places_of_least(values: Any, k: int) -> Any:
    """Return the places of the k least values, in order, and the earlier first on a tie."""
    places = np.argsort(lanes.values(values), axis=-1, kind="stable")[..., :k]
    return Lanes(places) if type(values) is Lanes else places


def candidates(values: Any, k: int, limit: Any) -> tuple[Any, Any]:
    """Return some values and their places, in order, with all of the k least under the limit."""
    table, below = (lanes.values(a).reshape(-1, len(values)) for a in (values, values < limit))
    if np.count_nonzero(below) > _SPARE * k * len(table):
        below &= table <= np.partition(table, k - 1, axis=1)[:, k - 1 : k]
    owners, places = np.divmod(np.flatnonzero(below), len(values))
    slots = np.arange(len(owners)) - np.searchsorted(owners, owners)
    shape = len(table), slots.max(initial=0) + 1
    found, at = np.full(shape, np.inf, table.dtype), np.zeros(shape, int)
    found[owners, slots], at[owners, slots] = table[owners, places], places
    return (Lanes(found), Lanes(at)) if type(values) is Lanes else (found[0], at[0])


def first_greatest(f: np.ndarray) -> np.ndarray:
    """Return the place of the first maximum along the second last axis, or -1 for a NaN."""
    # NumPy's argmax would transpose f. A NaN is the maximum, and equals nothing.
    count = f.shape[-2]
    precedence = np.arange(count, 0, -1, dtype=np.min_scalar_type(count))[:, None]
    first = np.max((f == f.max(axis=-2, keepdims=True)) * precedence, axis=-2).astype(np.int32)
    return np.where(first > 0, count - first, -1)


def count_nonzero(flags: np.ndarray, axis: int) -> Any:
    """Count flags along an axis, eight at a time."""
    return np.bitwise_count(np.packbits(flags, axis=axis)).sum(axis=axis, dtype=np.int64)
