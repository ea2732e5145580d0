"""The duality gap of a plane and its multipliers, on the caller's own rows."""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.compensated import Sums, plane_scores
from jaxdisc._linalg.double_word import exact_sum
from jaxdisc._model.problem import Problem
from jaxdisc._model.pursuit import pursue
from jaxdisc._model.softmax import Softmax
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, norm, positive_or_one

# Sums of many terms are taken to be right to this many eps.
_ROUNDING = 4
# Σαyx is 0 to rounding if each feature's sum is under this many eps of its terms.
_VANISHING = 8
# The last digits of α are left alone while w − Σαyx takes at most this share of the tolerance.
_RESIDUAL_SHARE = 0.87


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
        ratio = xp.where(self.gap == 0, 0, self.gap / self.objective)
        return xp.where(ratio >= 0, xp.maximum(ratio, self.error * self.error), xp.inf)


def balanced(problem: Problem, alpha: Array) -> Array:
    """Return α within its bounds, with the heavier class shrunk until Σαy = 0 to rounding."""
    if problem.curve.is_quadratic:  # There are no bounds, so all rows can shift.
        shift = exact_sum(problem.sign * alpha) / positive_or_one(xp.sum(problem.cost))
        return alpha - int(problem.fit_intercept) * shift * problem.sign * problem.cost
    alpha = xp.clip(alpha, 0, problem.curve.limit(problem.cost))
    if not problem.fit_intercept:
        return alpha
    imbalance, total = exact_sum(problem.sign * alpha), xp.sum(alpha)
    excess = 2 * xp.abs(imbalance) / positive_or_one(total + xp.abs(imbalance))
    heavy = (problem.sign * imbalance > 0) & (excess > 2 * _ROUNDING * epsilon(alpha))
    return xp.where(heavy, alpha * xp.maximum(1 - excess, 0), alpha)


def with_low_part(problem: Problem, sums: Sums, low: Array) -> Sums:
    """Return the sums of `α + low`, given those of α. `low` is too small to need exact sums."""
    r = problem.sign * low
    rows = xp.only_if(
        xp.any(low != 0), lambda: sums.rows + problem.design.rmatvec(r), lambda: sums.rows
    )
    return sums._replace(rows=rows, total=sums.total + xp.sum(r))


def vanishes(sums: Sums) -> Array:
    """Return whether rounding x could make Σαyx exactly 0."""
    small = xp.abs(sums.rows) <= _VANISHING * epsilon(sums.rows) * sums.spread
    # A constant feature's sum is 0, whatever rounding a plain correction has added to it.
    return xp.all((small | (sums.spread == 0)) & xp.isfinite(sums.spread))


def fenchel_young(problem: Problem | Softmax, m: Array, alpha: Array) -> Array:
    """Return the loss's part of the gap, `Σ c (φ(m) + u m − ψ(u))` for u = α / c."""
    u = xp.divide(alpha, xp.broadcast_to_rank(positive_or_one(problem.cost), alpha.ndim))
    if isinstance(problem, Softmax):
        rivals = xp.where(problem.truth, 0, -u)
        wrong = xp.minimum(xp.sum(rivals, axis=0), 1)
        log = xp.log(positive_or_one(rivals))
        rest = xp.sum(rivals * (problem.leads(m) + log), axis=0)
        rest = rest + (1 - wrong) * xp.log1p(-xp.where(wrong < 1, wrong, 0))
    else:
        u = xp.minimum(u, problem.curve.loss.dual_limit)
        rest = u * m - problem.curve.conjugate(u)
    return xp.maximum(problem.total(problem.cost * (problem.losses(m - problem.kink) + rest)), 0)


def certify(
    problem: Problem, plane: Hyperplane, alpha: Array, sums: Sums, distance: Array, rtol: Array
) -> Certificate:
    """Return the certificate, given the exact sums and any bound on `‖w − w*‖`.

    If the last digits of α are what keeps the gap above `rtol`, they are chosen anew.
    """
    # With v = Σαyx over centred rows and f̄ the score at their mean, P − D is
    #   Σ c (φ(m) + u m − ψ(u)) + ½‖w − v‖² − f̄ Σαy,   u = α / c,
    # whose first two parts are sums of terms ≥ 0, so that nothing large cancels.
    design, sign, cost, curve, fit_intercept, _ = problem
    kept, (scores, errors) = cost > 0, plane_scores(plane, design.offset, sums)
    m = xp.where(kept, sign * scores, 1)
    value, square = curve.value(m - curve.kink), exact_sum(plane.w * plane.w)
    objective = square / 2 + problem.total(cost * value)
    # A large C multiplies whatever error the margins still have. A convex loss rises over that
    # range by no more than its slope at the far end.
    far = -xp.abs(m - curve.kink) if curve.is_quadratic else m - curve.kink
    rise = curve.slope(far - errors) * errors
    rounding = problem.total(cost * rise) + 2 * epsilon(m) * objective

    share = xp.divide(kept.astype(m.dtype), positive_or_one(xp.sum(kept.astype(m.dtype))))
    mean = design.centred(share).offset - design.offset if fit_intercept else 0 * plane.w
    # A multiplier on a bound says what kind of row it has, so it stays there. Others stay inside.
    room = xp.minimum(xp.abs(alpha), curve.limit(cost) - alpha) / 2
    hopeful = distance * distance <= rtol * square
    enough = xp.where(hopeful, xp.sqrt(_RESIDUAL_SHARE * rtol * 2 * objective), xp.inf)
    limits = alpha - room, alpha + room
    alpha, sums = pursue(design, sign, alpha, limits, sums, mean, plane.w, enough)

    gap = fenchel_young(problem, m, alpha)
    residual = xp.abs(plane.w - (sums.rows - sums.total * mean)) + sums.rows_error
    gap = (
        gap + exact_sum(residual * residual) / 2 + rounding + problem.total(xp.abs(alpha) * errors)
    )
    if fit_intercept:
        gap = gap + xp.abs(sums.total * problem.total(share * sign * m))
    gap = xp.where(gap >= 0, gap, xp.inf)

    error = relative_error(plane.w, distance, gap)
    return Certificate(plane, alpha, objective, rounding, gap, error, xp.int32(0))


def relative_error(w: Array, distance: Array, gap: Array) -> Array:
    """Return a bound on `‖w − w*‖ / ‖w*‖`, given one on `‖w − w*‖` and the gap."""
    # P is strongly convex in w, so the gap gives a bound on w as well.
    distance = xp.fmin(distance, xp.sqrt(2 * gap))
    length = norm(w.ravel()) - distance
    return xp.where(distance == 0, 0, xp.where(length > 0, distance / length, xp.inf))
