"""The loop of `fit` for one problem: step, keep the best plane, and know when to stop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxdisc._descent import History
from jaxdisc._descent.stall import Stall
from jaxdisc._descent.whitening import Plain, Whitened, decorrelate, gradient_unit
from jaxdisc._linalg.coordinates import Coordinates
from jaxdisc._measure.reductions import least_sure_margin
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.scores import scores
from jaxdisc._optimizers import has_line_search, held, initial_state, training_iterate, update
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.batching import select, when
from jaxdisc._runtime.numerics import epsilon, least, norm, poison, positive_or_one
from jaxdisc._runtime.progress import show_progress
from jaxdisc._status import RUNNING, Status

# A constant, because each new optimizer object would compile again.
LBFGS = optax.lbfgs()
# A run has stalled after this many moves without progress, or half of its moves if that is more.
_PATIENCE = 100
# L-BFGS takes this many steps before its coordinates follow the slopes, then twice as many, ...
_FIRST_ROUND = 16
# Losses within this many eps of each other can't be told apart.
_TIE = 4
#: Rounding has spoiled a plane if it changes the loss by this share.
SPOILED = 1e-3
# Scores are checked on x once their rounding may reach this. Less hardly moves a loss.
_ROUGH_SCORE = 1e-2


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `fit` that shape its program.

    Attributes:
        optimizer: None for the default.
        settles: False if `rtol` is known to be 0. The program then keeps no best plane, and tests
            no progress.
        needs_target: Whether the user gave the target, so that missing it is a short ending.
    """

    loss: Callable[[Array], Array]
    optimizer: optax.GradientTransformation | None
    geometric: bool
    fit_intercept: bool
    whiten: bool
    settles: bool
    needs_target: bool
    max_steps: int
    history: bool
    progress: bool

    @property
    def is_measured(self) -> bool:
        """Whether the loop knows the loss and the margin of its planes on x itself."""
        return self.settles and not self.whiten


class FitProblem(NamedTuple):
    """One problem.

    `peak` is each feature's largest size in a kept row, `share` holds the weights, which sum to 1,
    and `target` may be None. The optimizer sees each margin times its `row_scale`.
    """

    x: Array
    peak: Array
    sign: Array
    share: Array
    l2: Array | None
    target: Array | None
    rtol: Array
    row_scale: Array | float = 1.0

    @property
    def is_scaled(self) -> Array:
        """Whether the optimizer sees another loss than the caller's."""
        return jnp.any(self.row_scale < 1)

    def is_passed(self, margin: Array) -> Array:
        """Whether a margin separates and is past the target, if only within rounding."""
        return jnp.array(False) if self.target is None else margin > jnp.maximum(self.target, 0)


class FitIterate(NamedTuple):
    """An iterate.

    `value` is the loss as the optimizer sees it, and `loss` that of the plane on x. `residual` is
    the gradient over the mean |dφ/df|. Only whitening needs the `scores`.
    """

    plane: Hyperplane
    scores: Any
    value: Array
    loss: Array
    margin: Array
    residual: Array

    @property
    def as_best(self) -> "Best":
        return Best(self.plane, self.loss, self.margin)


class Best(NamedTuple):
    """The iterate to return."""

    plane: Hyperplane
    loss: Array
    margin: Array


class Run(NamedTuple):
    """A run so far.

    `stall` follows the loss, the residual and -margin. Its turns are `moves`: the steps in which
    the optimizer didn't wait.
    """

    point: FitIterate
    best: Best
    stall: Stall
    moves: Array
    steps: Array
    status: Array
    history: History | None


class Loop(NamedTuple):
    """The optimizer's parameters and state, and whether those parameters are still to be seen."""

    run: Run
    params: Hyperplane
    state: Any
    going: Array


