"""Two classical discriminants, which need no iteration: the mean difference, and Fisher's."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdisc._closed_form import COPIES, Form, Job, computed, factorable, keeps_scores, prepared
from jaxdisc._inputs.arguments import as_parameter, batch_shape
from jaxdisc._inputs.columns import names_columns
from jaxdisc._inputs.data import as_given, shares
from jaxdisc._linalg.coordinates import centre_for_means
from jaxdisc._linalg.covariance import pooled_covariance
from jaxdisc._linalg.least_norm_solve import least_norm_solve
from jaxdisc._linalg.moments import class_means
from jaxdisc._linalg.pseudo_inverse import Shrunk, reduced
from jaxdisc._linalg.shrinkage import best_shrinkage, row_count
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import matmul, positive_or_one
from jaxdisc._solvers.rounding import Goal, nudged
from jaxdisc._status import Status

# A coefficient moves by at most this many ulps, so that b rounds well.
_NUDGE = 255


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
    return computed(_FISHER, x, rows, _as_shrinkage(shrinkage, rows))


def _as_shrinkage(shrinkage: ArrayLike, rows: Rows) -> Any:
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
            low, high = class_means(x, centre, share, positive)[0]
            return _rounded(job, x, share, centre, high - low, -matmul(high - low, high + low) / 2)

        return plane

    nonzeros = xp.current_plan().per_nonzero * (Size.of(x).nonzeros or 0)
    values = COPIES * x.size, COPIES * sum(x.shape) + nonzeros
    planes, held = _map_in_stages(with_weight, weight, positive, shape, values, inner_lanes=True)
    return planes, xp.where((status == 0) & ~held, int(Status.STALLED), status)


def _fisher(job: Job, x: Array, rows: Rows, shrinkage: Array | None) -> tuple[Array, Array]:
    shape = batch_shape(rows, shrinkage=shrinkage)
    x, positive, weight, status = prepared(x, rows, len(shape))
    status = xp.broadcast_to(status, shape)
    if shrinkage is not None:
        shrinkage = xp.broadcast_to_rank(shrinkage.astype(weight.dtype), len(shape))
        valid = (shrinkage >= 0) & (shrinkage <= 1)
        status = xp.where((status == 0) & ~valid, int(Status.BAD_C), status)
        shrinkage = xp.where(valid, shrinkage, 1)

    def with_rows(own: tuple[Array, Array]) -> Callable[[Array | None], Any]:
        return _discriminant(job, x, *own, automatic=shrinkage is None)

    values = COPIES * x.size, COPIES * min(x.shape) ** 2 + COPIES * sum(x.shape)
    planes, held = _map_in_stages(with_rows, (positive, weight), shrinkage, shape, values)
    return planes, xp.where((status == 0) & ~held, int(Status.STALLED), status)


def _discriminant(
    job: Job, x: Array, positive: Array, weight: Array, automatic: bool
) -> Callable[[Array | None], tuple[Array, Array]]:
    """Factor one problem's covariance, and return its plane as a function of the shrinkage."""
    share, total = shares(weight)
    centre = centre_for_means(x, share > 0).astype(share.dtype)
    shifts, priors = class_means(x, centre, share, positive)
    classes = xp.stack([~positive, positive])
    covariance = pooled_covariance(x, job.x_eps, share, centre, shifts, classes)
    difference = (shifts[1] - shifts[0]) * covariance.gain
    overall = covariance.variances + priors[0] * priors[1] * xp.square(difference)
    varies = overall > xp.square(covariance.rounding)
    difference = xp.straight_through(xp.where(varies, difference, 0), difference)
    if automatic:  # In deviations, the diagonal of Σ is I.
        diagonal = xp.maximum(covariance.variances, float(np.finfo(job.dtype).eps) * overall)
        gain = xp.where(varies, xp.rsqrt(positive_or_one(diagonal)), 0)
        covariance, difference = covariance.scaled(gain), difference * gain
    factored = reduced(covariance)

    def plane(a: Array | None) -> tuple[Array, Array]:
        if a is None:
            a = ridge = best_shrinkage(factored, difference, priors, row_count(share, total))
        else:
            ridge = a * covariance.mean_variance
        shrunk = Shrunk(covariance, 1 - a, ridge)
        w, resolved = least_norm_solve(shrunk, factored, difference[None], job.dtype)
        w = w[0] * covariance.gain
        score = xp.log(priors[1]) - xp.log(priors[0]) - matmul(w, shifts[0] + shifts[1]) / 2
        augmented, held = _rounded(job, x, share, centre, w, score)
        return augmented, held & resolved

    return plane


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


def _rounded(
    job: Job, x: Array, share: Array, centre: Array, w: Array, score: Array
) -> tuple[Array, Array]:
    """Return (w, b) as one vector, given the centre's score, and whether the result can hold it."""
    exact = xp.concatenate([w, (score - matmul(centre, w))[None]])
    if not job.narrows(x):
        return exact, xp.ones((), bool)
    x, share, centre, w, score = xp.stop_gradient((x, share, centre, w, score))
    goal = Goal(centre, xp.zeros_like(score), job.dtype, job.x_eps, wants_e=False)
    new = goal.rounded(w)
    new, b = nudged(goal, new, (score - matmul(centre, new))[None], _NUDGE)
    # The score itself can be held no closer than its own rounding.
    shift = goal.rounded(b[0]) - b[0]
    shift = xp.where(xp.abs(shift) > goal.eps * xp.abs(score), shift, 0)
    held = keeps_scores(x, share, centre, w, new - w, shift) | ~xp.isfinite(shift)
    return xp.straight_through(xp.concatenate([new, b]), exact), held


def _shapes(x: Array, rows: Rows, shrinkage: Any = None) -> tuple[tuple[int, ...], ...]:
    batch = batch_shape(rows, shrinkage=shrinkage)
    return (*batch, x.shape[1] + 1), batch


def _planes(run: Callable[..., tuple[Array, Array]]) -> Form:
    """Return the closed form that gives a batch of planes by `run`."""
    return Form(
        run,
        shapes=_shapes,
        record=lambda augmented, d: Hyperplane(augmented[..., :d], augmented[..., d]),
        layout=lambda x, rows, a=None: joined(leading(rows, scalars=a)),
        for_classes="for all such planes at once y == np.unique(y)[:, None]",
    )


_MEAN_DIFFERENCE, _FISHER = _planes(_mean_difference), _planes(_fisher)
