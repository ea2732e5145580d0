"""K planes that compete, as those of `solve_softmax` and `lda` do: their scores on labelled rows.

`w` is `[*P, K, d]`, and labels are integers below K. A class with b = −inf never wins.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.lax import PrecisionLike

from jaxdisc import losses
from jaxdisc._inputs.arguments import (
    as_points,
    as_rows,
    as_table,
    batch_shape,
    float_plane,
    refuse_bad_input,
)
from jaxdisc._inputs.classes import NO_CLASS, against_the_last, as_class_planes, count_classes
from jaxdisc._measure.reductions import (
    aligned,
    fold_planes,
    least_of,
    rows_status,
    share_of_rows,
    weighted_sum,
)
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.scores import guarded_scores, rescaled_together, scores
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.door import direct_or_compiled
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import HIGHEST, least, norm, poison, positive_or_one


def probabilities(planes: PlaneLike, x: ArrayLike, *, precision: PrecisionLike = HIGHEST) -> Array:
    """Return the softmax of K planes' scores: `[*P, *N, K]` for `w: [*P, K, d]` and `x: [*N, d]`.

    >>> jd.probabilities(([[0.0], [1.0]], 0.0), [[0.0], [200.0]])
    Array([[0.5, 0.5],
           [0. , 1. ]], dtype=float32)
    """
    planes = as_class_planes(planes, "jax.nn.sigmoid(decision(plane, x))")
    return _probabilities(planes, as_points(x, planes), precision=precision)


@direct_or_compiled(lambda planes, x, **_: joined(leading(planes.w)[:-1], leading(x)))
def _probabilities(planes: Hyperplane, x: Array, precision: PrecisionLike) -> Array:
    planes, axis = float_plane(planes), planes.w.ndim - 2

    def softmax(x: Array) -> Array:
        f = scores(planes, x, precision)
        odds = xp.exp(f - xp.stop_gradient(xp.max(f, axis=axis, keepdims=True)))
        return xp.moveaxis(xp.divide(odds, xp.sum(odds, axis=axis, keepdims=True)), axis, -1)

    return xp.blockwise(softmax, x, axis, max(planes.b.size, 1))


def class_accuracy(
    planes: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return the weighted share of rows where `classify` equals the label, as `[*P]`.

    It is NaN if any score of a kept row is. The leading axes of `y`, `sample_weight` and `where`
    broadcast with `*P`, and only a block of scores is held at a time.

    >>> jd.class_accuracy(([[-1.0], [0.0], [1.0]], [0.0, 1.0, 0.0]), [[-2.0], [0.5]], [0, 2])
    Array(0.5, dtype=float32)
    """
    return _evaluate(_accuracy, "accuracy", planes, x, y, sample_weight, where, precision)


def _accuracy(planes: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike) -> Array:
    planes, x = xp.stop_gradient((rescaled_together(planes), x))

    def judged(x: Array, rows: Rows) -> tuple[Array, Array]:
        best = xp.first_greatest(scores(planes, x, precision))[..., None, :]
        return best == rows.y, best < 0

    return share_of_rows(judged, planes, x, rows)


