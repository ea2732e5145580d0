"""Planes against labelled points: margins, and their reductions over rows.

`x` is `[n, d]`. `y` and `where` end in `n`, and their leading axes broadcast with the planes'.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from jaxdisc._inputs.arguments import (
    as_labelled,
    as_ord,
    as_parameter,
    as_scalar,
    as_unlabelled,
    batch_shape,
    float_plane,
    refuse_bad_input,
)
from jaxdisc._measure.reductions import (
    aligned,
    least_distance,
    problem_count,
    rows_status,
    share_of_rows,
    weighted_sum,
)
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.scores import rescaled, scores, signed_distances
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._runtime.door import direct_or_compiled
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import HIGHEST, poison, same_rank


def evaluate(
    measure: Callable[..., Array],
    arguments: tuple[Hyperplane, Array, Rows],
    *operands: Any,
    for_classes: str = "class_margin",
    **options: Any,
) -> Array:
    """Return `measure(plane, x, rows, *operands, **options)`, and check the rows on the way.

    Bad labels or weights raise in a direct call, and give NaN (or False) in a traced one.
    `for_classes` names the function that does the job for K planes.
    """
    value, status = _evaluate(*arguments, operands, measure=measure, **options)
    refuse_bad_input(status, arguments[2], for_classes=f"for K classes use {for_classes}")
    return value


def _layout(plane: Hyperplane, x: Array, rows: Rows, operands: Any, measure: Any, **_: Any) -> Any:
    batch = leading(plane.w, rows, scalars=operands)
    return joined(batch, leading(x) if measure in _PER_ROW else ()), joined(leading(rows))


@direct_or_compiled(_layout)
def _evaluate(
    plane: Hyperplane,
    x: Array,
    rows: Rows,
    operands: tuple[Array, ...],
    measure: Callable[..., Array],
    **options: Any,
) -> tuple[Array, Array]:
    status = rows_status(rows)
    plane, rows = aligned(float_plane(plane), rows)
    value = measure(plane, x, rows, *operands, **options)
    bad = (status != 0)[..., None] if measure in _PER_ROW else status != 0
    if value.dtype == bool:
        return value & xp.broadcast_to_rank(~bad, value.ndim), status
    return poison(value, bad), status


def functional_margins(
    plane: PlaneLike, x: ArrayLike, y: ArrayLike, *, precision: PrecisionLike = HIGHEST
) -> Array:
    """Return `mᵢ = yᵢ f(xᵢ)` with `yᵢ = ±1`, as `[*P, n]`.

    >>> jd.functional_margins(([2.0], 0.0), [[-2.0], [3.0]], [0, 1])
    Array([4., 6.], dtype=float32)
    """
    return evaluate(_functional, as_labelled(plane, x, y), precision=precision)


def _functional(plane: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike) -> Array:
    return scores(plane, x, precision, rows.signs(plane.w.dtype))


def geometric_margins(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    ord: float = 2,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return `γᵢ = mᵢ / ‖w‖`: each distance, negative on the wrong side, as `[*P, n]`.

    `ord` is as in `signed_distance`.

    >>> jd.geometric_margins(([2.0], 0.0), [[-2.0], [3.0]], [0, 0])
    Array([ 2., -3.], dtype=float32)
    """
    return evaluate(_geometric, as_labelled(plane, x, y), ord=as_ord(ord), precision=precision)


def _geometric(
    plane: Hyperplane, x: Array, rows: Rows, ord: float, precision: PrecisionLike
) -> Array:
    return signed_distances(plane, x, ord, precision) * rows.signs(plane.w.dtype)


_PER_ROW = (_functional, _geometric)


