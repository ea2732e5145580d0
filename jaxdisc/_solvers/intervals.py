"""Where a whole interval of b is optimal, and its midpoint.

This can happen with the hinge. With a rounded hinge it needs an offset, or a rounded part that ends
before m = 0. P is flat in b for as long as no row is on the kink or that part, and the rows on the
linear part have equal costs in the two classes.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon
from jaxdisc._solvers.problem import Binary, Point, Problem, hinge_point

# The costs balance if they do so to this many of the result's eps, as rounded class weights do.
_ULPS = 2
# A multiplier under this many eps of their sum is only rounding.
_TRACE = 16


class Interval(NamedTuple):
    """The shift of b to the midpoint, and ½ for each of the two rows that end it. Or zeros."""

    exists: Array
    shift: Array
    ends: Array


def of(problem: Problem, point: Point, dtype: Any) -> Interval | None:
    """Return the interval at a point, or None if the loss never has one."""
    if not (isinstance(problem, Binary) and problem.fit_intercept):
        return None
    loss, sign, e = problem.curve.loss, problem.sign, point.e
    if loss.softness is None:
        return None
    if (width := loss.softness * loss.dual_limit) >= 1 and not problem.has_base:
        return None
    bound = point.alpha > problem.curve.limit(problem.cost) / 2
    room, towards = xp.where(bound, -width - e, e), xp.where(bound, sign, -sign)
    up, down = (xp.where(side, room, xp.inf) for side in (towards > 0, towards < 0))
    cost = xp.where(bound, problem.cost, 0)
    balanced = abs(xp.vdot(cost, sign)) <= _ULPS * float(np.finfo(dtype).eps) * xp.sum(cost)
    exists = balanced & (xp.min(up) + xp.min(down) > 0)
    ends = exists & (at_greatest(-up) | at_greatest(-down))
    shift = xp.where(exists, (xp.min(up) - xp.min(down)) / 2, 0)
    return Interval(exists, shift, ends.astype(e.dtype) / 2)


def midway(problem: Problem, theta: Array, point: Point, dtype: Any) -> tuple[Array, Point]:
    """Return the plane and its point, with b in the middle of its interval."""
    if (interval := of(problem, point, dtype)) is None:
        return theta, point
    theta = xp.concatenate([theta[:-1], theta[-1:] + interval.shift])
    e, alpha = point.e + problem.signed(interval.shift), point.alpha
    if problem.is_smooth or not isinstance(problem, Binary):
        return theta, point._replace(e=e)
    # A row that ended the interval may have kept a trace of α.
    trace = interval.exists & (e > 0) & (alpha <= _TRACE * epsilon(alpha) * xp.sum(alpha))
    return theta, hinge_point(problem, xp.where(trace, 0, alpha), e)
