"""Minimise P = ½‖w‖² + Σ costᵢ max(0, 1 − mᵢ) until a certificate shows that it is done.

The loops, from the inside: steps with one Hessian, cycles that each build a new one, and rounds
that each end with a certificate. Its exact sums correct the next round, if one is needed.

    round, until a certificate proves rtol or two rounds gain nothing:
        cycle, until the estimates meet the round's aim or stop falling:
            enter the next stage, if one is due
            build and factor a Hessian, from a sample if there are many rows
            step, for about as long as that took, and on while convergence is fast
        finish on a working set
        keep the better certificate, and aim lower
"""

import functools
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.preconditioner import Preconditioner
from jaxdisc._methods import (
    continuation,
    multipliers,
    nonlinear_cg,
    working_set,
)
from jaxdisc._methods.continuation import Schedule
from jaxdisc._methods.nonlinear_cg import Direction, Iterate
from jaxdisc._methods.outcome import Outcome, conclude
from jaxdisc._methods.stall import Stall
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.problem import inner
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon
from jaxdisc._status import RUNNING

# A round ends when its own estimates are this share of the tolerance. Each further round aims
# lower by a factor.
_AIM, _TIGHTER = 0.85, 0.25
# A decrement of this power of eps, against the penalty, is near the rounding of plain sums.
_NOISE = 1.75
# A cycle's steps take about as long as its Hessian, but conjugacy fades after this many.
_LONGEST_CYCLE = 24
# Matrix-free cycles start with this many steps, and each multiplies the total by this.
_FIRST_CYCLE, _CYCLE_GROWTH = 4, 3
# A round has stalled after this many cycles without progress.
_IDLE_CYCLES = 8
# A cycle gains if it cuts the objective by this share of the tolerance, or the gap by this share.
_OBJECTIVE_GAIN, _GAP_GAIN = 1 / 64, 0.1
# A batch's Hessian is fitted to a problem again after this many steps.
_LEG = 5
# It is given up after so many such legs with the gap standing still, or at this part of the steps.
_IDLE_LEGS, _SHARED_PART = 3, 8


class Start(NamedTuple):
    """Where a solve begins: a plane of the reduced rows, its m − kink, and the steps so far."""

    u: Array
    c: Array
    e: Array
    steps: Array


class Progress(NamedTuple):
    """The state within a round.

    Attributes:
        gap: The last estimate of the gap, or inf while the iterate's sums are stale.
        stall: The record of the objective and the gap.
        over: Whether the stage is over.
        rounds: The number of rounds before this one.
    """

    it: Iterate
    steps: Array
    done: Array
    gap: Array
    stall: Stall
    over: Array
    schedule: Schedule
    rounds: Array


class _Rounds(NamedTuple):
    state: Progress
    outcome: Outcome


class _Legs(NamedTuple):
    state: Progress
    direction: Direction


def zero_start(task: Task) -> Start:
    """Return the start at the zero plane."""
    problem = task.problem
    u, c = problem.zero()
    return Start(u, c, xp.full((*c.shape, len(task.cost)), -problem.kink, c.dtype), xp.int32(0))


def start_at(task: Task, plane: Hyperplane | None) -> Start:
    """Return the start at any plane, or at the zero plane if that has the lower objective."""
    zero, problem, original = zero_start(task), task.problem, task.original
    if plane is None:
        return zero
    w, c = original.locate(plane)
    u = problem.centred(task.data.project(w))
    m = problem.margins(u, c)
    given = inner(u, u) / 2 + original.loss(m - original.kink)
    better = given <= original.loss(xp.zeros_like(m) - original.kink)
    return xp.select(better, Start(u, c, m - problem.kink, zero.steps), zero)


def minimise(task: Task, start: Start, status: Array) -> Outcome:
    """Solve the problem, unless `status` is already that of bad input."""
    lanes = plan.lanes(task.size)
    shared = lanes if task.shared is None else plan.shared_lanes(task.size)

    def round_(loop: _Rounds) -> _Rounds:
        state = loop.state if task.shared is None else _descend_together(task, loop.state, shared)
        loop = loop._replace(state=xp.queued(is_going, cycle, task, state, lanes))
        return xp.queued(_is_unproved, _end_round, task, loop, lanes)

    state = begin(task, start)._replace(done=status != 0)
    outcome = Outcome.blank(task, start.e, start.steps, status)
    return xp.while_loop(
        lambda loop: xp.batch_max(loop.outcome.status == RUNNING), round_, _Rounds(state, outcome)
    ).outcome


