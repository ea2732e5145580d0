"""Solve a batch of problems that share x: take the methods of its `route`, and certify.

    for each method in float32, until the aim seems met or the steps stop gaining:
        take a cycle
    certify in float64
    if that falls short, `run` the last method in float64

A small job has only that last method. All of this is written for one problem. Each `xp.queued`
takes a group of the unfinished ones at a time, so a slow problem holds up no others.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import matmul
from jaxdisc._runtime.shards import shards
from jaxdisc._solvers import certificate, method
from jaxdisc._solvers.certificate import Anchor
from jaxdisc._solvers.design import centred, rough_spread
from jaxdisc._solvers.job import Batch, Job, initial_plane, map_problems, with_status
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.multipliers import Multipliers
from jaxdisc._solvers.newton import State
from jaxdisc._solvers.problem import null_plane
from jaxdisc._solvers.route import Given, Route, choose
from jaxdisc._solvers.smooth import Newton
from jaxdisc._status import RUNNING, Status

# A derivative needs the optimum to this power of the result's eps, so that rows near a kink come to
# lie on their right side.
_POLISHED = 1.2


class Outcome(NamedTuple):
    """The fields of a `Solution`, and the anchor if the job is polished."""

    plane: Hyperplane
    dual: Array
    objective: Array
    gap: Array
    steps: Array
    status: Array
    anchor: Anchor | None


class _Shared(NamedTuple):
    """What is worked out once from x. With `folds`, the problems may keep different rows."""

    job: Job
    x: Any
    folds: bool
    size: Size
    design: Any
    centre: Array
    spread: Any
    route: Route


def minimise_all(
    job: Job, x: Any, used: Array | None, batch: Batch, shape: tuple[int, ...], copies: int = 1
) -> Outcome:
    """Solve a batch of this shape. The program solves so many `copies`, each with its own x."""
    size, count = job.size(x), math.prod(shape)
    design, centre = centred(x, used, job.fit_intercept, batch.C.dtype)
    route = choose(Given(job, x, used, design, centre, batch, count, copies))
    spread = 0.0 if size.nonzeros is not None else rough_spread(x, used, centre)
    shared = _Shared(job, x, batch.has_folds, size, design, centre, spread, route)
    most = route.final.lanes if route.quick is None else plan.queue_capacity(size)
    if batch.l1_ratio is not None or job.free:  # Each holds columns of its own.
        most = min(most, xp.current_plan().coordinates)
    one = functools.partial(_minimise, shared)
    if batch.l1_ratio is None or (path := _path_axis(batch, shape)) is None:
        return map_problems(one, batch, shape, size, most)
    others = [axis for axis in range(len(shape)) if axis != path]
    in_turn = functools.partial(_along_path, shared, shape[path])
    return xp.map_axes(in_turn, batch, shape, others, most)


def _path_axis(batch: Batch, shape: tuple[int, ...]) -> int | None:
    """Return the longest axis that changes only the penalty, if it is to be taken in turn."""
    others = batch.labels, batch.weight, batch.init, batch.rtol, batch.factor, batch.offset
    varying = plan.varying_axes(others, len(shape))
    axes = [
        axis
        for axis, length in enumerate(shape)
        if axis not in varying and 1 < length <= xp.current_plan().path and shards(length) == 1
    ]
    return max(axes, key=lambda axis: shape[axis], default=None)


def _along_path(shared: _Shared, length: int, batch: Batch) -> Outcome:
    """Solve the problems of a first axis in turn, each from the last one's plane.

    Float32 steps are all taken before any is certified, so that one pass over x serves a group.
    """
    dtype, planes = batch.C.dtype, (shared.size.classes,) * (shared.size.classes > 1)
    first = Hyperplane(xp.zeros((*planes, shared.size.d), dtype), xp.zeros(planes, dtype))
    common, quick = jax.tree.map(lambda a: a[0], batch), shared.route.quick is not None

    def step(plane: Hyperplane, own: tuple[Array, ...]) -> tuple[Hyperplane, Outcome | State]:
        fields = dict(zip(("C", "status", "l1_ratio"), own, strict=True))
        one = common._replace(init=plane, **fields)
        if not quick:
            outcome = _minimise(shared, one)
            return Hyperplane._make(a.astype(dtype) for a in outcome.plane), outcome
        task, start = _posed(shared, one)
        state = _quick_steps(shared, one, task, start)
        w, c = state.theta[..., :-1].astype(dtype), state.theta[..., -1].astype(dtype)
        return Hyperplane(w, c + task.problem.base - matmul(w, shared.centre)), state

    own = tuple(xp.broadcast_to(a, (length,)) for a in (batch.C, batch.status, batch.l1_ratio))
    reached = xp.scan(step, common.init or first, own)[1]
    if not quick:
        return reached
    lanes = plan.shared_lanes(shared.size)
    return xp.map_axes(lambda a: _minimise(shared, *a), (batch, reached), (length,), [0], lanes)


def _posed(shared: _Shared, one: Batch) -> tuple[Task, Progress]:
    job = shared.job
    terms = one.C * one.weight, one.l1_ratio, one.factor, one.offset
    problem = job.posed(shared.design, shared.size.d, one.labels, *terms)
    goal = job.goal(shared.centre, one.rtol, shared.x, one.weight > 0 if shared.folds else None)
    goal = goal._replace(spread=shared.spread)
    aim = (
        xp.minimum(one.rtol, goal.eps**_POLISHED) if job.polished and job.loss.smooth else one.rtol
    )
    task = Task(problem, goal, method.AIM * aim, one.max_steps, shared.route.views)
    status = xp.where(one.status == 0, xp.int32(RUNNING), one.status)
    theta, blank = initial_plane(problem, shared.centre, one.init), certificate.blank(problem, goal)
    return task, Progress(theta, blank, xp.int32(0), status)


def _minimise(shared: _Shared, one: Batch, state: State | None = None) -> Outcome:
    """Solve one problem, whose float32 steps may already have reached a `state`."""
    task, start = _posed(shared, one)
    job, problem, goal = shared.job, task.problem, task.goal
    if (quick := shared.route.quick) is None:
        end = method.run(shared.route.final, task, start)
    else:
        lanes = quick.methods[0].lanes if state is None else plan.shared_lanes(shared.size)
        state = _quick_steps(shared, one, task, start) if state is None else state
        end = _widened(shared, task, start, state, lanes)
        end = method.run_queued(shared.route.final, task, end)

    short = end.status != int(Status.CONVERGED)
    better = functools.partial(certificate.or_null, problem, goal, end.found, short)
    found = xp.only_if(short, better, lambda: end.found)
    b, dual = problem.shown(found.b, found.alpha, job.dtype)
    w, b, dual, value, gap = with_status(
        job, one.status, (found.w, b, dual, found.objective, found.gap)
    )
    return Outcome(Hyperplane(w, b), dual, value, gap, end.steps, end.status, found.anchor)


def _quick_steps(shared: _Shared, one: Batch, task: Task, start: Progress) -> State:
    """Take the methods in float32."""
    assert shared.route.quick is not None
    methods, design, width, coordinates, eigenbasis, _ = shared.route.quick
    problem, narrow = task.problem, xp.float32
    rough = shared.job.posed(design, width, one.labels, problem.cost.astype(narrow), one.l1_ratio)
    # Keep the base of float64. Rounded costs could make the hinge's other class the heavier.
    if problem.has_offset or not problem.is_smooth:
        kink, base = (
            a if type(a) is float else a.astype(narrow) for a in (problem.kink, problem.base)
        )
        rough = rough._replace(kink=kink, base=base)
    theta = None if start.theta is None else start.theta.astype(narrow)
    theta = theta if theta is None or coordinates is None else coordinates.project(theta)
    steps = Task(rough, None, task.aim.astype(narrow), task.max_steps, eigenbasis)
    state = methods[0].start(steps, start._replace(theta=theta))[1]
    state = state._replace(met=start.status != RUNNING)
    for quick in methods:
        state = xp.queued(
            lambda task, state: method.is_going(state, task.max_steps),
            lambda task, state, quick=quick: quick.cycle(task, state, task.aim)[0],
            steps._replace(max_steps=quick.stage.limit(task.max_steps)),
            quick.adopted(steps, state),
            quick.lanes,
        )
    return state


def _widened(shared: _Shared, task: Task, start: Progress, state: State, lanes: int) -> Progress:
    """Return the progress of the float32 steps, with a certificate if their plane is worth one."""
    assert shared.route.quick is not None
    methods, _, _, coordinates, _, settles = shared.route.quick
    problem, full = task.problem, task.problem.cost.dtype
    theta = (state.theta if coordinates is None else coordinates.lift(state.theta)).astype(full)
    share = None
    if not problem.is_smooth:
        # A working set can't mend multipliers that screening left far from feasible.
        share = xp.where(state.met | settles, Multipliers.shares(state), 0).astype(full)
        sound = xp.isfinite(xp.sum(theta) + xp.sum(share))
        theta, share = xp.where(sound, theta, 0), xp.where(sound, share, 0)
    reached = Progress(theta, start.found, state.steps, start.status, share)
    if not settles:
        return reached

    def certify(given: tuple[Task, State], own: tuple[Progress, Array]) -> tuple[Progress, Array]:
        return _certified(methods[-1], shared.job.polished, *given, own[0]), xp.bool_(False)

    # A group at a time, since a certificate holds a dozen float64 vectors for each problem.
    waiting = reached, xp.bool_(True)
    return xp.queued(lambda _, own: own[1], certify, (task, state), waiting, lanes)[0]


def _certified(last: Newton, polished: bool, task: Task, state: State, end: Progress) -> Progress:
    """Return the `end` of the float32 steps with the certificate of their state."""
    problem, theta, dtype = task.problem, end.theta, task.problem.cost.dtype
    assert theta is not None
    e = state.point.e.astype(dtype)
    if problem.l1 is not None:  # Where that leaves w = 0, the best intercept is known exactly.
        theta, e = xp.select(xp.all(theta[..., :-1] == 0), null_plane(problem), (theta, e))
    candidate = last.candidate(task, state._replace(theta=theta, point=state.point._replace(e=e)))
    found, met, _ = certificate.certify(problem, task.goal, candidate, sized=dtype == xp.float32)
    # A derivative needs the aim itself, which is lower than the tolerance.
    met = met & (end.status == RUNNING) & (state.met | (not polished))
    return end._replace(found=found, status=xp.where(met, int(Status.CONVERGED), end.status))
