"""Take an elastic net nearer to its optimum than the tolerance asked, for its derivatives."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc._methods import proximal_newton
from jaxdisc._methods.proximal_newton import Descent, Limits
from jaxdisc._methods.task import Task
from jaxdisc._model.elastic_net import ElasticNet
from jaxdisc._model.quadratic import Quadratic, widest_gram
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.control_flow import while_loop
from jaxdisc._runtime.numerics import epsilon, norm

# The tolerance is this power of eps, so that rows near a kink come to lie on their right side.
_TOLERANCE = 1.2
# Polishing may take as many steps as the solve did, and this many more.
_SPARE_STEPS = 30
# If the steps run out, the result still counts if the last step is this power of eps, against w.
_SHORT_STEP = 0.4
# Each of those steps cuts its subproblem's subgradient to this share.
_FORCING = 0.01


class Reached(NamedTuple):
    """What a solve returned. Unless it `converged`, it is left as it is."""

    plane: Hyperplane
    steps: Array
    converged: Array


def sparse_optimum(
    task: Task, reached: Reached
) -> tuple[proximal_newton.ProximalIterate, Quadratic, Array]:
    """Return the optimum, a Hessian that can be cut to its support, and whether that failed."""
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
