"""The least point of P along a step, by Newton's method on its slope within a bracket."""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon
from jaxdisc._solvers.problem import Point, Problem

# A search ends once the slope is down to this share, or after so many tries.
_FLAT, _TRIES = 0.1, 60
# Newton's method crawls down an exponential, so after this many tries it alternates with bisection.
_NEWTON_TRIES = 4
# A bracket that is open at one end moves by this factor.
_LEAP = 16


class Search(NamedTuple):
    """The length `t` that was last tried, its `point` and `slope`, and a bracket of the root."""

    t: Array
    point: Point
    slope: Array
    low: Array
    high: Array
    tries: Array
    going: Array


def line_search(
    problem: Problem,
    start: Point,
    de: Array,
    slope: Array,
    stiffness: Array,
    scale: Array,
    trusted: Array,
    longest: Any = None,
) -> Search:
    """Return a near root of P's slope, which starts at `slope`. It reads no row of x.

    Args:
        de: The change of e along the step.
        stiffness: The penalty's second derivative along it.
        scale: About the size of P.
        trusted: Whether to take Newton's first length, whatever slope it leaves.
        longest: The greatest length to take, if there is one.
    """
    close, de = 1 + 8 * epsilon(de), problem.effective(start, de)

    def attempt(search: Search) -> Search:
        t, point, now, low, high, tries, _ = search
        guess = t - now / (stiffness + problem.bend(point, de))
        # Just past a sharp kink, the root may lie within rounding of `low`.
        inside = (low < guess * close) & (guess < high)
        newton = inside & ((tries < _NEWTON_TRIES) | (tries % 2 == 1))
        guess = xp.maximum(guess, low * close)
        t = xp.only_if(~newton, lambda: xp.where(newton, guess, _halfway(search)), lambda: guess)
        t = xp.where(tries < _TRIES - 1, t if longest is None else xp.minimum(t, longest), low)
        point = problem.at(start.e + t * de)
        now = slope + t * stiffness - xp.vdot(point.alpha - start.alpha, de)
        low, high = xp.select(now < 0, (t, high), (low, t))
        # Past the root P rises by at most t · now. Even a slight slope can make that large.
        flat = (abs(now) <= -_FLAT * slope) & (t * now <= scale)
        found = flat | (high <= low * close) | trusted
        found = found if longest is None else found | (low >= longest)
        return Search(t, point, now, low, high, tries + 1, ~found & (tries < _TRIES - 1))

    zero = xp.zeros_like(slope)
    first = Search(zero, start, slope, zero, zero + xp.inf, xp.int32(0), slope < 0)
    return xp.while_loop(lambda search: search.going, attempt, first)


def _halfway(search: Search) -> Array:
    """Return the geometric middle of the bracket."""
    closed = xp.where(
        search.low > 0, xp.sqrt(search.low) * xp.sqrt(search.high), search.high / _LEAP
    )
    return xp.where(search.high < xp.inf, closed, _LEAP * search.t + 1)
