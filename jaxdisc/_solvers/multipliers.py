"""The hinge by the method of multipliers, which needs no factorisation.

Newton's method can't see past a kink. So each outer iteration minimises the hinge's Moreau envelope
about the last multipliers α₀, which is smooth and has α = clip(α₀ − κ · cost · e, 0, cost). The
multipliers reach their bounds exactly, and converge at any κ. A greater κ needs fewer iterations
and makes each harder.

Where there is room for a Hessian, this screens the rows that `support` then solves on. If that
Hessian is costly, this first tries to finish without one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, positive_or_one, weighted_mean
from jaxdisc._solvers import newton, smooth
from jaxdisc._solvers.certificate import Assessment, Candidate, certify, upper_length
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.newton import State
from jaxdisc._solvers.problem import (
    Binary,
    excess_at,
    fenchel_young,
    hinge_point,
    null_plane,
    score_scale,
)
from jaxdisc._status import RUNNING

# With no Hessian, a row of usual length starts with this many times the penalty's curvature.
_FIRST = 4.0
# An iteration is over once its own gap is this share of what it has moved the multipliers.
_SOLVED = 0.2
# κ grows by this factor: always while it screens rows, and else unless the move has halved.
_GROWTH = 3.0
# When screening, κ grows until κ · mean|e| of the free rows is this, by at most this factor.
_STRIDE, _LONGEST_JUMP = 0.1, 300.0
# κ stops growing once κ · `score_scale` reaches this. Free rows then tie on the margin.
_SHARPEST = 1000.0
# Screening ends after so many iterations, and a solve has stalled after so many that gain nothing.
_SCREENINGS, _PATIENCE = 8, 12
# The rows that are left must bring Σαy to 0, so it may be at most this share of their cost.
_IMBALANCE = 0.1
# w may be on its way to 0 once it is this share of the aim, against the terms of Σαyz.
_VANISHED = 1e-2


class Envelope(NamedTuple):
    """The `Curve` of one iteration, about multipliers that are this `share` of their costs."""

    share: Array
    kappa: Array

    def derivatives(self, e: Array) -> tuple[Array, Array]:
        share = self.share - self.kappa * e
        return xp.clip(share, 0, 1), self.kappa * ((share > 0) & (share <= 1))


class _Memory(NamedTuple):
    """The envelope, and the course of the iterations.

    Attributes:
        size: A bound on the terms of each entry of Σαyz.
        move: How far the last iteration moved the multipliers.
        least, idle: The least gap so far, and the iterations since it halved.
        level: Whether w seems to be 0.
    """

    envelope: Envelope
    size: Array
    move: Array
    iterations: Array
    least: Array
    idle: Array
    level: Array


@dataclasses.dataclass(frozen=True)
class Multipliers(smooth.Newton):
    """A `Method` that ends at the optimum, or else once at most so many `rows` are free."""

    rows: int | None = None
    certify: Callable[..., Assessment] = certify

    def start(self, task: Task, progress: Progress) -> tuple[Task, State]:
        problem, cost = task.problem, task.problem.cost
        theta, e, _ = newton.best_start(problem, progress.theta)
        squares, kappa = problem.design.squares(cost), xp.ones_like(e[0])
        if self.rows is None:
            kappa = xp.fmin(_FIRST * xp.sum((cost > 0).astype(e.dtype)) / xp.sum(squares[:-1]), 1)
        envelope = Envelope(xp.zeros_like(e) if progress.share is None else progress.share, kappa)
        state = newton.start(problem._replace(curve=envelope), theta, e, progress.steps, False)
        size, inf, zero = xp.sqrt(xp.sum(cost)) * xp.sqrt(squares), state.least, xp.int32(0)
        memory = _Memory(envelope, size, inf, zero, inf, zero, xp.bool_(False))
        return task, self.adopted(task, state._replace(memory=memory))

    def cycle(self, task: Task, state: State, aim: Array) -> tuple[State, Any]:
        problem = task.problem._replace(curve=state.memory.envelope)

        def is_over(state: State, decrement: Array, inverse: Any) -> Array:
            if self.rows is not None:
                return decrement <= _SOLVED * _move(problem, state)
            square, gain = newton.reduced_gradient(state, inverse)
            over = square / 2 + gain <= _SOLVED * _move(problem, state)
            return over | _is_done(problem, state, inverse, aim)

        state, inverse = self.descend(task, problem, state, is_over)
        following = functools.partial(self._following, problem, state, inverse, aim)
        return xp.when(state.met | state.stalled, following, state), inverse

    def _following(self, problem: Binary, state: State, inverse: Any, aim: Array) -> State:
        """Return the state at the start of the next iteration, unless this one is the last."""
        (e, alpha, _), memory = state.point, state.memory
        share, kappa = memory.envelope.derivatives(e)[0], memory.envelope.kappa
        free, move = ((share > 0) & (share < 1)) * problem.cost, _move(problem, state)
        gap = xp.sum(fenchel_young(problem, alpha, e))
        idle = xp.where(gap < memory.least / 2, 0, memory.idle + 1)
        level = _is_vanishing(problem, state, aim)
        if self.rows is None:
            growth = xp.where(move / kappa > memory.move / 2, _GROWTH, xp.ones_like(kappa))
            done, spent = level | _is_done(problem, state, inverse, aim), idle >= _PATIENCE
        else:
            stride = _STRIDE / positive_or_one(kappa * weighted_mean(xp.abs(e), free))
            growth = xp.clip(stride, _GROWTH, _LONGEST_JUMP)
            spent = memory.iterations + 1 >= _SCREENINGS
            few = (xp.sum(free > 0) <= self.rows) | spent
            usual = xp.sum(problem.cost) / xp.sum(problem.cost > 0, dtype=e.dtype)
            done = level | few & (xp.abs(state.residual[-1]) <= _IMBALANCE * self.rows * usual)
        scale = score_scale(problem, state.theta, alpha, e)
        sharper = xp.where(kappa * scale < _SHARPEST, growth * kappa, kappa)
        least = xp.where(idle == 0, gap, memory.least)
        envelope = Envelope(share, sharper)
        memory = _Memory(
            envelope, memory.size, move / kappa, memory.iterations + 1, least, idle, level
        )

        def restarted() -> State:
            staged = problem._replace(curve=envelope)
            # The carried e holds the rounding of earlier, larger steps, which κ would multiply.
            fresh = e if self.rows is None else excess_at(staged, state.theta)
            new = state._replace(point=staged.at(fresh), memory=memory)
            return newton.restarted(newton.refined(staged, new, None))

        stalled = spent & ~done
        last = memory._replace(envelope=state.memory.envelope, idle=xp.int32(0))
        return xp.when(
            ~(done | stalled), restarted, state._replace(met=done, stalled=stalled, memory=last)
        )

    @staticmethod
    def shares(state: State) -> Array:
        """Return the share of its cost that each multiplier has reached."""
        return state.memory.envelope.derivatives(state.point.e)[0]

    def candidate(self, task: Task, state: State) -> Candidate:
        problem = task.problem
        alpha = problem.cost * self.shares(state).astype(problem.cost.dtype)
        theta, e = xp.select(state.memory.level, null_plane(problem), (state.theta, state.point.e))
        point = hinge_point(problem, alpha, e)
        distance = functools.partial(gap_bound, task, theta, alpha)
        return Candidate(theta, point, distance, exact=xp.bool_(False))

    def assess(self, task: Task, state: State, built: Any) -> tuple[Assessment, Any]:
        return self.certify(task.problem, task.goal, self.candidate(task, state)), RUNNING

    def resumed(self, task: Task, state: State, sums: Sums) -> State:
        error = xp.where(state.memory.level, 0, smooth.drift(task, state, sums))
        return newton.refined(task.problem._replace(curve=state.memory.envelope), state, error)


def gap_bound(task: Task, theta: Array, alpha: Array, sums: Sums) -> Array:
    """Return ‖v − w‖ + √(2 Σ Fenchel–Young gaps) ≥ ‖w − w*‖, or inf if `_holds_far_row`."""
    problem, clearance = task.problem, task.goal.clearance
    e, r = problem.excess(sums.scores), (sums.total - theta)[:-1]
    # The plane may do better once its support points clear the margin.
    gaps = (xp.sum(fenchel_young(problem, alpha, a)) for a in (e, e + clearance * (e + 1)))
    bound = upper_length(r) + xp.sqrt(2 * xp.minimum(*gaps))
    return xp.where(_holds_far_row(alpha, e, task.goal.rtol), xp.inf, bound)


def _holds_far_row(alpha: Array, e: Array, rtol: Array) -> Array:
    """Return whether a row that is clearly beyond the margin has α > 0."""
    return xp.any((alpha > 0) & (e > xp.sqrt(rtol) / 2))


def _move(problem: Binary, state: State) -> Array:
    """Return the proximal term Σ cost (share − share₀)² / 2κ, as in Rockafellar's criterion."""
    change = problem.curve.derivatives(state.point.e)[0] - problem.curve.share
    return xp.vdot(problem.cost * change, change) / (2 * problem.curve.kappa)


def _is_done(problem: Binary, state: State, inverse: Any, aim: Array) -> Array:
    """Foretell the certificate."""
    (e, alpha, _), w = state.point, state.theta[:-1]
    square, gain = newton.reduced_gradient(state, inverse)
    error = xp.sqrt(square) + xp.sqrt(2 * (xp.sum(fenchel_young(problem, alpha, e)) + gain))
    return (xp.square(error) <= aim * xp.vdot(w, w)) & ~_holds_far_row(alpha, e, aim)


def _is_vanishing(problem: Binary, state: State, aim: Array) -> Array:
    """Return whether Σαyz is all but 0, for an α that is complementary to the plane with w = 0."""
    alpha, v = state.point.alpha, newton.carried_pull(problem, state)
    e = problem.excess(xp.zeros_like(alpha))
    tight = xp.sum(fenchel_young(problem, alpha, e)) <= epsilon(e) * xp.sum(alpha)
    return tight & xp.all(xp.abs(v) <= _VANISHED * aim * state.memory.size)
