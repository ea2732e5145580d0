"""Soft-margin problems that share x: what they can share besides, and in what groups they run."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg.preconditioner import eigenbasis
from jaxdisc._methods import soft_margin
from jaxdisc._methods.soft_margin import Outcome
from jaxdisc._methods.task import Task
from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size

# From this many problems on, they start with a Hessian in common.
_SHARING = 8


class Batch(NamedTuple):
    """`sign` and `cost` are `[*B, n]` and `status` is `[*B]`, with 1 for an axis that is shared.

    A removed row costs 0, and a status other than 0 is that of bad input.
    """

    sign: Array
    cost: Array
    status: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.sign.shape[:-1], self.cost.shape[:-1], self.status.shape)


def map_problems(
    run: Callable[[Any], Any], operands: Any, shape: tuple[int, ...], size: Size
) -> Any:
    """Return `run` of each problem, with as many at a time as suit rows of this size."""
    return xp.map_axes(run, operands, shape, range(len(shape)), plan.queue_capacity(size))


def minimise_all(task: Task, batch: Batch) -> Outcome:
    """Solve each problem, with the data and the limits of `task`."""
    shape, design = batch.shape, task.data.reduced
    if math.prod(shape) >= _SHARING and costs.patience(design.size) > 2:
        kept = (batch.cost > 0) & (batch.status == 0)[..., None]
        kept = xp.any(kept, axis=tuple(range(len(shape))))
        task = task._replace(shared=eigenbasis(design, kept, task.fit_intercept))

    def one(problem: Batch) -> Outcome:
        own = task._replace(sign=problem.sign, cost=problem.cost)
        return soft_margin.minimise(own, soft_margin.zero_start(own), problem.status)

    return map_problems(one, batch, shape, task.data.original.size)
