"""The input of `fit` and the solvers: its checks, and the status of each problem."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdisc._inputs.arguments import (
    as_plane,
    as_rows,
    as_scalar,
    as_table,
    batch_shape,
    refuse_bad_input,
)
from jaxdisc._inputs.narrowing import far_column, narrowed, refuse_lost_gap, refuse_lost_spread
from jaxdisc._measure.rows import Rows, fault_status, row_flags
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import as_array, as_numbers, is_hidden, is_traced
from jaxdisc._runtime.costs import LARGEST_SQUARE
from jaxdisc._runtime.numerics import float_dtype, needs_float64, positive_or_one, power_of_two
from jaxdisc._status import ConvergenceWarning, Status, describe_failure, gathered

# Rounding b seldom stalls a solve if it moves the scores by less than this.
_HARMLESS_SHIFT = 1e-4


def as_given(
    x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike, where: ArrayLike
) -> tuple[Any, Rows]:
    """Return checked data, with x unrounded."""
    table = as_table(x)
    rows = as_rows(table, y, sample_weight, where)
    batch_shape(rows)
    return table, rows


def as_data(
    x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike, where: ArrayLike
) -> tuple[Array, Rows]:
    """Return checked data, and refuse data that the working precision would destroy."""
    given, rows = as_given(x, y, sample_weight, where)
    return rounded_unless_lost(given, rows), rows


def refuse_lost_digits(x: Any, rows: Rows) -> None:
    """Refuse x if rounding it to float32 would lose what tells two classes apart."""
    refuse_lost_spread(x, rows)
    refuse_lost_gap(x, rows)


def rounded_unless_lost(given: Any, rows: Rows, classes: int | None = None) -> Any:
    """Return x in the working precision, unless that loses what tells a class from the others."""
    table = as_array("x", given)
    if (wide := narrowed(given, table, rows)) is None:
        return table
    if classes is not None:
        rows = jax.tree.map(lambda a: np.asarray(a)[..., None, :], rows)
        rows = rows._replace(y=rows.y == np.arange(classes)[:, None])
    refuse_lost_digits(wide, rows)
    return table


def as_rtol(rtol: ArrayLike, x: Any) -> Any:
    """Return a solver's tolerance, whose default suits the dtype."""
    if rtol is None:
        return 1e-4 if float_dtype(x) == jnp.float32 else 1e-8
    return as_scalar("rtol", rtol, "at least 0", lambda v: v >= 0)


def as_init(init: Any, x: Any) -> Hyperplane | None:
    """Return the plane to start from, given one or an earlier result."""
    if init is None:
        return None
    plane = as_plane(getattr(init, "plane", init), "init")
    if plane.w.shape[-1] != x.shape[1]:
        raise ValueError(
            f"init has w of shape {plane.w.shape}, but x has shape {x.shape}: "
            "their last axes count the features and must agree"
        )
    return plane


def with_shape(x: ArrayLike) -> Any:
    """Return x as it is if it has a shape, and otherwise as an array."""
    return x if hasattr(x, "shape") else as_numbers("x", x)


def can_factor(x: ArrayLike) -> bool:
    """Return whether the short side of x is short enough to factor a square of.

    It reads only the shape, so that it can come before any copy.
    """
    shape = getattr(x, "shape", ())
    return len(shape) != 2 or min(shape) <= LARGEST_SQUARE


def refuse_large_square(
    x: ArrayLike, advice: str = "use fit with whiten=False, or search", square: str = "a Hessian"
) -> None:
    """Refuse data that is too large to factor."""
    if not can_factor(x):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but factoring {square} needs at most "
            f"{LARGEST_SQUARE} rows or at most that many features; {advice}"
        )


def as_exact_floats(x: Any) -> Any:
    """Return x in the narrower float that holds it, without copying it if it has that."""
    return xp.read_as(x, xp.widest_float() if needs_float64(x) else np.float32)


