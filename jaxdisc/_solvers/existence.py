"""With no penalty: whether the loss has an optimum, and the way to it.

A Newton step that changes no multiplier's sign leaves multipliers with Σαyz = 0, so by Stiemke's
lemma an optimum exists, and the step measures the way to it. Rows whose α is lost in rounding
prove nothing, so their Σyz must lie in the span of the others. The alternative is a direction of
`recession`, which raises some margin and lowers none.
"""

import dataclasses
from typing import Any

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul
from jaxdisc._solvers import recession
from jaxdisc._solvers.certificate import Assessment, Candidate, certify, length, noise
from jaxdisc._solvers.design import Sums, Turned
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.newton import State, seems_met
from jaxdisc._solvers.preconditioners import solve_hessian
from jaxdisc._solvers.problem import Problem, margins
from jaxdisc._solvers.rank import whitening
from jaxdisc._solvers.rounding import Goal
from jaxdisc._solvers.smooth import Newton
from jaxdisc._status import RUNNING, Status

#: Newton's model is trusted while its step changes no multiplier by more than this share.
TRUSTED = 0.25
#: The error is taken to be at most this many times the step.
SAFETY = 2


@dataclasses.dataclass(frozen=True)
class Unpenalised(Newton):
    """Newton's method in whitened coordinates, whose certificate rests on a Newton step."""

    def start(self, task: Task, progress: Progress) -> tuple[Task, State]:
        white, theta = whitening(task.problem, task.goal.x_eps, task.goal.centre), progress.theta
        problem = task.problem._replace(design=Turned(task.problem.design, white.basis))
        theta = None if theta is None else matmul(theta, white.inverse.T)
        task = task._replace(problem=problem, shared=white.weight)
        return super().start(task, progress._replace(theta=theta))

    def cycle(self, task: Task, state: State, aim: Array) -> tuple[State, Any]:
        """Stop at a plane that separates, too. Further steps would only overflow."""
        problem = task.problem

        def is_met(state: State, *rest: Any) -> Array:
            leads = xp.where(problem.cost > 0, problem.leads(state.point.e + problem.kink), 0)
            apart = xp.all(leads >= 0) & xp.any(leads > 0) & problem.may_recede
            return apart | seems_met(problem, aim, state, *rest)

        return self.descend(task, problem, state, is_met)

    def assess(self, task: Task, state: State, built: Any) -> tuple[Assessment, Any]:
        assessment, unbounded = _examine(task.problem, task.goal, state, built, task.shared)
        return assessment, xp.where(unbounded, int(Status.UNBOUNDED), xp.int32(RUNNING))


def _examine(
    turned: Problem, goal: Goal, state: State, inverse: Any, weight: Array
) -> tuple[Assessment, Array]:
    """Certify a `Turned` problem, and say whether it is unbounded."""
    design: Turned = turned.design
    point, eps = state.point, epsilon(state.theta)
    step = solve_hessian(turned, point, inverse.solve, state.residual, eps**0.5)
    change = turned.times(point, margins(turned, step))
    dw = design.lift(step)[..., :-1]
    trusted, unbounded = xp.isfinite(xp.sum(dw)), xp.bool_(False)
    if turned.may_recede:
        most, rounding = TRUSTED * xp.abs(point.alpha), eps * turned.cost
        settled = xp.abs(change) + rounding <= most
        bounded, unbounded = recession.examine(turned, weight, state.theta, step, settled)
        trusted = xp.all(xp.abs(change) <= most + rounding) & bounded & ~unbounded
        change = xp.clip(change, -most, most)
    # At w = 0 the multipliers stay as they are, to show whether that is the optimum. Then only
    # Newton's decrement speaks for the gap.
    level = xp.all(design.lift(state.theta)[..., :-1] == 0)
    alpha = xp.where(trusted, point.alpha - xp.where(level, 0, change), 0)

    def distance(sums: Sums) -> Array:
        error = length(dw)
        if dw.dtype == xp.float32:  # The step can't see what the gradient's own rounding hides.
            rounding = turned.centred(matmul(noise(sums), design.basis))
            doubt = solve_hessian(turned, point, inverse.solve, rounding, eps**0.5)
            error = error + length(design.lift(doubt)[..., :-1])
        return xp.where(trusted, SAFETY * error, xp.inf)

    problem = turned._replace(design=design.design)
    candidate = Candidate(design.lift(state.theta), point._replace(alpha=alpha), distance)
    found, met, sums = certify(problem, goal, candidate)
    decrement = xp.where(level & trusted, xp.vdot(state.residual, step), 0)
    found = found._replace(gap=xp.maximum(found.gap, xp.minimum(decrement, found.objective)))
    return or_perfect(Assessment(found, met & trusted, sums), goal, turned, trusted), unbounded


def is_perfect(value: Array, goal: Goal, problem: Problem) -> Array:
    """Return whether an objective is 0 but for the rounding of its plane."""
    return value <= (4 * goal.eps) ** 2 * xp.sum(problem.cost)


def or_perfect(assessment: Assessment, goal: Goal, problem: Problem, sure: Array) -> Assessment:
    """Count such a fit as perfect, with no objective and no gap, if its w is `sure`."""
    found, met, sums = assessment
    perfect, zero = sure & is_perfect(found.objective, goal, problem), xp.zeros_like(found.gap)
    found = xp.select(perfect, found._replace(objective=zero, gap=zero), found)
    return Assessment(found, met | perfect, sums)
