"""The duality gap of a plane and its multipliers, on the caller's own rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.compensated import Sums, exact_sum, plane_scores, score_at
from jaxdisc._model.pursuit import pursue
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.numerics import epsilon, kept_sum, norm, positive_or_one
from jaxdisc._runtime.products import row_sum
from jaxdisc.losses import Loss

# Sums of many terms are taken to be right to this many eps.
_ROUNDING = 4
# Σαyx is 0 to rounding if each feature's sum is under this many eps of its terms.
_VANISHING = 8
# The last digits of α are left alone while w − Σαyx takes at most this share of the tolerance.
_RESIDUAL_SHARE = 0.72


class Problem(NamedTuple):
    """Finite rows and a point near their middle, labels as ±1, and `cost = C·s` for each row."""

    x: Array
    centre: Array
    sign: Array
    cost: Array
    loss: Loss
    fit_intercept: bool

    def plane(self, w: Array, at_centre: Array) -> Hyperplane:
        """Return the plane with this score at the centre."""
        return Hyperplane(w, -score_at(Hyperplane(w, -at_centre), self.centre))


class Certificate(NamedTuple):
    """A plane and multipliers, with what they prove.

    Attributes:
        rounding: How far the objective may be off.
        gap: A bound on the objective's excess over the optimum.
        error: A bound on `‖w − w*‖ / ‖w*‖`.
        violations: How many conditions on the hinge's support points fail by more than rounding.
    """

    plane: Hyperplane
    alpha: Array
    objective: Array
    rounding: Array
    gap: Array
    error: Array
    violations: Array

    def shortfall(self) -> Array:
        """Return the least `rtol` that the certificate meets."""
        ratio = jnp.where(self.gap == 0, 0, self.gap / self.objective)
        return jnp.where(ratio >= 0, jnp.maximum(ratio, self.error * self.error), jnp.inf)


def balanced(problem: Problem, alpha: Array) -> Array:
    """Return α within its bounds, with the heavier class shrunk until Σαy = 0 to rounding."""
    limit = jnp.where(problem.cost > 0, problem.cost * problem.loss.dual_limit, 0)
    alpha = jnp.clip(alpha, 0, limit)
    if not problem.fit_intercept:
        return alpha
    imbalance, total = exact_sum(problem.sign * alpha), jnp.sum(alpha)
    excess = 2 * jnp.abs(imbalance) / positive_or_one(total + jnp.abs(imbalance))
    heavy = (problem.sign * imbalance > 0) & (excess > 2 * _ROUNDING * epsilon(alpha))
    return jnp.where(heavy, alpha * jnp.maximum(1 - excess, 0), alpha)


def with_low_part(problem: Problem, sums: Sums, low: Array) -> Sums:
    """Return the sums of `α + low`, given those of α. `low` is too small to need exact sums."""
    r = problem.sign * low
    total = jnp.sum(r)
    rows = row_sum(r, problem.x) - total * problem.centre
    return sums._replace(rows=sums.rows + rows, total=sums.total + total)


def vanishes(sums: Sums) -> Array:
    """Return whether rounding x could make Σαyx exactly 0."""
    small = jnp.abs(sums.rows) <= _VANISHING * epsilon(sums.rows) * sums.spread
    return jnp.all(small & jnp.isfinite(sums.spread))


def certify(
    problem: Problem, plane: Hyperplane, alpha: Array, sums: Sums, distance: Array, rtol: Array
) -> Certificate:
    """Return the certificate, given the exact sums and any bound on `‖w − w*‖`.

    If the last digits of α are what keeps the gap above `rtol`, they are chosen anew.
    """
    # With v = Σαyx over centred rows and f̄ the score at their mean, P − D is
    #   Σ c (φ(m) + u m − ψ(u)) + ½‖w − v‖² − f̄ Σαy,   u = α / c,
    # whose first two parts are sums of terms ≥ 0, so that nothing large cancels.
    x, centre, sign, cost, loss, fit_intercept = problem
    assert loss.conjugate is not None
    kept, (scores, errors) = cost > 0, plane_scores(plane, centre, sums)
    m = jnp.where(kept, sign * scores, 1)
    value = loss.value(m)
    objective = exact_sum(plane.w * plane.w) / 2 + kept_sum(cost * value, kept)
    # A large C multiplies whatever error the margins still have. A convex loss rises over that
    # range by no more than its slope at the far end.
    rise = jax.jvp(loss.value, (m - errors,), (-errors,))[1]
    rounding = kept_sum(cost * rise, kept) + 2 * epsilon(m) * objective

    share = kept.astype(x.dtype) / positive_or_one(jnp.sum(kept.astype(x.dtype)))
    mean = row_sum(share, x) - centre if fit_intercept else jnp.zeros_like(centre)
    # A multiplier on a bound says what kind of row it has, so it stays there.
    limit = jnp.where(kept, cost * loss.dual_limit, 0)
    inside = (alpha > 0) & (alpha < limit)
    limits = (
        jnp.where(inside, alpha / 2, alpha),
        jnp.where(inside, (alpha + jnp.minimum(limit, 3 * alpha)) / 2, alpha),
    )
    hopeful = distance * distance <= rtol * exact_sum(plane.w * plane.w)
    enough = jnp.where(hopeful, jnp.sqrt(_RESIDUAL_SHARE * rtol * 2 * objective), jnp.inf)
    alpha, sums = pursue(x, centre, sign, alpha, limits, sums, mean, plane.w, enough)

    u = jnp.minimum(alpha / positive_or_one(cost), loss.dual_limit)
    gap = jnp.maximum(kept_sum(cost * (value + (u * m - loss.conjugate(u))), kept), 0)
    residual = jnp.abs(plane.w - (sums.rows - sums.total * mean)) + sums.rows_error
    gap += exact_sum(residual * residual) / 2 + rounding + kept_sum(alpha * errors, kept)
    if fit_intercept:
        gap += jnp.abs(sums.total * kept_sum(share * sign * m, kept))
    gap = jnp.where(gap >= 0, gap, jnp.inf)

    # P is strongly convex in w, so the gap gives a bound on w as well.
    distance = jnp.fmin(distance, jnp.sqrt(2 * gap))
    length = norm(plane.w) - distance
    error = jnp.where(distance == 0, 0, jnp.where(length > 0, distance / length, jnp.inf))
    return Certificate(plane, alpha, objective, rounding, gap, error, jnp.int32(0))
