"""What a plane and its multipliers prove: the duality gap, and the distance to the optimal w.

Any feasible α bounds the optimum from below by D(α) = Σ costᵢ ψ(αᵢ/costᵢ) − R*(v), where
v = Σαᵢyᵢzᵢ and R* is the penalty's conjugate, ½‖v‖² for the usual one. Feasible means within ψ's
domain, with |v| ≤ l1 in every feature that has no L2 penalty. The gap is P of the plane as the user
gets it, less D of the multipliers before they are rounded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, positive_or_one
from jaxdisc._solvers import intervals, rounding
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.problem import (
    Point,
    Problem,
    excess_at,
    fenchel_young,
    loss_term,
    null_plane,
    objective,
    soft_threshold,
    stationarity,
)
from jaxdisc._solvers.rounding import Goal, Rounded

# Rounding allowances, in eps of Σ|terms|: for v, keyed by its itemsize, and for a score.
_ULPS, _SCORE_ULPS = {4: 4, 8: 64}, 2
# w* is 0 if v is under this many of x's eps of its terms, and under this share of their spread.
_LEVEL_ULPS, _LEVEL_SHARE = 16, 1e-3
# Multiples of this angle look like noise to any set of columns.
_GOLDEN_ANGLE = 2.39996


class Candidate(NamedTuple):
    """What a method offers for a certificate.

    Attributes:
        distance: Returns ‖w − w*‖, given the certificate's sums with the scores of θ.
        near: For a hinge, the problem of the rows near its margin, and their multipliers.
        exact: For a hinge, whether e is 0 on its support points and has the right sign elsewhere.
    """

    theta: Array
    point: Point
    distance: Callable[[Sums], Array]
    near: tuple[Any, Array] | None = None
    exact: Array | None = None


class Anchor(NamedTuple):
    """The e that a derivative starts from, and whether it is that of the optimum."""

    e: Array
    exact: Array


class Certificate(NamedTuple):
    """A plane as it is returned, and the multipliers that bound its gap."""

    w: Array
    b: Array
    alpha: Array
    objective: Array
    gap: Array
    anchor: Anchor | None


class Assessment(NamedTuple):
    """What a candidate proves, whether that meets the tolerance, and the sums that showed it."""

    found: Any
    met: Array
    evidence: Any


def certify(problem: Problem, goal: Goal, candidate: Candidate, sized: bool = True) -> Assessment:
    """Round a plane and certify it, in one pass over x.

    If `sized`, the pass also sums the terms' sizes. They give the allowance for rounding and the
    test for w* = 0, which float32 steps do without.
    """
    theta, point = intervals.midway(problem, candidate.theta, candidate.point, goal.dtype)
    alpha = problem.feasible(point)
    plane = _rounded(problem, goal, theta, alpha, candidate.near)
    sums = problem.design.sums(plane.theta, problem.signed(alpha), sized=sized)
    e, v = problem.excess(sums.scores), sums.total
    value, slack = objective(problem, plane.theta, e), 0
    if sized:
        # Backward error: the part of v − w that is within the rounding of v is put down to a change
        # of x by a few ulps, which moves P by that part times w.
        missed = excused(stationarity(problem, theta, v), sums)
        v, slack = v - missed, xp.sum(xp.abs(missed * plane.theta))
        slack = slack + _loss_rounding(problem, e, alpha, value, sums)
    if problem.l1 is not None:
        share = _dual_scale(problem, goal, theta, alpha, v)
        alpha, v = share * alpha, share * v

    dual = problem.conjugate(alpha) - _penalty_conjugate(problem, plane.theta, v)
    balanced = xp.max(xp.abs(v[..., -1:])) <= max(goal.eps, _long_sum(sums)) * xp.sum(xp.abs(alpha))
    useful = balanced & (dual >= 0)  # Otherwise α = 0 is feasible, and proves that P ≥ 0.
    alpha, dual = xp.where(useful, alpha, 0), xp.where(useful, dual, 0)
    gap = xp.maximum(value - dual + slack, 0)

    sums = with_scores_of(problem, candidate.theta, plane, sums)
    distance, null = candidate.distance(sums), xp.all(theta[..., :-1] == 0)
    error = distance + upper_length(plane.w - theta[..., :-1])
    near = error <= xp.sqrt(goal.rtol) * (length(plane.w) - error)
    near = near | (null & (distance == 0))
    if sized:
        level = functools.partial(is_level, goal, sums, xp.abs(goal.centre))
        near = near | (null & xp.only_if(null, level, lambda: null))
    met = near & (gap <= goal.rtol * value) & (goal.rounded(value) < xp.inf)
    anchor = anchored(goal, point.e, e, met if candidate.exact is None else candidate.exact)
    return Assessment(Certificate(plane.w, plane.b[..., 0], alpha, value, gap, anchor), met, sums)


def anchored(goal: Goal, carried: Array, returned: Array, exact: Array) -> Anchor | None:
    """Return the anchor if it is wanted. The carried e has more digits than the plane gives."""
    return Anchor(xp.where(exact, carried, returned), exact) if goal.wants_e else None


def with_scores_of(problem: Problem, theta: Array, plane: Rounded, sums: Sums) -> Sums:
    """Return the sums of a rounded plane, with the scale and the intercept of θ put back."""
    c = plane.theta[..., -1:]
    sizes = (
        None if sums.abs_scores is None else sums.abs_scores - xp.abs(c) + xp.abs(theta[..., -1:])
    )
    return sums._replace(scores=(sums.scores - c) / plane.scale + theta[..., -1:], abs_scores=sizes)


def blank(problem: Problem, goal: Goal) -> Certificate:
    """Return zeros in the shapes of a certificate, for a loop to start from."""
    planes, dtype = problem.planes, problem.cost.dtype
    w, b, rows = (
        xp.zeros(planes + own, dtype) for own in (goal.centre.shape, (), problem.cost.shape)
    )
    zero = xp.zeros((), dtype)
    return Certificate(
        w, b, rows, zero, zero, Anchor(rows, xp.bool_(False)) if goal.wants_e else None
    )


def or_null(problem: Problem, goal: Goal, found: Certificate, short: Array) -> Certificate:
    """Return the best plane with w = 0, which proves nothing, if a `short` ending is worse."""
    b = goal.rounded(null_plane(problem)[0][..., -1:] + problem.base)
    e = problem.excess(b - problem.base + xp.zeros_like(problem.cost))
    value, anchor = loss_term(problem, e), Anchor(e, xp.bool_(False)) if goal.wants_e else None
    null = blank(problem, goal)._replace(b=b[..., 0], objective=value, gap=value, anchor=anchor)
    return xp.select(short & ~(found.objective <= value), null, found)


def excused(r: Array, sums: Sums) -> Array:
    """Return the part of a gradient that the rounding of v can explain."""
    if sums.abs_total is None:
        return xp.zeros_like(r)
    allowed = _ULPS[r.dtype.itemsize] * epsilon(r) * sums.abs_total
    return xp.clip(r, -allowed, allowed)


def noise(sums: Sums) -> Array:
    """Return a mock rounding error of v: ±eps |Z|ᵀ|α| / √n.

    A float32 sum of many like terms is biased, so it is not divided by √n.
    """
    spread = sums.abs_total
    terms = sums.scores.shape[-1] if spread.dtype == np.float64 else 1
    signs = np.cos(_GOLDEN_ANGLE * np.arange(spread.shape[-1]), dtype=spread.dtype)
    return epsilon(spread) / terms**0.5 * spread * signs


def is_level(goal: Goal, sums: Sums, remoteness: Array) -> Array:
    """Return whether v is 0 to the rounding of x, whose columns lie `remoteness` from 0.

    Far from the origin that rounding can exceed a real difference between the classes. So v must
    also be negligible beside its column's spread, unless that is itself only rounding.
    """
    v, spread = xp.abs(sums.total - excused(sums.total, sums))[..., :-1], sums.abs_total[..., :-1]
    eps = max(_LEVEL_ULPS * goal.x_eps, _long_sum(sums))
    rounding = eps * (spread + sums.abs_total[..., -1:] * remoteness)
    return xp.all(
        (v <= rounding) & ((v <= _LEVEL_SHARE * spread) | (_LEVEL_ULPS * spread <= rounding))
    )


def length(a: Array) -> Array:
    return xp.sqrt(xp.vdot(a, a))


def upper_length(a: Array) -> Array:
    """Return a bound on ‖a‖ that holds though its squares underflow."""
    return xp.sqrt(xp.vdot(a, a) + a.size * np.finfo(a.dtype).tiny)


def _long_sum(sums: Sums) -> float:
    """Return the error of a float64 sum over the rows, if many terms are alike, as a share."""
    return sums.scores.shape[-1] ** 0.5 * float(np.finfo(float).eps)


def _rounded(problem: Problem, goal: Goal, theta: Array, alpha: Array, near: Any) -> Rounded:
    scale = rounding.clearing_scale(problem, goal, theta, alpha)
    if near is None:
        return rounding.rounded(problem, goal, theta, scale, nudge=True)
    rows, multipliers = near
    # At the optimum P = Σα − ½‖w‖². Rounding should not cost its lead over w = 0 either.
    value = xp.sum(alpha) - xp.vdot(theta[:-1], theta[:-1]) / 2
    lead = loss_term(problem, null_plane(problem)[1]) - value
    allowed = xp.clip(lead, goal.eps * value, goal.rtol / 2 * value)

    def harm(rounded: Array) -> Array:
        e = excess_at(rows, rounded)
        return xp.sum(fenchel_young(rows, multipliers, e)) / allowed

    return rounding.best_rounded(problem, goal, theta, scale, harm)


def _dual_scale(problem: Problem, goal: Goal, theta: Array, alpha: Array, v: Array) -> Array:
    """Return min(1, least l1ⱼ / |vⱼ|) to scale α by, or 1 if an L2 part makes that dual higher."""
    assert problem.l1 is not None
    l1, l2 = problem.l1, problem.penalty
    # The clearance keeps α feasible once it is rounded, on ordinary data.
    room = xp.where(l1 > 0, xp.divide(l1, xp.abs(v)), xp.inf)
    share = xp.minimum((1 - goal.clearance) * xp.min(room), 1)
    lost = (1 - share) * (xp.sum(l1 * xp.abs(theta)) + (1 - share) * xp.sum(xp.abs(alpha)))
    squares = xp.square(stationarity(problem, theta, v)) - xp.square(l2 * theta)
    gained = xp.sum(xp.where(l2 > 0, squares / positive_or_one(l2), 0)) / 2
    return xp.where(xp.any((l2 == 0) & (l1 > 0)) | (lost < gained), share, 1)


def _penalty_conjugate(problem: Problem, theta: Array, v: Array) -> Array:
    """Return R*(v) = Σ uⱼ² / 2 penaltyⱼ for u = soft(v, l1), with |uⱼθⱼ| where penaltyⱼ = 0."""
    v = v if problem.l1 is None else soft_threshold(v, problem.l1)
    quadratic = xp.divide(v * v, 2 * positive_or_one(problem.penalty))
    return xp.sum(xp.where(problem.penalty > 0, quadratic, abs(v * theta)))


def _loss_rounding(problem: Problem, e: Array, alpha: Array, value: Array, sums: Sums) -> Array:
    """Return what the scores' independent roundings add to P, by its slope and by its bend."""
    eps = epsilon(value)
    first, error = (
        _SCORE_ULPS * eps * (value + length(alpha * sums.abs_scores)),
        eps * sums.abs_scores,
    )
    if problem.is_smooth:
        return first + xp.vdot(problem.weights(problem.at(e)) * error, error)
    return first + xp.vdot(problem.cost, xp.maximum(error - xp.abs(e), 0))
