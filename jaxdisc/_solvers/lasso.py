"""An active-set method for the step p that minimises g·p + ½ pᵀHp + Σ thresholdⱼ |θⱼ + pⱼ|.

With the signs of θ + p fixed, that is a quadratic in the nonzero entries. Each turn frees the
zeros that violate optimality the most, solves for the free entries by conjugate gradients, and
searches along the projection of that direction on the orthant, which can make many zeros at once.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.conjugate_gradients import Krylov, iterate
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon
from jaxdisc._solvers.problem import least_subgradient

# A turn may double the support, and may always add this many entries to it.
_FEWEST_ENTERING = 8
# The most turns, the most products in a solve, and the most trials in a search.
_TURNS, _PRODUCTS, _TRIALS = 40, 250, 12
# A search shortens the step by this factor, until it gains this share of what its slope promises.
_SHORTER, _SUFFICIENT = 0.4, 0.01


class Lasso(NamedTuple):
    """The subproblem.

    Attributes:
        times: Multiplies by H, which is positive definite.
        inverse: Given flags of the free entries, returns a preconditioner that is 0 on the others.
        diagonal: That of H.
    """

    theta: Array
    gradient: Array
    threshold: Array
    times: Callable[[Array], Array]
    inverse: Callable[[Array], Callable[[Array], Array]]
    diagonal: Array


class _Turn(NamedTuple):
    """The step so far, and the gradient of the quadratic there.

    Attributes:
        blocked: Whether the last direction left the orthant.
        barred: Zeros that may not enter, since they spoiled the last direction.
        failed: Whether no direction gains, as happens where only rounding is left.
    """

    step: Array
    gradient: Array
    blocked: Array
    barred: Array
    failed: Array
    turns: Array


class _Trial(NamedTuple):
    t: Array
    step: Array
    curved: Array
    gained: Array
    trials: Array


def minimise(lasso: Lasso, forcing: Array | float) -> tuple[Array, Array]:
    """Return a step, and whether the subgradient fell by `forcing` or can fall no more."""

    def residual(state: _Turn) -> Array:
        return least_subgradient(lasso.theta + state.step, state.gradient, lasso.threshold)

    def size(state: _Turn) -> Array:
        return xp.sum(xp.square(residual(state) * scale))

    def going(state: _Turn) -> Array:
        return (size(state) > enough) & ~state.failed & (state.turns < _TURNS)

    def turn(state: _Turn) -> _Turn:
        point, r = lasso.theta + state.step, residual(state)
        free = (point != 0) | (lasso.threshold == 0)
        # After a projection, the entries that are left settle before any other is freed.
        settled = ~state.blocked | (xp.sum(xp.where(free, xp.square(r * scale), 0)) <= enough)
        violation = xp.where(free | state.barred | ~settled, 0, xp.abs(r) * scale)
        free = free | _entering(violation, xp.sum(free, dtype=xp.int32))
        r = xp.where(free, r, 0)
        orthant = xp.where(lasso.threshold > 0, xp.sign(xp.where(point == 0, -r, point)), 0)
        direction = _newton(lasso, free, r, point, enough / 2)
        found = _search(lasso, state.step, orthant, r, direction)
        outside, turns = orthant * (point + direction) < 0, state.turns + 1
        new = _Turn(found.step, state.gradient + found.curved, xp.any(outside), none, no, turns)
        wrong = outside & (point == 0)
        again = state._replace(barred=state.barred | wrong, failed=~xp.any(wrong), turns=turns)
        return xp.select(found.gained, new, again)

    scale, no, none = xp.rsqrt(lasso.diagonal), xp.array(False), xp.zeros(lasso.theta.shape, bool)
    start = _Turn(xp.zeros_like(lasso.theta), lasso.gradient, no, none, no, xp.int32(0))
    # The gradient cancels the threshold, so a subgradient is known no better than this.
    cancelled = xp.where(lasso.theta == 0, 0, epsilon(scale) * lasso.threshold * scale)
    enough = xp.maximum(forcing * forcing * size(start), xp.vdot(cancelled, cancelled))
    end = xp.while_loop(going, turn, start)
    return end.step, (size(end) <= enough) | end.failed


def _entering(violation: Array, support: Array) -> Array:
    """Flag the greatest violations."""
    most = xp.maximum(support, _FEWEST_ENTERING)

    def cut() -> Array:
        return xp.take(xp.sort(violation.ravel()), xp.maximum(violation.size - most, 0)[None])[0]

    least = xp.when(
        xp.sum(violation > 0, dtype=xp.int32) > most, cut, xp.zeros((), violation.dtype)
    )
    return (violation > 0) & (violation >= least)


def _newton(lasso: Lasso, free: Array, r: Array, point: Array, enough: Array) -> Array:
    """Return −H⁻¹r on the free entries, by conjugate gradients that may stop anywhere."""
    inverse = lasso.inverse(free)

    def precondition(residual: Array) -> tuple[Array, Array]:
        newton = inverse(residual)
        return newton, xp.sum(residual * newton)

    def going(state: Krylov, _: Array) -> Array:
        left = xp.sum(state.residual * (state.residual / lasso.diagonal))
        # Once the kinks that it has crossed cost more than it gains, a closer solve is wasted.
        crossed = xp.sum(lasso.threshold * xp.maximum(-xp.sign(point) * (point + state.u), 0))
        useful = (left > enough) & (2 * crossed < -xp.sum(r * state.u))
        return (useful & (state.steps < _PRODUCTS)) | (state.steps == 0)

    return iterate(lambda p: xp.where(free, lasso.times(p), 0), precondition, -r, going).u


def _search(lasso: Lasso, step: Array, orthant: Array, r: Array, direction: Array) -> _Trial:
    """Backtrack along the projected direction, as far as the first entry that it takes to 0."""
    point = lasso.theta + step
    reach = xp.where(orthant * direction < 0, -point / direction, xp.inf)
    first = xp.min(xp.where(reach > 0, reach, xp.inf))

    def trial(state: _Trial) -> _Trial:
        t = state.t
        new = xp.where(reach <= t, -lasso.theta, step + t * direction)
        curved = lasso.times(new - step)
        slope = xp.sum(r * (new - step))
        gained = xp.sum((new - step) * curved) / 2 < (_SUFFICIENT - 1) * slope
        # The steps shorten fast enough to end at the first breakpoint with trials to spare.
        shorter = t * xp.minimum(_SHORTER, xp.minimum(first, 1) ** (2 / _TRIALS))
        trials = xp.where(t > first, state.trials + 1, _TRIALS)
        return _Trial(xp.maximum(shorter, first), new, curved, gained, trials)

    start = _Trial(xp.ones_like(first), step, xp.zeros_like(step), xp.array(False), xp.int32(0))
    return xp.while_loop(lambda state: ~state.gained & (state.trials < _TRIALS), trial, start)
