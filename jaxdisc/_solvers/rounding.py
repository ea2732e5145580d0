"""From θ to the plane that the user gets: one of x itself, in the result's dtype."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg.double_word import score_at
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul, power_of_two
from jaxdisc._solvers.problem import Binary, Problem

# A plane that hugs a kink is scaled up by this share of the tolerance.
_CLEARANCE = 1 / 8
# A coefficient moves by at most this many ulps, so that b rounds well.
_NUDGE = 15


class Goal(NamedTuple):
    """What the user gets.

    Attributes:
        centre: The point that the design's rows are measured from.
        dtype: That of the results.
        x_eps: The rounding of x as it was given.
        wants_e: Whether a derivative will need e.
    """

    centre: Array
    rtol: Array
    dtype: Any
    x_eps: float
    wants_e: bool

    def rounded(self, a: Array) -> Array:
        return xp.rounded_to(a, self.dtype)


def rounded_plane(problem: Problem, goal: Goal, theta: Array) -> tuple[Array, Array]:
    """Return w, and b with a last axis of 1. Each is rounded, but keeps the dtype of θ."""
    w = goal.rounded(theta[..., :-1])
    b = problem.centred(theta[..., -1:] - matmul(w, goal.centre)[..., None])
    if problem.fit_intercept and goal.dtype != theta.dtype:
        far = xp.max(xp.abs(b)) > _NUDGE
        w, b = xp.only_if(far, lambda: _nudged(goal, w, b), lambda: (w, b))
    return w, goal.rounded(b)


def at_centre(goal: Goal, w: Array, b: Array) -> Array:
    """Return the score at the centre, where b may cancel nearly all of w · centre."""
    if w.dtype == np.float64:
        return b + matmul(w, goal.centre)[..., None]
    planes = Hyperplane(w.reshape(-1, w.shape[-1]), b.reshape(-1))
    return xp.vmap(lambda plane: score_at(plane, goal.centre))(planes).reshape(b.shape)


def _nudged(goal: Goal, w: Array, b: Array) -> tuple[Array, Array]:
    """Return a plane a few ulps of w away, with the same score at the centre, whose b rounds best.

    Beside a column of dates or ids b is in the millions, and its rounding moves every score. Each
    ulp of that column's coefficient gives it another rounding, and costs the scores only an eps.
    """
    eps, terms = float(np.finfo(goal.dtype).eps), xp.abs(w * goal.centre)
    largest = (terms == xp.max(terms, axis=-1)[..., None]) & (terms > 0)
    ulp = xp.where(largest, eps * power_of_two(xp.abs(w)), 0)
    ulps = xp.arange(-_NUDGE, _NUDGE + 1, dtype=w.dtype)
    choices = b - ulps * matmul(ulp, goal.centre)[..., None]
    miss = xp.abs(goal.rounded(choices) - choices) + eps * xp.abs(ulps)
    # The intercepts of a softmax must still sum to 0, to their rounding.
    near = xp.abs(choices - b) <= _NUDGE * eps * xp.abs(b)
    best = xp.argmax(xp.where(near, -miss, -xp.inf), axis=-1)
    new = goal.rounded(w + (best - _NUDGE).astype(w.dtype)[..., None] * ulp)
    return new, b - matmul(new - w, goal.centre)[..., None]


def clearing_scale(problem: Problem, goal: Goal, theta: Array, alpha: Array) -> Array | float:
    """Return a factor a little over 1 for a hinge that is all but a hard margin, and else 1.

    Its support points lie so near the kink that C would multiply the rounding of the plane.
    """
    if not isinstance(problem, Binary) or problem.curve.loss.softness is None:
        return 1.0
    square = xp.vdot(problem.penalty * theta, theta)
    # At the optimum ‖w‖² = Σαm, so this says that 1 − m is under the tolerance on average.
    return xp.where(xp.sum(alpha) < (1 + goal.rtol) * square, 1 + _CLEARANCE * goal.rtol, 1)
