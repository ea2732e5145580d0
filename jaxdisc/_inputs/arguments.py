"""The checks of shapes, labels and options that the public functions share."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdisc import losses
from jaxdisc._inputs.columns import column
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import as_array, as_matrix, as_numbers, is_hidden, is_traced
from jaxdisc._runtime.numerics import float_dtype
from jaxdisc._runtime.sparse import Sparse, is_sparse
from jaxdisc._status import ADVICE, Status, first_true, gathered, is_bad_input, name_problem


def as_plane(plane: PlaneLike, name: str = "plane") -> Hyperplane:
    """Return a `Hyperplane` whose `b` is a scalar or has the leading shape of `w`."""
    if not isinstance(plane, tuple | list) or len(plane) != 2:
        hint = "; pass its .plane" if hasattr(plane, "plane") else ""
        raise TypeError(
            f"{name} must be a Hyperplane or a (w, b) pair, not {type(plane).__name__}{hint}"
        )
    w, b = as_unrounded("w", plane[0]), as_parameter("b", plane[1])
    if w.ndim == 0 or w.shape[-1] == 0:
        raise ValueError(f"w must have shape [..., d] with d ≥ 1, but has shape {w.shape}")
    if np.shape(b) not in ((), w.shape[:-1]):
        raise ValueError(
            f"b has shape {np.shape(b)}, but w has shape {w.shape}, "
            f"so b must be a scalar or have shape {w.shape[:-1]}"
        )
    return Hyperplane(w, b)


def as_parameter(name: str, value: ArrayLike) -> Any:
    """Like `as_unrounded`, but a Python number stays one, so that it widens no dtype."""
    return float(value) if type(value) in (int, float) else as_unrounded(name, value)


def as_unrounded(name: str, value: ArrayLike) -> Any:
    """Return a small array, with 64-bit integers as floats. JAX would wrap them into 32 bits."""
    array = as_numbers(name, value)
    return array.astype(float) if isinstance(array, np.ndarray) and array.itemsize == 8 else array


def as_scalar(name: str, value: ArrayLike, rule: str, holds: Callable[[Any], Any]) -> Any:
    """Return one number, which must satisfy `holds` unless it is traced."""
    value = as_parameter(name, value)
    if np.ndim(value):
        raise ValueError(f"{name} must be a scalar, but has shape {value.shape}; use jax.vmap")
    if not is_traced(value) and not holds(np.asarray(value)):
        raise ValueError(f"{name} must be {rule}, but is {value}")
    return value


def as_count(name: str, value: Any, minimum: int = 0) -> int:
    """Return an integer that sets a shape or a loop's length."""
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, but is {value!r}")
    if not minimum <= int(value) < 2**31:
        raise ValueError(f"{name} must be at least {minimum} and under 2**31, but is {value}")
    return int(value)


def as_ord(ord: Any) -> float:
    """Return the order of the norm that distances are measured in."""
    if is_traced(ord):
        raise TypeError("ord shapes the program, so it can't be traced; make it a static argument")
    if np.ndim(ord) or ord not in (1, 2, np.inf):
        raise ValueError(f"ord must be 1, 2 or inf, but is {ord!r}")
    return float(ord)


def as_points(x: ArrayLike, plane: Hyperplane | None = None) -> Any:
    """Return `x` as `[*N, d]` or as `Sparse`, unrounded, with the `d` of the plane."""
    x = as_matrix(x)
    if plane is not None and x.shape[-1:] != plane.w.shape[-1:]:
        raise ValueError(
            f"x has shape {x.shape}, but w has shape {plane.w.shape}: "
            "their last axes count the features and must agree"
        )
    if x.ndim == 0:
        raise ValueError("x must have shape [..., d], but has shape ()")
    return x


def refuse_sparse(x: ArrayLike, name: str) -> None:
    """Refuse sparse x of any size, on behalf of a function that needs dense rows."""
    if is_sparse(x):
        raise TypeError(
            f"x is sparse, but {name} works with dense rows; densify the rows that you need, "
            "with .toarray() or .todense()"
        )