def softmax_loss(
    planes: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return the weighted mean of minus the log of each label's probability, as `[*P]`.

    It is inf if a kept row's class has b = −inf. It batches as `class_accuracy` does.

    >>> jd.softmax_loss(([[0.0], [0.0]], 0.0), [[1.0]], [1]).round(3)
    Array(0.693, dtype=float32)
    """
    return _evaluate(_loss, "margin_loss", planes, x, y, sample_weight, where, precision)


def _loss(planes: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike) -> Array:
    # The logistic loss of the lead over all rivals together keeps the digits of a small loss.
    leads = functools.partial(_leads, _log_sum_exp)
    return xp.divide(*weighted_sum(losses.logistic.value, planes, x, rows, precision, leads))


def class_margin(
    planes: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return the least lead of a row's own score over another class's, divided by ‖W‖, as `[*P]`.

    ‖W‖ is the Frobenius norm of the K vectors w. The margin is positive iff every row's own class
    leads strictly. It batches as `class_accuracy` does.

    >>> jd.class_margin(([[-3.0], [4.0]], 0.0), [[-5.0], [10.0]], [0, 1])
    Array(7., dtype=float32)
    """
    return _evaluate(_margin, "margin", planes, x, y, None, where, precision)


def _margin(planes: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike) -> Array:
    planes = rescaled_together(planes)
    length = norm(planes.w.reshape(*planes.w.shape[:-2], 1, -1))
    # Infinite leads are clipped, since the least of a NaN is −inf, and that of no rows inf.
    most = xp.finfo(length.dtype).max

    def step(lowest: Array, x: Array, rows: Rows) -> Array:
        leads = _leads(_greatest, guarded_scores(planes, x, precision), rows)
        return xp.minimum(lowest, least(xp.clip(leads, -most, most), rows.kept))

    lowest = fold_planes(step, least_of, xp.inf, planes, x, rows, copies=True)
    margin = xp.where(xp.abs(lowest) == most, xp.stop_gradient(lowest) * xp.inf, lowest / length)
    return poison(margin, ~xp.isfinite(lowest) | (length == 0))


def _leads(combined: Callable[[Array], Array], f: Array, rows: Rows) -> Array:
    """Return each row's own score less its `combined` rivals', or NaN if it has no label."""
    own = xp.broadcast_to_rank(xp.arange(f.shape[-2], dtype=xp.int32)[:, None], f.ndim) == rows.y
    # A NaN in a removed row must reach no derivative.
    undefined = xp.any(~(f < xp.inf), axis=-2, keepdims=True)
    f = xp.where(undefined, 0, f)
    leads = xp.sum(xp.where(own, f, 0), axis=-2, keepdims=True) - combined(
        xp.where(own, -xp.inf, f)
    )
    return xp.where(undefined | (rows.y < 0), xp.nan, leads)


def _greatest(f: Array) -> Array:
    return xp.max(f, axis=-2, keepdims=True)


def _log_sum_exp(f: Array) -> Array:
    top = xp.stop_gradient(_greatest(f))
    total = xp.sum(xp.exp(f - xp.where(top > -xp.inf, top, 0)), axis=-2, keepdims=True)
    return top + xp.log(positive_or_one(total))


def _evaluate(
    measure: Callable[..., Array],
    for_one: str,
    planes: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    sample_weight: ArrayLike,
    where: ArrayLike,
    precision: PrecisionLike,
) -> Array:
    """Check the arguments, and return a measure. Bad rows raise, or give NaN in a traced call."""
    planes = as_class_planes(planes, for_one)
    if (classes := planes.w.shape[-2]) < 2:
        raise ValueError(f"w has shape {planes.w.shape}, so one class has no rival; use {for_one}")
    x = as_table(x, planes)
    rows = as_rows(x, y, sample_weight, where)
    batch_shape(rows, **{"the planes' batch": jax.ShapeDtypeStruct(planes.w.shape[:-2], bool)})
    count_classes(rows, classes, fit_intercept=True)
    value, status = _measured(planes, x, rows, measure=measure, precision=precision)
    refuse_bad_input(status, rows)
    return value


def _layout(planes: Hyperplane, x: Array, rows: Rows, **_: Any) -> Any:
    return joined(leading(planes.w[..., 0, :], rows)), joined(leading(rows))


@direct_or_compiled(_layout)
def _measured(
    planes: Hyperplane, x: Array, rows: Rows, measure: Callable[..., Array], precision: Any
) -> tuple[Array, Array]:
    faults = against_the_last(rows.y.astype(xp.float32), None, planes.w.shape[-2])
    status = rows_status(rows._replace(y=faults))
    # The rows get an axis of length 1 where the planes have their classes. −1 is no label.
    rows = rows._replace(y=xp.where(faults == NO_CLASS, -1, rows.y.astype(xp.int32)))
    planes, rows = aligned(float_plane(planes), jax.tree.map(lambda a: a[..., None, :], rows))
    return poison(measure(planes, x, rows, precision)[..., 0], status != 0), status
