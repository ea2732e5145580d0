"""`max_margin` and `separability`: check the input, bracket the margin, and build the result."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc import losses
from jaxdisc._batch import group_size, map_axes, varying_axes
from jaxdisc._bounds import Classes, examine, tightest
from jaxdisc._geometry import scores
from jaxdisc._inputs import Rows, as_count, batch_shape
from jaxdisc._numerics import float_dtype, least, poison, positive_or_one, select
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._problem import (
    as_data,
    as_rtol,
    cleaned,
    input_status,
    refuse_large_square,
    report,
)
from jaxdisc._solvers import feasibility, newton, soft_margin
from jaxdisc._solvers.feasibility import Finding
from jaxdisc._status import Status, Verdict, show_result


class MarginBounds(NamedTuple):
    """The result of `max_margin` and `separability`. In a batch every field leads with its axes.

    Attributes:
        plane: If it separates, its least functional margin is 1. Otherwise it means nothing.
        lower: The margin of `plane`, so no more than the largest margin.
        upper: No less than the largest margin: half the distance between the witness's class
            means, or without an intercept `‖Σ witnessᵢ yᵢ xᵢ‖`.
        witness: `[n]` weights ≥ 0 that sum to 1 in each class, or without an intercept in all.
        verdict: A `Verdict`, as an integer.
        steps: The number of steps taken.
        status: A `Status`, as an integer.
    """

    plane: Hyperplane
    lower: Array
    upper: Array
    witness: Array
    verdict: Array
    steps: Array
    status: Array

    def __repr__(self) -> str:
        return show_result(self, verdict=Verdict, status=Status)


_ADVICE = "The bounds still hold. A verdict of UNDECIDED says nothing about the data."


def max_margin(
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    rtol: ArrayLike = None,
    max_steps: int = 2000,
) -> MarginBounds:
    """Find the plane of largest margin, with bounds that prove it, or prove that none separates.

    Leading axes of `y` and `where` make a batch of problems that share `x`.

    Args:
        x: `[n, d]` features.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: If false, only planes through the origin count.
        rtol: `CONVERGED` means `upper − lower ≤ rtol · upper`, or `NOT_SEPARABLE`. The default
            is 1e-4 in float32 and 1e-8 in float64.
        max_steps: The most steps to take.

    >>> result = jd.max_margin([[0.0], [1.0], [5.0]], [0, 1, 1])
    >>> round(float(result.lower), 3), round(float(result.upper), 3)
    (0.5, 0.5)
    """
    x, rows = _arguments(x, y, where)
    result = _bracket(
        x, rows, as_rtol(rtol, x), as_count("max_steps", max_steps), bool(fit_intercept)
    )
    report(result, x, rows, _ADVICE)
    return result


def separability(
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    max_steps: int = 2000,
) -> MarginBounds:
    """Prove that a plane separates the classes, or that none does.

    It takes the arguments of `max_margin`, and stops as soon as the verdict is known, so its
    bounds may be far apart. One class alone is `SEPARABLE` if there is an intercept.

    >>> result = jd.separability([[0.0], [1.0], [2.0]], [1, 0, 1])
    >>> jd.Verdict(result.verdict).name, result.witness.round(3)
    ('NOT_SEPARABLE', Array([0.5, 1. , 0.5], dtype=float32))
    """
    x, rows = _arguments(x, y, where)
    result = _bracket(x, rows, None, as_count("max_steps", max_steps), bool(fit_intercept))
    report(result, x, rows, _ADVICE)
    return result


def _arguments(x: ArrayLike, y: ArrayLike, where: ArrayLike) -> tuple[Array, Rows]:
    x, rows = as_data(x, y, None, where)
    refuse_large_square(x)
    batch_shape(rows)
    return x, rows


@functools.partial(jax.jit, static_argnames="fit_intercept")
def _bracket(
    x: Array, rows: Rows, rtol: Array | None, max_steps: Array, fit_intercept: bool
) -> MarginBounds:
    """Settle the verdict, and with an `rtol` go on to maximise the margin."""
    dtype, shape, max_steps = float_dtype(x), batch_shape(rows), max_steps.astype(jnp.int32)
    rows = jax.tree.map(lambda a: lax.broadcast_to_rank(a, len(shape) + 1), rows)
    x, finite, used = cleaned(x, rows)
    data = None if rtol is None else soft_margin.prepare(x, used, fit_intercept)

    # Which separating plane is found depends on the frame, so folds don't share one.
    outer = varying_axes(rows.where, len(shape))
    inner = tuple(size for axis, size in enumerate(shape) if axis not in outer)
    lanes = newton.lanes(*x.shape)

    def with_same_rows(rows: Rows) -> MarginBounds:
        kept = finite if rows.where is None else finite & rows.where[(0,) * len(inner)]
        frame = feasibility.prepare(x, kept, fit_intercept)

        def one(rows: Rows) -> MarginBounds:
            status = input_status(rows, finite, None, fit_intercept and rtol is not None)
            classes = Classes(x, rows.signs(dtype), kept, fit_intercept)
            found = feasibility.decide(classes, frame, max_steps, status == 0)
            closed = found.primal.separates
            if data is not None and rtol is not None:
                found = _maximise(classes, data, found, rtol.astype(dtype), max_steps)
                upper, lower = found.dual.upper, found.primal.lower
                closed = found.primal.separates & (lower >= (1 - rtol.astype(dtype)) * upper)
            return _result(found, closed, status, max_steps)

        return map_axes(one, rows, inner, range(len(inner)), lanes)

    frames = min(lanes // math.prod(inner), group_size(3 * x.size))
    return map_axes(with_same_rows, rows, shape, outer, max(frames, 1))


def _maximise(
    classes: Classes, data: soft_margin.Data, found: Finding, rtol: Array, max_steps: Array
) -> Finding:
    """Tighten the bounds of a problem whose plane separates."""
    # The hard margin's multipliers sum to ‖w*‖² ≤ 1 / lower², so the hinge with that C has the
    # same optimum. A relative gap in P = ‖w‖² / 2 is twice the gap in the margin.
    wanted = (found.primal.lower > 0) & ~found.dual.overlaps
    cost = jnp.where(classes.kept & wanted, found.primal.lower**-2, 0)
    task = soft_margin.Task(
        data, losses.hinge, classes.sign, cost, classes.fit_intercept, rtol, max_steps
    )
    start = soft_margin.zero_start(task)._replace(steps=found.steps)
    best, steps, _, _ = soft_margin.minimise(
        task, start, jnp.where(wanted, 0, jnp.int32(Status.STALLED))
    )
    lowest = positive_or_one(least(classes.sign * scores(best.plane, classes.x), classes.kept))
    plane = Hyperplane(best.plane.w / lowest, best.plane.b / lowest)
    return select(
        wanted, Finding(*tightest(found[:2], examine(classes, plane, best.alpha)), steps), found
    )


def _result(found: Finding, closed: Array, status: Array, max_steps: Array) -> MarginBounds:
    primal, dual, steps = found
    overlaps = dual.overlaps & ~primal.separates
    verdict = jnp.where(overlaps, int(Verdict.NOT_SEPARABLE), jnp.int32(Verdict.UNDECIDED))
    verdict = jnp.where(primal.separates, int(Verdict.SEPARABLE), verdict)
    ending = jnp.where(steps >= max_steps, int(Status.MAX_STEPS), jnp.int32(Status.STALLED))
    ending = jnp.where(closed | overlaps, int(Status.CONVERGED), ending)
    lower = jnp.where(overlaps, jnp.minimum(primal.lower, 0), primal.lower)
    values = jax.tree.map(
        lambda a: poison(a, status != 0), (primal.plane, lower, dual.upper, dual.witness)
    )
    return MarginBounds(*values, verdict, steps, jnp.where(status != 0, status, ending))
