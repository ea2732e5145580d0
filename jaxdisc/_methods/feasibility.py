"""Decide whether a plane separates, by minimising Σ max(0, 1 − mᵢ)² with no penalty.

If the classes can be separated, the minimum is 0 and the plane separates. If not, the gradient
still vanishes at the minimum, so the shortfalls α satisfy Σαy = 0 and Σαyx = 0: they are a witness.
No change of units affects this problem. Nor does scaling a row change the verdict, so far outliers
are scaled down: they cost less, and aim at a margin as much greater than 1.

Matrix-free steps take long to end the small shortfalls of rows that belong to no witness. So their
rounds stop early, and every other one leaves those rows out of its witness.

Each round is stricter than the last. It examines the plane and the witness on the caller's rows,
and corrects the witness a few times towards equal class means.
"""

import functools
from typing import NamedTuple

from jax import Array

from jaxdisc import losses
from jaxdisc._linalg.conjugate_gradients import conjugate_gradients
from jaxdisc._linalg.coordinates import (
    Coordinates,
    affine_coordinates,
    scaled_coordinates,
)
from jaxdisc._linalg.design import Design
from jaxdisc._linalg.double_word import score_at
from jaxdisc._linalg.matrix_free import matrix_free
from jaxdisc._linalg.preconditioner import Preconditioner, cholesky
from jaxdisc._linalg.sparse_coordinates import centred_columns, in_units
from jaxdisc._methods import nonlinear_cg
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.stall import Stall
from jaxdisc._model.curve import curve_of
from jaxdisc._model.margin_bounds import Classes, Dual, Finding, examine, tightest, with_unit_margin
from jaxdisc._model.problem import Problem
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import epsilon, least, positive_or_one, power_of_two, weighted_mean
from jaxdisc._runtime.sparse import Sparse

# Each round asks for this margin, and for a decrement of this many eps of the loss. The first asks
# for little, since that nearly always decides.
_MARGINS, _DECREMENTS = (0.02, 0.5, 0.9, 0.99), (4.0, 1e-2, 1e-4, 1e-6)
# A round has stalled after this many cycles that each cut the loss by under so many eps.
_IDLE_CYCLES, _GAIN = 4, 16
# Rows keep crossing the kink, so a Hessian soon ages. It counts as at most this many steps.
_LONGEST_CYCLE = 8
# A long round has a Hessian too stiff to factor well. Its cycles grow to this part of its steps,
# so that conjugacy makes up for that.
_PATIENCE = 4
# Few rows may fall short, so the Hessian is often singular. This many eps go on its diagonal.
_DAMPING = 64
# A matrix-free Hessian needs conjugacy, and so longer cycles. Its damping is about one row's
# curvature, for the features that no row has yet given any.
_ROUGH_CYCLE, _ROUGH_DAMPING = 32, 1.0
# The first matrix-free round takes at most this many steps, and each but the last twice as many.
_FIRST_ROUND = 128
# A witness is corrected at most this often in a round.
_CORRECTIONS = 8
# A weight that a correction cuts to less than this share belongs to no witness.
_VANISHING = 0.02
# A matrix-free correction solves a singular system, so its diagonal grows by this power of eps.
# It takes at most so many steps, since the next correction mends what it leaves.
_RIDGE, _CORRECTION_STEPS = 0.5, 500


class _Round(NamedTuple):
    """The state within a round."""

    it: Iterate
    steps: Array
    done: Array
    stall: Stall


class Goal(NamedTuple):
    """A round's problem, and the least margin or the decrement that ends the round."""

    problem: Problem
    first_step: Array
    max_steps: Array
    margin: Array
    flat: Array


class Trial(NamedTuple):
    """The best finding, the witness last examined, and the tries left in this round."""

    found: Finding
    dual: Dual
    tries: Array


class _Rounds(NamedTuple):
    found: Finding
    point: tuple[Array, Array]
    number: Array


Case = tuple[Classes, Coordinates, Hyperplane]


def coordinates_of(x: Array, kept: Array, fit_intercept: bool) -> Coordinates:
    """Return the coordinates of all problems that keep these rows."""
    if isinstance(x, Sparse):
        z, columns = centred_columns(x, kept, fit_intercept, x.dtype)
        return in_units(z, kept, columns, power_of_two(columns.usual))
    # The span of wide data may have directions of mere rounding, which would seem to separate.
    in_span = x.shape[1] > len(x) and Size.of(x).factored
    return (affine_coordinates if in_span else scaled_coordinates)(x, kept, fit_intercept, x.dtype)


