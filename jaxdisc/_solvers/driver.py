"""Solve a batch of problems that share x: choose the methods, take them in order, and certify.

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
import numpy as np
from jax import Array

from jaxdisc import losses
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import positive_or_one
from jaxdisc._runtime.shards import shards
from jaxdisc._solvers import certificate, method, stages
from jaxdisc._solvers.certificate import Anchor
from jaxdisc._solvers.design import centred
from jaxdisc._solvers.existence import Unpenalised
from jaxdisc._solvers.job import Batch, Job, initial_plane, map_problems, with_status
from jaxdisc._solvers.method import Method, Progress, Task
from jaxdisc._solvers.multipliers import Multipliers
from jaxdisc._solvers.preconditioners import Eigenbasis
from jaxdisc._solvers.proximal_newton import ProximalNewton
from jaxdisc._solvers.row_space import RoughSpan
from jaxdisc._solvers.smooth import Newton
from jaxdisc._solvers.support import SupportPoints, Views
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


class _Quick(NamedTuple):
    """The methods in float32 and their design, which may be that of a `span`.

    Attributes:
        settles: Whether their plane is worth a certificate, or only a start for the last method.
    """

    methods: tuple[Newton, ...]
    design: Any
    span: RoughSpan | None = None
    eigenbasis: Eigenbasis | None = None
    settles: bool = True


class _Shared(NamedTuple):
    """What is worked out once from x."""

    job: Job
    size: Size
    design: Any
    centre: Array
    quick: _Quick | None
    final: Method
    views: Views | None = None


def minimise_all(
    job: Job, x: Any, used: Array | None, batch: Batch, shape: tuple[int, ...], copies: int = 1
) -> Outcome:
    """Solve a batch of this shape. The program solves so many `copies`, each with its own x."""
    size, count = job.size(x), math.prod(shape)
    design, centre = centred(x, used, job.fit_intercept, batch.C.dtype)
    choose = (
        _for_l1 if batch.l1_ratio is not None else _for_smooth if job.loss.smooth else _for_hinge
    )
    shared = _Shared(job, size, design, centre, None, None)  # type: ignore[arg-type]
    shared = choose(shared, x, used, batch, count, copies)
    most = shared.final.lanes if shared.quick is None else plan.queue_capacity(size)
    if batch.l1_ratio is not None or not job.penalised:  # Each holds columns or a basis of its own.
        most = min(most, xp.current_plan().coordinates)
    one = functools.partial(_minimise, shared)
    if batch.l1_ratio is None or (path := _path_axis(batch, shape)) is None:
        return map_problems(one, batch, shape, size, most)
    others = [axis for axis in range(len(shape)) if axis != path]
    return xp.map_axes(
        functools.partial(_along_path, shared, shape[path]), batch, shape, others, most
    )


def _for_smooth(shared: _Shared, x: Any, _: Any, batch: Batch, count: int, copies: int) -> _Shared:
    job, size = shared[:2]
    final = stages.final_stage(size, job.penalised, job.loss.softness is not None)
    if not job.penalised:
        return shared._replace(final=Unpenalised(final))
    if stages.is_small(size, count * copies):
        return shared._replace(final=Newton(final))
    narrow, span = _narrowed(shared, x, count)
    quick = stages.quick_stages(_in_span(size, span), count, job.loss is losses.squared)
    return shared._replace(
        quick=_Quick(tuple(map(Newton, quick)), narrow, span, _eigenbasis(quick, narrow, batch)),
        final=Newton(final),
    )


def _for_hinge(
    shared: _Shared, x: Any, used: Any, batch: Batch, count: int, copies: int
) -> _Shared:
    """The method of multipliers narrows down the rows of tall x, or solves what can't be factored."""
    job, size, design, centre = shared[:4]
    small = stages.has_few_rows(size, count * copies)
    rows = costs.working_rows(size) if stages.has_room(size) and not small else size.n
    quick, views, narrowing = stages.quick_stages(size, count, False), None, rows < size.n
    if stages.has_room(size):
        views = Views.of(job, x, used, design, centre, spanned=True, priced=narrowing)
        lanes = plan.dense_lanes(_in_span(size, views.span), rows)
        final: Method = SupportPoints(rows if narrowing else None, lanes)
    else:
        final = Multipliers(stages.final_stage(size, True, kinked=True))
    settles = not (stages.has_room(size) and quick[0].factored)
    if small or not (settles or narrowing):
        return shared._replace(final=final, views=views)
    narrow = design.narrowed() if views is None or views.narrow is None else views.narrow
    methods = tuple(Multipliers(stage, None if settles else 2 * rows // 3) for stage in quick)
    settles = settles and not (job.polished and views is not None)
    first = _Quick(methods, narrow, None, _eigenbasis(quick, narrow, batch), settles)
    return shared._replace(quick=first, final=final, views=views)


def _for_l1(shared: _Shared, x: Any, _: Any, batch: Batch, count: int, copies: int) -> _Shared:
    size, eps = shared.size, float(np.finfo(shared.job.dtype).eps)
    final = ProximalNewton.of(size, eps, quick=False)
    if stages.is_small(size, count * copies):
        return shared._replace(final=final)
    quick = _Quick((ProximalNewton.of(size, eps, quick=True),), shared.design.narrowed())
    return shared._replace(quick=quick, final=final)


def _narrowed(shared: _Shared, x: Any, count: int) -> tuple[Any, RoughSpan | None]:
    if not stages.takes_row_space(shared.size, count):
        return shared.design.narrowed(), None
    span = RoughSpan.of(x, shared.centre, float(shared.job.fit_intercept))
    return span.design, span


def _in_span(size: Size, span: Any) -> Size:
    return size if span is None else size._replace(d=size.n)


def _eigenbasis(quick: tuple[stages.Stage, ...], narrow: Any, batch: Batch) -> Eigenbasis | None:
    """Return the Hessian that the batch starts with, if it has one in common."""
    if not quick[0].shared:
        return None
    weight = batch.weight / positive_or_one(xp.max(batch.weight, axis=-1))[..., None]
    weight = xp.max(weight.reshape(-1, weight.shape[-1]), axis=0)
    return Eigenbasis.of(narrow, weight.astype(xp.float32))


def _path_axis(batch: Batch, shape: tuple[int, ...]) -> int | None:
    """Return the longest axis along which only the penalty changes, if it is to be taken in turn."""
    varying = plan.varying_axes((batch.labels, batch.weight, batch.init), len(shape))
    axes = [
        axis
        for axis, length in enumerate(shape)
        if axis not in varying and 1 < length <= xp.current_plan().path and shards(length) == 1
    ]
    return max(axes, key=lambda axis: shape[axis], default=None)


def _along_path(shared: _Shared, length: int, batch: Batch) -> Outcome:
    """Solve the problems of a first axis in turn, each from the last one's plane."""
    dtype, planes = batch.C.dtype, (shared.size.classes,) * (shared.size.classes > 1)
    first = Hyperplane(xp.zeros((*planes, shared.size.d), dtype), xp.zeros(planes, dtype))
    common = jax.tree.map(lambda a: a[0], batch)

    def step(plane: Hyperplane, own: tuple[Array, ...]) -> tuple[Hyperplane, Outcome]:
        fields = dict(zip(("C", "status", "l1_ratio"), own, strict=True))
        outcome = _minimise(shared, common._replace(init=plane, **fields))
        return Hyperplane._make(a.astype(dtype) for a in outcome.plane), outcome

    own = tuple(xp.broadcast_to(a, (length,)) for a in (batch.C, batch.status, batch.l1_ratio))
    return xp.scan(step, common.init or first, own)[1]


def _minimise(shared: _Shared, one: Batch) -> Outcome:
    job = shared.job
    problem = job.posed(shared.design, shared.size.d, one.labels, one.C * one.weight, one.l1_ratio)
    goal, aim = job.goal(shared.centre, one.rtol), one.rtol
    aim = xp.minimum(aim, goal.eps**_POLISHED) if job.polished and job.loss.smooth else aim
    task = Task(problem, goal, method.AIM * aim, one.max_steps, shared.views)
    status = xp.where(one.status == 0, xp.int32(RUNNING), one.status)
    theta, blank = initial_plane(problem, shared.centre, one.init), certificate.blank(problem, goal)
    end = Progress(theta, blank, xp.int32(0), status)
    if shared.quick is None:
        end = method.run(shared.final, task, end)
    else:
        end = method.run_queued(shared.final, task, _start_quickly(shared, one, task, end))

    short = end.status != int(Status.CONVERGED)
    better = functools.partial(certificate.or_null, problem, goal, end.found, short)
    found = xp.only_if(short, better, lambda: end.found)
    b, dual = problem.shown(found.b, found.alpha, job.dtype)
    w, b, dual, value, gap = with_status(
        job, one.status, (found.w, b, dual, found.objective, found.gap)
    )
    return Outcome(Hyperplane(w, b), dual, value, gap, end.steps, end.status, found.anchor)


def _start_quickly(shared: _Shared, one: Batch, task: Task, start: Progress) -> Progress:
    """Take the methods in float32, and certify their plane."""
    assert shared.quick is not None
    (methods, design, span, eigenbasis, settles), problem = shared.quick, task.problem
    narrow, wide, width = xp.float32, problem.cost.dtype, _in_span(shared.size, span).d
    rough = shared.job.posed(design, width, one.labels, problem.cost.astype(narrow), one.l1_ratio)
    if not problem.is_smooth:  # Rounding the costs must not change which class is the heavier.
        rough = rough._replace(
            **jax.tree.map(
                lambda a: a if isinstance(a, float) else a.astype(narrow),
                {"kink": problem.kink, "base": problem.base},
            )
        )
    theta = None if start.theta is None else start.theta.astype(narrow)
    theta = theta if theta is None or span is None else span.project(theta)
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

    theta = (state.theta if span is None else span.lift(state.theta)).astype(wide)
    share = None if problem.is_smooth else Multipliers.shares(state).astype(wide)
    reached = Progress(theta, start.found, state.steps, start.status, share)
    if not settles:
        return reached
    state = state._replace(theta=theta, point=state.point._replace(e=state.point.e.astype(wide)))
    candidate = methods[-1].candidate(task, state)
    found, met, _ = certificate.certify(problem, task.goal, candidate, sized=wide == narrow)
    # A derivative needs the aim itself, which is lower than the tolerance.
    met = met & (start.status == RUNNING) & (state.met | (not shared.job.polished))
    return reached._replace(found=found, status=xp.where(met, int(Status.CONVERGED), start.status))
