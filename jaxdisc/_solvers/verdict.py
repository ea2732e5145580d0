"""Decide whether a plane separates, by Newton's method on Σ max(0, 1 − mᵢ)².

If the classes can be separated, the minimum is 0 and the plane separates. If not, the gradient
still vanishes at the minimum, so the shortfalls α satisfy Σαy = 0 and Σαyx = 0: they are a witness.
No change of units affects this problem, so each column gets a unit of its own. Nor does scaling a
row change the verdict, so a row r times the usual length gets cost 1/r² and aims at margin r.
A tiny penalty keeps the plane from following the rounding of x, and where the margin is that thin,
leaves class means that agree to it.

Rows that belong to no witness keep tiny shortfalls, which would spoil a feature that only they
have. So a witness leaves them out. If that leaves its class means apart, the steps go on without
those rows for two rounds, from the exact difference of the means. Three rounds are an attempt:

    attempt   penalty follows the eps of   far rows        left out, of the greatest shortfall
    0         the result, and then x       cost less       under 1e-6
    1         x                            count in full   under 1e-4
    2, 3      x                            cost less       under 1e-9, and 1e-12

With no Hessian, more rows are left out.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc import losses
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import (
    dot_rounding,
    epsilon,
    least,
    matmul,
    positive_or_one,
    weighted_mean,
)
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._solvers import method, newton, preconditioners, stages
from jaxdisc._solvers.certificate import Assessment
from jaxdisc._solvers.design import about
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.newton import State
from jaxdisc._solvers.problem import Binary, margins, posed, pull
from jaxdisc._solvers.rounding import Goal
from jaxdisc._solvers.smooth import Newton
from jaxdisc._solvers.stages import Stage
from jaxdisc._solvers.units import Units
from jaxdisc._solvers.witness import Dual, weighed
from jaxdisc._status import RUNNING, Status

# Few rows may fall short, so the Hessian gets this many eps on its diagonal.
_DAMPING = 64
# The penalty is the square of this many eps: the result's in the first round, and then x's.
_PENALTY = 4
# On all rows it is at least each attempt's power of the arithmetic's eps. A plane that follows
# rounding loses its digits, so only the last attempts look for so thin a margin.
_LEAST_PENALTY = 1.3, 1.3, 1.6, 1.8
#: The steps stop once every margin is this share of its aim, and more than its rounding.
LEAST_MARGIN = 0.02
# The farthest ordinary row has about this many times the terms of a usual one.
_FARTHEST = 8
# A witness is first tried once the gradient is under eps^_FLAT · Σα, or with no Hessian this share.
_FLAT, _ROUGH_AIM = 0.9, 1e-3
# Each attempt leaves out the rows with under its share of the greatest shortfall. The first line is
# for steps with a Hessian.
_NEGLIGIBLE = 1e-6, 1e-4, 1e-9, 1e-12
_ROUGH_NEGLIGIBLE = 2e-2, 2e-5, 2e-8, 2e-11
# It also leaves out rows that lie this many spreads out in a feature whose means are far apart.
_SPOILING = 100
# An attempt has three rounds: one on all rows, and two on those of its witness.
_ROUNDS, _ATTEMPTS = 3, len(_NEGLIGIBLE)
# In this attempt far rows count as the others do.
_PLAIN = 1
# With a Hessian, the most steps of a round on a witness's rows, and of one on all rows.
_REFINEMENTS, _RETRIES = 10, 100


class Finding(NamedTuple):
    """A plane about the goal's centre, and a witness.

    Attributes:
        apart: Whether the plane separates before it is rounded. Its least margin is then 1.
        rounding: About how far rounding may move its margins.
    """

    theta: Array
    apart: Array
    rounding: Array
    dual: Dual

    @classmethod
    def blank(cls, goal: Goal, sign: Array) -> "Finding":
        theta, no = xp.zeros(len(goal.centre) + 1, goal.centre.dtype), xp.bool_(False)
        return cls(theta, no, theta[0], Dual(xp.zeros_like(sign), theta[0] + xp.inf, no))


class _Evidence(NamedTuple):
    """A witness's exact Σαyz, and each row's distance as `weighed` returns it."""

    v: Array
    distances: Array


class _Memory(NamedTuple):
    """The course of the rounds.

    Attributes:
        cost: Each row's in this round, which is 0 if it is left out.
        kink: The margin that each row aims at.
        end: The step at which this round ends.
    """

    cost: Array
    kink: Array
    rounds: Array
    end: Array

    @property
    def attempt(self) -> Array:
        return xp.minimum(self.rounds // _ROUNDS, _ATTEMPTS - 1)

    @property
    def refining(self) -> Array:
        """Whether this round is on the rows of a witness alone."""
        return self.rounds % _ROUNDS > 0

    def of_attempt(self, values: Any, dtype: Any) -> Array:
        """Return this attempt's entry of a table."""
        return xp.take(xp.asarray(np.array(values, dtype)), self.attempt[None])[0]