def descend(
    settings: Settings,
    problem: FitProblem,
    space: Coordinates | Plain,
    start: Hyperplane,
    status: Array,
) -> Run:
    """Run the optimizer from `start`, unless `status` is already that of bad input."""
    f = jnp.where(problem.share > 0, scores(start, problem.x), 0) if settings.whiten else None
    inf, zero = jnp.full_like(start.b, jnp.inf), jnp.int32(0)
    point = FitIterate(start, f, inf, inf, -inf, inf)
    blank = jnp.full(settings.max_steps + 1, jnp.nan, inf.dtype)
    history = History(blank, blank) if settings.history else None
    status = jnp.where(status == 0, RUNNING, status)
    run = Run(point, point.as_best, Stall.fresh(jnp.stack([inf] * 3)), zero, zero, status, history)
    next_round = functools.partial(_round, settings, problem, space)
    if settings.whiten:
        run = xp.while_loop(lambda run: run.status == RUNNING, next_round, run)
    else:
        run = next_round(run)
    if settings.progress:
        show_progress(run.steps, settings.max_steps, last=True)

    point = run.point
    if not settings.settles:
        return run._replace(best=point.as_best)
    as_good = point.loss <= run.best.loss + _TIE * epsilon(inf) * jnp.abs(run.best.loss)
    last = (run.status == int(Status.CONVERGED)) & as_good & jnp.any(point.plane.w != 0)
    last |= (run.status == int(Status.SEPARATED)) | (problem.rtol == 0)
    # If every iterate had w = 0, b may still have moved.
    last |= jnp.isinf(run.best.loss) & (jnp.isfinite(point.loss) | (run.steps == 0))
    return run._replace(best=select(last, point.as_best, run.best))


def _round(settings: Settings, problem: FitProblem, space: Coordinates | Plain, run: Run) -> Run:
    """Step in one set of coordinates. Only coordinates fitted to a point can call it converged."""
    optimizer = LBFGS if settings.optimizer is None else settings.optimizer
    variables: Plain | Whitened
    if isinstance(space, Plain):
        variables, params = space, run.point.plane
    else:
        problem = problem._replace(row_scale=_row_scale(settings, problem, space, run.point))
        variables = _whitened(settings, problem, space, run.point)
        params = Hyperplane(jnp.zeros_like(variables.mean), jnp.zeros_like(run.point.loss))
    # A user's optimizer is never restarted on a schedule, since it may have one of its own.
    scheduled = settings.whiten and settings.optimizer is None
    end = 2 * run.steps + _FIRST_ROUND if scheduled else settings.max_steps

    first = run.steps

    def locate(params: Hyperplane) -> tuple[Hyperplane, Array]:
        return variables.locate(held(params, settings.fit_intercept))

    def value_fn(params: Hyperplane) -> Array:
        return loss_of(settings, problem, *locate(params))

    def visit(run: Run, params: Hyperplane) -> tuple[Run, Array, Hyperplane]:
        (plane, f), pull_back = jax.vjp(locate, params)
        loss = functools.partial(loss_of, settings, problem)
        value, slopes = jax.value_and_grad(loss, (0, 1))(plane, f)
        (grad,), point, length = pull_back(slopes), run.point._replace(plane=plane), norm(plane.w)
        point = point._replace(scores=f) if settings.whiten else point
        if problem.target is not None or settings.history or settings.is_measured:
            point = point._replace(margin=margin_of(problem, f, length))
        if settings.settles or settings.history:
            own = _loss_on_x(settings, problem, plane, value) if settings.whiten else value
            point = point._replace(value=value, loss=own)
        if settings.settles:
            mean_slope = jnp.sum(jnp.abs(slopes[1]))
            l2 = 0 if problem.l2 is None else problem.l2 / positive_or_one(mean_slope)
            relative = jax.tree.map(lambda a: jnp.where(a == 0, 0, a / mean_slope), grad)
            point = point._replace(residual=variables.gradient_size(relative, l2))
        run = _record(settings, problem, run._replace(point=point))
        fresh = (run.steps == first) | (not settings.whiten)
        return _test(settings, problem, run, length, fresh), value, grad

    # Looking first and stepping second puts each in the program once. The last step is unused.
    def turn(loop: Loop) -> Loop:
        run, params, state, going = loop
        run, value, grad = visit(run, params)
        going &= (run.status == RUNNING) & ~(run.point.residual < problem.rtol) & (run.steps < end)
        if (iterate := training_iterate(params, state)) is not params:
            value, grad = jax.value_and_grad(value_fn)(iterate)
        # With no gradient, a finished problem's line search ends at once and holds up no other.
        if has_line_search(state):
            grad = select(going, grad, jax.tree.map(jnp.zeros_like, grad))
        params, state, waited = update(
            optimizer, params, state, value_fn, value, grad, settings.fit_intercept
        )
        run = run._replace(steps=run.steps + going.astype(jnp.int32))
        if settings.settles:
            moved = (going if settings.optimizer is None else going & ~waited).astype(jnp.int32)
            stall = run.stall._replace(idle=run.stall.idle + moved)
            run = run._replace(moves=run.moves + moved, stall=stall)
        if settings.progress:
            show_progress(run.steps, settings.max_steps)
        return Loop(run, params, state, going)

    start = Loop(run, params, initial_state(optimizer, params), run.status == RUNNING)
    return xp.while_loop(lambda loop: loop.going, turn, start).run


