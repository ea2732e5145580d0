"""Solve a batch of problems that share x: take the stages in order, and certify.

    for each stage in float32, until the aim seems met or the steps stop gaining:
        build a preconditioner, and step with it
    certify in float64
    while that falls short:
        build a preconditioner in float64, and step with it
        if the aim seems met, certify, and aim lower

All of this is written for one problem. Each `xp.queued` takes a group of the unfinished ones at a
time, so a slow problem holds up no others.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc import losses
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import matmul, positive_or_one
from jaxdisc._solvers import certificate, existence, newton, stages
from jaxdisc._solvers.certificate import Certificate
from jaxdisc._solvers.design import RowSpace, Turned, centred
from jaxdisc._solvers.newton import State
from jaxdisc._solvers.preconditioners import Eigenbasis
from jaxdisc._solvers.problem import Problem, posed
from jaxdisc._solvers.rounding import Goal
from jaxdisc._solvers.stages import Draw, Stage
from jaxdisc._status import RUNNING, Status

# The steps aim at this share of the tolerance, and after each certificate that falls short, lower.
_AIM, _TIGHTER = 0.85, 1e-3
# A solve has stalled once so many certificates have followed steps that gain nothing.
_STALLS = 2
# A derivative needs the optimum to this power of the result's eps, so that rows near a kink come to
# lie on their right side.
_POLISHED = 1.2
# From this many nonzeros on, a step spends its time in kernels, which threads can share.
_THREADED = 2**17


class Job(NamedTuple):
    """What all the problems of a call have in common, and shapes its program.

    Attributes:
        loss: A smooth `Loss`, or a `CrossEntropy`.
        penalised: False for C = inf.
        dtype: That of the results.
        x_eps: The rounding of x as it was given.
        polished: Whether to go on past the tolerance, and return e, for a derivative.
    """

    loss: Any
    fit_intercept: bool
    penalised: bool
    dtype: Any
    x_eps: float
    polished: bool = False

    def size(self, x: Any) -> Size:
        return Size.of(x)._replace(classes=getattr(self.loss, "classes", 1))

    def goal(self, centre: Array, rtol: Any) -> Goal:
        return Goal(centre, rtol, self.dtype, self.x_eps, self.polished)

    def posed(self, design: Any, width: int, labels: Array, cost: Array) -> Problem:
        return posed(self.loss, design, width, labels, cost, self.fit_intercept, self.penalised)


class Batch(NamedTuple):
    """What differs between problems. Each array leads with the batch's axes, or 1 where shared.

    A removed row has weight 0, and a status other than 0 is that of bad input.
    """

    labels: Array
    weight: Array
    C: Array
    status: Array
    rtol: Array
    max_steps: Array
    init: Hyperplane | None


class Outcome(NamedTuple):
    """The fields of a `Solution`, and e if the job is polished."""

    plane: Hyperplane
    dual: Array
    objective: Array
    gap: Array
    steps: Array
    status: Array
    e: Array | None


class _Shared(NamedTuple):
    """What is worked out once from x."""

    size: Size
    design: Any
    centre: Array
    final: Stage
    quick: tuple[Stage, ...] = ()
    narrow: Any = None
    span: RowSpace | None = None
    eigenbasis: Eigenbasis | None = None


class _Task(NamedTuple):
    """All that a stage reads."""

    problem: Problem
    goal: Any
    aim: Array
    max_steps: Array
    eigenbasis: Eigenbasis | None = None


class _Progress(NamedTuple):
    """What passes between stages: a plane to start from, or None, and the outcome so far."""

    theta: Array | None
    found: Certificate
    steps: Array
    status: Array


class _Rounds(NamedTuple):
    state: State
    found: Certificate
    aim: Array
    stalls: Array
    status: Array


def minimise_all(
    job: Job, x: Any, used: Array | None, batch: Batch, shape: tuple[int, ...], copies: int = 1
) -> Outcome:
    """Solve a batch of this shape. The program solves so many `copies`, each with its own x."""
    shared = _prepare(job, x, used, batch, math.prod(shape), copies)
    # BLAS keeps the cores busy with dense rows.
    over = xp.map_in_threads if (shared.size.nonzeros or 0) >= _THREADED else xp.map_axes
    most = plan.queue_capacity(shared.size)
    if not job.penalised:  # Each problem holds a basis of its own.
        most = min(shared.final.lanes, xp.current_plan().coordinates)
    return over(functools.partial(_minimise, job, shared), batch, shape, range(len(shape)), most)


def _prepare(
    job: Job, x: Any, used: Array | None, batch: Batch, count: int, copies: int
) -> _Shared:
    size = job.size(x)
    design, centre = centred(x, used, job.fit_intercept, batch.C.dtype)
    kinked = getattr(job.loss, "softness", None) is not None
    shared = _Shared(size, design, centre, stages.final_stage(size, job.penalised, kinked))
    if not job.penalised or stages.is_small(size, count * copies):
        return shared
    if stages.takes_row_space(size, count):
        span, size = RowSpace.of(x, centre, float(job.fit_intercept)), size._replace(d=size.n)
        shared = shared._replace(narrow=span.design, span=span)
    else:
        shared = shared._replace(narrow=design.narrowed())
    quick = stages.quick_stages(size, count, job.loss is losses.squared)
    if not quick[0].shared:
        return shared._replace(quick=quick)
    weight = batch.weight / positive_or_one(xp.max(batch.weight, axis=-1))[..., None]
    weight = xp.max(weight.reshape(-1, size.n), axis=0).astype(xp.float32)
    return shared._replace(quick=quick, eigenbasis=Eigenbasis.of(shared.narrow, weight))


def _minimise(job: Job, shared: _Shared, one: Batch) -> Outcome:
    problem = job.posed(shared.design, shared.size.d, one.labels, one.C * one.weight)
    goal, eps = job.goal(shared.centre, one.rtol), float(np.finfo(job.dtype).eps)
    aim = _AIM * (xp.minimum(one.rtol, eps**_POLISHED) if job.polished else one.rtol)
    task, blank = _Task(problem, goal, aim, one.max_steps), certificate.blank(problem, goal)
    status = xp.where(one.status == 0, xp.int32(RUNNING), one.status)
    end = _Progress(_initial_plane(problem, shared.centre, one.init), blank, xp.int32(0), status)

    def finished() -> _Progress:
        finish = functools.partial(_finish, shared.final)
        return xp.queued(lambda _, a: a.status == RUNNING, finish, task, end, shared.final.lanes)

    if not shared.quick:
        end = _finish(shared.final, task, end)
    else:
        end = _start_quickly(job, shared, one.labels, task, end)
        end = xp.when(end.status == RUNNING, finished, end)
    found = end.found
    b, dual = problem.shown(found.b, found.alpha, job.dtype)
    numbers = found.w, b, dual, found.objective, found.gap
    one_or_nan = xp.where(one.status == 0, job.dtype.type(1), xp.nan)
    w, b, dual, value, gap = (one_or_nan * a.astype(job.dtype) for a in numbers)
    return Outcome(Hyperplane(w, b), dual, value, gap, end.steps, end.status, found.e)


def _initial_plane(problem: Problem, centre: Array, init: Hyperplane | None) -> Array | None:
    """Return `init` as θ. A class that it lacks gets the b of the least likely one."""
    if init is None:
        return None
    b = xp.where(init.b == -xp.inf, xp.min(xp.where(xp.isfinite(init.b), init.b, xp.inf)), init.b)
    c = (b + matmul(init.w, centre)) * float(problem.fit_intercept)
    return problem.centred(xp.concatenate([init.w, c[..., None]], axis=-1))


def _start_quickly(
    job: Job, shared: _Shared, labels: Array, task: _Task, start: _Progress
) -> _Progress:
    """Take the stages in float32, and certify their plane."""
    span, problem, narrow = shared.span, task.problem, xp.float32
    width = shared.size.d if span is None else shared.size.n
    rough = job.posed(shared.narrow, width, labels, problem.cost.astype(narrow))
    theta = None if start.theta is None else start.theta.astype(narrow)
    theta = theta if theta is None or span is None else span.project(theta)
    state = newton.start(rough, theta, start.steps)._replace(met=start.status != RUNNING)
    for stage in shared.quick:
        state = xp.queued(
            lambda task, state: newton.is_going(state, task.max_steps),
            lambda task, state, stage=stage: _cycle(stage, task, state, task.aim)[0],
            _Task(rough, None, task.aim, stage.limit(task.max_steps), shared.eigenbasis),
            newton.resumed(state, stage.sampled),
            stage.lanes,
        )

    wide = problem.cost.dtype
    theta = (state.theta if span is None else span.lift(state.theta)).astype(wide)
    point = problem.at(state.point.e.astype(wide))
    distance = functools.partial(certificate.gradient_bound, problem, theta, point)
    found, met, _ = certificate.certify(problem, task.goal, theta, point, distance, wide == narrow)
    # A derivative needs the aim itself, which is lower than the tolerance.
    met = met & (start.status == RUNNING) & (state.met | (not job.polished))
    return _Progress(theta, found, state.steps, xp.where(met, int(Status.CONVERGED), start.status))


def _finish(stage: Stage, task: _Task, start: _Progress) -> _Progress:
    """Take the stage in float64, until a certificate meets the tolerance or none will."""
    problem, theta, white = task.problem, start.theta, None
    if not problem.penalised:
        white = existence.whitening(problem, task.goal)
        problem = problem._replace(design=Turned(problem.design, white.basis))
        theta = None if theta is None else matmul(theta, white.inverse.T)

    def certified(rounds: _Rounds, inverse: Any) -> _Rounds:
        state, unbounded, drift = rounds.state, xp.bool_(False), None
        if white is None:
            theta, point = state.theta, state.point
            distance = functools.partial(certificate.newton_bound, problem, theta, point, inverse)
            found, met, drift = certificate.certify(problem, task.goal, theta, point, distance)
        else:
            found, met, unbounded = existence.examine(problem, task.goal, state, inverse, white)
        stalls = rounds.stalls + state.stalled.astype(xp.int32)
        status = xp.where(stalls >= _STALLS, int(Status.STALLED), xp.int32(RUNNING))
        status = xp.where(state.steps >= task.max_steps, int(Status.MAX_STEPS), status)
        status = xp.where(unbounded, int(Status.UNBOUNDED), status)
        status = xp.where(met, int(Status.CONVERGED), status)
        again = xp.only_if(~met, lambda: newton.refined(problem, state, drift), lambda: state)
        return _Rounds(again, found, _TIGHTER * rounds.aim, stalls, status)

    def advance(rounds: _Rounds) -> _Rounds:
        state, inverse = _cycle(stage, task._replace(problem=problem), rounds.state, rounds.aim)
        rounds, due = rounds._replace(state=state), ~newton.is_going(state, task.max_steps)
        return xp.when(due, lambda: certified(rounds, inverse), rounds)

    state = newton.resumed(newton.start(problem, theta, start.steps, stage.fresh), stage.sampled)
    state = state._replace(anchor=(xp.zeros_like(state.point.e), xp.zeros_like(state.theta)))
    rounds = _Rounds(state, start.found, task.aim, xp.int32(0), start.status)
    end = xp.while_loop(lambda rounds: rounds.status == RUNNING, advance, rounds)
    short = end.status != int(Status.CONVERGED)
    better = functools.partial(certificate.or_null, task.problem, task.goal, end.found, short)
    found = xp.only_if(short, better, lambda: end.found)
    return _Progress(start.theta, found, end.state.steps, end.status)


def _cycle(stage: Stage, task: _Task, state: State, aim: Array) -> tuple[State, Any]:
    """Build a preconditioner and step with it."""
    inverse = stage.build(
        task.problem, state.point, Draw(state.leverage, state.steps), task.eigenbasis
    )
    pace, state = stage.pace(state.steps), state if stage.shared else newton.restarted(state)
    return newton.descend(task.problem, inverse, state, pace, aim, task.max_steps), inverse