def settle(
    coordinates: Units,
    sign: Array,
    fit_intercept: bool,
    goal: Goal,
    max_steps: Array,
    start: Progress,
    problems: int = 1,
) -> Progress:
    """Run until a plane or a witness decides, or neither can be found.

    A large job, counting all its `problems`, makes a first attempt in float32.
    """
    z, cost, span = coordinates.z, coordinates.cost, coordinates.span
    size = Size.of(z) if span is None else Size.of(z)._replace(d=len(z))

    def run(design: Any, dtype: Any, stage: Stage, attempts: int, start: Progress) -> Progress:
        own = cost.astype(dtype)
        problem = posed(losses.squared_hinge, design, size.d, sign, own, fit_intercept, False)
        problem = problem._replace(kink=xp.rsqrt(positive_or_one(own)))
        aim = max(goal.x_eps, epsilon(own) ** _FLAT) if stage.factored else _ROUGH_AIM
        task = Task(problem, goal, xp.full((), aim, dtype), max_steps, coordinates)
        steps = _Shortfalls(stage._replace(lanes=min(stage.lanes, plan.lanes(size))), attempts)
        return method.run(steps, task, start)

    origin, one = xp.zeros_like(coordinates.centre), float(fit_intercept)
    design = about(z, origin, one) if span is None else span.design
    stage = stages.final_stage(size, True)
    final = functools.partial(run, design, cost.dtype, stage, _ATTEMPTS)
    if stages.is_small(size, problems) or cost.dtype == xp.float32 or isinstance(z, Sparse):
        return final(start)
    first = run(design.narrowed(), xp.float32, stages.own_stage(size), 0, start)
    short = (first.status == int(Status.STALLED)) & (start.status == RUNNING)
    again = first._replace(theta=first.found.theta, status=xp.where(short, RUNNING, first.status))
    return xp.when(short, lambda: final(again)._replace(theta=start.theta), first)


