"""Decide whether a plane separates, by minimising Σ max(0, 1 − mᵢ)² with no penalty.

If the classes can be separated, the minimum is 0 and the plane separates. If not, the gradient
still vanishes at the minimum, so the shortfalls α satisfy Σαy = 0 and Σαyx = 0: they are a witness.
No change of units affects this problem. Nor does scaling a row change the verdict, so far outliers
are scaled down: they cost less, and aim at a margin as much greater than 1.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdisc import losses
from jaxdisc._linalg.compensated import score_at
from jaxdisc._linalg.coordinates import Coordinates, affine_coordinates, scaled_coordinates
from jaxdisc._linalg.factor import gram, inverse_root
from jaxdisc._methods import nonlinear_cg
from jaxdisc._methods.nonlinear_cg import Iterate, Metric, Model
from jaxdisc._model.curve import Curve
from jaxdisc._model.margin_bounds import Classes, Dual, Primal, examine, tightest
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.batching import batch_max, queued, when
from jaxdisc._runtime.numerics import epsilon, least, matmul, positive_or_one

# Each round asks for this margin, and for a decrement of this many eps of the loss. The first asks
# for little, since that nearly always decides.
_MARGINS, _DECREMENTS = (0.02, 0.5, 0.9, 0.99), (4.0, 1e-2, 1e-4, 1e-6)
# A round has stalled after this many cycles in which the loss stood still.
_IDLE_CYCLES = 4
# Few rows may fall short, so the Hessian is often singular. This many eps go on its diagonal.
_DAMPING = 64
# A witness is corrected at most this often in a round.
_CORRECTIONS = 8
# A weight that a correction cuts to less than this share belongs to no witness.
_VANISHING = 0.02


class Progress(NamedTuple):
    """The state within a round. `mark` is the loss when it last fell, `idle` cycles ago."""

    it: Iterate
    steps: Array
    done: Array
    mark: Array
    idle: Array


class Finding(NamedTuple):
    """The best plane and witness so far, and the steps taken."""

    primal: Primal
    dual: Dual
    steps: Array

    @property
    def decided(self) -> Array:
        return self.primal.separates | self.dual.overlaps


class Goal(NamedTuple):
    """A round's problem, and the least margin or the decrement that ends the round."""

    model: Model
    max_steps: Array
    margin: Array
    flat: Array


class Trial(NamedTuple):
    """The best finding, the witness last examined, and the tries left in this round."""

    found: Finding
    dual: Dual
    tries: Array


Case = tuple[Classes, Coordinates, Hyperplane]


def prepare(x: Array, kept: Array, fit_intercept: bool) -> Coordinates:
    """Return the frame of all problems that keep these rows."""
    # The span of wide data may have directions of mere rounding, which would seem to separate.
    coordinates = affine_coordinates if x.shape[1] > len(x) else scaled_coordinates
    return coordinates(x, kept, fit_intercept, x.dtype)


def decide(classes: Classes, coordinates: Coordinates, max_steps: Array, valid: Array) -> Finding:
    """Run until a plane or a witness decides, or neither can be found."""
    dtype, zeros = coordinates.z.dtype, jnp.zeros_like(coordinates.z[0])
    cost = jnp.where(
        classes.kept, jnp.maximum(coordinates.robust_weight, jnp.finfo(dtype).tiny ** 0.75), 0
    )
    curve = Curve(losses.squared_hinge)
    model = Model(coordinates.z, zeros, classes.sign, cost, zeros[0], curve, classes.fit_intercept)
    lanes = plan.lanes(*classes.x.shape)

    def going(loop: tuple[Finding, Array, Array, Array]) -> Array:
        found, _, _, round_ = loop
        more = (round_ < len(_MARGINS)) & ((round_ == 0) | (found.steps < max_steps))
        return valid & ~found.decided & more

    def next_round(
        loop: tuple[Finding, Array, Array, Array],
    ) -> tuple[Finding, Array, Array, Array]:
        found, u, c, round_ = loop
        it = nonlinear_cg.iterate_at(model, u, c, model.margins(u, c) - _aims(model))
        it = nonlinear_cg.refreshed(model, it, zeros[0])
        state = Progress(it, found.steps, ~going(loop), zeros[0] + jnp.inf, jnp.int32(0))
        goal = Goal(model, max_steps, *jnp.array([_MARGINS, _DECREMENTS], dtype)[:, round_])
        it, steps = queued(_is_going, _cycle, goal, state, lanes)[:2]

        tries = jnp.where(going(loop), _CORRECTIONS + 1, jnp.int32(0))
        trial = Trial(found._replace(steps=steps), found.dual._replace(witness=it.alpha), tries)
        case = classes, coordinates, _plane_of(classes, coordinates, it, it.e + _aims(model))
        return queued(_tries_left, _weigh, case, trial, lanes).found, it.u, it.c, round_ + 1

    inf, no, w = zeros[0] + jnp.inf, jnp.array(False), jnp.zeros_like(coordinates.centre)
    blank = Finding(Primal(Hyperplane(w, zeros[0]), -inf, no), Dual(cost, inf, no, w), jnp.int32(0))
    start = blank, zeros, zeros[0], jnp.int32(0)
    return lax.while_loop(lambda loop: batch_max(going(loop)), next_round, start)[0]


