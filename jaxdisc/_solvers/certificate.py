"""What a plane and its multipliers prove: the duality gap, and the distance to the optimal w.

Any feasible α bounds the optimum from below by D(α) = Σ costᵢ ψ(αᵢ/costᵢ) − ½‖v‖², where
v = Σαᵢyᵢzᵢ. Feasible means within ψ's domain, with v = 0 in every feature that has no penalty. The
gap is P of the plane as the user gets it, less D of the multipliers before they are rounded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul
from jaxdisc._solvers import intervals
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.preconditioners import solve_hessian
from jaxdisc._solvers.problem import Binary, Point, Problem, loss_term, null_plane, objective
from jaxdisc._solvers.rounding import Goal, at_centre, clearing_scale, rounded_plane

# v may miss by this many eps of its terms, by the bytes of its dtype, and a score by so many.
_ULPS, _SCORE_ULPS = {4: 4, 8: 64}, 2
# w* is 0 if v is under this many of x's eps of its terms, and under this share of their spread.
_LEVEL_ULPS, _LEVEL_SHARE = 16, 1e-3
# A Newton step that measures an error is found to this accuracy.
_STEP_ACCURACY = 0.01
# Rounding a plane moves its scores by at most this many eps of their terms.
_DRIFT_ULPS = 32
# Multiples of this angle look like noise to any set of columns.
_GOLDEN_ANGLE = 2.39996


class Certificate(NamedTuple):
    """A plane as it is returned, with its e if wanted, and the multipliers that bound its gap."""

    w: Array
    b: Array
    e: Array | None
    alpha: Array
    objective: Array
    gap: Array


class Assessment(NamedTuple):
    """A certificate, whether it meets the tolerance, and a correction to the carried e, or None."""

    found: Certificate
    met: Array
    drift: Array | None


def certify(
    problem: Problem,
    goal: Goal,
    theta: Array,
    point: Point,
    distance: Callable[[Sums], Array],
    sized: bool = True,
) -> Assessment:
    """Round a plane and certify it, in one pass over x.

    Args:
        distance: Returns ‖w − w*‖ for the plane before it is rounded, given the pass's sums.
        sized: Whether the pass also sums the terms' sizes. They give the allowance for rounding,
            the test for w* = 0 and the check of the carried e, which float32 steps do without.
    """
    theta, point = intervals.midway(problem, theta, point)
    alpha = problem.feasible(point)
    scale = clearing_scale(problem, goal, theta, alpha)
    w, b = rounded_plane(problem, goal, scale * theta)
    returned = xp.concatenate([w, at_centre(goal, w, b)], axis=-1)
    sums = problem.design.sums(returned, problem.signed(alpha), sized=sized)
    e, v = problem.excess(sums.scores), sums.total
    value, slack = objective(problem, returned, e), 0
    if sized:
        # Backward error: the part of v − w that is within the rounding of v is put down to a change
        # of x by a few ulps, which moves P by that part times w.
        excused = _excused(v - problem.penalty * theta, sums)
        v, slack = v - excused, xp.sum(xp.abs(excused * returned))
        slack = slack + _loss_rounding(problem, goal, w, alpha, value, sums)

    # Whatever is left of v where there is no penalty counts at the plane's own size.
    terms = xp.where(problem.penalty > 0, v * v / 2, abs(v * returned))
    dual = problem.conjugate(alpha) - xp.sum(terms)
    balanced = xp.max(xp.abs(v[..., -1:])) <= np.finfo(goal.dtype).eps * xp.sum(xp.abs(alpha))
    useful = balanced & (dual >= 0)  # Otherwise α = 0 is feasible, and proves that P ≥ 0.
    alpha, dual = xp.where(useful, alpha, 0), xp.where(useful, dual, 0)
    gap = xp.maximum(value - dual + slack, 0)

    sums = sums._replace(scores=(sums.scores - returned[..., -1:]) / scale + theta[..., -1:])
    error = distance(sums) + _length(w - theta[..., :-1])
    near, drift = error <= xp.sqrt(goal.rtol) * (_length(w, 0) - error), None
    if sized:
        null, drift = xp.all(theta[..., :-1] == 0), _drift(problem, goal, point, sums)
        near = near | xp.only_if(null, lambda: null & _is_level(goal, sums), lambda: null)
        near = near if drift is None else near & xp.all(drift == 0)
    met = near & (gap <= goal.rtol * value) & (goal.rounded(value) < xp.inf)
    # The carried e has more digits than the rounded plane gives.
    kept = xp.where(met, point.e, e) if goal.wants_e else None
    return Assessment(Certificate(w, b[..., 0], kept, alpha, value, gap), met, drift)


def blank(problem: Problem, goal: Goal) -> Certificate:
    """Return zeros in the shapes of a certificate, for a loop to start from."""
    planes, dtype = problem.planes, problem.cost.dtype
    w, b, rows = (
        xp.zeros(planes + own, dtype) for own in (goal.centre.shape, (), problem.cost.shape)
    )
    zero = xp.zeros((), dtype)
    return Certificate(w, b, rows if goal.wants_e else None, rows, zero, zero)


def or_null(problem: Problem, goal: Goal, found: Certificate, short: Array) -> Certificate:
    """Return the best plane with w = 0, which proves nothing, if a `short` ending is worse."""
    theta, e = null_plane(problem)
    b = goal.rounded(theta[..., -1:])
    e = problem.excess(b + xp.zeros_like(problem.cost))
    value = loss_term(problem, e)
    null = blank(problem, goal)._replace(b=b[..., 0], objective=value, gap=value)
    null = null._replace(e=e) if goal.wants_e else null
    return xp.select(short & ~(found.objective <= value), null, found)


def gradient_bound(problem: Problem, theta: Array, point: Point, sums: Sums) -> Array:
    """Return a bound on ‖w − w*‖ from strong convexity, for a point whose e may have drifted.

    The plane is the optimum of a problem with a linear term r = v − w, and with e shifted by some
    δ. The first moves w by at most ‖r‖, and the second by half of δ's length in the Hessian's norm.
    """
    r = (sums.total - theta)[..., :-1]
    noise = 0 if sums.spread is None else _length(_noise(sums)[..., :-1])
    drift = problem.excess(sums.scores) - point.e
    return _length(r) + noise + xp.sqrt(problem.bend(point, drift)) / 2


def newton_bound(problem: Problem, theta: Array, point: Point, inverse: Any, sums: Sums) -> Array:
    """Return ‖r‖, except that the part of r that may be rounding counts by its Newton step."""
    r = problem.penalty * (sums.total - theta)
    excused = _excused(r, sums)
    doubt = excused + problem.penalty * _noise(sums)
    if r.dtype == np.float64:
        step = problem.centred(inverse.solve(doubt))
    else:  # The rounding of a float32 Hessian can hide its weakest directions.
        step = solve_hessian(problem, point, inverse, doubt, _STEP_ACCURACY)
    return _length(r - excused) + _length(step[..., :-1])


def _loss_rounding(
    problem: Problem, goal: Goal, w: Array, alpha: Array, value: Array, sums: Sums
) -> Array:
    """Return what the scores' independent roundings add to P, by its slope and its curvature."""
    eps, curvature = epsilon(value), problem.weights(problem.at(problem.excess(sums.scores)))
    error = eps * (sums.sizes + matmul(xp.abs(w), xp.abs(goal.centre))[..., None])
    first = _SCORE_ULPS * eps * (value + _length(alpha * sums.sizes, 0))
    return first + xp.vdot(curvature * error, error)