def _row_scale(
    settings: Settings, problem: FitProblem, coordinates: Coordinates, point: FitIterate
) -> Array | float:
    """Return 1, or the inverse size of each outlier once only rounding hides a separation.

    A far row needs a margin in proportion to its size to clear its own rounding, and the loss asks
    no more of it than of any other row. Scaling a row changes no plane's side of it.
    """
    if problem.target is None or problem.l2 is not None or settings.geometric:
        return 1.0
    return jnp.where(
        problem.is_passed(point.margin) & (problem.share > 0),
        jnp.sqrt(coordinates.robust_weight),
        1,
    )


def _loss_on_x(settings: Settings, problem: FitProblem, plane: Hyperplane, value: Array) -> Array:
    """Return the plane's own loss. Where w·x cancels, whitened scores may promise far less."""

    def evaluate() -> Array:
        loss = loss_of(settings, problem._replace(row_scale=1.0), plane, scores(plane, problem.x))
        return jnp.where(jnp.abs(loss - value) > SPOILED * jnp.abs(loss), loss, value)

    return when(_is_rough(settings, problem, plane) | problem.is_scaled, evaluate, value)


def _is_rough(settings: Settings, problem: FitProblem, plane: Hyperplane) -> Array:
    """Return whether the rounding of w·x can matter to the loss."""
    rounding = epsilon(plane.w) * jnp.sum(problem.peak * jnp.abs(plane.w))
    return rounding > _ROUGH_SCORE * (norm(plane.w) if settings.geometric else 1)


def _whitened(
    settings: Settings, problem: FitProblem, coordinates: Coordinates, point: FitIterate
) -> Whitened:
    slope = _slope(settings, problem, point.plane, point.scores) / problem.row_scale
    mean_slope = positive_or_one(jnp.sum(problem.share * slope))
    l2 = problem.l2
    if settings.geometric:  # Dividing by ‖w‖ bends the loss as a penalty of this size would.
        l2 = jnp.sum(problem.share * slope * jnp.abs(point.scores)) / norm(point.plane.w) ** 2
    mean, root = decorrelate(
        coordinates,
        problem.share,
        # Scaled rows are no outliers, and count alike. A row's weight is the square of its scale.
        jnp.where(problem.is_scaled, problem.row_scale, slope / mean_slope),
        None if l2 is None else l2 / mean_slope,
        settings.fit_intercept,
    )
    # L-BFGS starts best with curvature near 1. A user's step size assumes unit variance.
    gain = jnp.sqrt(2 / mean_slope) if settings.optimizer is None else jnp.ones_like(mean_slope)
    unit = gradient_unit(coordinates, root, problem.share * slope / mean_slope, problem.rtol)
    return Whitened(coordinates, point.plane, point.scores, mean, root, gain, unit)


def _terms(settings: Settings, problem: FitProblem, plane: Hyperplane, f: Array) -> Array:
    m = jnp.where(problem.share > 0, problem.row_scale * problem.sign * f, 1)
    m = m / norm(plane.w) if settings.geometric else m
    return jnp.where(problem.share > 0, settings.loss(m).astype(f.dtype), 0)


