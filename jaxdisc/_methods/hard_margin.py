"""Bracket the largest margin of labelings that share x: first the verdict, then the maximum."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc import losses
from jaxdisc._geometry import scores
from jaxdisc._methods import feasibility, soft_margin
from jaxdisc._methods.feasibility import Finding
from jaxdisc._model.duality_gap import Certificate
from jaxdisc._model.margin_bounds import Classes, examine, tightest
from jaxdisc._model.problem import Data, Task
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.batching import group_size, map_axes, queued, varying_axes
from jaxdisc._runtime.numerics import least, positive_or_one
from jaxdisc._status import Status


class Labels(NamedTuple):
    """`sign` and `kept` are `[*B, n]` and `valid` is `[*B]`, with 1 for an axis that they share."""

    sign: Array
    kept: Array
    valid: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.sign.shape[:-1], self.kept.shape[:-1], self.valid.shape)


def decide_all(fit_intercept: bool, common: tuple[Array, Array], labels: Labels) -> Finding:
    """Settle each verdict. `common` holds x and the most steps to take."""
    (x, max_steps), shape = common, labels.shape
    # Which separating plane is found depends on the frame, so folds don't share one.
    outer = varying_axes(labels.kept, len(shape))
    inner = tuple(size for axis, size in enumerate(shape) if axis not in outer)

    def with_same_rows(labels: Labels) -> Finding:
        coordinates = feasibility.prepare(x, labels.kept[(0,) * len(inner)], fit_intercept)

        def one(labels: Labels) -> Finding:
            classes = Classes(x, labels.sign, labels.kept, fit_intercept)
            return feasibility.decide(classes, coordinates, max_steps, labels.valid)

        return map_axes(one, labels, inner, range(len(inner)), plan.queue_capacity(x.shape))

    together = min(plan.lanes(*x.shape) // math.prod(inner), group_size(3 * x.size))
    return map_axes(with_same_rows, labels, shape, outer, max(together, 1))


def maximise_all(
    fit_intercept: bool, common: tuple[Data, Array, Array], problems: tuple[Labels, Finding]
) -> tuple[Finding, Certificate]:
    """Tighten each problem's bounds. `common` holds the data, `rtol` and the most steps to take.

    The certificate is that of a hinge with the same optimum, and marks the support points.
    """
    data, rtol, max_steps = common
    shape = jnp.broadcast_shapes(problems[0].shape, problems[1].steps.shape)

    def one(problem: tuple[Labels, Finding]) -> tuple[Finding, Certificate]:
        labels, found = problem
        classes = Classes(data.x, labels.sign, labels.kept, fit_intercept)
        return _maximise(classes, data, found, rtol, max_steps)

    return map_axes(one, problems, shape, range(len(shape)), plan.queue_capacity(data.x.shape))


def _maximise(
    classes: Classes, data: Data, found: Finding, rtol: Array, max_steps: Array
) -> tuple[Finding, Certificate]:
    """Tighten the bounds of a problem whose plane separates."""
    # The hard margin's multipliers sum to ‖w*‖² ≤ 1 / lower², so the hinge with twice that C has
    # the same optimum. A relative gap in P = ‖w‖² / 2 is twice the gap in the margin.
    active = (found.primal.lower > 0) & ~found.dual.overlaps
    cost = jnp.where(classes.kept & active, 2 * found.primal.lower**-2, 0)
    task = Task(data, losses.hinge, classes.sign, cost, classes.fit_intercept, rtol, max_steps)
    start = soft_margin.zero_start(task)._replace(steps=found.steps)
    status = jnp.where(active, 0, jnp.int32(Status.STALLED))
    best, steps, _, _ = soft_margin.minimise(task, start, status)
    lanes = plan.lanes(*data.x.shape)
    state = found._replace(steps=steps), active
    return queued(lambda _, state: state[1], _tighten, (classes, best, rtol), state, lanes)[0], best


def _tighten(
    case: tuple[Classes, Certificate, Array], state: tuple[Finding, Array]
) -> tuple[Finding, Array]:
    """Take in the bounds that the hinge's solution gives. This is one turn of a queue."""
    (classes, best, rtol), found = case, state[0]
    lowest = positive_or_one(least(classes.sign * scores(best.plane, classes.x), classes.kept))
    # Scaling rounds the plane anew, which far from the origin costs more than it mends.
    lowest = jnp.where(best.violations == 0, 1, lowest)
    plane = Hyperplane(best.plane.w / lowest, best.plane.b / lowest)
    bounds = tightest(found[:2], examine(classes, plane, best.alpha, rtol))
    return Finding(*bounds, found.steps), jnp.array(False)
