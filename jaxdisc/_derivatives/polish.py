"""Take a smooth loss nearer to its optimum than the tolerance asked, for its derivatives."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.preconditioner import Preconditioner
from jaxdisc._methods import nonlinear_cg, soft_margin
from jaxdisc._methods.continuation import objective
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.soft_margin import Start
from jaxdisc._methods.task import Task
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.numerics import epsilon, positive_or_one

# The tolerance is this power of eps, so that rows near a kink come to lie on their right side.
_TOLERANCE = 1.2
# Polishing may take as many steps as the solve did, and this many more.
_SPARE_STEPS = 30
# If the steps run out, the result still counts with a gap of this many eps of the objective.
_ENOUGH = 8


class Reached(NamedTuple):
    """What a solve returned. Unless it `converged`, it is left as it is."""

    plane: Hyperplane
    alpha: Array
    steps: Array
    converged: Array


def smooth_optimum(task: Task, reached: Reached) -> tuple[Iterate, Preconditioner, Array]:
    """Return the optimum, an inverse Hessian from near it, and whether polishing failed."""
    w, c = task.original.locate(reached.plane)
    u = task.data.project(w)
    budget = jnp.where(reached.converged, reached.steps + _SPARE_STEPS, 0)
    task = task._replace(rtol=jnp.full((), epsilon(c) ** _TOLERANCE, c.dtype), max_steps=budget)
    problem, softness = task.problem, task.loss.softness
    e = problem.margins(u, c) - problem.kink
    if softness is not None:
        # Near the kink the multipliers hold digits that the margins have lost.
        share = reached.alpha / positive_or_one(task.cost)
        known = jnp.where(share > 0, -softness * share, jnp.maximum(e, 0))
        e = jnp.where(reached.converged & (jnp.abs(known - e) < epsilon(e) ** 0.5), known, e)
    state, yes = soft_margin.begin(task, Start(u, c, e, jnp.int32(0))), jnp.array(True)
    state = state._replace(schedule=state.schedule._replace(later=yes))
    inverse = nonlinear_cg.preconditioner_at(problem, state.it, reached.steps, yes)
    state = soft_margin.take_steps(task, state, inverse, 2**30)
    polished = state.done | (state.gap <= _ENOUGH * epsilon(c) * objective(problem, state.it))
    return state.it, inverse, reached.converged & ~polished
