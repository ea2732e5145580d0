"""The checks of labels and planes for K classes."""

import jax
import numpy as np
from jax import Array

from jaxdisc._inputs.arguments import as_count, as_plane
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import Hyperplane, PlaneLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._status import name_problem

#: A label that the checks of two classes refuse.
NO_CLASS = 2


def as_class_planes(planes: PlaneLike, for_one: str) -> Hyperplane:
    """Return `[*P, K]` planes that compete. `for_one` is the function for a single plane."""
    planes = as_plane(planes, "planes")
    if planes.w.ndim < 2 or planes.w.shape[-2] == 0:
        raise ValueError(
            f"w must have shape [..., K, d] with a plane for each class, but has shape "
            f"{planes.w.shape}; for the two sides of one plane use {for_one}"
        )
    return planes


def count_classes(rows: Rows, given: int | None, fit_intercept: bool) -> int:
    """Return K, and refuse the kept labels that can be seen to be none of its classes."""
    count = None if given is None else as_count("n_classes", given, 2)
    if hidden := any(map(is_hidden, rows)):
        if count is None and is_hidden(rows.y):
            raise TypeError("y is traced, so its classes can't be counted; pass n_classes")
        rows = Rows(np.zeros(1) if count else rows.y, None, np.zeros(1, bool))
    rows = jax.device_get(rows)
    y, kept = np.broadcast_arrays(rows.y.astype(float), True if rows.kept is None else rows.kept)
    valid = (y >= 0) & (y == np.floor(y)) & (y < (count or np.inf))
    if (bad := kept & ~valid).any():
        shown = ", ".join(f"{label:.8g}" for label in np.unique(y[bad])[:5])
        rule = f"from 0 to {count - 1}" if count else "from 0 up"
        raise ValueError(
            f"{name_problem(bad.any(axis=-1))}y must hold integers {rule}, but holds {shown}; "
            "np.unique(y, return_inverse=True) numbers any labels"
        )
    if count is None:
        count = int(y.max(where=kept, initial=-1)) + 1
        # A fold may lack the last classes. With an intercept, counting them changes no other plane.
        removed = set(np.unique(y[~kept]).tolist()) if fit_intercept or hidden else set()
        while count in removed:
            count += 1
    return max(count, 2)


def against_the_last(y: Array, kept: Array | None, classes: int) -> Array:
    """Return two-class labels with the same faults: 1 for the last kept class, or `NO_CLASS`."""
    valid = (y >= 0) & (y < classes) & (y == xp.floor(y))
    last = xp.max(xp.where(valid if kept is None else valid & kept, y, 0), axis=-1, keepdims=True)
    return xp.where(valid, (y == last).astype(y.dtype), NO_CLASS)
