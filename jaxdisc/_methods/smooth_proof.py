"""The certificate of an iterate of a smooth loss."""

from jax import Array

from jaxdisc._linalg.compensated import exact_sums
from jaxdisc._methods import continuation, nonlinear_cg
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.distance import Sensitivity, is_zero, smooth_distance
from jaxdisc._model.duality_gap import Certificate, balanced, certify, with_low_part
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, norm, weighted_mean


def prove(
    task: Task, it: Iterate, sensitivity: Sensitivity, round_: Array
) -> tuple[Certificate, Iterate]:
    """Return the certificate, and the iterate with its sums and margins made exact."""
    assert it.low is not None
    data, original, problem, loss = task.data, task.original, task.problem, task.loss
    # A Newton step in the intercept balances α.
    curvature = nonlinear_cg.curvatures(problem, it)
    dc = xp.where(xp.sum(curvature) > 0, it.imbalance / xp.sum(curvature), 0)
    change = it.low - curvature * task.sign * dc
    scale = continuation.clearing_scale(problem, it, hinges.clearance(task.rtol))
    w, alpha = xp.barrier((scale * data.lift(it.u), balanced(original, it.alpha + change)))
    low = (it.alpha - alpha) + change
    low = xp.where(xp.abs(low) <= epsilon(low) * xp.abs(alpha), low, 0)
    sums = exact_sums(data.original, w, task.sign * alpha, round_ > 0)
    refined = with_low_part(original, sums, low)

    # The carried margins give the intercept to more digits than c holds.
    level, c = task.sign * it.c - problem.curve.kink, it.c
    exact = xp.where(task.cost > 0, task.sign * xp.divide(sums.scores, scale) + level, it.e)
    if task.fit_intercept:
        shift = weighted_mean(task.sign * (xp.divide(it.e, it.kappa) - exact), curvature)
        exact, c = exact + task.sign * shift, c + shift
    # Undoing the scale rounds w anew.
    errors = sums.errors + epsilon(w) * (xp.abs(level) + xp.where(scale > 1, sums.sizes, 0))
    e, drift = it.e + it.kappa * task.sign * dc, xp.abs(exact - it.e) + errors
    if data.basis is not None:  # Off the span of the rows, the Hessian is the identity.
        sensitivity = sensitivity._replace(variance=xp.ones_like(w))
    distance = smooth_distance(original, xp.divide(w, scale), alpha, refined, e, drift, sensitivity)
    zero = is_zero(original, alpha, sums)

    mean_score = weighted_mean(sums.scores, curvature) * int(task.fit_intercept)
    at_centre = xp.where(zero, c + dc + mean_score, scale * c)
    if loss.softness is not None and loss.dual_limit < xp.inf:
        at_centre = at_centre + scale * hinges.midpoint_shift(problem, alpha, exact, loss.softness)
    plane = original.plane(*xp.barrier((xp.where(zero, 0, w), at_centre)))
    distance = xp.where(zero, 0, distance + (scale - 1) * norm(w))
    sums = sums if task.rounded_dual else refined
    certificate = certify(original, plane, alpha, sums, distance, task.rtol)
    return certificate, it._replace(
        c=c,
        # Support points that need clearing are nearer to the kink than their margins can show.
        e=xp.where(scale > 1, it.e, it.kappa * exact),
        alpha=alpha,
        low=low,
        v=data.project_near(refined.rows, it.u),
        imbalance=refined.total if task.fit_intercept else it.imbalance,
        drift=xp.zeros_like(it.c),
    )
