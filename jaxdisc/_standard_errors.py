"""`standard_errors`: the checks and the batch. `_solvers/information.py` has the method."""

import functools
from typing import Any

from jax import Array

from jaxdisc import losses
from jaxdisc._closed_form import COPIES, Form, Job, computed, prepared
from jaxdisc._inputs.arguments import as_labelled, batch_shape
from jaxdisc._inputs.columns import column_names
from jaxdisc._inputs.data import batch_plane
from jaxdisc._inputs.regression import with_offset
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_frame
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._solvers import information
from jaxdisc._solvers.design import centred, rough_spread
from jaxdisc._solvers.job import initial_plane
from jaxdisc._solvers.problem import posed
from jaxdisc._solvers.rounding import Goal
from jaxdisc._status import Status


def standard_errors(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    offset: ArrayLike = None,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    fit_intercept: bool = True,
) -> Hyperplane:
    """Return the standard errors of an unpenalised logistic regression's w and b.

    They come from the inverse Hessian at the optimum, which Newton's steps in float64 reach from
    the plane. An error is inf if its coefficient is not identified: if its column depends on
    others, or if it helps to isolate rows of one class, so that it has no finite optimum. With
    no intercept, that of b is 0.

    Leading axes of the plane, `y`, `offset`, `sample_weight` and `where` make a batch of problems
    that share `x`. The errors are differentiable in dense `x`.

    Args:
        plane: That of `solve(x, y, C=inf)`, with the same other arguments.
        x: `[n, d]` features in any units, dense or sparse, with d ≤ n and room for a Hessian.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        offset: `[*B, n]` numbers that are added to the rows' scores.
        sample_weight: `[*B, n]` counts of the rows.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: Whether b was fitted.

    >>> x, y = [[0], [0], [1], [1]], [0, 1, 0, 1]
    >>> jd.standard_errors(jd.solve(x, y, C=float("inf")).plane, x, y).w.round(3)
    Array([2.], dtype=float32)
    """
    names = getattr(x, "columns", None) if is_frame(x) else None
    plane, x, rows = as_labelled(plane, x, y, sample_weight, where)
    rows = with_offset(rows, offset, x, losses.logistic)
    batch_shape(rows, plane.w)
    if not Size.of(x).has_square:
        raise ValueError(
            f"x has shape {x.shape}, but standard errors need no more features than rows, and "
            "room for a Hessian; use fewer features"
        )
    with column_names(names):
        return computed(_form(bool(fit_intercept)), x, rows, plane)


def _errors(
    fit_intercept: bool, job: Job, x: Array, rows: Rows, plane: Hyperplane
) -> tuple[Array, Array]:
    """Return the errors, with −1 for a coefficient that is not identified, and the statuses."""
    shape, dtype = batch_shape(rows, plane.w), xp.widest_float()
    x, positive, weight, status = prepared(x, rows, len(shape), fit_intercept)
    used = xp.any(weight > 0, axis=tuple(range(len(shape))))
    design, centre = centred(x, used, fit_intercept, dtype)
    spread = 0.0 if isinstance(x, Sparse) else rough_spread(xp.stop_gradient(x), used, centre)
    goal = Goal(centre, xp.zeros((), dtype), job.dtype, job.x_eps, False, spread)
    offset = xp.zeros(len(x), dtype) if rows.offset is None else rows.offset.astype(dtype)
    offset = xp.broadcast_to_rank(xp.where(xp.isfinite(offset), offset, 0), len(shape) + 1)

    @xp.checkpoint
    def one(own: Any) -> tuple[Array, Array]:
        positive, weight, offset, plane = own
        sign = 2 * positive.astype(dtype) - 1
        problem = posed(losses.logistic, design, x.shape[1], sign, weight, fit_intercept, False)
        # A row of weight 0 keeps its sign, and so its derivative in that weight.
        problem = problem._replace(sign=sign, kink=-sign * offset)
        theta: Any = initial_plane(problem, centre, plane)
        errors, identified, settled = information.standard_errors(problem, goal, theta)
        identified = xp.concatenate([identified[:-1], identified[-1:] | (not fit_intercept)])
        status = xp.where(settled, xp.int32(0), int(Status.MAX_STEPS))
        status = xp.where(xp.all(xp.isfinite(theta)), status, int(Status.NOT_FINITE))
        return xp.where(identified, errors, -1), status

    own = positive, weight, offset, batch_plane(plane, len(shape), dtype)
    most = min(plan.lanes(Size.of(x)), plan.group_size(COPIES * x.size))
    errors, ending = xp.map_axes(one, own, shape, range(len(shape)), most)
    return errors, xp.where(status == 0, ending, status)


def _record(errors: Array, d: int) -> Hyperplane:
    errors = xp.where(errors < 0, xp.inf, errors)
    return Hyperplane(errors[..., :d], errors[..., d])


def _shapes(x: Array, rows: Rows, plane: Hyperplane) -> tuple[tuple[int, ...], ...]:
    batch = batch_shape(rows, plane.w)
    return (*batch, x.shape[1] + 1), batch


@functools.cache
def _form(fit_intercept: bool) -> Form:
    run = functools.partial(_errors, fit_intercept)
    return Form(run, _shapes, _record, lambda x, rows, plane: joined(leading(rows, plane.w)), "")