def begin(task: Task, start: Start) -> Progress:
    """Return the state at the start of the first round."""
    (u, c, e, steps), problem, no = start, task.problem, xp.array(False)
    kappa = multipliers.first_kappa(problem) if task.by_multipliers else xp.ones_like(c)
    c, excess = c - hinges.base_intercept(problem), e + (problem.kink - 1)
    it = nonlinear_cg.iterate_at(problem, u, c, kappa * excess, excess, task.by_multipliers)
    it = it._replace(kappa=kappa)
    return Progress(
        it=it,
        steps=steps,
        done=no,
        gap=xp.full_like(it.kappa, xp.inf),
        stall=Stall.fresh(xp.zeros(2, u.dtype)),
        over=no,
        schedule=Schedule(no, no, 0 * it.kappa, 0 * it.kappa),
        rounds=xp.int32(0),
    )


def is_going(task: Task, state: Progress) -> Array:
    """Return whether the round has more to do."""
    return ~state.done & (state.steps < task.max_steps) & (state.stall.idle < _IDLE_CYCLES)


def _descend_together(task: Task, state: Progress, lanes: int) -> Progress:
    """Step with the batch's Hessian, for about as long as one of the problem's own would take.

    Rows that only other problems keep can spoil that Hessian, so it must show steady progress,
    and it may spend only a small part of the steps.
    """
    patience = costs.patience(task.data.reduced.size)

    def stepping(task: Task, state: Progress) -> Array:
        limit = xp.minimum(patience, task.max_steps // _SHARED_PART)
        first = ~state.over & ~state.schedule.later & (state.rounds == 0)
        return is_going(task, state) & first & (state.steps < limit)

    def going(task: Task, loop: _Legs) -> Array:
        return stepping(task, loop.state) & (loop.state.stall.idle < _IDLE_LEGS)

    def leg(task: Task, loop: _Legs) -> _Legs:
        (state, direction), problem = loop, task.problem
        assert task.shared is not None
        weight = nonlinear_cg.curvatures(problem, state.it)
        inverse = task.shared.fitted(problem.design, weight, task.fit_intercept)
        tests = functools.partial(stepping, task), functools.partial(_test, task)
        state, direction = nonlinear_cg.descend(
            problem, inverse, state, direction, state.steps + _LEG, *tests, fast=0
        )
        stall = state.stall.after(state.gap, state.stall.improves(state.gap, _GAP_GAIN))
        return _Legs(state._replace(stall=stall), direction)

    # The first step is an idle one, and is not counted.
    steps = state.steps - stepping(task, state).astype(xp.int32)
    it, stall = state.it._replace(leverage=None, low=None), Stall.fresh(state.gap)
    start = _Legs(state._replace(it=it, steps=steps, stall=stall), nonlinear_cg.no_direction(it))
    end = xp.queued(going, leg, task, start, lanes).state
    it = end.it._replace(leverage=state.it.leverage, low=state.it.low)
    return end._replace(it=it, stall=state.stall)


def cycle(task: Task, state: Progress) -> Progress:
    """Enter the next stage if it is due, build a Hessian, and step with it."""
    problem, active = task.problem, is_going(task, state)
    state = xp.select(state.over, _next_stage(task, state), state)
    inverse = nonlinear_cg.preconditioner_at(problem, state.it, state.steps, active)
    before = state.steps
    state = take_steps(task, state, inverse, *_cycle_length(task, state.steps))

    now = xp.stack([continuation.objective(problem, state.it), state.gap])
    gain = xp.maximum(_OBJECTIVE_GAIN * task.rtol, 4 * epsilon(now))
    improved = state.stall.improves(now, xp.stack([gain, xp.full_like(gain, _GAP_GAIN)]))
    # Two long cycles count for as much as many short ones.
    turns = xp.clip((state.steps - before) // _LONGEST_CYCLE * 2, 1, _IDLE_CYCLES // 2)
    return state._replace(stall=state.stall.after(now, improved, turns))


def _cycle_length(task: Task, steps: Array) -> tuple[Array | int, float]:
    """Return the steps to take with one Hessian, and the rate of convergence that adds more."""
    size = task.data.reduced.size
    if not size.factored:
        # A rough Hessian gains little from being fresh, and conjugacy has to do the rest.
        return xp.maximum((_CYCLE_GROWTH - 1) * steps, _FIRST_CYCLE), nonlinear_cg.FAST
    cost = min(costs.hessian_cost(size), _LONGEST_CYCLE)
    # A Hessian that costs less than a step is worth keeping only while the steps gain far more.
    fast = nonlinear_cg.FAST * min(cost, 1) ** 2
    return max(round(cost / 2), 1), fast


def _next_stage(task: Task, state: Progress) -> Progress:
    method = multipliers if task.by_multipliers else continuation
    it, schedule = method.next_stage(task.problem, state.it, state.schedule)
    # A new stage may first make things worse, so its progress is counted from there.
    stall = xp.select(it.kappa != state.it.kappa, Stall.fresh(state.stall.best), state.stall)
    gap, over = xp.full_like(state.gap, xp.inf), xp.array(False)
    return state._replace(it=it, gap=gap, stall=stall, over=over, schedule=schedule)


def take_steps(
    task: Task, state: Progress, inverse: Preconditioner, period: Array | int, fast: float
) -> Progress:
    """Step with one Hessian, until the round or the stage is over or the `period` is up.

    If the sums are stale, an idle step brings them up to date first, and is not counted.
    """

    def going(state: Progress) -> Array:
        return is_going(task, state) & ~state.over

    problem, stale = task.problem, is_going(task, state) & xp.isinf(state.gap)
    direction = nonlinear_cg.direction_at(problem, inverse, state.it)
    direction = xp.select(stale, nonlinear_cg.no_direction(state.it), direction)
    end, state = state.steps + period, state._replace(steps=state.steps - stale.astype(xp.int32))
    test = functools.partial(_test, task)
    return nonlinear_cg.descend(problem, inverse, state, direction, end, going, test, fast)[0]


def _test(task: Task, state: Progress, inverse: Preconditioner, decrement: Array) -> Progress:
    """Estimate the errors from what the steps carry along, and decide what comes next."""
    it, eps = state.it, epsilon(decrement)
    # Balancing the classes will move the multipliers, and with them the gradient, along the mean.
    g = it.u - it.v + inverse.mean * it.imbalance[..., None]
    dc = it.imbalance / inverse.intercept_curvature
    penalty = inner(it.u, it.u) / 2
    aim = xp.maximum(_AIM * task.rtol * _TIGHTER ** state.rounds.astype(g.dtype), 4 * eps * eps)
    if task.by_multipliers:
        own_gap = xp.where(xp.isinf(decrement), xp.inf, inner(g, g) / 2)
        stage = multipliers.assess(task.problem, it, own_gap, aim * penalty / 2)
    else:
        stage = continuation.assess(task.problem, it, penalty, decrement, state.schedule.last)
    # This bounds ½‖w − w*‖². Its last term is the second-order part of that balancing.
    error = inner(g, g) / 2 + stage.mismatch + inner(xp.square(4 * dc) * dc, it.imbalance)
    gap = error + inner(dc, it.imbalance)
    met = (error <= aim * penalty) & (gap <= aim * (penalty + stage.loss)) & ~xp.isinf(decrement)
    # Until a certificate has made the sums exact, steps this small only follow their rounding.
    met = met | ((state.rounds == 0) & (decrement + stage.mismatch <= eps**_NOISE * penalty))
    return state._replace(
        done=state.done | (met if task.by_multipliers else stage.final),
        # Inf marks stale sums, and an idle step that is always due would never end a cycle.
        gap=xp.fmin(gap, xp.finfo(gap.dtype).max),
        over=stage.over,
    )


def _is_unproved(task: Task, loop: _Rounds) -> Array:
    return (loop.outcome.status == RUNNING) & ~is_going(task, loop.state)


def _end_round(task: Task, loop: _Rounds) -> _Rounds:
    """Take a certificate, and set up the next round in case it falls short."""
    (state, outcome), steps, solved = loop, loop.state.steps, xp.array(False)
    if task.by_multipliers:
        new, it = multipliers.prove(task, state.it, state.rounds)
    else:
        budget = xp.where(outcome.status == RUNNING, task.max_steps - state.steps, 0)
        new, it, steps, solved = working_set.finish(
            task, state.it, state.rounds, outcome.idle > 0, budget
        )
        steps = state.steps + steps
    outcome = conclude(task, outcome._replace(steps=steps), new)
    state = state._replace(
        it=it,
        steps=steps,
        # Once a working set has been solved, the hinge goes on from there with the next.
        done=solved | (outcome.status != RUNNING),
        gap=xp.full_like(state.gap, xp.inf),
        stall=Stall.fresh(state.stall.best),
        over=xp.array(True),
        rounds=state.rounds + 1,
    )
    return _Rounds(state, outcome)
