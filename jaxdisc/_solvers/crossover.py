"""The hinge's finish on its support points.

At the optimum a row is inactive (α = 0), on its bound (α = cost) or free (e = 0). Given a guess of
which is which, the plane through the free rows solves a linear system. It is the optimum if the
guess then holds for every row.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, epsilon, weighted_mean
from jaxdisc._solvers import kkt
from jaxdisc._solvers.certificate import excused, is_level, length, noise, upper_length
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.kkt import Factor, Iterate, Subproblem
from jaxdisc._solvers.problem import Binary, fenchel_young, hinge_point, null_plane
from jaxdisc._solvers.rounding import Goal

# A margin counts as 1 if |e| ≤ eps^_TOLERANCE · |z|·|θ|.
_TOLERANCE = 0.75
# The free rows' weights grow by the inverse of this, beyond the last interior point's.
_STIFFER = 1e-4
# The linear system is solved by so many passes of iterative refinement.
_REFINEMENTS = 3
# One more pass, on a draw of rounding errors, shows their effect, or understates it by this factor.
_SAFETY = 4
# A row is far if its terms are this many times those of the usual support point.
_FAR = 8
# α is complementary to a plane if their gap is under this many of the result's eps of Σα.
_ULPS = 4


class Vertex(NamedTuple):
    """A plane and multipliers on some rows.

    Attributes:
        e: If they are `optimal`, it is exactly 0 on the free rows, and has its sign on the others.
        distance: Then, an estimate of how far w is from the exact optimum of these rows.
        size: That of the terms in the usual support point's score.
    """

    theta: Array
    alpha: Array
    e: Array
    optimal: Array
    distance: Array
    size: Array


def blank(point: Iterate) -> Vertex:
    zero = xp.zeros_like(point.theta[0])
    return Vertex(point.theta, point.alpha, point.e, xp.bool_(False), zero, zero)


def vertex(rows: Subproblem, goal: Goal, point: Iterate, factor: Factor, sides: Array) -> Vertex:
    """Return the optimum if `sides` flags its inactive and its bound rows, and else the point."""
    problem = rows.problem
    theta, alpha, factor, error = _through_free_rows(rows, point, factor, sides)
    sums = problem.design.sums(theta, problem.signed(alpha), sized=True)
    sums, e = sums._replace(total=sums.total + rows.held), problem.excess(sums.scores)
    size, slack = weighted_mean(sums.abs_scores, alpha), tolerance(sums.abs_scores, alpha)
    holds = xp.all(violations(problem, alpha, e) <= slack) & _is_stationary(rows, theta, sums)
    terms = sums.abs_scores if rows.terms is None else rows.terms(theta)
    surplus = terms - _FAR * weighted_mean(terms, alpha)
    theta, shift = _cleared(problem, goal, factor, theta, surplus)
    found = Vertex(theta, alpha, e, holds, error + shift, size)

    null, e = null_plane(problem)
    level = _is_null_optimal(problem, goal, alpha, e, sums, rows.remoteness)
    found = xp.select(level, Vertex(null, alpha, e, level, 0 * size, 0 * size), found)
    found = found._replace(e=marked(problem, found.alpha, found.e))

    # Short of the optimum, only multipliers that are all but on their bounds are put there.
    room = xp.stack([point.alpha, problem.cost - point.alpha])
    alpha = _on_bounds(problem, point.alpha, sides & (room < epsilon(e) ** 0.5 * xp.max(room[0])))
    return xp.select(found.optimal, found, blank(point)._replace(alpha=alpha, size=size))


def _on_bounds(problem: Binary, alpha: Array, sides: Array) -> Array:
    return xp.where(sides[0], 0, xp.where(sides[1], problem.cost, alpha))


def _through_free_rows(
    rows: Subproblem, point: Iterate, factor: Factor, sides: Array
) -> tuple[Array, Array, Factor, Array]:
    """Return θ and α with e = 0 on the free rows, the system's factor, and the error of w."""
    problem = rows.problem
    alpha = _on_bounds(problem, point.alpha, sides)
    room = xp.minimum(alpha, problem.cost - alpha)
    terms = problem.design.sums(point.theta, alpha, sized=True)
    # A penalty enforces e = 0. It is capped, so that rounding can't push α past a bound.
    compliance = _STIFFER / factor.weight + tolerance(terms.abs_scores, alpha) / room
    factor = kkt.refactored(problem, factor, xp.where(room > 0, 1 / compliance, 0))

    def refine(k: Array, last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        theta, alpha, e, residual = kkt.iterate_at(rows, *last[:2])
        # The last pass is not taken. It adds noise like that of rounding, to measure its effect.
        taken = (k < _REFINEMENTS).astype(e.dtype)
        step = kkt.direction(problem, factor, residual + (1 - taken) * noise(terms), -e)
        return theta + taken * step.theta, alpha + taken * step.alpha, step.theta

    start = point.theta, alpha, point.theta
    theta, alpha, probe = xp.fori_loop(0, _REFINEMENTS + 1, refine, start)
    return theta, xp.clip(alpha, 0, problem.cost), factor, _SAFETY * upper_length(probe[:-1])


def or_level(
    problem: Binary, goal: Goal, theta: Array, alpha: Array, e: Array
) -> tuple[Array, Array, Array]:
    """Return θ, α and e, or those of w = 0 if the class means coincide to rounding.

    The exact optimum then follows that rounding, as it does on rows that a concept was erased from.
    """

    def tried() -> tuple[Array, Array, Array]:
        null, flat = null_plane(problem)
        even = problem.feasible(hinge_point(problem, problem.cost, flat))
        sums = problem.design.sums(null, problem.signed(even), sized=True)
        level = _is_null_optimal(problem, goal, even, flat, sums, xp.abs(goal.centre))
        return xp.select(level, (null, even, flat), (theta, alpha, e))

    square = xp.vdot(theta[:-1], theta[:-1])
    tiny = (square > 0) & (square <= goal.eps * xp.sum(alpha))
    return xp.when(tiny, tried, (theta, alpha, e))


def tolerance(sizes: Array, alpha: Array) -> Array:
    """Return how far from 1 each margin may be and still count as 1, given its terms' sizes."""
    return epsilon(sizes) ** _TOLERANCE * (sizes + weighted_mean(sizes, alpha))


def violations(problem: Binary, alpha: Array, e: Array) -> Array:
    """Return each row's KKT violation: the greater of e if α > 0, and −e if α < cost."""
    return xp.maximum(xp.where(alpha > 0, e, -xp.inf), xp.where(alpha < problem.cost, -e, -xp.inf))


def _is_null_optimal(
    problem: Binary, goal: Goal, alpha: Array, e: Array, sums: Sums, remoteness: Array
) -> Array:
    """Return whether α shows w* to be 0 to rounding, and closes the gap of the plane with e."""
    mass, v = xp.sum(alpha), sums.total - excused(sums.total, sums)
    complementary = xp.sum(fenchel_young(problem, alpha, e)) <= _ULPS * goal.eps * mass
    return complementary & (xp.vdot(v, v) <= goal.rtol * mass) & is_level(goal, sums, remoteness)


def _is_stationary(rows: Subproblem, theta: Array, sums: Sums) -> Array:
    r = sums.total - rows.problem.penalty * theta
    r = r - excused(r, sums._replace(abs_total=sums.abs_total + xp.abs(rows.held)))
    return (length(r) <= epsilon(r) ** 0.5 * length(theta[:-1])) & (r[-1] == 0)


def _cleared(
    problem: Binary, goal: Goal, factor: Factor, theta: Array, surplus: Array
) -> tuple[Array, Array]:
    """Move far support points beyond the margin by the rounding of their scores.

    Return that plane, and how far w moved. Their multipliers are tiny, so that costs little.
    """
    rounding = 2 * dot_rounding(xp.zeros((), goal.dtype), len(goal.centre) + 1)
    target = xp.maximum(rounding * surplus - goal.clearance, 0)

    def moved() -> tuple[Array, Array]:
        step = kkt.direction(problem, factor, xp.zeros_like(theta), target).theta
        shift = length(step[:-1])
        small = xp.square(shift) <= goal.clearance * xp.vdot(theta[:-1], theta[:-1])
        return xp.where(small, theta + step, theta), xp.where(small, shift, 0)

    return xp.only_if(xp.any(target > 0), moved, lambda: (theta, xp.zeros_like(theta[0])))


def marked(problem: Binary, alpha: Array, e: Array) -> Array:
    """Return e with 0 on free rows, and elsewhere its KKT sign, which survives float32."""
    least = 4 * float(xp.finfo(xp.float32).tiny)
    off = xp.where(alpha > 0, xp.minimum(e, -least), xp.maximum(e, least))
    return xp.where((alpha > 0) & (alpha < problem.cost), 0, off)
