"""Bracket the largest margin of labelings that share x: first the verdict, then the maximum."""

import math

from jax import Array

from jaxdisc import losses
from jaxdisc._methods import feasibility, soft_margin
from jaxdisc._methods.driver import Batch, map_problems
from jaxdisc._methods.feasibility import Finding
from jaxdisc._methods.task import Task
from jaxdisc._model.duality_gap import Certificate
from jaxdisc._model.margin_bounds import Classes, examine, tightest, with_unit_margin
from jaxdisc._model.problem import Data
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._status import Status


def decide_all(fit_intercept: bool, common: tuple[Array, Array], labels: Batch) -> Finding:
    """Settle each verdict. `common` holds x and the most steps to take."""
    (x, max_steps), shape = common, labels.shape
    # Which separating plane is found depends on the coordinates, so folds don't share them.
    outer = plan.varying_axes(labels.cost, len(shape))
    inner = tuple(size for axis, size in enumerate(shape) if axis not in outer)

    def with_same_rows(labels: Batch) -> Finding:
        coordinates = feasibility.prepare(x, (labels.cost > 0)[(0,) * len(inner)], fit_intercept)

        def one(labels: Batch) -> Finding:
            classes = Classes(x, labels.sign, labels.cost > 0, fit_intercept)
            return feasibility.decide(classes, coordinates, max_steps, labels.status == 0)

        return map_problems(one, labels, inner, Size.of(x))

    together = min(
        plan.lanes(Size.of(x)) // math.prod(inner),
        plan.group_size(3 * x.size),
        xp.current_plan().coordinates,
    )
    return xp.map_axes(with_same_rows, labels, shape, outer, max(together, 1))


def maximise_all(
    fit_intercept: bool, common: tuple[Data, Array, Array], problems: tuple[Batch, Finding]
) -> tuple[Finding, Certificate]:
    """Tighten each problem's bounds. `common` holds the data, `rtol` and the most steps to take.

    The certificate is that of a hinge with the same optimum, and marks the support points.
    """
    data, rtol, max_steps = common
    shape = xp.broadcast_shapes(problems[0].shape, problems[1].steps.shape)

    def one(problem: tuple[Batch, Finding]) -> tuple[Finding, Certificate]:
        labels, found = problem
        classes = Classes(data.original.z, labels.sign, labels.cost > 0, fit_intercept)
        return _maximise(classes, data, found, rtol, max_steps)

    return map_problems(one, problems, shape, data.original.size)


def _maximise(
    classes: Classes, data: Data, found: Finding, rtol: Array, max_steps: Array
) -> tuple[Finding, Certificate]:
    """Tighten the bounds of a problem whose plane separates."""
    # The hard margin's multipliers sum to ‖w*‖² ≤ 1 / lower², so the hinge with twice that C has
    # the same optimum. A relative gap in P = ‖w‖² / 2 is twice the gap in the margin.
    active = (found.primal.lower > 0) & ~found.dual.overlaps
    cost = xp.where(classes.kept & active, 2 * found.primal.lower**-2, 0)
    task = Task(data, losses.hinge, classes.sign, cost, classes.fit_intercept, rtol, max_steps)
    start = soft_margin.zero_start(task)._replace(steps=found.steps)
    status = xp.where(active, 0, xp.int32(Status.STALLED))
    best, steps, _, _ = soft_margin.minimise(task, start, status)
    lanes = plan.lanes(data.original.size)
    state = found._replace(steps=steps), active
    found, _ = xp.queued(lambda _, state: state[1], _tighten, (classes, best, rtol), state, lanes)
    return found, best


def _tighten(
    case: tuple[Classes, Certificate, Array], state: tuple[Finding, Array]
) -> tuple[Finding, Array]:
    """Take in the bounds that the hinge's solution gives. This is one turn of a queue."""
    (classes, best, rtol), found = case, state[0]
    plane = with_unit_margin(classes, best.plane, rtol)
    bounds = tightest(found[:2], examine(classes, plane, best.alpha, rtol))
    return Finding(*bounds, found.steps), xp.array(False)
