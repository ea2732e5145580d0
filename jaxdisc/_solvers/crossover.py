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
from jaxdisc._solvers.certificate import excused, is_level, length, noise
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.kkt import Factor, Iterate, Rows
from jaxdisc._solvers.problem import Binary, Point, fenchel_young, null_plane
from jaxdisc._solvers.rounding import Goal

# A margin is 1 if it is so to this power of eps of its terms.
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


def vertex(rows: Rows, goal: Goal, point: Iterate, factor: Factor, sides: Array) -> Vertex:
    """Return the optimum if `sides` flags its inactive and its bound rows, and else the point."""
    problem, eps = rows.problem, epsilon(point.e)
    cost = problem.cost
    alpha = xp.where(sides[0], 0, xp.where(sides[1], cost, point.alpha))
    # A free row's weight holds it to the margin, but lets rounding move α by less than its room.
    room = xp.minimum(alpha, cost - alpha)
    terms = problem.design.sums(point.theta, alpha, sized=True)
    compliance = _STIFFER / factor.weight + tolerance(terms.sizes, alpha) / room
    weight = xp.where(room > 0, 1 / compliance, 0)
    factor = kkt.refactored(problem, factor, weight)

    def refine(k: Array, last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        theta, alpha, e, residual = kkt.iterate_at(rows, *last[:2])
        taken = (k < _REFINEMENTS).astype(e.dtype)
        step = kkt.direction(problem, factor, residual + (1 - taken) * noise(terms), -e)
        return theta + taken * step.theta, alpha + taken * step.alpha, step.theta

    theta, free, last = xp.fori_loop(0, _REFINEMENTS + 1, refine, (point.theta, alpha, point.theta))
    alpha = xp.clip(free, 0, cost)
    sums = problem.design.sums(theta, problem.signed(alpha), sized=True)
    sums, e = sums._replace(total=sums.total + rows.held), problem.excess(sums.scores)
    size, slack = weighted_mean(sums.sizes, alpha), tolerance(sums.sizes, alpha)
    holds = xp.all(violations(problem, alpha, e) <= slack) & _is_stationary(rows, theta, sums)
    theta, shift = _cleared(problem, goal, factor, theta, sums.sizes - _FAR * size)
    found = Vertex(theta, alpha, e, holds, _SAFETY * length(last[:-1]) + shift, size)

    null, e = null_plane(problem)
    level = _is_null_optimal(problem, goal, alpha, e, sums)
    found = xp.select(level, Vertex(null, alpha, e, level, 0 * size, 0 * size), found)
    found = found._replace(e=marked(problem, found.alpha, found.e))
    # Short of that, only multipliers that are all but on their bounds are put there.
    lone = sides & (xp.stack([point.alpha, cost - point.alpha]) < eps**0.5 * xp.max(point.alpha))
    alpha = xp.where(lone[0], 0, xp.where(lone[1], cost, point.alpha))
    return xp.select(found.optimal, found, blank(point)._replace(alpha=alpha, size=size))


def or_level(
    problem: Binary, goal: Goal, theta: Array, alpha: Array, e: Array
) -> tuple[Array, Array, Array]:
    """Return θ, α and e, or those of w = 0 if the class means coincide to rounding.

    The exact optimum then follows that rounding, as it does on rows that a concept was erased from.
    """

    def tried() -> tuple[Array, Array, Array]:
        null, flat = null_plane(problem)
        even = problem.feasible(Point(flat, problem.cost, xp.zeros_like(flat)))
        sums = problem.design.sums(null, problem.signed(even), sized=True)
        level = _is_null_optimal(problem, goal, even, flat, sums)
        return xp.select(level, (null, even, flat), (theta, alpha, e))

    square = xp.vdot(theta[:-1], theta[:-1])
    tiny = (square > 0) & (square <= goal.eps * xp.sum(alpha))
    return xp.when(tiny, tried, (theta, alpha, e))


def tolerance(sizes: Array, alpha: Array) -> Array:
    """Return how far from 1 each margin may be and still count as 1, given its terms' sizes."""
    return epsilon(sizes) ** _TOLERANCE * (sizes + weighted_mean(sizes, alpha))


def violations(problem: Binary, alpha: Array, e: Array) -> Array:
    """Return how far each row is on a side of the margin that its α rules out, or minus its gap."""
    return xp.maximum(xp.where(alpha > 0, e, -xp.inf), xp.where(alpha < problem.cost, -e, -xp.inf))


def _is_null_optimal(problem: Binary, goal: Goal, alpha: Array, e: Array, sums: Sums) -> Array:
    """Return whether α shows w* to be 0 to rounding, and closes the gap of the plane with e."""
    mass, v = xp.sum(alpha), sums.total - excused(sums.total, sums)
    complementary = xp.sum(fenchel_young(problem, alpha, e)) <= _ULPS * goal.eps * mass
    return complementary & (xp.vdot(v, v) <= goal.rtol * mass) & is_level(goal, sums)


def _is_stationary(rows: Rows, theta: Array, sums: Sums) -> Array:
    r = sums.total - rows.problem.penalty * theta
    r = r - excused(r, sums._replace(spread=sums.spread + xp.abs(rows.held)))
    return (length(r, 0) <= epsilon(r) ** 0.5 * length(theta[:-1], 0)) & (r[-1] == 0)


def _cleared(
    problem: Binary, goal: Goal, factor: Factor, theta: Array, surplus: Array
) -> tuple[Array, Array]:
    """Return a plane that far support points clear by their own rounding, and how far w moved.

    Their multipliers are tiny, so that costs next to nothing.
    """
    rounding = 2 * dot_rounding(xp.zeros((), goal.dtype), len(goal.centre))
    target = xp.maximum(rounding * surplus - goal.clearance, 0)

    def moved() -> tuple[Array, Array]:
        step = kkt.direction(problem, factor, xp.zeros_like(theta), target).theta
        shift = length(step[:-1], 0)
        small = xp.square(shift) <= goal.clearance * xp.vdot(theta[:-1], theta[:-1])
        return xp.where(small, theta + step, theta), xp.where(small, shift, 0)

    return xp.only_if(xp.any(target > 0), moved, lambda: (theta, xp.zeros_like(theta[0])))


def marked(problem: Binary, alpha: Array, e: Array) -> Array:
    """Return e with 0 on the free rows alone, even once it is rounded to float32."""
    least = 4 * float(xp.finfo(xp.float32).tiny)
    off = xp.where(alpha > 0, xp.minimum(e, -least), xp.maximum(e, least))
    return xp.where((alpha > 0) & (alpha < problem.cost), 0, off)
