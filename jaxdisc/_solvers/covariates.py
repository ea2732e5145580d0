"""Unpenalised features among penalised ones.

Whether there is an optimum depends on them alone, so they are solved alone first, which also gives
the start. Another method then takes all the features, with those whitened. Multipliers are feasible
only if Σαyz is 0 in every free column, which Newton steps in those columns bring about.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.factor import inverse_root
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul
from jaxdisc._solvers import certificate, method
from jaxdisc._solvers.certificate import Assessment, Candidate, certify, length
from jaxdisc._solvers.design import Dense, Sums
from jaxdisc._solvers.existence import SAFETY, TRUSTED, Unpenalised
from jaxdisc._solvers.free_columns import FreeColumns, Selection
from jaxdisc._solvers.job import initial_plane
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.newton import State, carried_pull
from jaxdisc._solvers.preconditioners import solve_hessian
from jaxdisc._solvers.problem import Binary, Point, excess_at, margins, objective, pull
from jaxdisc._solvers.rounding import Goal
from jaxdisc._solvers.smooth import STEP_ACCURACY, Newton
from jaxdisc._status import RUNNING, Status

# The free features alone are solved to this tolerance, in at most so many steps.
_RTOL, _STEPS = 1e-4, 200


class _Known(NamedTuple):
    """The intercept's column, and how the free features alone ended."""

    ones: Array
    status: Array


@dataclasses.dataclass(frozen=True)
class Covariates:
    """A `Method` that runs an `inner` one, with room for a `count` of free features."""

    inner: Newton
    alone: Unpenalised
    count: int
    lanes: int

    def start(self, task: Task, progress: Progress) -> tuple[Task, State]:
        problem, theta, status = task.problem, progress.theta, xp.int32(Status.CONVERGED)
        chosen = Selection.of(problem, task.goal.centre, self.count)
        if _may_recede(problem):
            first, status = self._solved_alone(task, chosen, progress)
            if theta is not None:
                values = [objective(problem, a, excess_at(problem, a)) for a in (theta, first)]
                first = xp.where((values[0] < values[1]) & (status == 0), theta, first)
            theta = first
        design = FreeColumns.of(problem, chosen, task.goal.x_eps)
        known = _Known(chosen.alone.design.columns[-1:], status)
        task = task._replace(problem=problem._replace(design=design), shared=known)
        theta = None if theta is None else design.project(theta)
        task, state = self.inner.start(task, progress._replace(theta=theta))
        return task, state._replace(met=state.met | (status == int(Status.UNBOUNDED)))

    def _solved_alone(self, task: Task, chosen: Selection, start: Progress) -> tuple[Array, Array]:
        """Return the best θ of the free features, and the status of that problem."""
        alone, dtype = chosen.alone, chosen.centre.dtype
        rtol = xp.full((), _RTOL, dtype)[()]
        goal = Goal(chosen.centre, rtol, dtype, task.goal.x_eps, wants_e=False)
        start = start._replace(theta=None, found=certificate.blank(alone, goal))
        end = method.run(self.alone, Task(alone, goal, rtol, xp.int32(_STEPS)), start)
        own = initial_plane(alone, chosen.centre, Hyperplane(end.found.w, end.found.b))
        assert own is not None
        w = xp.put(xp.zeros_like(task.goal.centre), chosen.places, own[:-1])
        return xp.concatenate([w, own[-1:]]), end.status

    def cycle(self, task: Task, state: State, aim: Array) -> tuple[State, Any]:
        return self.inner.cycle(task, state, aim)

    def assess(self, task: Task, state: State, built: Any) -> tuple[Assessment, Any]:
        turned, design, (ones, status) = task.problem, task.problem.design, task.shared
        offer, bounded = self.inner.offer(task, state, built), status == int(Status.CONVERGED)
        free = turned._replace(design=Dense(xp.concatenate([design.white, ones])))
        alpha, trusted = _feasible(free, task.goal, offer.point)

        def distance(sums: Sums) -> Array:
            total = xp.where(design.free, carried_pull(turned, state), sums.total)
            error = offer.distance(sums._replace(total=total))
            if turned.l1 is None:  # That bound speaks only of the penalised features.
                step = solve_hessian(
                    turned, state.point, built.solve, state.residual, STEP_ACCURACY
                )
                error = error + SAFETY * length(design.lift(step)[:-1])
            return xp.where(trusted & bounded, error, xp.inf)

        point = offer.point._replace(alpha=xp.where(bounded, alpha, 0))
        candidate = Candidate(design.lift(state.theta), point, distance)
        assessment = certify(turned._replace(design=design.design), task.goal, candidate)
        return assessment, xp.where(status == int(Status.UNBOUNDED), status, xp.int32(RUNNING))

    def resumed(self, task: Task, state: State, sums: Sums) -> State:
        return self.inner.resumed(task, state, sums)


def _may_recede(problem: Binary) -> bool:
    return not (problem.is_kinked or problem.curve.is_quadratic)


def _feasible(free: Binary, goal: Goal, point: Point) -> tuple[Array, Array]:
    """Return α with Σαyz = 0 in the free columns, or else 0, and whether Newton's model holds."""
    root, alpha = inverse_root(free.design.gram(point.hessian)), point.alpha
    for _ in range(2):  # The second step removes the rounding of the first.
        alpha = alpha - point.hessian * margins(free, matmul(root, matmul(pull(free, alpha), root)))
        if not free.curve.is_quadratic:
            alpha = xp.clip(alpha, 0, free.curve.limit(free.cost))
    balanced = xp.max(xp.abs(pull(free, alpha))) <= goal.eps * xp.sum(xp.abs(alpha))
    small = xp.abs(alpha - point.alpha) <= TRUSTED * point.alpha + epsilon(alpha) * free.cost
    return xp.where(balanced, alpha, 0), xp.all(small) | (not _may_recede(free))