@dataclasses.dataclass(frozen=True)
class _Shortfalls(Newton):
    """The `Method`, which gives up after so many `attempts` at a witness, or after one round."""

    attempts: int

    def start(self, task: Task, progress: Progress) -> tuple[Task, State]:
        problem, theta = task.problem, progress.theta
        if theta is not None:
            theta = _to_scale(problem, task.shared.project(theta, task.goal.centre))
        _, state = super().start(task, progress._replace(theta=theta))
        met = _is_apart(task, problem, state)
        # Newton's own steps are slow only if the damping holds them back, as later rounds mend.
        end = state.steps + _RETRIES if self.stage.fresh else task.max_steps
        memory = _Memory(problem.cost, problem.kink, xp.int32(0), end)
        return task, state._replace(met=met, memory=memory)

    def cycle(self, task: Task, state: State, aim: Array) -> tuple[State, Any]:
        """Take all of a round's steps. Their number varies widely, so problems queue for each."""

        def is_going(task: Task, state: State) -> Array:
            return method.is_going(state, task.max_steps)

        end = xp.queued(is_going, self._steps, task._replace(aim=aim), state, self.lanes)
        # A round may well end in a stall, and that says nothing about the next.
        return end._replace(met=end.met | end.stalled, stalled=xp.bool_(False)), None

    def _steps(self, task: Task, state: State) -> State:
        problem, aim = _in_round(task, state), task.aim

        def is_met(state: State, *_: Any) -> Array:
            gradient, alpha = xp.max(xp.abs(state.residual)), state.point.alpha
            flat = gradient <= xp.maximum(aim, epsilon(aim) ** 2) * xp.sum(alpha)
            return flat | (state.steps + 1 >= state.memory.end) | _is_apart(task, problem, state)

        return self.descend(task, problem, state, is_met)[0]

    def prepared(self, task: Task, problem: Any, state: State) -> tuple[Any, newton.Pace]:
        memory, eps = state.memory, epsilon(task.aim)
        squares = xp.square(task.shared.spread).astype(task.aim.dtype)
        damping = (_DAMPING * eps if self.stage.factored else 1) * squares
        inverse, pace = super().prepared(
            task, problem._replace(penalty=problem.penalty + damping), state
        )
        if not (self.stage.factored and self.attempts):
            return inverse, pace
        # From the second attempt on, nearly dependent columns may be what holds the steps back.
        sharper = functools.partial(preconditioners.refactored, problem, state.point, inverse)
        inverse = xp.when((memory.attempt > 0) & ~memory.refining, sharper, inverse)
        # The exact difference of the means has rounding in directions that no row can mend, along
        # which a line search would never end.
        longest = xp.where(memory.refining, 1, xp.full_like(task.aim, xp.inf))
        return inverse, pace._replace(longest=longest)

    def assess(self, task: Task, state: State, built: Any) -> tuple[Assessment, Any]:
        problem, coordinates, goal = _in_round(task, state), task.shared, task.goal
        dtype, rounds = goal.centre.dtype, state.memory.rounds
        alpha = xp.where(self._counts(state), state.point.alpha, 0).astype(dtype)
        sign, x_eps = problem.sign.astype(dtype), max(goal.x_eps, goal.eps**2)
        dual, difference, distances = weighed(
            coordinates.x, sign, alpha, problem.fit_intercept, x_eps
        )
        v = xp.concatenate([difference * xp.sum(alpha) / xp.sum(dual.witness), xp.zeros(1, dtype)])

        lowest = _least_margin(task, state)
        theta = (state.theta / positive_or_one(lowest)).astype(dtype)
        theta = _tilted(goal, coordinates.lift(theta, goal.centre), coordinates.unit[0])
        found = Finding(theta, lowest > 0, _rounding(task, theta), dual)
        met = dual.overlaps | _is_apart(task, problem._replace(cost=task.problem.cost), state)
        # A plane that is too thin may widen once the far rows aim at no more than the others.
        widens = (state.memory.attempt == 0) & (xp.max(problem.kink) > 1)
        over = (found.apart & ~widens) | (rounds + 1 >= _ROUNDS * self.attempts)
        ending = xp.where(over, int(Status.STALLED), xp.int32(RUNNING))
        return Assessment(found, met, _Evidence(v, distances)), ending

    def resumed(self, task: Task, state: State, evidence: Any) -> State:
        """Go on without the negligible rows, or begin the next attempt with all rows again."""
        coordinates, last = task.shared, state.memory
        rounds = xp.where(_least_margin(task, state) > 0, _ROUNDS, last.rounds + 1)
        following = last._replace(rounds=rounds)
        refining, plain = following.refining, following.attempt == _PLAIN
        cost = xp.where(plain, xp.sign(task.problem.cost), task.problem.cost)
        counts = self._counts(state)
        spoils = counts & (evidence.distances > _SPOILING)
        cost = xp.where((counts & ~spoils) | ~refining, cost, 0)
        kink = xp.where(plain, 1, task.problem.kink)
        end = state.steps + xp.where(refining, _REFINEMENTS, xp.int32(_RETRIES))
        end = end if self.stage.factored else task.max_steps
        state = state._replace(memory=_Memory(cost, kink, rounds, end))

        problem = _in_round(task, state)
        v = evidence.v / xp.concatenate([coordinates.unit, xp.ones(1, evidence.v.dtype)])
        v = (v if coordinates.span is None else coordinates.span.project(v)).astype(cost.dtype)
        point = problem.at(state.point.e + (last.kink - kink))
        v = xp.either(refining & ~xp.any(spoils), lambda: v, lambda: pull(problem, point.alpha))
        return newton.referred_to(problem, state, point, v)

    def _counts(self, state: State) -> Array:
        """Flag the rows whose shortfall, as a share of their aim, is not negligible."""
        shares = _NEGLIGIBLE if self.stage.factored else _ROUGH_NEGLIGIBLE
        share = state.memory.of_attempt(shares, state.theta.dtype)
        shortfall = state.point.alpha * state.memory.kink
        return shortfall > share * xp.max(shortfall)


