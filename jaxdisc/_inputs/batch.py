"""The problems of a `solve` or `solve_softmax` as clean arrays, each with its input's status."""

from typing import Any

import numpy as np
from jax import Array

from jaxdisc import losses
from jaxdisc._inputs.arguments import batch_shape
from jaxdisc._inputs.classes import against_the_last
from jaxdisc._inputs.data import input_status, kept_weights
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_traced
from jaxdisc._runtime.costs import Size
from jaxdisc._solvers.curves import CrossEntropy


def batch_of(loss: Any, init: Hyperplane | None) -> Any:
    """Return a part of `init` that has the axes of its batch and one more."""
    return init and (init.w[..., 0, :] if isinstance(loss, CrossEntropy) else init.w)


def batch_axes(loss: Any, rows: Rows, init: Hyperplane | None, C: Any) -> tuple[int, ...]:
    """Return the shape of the batch."""
    return batch_shape(rows, batch_of(loss, init), C)


def drops_penalty(loss: Any, x: Any, C: Any) -> str | None:
    """Return whether "all", "some" or None of C is inf, and refuse what needs a penalty."""
    if is_traced(C) or not (infinite := np.asarray(C) == np.inf).any():
        return None
    if not (isinstance(loss, CrossEntropy) or loss in (losses.logistic, losses.squared)):
        advice = "for the hard margin use max_margin" if loss.softness is not None else "use fit"
        raise ValueError(
            f"C=inf needs losses.logistic or losses.squared, not {loss!r}; pass a finite C, "
            f"or {advice}"
        )
    n, d, _, factored, _ = Size.of(x)
    if d > n:
        raise ValueError(
            f"C=inf needs no more features than rows, but x has shape {x.shape}, which can nearly "
            "always be fitted perfectly; pass a finite C, or use max_margin"
        )
    if not factored:
        raise ValueError(
            f"C=inf needs room for a Hessian, but x has {d} features; pass a large finite C"
        )
    return "all" if infinite.all() else "some"


def as_batch(
    loss: Any, fit_intercept: bool, rows: Rows, C: Array, finite: Array, dtype: Any
) -> tuple[Array, Array, Array, Array, Array | None]:
    """Return the labels, weights, C and status of each problem, and the rows that any one uses.

    The arguments lead with the batch's axes, or with 1 where they are shared. Labels become ±1,
    or stay the classes of a softmax. Whatever makes a problem bad is replaced by harmless values.
    """
    if isinstance(loss, CrossEntropy):
        labels = rows.y.astype(dtype)
        rows = rows._replace(y=against_the_last(labels, rows.kept, loss.classes))
    else:
        labels = rows.signs(dtype)
    C, shape = C.astype(dtype), batch_shape(rows, None, C)
    check = xp.broadcast_map(lambda rows, C: input_status(rows, finite, C, fit_intercept), shape)
    status = check(rows, C)
    weight = kept_weights(rows, xp.broadcast_to_rank(finite, C.ndim + 1), dtype)
    used = None if rows.kept is None else xp.any(weight > 0, axis=tuple(range(C.ndim)))
    C = xp.straight_through(xp.where((C > 0) & xp.isfinite(C), C, 1), C)
    return labels, weight, C, status, used


def sound_rows(rows: Rows, finite: Array, classes: int = 1) -> Array:
    """Return the rows that count, or that would if their weight were not 0."""
    y = rows.y.astype(xp.float32)
    labelled = (y == xp.floor(y)) & (y >= -(classes == 1)) & (y < max(classes, 2))
    sound = xp.broadcast_to_rank(finite, y.ndim) & labelled
    sound = sound if rows.offset is None else sound & xp.isfinite(rows.offset)
    return sound if rows.where is None else sound & rows.where