def decide(
    classes: Classes,
    coordinates: Coordinates,
    start: Hyperplane | None,
    steps: Array,
    max_steps: Array,
    valid: Array,
) -> Finding:
    """Run until a plane or a witness decides, or neither can be found.

    A `start` gets a round of its own. If that decides nothing, the usual ones begin at zero.
    """
    dtype, zeros = coordinates.z.dtype, _design(coordinates).offset
    cost = xp.where(
        classes.kept, xp.maximum(coordinates.robust_weight, xp.finfo(dtype).tiny ** 0.75), 0
    )
    design, curve = _design(coordinates), curve_of(losses.squared_hinge)
    problem = Problem(design, classes.sign, cost, curve, classes.fit_intercept, penalty=0.0)
    lanes, origin = plan.lanes(Size.of(classes.x)), (zeros, zeros[0])
    if start is None:
        first = _Rounds(Finding.blank(classes, steps), origin, xp.int32(0))
    else:
        point, separates, helps = _warm_start(classes, coordinates, problem, start)
        point = xp.select(helps, point, origin)
        first = _Rounds(Finding.blank(classes, steps), point, -(helps | separates).astype(xp.int32))

    def going(loop: _Rounds) -> Array:
        found, _, round_ = loop
        more = (round_ < len(_MARGINS)) & ((round_ == first.number) | (found.steps < max_steps))
        return valid & ~found.decided & more

    def next_round(loop: _Rounds) -> _Rounds:
        found, (u, c), round_ = loop
        given = xp.array(False) if start is None else separates & (round_ < 0)
        it = nonlinear_cg.iterate_at(problem, u, c, problem.margins(u, c) - _aims(problem))
        it = nonlinear_cg.refreshed(problem, it, zeros[0], zeros[0])
        state = _Round(it, found.steps, given | ~going(loop), Stall.fresh(zeros[0]))
        goal = _goal(problem, xp.maximum(round_, 0), found.steps, max_steps)
        it, steps = xp.queued(_is_going, _cycle, goal, state, lanes)[:2]

        plane = _plane_of(classes, coordinates, it, it.e + _aims(problem))
        plane = plane if start is None else xp.select(given, start, plane)
        # The carried margins may have drifted from those of the plane.
        case = classes, coordinates, with_unit_margin(classes, plane, epsilon(u) ** 0.5)
        tries = xp.where(going(loop), _CORRECTIONS + 1, xp.int32(0))
        alpha = it.alpha
        if not design.size.factored:
            alpha = xp.where((round_ % 2 == 0) & (alpha < _VANISHING * xp.max(alpha)), 0, alpha)
        trial = Trial(found._replace(steps=steps), found.dual._replace(witness=alpha), tries)
        found = xp.queued(_tries_left, _weigh, case, trial, lanes).found
        return _Rounds(found, xp.select(round_ < 0, origin, (it.u, it.c)), round_ + 1)

    return xp.while_loop(lambda loop: xp.batch_max(going(loop)), next_round, first).found


def _goal(problem: Problem, round_: Array, steps: Array, max_steps: Array) -> Goal:
    """Return the goal of a round that begins after so many steps."""
    decrements = _DECREMENTS
    if not problem.design.size.factored:
        decrements = epsilon(problem.cost) ** -0.5, *_DECREMENTS[:-1]
        limit = xp.minimum(steps + (_FIRST_ROUND << round_), max_steps)
        max_steps = xp.where(round_ < len(_MARGINS) - 1, limit, max_steps)
    table = xp.array([_MARGINS, decrements], problem.cost.dtype).T
    margin, flat = xp.take(table, round_[None])[0]
    return Goal(problem, steps, max_steps, margin, flat)


def _warm_start(
    classes: Classes, coordinates: Coordinates, problem: Problem, plane: Hyperplane
) -> tuple[tuple[Array, Array], Array, Array]:
    """Return a plane's `(u, c)`, whether it separates, and whether it has less loss than zero.

    Its scale means nothing, so it gets the one at which its errors have margins of about −1.
    """
    m = classes.margins(plane)
    lowest, errors = xp.min(m), xp.maximum(-m, 0)
    if coordinates.basis is not None:  # Wide data is decided in a step or two from anywhere.
        zeros = xp.zeros_like(problem.design.offset)
        return (zeros, zeros[0]), lowest > 0, xp.array(False)
    scale = xp.where(lowest > 0, lowest, weighted_mean(errors, problem.cost * xp.sign(errors)))
    loss = problem.total(problem.cost * problem.curve.value(m / scale - _aims(problem)))
    helps = loss < problem.total(xp.ones_like(m))
    point = plane.w * coordinates.unit / scale, score_at(plane, coordinates.centre) / scale
    return point, lowest > 0, helps & xp.isfinite(xp.sum(point[0]) + point[1])


def _design(coordinates: Coordinates) -> Design:
    z = coordinates.z
    return Design(z, xp.zeros(z.shape[1], z.dtype))


def _aims(problem: Problem) -> Array:
    return xp.rsqrt(positive_or_one(problem.cost))


