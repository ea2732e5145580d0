"""The classical discriminants, which need no iteration: the mean difference, Fisher's, and LDA."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdisc._closed_form import COPIES, Form, Job, computed, factorable, prepared, rounded_planes
from jaxdisc._inputs.arguments import as_parameter, batch_shape
from jaxdisc._inputs.classes import against_the_last, count_classes
from jaxdisc._inputs.columns import names_columns
from jaxdisc._inputs.data import as_given, batch_rows, shares
from jaxdisc._linalg.coordinates import centre_for_means
from jaxdisc._linalg.gaussians import Gaussians
from jaxdisc._linalg.moments import class_means
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._runtime.costs import LARGEST_SQUARE, Size
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import matmul
from jaxdisc._status import Status, show_result


class LDA(NamedTuple):
    """The result of `lda`. A batch's axes lead in every field.

    Attributes:
        plane: K planes, whose `probabilities` are the classes' posteriors. A class with no kept
            row has w = 0 and b = −inf.
        axes: min(K − 1, d) planes through the overall mean, best first, so `decision(axes, x)`
            reduces the dimension. Each has vᵀSv = 1, and the mean of the first class that is
            present never scores above 0. Those beyond the rank of the means are 0.
        explained: Each axis's share of the variance between the classes.
    """

    plane: Hyperplane
    axes: Hyperplane
    explained: Array

    def __repr__(self) -> str:
        return show_result(self)


@names_columns
def mean_difference(
    x: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike = None, where: ArrayLike = None
) -> Hyperplane:
    """Return the plane with `w = μ₊ − μ₋` through the midpoint of the class means.

    It assigns a point to the nearer mean, so it depends on the features' units and ignores their
    correlations, which `fisher` allows for. Leading axes of `y`, `sample_weight` and `where` make
    a batch of problems that share `x`. The plane is differentiable in dense `x`.

    Args:
        x: `[n, d]` features, dense or sparse.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        sample_weight: `[*B, n]` weights, which act as repeats. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.

    >>> jd.mean_difference([[0.0, 0.0], [2.0, 0.0], [3.0, 1.0]], [0, 0, 1])
    Hyperplane(w=Array([2., 1.], dtype=float32), b=Array(-4.5, dtype=float32))
    """
    return computed(_MEAN_DIFFERENCE, *as_given(x, y, sample_weight, where))


@names_columns
def fisher(
    x: ArrayLike,
    y: ArrayLike,
    *,
    shrinkage: ArrayLike = "auto",
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
) -> Hyperplane:
    """Return Fisher's discriminant `w = S⁻¹(μ₊ − μ₋)`, which scores two Gaussians' log odds.

    `S = (1 − a)·Σ + a·(tr Σ / d)·I`, where Σ is the covariance within the classes, and the priors
    are the classes' shares. This is scikit-learn's `LinearDiscriminantAnalysis(solver="lsqr")`.
    If S is singular, w has the least norm, and derivatives hold the rank fixed. A direction counts
    as singular if its spread is only rounding: for float32 x, under 1e-6 of its features' own.

    Leading axes of `y`, `sample_weight`, `where` and `shrinkage` make a batch of problems that
    share `x`. The plane is differentiable in `x`. A problem holds a few copies of `x`, and factors
    a square of its short side, which may be up to 16,384.

    Args:
        x: `[n, d]` dense features, scaled or not.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        shrinkage: a in [0, 1], or "auto". That shrinks towards the diagonal of Σ in place of I, so
            no score depends on a column's unit. It takes the a of a grid that best separates new
            rows, by generalised cross-validation, and derivatives hold that a fixed.
        sample_weight: `[*B, n]` weights, which act as repeats. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.

    >>> jd.fisher([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], shrinkage=0).w.round(3)
    Array([4.], dtype=float32)
    """
    x, rows = as_given(factorable("fisher", x), y, sample_weight, where)
    return computed(_FISHER, x, rows, as_shrinkage(shrinkage, rows))


@names_columns
def lda(
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_classes: int | None = None,
    shrinkage: ArrayLike = "auto",
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
) -> LDA:
    """Return the linear discriminant analysis of K classes: `wₖ = S⁻¹(μₖ − μ)`, and its axes.

    S, the arguments, the batches and the limits are those of `fisher`, whose plane is the
    difference of these for two classes. All fields are differentiable in `x`, except for axes
    whose shares tie.

    Args:
        y: `[*B, n]` integer labels from 0 up.
        n_classes: K. Left at None it is counted as in `solve_softmax`.

    >>> result = jd.lda([[0.0], [2.0], [4.0], [6.0], [8.0], [10.0]], [0, 0, 1, 1, 2, 2])
    >>> jd.classify(result.plane, [[1.0], [5.0]]), jd.decision(result.axes, [9.0])
    (Array([0, 1], dtype=int32), Array([4.], dtype=float32))
    """
    x, rows = as_given(factorable("lda", x), y, sample_weight, where)
    form = lda_form(count_classes(rows, n_classes, fit_intercept=True))
    return computed(form, x, rows, as_shrinkage(shrinkage, rows))


def as_shrinkage(shrinkage: ArrayLike, rows: Rows) -> Any:
    """Return checked numbers, or None for "auto"."""
    rule = 'shrinkage must be "auto" or lie in [0, 1]'
    if shrinkage is None or isinstance(shrinkage, str):
        if shrinkage != "auto":
            raise ValueError(f"{rule}, but is {shrinkage!r}")
        return None
    shrinkage = as_parameter("shrinkage", shrinkage)
    batch_shape(rows, shrinkage=shrinkage)
    if not is_hidden(shrinkage):
        values = np.asarray(shrinkage, float)
        if len(bad := values[~((values >= 0) & (values <= 1))]):
            raise ValueError(f"{rule}, but {'holds' if values.ndim else 'is'} {bad[0]:.8g}")
    return shrinkage


def _mean_difference(job: Job, x: Array, rows: Rows) -> tuple[Array, Array]:
    shape = batch_shape(rows)
    x, positive, weight, status = prepared(x, rows, len(shape))

    def with_weight(weight: Array) -> Callable[[Array], Any]:
        share = shares(weight)[0]
        centre = centre_for_means(x, share > 0).astype(share.dtype)

        def plane(positive: Array) -> tuple[Array, Array]:
            means = class_means(x, centre, share, xp.stack([~positive, positive]))[0]
            w = means[1:] - means[:1]
            score = -matmul(w, means[0] + means[1]) / 2
            planes, held = rounded_planes(job, x, share, centre, w, score)
            return planes[0], held

        return plane

    nonzeros = xp.current_plan().per_nonzero * (Size.of(x).nonzeros or 0)
    values = COPIES * x.size, COPIES * sum(x.shape) + nonzeros
    planes, held = _map_in_stages(with_weight, weight, positive, shape, values, inner_lanes=True)
    return planes, xp.where((status == 0) & ~held, int(Status.STALLED), status)


def _discriminants(
    classes: int | None, job: Job, x: Array, rows: Rows, shrinkage: Array | None
) -> tuple[Array, Array]:
    """Return the vectors of `lda` for so many classes, or with None those of `fisher`."""
    shape, labels = batch_shape(rows, shrinkage=shrinkage), None
    if classes is not None:
        rows = batch_rows(rows, len(shape), xp.widest_float())
        labels = rows.y.astype(xp.int32)
        rows = rows._replace(y=against_the_last(rows.y.astype(xp.float32), rows.kept, classes))
    x, positive, weight, status = prepared(x, rows, len(shape))
    labels = positive.astype(xp.int32) if labels is None else labels
    status, count = xp.broadcast_to(status, shape), classes or 2
    if shrinkage is not None:
        shrinkage = xp.broadcast_to_rank(shrinkage.astype(weight.dtype), len(shape))
        valid = (shrinkage >= 0) & (shrinkage <= 1)
        status = xp.where((status == 0) & ~valid, int(Status.BAD_C), status)
        shrinkage = xp.where(valid, shrinkage, 1)

    # A result is no more accurate than x, though an estimator asks for float64.
    digits = np.dtype(np.float32) if job.x_eps > np.finfo(np.float64).eps else job.dtype

    def with_rows(own: tuple[Array, Array]) -> Callable[[Array | None], Any]:
        members = xp.arange(count, dtype=xp.int32)[:, None] == xp.clip(own[0], 0, count - 1)
        share, total = shares(own[1])
        gaussians = Gaussians.of(x, job.x_eps, digits, members, share, total, shrinkage is None)
        finish = _log_odds if classes is None else _planes_and_axes

        def with_shrinkage(a: Array | None) -> tuple[Array, Array]:
            w, score, resolved = gaussians.planes(a, digits)
            vector, held = finish(job, gaussians, w, score)
            return vector, held & resolved

        return with_shrinkage

    values = COPIES * (x.size + count * len(x)), COPIES * (min(x.shape) ** 2 + count * sum(x.shape))
    vectors, held = _map_in_stages(with_rows, (labels, weight), shrinkage, shape, values)
    return vectors, xp.where((status == 0) & ~held, int(Status.STALLED), status)


def _log_odds(job: Job, gaussians: Gaussians, w: Array, score: Array) -> tuple[Array, Array]:
    planes, held = _rounded(job, gaussians, w[1:] - w[:1], score[1:] - score[:1])
    return planes[0], held


def _planes_and_axes(job: Job, gaussians: Gaussians, w: Array, score: Array) -> tuple[Array, Array]:
    """Return an `LDA` as one vector. A class ends in 1 or in 0 if absent, an axis in its share."""
    axes, explained = gaussians.axes(w)
    planes, held = _rounded(job, gaussians, w, score)
    axes, also = _rounded(job, gaussians, axes, -matmul(axes, gaussians.mean))
    last = xp.concatenate([(gaussians.priors > 0).astype(w.dtype), explained])[:, None]
    return xp.concatenate([xp.concatenate([planes, axes]), last], axis=1).ravel(), held & also


def _rounded(job: Job, gaussians: Gaussians, w: Array, score: Array) -> tuple[Array, Array]:
    covariance = gaussians.covariance
    return rounded_planes(job, covariance.x, covariance.share, gaussians.centre, w, score)


def _map_in_stages(
    prepare: Callable[[Any], Callable[[Any], Any]],
    first: Any,
    second: Any,
    shape: tuple[int, ...],
    values: tuple[int, int],
    inner_lanes: bool = False,
) -> Any:
    """Return `prepare(first)(second)` over a batch, and prepare once for problems that share it.

    Each stage holds so many `values` for a problem. Only with `inner_lanes` can NumPy run the
    second for several problems at once.
    """
    outer = plan.varying_axes(first, len(shape))
    inner = tuple(size for axis, size in enumerate(shape) if axis not in outer)
    in_turn = xp.current_plan().coordinates
    lanes = min(plan.group_size(values[1]), math.prod(inner))
    lanes = lanes if inner_lanes else min(lanes, in_turn)

    def run(operands: tuple[Any, Any]) -> Any:
        finish = prepare(jax.tree.map(lambda a: a[(0,) * len(inner)], operands[0]))
        if operands[1] is None:
            return jax.tree.map(lambda a: a[(None,) * len(inner)], finish(None))
        finish = xp.checkpoint(finish) if lanes < math.prod(inner) else finish
        return xp.map_axes(finish, operands[1], inner, range(len(inner)), lanes)

    most = min(plan.group_size(values[0] + lanes * values[1]), in_turn)
    # A gradient would otherwise keep the rows of every group.
    many = math.prod(shape) > most * math.prod(inner)
    return xp.map_axes(xp.checkpoint(run) if many else run, (first, second), shape, outer, most)


def _layout(x: Array, rows: Rows, shrinkage: Any = None) -> Any:
    return joined(leading(rows, scalars=shrinkage))


def _shapes(length: Callable[[int], int], x: Array, rows: Rows, shrinkage: Any = None) -> Any:
    batch = batch_shape(rows, shrinkage=shrinkage)
    return (*batch, length(x.shape[1])), batch


def _planes(run: Callable[..., tuple[Array, Array]], for_classes: str) -> Form:
    """Return the closed form that gives a batch of planes by `run`."""

    def record(augmented: Array, d: int) -> Hyperplane:
        return Hyperplane(augmented[..., :d], augmented[..., d])

    return Form(run, functools.partial(_shapes, lambda d: d + 1), record, _layout, for_classes)


@functools.cache
def lda_form(classes: int) -> Form:
    """Return the closed form of `lda` for so many classes."""
    if classes > LARGEST_SQUARE:
        raise ValueError(
            f"lda takes at most {LARGEST_SQUARE} classes, not {classes}; number them from 0, as "
            "np.unique(y, return_inverse=True) does"
        )

    def record(vectors: Array, d: int) -> LDA:
        table = vectors.reshape(*vectors.shape[:-1], -1, d + 2)
        planes, axes = table[..., :classes, :], table[..., classes:, :]
        b = xp.where(planes[..., -1] == 0, -xp.inf, planes[..., d])
        axis_planes = Hyperplane(axes[..., :d], axes[..., d])
        return LDA(Hyperplane(planes[..., :d], b), axis_planes, axes[..., -1])

    shapes = functools.partial(_shapes, lambda d: (classes + min(classes - 1, d)) * (d + 2))
    return Form(functools.partial(_discriminants, classes), shapes, record, _layout, "")


_MEAN_DIFFERENCE = _planes(
    _mean_difference, "for all such planes at once y == np.unique(y)[:, None]"
)
_FISHER = _planes(functools.partial(_discriminants, None), "for K classes use lda")
