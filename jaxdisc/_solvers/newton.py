"""Newton's method, as nonlinear conjugate gradients with an inverse Hessian for preconditioner.

With a fresh and exact Hessian a step is Newton's. With an older, a sampled or a diagonal one,
conjugacy makes up the difference. A step reads x twice, and its line search not at all.

e is carried from step to step and not recomputed. Its rounding then stands still, and near a kink
it keeps digits that the margins themselves don't have.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, positive_or_one
from jaxdisc._runtime.progress import count_step
from jaxdisc._solvers.line_search import line_search
from jaxdisc._solvers.method import is_going
from jaxdisc._solvers.problem import Point, Problem, excess_at, margins, null_plane, objective, pull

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
        misfit: After that it is kept while the steps are fast and |P′(1) / P′(0)| is under this,
            which shows that the Hessian has hardly changed.
        exact: Whether it is the whole Hessian. Then slow steps keep it too, until one misfits.
        patience: The steps that may pass with no gain.
        longest: The greatest multiple of a step to take, or None.
    """

    period: Any
    misfit: float
    exact: bool
    patience: int
    longest: Any = None


class Direction(NamedTuple):
    """The last search direction, the Newton step M⁻¹r that it came from, and the decrement."""

    step: Array
    newton: Array
    decrement: Array


class State(NamedTuple):
    """A plane on its way to the optimum.

    Attributes:
        residual: Minus the gradient of P, without any L1 term.
        reference: (α₀, v₀) or None. Then v = v₀ + Σ(α − α₀)yz, so each step sees the same rounding
            of v₀, and doesn't chase a new one.
        direction: None if each step has a fresh Hessian, and so needs no conjugacy.
        leverage: How far the steps have moved each row, squared and against the mean, or None. A
            sample that missed a rare feature lets its rows move far, so the next favours them.
        least, idle: The least decrement so far, and the steps since one gained.
        level: Whether the plane is the best with w = 0, and may yet be the optimum.
        met, stalled: Whether the aim seems to be met, and whether the steps have stopped gaining.
        memory: Whatever else a method carries.
    """

    theta: Array
    point: Point
    residual: Array
    reference: tuple[Array, Array] | None
    direction: Direction | None
    least: Array
    idle: Array
    leverage: Array | None
    steps: Array
    level: Array
    met: Array
    stalled: Array
    memory: Any = None


class _Cycle(NamedTuple):
    state: State
    exact: Array
    going: Array


#: Says whether the aim is met, given the state after a step, its decrement and the preconditioner.
Test = Callable[[State, Array, Any], Array]


def best_start(problem: Problem, theta: Array | None) -> tuple[Array, Array, Array]:
    """Return θ and e of the better of a plane and the best with w = 0, and True for the latter."""
    null, e = null_plane(problem)
    if theta is None:
        return null, e, xp.bool_(True)
    given = excess_at(problem, theta)
    level = ~(objective(problem, theta, given) < (1 - _LEVEL) * objective(problem, null, e))
    theta, e = xp.select(level, (null, e), (theta, given))
    return theta, e, level


def start(problem: Problem, theta: Array, e: Array, steps: Array, fresh: bool) -> State:
    """Return the state at a plane. If each step has a `fresh` Hessian it holds no direction."""
    point, inf, no = problem.at(e), xp.full((), xp.inf, e.dtype)[()], xp.bool_(False)
    residual, zero = residual_at(problem, theta, point.alpha, None), xp.zeros_like(theta)
    direction = None if fresh else Direction(zero, zero, inf)
    return State(theta, point, residual, None, direction, inf, xp.int32(0), None, steps, no, no, no)


def adopted(state: State, sampled: bool, referred: bool) -> State:
    """Return the state with no record of a stall, and with room for a leverage or a reference."""
    leverage = xp.zeros(state.point.e.shape[-1], state.theta.dtype) if sampled else None
    reference = (xp.zeros_like(state.point.e), xp.zeros_like(state.theta)) if referred else None
    return state._replace(
        reference=reference, leverage=leverage, stalled=xp.bool_(False), idle=xp.int32(0)
    )


def refined(problem: Problem, state: State, drift: Array | None) -> State:
    """Return a state to go on from afresh, with `drift` added to e."""
    point = state.point if drift is None else problem.at(state.point.e + drift)
    return referred_to(problem, state, point, _balanced_pull(problem, point.alpha))


def referred_to(problem: Problem, state: State, point: Point, v: Array) -> State:
    """Return a state to go on from afresh, at a point whose Σαyz is v."""
    return state._replace(
        point=point,
        residual=v - problem.penalty * state.theta,
        reference=state.reference and (point.alpha, v),
        least=xp.full_like(state.least, xp.inf),
        idle=xp.int32(0),
        met=xp.bool_(False),
        stalled=xp.bool_(False),
    )


def residual_at(problem: Problem, theta: Array, alpha: Array, reference: Any) -> Array:
    v = _balanced_pull(problem, alpha if reference is None else alpha - reference[0])
    return (v if reference is None else reference[1] + v) - problem.penalty * theta


def _balanced_pull(problem: Problem, alpha: Array) -> Array:
    """Return Σαyz. A softmax's must sum to 0 over the classes: its loss is flat that way."""
    return problem.balanced(pull(problem, alpha), alpha)


