"""Minimise P = ½‖w‖² + Σ costᵢ φ(mᵢ) until a certificate shows that it is done.

The loops, from the inside: steps with one Hessian, cycles that each build a new one, and rounds
that each end with a certificate. Its exact sums correct the next round, if one is needed.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._linalg.factor import preconditioner
from jaxdisc._methods import continuation, nonlinear_cg, smooth, working_set
from jaxdisc._methods.continuation import Schedule
from jaxdisc._methods.nonlinear_cg import Heading, Iterate, Metric
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate
from jaxdisc._model.problem import Task
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.batching import batch_max, queued
from jaxdisc._runtime.numerics import epsilon, select, short_sums
from jaxdisc._status import RUNNING, Status

# A round ends when its own estimates are this share of the tolerance. Each further round aims
# lower by a factor.
_AIM, _TIGHTER = 0.85, 0.25
# A cycle's steps take about as long as its Hessian, but conjugacy fades after this many.
_LONGEST_CYCLE = 24
# A round has stalled after this many cycles without progress, and a solve after so many rounds.
_IDLE_CYCLES, _IDLE_ROUNDS = 8, 2
# A round gains if it cuts the gap or the error in w to this share.
_GAIN = 0.7
# A batch's Hessian is fitted to a problem again after this many steps.
_LEG = 5
# It is given up after so many such legs with the gap standing still, or at this part of the steps.
_IDLE_LEGS, _SHARED_PART = 3, 8


class Start(NamedTuple):
    """Where a solve begins: a plane of z, its m − kink, and the steps so far."""

    u: Array
    c: Array
    e: Array
    steps: Array


class Progress(NamedTuple):
    """The state within a round.

    Attributes:
        records: The objective and the gap when each last improved.
        idle: The number of cycles begun since then.
        over: Whether the stage of a hinge loss is over.
        rounds: The number of rounds before this one.
        variance: The diagonal of the last inverse Hessian, or ones in the first round, where that
            may be from far away.
    """

    it: Iterate
    steps: Array
    done: Array
    records: Array
    idle: Array
    over: Array
    schedule: Schedule
    rounds: Array
    variance: Array


class Outcome(NamedTuple):
    """The best certificate, the steps taken, the status, and the rounds since the last gain."""

    best: Certificate
    steps: Array
    status: Array
    idle: Array


def zero_start(task: Task) -> Start:
    """Return the start at the zero plane."""
    u, e = jnp.zeros_like(task.data.offset), jnp.full_like(task.cost, -task.model.curve.kink)
    return Start(u, u[0], e, jnp.int32(0))


def minimise(task: Task, start: Start, status: Array) -> Outcome:
    """Solve the problem, unless `status` is already that of bad input."""
    lanes = plan.lanes(*task.data.x.shape)
    wide = lanes if task.spectrum is None else plan.shared_lanes(*task.data.x.shape)

    def round_(loop: tuple[Progress, Outcome]) -> tuple[Progress, Outcome]:
        state, outcome = loop
        if task.spectrum is not None:
            state = _descend_together(task, state, wide)
        state = queued(is_going, cycle, task, state, lanes)
        proofs = wide if task.loss.smooth else lanes
        return queued(_is_unproved, _end_round, task, (state, outcome), proofs)

    state = begin(task, start)._replace(done=status != 0)
    inf, plane = state.records[0], Hyperplane(jnp.zeros_like(task.data.centre), start.c)
    blank = Certificate(plane, jnp.zeros_like(task.cost), inf, inf, inf, inf, jnp.int32(2**31 - 1))
    outcome = Outcome(blank, start.steps, jnp.where(status == 0, RUNNING, status), jnp.int32(0))
    return lax.while_loop(
        lambda loop: batch_max(loop[1].status == RUNNING), round_, (state, outcome)
    )[1]


def _descend_together(task: Task, state: Progress, lanes: int) -> Progress:
    """Step with the batch's Hessian, for about as long as one of the problem's own would take.

    Rows that only other problems keep can spoil that Hessian, so it must show steady progress,
    and it may spend only a small part of the steps.
    """
    patience = plan.patience(*task.data.z.shape)

    def going(task: Task, loop: tuple[Progress, Heading]) -> Array:
        state, limit = loop[0], jnp.minimum(patience, task.max_steps // _SHARED_PART)
        first_stage = ~state.over & ~state.schedule.later & (state.rounds == 0)
        return (
            is_going(task, state) & first_stage & (state.steps < limit) & (state.idle < _IDLE_LEGS)
        )

    def leg(task: Task, loop: tuple[Progress, Heading]) -> tuple[Progress, Heading]:
        (state, way), judge = loop, functools.partial(_judge, task)
        assert task.spectrum is not None
        metric, end = (
            preconditioner.metric_at(task.model, state.it, task.spectrum),
            state.steps + _LEG,
        )
        new, way = nonlinear_cg.descend(
            task.model, metric, state, way, end, lambda s: going(task, (s, loop[1])), judge, fast=0
        )
        return new._replace(
            idle=jnp.where(new.records[1] < state.records[1], 0, state.idle + 1)
        ), way

    way = nonlinear_cg.nowhere(state.it)
    steps = state.steps - going(task, (state, way)).astype(jnp.int32)
    start = state._replace(it=state.it._replace(reach=None, low=None), steps=steps)
    end = queued(going, leg, task, (start, way), lanes)[0]
    it = end.it._replace(reach=state.it.reach, low=state.it.low)
    return end._replace(it=it, idle=state.idle)


def _is_unproved(task: Task, loop: tuple[Progress, Outcome]) -> Array:
    return (loop[1].status == RUNNING) & ~is_going(task, loop[0])


def _end_round(task: Task, loop: tuple[Progress, Outcome]) -> tuple[Progress, Outcome]:
    """Take a certificate, and set up the next round in case it falls short."""
    state, outcome = loop
    if task.loss.smooth:
        new, it = smooth.prove(task, state.it, state.variance)
        steps, solved = state.steps, jnp.array(False)
    else:
        budget = jnp.where(outcome.status == RUNNING, task.max_steps - state.steps, 0)
        new, it, steps, solved = working_set.finish(
            task, state.it, state.rounds, outcome.idle > 0, budget
        )
        steps += state.steps
    outcome = _conclude(task, outcome._replace(steps=steps), new)
    state = state._replace(
        it=it,
        steps=steps,
        # Once a working set has been solved, the hinge goes on from there with the next.
        done=solved | (outcome.status != RUNNING),
        records=jnp.full_like(state.records, jnp.inf),
        idle=jnp.int32(0),
        over=jnp.array(not task.loss.smooth),
        rounds=state.rounds + 1,
    )
    return state, outcome


def begin(task: Task, start: Start) -> Progress:
    """Return the state at the start of the first round."""
    (u, c, e, steps), no, zero = start, jnp.array(False), jnp.int32(0)
    if task.loss.smooth:
        it = nonlinear_cg.iterate_at(task.model, u, c, e, low=True)
    else:
        it = nonlinear_cg.iterate_at(
            task.model, u, c - hinges.base_intercept(task.model), e - 1, e - 1
        )
    records, schedule = jnp.full(2, jnp.inf, u.dtype), Schedule(no, no, jnp.zeros_like(c))
    return Progress(it, steps, no, records, zero, no, schedule, zero, jnp.ones_like(u))


def is_going(task: Task, state: Progress) -> Array:
    """Return whether the round has more to do."""
    return ~state.done & (state.steps < task.max_steps) & (state.idle < _IDLE_CYCLES)


def cycle(task: Task, state: Progress) -> Progress:
    """Enter the next stage if it is due, build a Hessian, and step with it."""
    model, it, schedule = task.model, state.it, state.schedule
    if task.loss.softness is not None:
        it, schedule = select(
            state.over, continuation.next_stage(model, it, schedule), (it, schedule)
        )
    # Steps keep the sums current, so they are stale only in a new round or a new stage.
    stale = is_going(task, state) & (state.over | jnp.isinf(state.records[0]))
    metric = nonlinear_cg.metric_at(model, it, state.steps, is_going(task, state))
    period = min(plan.hessian_cost(*model.z.shape), _LONGEST_CYCLE) / (1 if task.loss.smooth else 2)
    # A new stage may first make things worse, so its progress is counted from there.
    records = jnp.where(state.over & (it.kappa != state.it.kappa), jnp.inf, state.records)
    variance = jnp.where(state.rounds > 0, jnp.sum(metric.root * metric.root, axis=1), 1)
    state = state._replace(
        it=it, records=records, over=jnp.array(False), schedule=schedule, variance=variance
    )
    state = take_steps(task, state, metric, max(round(period), 1), stale)
    return state._replace(idle=state.idle + 1)


def take_steps(task: Task, state: Progress, metric: Metric, period: int, stale: Array) -> Progress:
    """Step with one Hessian, until the round or the stage is over or the `period` is up.

    If the sums are `stale`, an idle step brings them up to date first, and is not counted.
    """

    def going(state: Progress) -> Array:
        return is_going(task, state) & ~state.over

    way = select(
        stale, nonlinear_cg.nowhere(state.it), nonlinear_cg.heading(task.model, metric, state.it)
    )
    end, state = state.steps + period, state._replace(steps=state.steps - stale.astype(jnp.int32))
    return nonlinear_cg.descend(
        task.model, metric, state, way, end, going, functools.partial(_judge, task)
    )[0]


def _judge(task: Task, state: Progress, metric: Metric, decrement: Array) -> Progress:
    """Estimate the errors from what the steps carry along, and decide what comes next."""
    it, eps = state.it, epsilon(decrement)
    # Balancing the classes will move the multipliers, and with them the gradient, along the mean.
    g, dc = it.u - it.v + metric.mean * it.imbalance, it.imbalance / metric.mass
    square, residual = short_sums(it.u * it.u, g * g)
    stage = continuation.assess(task.model, it, square / 2, decrement, state.schedule)
    objective = square / 2 + stage.loss
    # This bounds ½‖w − w*‖². Its last term is the second-order part of that balancing.
    error = residual / 2 + stage.mismatch + jnp.square(4 * dc) * dc * it.imbalance
    gap = error + dc * it.imbalance
    aim = jnp.maximum(_AIM * task.rtol * _TIGHTER ** state.rounds.astype(g.dtype), 4 * eps * eps)
    met = (error <= aim * square / 2) & (gap <= aim * objective) & ~jnp.isinf(decrement)

    now = jnp.stack([objective, gap])
    gains = jnp.stack([jnp.maximum(task.rtol / 64, 4 * eps), jnp.full_like(gap, 0.1)])
    improved = now < state.records * (1 - gains)
    return state._replace(
        done=state.done | (met if task.loss.smooth else stage.final),
        records=jnp.where(improved, now, state.records),
        idle=jnp.where(improved[0] | improved[1], 0, state.idle),
        over=stage.over,
    )


def _conclude(task: Task, outcome: Outcome, new: Certificate) -> Outcome:
    """Keep the better certificate, and set the status."""
    best, proves = outcome.best, new.shortfall() <= task.rtol
    lower = new.objective < best.objective * (1 - task.rtol)
    gained = lower | (new.gap < _GAIN * best.gap) | (new.error < _GAIN * best.error)
    gained |= new.violations < best.violations
    # Among proofs, support points that hold count first. Where w is unknown, the gap counts.
    better = lower | jnp.where(
        best.error < 1, new.shortfall() <= best.shortfall(), (new.error < 1) | (new.gap <= best.gap)
    )
    better = jnp.where(
        best.shortfall() <= task.rtol, proves & (new.violations <= best.violations), better | proves
    )
    idle = jnp.where(gained & better, 0, outcome.idle + 1)
    best = lax.cond(better, lambda: new, lambda: outcome.best)
    status = jnp.where(idle >= _IDLE_ROUNDS, int(Status.STALLED), jnp.int32(RUNNING))
    status = jnp.where(outcome.steps >= task.max_steps, int(Status.MAX_STEPS), status)
    proved = (best.shortfall() <= task.rtol) & ((best.violations == 0) | (status != RUNNING))
    return Outcome(best, outcome.steps, jnp.where(proved, int(Status.CONVERGED), status), idle)
