"""Soft-margin problems that share x: what they can share besides, and in what groups they run."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._batch import group_size, map_axes, varying_axes
from jaxdisc._solvers import newton, soft_margin
from jaxdisc._solvers.soft_margin import Outcome, Start, Task

# From this many labelings on, they start together with the Hessian that they have in common.
_SHARING = 8
# On a CPU they go in groups of this size, which is enough for matrix products at full speed.
_CPU_LANES = 64
# After each leg of this many steps, the unfinished labelings close ranks.
_LEG = 14


class Problems(NamedTuple):
    """`sign` and `cost` are `[*B, n]` and `status` is `[*B]`, with 1 for a shared axis."""

    sign: Array
    cost: Array
    status: Array


def minimise_all(task: Task, problems: Problems) -> Outcome:
    """Solve each problem, with the data and the limits of `task`."""
    shape = jnp.broadcast_shapes(
        problems.sign.shape[:-1], problems.cost.shape[:-1], problems.status.shape
    )
    outer = varying_axes(problems.cost, len(shape))
    inner = tuple(size for axis, size in enumerate(shape) if axis not in outer)
    count, lanes = math.prod(inner), newton.lanes(*task.data.x.shape)

    def with_same_cost(problems: Problems) -> Outcome:
        own = task._replace(cost=problems.cost[(0,) * len(inner)])
        if not inner:
            return _finish(own, problems.sign, problems.status, soft_margin.zero_start(own))
        signs, status = jnp.broadcast_to(problems.sign, (*inner, len(own.cost))), problems.status
        signs, status = signs.reshape(count, -1), jnp.broadcast_to(status, inner).ravel()
        start, later = jax.tree.map(lambda a: a[None], soft_margin.zero_start(own)), None
        if count >= _SHARING:
            start = _start_together(own, signs, start._replace(done=status != 0))
            later = start.done
        each = signs, status, start
        outcome = map_axes(lambda one: _finish(own, *one), each, (count,), (0,), lanes, later)
        return jax.tree.map(lambda a: a.reshape(inner + a.shape[1:]), outcome)

    return map_axes(with_same_cost, problems, shape, outer, max(lanes // count, 1))


def _finish(task: Task, sign: Array, status: Array, start: Start) -> Outcome:
    return soft_margin.minimise(task._replace(sign=sign), start, status)


def _start_together(task: Task, signs: Array, start: Start) -> Start:
    """Step with the Hessian at zero, for about as long as a Hessian of their own would take."""
    metric, (n, k) = soft_margin.first_metric(task), task.data.z.shape
    lanes = group_size(16 * n)
    lanes = min(lanes, _CPU_LANES) if jax.default_backend() == "cpu" else lanes
    # The hinge shares only its first stage, and that need not be exact.
    patience = math.ceil(1.5 * newton.shared_hessian_cost(n, k)) if task.loss.smooth else 4
    legs = min(-(-patience // _LEG), 4) if len(signs) > lanes else 1

    def one(own: tuple[Array, Start]) -> Start:
        return soft_margin.head_start(
            task._replace(sign=own[0]), metric, own[1], min(patience, _LEG)
        )

    def leg(_: Array, start: Start) -> Start:
        return map_axes(one, (signs, start), (len(signs),), (0,), lanes, start.done)

    start = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(signs), *a.shape[1:])), start)
    return lax.fori_loop(0, legs, leg, start)