def finite_rows(x: Array) -> Array:
    """Return which rows hold neither NaN nor inf."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return xp.ones(len(x), bool)
    dtype = float_dtype(x)
    # A product reads x several times faster than a test of each entry. This one can't overflow.
    x = x if x.dtype == dtype else x.astype(dtype)
    return xp.isfinite(xp.products(xp.full(x.shape[1], 2.0**-40, dtype), x))


def batch_rows(rows: Rows, rank: int, dtype: jnp.dtype) -> Rows:
    """Return the rows with `rank` leading axes, and the weights as the arithmetic will see them."""
    rows = rows if rows.weight is None else rows._replace(weight=rows.weight.astype(dtype))
    return jax.tree.map(lambda a: xp.broadcast_to_rank(a, rank + 1), rows)


def batch_plane(plane: Hyperplane | None, rank: int, dtype: jnp.dtype) -> Hyperplane | None:
    """Return planes with `rank` leading axes, and a b for each w."""
    if plane is None:
        return None
    w = xp.broadcast_to_rank(plane.w.astype(dtype), rank + 1)
    return Hyperplane(w, xp.broadcast_to(plane.b.astype(dtype), w.shape[:-1]))


def kept_weights(rows: Rows, finite: Array, dtype: jnp.dtype) -> Array:
    """Return each row's weight: 0 if it is removed, and 0 if it would spoil the arithmetic."""
    weight = xp.ones(finite.shape, dtype) if rows.weight is None else rows.weight.astype(dtype)
    usable = finite & xp.isfinite(weight) & (weight >= 0)
    return xp.where(usable if rows.where is None else usable & rows.where, weight, 0)


def shares(weight: Array) -> tuple[Array, Array]:
    """Return the weights as shares of their sum, and that sum."""
    unit = power_of_two(xp.max(weight))
    total = positive_or_one(xp.sum(weight / unit))
    return weight / unit / total, total * unit


def input_status(rows: Rows, finite: Array, C: Array | None, needs_both_classes: bool) -> Array:
    """Return the status of one problem's bad input, or 0 if it has none."""
    kept = xp.ones_like(finite) if rows.kept is None else rows.kept
    positive = rows.signs(float_dtype(rows.y)) > 0
    finite = finite if rows.offset is None else finite & xp.isfinite(rows.offset)
    flags = xp.stack([positive, ~positive, ~finite, *row_flags(rows)]) & kept[None]
    has_positive, has_negative, not_finite = (found := xp.any(flags, axis=1))[:3]
    status = fault_status(found[3:])
    faults = {
        Status.NO_ROWS: ~(has_positive | has_negative),
        Status.NOT_FINITE: not_finite,
        Status.BAD_C: False if C is None else ~((C > 0) & xp.isfinite(C)),
        Status.ONE_CLASS: ~(has_positive & has_negative) & needs_both_classes,
    }
    for cause, holds in faults.items():
        status = xp.where((status == 0) & holds, int(cause), status)
    return status


def report(result: Any, x: Array, rows: Rows, advice: str | None) -> None:
    """In a direct call, raise for bad input, and warn of a short ending unless `advice` is None."""
    refuse_bad_input(result.status, rows, x, for_classes="to fit them all use solve_softmax")
    if advice is None or is_traced(result.status):
        return
    if not (failure := describe_failure(result.status)):
        return
    status = gathered(result.status)
    if (status == Status.STALLED).any() and not any(map(is_hidden, (x, *rows, *result.plane))):
        w, b = (np.asarray(a)[status == Status.STALLED] for a in result.plane)
        share = np.finfo(w.dtype).eps / _HARMLESS_SHIFT
        # Where rounding b spoils the plane altogether, the result has w = 0.
        if (share * np.abs(b) > 1).any() or not w.any(axis=-1).all():
            found = far_column(x, rows, share)
            failure += f". Here {found}, so b may need more digits; centre it" if found else ""
    # With no optimum, the advice about bounds on it would mislead.
    bounded = np.isin(status, (Status.STALLED, Status.MAX_STEPS)).any()
    warnings.warn(f"{failure}. {advice}" if bounded else failure, ConvergenceWarning, stacklevel=4)
