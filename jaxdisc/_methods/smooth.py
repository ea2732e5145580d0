"""The certificate of an iterate of a smooth loss."""

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.compensated import exact_sums
from jaxdisc._methods import continuation, nonlinear_cg
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._model import hinges
from jaxdisc._model.distance import is_level, smooth_distance
from jaxdisc._model.duality_gap import Certificate, balanced, certify, vanishes, with_low_part
from jaxdisc._model.problem import Task
from jaxdisc._runtime.numerics import barrier, epsilon, norm


def prove(task: Task, it: Iterate, variance: Array) -> tuple[Certificate, Iterate]:
    """Return the certificate, and the iterate with its sums and margins made exact.

    `variance` is the diagonal of the inverse Hessian in the coordinates of z, or ones.
    """
    assert it.low is not None
    data, problem, model, loss = task.data, task.problem, task.model, task.loss
    # A Newton step in the intercept balances α.
    curvature = nonlinear_cg.curvatures(model, it)
    dc = jnp.where(jnp.sum(curvature) > 0, it.imbalance / jnp.sum(curvature), 0)
    change = it.low - curvature * task.sign * dc
    scale = continuation.clearing_scale(model, it, hinges.clearance(task.rtol))
    w, alpha = barrier((scale * data.lift(it.u), balanced(problem, it.alpha + change)))
    low = (it.alpha - alpha) + change
    low = jnp.where(jnp.abs(low) <= epsilon(low) * alpha, low, 0)
    sums = exact_sums(w, data.x, task.sign * alpha, data.centre)
    refined = with_low_part(problem, sums, low)

    # The carried margins give the intercept to more digits than c holds.
    level, c = task.sign * it.c - model.curve.kink, it.c
    exact = jnp.where(task.cost > 0, task.sign * sums.scores / scale + level, it.e)
    if task.fit_intercept:
        shift = hinges.weighted_mean(task.sign * (it.e / it.kappa - exact), curvature)
        exact, c = exact + task.sign * shift, c + shift
    # Undoing the scale rounds w anew.
    errors = sums.errors + epsilon(w) * (jnp.abs(level) + jnp.where(scale > 1, sums.sizes, 0))
    e, drift = it.e + it.kappa * task.sign * dc, jnp.abs(exact - it.e) + errors
    if data.basis is not None:  # Off the span of the rows, the Hessian is the identity.
        variance = jnp.ones_like(w)
    distance = smooth_distance(problem, w / scale, alpha, refined, e, drift, variance)
    zero = vanishes(sums) & is_level(problem, alpha)

    at_centre = jnp.where(zero, c + dc, scale * c)
    if loss.softness is not None and loss.dual_limit < jnp.inf:
        at_centre += scale * hinges.midpoint_shift(model, alpha, exact, loss.softness)
    plane = problem.plane(*barrier((jnp.where(zero, 0, w), at_centre)))
    distance = jnp.where(zero, 0, distance + (scale - 1) * norm(w))
    sums = sums if task.rounded_dual else refined
    certificate = certify(problem, plane, alpha, sums, distance, task.rtol)
    return certificate, it._replace(
        c=c,
        # Support points that need clearing are nearer to the corner than their margins can show.
        e=jnp.where(scale > 1, it.e, it.kappa * exact),
        alpha=alpha,
        low=low,
        v=data.project(refined.rows),
        imbalance=refined.total if task.fit_intercept else it.imbalance,
        drift=jnp.zeros_like(it.c),
    )
