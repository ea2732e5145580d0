"""Newton's method, as nonlinear conjugate gradients with an inverse Hessian for preconditioner.

With a fresh and exact Hessian a step is Newton's. With an older, a sampled or a diagonal one,
conjugacy makes up the difference. A step reads x twice, and its line search not at all.

e is carried from step to step and not recomputed. Its rounding then stands still, and near a kink
it keeps digits that the margins themselves don't have.
"""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, positive_or_one
from jaxdisc._solvers.line_search import line_search
from jaxdisc._solvers.problem import Point, Problem, margins, null_plane, objective, pull

# A gradient is only rounding once it is this many eps of the multipliers.
_ROUNDING = 8
# At w = 0, a decrement under this share of the multipliers may mean that w* is 0 to rounding.
_LEVEL = 1e-6
# A step gains if it halves the decrement, or lowers P by this power of eps.
_GAIN = 2 / 3
# A step is fast if it cuts the decrement to this share.
_FAST = 0.2
# No row is favoured by more than this, so that a sample still has room for the others.
_MOST_LEVERAGE = 100.0


class Pace(NamedTuple):
    """How long to keep a preconditioner.

    Attributes:
        period: The least number of steps.
        misfit: It is then kept while the steps are fast, and their first tries leave under this
            share of the slope, so that the Hessian has hardly changed.
        exact: Whether it is the whole Hessian. That is kept through slow steps too if none so far
            had a greater misfit, since a new one would be the same.
        patience: The steps that may pass with no gain.
    """

    period: Any
    misfit: float
    exact: bool
    patience: int


class Direction(NamedTuple):
    """The last search direction, the Newton step M⁻¹r that it came from, and the decrement."""

    step: Array
    newton: Array
    decrement: Array


class State(NamedTuple):
    """A plane on its way to the optimum.

    Attributes:
        residual: Minus the gradient of P.
        anchor: Earlier multipliers and their Σαyz, to which only the change is added, or None. The
            rounding of that sum then stands still, and the steps don't chase it.
        direction: None if each step has a fresh Hessian, and so needs no conjugacy.
        leverage: How far the steps have moved each row, squared and against the mean, or None. A
            sample that missed a rare feature lets its rows move far, so the next favours them.
        least, idle: The least decrement so far, and the steps since one gained.
        level: Whether the plane is the best with w = 0, and may yet be the optimum.
        met, stalled: Whether the aim seems to be met, and whether the steps have stopped gaining.
    """

    theta: Array
    point: Point
    residual: Array
    anchor: tuple[Array, Array] | None
    direction: Direction | None
    least: Array
    idle: Array
    leverage: Array | None
    steps: Array
    level: Array
    met: Array
    stalled: Array


class _Cycle(NamedTuple):
    state: State
    exact: Array
    going: Array


def start(problem: Problem, theta: Array | None, steps: Array, fresh: bool = False) -> State:
    """Return the state at a plane, or at the best one with w = 0 unless the plane beats that."""
    (null, e), level, no = null_plane(problem), xp.bool_(True), xp.bool_(False)
    if theta is not None:
        given = problem.excess(problem.design.matvec(theta))
        level = ~(objective(problem, theta, given) < (1 - _LEVEL) * objective(problem, null, e))
        null, e = xp.select(level, (null, e), (theta, given))
    point, inf = problem.at(e), xp.full((), xp.inf, e.dtype)[()]
    residual, zero = pull(problem, point.alpha) - problem.penalty * null, xp.zeros_like(null)
    direction = None if fresh else Direction(zero, zero, inf)
    return State(
        null, point, residual, None, direction, inf, xp.int32(0), None, steps, level, no, no
    )


def resumed(state: State, sampled: bool) -> State:
    """Return the state with no record of a stall, and with a leverage if Hessians are `sampled`."""
    leverage = xp.zeros(state.point.e.shape[-1], state.theta.dtype) if sampled else None
    return state._replace(leverage=leverage, stalled=xp.bool_(False), idle=xp.int32(0))


def refined(problem: Problem, state: State, drift: Array | None) -> State:
    """Return the state to go on from after a certificate: anchored, with `drift` added to e."""
    point = state.point if drift is None else problem.at(state.point.e + drift)
    v, no = pull(problem, point.alpha), xp.bool_(False)
    return state._replace(
        point=point,
        residual=v - problem.penalty * state.theta,
        anchor=(point.alpha, v),
        least=xp.full_like(state.least, xp.inf),
        idle=xp.int32(0),
        met=no,
        stalled=no,
    )


