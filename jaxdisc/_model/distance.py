"""A bound on ‖w − w*‖ for a smooth loss, which holds where the gap is far too coarse to give one.

Minimised over b, the objective is strongly convex in w. Let Σαy = 0, and let each αᵢ be the slope
of the loss at a point within ηᵢ of the margin, over which range that slope changes by Δᵢ. Then

    ‖w − w*‖ ≤ ‖w − Σαyx‖ + min(Σ Δᵢ ‖xᵢ − mean‖, √(2 Σ Δᵢ ηᵢ)).

The first form bounds the gradient, and suits a strong penalty. The second bounds the gap of an
unrounded α, and suits a weak one. Neither involves the objective, which the intercept may dominate.
"""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.compensated import Sums
from jaxdisc._linalg.preconditioner import Preconditioner, Root
from jaxdisc._linalg.sampling import noise
from jaxdisc._model.curve import SLOPE_ROUNDING
from jaxdisc._model.duality_gap import vanishes, with_low_part
from jaxdisc._model.problem import Problem
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, kept_sum, norm, positive_or_one

# A margin is off by mere rounding if it is off by under this many eps of its terms.
_ROUNDING = 32
#: A plane may stand for w = 0 if its slopes are within this power of eps of that one's.
LEVEL = 0.4
# A Hessian from a sample of the rows can overstate the least curvature by this factor.
_SAMPLING = 4
# A norm is estimated from this many random vectors.
_PROBES = 4


class Sensitivity(NamedTuple):
    """How little rounding moves w where the curvature is large. It scales only those allowances.

    Attributes:
        variance: The diagonal of H⁻¹, for errors in Σαyx.
        response: The Frobenius norm of H⁻¹ZᵀD^½, for errors in the margins. Unlike H⁻¹ it is small
            even if a constant or a repeated column leaves a direction without curvature.
    """

    variance: Array
    response: Array

    @classmethod
    def unknown(cls, u: Array) -> "Sensitivity":
        """Return the bounds that hold for any Hessian."""
        return cls(xp.ones_like(u), xp.ones_like(u.ravel()[0]))

    @classmethod
    def of(cls, problem: Any, inverse: Any, e: Array, kappa: Array) -> "Sensitivity":
        """Estimate both from a Hessian near the optimum, the second by Hutchinson's probes."""
        problem = problem._replace(cost=problem.cost * kappa)

        def probe(draw: Array) -> tuple[Array, Array]:
            r = noise(xp.sqrt(problem.curvature(e)), draw)
            return problem.sums(problem.from_rivals(r))

        if isinstance(inverse, Preconditioner) and isinstance(inverse.inverse, Root):
            moves = xp.vmap(lambda draw: inverse.apply(*probe(draw))[0])(xp.arange(_PROBES))
            response = norm(moves.ravel()) / _PROBES**0.5
            variance = xp.sum(xp.square(inverse.inverse.factor), axis=1)
        else:  # A rough Hessian may miss the weakest directions, so the probe takes a whole solve.
            response = norm(problem.solve_hessian(e, inverse, *probe(xp.int32(0)))[0].ravel())
            variance = xp.ones_like(inverse.mean)
        return cls(xp.fmin(_SAMPLING * variance, 1), xp.fmin(_SAMPLING * response, 1))


def smooth_distance(
    problem: Problem,
    w: Array,
    alpha: Array,
    sums: Sums,
    e: Array,
    drift: Array,
    sensitivity: Sensitivity,
) -> Array:
    """Return the bound.

    Args:
        problem: The rows.
        w: The plane's normal.
        alpha: The multipliers.
        sums: The exact sums of w, and of α with its low part.
        e: Points at which α is about the slope, measured as `Curve` takes them.
        drift: How far each margin may be from its e.
        sensitivity: That of w to rounding.
    """
    curve, cost, kept, eps = problem.curve, problem.cost, problem.cost > 0, epsilon(w)
    size = xp.abs(alpha)
    # Each cost is a rounded product, so a slope is known no better than this.
    allowance, curvature = 2 * SLOPE_ROUNDING * eps * size, cost * curve.curvature(e)
    miss = xp.abs(alpha - cost * curve.slope(e)) - allowance
    eta = drift + eps * xp.abs(e) + xp.where(miss > 0, 2 * miss / curvature, 0)
    above, below = cost * curve.slope(e - eta) - alpha, alpha - cost * curve.slope(e + eta)
    delta = xp.where(kept, xp.maximum(above, below) + SLOPE_ROUNDING * eps * size, 0)

    mean_length = kept_sum(delta * sums.lengths, delta > 0) / positive_or_one(xp.sum(delta))
    by_gradient = 2 * xp.sum(delta) * mean_length
    eta += eps * xp.fmin(size / curvature, 1)
    by_gap = norm(xp.where(delta > 0, xp.sqrt(2 * delta) * xp.sqrt(eta), 0))
    rounding = _ROUNDING * eps * (sums.sizes + xp.abs(e) + 1)
    by_gap = by_gap * xp.where(xp.all((delta == 0) | (eta <= rounding)), sensitivity.response, 1)

    variance = sensitivity.variance
    slip = xp.sqrt(xp.minimum(xp.sum(variance), 1)) * norm(sums.rows_error * xp.sqrt(variance))
    residual = norm(w - sums.rows) + slip
    if problem.fit_intercept:  # Shrinking the heavier class would balance α exactly.
        residual += 2 * xp.abs(sums.total) / positive_or_one(xp.sum(size)) * norm(sums.spread)
    bracketed = xp.all(~kept | (xp.minimum(above, below) >= -2 * allowance))
    return xp.where(bracketed, residual + xp.fmin(by_gradient, by_gap), xp.inf)


def is_zero(problem: Problem, alpha: Array, sums: Sums) -> Array:
    """Return whether w* is 0 to rounding, given multipliers near the optimum's and their sums.

    At w = 0 each class has one slope, and that plane is the optimum if Σαyx vanishes there.
    """
    positive, cost = (problem.sign > 0) & problem.fit_intercept, problem.cost
    slopes = [xp.divide(kept_sum(alpha, a), kept_sum(cost, a)) for a in (positive, ~positive)]
    change = xp.where(cost > 0, cost * xp.where(positive, *slopes) - alpha, 0)
    near = xp.all((cost == 0) | (xp.abs(change) < epsilon(alpha) ** LEVEL * xp.abs(alpha)))
    return xp.when(near, lambda: vanishes(with_low_part(problem, sums, change)), xp.array(False))
