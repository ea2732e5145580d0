"""What the hinge losses have in common: the kink at m = 1, and bounds on the multipliers.

At the optimum of the hinge a row is free (m = 1 and 0 < α < cost), at its bound (α = cost) or
inactive (α = 0). The free rows are the support points that fix the plane.
"""

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.compensated import exact_sum
from jaxdisc._methods.nonlinear_cg import Model
from jaxdisc._runtime.numerics import epsilon, positive_or_one

# A loose tolerance needs no wider a clearance than this one, and w would be that much too long.
_WIDEST_CLEARANCE = 1e-4


def base_intercept(model: Model) -> Array:
    """Return the b that is best at w = 0: the label of the heavier class.

    The hinge's intercept is measured from it. With a strong penalty that class has margins within
    1e-10 of 1, say, and which of its rows support the plane lies in those digits.
    """
    if not model.fit_intercept:
        return jnp.zeros_like(model.penalty)
    return jnp.where(jnp.sum(model.sign * model.cost) < 0, -1, jnp.ones_like(model.penalty))


def excess_of(model: Model, scores: Array, c: Array) -> Array:
    """Return m − 1, given `z·u` and the intercept as it is measured from its base."""
    excess = model.sign * (scores + c) + (model.sign * base_intercept(model) - 1)
    return jnp.where(model.cost > 0, excess, 0)


def weighted_mean(values: Array, weight: Array) -> Array:
    """Return the mean of the values that have weight, or 0 if none has."""
    share = weight / positive_or_one(jnp.sum(weight))
    return jnp.sum(jnp.where(share > 0, share * values, 0))


def score_scale(scores: Array, alpha: Array) -> Array:
    """Return the size of the differences between margins that matter: 1, unless w is small."""
    return jnp.minimum(weighted_mean(jnp.abs(scores), alpha), 1)


def units(alpha: Array, cost: Array) -> Array:
    """Return the size to measure each multiplier against. A large C leaves α far below its cost."""
    return positive_or_one(jnp.minimum(cost, positive_or_one(weighted_mean(alpha, alpha))))


def freedom(alpha: Array, cost: Array) -> Array:
    """Return how far each multiplier is from its nearer bound, between 0 and 1."""
    return jnp.clip(jnp.minimum(alpha, cost - alpha) / units(alpha, cost), 0, 1)


def clearance(rtol: Array) -> Array:
    """Return how far beyond 1 to put support points, since C multiplies any shortfall."""
    return jnp.maximum(jnp.minimum(rtol, _WIDEST_CLEARANCE) / 8, 2 * epsilon(rtol))


def rounding_imbalance(model: Model, bound: Array) -> tuple[Array, Array]:
    """Return Σ cost·y over the rows at their bound, and whether that is 0 to rounding."""
    cost = jnp.where(bound, model.cost, 0)
    imbalance = exact_sum(model.sign * cost)
    return imbalance, (jnp.abs(imbalance) <= 2 * epsilon(cost) * jnp.sum(cost)) & jnp.any(bound)


def shift_limits(model: Model, bound: Array, excess: Array) -> tuple[Array, Array]:
    """Return for each row the least and the greatest shift of b that keep it on its side."""
    kept, shift, above = model.cost > 0, -model.sign * excess, bound == (model.sign > 0)
    return jnp.where(kept & ~above, shift, -jnp.inf), jnp.where(kept & above, shift, jnp.inf)


def midpoint_shift(model: Model, alpha: Array, excess: Array, softness: float) -> Array:
    """Return the shift of b to the middle of its optimal interval, or 0 if b is unique."""
    # P is flat in b for as long as the rows at their bound balance and no row is on the kink.
    bound = alpha > model.cost / 2
    lows, highs = shift_limits(model, bound, jnp.where(bound, excess + softness, excess))
    low, high = jnp.max(lows), jnp.min(highs)
    flat = rounding_imbalance(model, bound)[1] & (low < high) & model.fit_intercept
    return jnp.where(flat, (low + high) / 2, 0)


def interval_ends(model: Model, bound: Array, excess: Array) -> Array:
    """Return ½ for each of the two rows that end the optimal interval of b, and 0 for others."""
    lows, highs = shift_limits(model, bound, excess)
    rows = jnp.arange(len(excess), dtype=jnp.argmax(lows).dtype)
    ends = ((rows == jnp.argmax(lows)) | (rows == jnp.argmin(highs))) & model.fit_intercept
    return jnp.where(ends, 0.5, jnp.zeros_like(excess))