def carried_pull(problem: Problem, state: State) -> Array:
    """Return the state's Σαyz, with no pass over x."""
    return state.residual + problem.penalty * state.theta


def restarted(state: State) -> State:
    """Return the state with no direction to be conjugate to, as a new Hessian needs."""
    if (last := state.direction) is None:
        return state
    return state._replace(direction=last._replace(decrement=xp.full_like(last.decrement, xp.inf)))


def descend(
    problem: Problem, inverse: Any, state: State, pace: Pace, is_met: Test, max_steps: Array
) -> State:
    """Step with one preconditioner for as long as it is worth keeping, or until the aim is met."""
    end = state.steps + pace.period

    def advance(cycle: _Cycle) -> _Cycle:
        old = cycle.state
        new, misfit = _step(problem, inverse, old, is_met, pace)
        if old.direction is None or new.direction is None:
            return _Cycle(new, cycle.exact, xp.bool_(False))
        fast = new.direction.decrement < _FAST * old.direction.decrement
        straight = misfit < pace.misfit
        kept = (new.steps < end) | (straight & (fast | cycle.exact))
        return _Cycle(new, cycle.exact & straight, kept & is_going(new, max_steps))

    first = _Cycle(state, xp.bool_(pace.exact), is_going(state, max_steps))
    return xp.while_loop(lambda cycle: cycle.going, advance, first).state


def _step(
    problem: Problem, inverse: Any, state: State, is_met: Test, pace: Pace
) -> tuple[State, Array]:
    """Return the next state, and how far P was from quadratic along the step."""
    theta, point, residual, _, last = state[:5]
    newton = problem.centred(inverse.solve(residual))
    decrement, scale = xp.vdot(residual, newton), xp.sum(xp.abs(point.alpha))
    step, slope = newton, -decrement
    if last is not None:  # Polak and Ribière's rule, unless it would not descend.
        beta = (decrement - xp.vdot(residual, last.newton)) / last.decrement
        left = xp.vdot(residual, last.step)
        beta = xp.where((beta > 0) & (-beta * left < decrement), beta, 0)
        step, slope = step + beta * last.step, slope - beta * left

    level, floor = state.level & (decrement <= _LEVEL * scale), is_rounding(decrement, scale)
    slope = xp.where(level, 0, slope)
    de, stiffness = margins(problem, step), xp.vdot(problem.penalty * step, step)
    search = line_search(problem, point, de, slope, stiffness, scale, floor, pace.longest)
    new = moved(problem, state, theta + search.t * step, search.point, de)
    new = judged(new, decrement, -search.t * slope, scale, pace.patience)
    new = new._replace(
        direction=last and Direction(step, newton, decrement),
        steps=state.steps + xp.where(level, xp.int32(0), 1),
        level=xp.bool_(False),
        met=level | is_met(new, decrement, inverse),
        stalled=new.stalled & ~level,
    )
    return new, xp.where(search.tries > 1, 1, abs(search.slope / slope))


def is_rounding(decrement: Array, scale: Array) -> Array:
    """Return whether a step with this decrement follows only rounding. `scale` is Σ|α|."""
    return ~(decrement > (_ROUNDING * epsilon(scale)) ** 2 * scale)


def moved(problem: Problem, state: State, theta: Array, point: Point, de: Array) -> State:
    """Return the state at a plane and its point, which a step along `de` has led to."""
    leverage = state.leverage
    if leverage is not None:
        squares = xp.square(de) if de.ndim == 1 else xp.sum(xp.square(de), axis=0) / len(de)
        mean = positive_or_one(problem.bend(state.point, de)) / xp.sum(problem.weights(state.point))
        leverage = xp.fmax(leverage, xp.minimum(squares / mean, _MOST_LEVERAGE))
    residual = residual_at(problem, theta, point.alpha, state.reference)
    return state._replace(theta=theta, point=point, residual=residual, leverage=leverage)


def judged(state: State, decrement: Array, fall: Array, scale: Array, patience: int) -> State:
    """Return the state with the record of a step that lowered P by about `fall`."""
    count_step()
    gained = (decrement < state.least / 2) | (fall > epsilon(scale) ** _GAIN * scale)
    idle = xp.where(gained, 0, state.idle + 1)
    stalled = is_rounding(decrement, scale) | (idle >= patience)
    return state._replace(
        least=xp.where(gained, decrement, state.least), idle=idle, stalled=stalled
    )


def reduced_gradient(state: State, inverse: Any) -> tuple[Array, Array]:
    """Return the square of what refitting the intercept leaves of the gradient, and its gain."""
    imbalance = state.residual[..., -1:]
    reduced = state.residual - inverse.mean * imbalance
    return xp.vdot(reduced, reduced), xp.vdot(imbalance, imbalance / inverse.total)


def seems_met(problem: Problem, aim: Array, state: State, decrement: Array, inverse: Any) -> Array:
    """Foretell the certificate. The reduced gradient bounds ‖w − w*‖."""
    scale, w = xp.sum(xp.abs(state.point.alpha)), state.theta[..., :-1]
    if not problem.penalised:
        return decrement <= aim * (scale + aim * xp.sum(problem.cost))
    square, gain = reduced_gradient(state, inverse)
    return (gain <= aim * scale / 16) & (square <= aim * xp.vdot(w, w))