def as_table(x: ArrayLike, plane: Hyperplane | None = None) -> Any:
    """Return `x` as `[n, d]` or as `Sparse`, with at least one row and one feature, unrounded."""
    x = as_matrix(x)
    if x.ndim != 2:
        hint = "for one feature pass x[:, None]"
        if x.ndim > 2:
            hint = "reshape it, or use jax.vmap for many x"
        elif plane is not None and plane.w.shape[-1] > 1:
            hint = "for one row pass x[None], and its label as [y]"
        raise ValueError(f"x must have shape [n, d], but has shape {x.shape}; {hint}")
    if 0 in x.shape:
        raise ValueError(f"x has no {'features' if x.shape[0] else 'rows'}: its shape is {x.shape}")
    return as_points(x, plane)


def as_rows(x: Array, y: ArrayLike, sample_weight: ArrayLike, where: ArrayLike) -> Rows:
    """Return labels, weights and mask, each ending in the `n` of `x`."""
    y = unless_column(as_array("y", y), x)
    weight = None if sample_weight is None else as_array("sample_weight", sample_weight)
    return Rows(per_row("y", y, x), per_row("sample_weight", weight, x), as_mask(x, where))


def unless_column(value: Any, x: Array) -> Any:
    """Return the array, but `[n]` for a column of shape `[n, 1]`."""
    return value.reshape(-1) if x.shape[0] != 1 and value.shape == (x.shape[0], 1) else value


def as_mask(x: Array, where: ArrayLike) -> Any:
    """Return a bool mask that ends in the `n` of `x`, or None."""
    if where is None:
        return None
    where = as_numbers("where", where)
    if where.dtype != bool:
        raise TypeError(
            f"where must be a bool mask, but its dtype is {where.dtype}; for 0/1 flags pass "
            "where != 0, and for row indices pass np.isin(np.arange(n), indices)"
        )
    return per_row("where", where, x)


def per_row(name: str, value: Any, x: Array) -> Any:
    """Return an array that ends in the `n` of `x`, or None."""
    if value is not None and value.shape[-1:] != x.shape[:1]:
        raise ValueError(
            f"{name} has shape {value.shape}, but x has shape {x.shape}: "
            f"{name} must end in one entry per row"
        )
    return value


def batch_shape(rows: Rows, w: Any = None, C: Any = None, **others: Any) -> tuple[int, ...]:
    """Return the shape that the leading axes broadcast to. All axes of C and the `others` lead."""
    vectors = {"w": w, "y": rows.y, "sample_weight": rows.weight, "where": rows.where}
    vectors["offset"] = rows.offset
    arrays = {**vectors, "C": C, **others}
    shapes = {name: np.shape(a) for name, a in arrays.items() if a is not None}
    try:
        batch = np.broadcast_shapes(*(s[:-1] if k in vectors else s for k, s in shapes.items()))
        if 0 not in batch:
            return batch
        fault = "the batch is empty"
    except ValueError:
        fault = "the leading axes don't broadcast to one batch"
    raise ValueError(f"{fault}: " + ", ".join(f"{k} has shape {s}" for k, s in shapes.items()))


def as_labelled(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
) -> tuple[Hyperplane, Array, Rows]:
    """Return the arguments of a function of a plane and labelled data."""
    plane = as_plane(plane)
    x = as_table(x, plane)
    rows = as_rows(x, y, sample_weight, where)
    batch_shape(rows, plane.w)
    return plane, x, rows


def as_unlabelled(
    plane: PlaneLike, x: ArrayLike, where: ArrayLike
) -> tuple[Hyperplane, Array, Rows]:
    """Return the arguments of a function of a plane and a set of points, or one point."""
    plane = as_plane(plane)
    x = as_points(x, plane)
    x = as_table(x[None] if x.ndim == 1 else x)
    rows = Rows(where=as_mask(x, where))
    batch_shape(rows, plane.w)
    return plane, x, rows