def margin(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    ord: float = 2,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return the least geometric margin. It is positive iff the plane separates the classes.

    Its derivative is that of the nearest row, or of one of them if several tie. `ord` is as in
    `signed_distance`.

    >>> jd.margin(([1.0], 0.0), [[-1.0], [2.0]], [1, 1])
    Array(-1., dtype=float32)
    """
    arguments = as_labelled(plane, x, y, where=where)
    return evaluate(least_distance, arguments, ord=as_ord(ord), precision=precision)


def clearance(
    plane: PlaneLike,
    x: ArrayLike,
    *,
    where: ArrayLike = None,
    ord: float = 2,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return the distance to the nearest point, whichever side it is on, in the norm `ord`.

    It is positive for planes that misclassify too. To test for separation use `margin`.

    >>> jd.clearance(([1.0], 0.0), [[-1.0], [2.0]])
    Array(1., dtype=float32)
    """
    return _clearance(*as_unlabelled(plane, x, where), ord=as_ord(ord), precision=precision)


@direct_or_compiled(lambda plane, x, rows, **_: joined(leading(plane.w, rows)))
def _clearance(
    plane: Hyperplane, x: Array, rows: Rows, ord: float, precision: PrecisionLike
) -> Array:
    return least_distance(float_plane(plane), x, rows, ord, precision)


def separates(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return whether every point is strictly on its own side.

    >>> jd.separates(([1.0], 0.0), [[-1.0], [2.0]], [0, 1])
    Array(True, dtype=bool)
    """
    return evaluate(_separates, as_labelled(plane, x, y, where=where), precision=precision)


def _separates(plane: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike) -> Array:
    return least_distance(plane, x, rows, precision=precision) > 0


def accuracy(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    radius: ArrayLike = None,
    ord: float = 2,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return the share of rows where `predict` equals the label, or NaN if any f is NaN.

    With a `radius` it is the robust accuracy: the share whose geometric margin exceeds the radius,
    so that no change of that size in the norm `ord` can make them wrong. Radii broadcast with the
    planes, so a whole curve takes one pass over x. Weights act as repeats, so a batch of counts
    gives a bootstrap.

    >>> jd.accuracy(([1.0], 0.0), [[-1.0], [2.0]], [1, 1])
    Array(0.5, dtype=float32)
    >>> jd.accuracy(([1.0], 0.0), [[-1.0], [2.0]], [0, 1], radius=[0.5, 1.5, 2.5])
    Array([1. , 0.5, 0. ], dtype=float32)
    """
    plane, x, rows = as_labelled(plane, x, y, sample_weight, where)
    if radius is not None:
        radius = as_parameter("radius", radius)
        batch_shape(rows, plane.w, radius=radius)
        if not is_hidden(radius) and not np.all(np.asarray(radius) >= 0):
            raise ValueError(f"radius must be at least 0, but is {radius}")
    options: Any = {"ord": as_ord(ord), "precision": precision, "for_classes": "class_accuracy"}
    return evaluate(_accuracy, (plane, x, rows), radius, **options)


def _accuracy(
    plane: Hyperplane,
    x: Array,
    rows: Rows,
    radius: Array | None,
    ord: float,
    precision: PrecisionLike,
) -> Array:
    (plane, length), dtype = rescaled(plane, ord), plane.w.dtype
    if radius is not None:
        radius = radius.astype(dtype)[..., None]
        radius, length, rows = same_rank((radius, length[..., None], rows))
        plane, rows = aligned(plane, rows)

    def judged(x: Array, rows: Rows) -> tuple[Array, Array]:
        f, y = scores(plane, x, precision), rows.signs(dtype)
        if radius is None:
            return (f > 0) == (y > 0), xp.isnan(f)
        distance = f / length
        return y * distance > radius, xp.isnan(distance) | ~(radius >= 0)

    sizes = {"operands": (plane, radius), "planes": problem_count((plane.w, rows, radius))}
    return share_of_rows(judged, plane, x, rows, **sizes)


def smooth_margin(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    temperature: ArrayLike,
    where: ArrayLike = None,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return `-t log Σ exp(-γᵢ / t)`: a smooth lower bound, within `t log n` of the margin.

    >>> jd.smooth_margin(([1.0], 0.0), [[-1.0], [2.0]], [0, 1], temperature=0.01)
    Array(1., dtype=float32)
    """
    t = as_scalar("temperature", temperature, "positive and finite", lambda t: 0 < t < np.inf)
    return evaluate(_smooth_margin, as_labelled(plane, x, y, where=where), t, precision=precision)


def _smooth_margin(
    plane: Hyperplane, x: Array, rows: Rows, t: Array, precision: PrecisionLike
) -> Array:
    t = poison(t.astype(plane.w.dtype), ~(t > 0))
    lowest = least_distance(xp.stop_gradient(plane), xp.stop_gradient(x), rows, precision=precision)
    plane, length = rescaled(plane)

    def term(m: Array) -> Array:
        # The two passes may round differently, which a tiny t would blow up. So the value is
        # capped at the nearest row's, and the derivative is left as it is.
        excess = (m / length[..., None] - lowest[..., None]) / t
        return xp.exp(-(excess - xp.stop_gradient(xp.minimum(excess, 0))))

    total = weighted_sum(term, plane, x, rows, precision)[0]
    return lowest - t * xp.log(total + xp.stop_gradient(xp.maximum(1 - total, 0)))