def _drift(problem: Problem, goal: Goal, point: Point, sums: Sums) -> Array | None:
    """Return the error of the carried e, where rounding the plane can't explain it.

    Only a hinge has any. With no curvature to start from, its first steps can be huge.
    """
    if not isinstance(problem, Binary) or problem.curve.loss.softness is None:
        return None
    drift = problem.excess(sums.scores) - point.e
    explained = _DRIFT_ULPS * float(np.finfo(goal.dtype).eps) * (sums.sizes + 1)
    return xp.where(xp.abs(drift) > explained, drift, 0)


def _excused(r: Array, sums: Sums) -> Array:
    """Return the part of a gradient that the rounding of v can explain."""
    allowed = _ULPS[r.dtype.itemsize] * epsilon(r) * sums.spread
    return xp.clip(r, -allowed, allowed)


def _noise(sums: Sums) -> Array:
    """Return errors like those of v.

    Those of its terms have random signs. A float32 sum of many like terms has a bias besides.
    """
    spread = sums.spread
    terms = sums.scores.shape[-1] if spread.dtype == np.float64 else 1
    signs = np.cos(_GOLDEN_ANGLE * np.arange(spread.shape[-1]), dtype=spread.dtype)
    return epsilon(spread) / terms**0.5 * spread * signs


def _length(a: Array, least: float = 1) -> Array:
    """Return ‖a‖. `least` is 1 to count squares that underflow at their most, and 0 at nothing."""
    return xp.sqrt(xp.vdot(a, a) + least * a.size * np.finfo(a.dtype).tiny)


def _is_level(goal: Goal, sums: Sums) -> Array:
    """Return whether v is 0 to the rounding of x.

    Far from the origin that rounding can exceed a real difference between the classes. So v must
    also be negligible beside its column's spread, unless that is itself only rounding.
    """
    v, spread = xp.abs(sums.total - _excused(sums.total, sums))[..., :-1], sums.spread[..., :-1]
    rounding = _LEVEL_ULPS * goal.x_eps * (spread + sums.spread[..., -1:] * xp.abs(goal.centre))
    return xp.all(
        (v <= rounding) & ((v <= _LEVEL_SHARE * spread) | (_LEVEL_ULPS * spread <= rounding))
    )
