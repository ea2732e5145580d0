"""Nonlinear conjugate gradients, preconditioned by an occasional Hessian, on

    ½ penalty ‖u‖² + Σ (costᵢ / κ) φ(eᵢ),    where e moves as κ·y·(z·u + c) does.

With a fresh and exact Hessian a step is Newton's. Each step reads z twice, and its line search not
at all. e is carried along and never recomputed, and the multipliers α = −cost·φ′(e) are carried in
twice the precision. So they can meet the optimality conditions far more closely than those of the
rounded plane would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.preconditioner import Preconditioner, cholesky, matrix_free
from jaxdisc._linalg.sampling import sample_rows
from jaxdisc._methods.line_search import line_search
from jaxdisc._model.curve import SLOPE_ROUNDING
from jaxdisc._model.problem import Problem
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import hessian_rows
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one, two_sum

# No row is favoured by more than this, so that a sample still has room for the others.
_MOST_LEVERAGE = 100.0
#: A Hessian is kept for as long as each step cuts the decrement to this share.
FAST = 0.2


class Iterate(NamedTuple):
    """A plane `(u, c)` with its multipliers.

    Attributes:
        excess: m − 1, where e is not a function of m alone. Otherwise None.
        low: What `alpha` lost in rounding, or None if that is not kept.
        v: Σ αᵢyᵢzᵢ.
        imbalance: Σ αᵢyᵢ, or 0 without an intercept.
        drift: The total change of α since those two sums were last formed anew.
        leverage: How far recent steps moved each row, squared and against the mean. None if the
            Hessian takes no sample. A sample that missed a rare feature lets its rows move far,
            so favouring them mends the next sample.
    """

    u: Array
    c: Array
    e: Array
    kappa: Array
    excess: Array | None
    alpha: Array
    low: Array | None
    v: Array
    imbalance: Array
    drift: Array
    leverage: Array | None


class Direction(NamedTuple):
    """A search direction in `(u, c)` and its slope, then H⁻¹g and the decrement gᵀH⁻¹g."""

    u: Array
    c: Array
    slope: Array
    newton: tuple[Array, Array]
    decrement: Array


class _Loop(NamedTuple):
    state: Any
    direction: Direction
    active: Array


def iterate_at(
    problem: Problem, u: Array, c: Array, e: Array, excess: Array | None = None, low: bool = False
) -> Iterate:
    """Return the iterate with these values and κ = 1. Its sums are unset until `refreshed`."""
    zero, zeros = xp.zeros_like(c), xp.zeros_like(e)
    return Iterate(
        u=u,
        c=c,
        e=e,
        kappa=zero + 1,
        excess=excess,
        alpha=problem.cost * problem.curve.slope(e),
        low=zeros if low else None,
        v=xp.zeros_like(u),
        imbalance=zero,
        drift=zero + xp.inf,
        leverage=zeros if 0 < hessian_rows(problem.design.size) < len(e) else None,
    )


def curvatures(problem: Problem, it: Iterate) -> Array:
    """Return each row's weight in the Hessian."""
    return problem.cost * problem.curve.curvature(it.e) * it.kappa


def _multipliers(
    problem: Problem, it: Iterate, de: Array, tangent: Array
) -> tuple[Array, Array | None, Array]:
    """Return α after e has moved by `de`, its low part, and its change.

    A new slope has new rounding errors, which would drown a small step. So α follows its `tangent`,
    the rate −dα/de, for as long as that stays within rounding of the slope.
    """
    e = it.e + de
    slope = problem.cost * problem.curve.slope(e)
    if it.low is None:
        return slope, None, slope - it.alpha
    alpha, low = two_sum(it.alpha, it.low - tangent * de)
    near = xp.abs(alpha - slope) < SLOPE_ROUNDING * epsilon(e) * (slope + tangent * xp.abs(e))
    near = near & (alpha <= problem.cost * problem.curve.loss.dual_limit)
    alpha, low = xp.where(near, alpha, slope), xp.where(near, low, 0)
    return alpha, low, (alpha - it.alpha) + (low - it.low)


def refreshed(problem: Problem, it: Iterate, de: Array, tangent: Array) -> Iterate:
    """Move e by `de`, and bring α and its sums up to date with it.

    While α changes little, the sums take only its change. Their rounding then stands still and
    doesn't disturb convergence, and sums that were set exactly stay exact.
    """
    alpha, low, change = _multipliers(problem, it, de, tangent)
    drift = it.drift + problem.total(xp.abs(change))
    anew = ~(drift < xp.sum(alpha) / 2)
    r = problem.sign * xp.where(anew, alpha, change)
    total = xp.sum(r) if problem.fit_intercept else xp.zeros_like(drift)
    return it._replace(
        e=it.e + de,
        alpha=alpha,
        low=low,
        v=xp.where(anew, 0, it.v) + problem.design.rmatvec(r),
        imbalance=xp.where(anew, 0, it.imbalance) + total,
        drift=xp.where(anew, 0, drift),
    )


