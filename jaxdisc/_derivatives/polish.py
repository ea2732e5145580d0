"""Take a smooth loss nearer to its optimum than the tolerance asked, for its derivatives."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.preconditioner import Preconditioner
from jaxdisc._methods import nonlinear_cg, proximal_newton, soft_margin
from jaxdisc._methods.continuation import objective
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.proximal_newton import Descent, Limits
from jaxdisc._methods.soft_margin import Start
from jaxdisc._methods.task import Task
from jaxdisc._model.elastic_net import ElasticNet
from jaxdisc._model.quadratic import Quadratic, widest_gram
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.control_flow import while_loop
from jaxdisc._runtime.numerics import epsilon, norm, positive_or_one

# The tolerance is this power of eps, so that rows near a kink come to lie on their right side.
_TOLERANCE = 1.2
# Polishing may take as many steps as the solve did, and this many more.
_SPARE_STEPS = 30
# If the steps run out, the result still counts with a gap of this many eps of the objective.
_ENOUGH = 8
# With an L1 penalty it still counts if the last step is this power of eps, against w.
_SHORT_STEP = 0.4
# Each of those steps cuts its subproblem's subgradient to this share.
_FORCING = 0.01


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


def sparse_optimum(
    task: Task, reached: Reached
) -> tuple[proximal_newton.ProximalIterate, Quadratic, Array]:
    """Return the same under an elastic net, with a Hessian that can be cut down to the support."""
    problem = task.original
    u, c = problem.locate(reached.plane)
    it = proximal_newton.iterate_at(problem, u, c, problem.margins(u, c) - problem.kink)
    eps = epsilon(u)
    penalty = ElasticNet(jnp.broadcast_to(task.l1_ratio, u.shape), 1 - task.l1_ratio)
    budget = jnp.where(reached.converged, reached.steps + _SPARE_STEPS, 0)

    def is_within(power: float, descent: Descent) -> Array:
        # The slope speaks for the intercept, which may be all that moves.
        flat = -descent.slope <= eps ** (2 * power) * problem.loss(descent.it.e)
        return flat & (descent.length <= eps**power * norm(descent.it.u.ravel()))

    forcing, is_done = jnp.array(_FORCING, u.dtype), functools.partial(is_within, _TOLERANCE / 2)
    limits = Limits(forcing, jnp.array(True), jnp.zeros_like(u), budget, is_done)

    def advance(state: tuple[Descent, Array]) -> tuple[Descent, Array]:
        old, new = state[0], proximal_newton.cycle(problem, penalty, state[0], limits)
        # Only a cycle's first step has looked at every feature.
        done = limits.is_done(new) & (new.steps == old.steps + 1)
        settled = is_within(_SHORT_STEP, new) & is_within(_SHORT_STEP, old)
        return new, ~done & ~settled & (new.steps < budget)

    end = while_loop(lambda state: state[1], advance, (Descent.at(it), reached.converged))[0]
    factored = task.size.d <= widest_gram(task.size)
    hessian = Quadratic.at(problem, end.it.e, end.it.leverage, end.steps, factored)
    return end.it, hessian, reached.converged & ~is_within(_SHORT_STEP, end)
