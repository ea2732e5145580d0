"""The least point of a convex function on a ray, by Newton's method within a bracket."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp

# A search ends once the slope is down to this share, or after so many tries.
_FLAT, _TRIES = 0.1, 40
# Newton's method crawls down an exponential, so after this many tries it alternates with bisection.
_NEWTON_TRIES = 4


class _Bracket(NamedTuple):
    t: Array
    slope: Array
    low: Array
    high: Array
    curvature: Array
    tries: Array


def line_search(
    slope_at: Callable[[Array], Array],
    curvature_at: Callable[[Array], Array],
    stiffness: Array,
    first: Array,
    first_curvature: Array,
    active: Array,
) -> tuple[Array, Array]:
    """Return a near root of a slope that rises from `first`, and the last curvature seen.

    The slope rises at `stiffness + curvature_at(t)`. A search that isn't `active` ends at once.
    """

    def attempt(state: _Bracket) -> _Bracket:
        t, slope, low, high, curvature, tries = state
        curvature = xp.when(tries > 0, lambda: curvature_at(t), curvature)
        halfway = xp.where(low > 0, xp.sqrt(low) * xp.sqrt(high), high / 16)
        halfway = xp.where(xp.isinf(high), 8 * t + 1, halfway)
        guess = t - slope / (stiffness + curvature)
        trusted = (low < guess) & (guess < high) & ((tries < _NEWTON_TRIES) | (tries % 2 == 1))
        t = xp.where(trusted, guess, halfway)
        slope = slope_at(t)
        low, high = xp.where(slope < 0, t, low), xp.where(slope < 0, high, t)
        return _Bracket(t, slope, low, high, curvature, tries + 1)

    def found(state: _Bracket) -> Array:
        return xp.abs(state.slope) <= _FLAT * xp.abs(first)

    def going(state: _Bracket) -> Array:
        return active & (first < 0) & ~found(state) & (state.tries < _TRIES)

    zero = xp.zeros_like(first)
    start = _Bracket(zero, first, zero, zero + xp.inf, first_curvature, xp.int32(0))
    end = xp.while_loop(going, attempt, start)
    return xp.where(found(end), end.t, end.low), end.curvature
