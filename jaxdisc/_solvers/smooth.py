"""The method of the smooth losses and the softmax: Newton's steps, and their bound on w."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._solvers import newton
from jaxdisc._solvers.certificate import (
    Assessment,
    Candidate,
    certify,
    excused,
    noise,
    upper_length,
)
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.newton import State
from jaxdisc._solvers.preconditioners import Draw, solve_hessian
from jaxdisc._solvers.problem import Point, Problem
from jaxdisc._solvers.stages import Stage
from jaxdisc._status import RUNNING

#: A Newton step that measures an error is found to this accuracy.
STEP_ACCURACY = 0.01
# Rounding a plane moves its scores by at most this many eps of their terms.
_DRIFT_ULPS = 32


@dataclasses.dataclass(frozen=True)
class Newton:
    """A `Method` that steps with the preconditioners of a stage. Other methods extend it."""

    stage: Stage

    @property
    def lanes(self) -> int:
        return self.stage.lanes

    def start(self, task: Task, progress: Progress) -> tuple[Task, State]:
        theta, e, level = newton.best_start(task.problem, progress.theta)
        state = newton.start(task.problem, theta, e, progress.steps, self.stage.fresh)
        return task, self.adopted(task, state._replace(level=level))

    def adopted(self, task: Task, state: State) -> State:
        """Return a state, which may be an earlier stage's, as this stage needs it."""
        return newton.adopted(state, self.stage.sampled, referred=task.goal is not None)

    def cycle(self, task: Task, state: State, aim: Array) -> tuple[State, Any]:
        is_met = functools.partial(newton.seems_met, task.problem, aim)
        return self.descend(task, task.problem, state, is_met)

    def descend(
        self, task: Task, problem: Problem, state: State, is_met: newton.Test
    ) -> tuple[State, Any]:
        """Build a preconditioner, and step with it."""
        inverse, pace = self.prepared(task, problem, state)
        state = state if self.stage.shared else newton.restarted(state)
        return newton.descend(problem, inverse, state, pace, is_met, task.max_steps), inverse

    def prepared(self, task: Task, problem: Problem, state: State) -> tuple[Any, newton.Pace]:
        """Return the preconditioner at a state, and how long to keep it."""
        draw = Draw(state.leverage, state.steps)
        inverse = self.stage.build(problem, state.point, draw, task.shared)
        return inverse, self.stage.pace(state.steps)

    def candidate(self, task: Task, state: State) -> Candidate:
        """Return the candidate of a state from float32 steps. It needs no preconditioner."""
        point = task.problem.at(state.point.e)
        distance = functools.partial(_gradient_bound, task.problem, state.theta, point)
        return Candidate(state.theta, point, distance)

    def offer(self, task: Task, state: State, built: Any) -> Candidate:
        """Return the candidate after a cycle of this method, given what that `built`."""

        def distance(sums: Sums) -> Array:
            bound = _newton_bound(task.problem, state.theta, state.point, built, sums)
            return unless_drifted(task, state, sums, bound)

        return Candidate(state.theta, state.point, distance)

    def assess(self, task: Task, state: State, built: Any) -> tuple[Assessment, Any]:
        return certify(task.problem, task.goal, self.offer(task, state, built)), RUNNING

    def resumed(self, task: Task, state: State, sums: Sums) -> State:
        return newton.refined(task.problem, state, drift(task, state, sums))


def drift(task: Task, state: State, sums: Sums) -> Array | None:
    """Return the error of the carried e, where rounding the plane can't explain it.

    Only a hinge has any. With no curvature to start from, its first steps can be huge.
    """
    if not task.problem.is_kinked or sums.abs_scores is None:
        return None
    error = task.problem.excess(sums.scores) - state.point.e
    return xp.where(xp.abs(error) > _DRIFT_ULPS * task.goal.eps * (sums.abs_scores + 1), error, 0)


def unless_drifted(task: Task, state: State, sums: Sums, distance: Array) -> Array:
    """Return a distance that rests on the carried e, or inf if that has drifted."""
    error = drift(task, state, sums)
    return distance if error is None else xp.where(xp.all(error == 0), distance, xp.inf)


def _gradient_bound(problem: Problem, theta: Array, point: Point, sums: Sums) -> Array:
    """Return a bound on ‖w − w*‖ from strong convexity, for a point whose e may have drifted.

    The plane is the optimum of a problem with a linear term r = v − w, and with e shifted by some
    δ. The first moves w by at most ‖r‖, and the second by half of δ's length in the Hessian's norm.
    """
    r = (sums.total - theta)[..., :-1]
    doubt = 0 if sums.abs_total is None else upper_length(noise(sums)[..., :-1])
    shift = problem.excess(sums.scores) - point.e
    return upper_length(r) + doubt + xp.sqrt(problem.bend(point, shift)) / 2


def _newton_bound(problem: Problem, theta: Array, point: Point, inverse: Any, sums: Sums) -> Array:
    """Return ‖r‖, except that the part of r that may be rounding counts by its Newton step.

    Unequal penalties weigh r, as the strong convexity of each feature does.
    """
    penalised = problem.penalty > 0
    r = xp.where(penalised, sums.total - problem.penalty * theta, 0)
    rounding = excused(r, sums)
    doubt = rounding + xp.where(penalised, noise(sums), 0)
    if r.dtype == np.float64:
        step = problem.centred(inverse.solve(doubt))
    else:  # The rounding of a float32 Hessian can hide its weakest directions.
        step = solve_hessian(problem, point, inverse.solve, doubt, STEP_ACCURACY)
    root = xp.rsqrt(xp.where(penalised, problem.penalty, xp.inf))
    return upper_length((r - rounding) * root) * xp.max(root) + upper_length(step[..., :-1])