def preconditioner_at(
    problem: Problem, it: Iterate, draw: Array, active: Array, damping: float = 0.0
) -> Preconditioner:
    """Return the inverse Hessian at an iterate, from a sample of the rows if there are many."""
    design, weight = problem.design, curvatures(problem, it)
    terms, sample = (problem.penalty + damping, problem.fit_intercept), None
    if it.leverage is not None:
        sample = sample_rows(design.z, weight, 1 + it.leverage, hessian_rows(design.size), draw)
    if not design.size.factored:
        return matrix_free(design, weight, *terms, sample)
    if sample is None:
        return cholesky(design, weight, *terms, active)
    inverse = cholesky(Design(sample.z, design.offset), sample.weight, *terms, active)
    return inverse._replace(intercept_curvature=positive_or_one(xp.sum(weight)))


def direction_at(
    problem: Problem, inverse: Preconditioner, it: Iterate, last: Direction | None = None
) -> Direction:
    """Return the next direction: conjugate to the `last`, by Polak and Ribière's rule."""
    g, g0 = problem.penalty * it.u - it.v, -it.imbalance
    du, dc, decrement = inverse.apply(g, g0)
    if last is None:
        return Direction(-du, -dc, -decrement, (du, dc), decrement)
    overlap = matmul(g, last.newton[0]) + g0 * last.newton[1]
    beta, left = (decrement - overlap) / last.decrement, matmul(g, last.u) + g0 * last.c
    conjugate = (beta > 0) & (beta * left < decrement)
    u, c, slope = (xp.where(conjugate, beta * a, 0) for a in (last.u, last.c, left))
    return Direction(u - du, c - dc, slope - decrement, (du, dc), decrement)


def no_direction(it: Iterate) -> Direction:
    """Return the direction of an idle step, which only brings the sums up to date."""
    zeros, zero = xp.zeros_like(it.u), xp.zeros_like(it.c)
    return Direction(zeros, zero, zero, (zeros, zero), zero + xp.inf)


def step(
    problem: Problem, inverse: Preconditioner, it: Iterate, direction: Direction, active: Array
) -> Iterate:
    """Go to the least point along a direction. A step that is not `active` holds up no batch."""
    dm = problem.margins(direction.u, direction.c)
    stiffness = problem.penalty * matmul(direction.u, direction.u)

    tangent = problem.cost * problem.curve.curvature(it.e)

    def slope(t: Array) -> Array:
        de = t * it.kappa * dm
        change = problem.cost * problem.curve.slope(it.e + de) - it.alpha
        if it.low is not None:  # So small a change is known better from the tangent.
            small = xp.abs(change) < epsilon(de) ** 0.5 * it.alpha
            change = xp.where(small & (tangent * xp.abs(de) < it.alpha / 16), -tangent * de, change)
        return direction.slope + t * stiffness - problem.total(change * dm)

    def along(weight: Array) -> Array:
        return it.kappa * problem.total(weight * dm * dm)

    def curvature(t: Array) -> Array:
        return along(problem.cost * problem.curve.curvature(it.e + t * it.kappa * dm))

    t, bent = line_search(slope, curvature, stiffness, direction.slope, along(tangent), active)

    def change(rate: Array, a: Array) -> Array:
        return xp.where(t > 0, rate * a, 0)

    if it.leverage is not None:
        leverage = dm * dm * (inverse.intercept_curvature / positive_or_one(bent))
        it = it._replace(leverage=xp.fmax(it.leverage, xp.minimum(leverage, _MOST_LEVERAGE)))
    it = it._replace(
        u=it.u + change(t, direction.u),
        c=it.c + change(t, direction.c),
        excess=None if it.excess is None else it.excess + change(t, dm),
    )
    return refreshed(problem, it, change(t * it.kappa, dm), tangent)


def descend(
    problem: Problem,
    inverse: Preconditioner,
    state: Any,
    direction: Direction,
    end: Array,
    going: Callable[[Any], Array],
    test: Callable[[Any, Preconditioner, Array], Any],
    fast: float = FAST,
) -> tuple[Any, Direction]:
    """Step with one Hessian up to step `end`, and on while each cuts the decrement to `fast`.

    `state` is a record with the fields `it` and `steps`. After each step the convergence `test`
    updates it, given the decrement, and `going` says whether to go on. `direction` is the first,
    and the one that would come next is returned with the state.
    """

    def advance(loop: _Loop) -> _Loop:
        state, last, active = loop
        it = step(problem, inverse, state.it, last, active)
        new = direction_at(problem, inverse, it, last)
        # An idle step ends nothing, so that each round and each stage moves at least once.
        decrement = xp.where(xp.isinf(last.decrement), xp.inf, new.decrement)
        state = test(state._replace(it=it, steps=state.steps + 1), inverse, decrement)
        more = (state.steps < end) | (new.decrement < fast * last.decrement)
        return _Loop(state, new, going(state) & more)

    loop = xp.while_loop(lambda loop: loop.active, advance, _Loop(state, direction, going(state)))
    return loop.state, loop.direction
