"""Tell which rows support the hinge's plane, by Mehrotra's interior-point method.

With the excess e = m − 1, the optimum satisfies

    u = Σ αᵢyᵢzᵢ,    Σ αᵢyᵢ = 0,    e = p − q,    α p = 0,    (cost − α) q = 0,

where α, cost − α, p and q are all at least 0. The method keeps the two products near a small μ,
and drives that down. About a dozen steps do, however many rows change sides on the way.

Which factor of a product is bound for 0 shows in the share of it that a Newton step would remove:
nearly all, or nearly none. These shares are Tapia's indicators, and no unit enters them.
"""

from typing import NamedTuple

import jax
from jax import Array

from jaxdisc._methods import kkt
from jaxdisc._methods.kkt import Factor, Point, Step, WorkingRows
from jaxdisc._model import hinges
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, weighted_mean

# Against the scale of the scores, μ starts no lower than the first, since a start that hugs the
# bounds allows only short steps. The indicators are trusted once it is below the second.
_LEAST_START, _TRUSTED = 1e-3, 1e-4
# If w tends to 0, the scale falls with μ. Then both need only fall to this power of eps of the
# run's reach, well before the rounding of the margins tells rows apart that tie.
_COLLAPSED = 0.35
# A row is told from a support point if its excess is above √μ. So a thorough run takes μ down to
# nearly eps², and another stops at a lesser power of eps, or at the third number.
_DEEPEST, _DEEP, _LEAST_FLOOR = 1.7, 1.3, 1e-15
# A step goes this share of the way to the nearest bound.
_SHARE = 0.99
# A run that takes four times the usual steps has met rounding.
_MOST_STEPS = 50
# An indicator this near to 0 or 1 is clear. Where both factors vanish each tends to ½, and such a
# row counts as at its bound.
_CLEAR, _VANISHING = 0.1, 0.3


class State(NamedTuple):
    """An interior point.

    Attributes:
        room: `[2, n]`: α and cost − α, in each row's unit.
        slack: `[2, n]`: p and q.
        indicator: `[2, n]`: the share of each room that the last Newton step would have removed.
        reach: The size of the run's changes of the margins, whose rounding they carry.
        solved: Whether the indicators tell every row's side, as far as rounding allows.
    """

    point: Point
    room: Array
    slack: Array
    factor: Factor
    indicator: Array
    reach: Array
    solved: Array
    steps: Array

    def bounds(self) -> Array:
        """Return `[2, n]` flags: the rows whose α is bound for 0, and for its cost."""
        return (self.indicator > _VANISHING) & (self.room <= self.room[::-1])


def minimise(rows: WorkingRows, start: Point, thorough: Array, budget: Array) -> State:
    """Take at most `budget` steps. A `thorough` run goes on until only rounding is left."""
    unit, eps = hinges.units(start.alpha, rows.cost), epsilon(rows.z)

    def scale(point: Point) -> Array:
        return hinges.score_scale(matmul(rows.z, point.u), point.alpha)

    first = _centred(rows, unit, start, xp.where(scale(start) > 0, scale(start), eps))
    floor = first.reach * xp.where(
        thorough, eps**_DEEPEST, xp.full_like(first.reach, max(eps**_DEEP, _LEAST_FLOOR))
    )

    def going(loop: tuple[State, Array]) -> Array:
        state, sound = loop
        return sound & ~state.solved & (state.steps < xp.minimum(budget, _MOST_STEPS))

    def advance(loop: tuple[State, Array]) -> tuple[State, Array]:
        state = loop[0]
        new, mu = _step(rows, unit, state, going(loop)), _mu(rows, state.room, state.slack)
        clear = xp.all(xp.minimum(xp.abs(new.indicator), xp.abs(1 - new.indicator)) < _CLEAR)
        now = scale(new.point)
        trusted = (mu <= _TRUSTED * now) | (xp.maximum(mu, now) <= eps**_COLLAPSED * first.reach)
        solved = (clear & trusted & ~thorough) | (mu <= floor)
        sound = xp.isfinite(xp.sum(new.room * new.slack) + xp.sum(new.point.residual))
        return new._replace(solved=solved & sound), sound

    return xp.while_loop(going, advance, (first, xp.array(True)))[0]


def _mu(rows: WorkingRows, room: Array, slack: Array) -> Array:
    return weighted_mean(xp.sum(room * slack, axis=0) / 2, (rows.cost > 0).astype(room.dtype))


def _centred(rows: WorkingRows, unit: Array, point: Point, scale: Array) -> State:
    """Return a state near the point at which all products are equal."""
    kept, distance = rows.cost > 0, xp.abs(point.excess)
    room = xp.stack([point.alpha, rows.cost - point.alpha]) / unit[None]
    # A row counts by the room that it should not have, on its side of the margin.
    doubt = xp.where(kept, xp.clip(xp.where(point.excess > 0, room[0], room[1]), 0, 1), 0)
    mu = xp.clip(weighted_mean(distance, doubt), _LEAST_START * scale, 1)
    lift = xp.where(kept[None], xp.maximum((mu / (distance + 4 * mu))[None] - room, 0), 0)
    room = xp.where(kept[None], room + lift - lift[::-1], 1)
    point = kkt.with_multipliers(rows, point, point.alpha + unit * (lift[0] - lift[1]))
    factor, reach, no = kkt.unfactored(rows), xp.maximum(mu, scale), xp.array(False)
    return State(point, room, mu / room, factor, xp.zeros_like(room), reach, no, xp.int32(0))


def _step(rows: WorkingRows, unit: Array, state: State, active: Array) -> State:
    room, slack, kept = state.room, state.slack, rows.cost > 0
    weight = xp.where(kept, unit / xp.sum(slack / room, axis=0), 0)
    factor = kkt.refactor(rows, state.factor, weight, active)

    def towards(products: Array) -> tuple[Step, Array, Array]:
        aims = products / room
        step = kkt.direction(rows, factor, state.point, aims[0] - aims[1] - state.point.excess)
        droom = xp.stack([step.alpha, -step.alpha]) / unit[None]
        return step, droom, xp.where(kept[None], aims - slack - slack * droom / room, 0)

    def longest(droom: Array, dslack: Array, share: float) -> Array:
        return share / xp.maximum(xp.max(xp.maximum(-droom / room, -dslack / slack)), share)

    _, droom, dslack = towards(xp.zeros_like(room))
    indicator, mu, t = -droom / room, _mu(rows, room, slack), longest(droom, dslack, 1)
    centring = (_mu(rows, room + t * droom, slack + t * dslack) / mu) ** 3
    step, droom, dslack = towards(xp.minimum(centring, 1) * mu - t * droom * dslack)
    t = longest(droom, dslack, _SHARE)
    point = kkt.moved(rows, state.point, jax.tree.map(lambda a: t * a, step))
    room, slack = room + t * droom, slack + t * dslack
    return State(point, room, slack, factor, indicator, state.reach, state.solved, state.steps + 1)