def _is_going(goal: Goal, state: _Round) -> Array:
    return ~state.done & (state.steps < goal.max_steps) & (state.stall.idle < _IDLE_CYCLES)


def _cycle(goal: Goal, state: _Round) -> _Round:
    """Build a Hessian, and step with it."""
    problem, eps, going = goal.problem, epsilon(goal.margin), functools.partial(_is_going, goal)
    period, damping = _ROUGH_CYCLE, _ROUGH_DAMPING
    if (size := problem.design.size).factored:
        period = max(round(min(costs.hessian_cost(size), _LONGEST_CYCLE) / 2), 1)
        damping = _DAMPING * eps

    def loss(it: Iterate) -> Array:
        return problem.total(problem.cost * problem.curve.value(it.e))

    def test(state: _Round, _: Preconditioner, decrement: Array) -> _Round:
        clear = least(state.it.e / _aims(problem) + 1, problem.cost > 0) > goal.margin
        return state._replace(done=clear | (decrement <= goal.flat * eps * loss(state.it)))

    it, steps = state.it, state.steps
    end = steps + xp.maximum((steps - goal.first_step) // _PATIENCE, period)
    inverse = nonlinear_cg.preconditioner_at(problem, it, steps, going(state), damping)
    direction = nonlinear_cg.direction_at(problem, inverse, it)
    state = nonlinear_cg.descend(problem, inverse, state, direction, end, going, test)[0]
    now = loss(state.it)
    return state._replace(stall=state.stall.after(now, state.stall.improves(now, _GAIN * eps)))


def _tries_left(_: Case, trial: Trial) -> Array:
    return xp.where(trial.found.decided, 0, trial.tries)


def _weigh(case: Case, trial: Trial) -> Trial:
    """Examine the plane and the witness. After the first try, correct the witness beforehand."""
    (classes, coordinates, plane), (found, dual, tries) = case, trial
    again = (_tries_left(case, trial) > 0) & (tries <= _CORRECTIONS)
    alpha = xp.when(again, lambda: _corrected(classes, coordinates, dual, again), dual.witness)
    primal, dual = examine(classes, plane, alpha)
    return Trial(Finding(*tightest(found[:2], (primal, dual)), found.steps), dual, tries - 1)


def _plane_of(classes: Classes, coordinates: Coordinates, it: Iterate, m: Array) -> Hyperplane:
    """Return the iterate's plane, with least margin 1 if it separates, and never with w = 0."""
    lowest = positive_or_one(least(m, classes.kept))
    w, c = coordinates.plane(it.u / lowest, it.c).w, it.c / lowest
    # With one class b does all the work. A tilt too slight to matter makes it a plane.
    w = xp.when(~xp.any(w != 0), functools.partial(_tilt, classes), w)
    return Hyperplane(w, -score_at(Hyperplane(w, -c), coordinates.centre))


def _tilt(classes: Classes) -> Array:
    """Return a w along the first feature that moves no score by more than eps."""
    x = classes.x
    first = (xp.arange(x.shape[1]) == 0).astype(x.dtype)
    peak = xp.max(xp.where(classes.kept, xp.abs(xp.products(first, x)), 0))
    return first * xp.maximum(epsilon(x) / positive_or_one(peak), xp.finfo(x.dtype).tiny)


def _corrected(classes: Classes, coordinates: Coordinates, dual: Dual, active: Array) -> Array:
    """Return the nearest weights, in relative terms, whose class means agree.

    The change is in proportion to each weight, so a far outlier keeps the tiny weight that it
    needs, and a row that no witness can hold loses all of it.
    """
    design, weight, g = _design(coordinates), dual.witness, coordinates.along(dual.excess)
    if design.size.factored:
        inverse = cholesky(design, weight, 0.0, classes.fit_intercept, active)
        du, dc, _ = inverse.apply(g, xp.zeros_like(dual.upper))
        scores = design.matvec(du, dc)
    else:
        scores = _matrix_free_scores(design, weight, xp.where(active, g, 0), classes.fit_intercept)
    factor = 1 - classes.sign * scores
    return xp.where((factor > _VANISHING) & classes.kept, weight * factor, 0)


def _matrix_free_scores(design: Design, weight: Array, g: Array, centred: bool) -> Array:
    """Return the scores of a u that the weighted rows' Gram matrix takes to nearly g."""
    ridge = epsilon(g) ** _RIDGE * design.squares(weight)
    rough = matrix_free(design, weight, ridge, centred)
    about = design.centred(weight) if centred else design

    def times(u: Array) -> Array:
        return ridge * u + about.rmatvec(weight * about.matvec(u))

    u = conjugate_gradients(times, rough.inverse.times, g, _CORRECTION_STEPS, checked=False)
    return about.matvec(u)
