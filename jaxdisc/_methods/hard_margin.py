"""Bracket the largest margin of labelings that share x: first the verdict, then the maximum.

The maximum is that of the hinge with C = 2/lower². The hard margin's multipliers sum to at most
1/lower², so none reaches that bound and the two optima are the same. The hinge's plane gives the
lower bound, and its α the witness.
"""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxdisc import losses
from jaxdisc._methods import feasibility, generation, soft_margin, support
from jaxdisc._methods.driver import Batch, map_problems
from jaxdisc._methods.task import Task
from jaxdisc._model.duality_gap import Certificate
from jaxdisc._model.margin_bounds import Classes, Finding
from jaxdisc._model.problem import Data, prepare
from jaxdisc._model.scores import rescaled
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._status import Status

# The hinge's first stage is logistic, and with so large a C its least margin is about this.
_FIRST_MARGIN = 4


def decide_all(fit_intercept: bool, common: tuple[Array, Array], labels: Batch) -> Finding:
    """Settle each verdict. `common` holds x and the most steps to take."""
    (x, max_steps), shape, size = common, labels.shape, Size.of(common[0])

    def posed(labels: Batch) -> tuple[Classes, Hyperplane | None, Array]:
        start = None if labels.init is None else _usable(labels.init, fit_intercept)
        return Classes(x, labels.sign, labels.cost > 0, fit_intercept), start, labels.status == 0

    if generation.rows_per_shard(size):
        return _map_apart(lambda one: _decide_on_few(*posed(one), max_steps), labels, shape, size)

    # Which separating plane is found depends on the coordinates, so folds don't share them.
    outer = plan.varying_axes(labels.cost, len(shape))
    inner = tuple(length for axis, length in enumerate(shape) if axis not in outer)

    def with_same_rows(labels: Batch) -> Finding:
        coordinates = feasibility.coordinates_of(
            x, (labels.cost > 0)[(0,) * len(inner)], fit_intercept
        )

        def one(labels: Batch) -> Finding:
            classes, start, valid = posed(labels)
            return feasibility.decide(classes, coordinates, start, xp.int32(0), max_steps, valid)

        return map_problems(one, labels, inner, size)

    together = min(
        plan.lanes(size) // math.prod(inner),
        plan.group_size(3 * x.size),
        xp.current_plan().coordinates,
    )
    return xp.map_axes(with_same_rows, labels, shape, outer, max(together, 1))


def _usable(plane: Hyperplane, fit_intercept: bool) -> Hyperplane:
    """Return a user's plane with w of moderate size, or zeros if it is no plane."""
    (w, b), length = rescaled(plane)
    b = b if fit_intercept else xp.zeros_like(b)
    return xp.select(
        xp.isfinite(length + b), Hyperplane(w, b), Hyperplane(xp.zeros_like(w), xp.zeros_like(b))
    )


def _map_apart(run: Callable[[Any], Finding], problems: Any, shape: Any, size: Size) -> Finding:
    """Return `run` of each problem, which takes rows and coordinates of its own."""
    together = min(plan.lanes(size), xp.current_plan().coordinates)
    return xp.map_axes(run, problems, shape, range(len(shape)), together)


def _decide_on_few(
    classes: Classes, start: Hyperplane | None, valid: Array, max_steps: Array
) -> Finding:
    def solve(few: Classes, plane: Hyperplane, steps: Array, active: Array) -> Finding:
        coordinates = feasibility.coordinates_of(few.x, few.kept, few.fit_intercept)
        return feasibility.decide(few, coordinates, plane, steps, max_steps, active)

    blank = Finding.blank(classes, xp.int32(0))
    start = start or blank.primal.plane
    return generation.generate(classes, solve, blank, start, None, max_steps, valid)


def maximise_all(
    fit_intercept: bool, common: tuple[Data, Array, Array], problems: tuple[Batch, Finding]
) -> Finding:
    """Tighten each problem's bounds. `common` holds the data, `rtol` and the most steps to take."""
    data, rtol, max_steps = common
    shape = xp.broadcast_shapes(problems[0].shape, problems[1].steps.shape)
    size = data.original.size
    on_few = generation.rows_per_shard(size)

    def one(problem: tuple[Batch, Finding]) -> Finding:
        labels, found = problem
        classes = Classes(data.original.z, labels.sign, labels.cost > 0, fit_intercept)
        active = (found.primal.lower > 0) & ~found.dual.overlaps
        if on_few:
            return _maximise_on_few(classes, found, rtol, max_steps, active)
        return _maximise(classes, data, found, rtol, max_steps, active)

    return (_map_apart if on_few else map_problems)(one, problems, shape, size)


def _hinge(
    classes: Classes, data: Data, found: Finding, rtol: Array, max_steps: Array, active: Array
) -> Task:
    """Return a hinge with the optimum of the hard margin, given a plane that separates."""
    # The hard margin's multipliers sum to ‖w*‖² ≤ 1 / lower², so twice that C will do. A relative
    # gap in P = ‖w‖² / 2 is twice the gap in the margin.
    cost = xp.where(classes.kept & active, 2 * found.primal.lower**-2, 0)
    return Task(data, losses.hinge, classes.sign, cost, classes.fit_intercept, rtol, max_steps)


def _maximise_on_few(
    classes: Classes, found: Finding, rtol: Array, max_steps: Array, active: Array
) -> Finding:
    def solve(few: Classes, plane: Hyperplane, steps: Array, active: Array) -> Finding:
        data = prepare(few.x, few.kept, few.fit_intercept)
        known = Finding.blank(few, steps)._replace(primal=found.primal)
        task = _hinge(few, data, found, rtol, max_steps, active)
        return support.search(task, few, known, plane, active)

    first, plane = found.unsupported(), found.primal.plane
    return generation.generate(classes, solve, first, plane, rtol, max_steps, active)


def _maximise(
    classes: Classes, data: Data, found: Finding, rtol: Array, max_steps: Array, active: Array
) -> Finding:
    task = _hinge(classes, data, found, rtol, max_steps, active)
    (w, b), scale = found.primal.plane, 1 if task.by_multipliers else _FIRST_MARGIN
    start = soft_margin.start_at(task, Hyperplane(scale * w, scale * b))._replace(steps=found.steps)
    status = xp.where(active, 0, xp.int32(Status.STALLED))
    best, steps, _, _ = soft_margin.minimise(task, start, status)
    lanes = plan.lanes(data.original.size)
    state = found.unsupported()._replace(steps=steps), active
    return xp.queued(lambda _, state: state[1], _tighten, (classes, best, rtol), state, lanes)[0]


def _tighten(
    case: tuple[Classes, Certificate, Array], state: tuple[Finding, Array]
) -> tuple[Finding, Array]:
    """Take in the bounds that the hinge's solution gives. This is one turn of a queue."""
    classes, best, rtol = case
    return support.tightened(classes, state[0], best, rtol), xp.array(False)
