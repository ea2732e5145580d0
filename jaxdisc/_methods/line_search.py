"""The least point of a convex function on a ray, as the root of its slope within a bracket."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxdisc._runtime.backend import xp

# A search ends once the slope is down to this share, or after so many tries.
_FLAT, _TRIES = 0.1, 40
# Newton's method crawls down an exponential, so after this many tries it alternates with bisection.
_NEWTON_TRIES = 4
# A grid's first lengths reach this factor to either side of Newton's. Later ones reach this factor
# beyond a bracket that is open.
_NEAR, _FAR = 8.0, 2.0**16
# The secant will do between two lengths whose slopes are down to this share.
_SECANT = 0.6
# So many grids narrow a bracket to rounding.
_GRIDS = 10


class _Newton(NamedTuple):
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

    def attempt(state: _Newton) -> _Newton:
        t, slope, low, high, curvature, tries = state
        curvature = xp.when(tries > 0, lambda: curvature_at(t), curvature)
        halfway = xp.where(low > 0, xp.sqrt(low) * xp.sqrt(high), high / 16)
        halfway = xp.where(xp.isinf(high), 8 * t + 1, halfway)
        guess = t - slope / (stiffness + curvature)
        trusted = (low < guess) & (guess < high) & ((tries < _NEWTON_TRIES) | (tries % 2 == 1))
        t = xp.where(trusted, guess, halfway)
        slope = slope_at(t)
        low, high = xp.where(slope < 0, t, low), xp.where(slope < 0, high, t)
        return _Newton(t, slope, low, high, curvature, tries + 1)

    def found(state: _Newton) -> Array:
        return xp.abs(state.slope) <= _FLAT * xp.abs(first)

    def going(state: _Newton) -> Array:
        return active & (first < 0) & ~found(state) & (state.tries < _TRIES)

    zero = xp.zeros_like(first)
    start = _Newton(zero, first, zero, zero + xp.inf, first_curvature, xp.int32(0))
    end = xp.while_loop(going, attempt, start)
    return xp.where(found(end), end.t, end.low), end.curvature


class Bracket(NamedTuple):
    """The lengths between which a root lies, and how many grids have been tried."""

    low: Array
    high: Array
    grids: Array

    @classmethod
    def whole(cls, like: Array) -> "Bracket":
        """Return the bracket before any try."""
        return cls(xp.zeros_like(like), xp.full_like(like, xp.inf), xp.int32(0))


def grid_search(
    slope_at: Callable[[Array], Array], first: Array, newton: Array, bracket: Bracket, count: int
) -> tuple[Array, Bracket]:
    """Try `count` lengths at once, so that an accelerator need not wait for the host.

    Returns:
        A near root and the whole bracket. Or else 0, and a narrower bracket to try again with.
    """
    low, high, grids = bracket
    newton = xp.where((newton > 0) & xp.isfinite(newton), newton, 1)
    start = xp.where(low > 0, low, high / _FAR)
    end = xp.where(xp.isinf(high), low * _FAR, high)
    # The first grid is densest at Newton's length, which is usually near.
    around, between = (np.linspace(a, 1, count, dtype=first.dtype) for a in (-1, 0))
    t = xp.where(
        grids == 0,
        newton * _NEAR ** (around * np.abs(around)),
        start * xp.exp(xp.log(end / start) * between),
    )
    slopes = xp.stack([slope_at(t[i]) for i in range(count)])
    falls = slopes < 0
    low, high = xp.max(xp.where(falls, t, low)), xp.min(xp.where(falls, high, t))
    down = xp.max(xp.where(falls, slopes, first))
    up = xp.min(xp.where(slopes >= 0, slopes, xp.inf))

    secant = xp.maximum(-down, up) <= -_SECANT * first
    root = xp.where(up <= -_FLAT * first, high, low)
    root = xp.where(secant, low + (high - low) * (down / (down - up)), root)
    found = secant | (xp.minimum(-down, up) <= -_FLAT * first) | (grids >= _GRIDS) | ~(first < 0)
    narrower = Bracket(low, high, grids + 1)
    return xp.where(found & (first < 0), root, 0), xp.select(found, Bracket.whole(low), narrower)
