"""What the hinge losses have in common: the kink at m = 1, and bounds on the multipliers.

At the optimum of the hinge a row is free (m = 1 and 0 < α < cost), at its bound (α = cost) or
inactive (α = 0). The free rows are the support points that fix the plane.
"""

from jax import Array

from jaxdisc._linalg.double_word import exact_sum
from jaxdisc._model.problem import Problem
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, positive_or_one, weighted_mean

#: A margin or a sum is off by mere rounding if it is off by under this many eps of its terms.
ROUNDING = 16
# A loose tolerance needs no wider a clearance than this one, and w would be that much too long.
_WIDEST_CLEARANCE = 1e-4


def base_intercept(problem: Problem) -> Array:
    """Return the b that is best at w = 0: the label of the heavier class.

    The hinge's intercept is measured from it. With a strong penalty that class has margins within
    1e-10 of 1, say, and which of its rows support the plane lies in those digits.
    """
    if not problem.fit_intercept:
        return xp.zeros_like(problem.sign[0])
    return xp.where(xp.sum(problem.sign * problem.cost) < 0, -1, xp.ones_like(problem.sign[0]))


def excess_of(problem: Problem, scores: Array, c: Array) -> Array:
    """Return m − 1, given `z·u` and the intercept as it is measured from its base."""
    excess = problem.sign * (scores + c) + (problem.sign * base_intercept(problem) - 1)
    return xp.where(problem.cost > 0, excess, 0)


def score_scale(scores: Array, alpha: Array) -> Array:
    """Return the size of the differences between margins that matter: 1, unless w is small."""
    return xp.minimum(weighted_mean(xp.abs(scores), alpha), 1)


def tolerance(sizes: Array, c: Array, alpha: Array) -> Array:
    """Return how far from 1 each margin may be and still count as 1."""
    size = sizes + xp.abs(c) + score_scale(sizes, alpha)
    return xp.maximum(ROUNDING * epsilon(size) * size, xp.finfo(size.dtype).tiny)


def units(alpha: Array, cost: Array) -> Array:
    """Return the size to measure each multiplier against. A large C leaves α far below its cost."""
    return positive_or_one(xp.minimum(cost, positive_or_one(weighted_mean(alpha, alpha))))


def freedom(alpha: Array, cost: Array) -> Array:
    """Return how far each multiplier is from its nearer bound, between 0 and 1."""
    return xp.clip(xp.minimum(alpha, cost - alpha) / units(alpha, cost), 0, 1)


def fenchel_young(problem: Problem, alpha: Array, excess: Array) -> Array:
    """Return each row's part of the hinge's gap."""
    return xp.where(excess > 0, alpha, alpha - problem.cost) * excess


def at_zero(problem: Problem, alpha: Array) -> tuple[Array, Array]:
    """Return m − 1 for the best plane with w = 0, and whether α is complementary to it."""
    excess = excess_of(problem, xp.zeros_like(alpha), xp.zeros_like(alpha[0]))
    slack = xp.sum(fenchel_young(problem, alpha, excess))
    return excess, slack <= ROUNDING * epsilon(alpha) * xp.sum(alpha)


def clearance(rtol: Array) -> Array:
    """Return how far beyond 1 to put support points, since C multiplies any shortfall."""
    return xp.maximum(xp.minimum(rtol, _WIDEST_CLEARANCE) / 8, 2 * epsilon(rtol))


def rounding_imbalance(problem: Problem, bound: Array) -> tuple[Array, Array]:
    """Return Σ cost·y over the rows at their bound, and whether that is 0 to rounding."""
    cost = xp.where(bound, problem.cost, 0)
    imbalance = exact_sum(problem.sign * cost)
    return imbalance, (xp.abs(imbalance) <= 2 * epsilon(cost) * xp.sum(cost)) & xp.any(bound)


def shift_limits(problem: Problem, bound: Array, excess: Array) -> tuple[Array, Array]:
    """Return for each row the least and the greatest shift of b that keep it on its side."""
    kept, shift, above = problem.cost > 0, -problem.sign * excess, bound == (problem.sign > 0)
    return xp.where(kept & ~above, shift, -xp.inf), xp.where(kept & above, shift, xp.inf)


def midpoint_shift(problem: Problem, alpha: Array, excess: Array, softness: float) -> Array:
    """Return the shift of b to the middle of its optimal interval, or 0 if b is unique."""
    # P is flat in b for as long as the rows at their bound balance and no row is on the kink.
    bound = alpha > problem.cost / 2
    lows, highs = shift_limits(problem, bound, xp.where(bound, excess + softness, excess))
    low, high = xp.max(lows), xp.min(highs)
    flat = rounding_imbalance(problem, bound)[1] & (low < high) & problem.fit_intercept
    return xp.where(flat, (low + high) / 2, 0)


def interval_ends(problem: Problem, bound: Array, excess: Array) -> Array:
    """Return ½ for each of the two rows that end the optimal interval of b, and 0 for others."""
    lows, highs = shift_limits(problem, bound, excess)
    ends = (at_greatest(lows) | at_greatest(-highs)) & problem.fit_intercept
    return xp.where(ends, 0.5, xp.zeros_like(excess))
