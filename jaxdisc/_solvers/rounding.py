"""From θ to the plane that the user gets: one of x itself, in the result's dtype."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg.double_word import score_at
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul, power_of_two
from jaxdisc._solvers.problem import Problem

# A plane that hugs a kink is scaled up by between these shares of the tolerance. A looser
# tolerance than the third number needs no more, and would only make w too long.
_LEAST_CLEARANCE, _MOST_CLEARANCE, _LOOSEST = 1 / 8, 1 / 3, 1e-4
# So many scales may be tried, each of which rounds differently.
_SCALES = 64
# A coefficient moves by at most this many ulps, so that b rounds well.
_NUDGE = 15
# A plain w · centre is right enough up to this size.
_PLAIN_SCORE = 16


class Fold(NamedTuple):
    """A `middle` of one problem's rows, measured from the centre, and a design of `x` about 0."""

    middle: Array
    x: Any


class Goal(NamedTuple):
    """What the user gets.

    Attributes:
        centre: The point that the design's rows are measured from.
        dtype: That of the results.
        x_eps: The rounding of x as it was given.
        wants_e: Whether a derivative will need e.
        spread: About that of each column, or 0.
        fold: For a problem with a mask of its own, whose rows may lie far from the centre.
    """

    centre: Array
    rtol: Array
    dtype: Any
    x_eps: float
    wants_e: bool
    spread: Any = 0.0
    fold: Fold | None = None

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    @property
    def clearance(self) -> Array:
        """How far beyond the kink to put support points, since C multiplies any shortfall."""
        return xp.maximum(_LEAST_CLEARANCE * xp.minimum(self.rtol, _LOOSEST), 2 * self.eps)

    def rounded(self, a: Array) -> Array:
        return xp.rounded_to(a, self.dtype)


class Rounded(NamedTuple):
    """The rounded `w` and `b` of `scale` · θ, and that rounded plane as a `theta` again.

    Each keeps the dtype of θ, and b has a last axis of 1.
    """

    w: Array
    b: Array
    theta: Array
    scale: Any


def rounded(
    problem: Problem, goal: Goal, theta: Array, scale: Any = 1.0, nudge: bool = False
) -> Rounded:
    """Round w, refit b to keep the score at the rows' centre, and round that, after a `nudge`."""
    w, c = goal.rounded(scale * theta[..., :-1]), scale * (theta[..., -1:] + problem.base)
    if goal.fold is not None:
        c = c + matmul(scale * theta[..., :-1] - w, goal.fold.middle)[..., None]
    b = problem.centred(c - matmul(w, goal.centre)[..., None])
    if nudge and problem.fit_intercept and goal.dtype != theta.dtype:
        far = xp.max(xp.abs(b)) > _NUDGE
        w, b = xp.only_if(far, lambda: nudged(goal, w, b), lambda: (w, b))
    b = goal.rounded(b)
    return Rounded(w, b, located(problem, goal, w, b), scale)


def best_rounded(
    problem: Problem,
    goal: Goal,
    theta: Array,
    scale: Any,
    harm: Callable[[Array], Array],
    refit: Callable[[Array], Array] | None = None,
) -> Rounded:
    """Try a scale, and then others from 1 to a little over, until rounding is harmless.

    `harm` returns what a rounded θ loses, as a share of what it may. `refit` returns a θ with the
    best intercept for its w.
    """
    stride = goal.clearance * (_MOST_CLEARANCE / _LEAST_CLEARANCE / _SCALES)

    def attempt(search: tuple[Rounded, Array, Array]) -> tuple[Rounded, Array, Array]:
        best, least, k = search
        factor = xp.where(k == 0, scale, 1 + stride * (k - 1))
        if refit is None:
            plane = rounded(problem, goal, theta, factor)
        else:
            scaled = refit(xp.concatenate([goal.rounded(factor * theta[:-1]), theta[-1:]]))
            plane = rounded(problem, goal, scaled)._replace(scale=factor)
        lost = harm(plane.theta)
        best, least = xp.select((lost < least) | (k == 0), (plane, lost), (best, least))
        return best, least, k + 1

    zero = xp.zeros_like(stride)
    first = Rounded(theta[:-1], theta[-1:], theta, zero), zero + xp.inf, zero
    return xp.while_loop(lambda s: (s[1] > 1) & (s[2] <= _SCALES), attempt, first)[0]


def clearing_scale(problem: Problem, goal: Goal, theta: Array, alpha: Array) -> Array | float:
    """Return a factor a little over 1 for a hinge that is all but a hard margin, and else 1.

    Its support points lie so near the kink that C would multiply the rounding of the plane.
    """
    # Beside an offset, scaling would move some rows the wrong way.
    if not problem.is_kinked or problem.has_offset:
        return 1.0
    # At the optimum ‖w‖² = Σαm, so this compares the average m with 1.
    mass, square = xp.sum(alpha), xp.vdot(problem.penalty * theta, theta)
    hard = mass < (1 + goal.rtol if problem.is_smooth else 2) * square
    return xp.where(hard, 1 + goal.clearance, 1)


def located(problem: Problem, goal: Goal, w: Array, b: Array) -> Array:
    """Return the θ of a plane in the result's dtype. Its b may cancel nearly all of w · centre."""

    def plain() -> Array:
        return b + matmul(w, goal.centre)[..., None]

    def in_two_words() -> Array:
        planes = Hyperplane(w.reshape(-1, w.shape[-1]), b.reshape(-1))
        return xp.vmap(lambda plane: score_at(plane, goal.centre))(planes).reshape(b.shape)

    if w.dtype != goal.dtype or not problem.fit_intercept:
        c = plain()
    else:
        far = xp.max(matmul(xp.abs(w), xp.abs(goal.centre))) > _PLAIN_SCORE
        c = xp.only_if(far, in_two_words, plain)
    return xp.concatenate([w, c - problem.base], axis=-1)


def nudged(goal: Goal, w: Array, b: Array, most: int = _NUDGE) -> tuple[Array, Array]:
    """Return a plane a few ulps of w away, with the same score at the centre, whose b rounds best.

    Beside a column of dates or ids b is in the millions, and its rounding moves every score. Each
    ulp of that column's coefficient gives it another rounding, and moves the scores far less.
    """
    centre = goal.centre if goal.fold is None else goal.centre + goal.fold.middle
    eps, terms = goal.eps, xp.abs(w * centre)
    largest = (terms == xp.max(terms, axis=-1)[..., None]) & (terms > 0)
    ulp = xp.where(largest, eps * power_of_two(xp.abs(w)), 0)
    ulps = xp.arange(-most, most + 1, dtype=w.dtype)
    choices = b - ulps * matmul(ulp, centre)[..., None]
    moved = eps + xp.sum(ulp * goal.spread, axis=-1)[..., None]
    miss = xp.abs(goal.rounded(choices) - choices) + moved * xp.abs(ulps)
    # The intercepts of a softmax must still sum to 0, to their rounding.
    near = xp.abs(choices - b) <= most * eps * xp.abs(b)
    best = xp.argmax(xp.where(near, -miss, -xp.inf), axis=-1)
    new = goal.rounded(w + (best - most).astype(w.dtype)[..., None] * ulp)
    return new, b - matmul(new - w, centre)[..., None]
