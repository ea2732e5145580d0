"""Planes and points in the order of their scores: `classify`, `nearest` and `auc`."""

from jax import Array
from jax.lax import PrecisionLike

from jaxdisc._inputs.arguments import (
    as_count,
    as_labelled,
    as_points,
    as_unlabelled,
    float_plane,
    refuse_bad_input,
)
from jaxdisc._inputs.classes import as_class_planes
from jaxdisc._measure.roc import roc_area
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.selection import best_plane, nearest_rows
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.door import direct_or_compiled
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import HIGHEST
from jaxdisc._runtime.sparse import in_column_order


def classify(planes: PlaneLike, x: ArrayLike, *, precision: PrecisionLike = HIGHEST) -> Array:
    """Return which of K planes scores each point highest: the class that a softmax predicts.

    `w: [*P, K, d]` and `x: [*N, d]` give int32 `[*P, *N]`. The first plane wins a tie, and a point
    gets -1 if any of its scores is NaN. Only a block of scores is held at a time.

    >>> jd.classify(([[-1.0], [0.0], [1.0]], [0.0, 1.0, 0.0]), [[-2.0], [0.5], [2.0]])
    Array([0, 1, 2], dtype=int32)
    """
    planes = as_class_planes(planes, "predict")
    return _classify(planes, as_points(x, planes), precision=precision)


@direct_or_compiled(lambda planes, x, **_: joined(leading(planes.w)[:-1], leading(x)))
def _classify(planes: Hyperplane, x: Array, precision: PrecisionLike) -> Array:
    planes, x = xp.stop_gradient((float_plane(planes), x))
    return best_plane(planes, x, precision)


def nearest(
    plane: PlaneLike,
    x: ArrayLike,
    k: int,
    *,
    where: ArrayLike = None,
    precision: PrecisionLike = HIGHEST,
) -> tuple[Array, Array]:
    """Return the distances of the `k` rows nearest to the plane, and their indices.

    Each is `[*P, k]`, nearest first, and the earlier row first on a tie. Past the kept rows of
    finite distance they are inf and -1. If the distance of any kept row is NaN, they are all NaN
    and -1. Besides a few copies of the result, only a block of scores is held at a time. The
    distances are differentiable.

    >>> jd.nearest(([2.0], 0.0), [[3.0], [-1.0], [2.0]], 2)
    (Array([1., 2.], dtype=float32), Array([1, 2], dtype=int32))
    """
    return _nearest(*as_unlabelled(plane, x, where), k=as_count("k", k, 1), precision=precision)


@direct_or_compiled(lambda plane, x, rows, **_: joined(leading(plane.w, rows)))
def _nearest(
    plane: Hyperplane, x: Array, rows: Rows, k: int, precision: PrecisionLike
) -> tuple[Array, Array]:
    return nearest_rows(float_plane(plane), x, rows, k, precision)


def auc(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return the area under the ROC curve: the chance that a positive row outscores a negative one.

    A tie counts a half, and equal rows always tie, unless a lower `precision` lets a faster product
    round them apart. It is NaN if one class has no kept row, or if any f is NaN. Planes are ranked
    a few at a time, so memory doesn't grow with their number. Weights act as repeats, so a batch of
    counts gives a bootstrap. The derivative in them is NaN.

    >>> jd.auc(([1.0], 0.0), [[1.0], [2.0], [3.0], [4.0]], [0, 1, 0, 1])
    Array(0.75, dtype=float32)
    """
    plane, x, rows = as_labelled(plane, x, y, sample_weight, where)
    area, status = _auc(plane, in_column_order(x), rows, precision=precision)
    refuse_bad_input(status, rows)
    return area


@direct_or_compiled(
    lambda plane, x, rows, **_: (joined(leading(plane.w, rows)), joined(leading(rows)))
)
def _auc(plane: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike) -> tuple[Array, Array]:
    return roc_area(float_plane(plane), x, rows, precision)
