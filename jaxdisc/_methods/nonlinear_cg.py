"""Nonlinear conjugate gradients, preconditioned by an occasional Hessian, on

    ½ penalty ‖u‖² + Σ (costᵢ / κ) φ(eᵢ),    where e moves as κ·y·(z·u + c) does.

With a fresh and exact Hessian a step is Newton's. Each step reads z twice, and its line search not
at all. e is carried along and never recomputed, and the multipliers α = −cost·φ′(e) are carried in
twice the precision. So they can meet the optimality conditions far more closely than those of the
rounded plane would. The problem may be a `Problem` or a `Softmax`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.preconditioner import Preconditioner
from jaxdisc._methods.hessians import preconditioner
from jaxdisc._methods.line_search import Bracket, grid_search, line_search
from jaxdisc._model.curve import SLOPE_ROUNDING
from jaxdisc._model.problem import inner
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import hessian_rows
from jaxdisc._runtime.numerics import epsilon, positive_or_one, two_sum

#: No row is favoured by more than this, so that a sample still has room for the others.
MOST_LEVERAGE = 100.0
#: A Hessian is kept for as long as each step cuts the decrement to this share.
FAST = 0.2
# A step is fine if it changes the multipliers by under this many eps.
_FINE = 1000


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
    bracket: Bracket | None


def iterate_at(
    problem: Any, u: Array, c: Array, e: Array, excess: Array | None = None, low: bool = False
) -> Iterate:
    """Return the iterate with these values and κ = 1. Its sums are unset until `refreshed`."""
    zero, samples = xp.zeros_like(problem.cost[0]), 0 < hessian_rows(problem.size) < problem.size.n
    return Iterate(
        u=u,
        c=c,
        e=e,
        kappa=zero + 1,
        excess=excess,
        alpha=problem.multipliers(e),
        low=xp.zeros_like(e) if low else None,
        v=xp.zeros_like(u),
        imbalance=xp.zeros_like(c),
        drift=zero + xp.inf,
        leverage=xp.zeros_like(problem.cost) if samples else None,
    )


def curvatures(problem: Any, it: Iterate) -> Array:
    """Return each row's weight in the Hessian."""
    return problem.curvature(it.e) * it.kappa


def _followed(
    problem: Any, it: Iterate, slope: Array, e: Array, change: Array
) -> tuple[Array, ...]:
    """Return α at e, its low part, and its change, given the `change` along its tangent.

    A new slope has new rounding errors, which would drown a small step. So α follows its tangent
    for as long as that stays within rounding of the slope.
    """
    assert it.low is not None
    alpha, low = two_sum(it.alpha, it.low + change)
    near = xp.abs(alpha - slope) < SLOPE_ROUNDING * epsilon(e) * problem.sensitivity(e, slope)
    near = near & problem.is_feasible(alpha)
    alpha, low = problem.conserved(xp.where(near, alpha, slope), xp.where(near, low, 0))
    return alpha, low, (alpha - it.alpha) + (low - it.low)


def refreshed(
    problem: Any, it: Iterate, de: Array, tangent: Any = None, fine: Array | bool = False
) -> Iterate:
    """Move e by `de`, and bring α and its sums up to date. A `fine` move needs α's `tangent`."""
    e = it.e + de
    slope = problem.multipliers(e)
    if it.low is None:
        alpha, low, change = slope, None, slope - it.alpha
    else:
        alpha, low, change = xp.only_if(
            fine,
            lambda: _followed(problem, it, slope, e, -tangent(de)),
            lambda: (slope, xp.zeros_like(e), slope - it.alpha - it.low),
        )
    return with_sums(problem, it._replace(e=e, alpha=alpha, low=low), change)


def with_sums(problem: Any, it: Any, change: Array) -> Any:
    """Return an iterate with its `v`, `imbalance` and `drift` updated for a change of its α.

    While α changes little, the sums take only its change. Their rounding then stands still and
    doesn't disturb convergence, and sums that were set exactly stay exact.
    """
    alpha, drift = it.alpha, it.drift + problem.total(xp.abs(change))
    anew = ~(drift < xp.sum(xp.abs(alpha)) / 2)
    v, imbalance = problem.sums(xp.select(anew, alpha, change))
    return it._replace(
        v=problem.centred(xp.select(anew, v, it.v + v)),
        imbalance=problem.centred(xp.where(anew, 0, it.imbalance) + imbalance),
        drift=xp.where(anew, 0, drift),
    )


def preconditioner_at(
    problem: Any, it: Iterate, draw: Array, active: Array, damping: float = 0.0
) -> Preconditioner:
    """Return the inverse Hessian at an iterate, from a sample of the rows if there are many."""
    return preconditioner(problem, curvatures(problem, it), it.leverage, draw, active, damping)


