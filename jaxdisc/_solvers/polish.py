"""Take a solution nearer to the optimum than its tolerance asked, so that derivatives are right.

A gap bounds the objective. The plane, and which rows are support points, settle later.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._exact import score_at
from jaxdisc._numerics import epsilon, matmul, positive_or_one
from jaxdisc._plane import Hyperplane
from jaxdisc._solvers import corner, newton, soft_margin
from jaxdisc._solvers.newton import Iterate, Metric
from jaxdisc._solvers.soft_margin import Progress, Start, Task

# Polishing takes half as many steps as the solve did, or this many if that is more.
_FEWEST_STEPS = 10


class Reached(NamedTuple):
    """What a solve returned. Unless it `converged`, it is left as it is."""

    plane: Hyperplane
    alpha: Array
    steps: Array
    converged: Array


def _tightened(task: Task, reached: Reached) -> tuple[Task, Array, Array, Array]:
    """Return the task of polishing, and the plane in the coordinates of z with its margins."""
    data, w = task.data, reached.plane.w
    budget = jnp.where(reached.converged, jnp.maximum(reached.steps // 2, _FEWEST_STEPS), 0)
    task = task._replace(rtol=jnp.full_like(w[0], max(8 * epsilon(w), 1e-11)), max_steps=budget)
    u, c = w if data.span is None else matmul(w, data.span), score_at(reached.plane, data.centre)
    return task, u, c, task.model.margins(u, c)


def smooth_optimum(task: Task, reached: Reached) -> tuple[Iterate, Metric]:
    """Return the optimum of a smooth loss, and an inverse Hessian from near it."""
    task, u, c, m = _tightened(task, reached)
    model, softness = task.model, task.loss.softness
    e = m - model.curve.knee
    if softness is not None:
        # Near the corner the multipliers hold digits that the margins have lost.
        share = reached.alpha / positive_or_one(task.cost)
        known = jnp.where(share > 0, -softness * share, jnp.maximum(e, 0))
        e = jnp.where(reached.converged & (share < 0.5), known, e)
    state = soft_margin.begin(task, Start(u, c, e, jnp.int32(0), jnp.array(False)))
    it = newton.refreshed(model, state.it)
    metric = newton.metric_at(model, it, reached.steps, jnp.array(True))
    state = state._replace(it=it, eased=jnp.array(True))
    return soft_margin.take_steps(task, state, metric, 2**30).it, metric


def hinge_optimum(task: Task, reached: Reached) -> Iterate:
    """Return an iterate near the optimum of the hinge, whose `excess` is m − 1 itself."""
    task, u, c, m = _tightened(task, reached)
    state = soft_margin.begin(task, Start(u, c, m, jnp.int32(0), jnp.array(False)))
    share = jnp.clip(reached.alpha / positive_or_one(task.cost), jnp.finfo(m.dtype).tiny, 1)
    e = jnp.log(jnp.maximum(1 - share, epsilon(m))) - jnp.log(share)
    # Resume with the κ at which the next stage moves the undecided rows' e by about 1.
    undecided = reached.alpha * (1 - share)
    miss = jnp.sum(undecided * jnp.abs(m - 1)) / positive_or_one(jnp.sum(undecided))
    it = state.it._replace(e=e, alpha=reached.alpha, kappa=1 / jnp.clip(3 * miss, 1e-6, 1))
    state = state._replace(it=it, over=jnp.array(True))

    def going(state: Progress) -> Array:
        return soft_margin.is_going(task, state)

    it = lax.while_loop(going, lambda state: soft_margin.cycle(task, state), state).it
    assert it.excess is not None
    return it._replace(excess=it.excess + corner.clearance(task.rtol))
