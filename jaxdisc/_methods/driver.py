"""Soft-margin problems that share x: what they can share besides, and in what groups they run."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.factor import preconditioner
from jaxdisc._methods import soft_margin
from jaxdisc._methods.soft_margin import Outcome
from jaxdisc._model.problem import Task
from jaxdisc._runtime import plan
from jaxdisc._runtime.batching import map_axes

# From this many problems on, they start with a Hessian in common.
_SHARING = 8


class Problems(NamedTuple):
    """`sign` and `cost` are `[*B, n]` and `status` is `[*B]`, with 1 for a shared axis."""

    sign: Array
    cost: Array
    status: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.sign.shape[:-1], self.cost.shape[:-1], self.status.shape)


def minimise_all(task: Task, problems: Problems) -> Outcome:
    """Solve each problem, with the data and the limits of `task`."""
    shape, z = problems.shape, task.data.z
    if math.prod(shape) >= _SHARING and plan.patience(*z.shape) > 2:
        kept = (problems.cost > 0) & (problems.status == 0)[..., None]
        kept = jnp.any(kept, axis=range(len(shape)))
        task = task._replace(spectrum=preconditioner.spectrum_of(z, kept, task.fit_intercept))

    def one(problem: Problems) -> Outcome:
        own = task._replace(sign=problem.sign, cost=problem.cost)
        return soft_margin.minimise(own, soft_margin.zero_start(own), problem.status)

    return map_axes(one, problems, shape, range(len(shape)), plan.queue_capacity(task.data.x.shape))
