"""Bracket the largest margin of labelings that share x: first the `verdict`, then the maximum.

The maximum is that of the hinge with C = 2‖w‖², for any plane whose least margin is 1. The hard
margin's multipliers sum to at most ‖w‖², so none reaches that bound and the optima are the same.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import least, positive_or_one
from jaxdisc._runtime.shards import put, take
from jaxdisc._solvers import bounds, method, stages, support, verdict
from jaxdisc._solvers.certificate import Anchor, upper_length
from jaxdisc._solvers.design import centred
from jaxdisc._solvers.job import Batch, Job, initial_plane, map_problems, with_status
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.multipliers import Multipliers
from jaxdisc._solvers.problem import Binary
from jaxdisc._solvers.support import SupportPoints, Views
from jaxdisc._solvers.units import Units
from jaxdisc._solvers.verdict import Finding
from jaxdisc._solvers.working_set import WorkingSet, isolation
from jaxdisc._status import RUNNING, Status, Verdict

# The search for a verdict has stalled after so many working sets that leave no fewer violators.
_PATIENCE = 30


class Bracket(NamedTuple):
    """The fields of `MarginBounds`, and the anchor if the job is polished."""

    plane: Hyperplane
    lower: Array
    upper: Array
    witness: Array
    verdict: Array
    steps: Array
    status: Array
    anchor: Anchor | None


class _Shared(NamedTuple):
    """What is worked out once from x. With `folds`, the problems may keep different rows."""

    job: Job
    x: Any
    folds: bool
    design: Any
    centre: Array
    views: Views


class _Sets(NamedTuple):
    """The course of a verdict's working sets.

    Attributes:
        fewest, idle: The fewest violators so far, and the sets since that number fell.
    """

    progress: Progress
    rows: WorkingSet
    fewest: Array
    idle: Array


def bracket_all(
    job: Job, x: Any, used: Array | None, batch: Batch, shape: tuple[int, ...], copies: int = 1
) -> Bracket:
    """Settle each verdict, and if the batch has an `rtol`, maximise the margin."""
    size, maximise = job.size(x), batch.rtol is not None
    design, centre = centred(x, used, job.fit_intercept, batch.C.dtype)
    generated = costs.generated_rows(size)
    views = Views.of(job, x, used, design, centre, spanned=maximise, priced=bool(generated))
    shared = _Shared(job, x, batch.has_folds, design, centre, views)
    if generated:
        most = min(plan.lanes(size), xp.current_plan().coordinates)
        decide = functools.partial(_on_working_sets, shared, generated)
        verdicts = xp.map_axes(decide, batch, shape, range(len(shape)), most)
    else:
        verdicts = _on_all_rows(shared, batch, shape, copies)
    conclude = functools.partial(_conclude, shared, generated)
    return map_problems(conclude, (batch, verdicts), shape, size, plan.lanes(size))


def _posed(shared: _Shared, one: Batch) -> tuple[Task, Progress]:
    """Return a hinge whose margins are measured from 1, and the start of a verdict."""
    job, centre = shared.job, shared.centre
    problem = job.posed(shared.design, len(centre), one.labels, one.weight)
    problem = problem._replace(kink=1.0, base=0.0)
    goal = job.goal(centre, one.rtol, shared.x, one.weight > 0 if shared.folds else None)
    theta = initial_plane(problem, centre, one.init)
    aim = method.AIM * (xp.ones_like(one.C) if one.rtol is None else one.rtol)
    status = xp.where(one.status == 0, xp.int32(RUNNING), one.status)
    start = Progress(theta, Finding.blank(goal, problem.sign), xp.int32(0), status)
    return Task(problem, goal, aim, one.max_steps, shared.views), start


def _on_all_rows(shared: _Shared, batch: Batch, shape: tuple[int, ...], copies: int) -> Progress:
    """Settle each verdict on all rows. Its plane depends on the `Units`, so folds share none."""
    job, x, size = shared.job, shared.x, shared.job.size(shared.x)
    problems = copies * math.prod(shape)
    outer = plan.varying_axes(batch.weight, len(shape))
    inner = tuple(length for axis, length in enumerate(shape) if axis not in outer)

    def with_same_rows(batch: Batch) -> Progress:
        kept = (batch.weight > 0)[(0,) * len(inner)]
        coordinates = Units.of(x, kept, job.fit_intercept, job.goal(shared.centre, None))

        def one(one: Batch) -> Progress:
            task, start = _posed(shared, one)
            sign, limits = task.problem.sign, (task.goal, task.max_steps)
            return verdict.settle(coordinates, sign, job.fit_intercept, *limits, start, problems)

        return map_problems(one, batch, inner, size, plan.short_queue(size))

    most = min(plan.lanes(size) // math.prod(inner), plan.group_size(3 * size.stored))
    most = max(min(most, xp.current_plan().coordinates), 1)
    return xp.map_axes(with_same_rows, batch, shape, outer, most)


def _on_working_sets(shared: _Shared, count: int, one: Batch) -> Progress:
    """Settle a verdict by constraint generation. A witness on some rows is one for all."""
    task, start = _posed(shared, one)
    problem, goal, no = task.problem, task.goal, xp.bool_(False)
    kept, d = problem.cost > 0, len(goal.centre)

    def advance(sets: _Sets) -> _Sets:
        places = sets.rows.places(count, d)
        x, sign = take(places, shared.x), take(places, problem.sign)
        coordinates = Units.of(x, sign != 0, problem.fit_intercept, goal)
        first = sets.progress._replace(found=Finding.blank(goal, sign))
        end = verdict.settle(coordinates, sign, problem.fit_intercept, goal, task.max_steps, first)
        theta, apart, rounding, dual = end.found
        m = xp.where(kept, support.priced(task, theta, no) + 1, xp.inf)
        lowest, violators = least(m), xp.sum(m < 0.5, dtype=m.dtype)
        idle = xp.where(violators < sets.fewest, 0, sets.idle + 1)
        again = apart & (lowest < xp.clip(rounding, verdict.LEAST_MARGIN, 0.5))
        status = xp.where(idle < _PATIENCE, xp.int32(RUNNING), int(Status.STALLED))
        status = xp.where(end.steps < task.max_steps, status, int(Status.MAX_STEPS))
        dual = dual._replace(witness=put(places, xp.zeros_like(m), dual.witness))
        found = Finding(theta / positive_or_one(lowest), apart & (lowest > 0), rounding, dual)
        progress = Progress(theta, found, end.steps, xp.where(again, status, end.status))

        def following() -> WorkingSet:
            """Keep the rows of least margin, but favour one of each cluster."""
            worth = isolation(
                places, lambda w: sign * xp.products(w, coordinates.z), theta[:-1], end.steps
            ) / positive_or_one(take(places, m))
            return sets.rows.after(places, xp.where(sign == 0, -xp.inf, worth), 1 - m)

        rows = xp.when(again, following, sets.rows)
        return _Sets(progress, rows, xp.minimum(violators, sets.fewest), idle)

    # With no plane yet, a row's priority is the other class's share, which balances the first set.
    theta, positive = start.found.theta, problem.sign > 0
    share = xp.vdot(problem.cost, positive.astype(theta.dtype)) / positive_or_one(
        xp.sum(problem.cost)
    )
    violation = xp.where(positive, 1 - share, share) + np.finfo(np.float32).eps
    if start.theta is not None:
        theta = start.theta / positive_or_one(xp.max(xp.abs(start.theta)))
        usable = xp.any(theta[:-1] != 0) & xp.isfinite(xp.sum(theta))
        violation = xp.when(usable, lambda: -support.priced(task, theta, no) - 1, violation)
    rows, inf = WorkingSet.first(violation, problem.sign), xp.full_like(share, xp.inf)
    first = _Sets(start._replace(theta=theta), rows, inf, xp.int32(0))
    end = xp.while_loop(lambda sets: sets.progress.status == RUNNING, advance, first)
    return end.progress._replace(theta=None)


def _conclude(shared: _Shared, generated: int | None, own: tuple[Batch, Progress]) -> Bracket:
    (one, decided), job = own, shared.job
    task, finding = _posed(shared, one)[0], decided.found
    problem, goal, valid = task.problem, task.goal, one.status == 0
    found, steps = bounds.blank(problem, goal, finding.dual), decided.steps
    converged = xp.bool_(False)
    if one.rtol is not None:
        status = xp.where(finding.apart & valid, xp.int32(RUNNING), int(Status.STALLED))
        start = Progress(finding.theta, found, steps, status, xp.zeros_like(problem.cost))
        end = _maximise(shared, generated, task, start)
        found, steps, converged = end.found, end.steps, end.status == int(Status.CONVERGED)

    def with_first_plane() -> bounds.Primal:
        return bounds.wider(bounds.of_plane(problem, goal, finding.theta), found.primal)

    # The verdict's plane has margin 1/‖w‖. It is measured unless the maximum has bettered it.
    beaten = found.primal.separates & (found.primal.lower * upper_length(finding.theta[:-1]) > 1)
    primal = xp.when(~(converged | beaten), with_first_plane, found.primal)
    overlaps = finding.dual.overlaps & ~primal.separates
    tighter = ~overlaps & (found.dual.upper < finding.dual.upper)
    witness, upper, _ = xp.select(tighter, found.dual, finding.dual)
    converged = converged if one.rtol is not None else primal.separates
    answer = xp.where(overlaps, int(Verdict.NOT_SEPARABLE), xp.int32(Verdict.UNDECIDED))
    answer = xp.where(primal.separates & valid, int(Verdict.SEPARABLE), answer)
    status = xp.where(steps >= task.max_steps, int(Status.MAX_STEPS), xp.int32(Status.STALLED))
    status = xp.where(
        valid, xp.where(converged | overlaps, int(Status.CONVERGED), status), one.status
    )
    lower = xp.where(overlaps, xp.minimum(primal.lower, 0), primal.lower)
    numbers = primal.w, primal.b, lower, (1 + goal.eps) * upper, witness
    w, b, lower, upper, witness = with_status(job, one.status, numbers)
    return Bracket(Hyperplane(w, b), lower, upper, witness, answer, steps, status, found.anchor)


def _maximise(shared: _Shared, generated: int | None, task: Task, start: Progress) -> Progress:
    problem: Binary = task.problem
    assert start.theta is not None
    w, size = start.theta[:-1], shared.job.size(shared.x)
    problem = problem._replace(cost=problem.cost * (2 * positive_or_one(xp.vdot(w, w))))
    chosen: method.Method
    if stages.has_room(size):
        rows = generated or costs.working_rows(size)
        chosen = SupportPoints(rows if rows < size.n else None, 1, hard=True)
    else:
        chosen = Multipliers(stages.final_stage(size, True, kinked=True), None, bounds.certify)
    return method.run(chosen, task._replace(problem=problem), start)
