"""Mehrotra's interior-point method for the hinge, which ends with a `crossover`.

The optimum satisfies

    penalty · θ = Σ αᵢyᵢzᵢ,    e = p − q,    α p = 0,    (cost − α) q = 0,

where α, cost − α, p and q are all at least 0. The method keeps the two products near a small μ,
and drives that down. About a dozen steps do, however many rows change sides on the way.

Which factor of a product is bound for 0 shows in the share of it that a Newton step would remove:
nearly all, or nearly none. These shares are Tapia's indicators, and no unit enters them. Once they
are clear, a crossover tries the sides that they name. If that fails the steps go on.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, positive_or_one, weighted_mean
from jaxdisc._runtime.progress import count_step
from jaxdisc._solvers import crossover, kkt
from jaxdisc._solvers.crossover import Vertex
from jaxdisc._solvers.kkt import Factor, Iterate, Subproblem
from jaxdisc._solvers.problem import excess_at, objective, pull, score_scale
from jaxdisc._solvers.rounding import Goal

# A warm start's slacks are at least this share of the scores, since hugging the bounds allows no
# long step. A cold start's are at least the second number.
_LEAST_START, _COLD_START = 1e-3, 3.0
# A step goes this share of the way to the nearest bound.
_TO_BOUNDARY = 0.99
# An indicator this near to 0 or 1 is clear. Where both factors vanish each tends to ½, and above
# the second number a multiplier counts as on its bound.
_CLEAR, _VANISHING = 0.1, 0.3
# A crossover waits for μ to fall by this factor, or by its square if the indicators are not clear.
_RETRY = 1e-3
# Below a depth of eps^_CARRIED, e and the residual are updated and not recomputed, which would add
# noise. The steps stop at eps^_DEEPEST.
_CARRIED, _DEEPEST = 0.4, 1.6
# A run that takes so many steps has met rounding.
_MOST_STEPS = 100


class _State(NamedTuple):
    """An interior point.

    Attributes:
        room: `[2, n]`: α and cost − α.
        slack: `[2, n]`: p and q.
        indicator: `[2, n]`: the share of each room that the last Newton step would have removed.
        depth: The relative gap: Σ room · slack / (Σα · `score_scale`).
    """

    point: Iterate
    room: Array
    slack: Array
    factor: Factor
    indicator: Array
    mu: Array
    depth: Array
    steps: Array


class _Tries(NamedTuple):
    state: _State
    vertex: Vertex
    going: Array


def minimise(
    rows: Subproblem, goal: Goal, theta: Array, alpha: Array, warm: Array, budget: Array
) -> tuple[Vertex, Array]:
    """Return the optimum or else the best plane seen, and the steps, at most the `budget`.

    A `warm` start is near the optimum.
    """
    limit = xp.minimum(budget, _MOST_STEPS)

    def can_step(state: _State) -> Array:
        return (state.steps < limit) & (state.depth > epsilon(theta) ** _DEEPEST)

    def attempt(tries: _Tries) -> _Tries:
        def going(state: _State) -> Array:
            clear = xp.all(xp.abs(xp.abs(state.indicator - 0.5) - 0.5) < _CLEAR)
            wait = xp.where(clear, _RETRY, _RETRY**2)
            return can_step(state) & (state.mu > wait * tries.state.mu)

        state = xp.while_loop(going, lambda state: _step(rows, state), tries.state)
        sides = (state.indicator > _VANISHING) & (state.room <= state.room[::-1])
        vertex = crossover.vertex(rows, goal, state.point, state.factor, sides)
        return _Tries(state, vertex, ~vertex.optimal & can_step(state))

    first = _centred(rows, theta, alpha, warm)
    start = _Tries(first, crossover.blank(first.point), xp.bool_(True))
    end = xp.while_loop(lambda tries: tries.going, attempt, start)

    def value(point: Iterate | Vertex) -> Array:
        return objective(rows.problem, point.theta, point.e) - xp.vdot(rows.held, point.theta)

    # Interior points first move away from a good start.
    worse = ~end.vertex.optimal & (value(first.point) < value(end.vertex))
    best = xp.select(worse, (first.point.theta, first.point.e), (end.vertex.theta, end.vertex.e))
    return end.vertex._replace(theta=best[0], e=best[1]), end.state.steps


def _mu(rows: Subproblem, room: Array, slack: Array) -> Array:
    kept = rows.problem.cost > 0
    return xp.sum(xp.where(kept, room * slack, 0)) / (2 * xp.sum(kept, dtype=room.dtype))


def _centred(rows: Subproblem, theta: Array, alpha: Array, warm: Array) -> _State:
    """Return a state near a plane and its multipliers, at which all products are equal."""
    problem, usual = rows.problem, weighted_mean(alpha, alpha)
    kept, e = problem.cost > 0, excess_at(problem, theta)
    room = xp.stack([alpha, problem.cost - alpha])
    # A warm start's slack is the mean |e| of the rows whose α is not on the bound that e calls for.
    astray = xp.minimum(xp.where(e > 0, room[0], room[1]), usual)
    least = _LEAST_START * positive_or_one(score_scale(problem, theta, alpha, e))
    slack = xp.maximum(weighted_mean(xp.abs(e), astray), least)
    # Slacks grow only slowly, so those of a cold start must do for the farthest row.
    logs = xp.log(positive_or_one(xp.sum(xp.abs(problem.design.columns), axis=0)))
    farthest = xp.exp(xp.max(xp.where(kept, logs, 0)) - weighted_mean(logs, kept.astype(e.dtype)))
    slack = xp.where(warm, slack, _COLD_START * xp.maximum(farthest, 1))
    floor = xp.minimum(usual * slack / (xp.abs(e) + 4 * slack), problem.cost / 2)
    lift = xp.maximum(floor - room, 0)
    room, mu = xp.where(kept, room + lift - lift[::-1], 1), usual * slack
    point = kkt.iterate_at(rows, theta, xp.where(kept, room[0], 0))
    factor, depth = kkt.unfactored(problem), xp.ones_like(mu)
    return _State(point, room, mu / room, factor, xp.zeros_like(room), mu, depth, xp.int32(0))


def _step(rows: Subproblem, state: _State) -> _State:
    """Take a predictor and a corrector. A step that is not finite ends the run where it stands."""
    count_step()
    problem, point, room, slack, mu = rows.problem, *state[:3], state.mu
    kept = problem.cost > 0
    weight = xp.where(kept, 1 / xp.sum(slack / room, axis=0), 0)
    factor = kkt.refactored(problem, state.factor, weight)

    def towards(products: Array) -> tuple[kkt.Step, Array, Array]:
        aims = products / room
        step = kkt.direction(problem, factor, point.residual, aims[0] - aims[1] - point.e)
        droom = xp.stack([step.alpha, -step.alpha])
        return step, droom, xp.where(kept, aims - slack - slack * droom / room, 0)

    def ratio_test(droom: Array, dslack: Array, share: float) -> Array:
        return share / xp.maximum(xp.max(xp.maximum(-droom / room, -dslack / slack)), share)

    _, droom, dslack = towards(xp.zeros_like(room))
    indicator, t = -droom / room, ratio_test(droom, dslack, 1)
    centring = xp.minimum(_mu(rows, room + t * droom, slack + t * dslack) / mu, 1) ** 3
    step, droom, dslack = towards(centring * mu - droom * dslack)
    t = ratio_test(droom, dslack, _TO_BOUNDARY)
    room, slack = room + t * droom, slack + t * dslack

    theta, alpha = point.theta + t * step.theta, xp.where(kept, room[0], 0)
    fresh = state.depth > epsilon(mu) ** _CARRIED

    def carried() -> Iterate:
        change = pull(problem, step.alpha) - problem.penalty * step.theta
        return Iterate(theta, alpha, point.e + t * step.e, point.residual + t * change)

    new = xp.either(fresh, lambda: kkt.iterate_at(rows, theta, alpha), carried)
    gap = xp.sum(xp.where(kept, room * slack, 0)) / xp.sum(alpha)
    depth, sound = gap / score_scale(problem, theta, alpha, new.e), xp.isfinite(gap + xp.sum(theta))
    return _State(
        xp.select(sound, new, point),
        room,
        slack,
        factor,
        indicator,
        _mu(rows, room, slack),
        xp.where(sound, depth, 0),
        state.steps + 1,
    )