def as_loss(loss: Any, *, to_minimise: bool = False) -> Any:
    """Return `loss`, or the one that it names, if that is a function that suits the job."""
    if isinstance(loss, str):
        if loss not in losses.BY_NAME:
            names = ", ".join(map(repr, losses.BY_NAME))
            raise ValueError(f"loss must be a function or one of {names}, but is {loss!r}")
        loss = losses.BY_NAME[loss]
    if not callable(loss):
        raise TypeError(f"loss must be a function such as jd.losses.hinge, but is {loss!r}")
    if to_minimise and not getattr(loss, "has_slope", True):
        raise ValueError(
            f"{loss!r} is flat, so no gradient can minimise it; use a surrogate such as "
            "losses.logistic or losses.sigmoid"
        )
    try:
        hash(loss)
    except TypeError:  # It may change between calls, so each call gets its own key in jit's cache.
        return functools.partial(loss)
    return loss


def float_plane(plane: Hyperplane) -> Hyperplane:
    """Return the plane as floats of one dtype, with one `b` for each `w`."""
    dtype = float_dtype(*plane)
    return Hyperplane(
        plane.w.astype(dtype, copy=False),
        xp.broadcast_to(plane.b.astype(dtype), plane.w.shape[:-1]),
    )


def refuse_bad_input(
    status: Any,
    rows: Rows,
    x: Array | None = None,
    advice: dict[Status, str] = ADVICE,
    for_classes: str = "",
) -> None:
    """Raise a `ValueError` for the first problem with bad input, unless the call is traced.

    `for_classes` says how to do the caller's job with more than two classes.
    """
    if is_traced(status):
        return
    codes = gathered(status)
    bad = is_bad_input(codes)
    if not bad.any():
        return
    index = first_true(bad)
    cause = Status(codes[index])
    message = advice[cause]
    # Under `grad` the status is known though the arrays are not.
    if not any(map(is_hidden, (*rows, x))):
        own = jax.tree.map(lambda a: np.broadcast_to(a, bad.shape + a.shape[-1:])[index], rows)
        message = _with_evidence(message, cause, own, x)
    if cause == Status.BAD_LABELS:
        message += "; for one class against the rest pass y == k"
        message += for_classes and f", and {for_classes}"
    raise ValueError(name_problem(bad) + message)


def _with_evidence(advice: str, cause: Status, rows: Rows, x: Array | None) -> str:
    kept = np.ones(rows.y.shape, bool) if rows.kept is None else rows.kept
    if cause == Status.BAD_LABELS:
        labels = np.unique(rows.y[kept].astype(float))
        shown = ", ".join(f"{label:.8g}" for label in labels[:10])
        shown += ", ..." * (len(labels) > 10)
        return f"y has {len(labels)} distinct labels ({shown}); {advice}"
    if cause == Status.BAD_WEIGHTS:
        (row,) = first_true(kept & ~(np.isfinite(rows.weight) & (rows.weight >= 0)))
        return f"row {row} has weight {rows.weight[row]}; {advice}"
    if rows.offset is not None and (broken := kept & ~np.isfinite(rows.offset)).any():
        (row,) = first_true(broken)
        return f"row {row} has offset {rows.offset[row]}; offset must be finite in the kept rows"
    if cause == Status.NOT_FINITE and x is not None and (place := _first_not_finite(x, kept)):
        found = f"x{place} is not finite in {x.dtype}, in {column(place[1])}"
        return f"{found}; mend or mask the rows with NaN or inf"
    return advice


def _first_not_finite(x: Array | Sparse, kept: np.ndarray) -> list[int]:
    """Return the row and column of the first NaN or inf in a kept row, or nothing."""
    if isinstance(x, Sparse):
        rows, columns = np.asarray(x.rows), np.asarray(x.columns)
        broken = ~np.isfinite(np.asarray(x.values)) & kept[rows]
        return [int(a[broken.argmax()]) for a in (rows, columns)] if broken.any() else []
    broken = ~np.isfinite(np.asarray(x)) & kept[:, None]
    return list(first_true(broken)) if broken.any() else []
