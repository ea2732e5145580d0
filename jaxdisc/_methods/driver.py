"""Hinge and L1 problems that share x: what they can share besides, and in what groups they run.

Eight or more start with one Hessian where that saves time: the covariance of x, rescaled to each
problem. A step of the batch is then a few matrix products, and a problem that is slow to converge
goes on with its own Hessian. Each turn advances a group of the unfinished problems (`xp.queued`),
so a slow problem holds up no others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdisc._linalg.preconditioner import cholesky, eigenbasis
from jaxdisc._methods import proximal_rounds, soft_margin
from jaxdisc._methods.outcome import Outcome
from jaxdisc._methods.screening import column_lengths
from jaxdisc._methods.task import Task
from jaxdisc._model.quadratic import workspace
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import trailing
from jaxdisc._status import Status

# From this many problems on, they start with a Hessian in common.
_SHARING = 8
# From this many nonzeros on, a step spends its time in kernels, which threads can share.
_THREADED = 2**17


class Batch(NamedTuple):
    """`sign` and `cost` are `[*B, n]` and `status` is `[*B]`, with 1 for an axis that is shared.

    A removed row costs 0, and a status other than 0 is that of bad input. A problem may
    start from the plane `init`, with some `steps` already taken. An `l1_ratio` is `[*B]`.
    """

    sign: Array
    cost: Array
    status: Array
    init: Hyperplane | None = None
    steps: Array | None = None
    l1_ratio: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        starts = () if self.init is None else self.init.b.shape[: self.status.ndim]
        return np.broadcast_shapes(
            self.sign.shape[:-1], self.cost.shape[:-1], self.status.shape, starts
        )


def map_problems(
    run: Callable[[Any], Any], operands: Any, shape: tuple[int, ...], size: Size
) -> Any:
    """Return `run` of each problem, with as many at a time as suit rows of this size."""
    # BLAS keeps the cores busy with dense rows.
    over = xp.map_in_threads if (size.nonzeros or 0) >= _THREADED else xp.map_axes
    return over(run, operands, shape, range(len(shape)), plan.queue_capacity(size))


def lanes_of(task: Task) -> int:
    """Return how many problems like this one may each hold a Hessian at once."""
    lanes = plan.lanes(task.size)
    return lanes if task.l1_ratio is None else min(lanes, plan.group_size(workspace(task.size)))


def minimise_all(task: Task, batch: Batch) -> Outcome:
    """Solve each problem of the hinge, with the data and the limits of `task`.

    Matrix-free steps go first where the data is prepared for them. If there is room for a Hessian,
    they go on for as long as factoring would take, and then that finishes what they left.
    """
    size = Size.of(task.data.original.z)
    factored = task.size.factored
    if factored or not size.factored:
        return _minimise_all(task, batch)

    def by_factoring(batch: Batch) -> Outcome:
        return _minimise_all(task._replace(data=task.data.factored(task.fit_intercept)), batch)

    if _shares(size, batch):
        return by_factoring(batch)
    limit = xp.minimum(task.max_steps, costs.matrix_free_steps(size))
    first = _minimise_all(task._replace(max_steps=limit), batch)
    short = (first.status == int(Status.STALLED)) | (first.status == int(Status.MAX_STEPS))
    short = short & (first.steps < task.max_steps)

    def rest() -> Outcome:
        status = xp.where(short, 0, xp.int32(Status.STALLED))
        second = by_factoring(
            batch._replace(status=status, init=first.best.plane, steps=first.steps)
        )
        return jax.tree.map(lambda a, b: xp.where(trailing(short, a.ndim), a, b), second, first)

    return xp.when(xp.any(short), rest, first)


def minimise_with_l1(task: Task, batch: Batch, path: int | None) -> Outcome:
    """Solve each problem under its elastic net.

    Along the axis `path`, counted from the end, only the penalty changes. Where problems go one
    at a time, each of those starts from the last one's plane.
    """
    size, shape, most = task.size, batch.shape, xp.current_plan().coordinates
    one_at_a_time = most == 1
    if one_at_a_time:
        task = task._replace(column_lengths=column_lengths(task.data.original))

    def one(problem: Batch) -> Outcome:
        own = task._replace(sign=problem.sign, cost=problem.cost, l1_ratio=problem.l1_ratio)
        start = proximal_rounds.start_at(own, problem.init)
        return proximal_rounds.minimise(own, start, problem.status, lanes_of(own))

    if path is None or not one_at_a_time:
        most = min(most, plan.queue_capacity(size))
        return xp.map_axes(one, batch, shape, range(len(shape)), most)

    def warm(plane: Hyperplane | None, problem: Batch) -> tuple[Hyperplane, Outcome]:
        outcome = one(problem._replace(init=plane or problem.init))
        return outcome.best.plane, outcome

    def along_path(batch: Batch) -> Outcome:
        batch = jax.tree.map(lambda a: xp.broadcast_to(a, (shape[path], *a.shape[1:])), batch)
        return xp.scan(warm, None, batch)[1]

    others = [axis for axis in range(len(shape)) if axis != len(shape) + path]
    return xp.map_axes(along_path, batch, shape, others, 1)


def _shares(size: Size, batch: Batch) -> bool:
    """Return whether the problems should start with one Hessian."""
    dense = size.factored and size.nonzeros is None
    return dense and math.prod(batch.shape) >= _SHARING and costs.patience(size) > 2


def _minimise_all(task: Task, batch: Batch) -> Outcome:
    shape, design = batch.shape, task.data.reduced
    if _shares(design.size, batch):
        kept = (batch.cost > 0) & (batch.status == 0)[..., None]
        kept = xp.any(kept, axis=tuple(range(len(shape))))
        task = task._replace(
            shared=eigenbasis(
                cholesky(design, kept.astype(batch.cost.dtype), 1, task.fit_intercept)
            )
        )
    return map_problems(functools.partial(_minimise_one, task), batch, shape, task.size)


def _minimise_one(task: Task, problem: Batch) -> Outcome:
    task = task._replace(sign=problem.sign, cost=problem.cost)
    start = soft_margin.start_at(task, problem.init)
    start = start if problem.steps is None else start._replace(steps=problem.steps)
    return soft_margin.minimise(task, start, problem.status)
