"""A bound on ‖w − w*‖ for a smooth loss, which holds where the gap is far too coarse to give one.

Minimised over b, the objective is strongly convex in w. Let Σαy = 0, and let each αᵢ be the slope
of the loss at a point within ηᵢ of the margin, over which range that slope changes by Δᵢ. Then

    ‖w − w*‖ ≤ ‖w − Σαyx‖ + min(Σ Δᵢ ‖xᵢ − mean‖, √(2 Σ Δᵢ ηᵢ)).

The first form bounds the gradient, and suits a strong penalty. The second bounds the gap of an
unrounded α, and suits a weak one. Neither involves the objective, which the intercept may dominate.
"""

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.compensated import Sums
from jaxdisc._model.curve import SLOPE_ROUNDING, Curve
from jaxdisc._model.duality_gap import Problem
from jaxdisc._runtime.numerics import epsilon, kept_sum, norm, positive_or_one

# A margin is off by mere rounding if it is off by under this many eps of its terms.
_ROUNDING = 32
# Slopes agree to rounding if they differ by under this many eps.
_AGREEMENT = 16
# A Hessian from a sample of the rows can overstate the least curvature by this factor.
_SAMPLING = 4


def smooth_distance(
    problem: Problem, w: Array, alpha: Array, sums: Sums, e: Array, drift: Array, variance: Array
) -> Array:
    """Return the bound.

    Args:
        problem: The rows.
        w: The plane's normal.
        alpha: The multipliers.
        sums: The exact sums of w, and of α with its low part.
        e: Points at which α is about the slope, measured as `Curve` takes them.
        drift: How far each margin may be from its e.
        variance: The diagonal of the inverse Hessian near the optimum, or ones. It enters only
            the allowance for rounding, which moves w less where the curvature is large.
    """
    curve, cost, kept, eps = Curve(problem.loss), problem.cost, problem.cost > 0, epsilon(w)
    # Each cost is a rounded product, so a slope is known no better than this.
    allowance, curvature = 2 * SLOPE_ROUNDING * eps * alpha, cost * curve.bend(e)
    miss = jnp.abs(alpha - cost * curve.pull(e)) - allowance
    eta = drift + eps * jnp.abs(e) + jnp.where(miss > 0, 2 * miss / curvature, 0)
    above, below = cost * curve.pull(e - eta) - alpha, alpha - cost * curve.pull(e + eta)
    delta = jnp.where(kept, jnp.maximum(above, below) + SLOPE_ROUNDING * eps * alpha, 0)

    mean_length = kept_sum(delta * sums.lengths, delta > 0) / positive_or_one(jnp.sum(delta))
    by_gradient = 2 * jnp.sum(delta) * mean_length
    eta += eps * jnp.fmin(alpha / curvature, 1)
    by_gap = norm(jnp.where(delta > 0, jnp.sqrt(2 * delta) * jnp.sqrt(eta), 0))
    rounding = _ROUNDING * eps * (sums.sizes + jnp.abs(e) + 1)
    damping = jnp.sqrt(jnp.fmin(_SAMPLING * jnp.sum(variance), 1))
    by_gap *= jnp.where(jnp.all((delta == 0) | (eta <= rounding)), damping, 1)

    residual = norm(w - sums.rows) + damping * norm(
        sums.rows_error * jnp.sqrt(jnp.fmin(_SAMPLING * variance, 1))
    )
    if problem.fit_intercept:  # Shrinking the heavier class would balance α exactly.
        residual += 2 * jnp.abs(sums.total) / positive_or_one(jnp.sum(alpha)) * norm(sums.spread)
    bracketed = jnp.all(~kept | (jnp.minimum(above, below) >= -2 * allowance))
    return jnp.where(bracketed, residual + jnp.fmin(by_gradient, by_gap), jnp.inf)


def is_level(problem: Problem, alpha: Array) -> Array:
    """Return whether each class has one slope, to rounding, as it has at a plane with w = 0."""
    positive, cost = (problem.sign > 0) & problem.fit_intercept, problem.cost
    slopes = [kept_sum(alpha, rows) / kept_sum(cost, rows) for rows in (positive, ~positive)]
    miss = jnp.abs(alpha - cost * jnp.where(positive, *slopes))
    return jnp.all((cost == 0) | (miss < _AGREEMENT * epsilon(alpha) * alpha))