def _in_round(task: Task, state: State) -> Binary:
    """Return the problem of this round. Rows that are left out keep their e up to date."""
    (cost, kink, rounds, _), aim, last = state.memory, task.aim, len(state.theta) - 1
    least = state.memory.of_attempt(epsilon(aim) ** np.array(_LEAST_PENALTY), aim.dtype)
    least = xp.where(state.memory.refining, 0, least)
    first = max((_PENALTY * task.goal.eps) ** 2, float(np.finfo(float).eps) ** _LEAST_PENALTY[0])
    later = xp.maximum((_PENALTY * task.goal.x_eps) ** 2, least) * xp.square(task.shared.spread)
    penalty = xp.where(rounds > 0, later.astype(aim.dtype), first)
    penalty = xp.where(xp.arange(last + 1) < last, penalty, 0)
    return task.problem._replace(cost=cost, kink=kink, penalty=penalty)


def _least_margin(task: Task, state: State) -> Array:
    return least(state.point.e + state.memory.kink, task.problem.cost > 0)


def _tilted(goal: Goal, theta: Array, unit: Array) -> Array:
    """With w = 0 there is no plane. A tilt too slight to move any margin makes it one."""
    tilt = xp.maximum(goal.eps**3 / unit, xp.finfo(goal.dtype).tiny)
    return xp.where((xp.arange(len(theta)) == 0) & xp.all(theta[:-1] == 0), tilt, theta)


def _to_scale(problem: Binary, theta: Array) -> Array:
    """Scale a plane so that its least margin is its aim, or else its errors are about as large."""
    theta = (theta / positive_or_one(xp.max(xp.abs(theta)))).astype(problem.cost.dtype)
    m = margins(problem, theta) / problem.kink
    lowest, errors = least(m, problem.cost > 0), xp.maximum(-m, 0)
    return theta / xp.where(lowest > 0, lowest, weighted_mean(errors, xp.sign(errors)))


def _rounding(task: Task, theta: Array) -> Array:
    """Return about how far rounding moves the margins of ordinary rows, for a θ of x."""
    terms = matmul(xp.abs(theta[:-1]), task.shared.unit + xp.abs(task.shared.centre))
    return (
        _FARTHEST
        * dot_rounding(xp.zeros((), task.goal.dtype), len(theta))
        * (terms + xp.abs(theta[-1]))
    )


def _is_apart(task: Task, problem: Binary, state: State) -> Array:
    """Return whether every row of the round is on its side by more than rounding."""
    lowest = 1 + least(state.point.e / problem.kink, problem.cost > 0)

    def clears() -> Array:
        theta = task.shared.lift(state.theta.astype(task.goal.centre.dtype), task.goal.centre)
        return lowest > xp.maximum(_rounding(task, theta), LEAST_MARGIN)

    return xp.only_if(lowest > LEAST_MARGIN, clears, lambda: lowest > LEAST_MARGIN)