def _aims(model: Model) -> Array:
    return lax.rsqrt(positive_or_one(model.cost))


def _is_going(goal: Goal, state: Progress) -> Array:
    return ~state.done & (state.steps < goal.max_steps) & (state.idle < _IDLE_CYCLES)


def _cycle(goal: Goal, state: Progress) -> Progress:
    """Build a Hessian, and step with it."""
    model, eps, going = goal.model, epsilon(goal.margin), functools.partial(_is_going, goal)
    period = max(round(min(plan.hessian_cost(*model.z.shape), 8) / 2), 1)

    def judge(state: Progress, _: Metric, decrement: Array) -> Progress:
        loss = model.total(model.cost * model.curve.value(state.it.e))
        clear = least(state.it.e / _aims(model) + 1, model.cost > 0) > goal.margin
        fell = loss < state.mark * (1 - 16 * eps)
        mark, idle = jnp.where(fell, loss, state.mark), jnp.where(fell, 0, state.idle)
        done = clear | (decrement <= goal.flat * eps * loss)
        return Progress(state.it, state.steps, done, mark, idle)

    metric = nonlinear_cg.metric_at(model, state.it, state.steps, going(state), _DAMPING * eps)
    way = nonlinear_cg.heading(model, metric, state.it)
    state = nonlinear_cg.descend(model, metric, state, way, state.steps + period, going, judge)[0]
    return state._replace(idle=state.idle + 1)


def _tries_left(_: Case, trial: Trial) -> Array:
    return jnp.where(trial.found.decided, 0, trial.tries)


def _weigh(case: Case, trial: Trial) -> Trial:
    """Examine the plane and the witness. After the first try, correct the witness beforehand."""
    (classes, coordinates, plane), (found, dual, tries) = case, trial
    again = (_tries_left(case, trial) > 0) & (tries <= _CORRECTIONS)
    alpha = when(again, lambda: _corrected(classes, coordinates, dual, again), dual.witness)
    primal, dual = examine(classes, plane, alpha)
    return Trial(Finding(*tightest(found[:2], (primal, dual)), found.steps), dual, tries - 1)


def _plane_of(classes: Classes, coordinates: Coordinates, it: Iterate, m: Array) -> Hyperplane:
    """Return the iterate's plane, with least margin 1 if it separates, and never with w = 0."""
    lowest = positive_or_one(least(m, classes.kept))
    w, c = coordinates.plane(it.u / lowest, it.c).w, it.c / lowest
    # With one class b does all the work. A tilt too slight to matter makes it a plane.
    tilt = epsilon(w) / positive_or_one(
        jnp.max(jnp.where(classes.kept, jnp.abs(classes.x[:, 0]), 0))
    )
    w = w.at[0].add(jnp.where(jnp.any(w != 0), 0, jnp.maximum(tilt, jnp.finfo(w.dtype).tiny)))
    return Hyperplane(w, -score_at(Hyperplane(w, -c), coordinates.centre))


def _corrected(classes: Classes, coordinates: Coordinates, dual: Dual, active: Array) -> Array:
    """Return the nearest weights, in relative terms, whose class means agree.

    The change is in proportion to each weight, so a far outlier keeps the tiny weight that it
    needs, and a row that no witness can hold loses all of it.
    """
    mean = jnp.zeros_like(coordinates.z[0])
    if classes.fit_intercept:
        mean = matmul(dual.witness, coordinates.z) / 2
    root = inverse_root(gram(coordinates.z, dual.witness, mean), active)
    direction = matmul(root, matmul(coordinates.along(dual.excess), root))
    factor = 1 - classes.sign * (matmul(coordinates.z, direction) - matmul(mean, direction))
    return jnp.where((factor > _VANISHING) & classes.kept, dual.witness * factor, 0)