def is_going(state: State, max_steps: Array) -> Array:
    return ~(state.met | state.stalled) & (state.steps < max_steps)


def restarted(state: State) -> State:
    """Return the state with no direction to be conjugate to, as a new Hessian needs."""
    if (last := state.direction) is None:
        return state
    return state._replace(direction=last._replace(decrement=xp.full_like(last.decrement, xp.inf)))


def descend(
    problem: Problem, inverse: Any, state: State, pace: Pace, aim: Array, max_steps: Array
) -> State:
    """Step with one preconditioner for as long as it is worth keeping, or until `aim` is met."""
    end = state.steps + pace.period

    def advance(cycle: _Cycle) -> _Cycle:
        old = cycle.state
        new, misfit = _step(problem, inverse, old, aim, pace.patience)
        if old.direction is None or new.direction is None:
            return _Cycle(new, cycle.exact, xp.bool_(False))
        fast = new.direction.decrement < _FAST * old.direction.decrement
        straight = misfit < pace.misfit
        kept = (new.steps < end) | (straight & (fast | cycle.exact))
        return _Cycle(new, cycle.exact & straight, kept & is_going(new, max_steps))

    first = _Cycle(state, xp.bool_(pace.exact), is_going(state, max_steps))
    return xp.while_loop(lambda cycle: cycle.going, advance, first).state


def _step(
    problem: Problem, inverse: Any, state: State, aim: Array, patience: int
) -> tuple[State, Array]:
    """Return the next state, and how far P was from quadratic along the step."""
    theta, point, residual, anchor, last = state[:5]
    newton = problem.centred(inverse.solve(problem.centred(residual)))
    decrement, scale = xp.vdot(residual, newton), xp.sum(xp.abs(point.alpha))
    step, slope = newton, -decrement
    if last is not None:  # Polak and Ribière's rule, unless it would not descend.
        beta = (decrement - xp.vdot(residual, last.newton)) / last.decrement
        left = xp.vdot(residual, last.step)
        beta = xp.where((beta > 0) & (-beta * left < decrement), beta, 0)
        step, slope = step + beta * last.step, slope - beta * left

    level = state.level & (decrement <= _LEVEL * scale)
    floor = ~(decrement > (_ROUNDING * epsilon(scale)) ** 2 * scale)
    de, stiffness = margins(problem, step), xp.vdot(problem.penalty * step, step)
    search = line_search(problem, point, de, xp.where(level, 0, slope), stiffness, scale, floor)
    theta = theta + search.t * step
    alpha = search.point.alpha
    v = pull(problem, alpha) if anchor is None else anchor[1] + pull(problem, alpha - anchor[0])
    residual = v - problem.penalty * theta

    leverage = state.leverage
    if leverage is not None:
        moved = xp.square(de) if de.ndim == 1 else xp.sum(xp.square(de), axis=0) / len(de)
        moved = moved * (xp.sum(inverse.total) / positive_or_one(problem.bend(point, de)))
        leverage = xp.fmax(leverage, xp.minimum(moved, _MOST_LEVERAGE))
    gained = (decrement < state.least / 2) | (-search.t * slope > epsilon(scale) ** _GAIN * scale)
    idle = xp.where(gained, 0, state.idle + 1)
    new = State(
        theta=theta,
        point=search.point,
        residual=residual,
        anchor=anchor,
        direction=last and Direction(step, newton, decrement),
        least=xp.where(gained, decrement, state.least),
        idle=idle,
        leverage=leverage,
        steps=state.steps + xp.where(level, xp.int32(0), 1),
        level=xp.bool_(False),
        met=level | _seems_met(problem, inverse, theta, residual, decrement, scale, aim),
        stalled=(floor | (idle >= patience)) & ~level,
    )
    return new, xp.where(search.tries > 1, 1, abs(search.slope / slope))


def _seems_met(
    problem: Problem,
    inverse: Any,
    theta: Array,
    residual: Array,
    decrement: Array,
    scale: Array,
    aim: Array,
) -> Array:
    """Foretell the certificate. `scale` is Σ|α|, which is about the objective."""
    if not problem.penalised:
        return decrement <= aim * (scale + aim * xp.sum(problem.cost))
    # Refitting the intercept takes its share out of the gradient. The rest bounds ‖w − w*‖.
    imbalance, w = residual[..., -1:], theta[..., :-1]
    reduced = residual - inverse.mean * imbalance
    balanced = xp.vdot(imbalance, imbalance / inverse.total) <= aim * scale / 16
    return balanced & (xp.vdot(reduced, reduced) <= aim * xp.vdot(w, w))