def loss_of(settings: Settings, problem: FitProblem, plane: Hyperplane, f: Array) -> Array:
    """Return what `fit` minimises, for a plane with these scores."""
    loss = jnp.sum(problem.share * _terms(settings, problem, plane, f))
    return loss if problem.l2 is None else loss + jnp.sum(problem.l2 * plane.w * plane.w) / 2


def _slope(settings: Settings, problem: FitProblem, plane: Hyperplane, f: Array) -> Array:
    return jnp.abs(jax.grad(lambda f: jnp.sum(_terms(settings, problem, plane, f)))(f))


def margin_of(problem: FitProblem, f: Array, length: Array) -> Array:
    """Return the margin of a plane with these scores and this ‖w‖."""
    lowest = least(problem.sign * f, problem.share > 0)
    return poison(lowest / length, (length == 0) | ~jnp.isfinite(lowest))


def _record(settings: Settings, problem: FitProblem, run: Run) -> Run:
    """Note the latest iterate: in the history, as the best so far, and as progress."""
    point = run.point
    history = run.history
    if history is not None:
        history = History(
            history.loss.at[run.steps].set(point.loss),
            history.margin.at[run.steps].set(point.margin),
        )
    if not settings.settles:
        return run._replace(history=history)
    # Steps on scaled rows only try for a sure separation. What loss they save may be rounding.
    better = (point.loss < run.best.loss) & jnp.any(point.plane.w != 0) & ~problem.is_scaled
    best = select(better, point.as_best, run.best)
    shortfall = jnp.full_like(point.margin, jnp.inf) if problem.target is None else -point.margin
    # On separable data the loss can shrink until it underflows, long after the plane has settled.
    loss = point.loss + epsilon(point.loss) ** 2
    # Past the target, all that is missing is a margin that clears rounding.
    now = jnp.stack(
        [jnp.where(problem.is_passed(point.margin), jnp.inf, loss), point.residual, shortfall]
    )
    rough = settings.whiten and _is_rough(settings, problem, point.plane)
    gains = jnp.array([jnp.where(rough, SPOILED, _TIE * epsilon(now)), 0.1, 0.01], now.dtype)
    improved = run.stall.improves(now, gains)
    # Where rounding spoils the loss, the gradient and the margin are not the plane's own either.
    improved &= (point.loss == point.value) | jnp.array([True, False, False])
    stall = run.stall.after(now, improved, turns=0)
    return Run(point, best, stall, run.moves, run.steps, run.status, history)


def _test(settings: Settings, problem: FitProblem, run: Run, length: Array, fresh: Array) -> Run:
    """Set the status that the current iterate ends the run with, if any. `length` is its ‖w‖."""
    point, running = run.point, run.status == RUNNING
    separated = beyond = jnp.array(False)
    if (target := problem.target) is not None:
        beyond = point.margin > target

        def is_sure() -> Array:
            rows = Rows(problem.sign, None, problem.share > 0)
            sure = least_sure_margin(point.plane, problem.x, rows) / length
            return sure - _TIE * epsilon(sure) * jnp.abs(sure) > target

        separated = when(beyond & running, is_sure, separated)
    settled = (point.residual < problem.rtol) & fresh
    # A plane that separates only within rounding is no answer if the slopes have merely vanished.
    stationary = (point.residual > 0) & ~problem.is_scaled
    idle = run.stall.idle >= jnp.maximum(_PATIENCE, run.moves - run.stall.idle)
    broken = ~jnp.all(jnp.isfinite(point.plane.w)) | jnp.isnan(point.loss)
    # One more look in fresh coordinates may yet show that the last step converged.
    pending = (point.residual < problem.rtol) & ~fresh
    endings = {
        Status.SEPARATED: separated,
        Status.CONVERGED: settled & (~beyond | stationary) & (not settings.needs_target),
        Status.STALLED: settled | ((idle | broken) & (problem.rtol > 0) & ~pending),
        Status.MAX_STEPS: (run.steps >= settings.max_steps) & ~pending,
    }
    status = run.status
    for ending, reached in endings.items():
        status = jnp.where((status == RUNNING) & reached, int(ending), status)
    return run._replace(status=status)