def direction_at(
    problem: Any, inverse: Preconditioner, it: Iterate, last: Direction | None = None
) -> Direction:
    """Return the next direction: conjugate to the `last`, by Polak and Ribière's rule."""
    g, g0 = problem.penalty * it.u - it.v, -it.imbalance
    du, dc, decrement = inverse.apply(g, g0)
    if last is None:
        return Direction(-du, -dc, -decrement, (du, dc), decrement)
    overlap = inner(g, last.newton[0]) + inner(g0, last.newton[1])
    beta, left = (decrement - overlap) / last.decrement, inner(g, last.u) + inner(g0, last.c)
    conjugate = (beta > 0) & (beta * left < decrement)
    u, c, slope = (xp.where(conjugate, beta * a, 0) for a in (last.u, last.c, left))
    return Direction(u - du, c - dc, slope - decrement, (du, dc), decrement)


def no_direction(it: Iterate) -> Direction:
    """Return the direction of an idle step, which only brings the sums up to date."""
    u, c, zero = (xp.zeros_like(a) for a in (it.u, it.c, it.kappa))
    return Direction(u, c, zero, (u, c), zero + xp.inf)


def step(
    problem: Any,
    inverse: Preconditioner,
    it: Iterate,
    direction: Direction,
    active: Array,
    bracket: Bracket | None,
) -> tuple[Iterate, Bracket | None]:
    """Go to the least point along a direction. A step that is not `active` holds up no batch.

    With a `bracket` it searches one grid, and stays where it is if that takes another.
    """
    idle = xp.isinf(direction.decrement)
    dm = xp.only_if(~idle, lambda: problem.margins(direction.u, direction.c), lambda: 0 * it.e)
    stiffness, tangent = problem.penalty * inner(direction.u, direction.u), problem.tangent(it.e)
    rate = tangent(dm)
    bent = it.kappa * problem.total(rate * dm)
    newton = -direction.slope / (stiffness + bent)
    fine = ~(
        newton * newton * it.kappa * bent > (_FINE * epsilon(dm)) ** 2 * xp.sum(xp.abs(it.alpha))
    )

    def slope(t: Array) -> Array:
        change = problem.multipliers(it.e + t * it.kappa * dm) - it.alpha

        def followed() -> Array:  # So small a change is known better from the tangent.
            linear, size = -t * it.kappa * rate, xp.abs(it.alpha)
            small = (xp.abs(change) < epsilon(dm) ** 0.5 * size) & (xp.abs(linear) < size / 16)
            return xp.where(small, linear, change)

        best = change if it.low is None else xp.only_if(fine, followed, lambda: change)
        return direction.slope + t * stiffness - problem.total(best * dm)

    def curvature(t: Array) -> Array:
        return it.kappa * problem.total(problem.tangent(it.e + t * it.kappa * dm)(dm) * dm)

    if bracket is None:
        t, bent = line_search(slope, curvature, stiffness, direction.slope, bent, active)
    else:
        t, bracket = grid_search(slope, direction.slope, newton, bracket, xp.current_plan().trials)
        bent = xp.fmax(bent, xp.where(t > 0, -direction.slope / t - stiffness, 0))

    def change(rate: Array, a: Array) -> Array:
        return xp.where(t > 0, rate * a, 0)

    if it.leverage is not None:
        moved = dm * dm if dm.ndim == 1 else xp.sum(dm * dm, axis=0) / len(dm)
        leverage = moved * (xp.sum(inverse.intercept_curvature) / positive_or_one(bent))
        it = it._replace(leverage=xp.fmax(it.leverage, xp.minimum(leverage, MOST_LEVERAGE)))
    it = it._replace(
        u=it.u + change(t, direction.u),
        c=it.c + change(t, direction.c),
        excess=None if it.excess is None else it.excess + change(t, dm),
    )
    fine = fine | (t < newton / 16)
    return refreshed(problem, it, change(t * it.kappa, dm), tangent, fine), bracket


def descend(
    problem: Any,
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
        state, last, active, bracket = loop
        it, bracket = step(problem, inverse, state.it, last, active, bracket)
        new = direction_at(problem, inverse, it, last)
        # An idle step ends nothing, so that each round and each stage moves at least once.
        decrement = xp.where(xp.isinf(last.decrement), xp.inf, new.decrement)
        state = test(state._replace(it=it, steps=state.steps + 1), inverse, decrement)
        more = (state.steps < end) | (new.decrement < fast * last.decrement)
        after = _Loop(state, new, going(state) & more, bracket)
        if bracket is None:
            return after
        # A search that needs another grid takes another turn, so that a step has no loop inside.
        again = _Loop(loop.state._replace(it=it), last, active, bracket)
        return xp.select(bracket.grids > 0, again, after)

    bracket = Bracket.whole(direction.slope) if xp.current_plan().trials else None
    start = _Loop(state, direction, going(state), bracket)
    loop = xp.while_loop(lambda loop: loop.active, advance, start)
    return loop.state, loop.direction
