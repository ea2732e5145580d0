"""Planes and points in the order of their scores: `classify`, `nearest` and `auc`."""

import functools

import jax
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxdisc._inputs.arguments import (
    as_count,
    as_labelled,
    as_plane,
    as_points,
    as_unlabelled,
    float_plane,
    refuse_bad_input,
)
from jaxdisc._measure.roc import roc_area
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.selection import best_plane, nearest_rows
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime.direct import is_direct, run_directly
from jaxdisc._runtime.mesh import joined, leading, on_mesh
from jaxdisc._runtime.numerics import HIGHEST, float_dtype
from jaxdisc._runtime.programs import bounded_jit
from jaxdisc._runtime.sparse import bucketed


def classify(planes: PlaneLike, x: ArrayLike, *, precision: PrecisionLike = HIGHEST) -> Array:
    """Return which of K planes scores each point highest: the class that a softmax predicts.

    `w: [*P, K, d]` and `x: [*N, d]` give int32 `[*P, *N]`. The first plane wins a tie, and a point
    gets -1 if any of its scores is NaN. Only a block of scores is held at a time.

    >>> jd.classify(([[-1.0], [0.0], [1.0]], [0.0, 1.0, 0.0]), [[-2.0], [0.5], [2.0]])
    Array([0, 1, 2], dtype=int32)
    """
    planes = as_plane(planes, "planes")
    if planes.w.ndim < 2 or planes.w.shape[-2] == 0:
        raise ValueError(
            f"w must have shape [..., K, d] with a plane for each class, but has shape "
            f"{planes.w.shape}; for the two sides of one plane use predict"
        )
    return _classify(planes, bucketed(as_points(x, planes)), precision)


@bounded_jit("precision")
@on_mesh(lambda planes, x, _: joined(leading(planes.w)[:-1], leading(x)))
def _classify(planes: Hyperplane, x: Array, precision: PrecisionLike) -> Array:
    return best_plane(*lax.stop_gradient((float_plane(planes, x), x)), precision)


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
    return _nearest(*as_unlabelled(plane, x, where), as_count("k", k, 1), precision)


@bounded_jit("k", "precision")
@on_mesh(lambda plane, x, rows, *_: joined(leading(plane.w, rows)))
def _nearest(
    plane: Hyperplane, x: Array, rows: Rows, k: int, precision: PrecisionLike
) -> tuple[Array, Array]:
    return nearest_rows(float_plane(plane, x), x, rows, k, precision)


def auc(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    precision: PrecisionLike = HIGHEST,
) -> Array:
    """Return the area under the ROC curve: the chance that a positive row outscores a negative one.

    A tie counts a half. It is NaN if one class has no kept row, or if any f is NaN. Planes are
    ranked a few at a time, so memory doesn't grow with their number. A direct call on a CPU runs in
    NumPy, whose sort is several times faster than a compiled one.

    >>> jd.auc(([1.0], 0.0), [[1.0], [2.0], [3.0], [4.0]], [0, 1, 0, 1])
    Array(0.75, dtype=float32)
    """
    plane, x, rows = as_labelled(plane, x, y, where=where)
    if is_direct((plane, x, rows)):
        plane = jax.tree.map(functools.partial(np.asarray, dtype=float_dtype(*plane, x)), plane)
        points = jax.tree.map(np.asarray, x)  # As an argument, narrow x would be widened whole.
        area, status = run_directly(lambda p, rows: _auc(p, points, rows, precision), plane, rows)
    else:
        area, status = _compiled_auc(plane, x, rows, precision)
    refuse_bad_input(status, rows)
    return area


def _auc(plane: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike) -> tuple[Array, Array]:
    return roc_area(float_plane(plane, x), x, rows, precision)


_compiled_auc = bounded_jit("precision")(
    on_mesh(lambda plane, x, rows, _: (joined(leading(plane.w, rows)), joined(leading(rows))))(_auc)
)
