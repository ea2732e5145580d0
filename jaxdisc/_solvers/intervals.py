"""Where a whole interval of b is optimal, and its midpoint.

That takes a hinge whose rounded part ends before m = 0, which only a user's own loss can have. P is
then flat in b for as long as no row is on that part, and the costs of the rows beyond it balance.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon
from jaxdisc._solvers.problem import Binary, Point, Problem

# The costs balance if they do so to this many eps.
_ULPS = 16


class Interval(NamedTuple):
    """The shift of b to the midpoint, and ½ for each of the two rows that end it. Or zeros."""

    exists: Array
    shift: Array
    ends: Array


def of(problem: Problem, e: Array) -> Interval | None:
    """Return the interval at these margins, or None if the loss never has one."""
    if not (isinstance(problem, Binary) and problem.fit_intercept):
        return None
    loss, sign = problem.curve.loss, problem.sign
    if (width := (loss.softness or xp.inf) * loss.dual_limit) >= 1:
        return None
    bound = e < -width / 2
    room, towards = xp.where(bound, -width - e, e), xp.where(bound, sign, -sign)
    up, down = (xp.where(side, room, xp.inf) for side in (towards > 0, towards < 0))
    cost = xp.where(bound, problem.cost, 0)
    balanced = abs(xp.vdot(cost, sign)) <= _ULPS * epsilon(e) * xp.sum(cost)
    exists = balanced & (xp.min(up) + xp.min(down) > 0)
    ends = exists & (at_greatest(-up) | at_greatest(-down))
    shift = xp.where(exists, (xp.min(up) - xp.min(down)) / 2, 0)
    return Interval(exists, shift, ends.astype(e.dtype) / 2)


def midway(problem: Problem, theta: Array, point: Point) -> tuple[Array, Point]:
    """Return the plane and its point, with b in the middle of its interval."""
    if (interval := of(problem, point.e)) is None:
        return theta, point
    theta = xp.concatenate([theta[:-1], theta[-1:] + interval.shift])
    return theta, problem.at(point.e + problem.signed(interval.shift))
