"""Unpenalised features among penalised ones.

Whether there is an optimum depends on them alone, so they are solved alone first, which also gives
the start. Another method then takes all the features, with those whitened. Multipliers are feasible
only if Σαyz is 0 in every free column, which Newton steps in those columns bring about.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.factor import inverse_root, times_square
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul
from jaxdisc._solvers import certificate, method
from jaxdisc._solvers.certificate import Assessment, Candidate, certify, excused, length
from jaxdisc._solvers.design import Dense, Sums
from jaxdisc._solvers.existence import SAFETY, TRUSTED, Unpenalised, is_perfect, or_perfect
from jaxdisc._solvers.free_columns import RESOLVED, FreeColumns, Selection, damped
from jaxdisc._solvers.job import initial_plane
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.newton import Pace, State, carried_pull
from jaxdisc._solvers.preconditioners import solve_hessian
from jaxdisc._solvers.problem import (
    Binary,
    Point,
    Problem,
    excess_at,
    loss_term,
    margins,
    objective,
    pull,
)
from jaxdisc._solvers.rounding import Goal
from jaxdisc._solvers.smooth import STEP_ACCURACY, Newton
from jaxdisc._status import RUNNING, Status

# The free features alone are solved to this tolerance, in at most so many steps.
_RTOL, _STEPS = 1e-4, 200
# A line search goes at most so many steps, or it would follow rounding along a flat direction.
_LONGEST = 16.0
# A plane that all but clears a hinge is moved this far beyond the kink.
_CLEARANCE = 1e-2
_SOLVED = int(Status.CONVERGED)


class Damped(Newton):
    """Newton's method with a floor under the Hessian, since a free direction may be flat."""

    def prepared(self, task: Task, problem: Problem, state: State) -> tuple[Any, Pace]:
        inverse, pace = super().prepared(task, damped(problem, state), state)
        return inverse, pace._replace(longest=_LONGEST)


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
        problem, theta, status = task.problem, progress.theta, xp.int32(_SOLVED)
        chosen = Selection.of(problem, task.goal.centre, self.count)
        if problem.may_recede:
            first, status = self._solved_alone(task, chosen, progress)
            if theta is not None:
                values = [objective(problem, a, excess_at(problem, a)) for a in (theta, first)]
                first = xp.where((values[0] < values[1]) & (status == _SOLVED), theta, first)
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
        problem = turned._replace(design=design.design)
        free = turned._replace(design=Dense(xp.concatenate([design.white, ones])))
        offer = self._offer(task, state, built, free)
        if problem.may_recede:
            ending = xp.where(status == int(Status.UNBOUNDED), status, xp.int32(RUNNING))
            return certify(problem, task.goal, offer), ending

        # Where the free features alone leave no loss, no relative gap can close.
        alone, perfect = _without_loss(free, task.goal, design.coordinates(state.theta))
        perfect = perfect & xp.any(state.theta[:-1] != 0)
        exact = design.lift(design.plane_of(alone)), free.at(excess_at(free, alone))
        theta, point = xp.select(perfect, exact, (offer.theta, offer.point))
        candidate = Candidate(theta, point, lambda sums: xp.where(perfect, 0, offer.distance(sums)))
        return or_perfect(
            certify(problem, task.goal, candidate), task.goal, problem, perfect
        ), RUNNING

    def _offer(self, task: Task, state: State, built: Any, free: Binary) -> Candidate:
        """Return the inner method's offer as a plane of x, with feasible multipliers."""
        turned, design = task.problem, task.problem.design
        offer, bounded = self.inner.offer(task, state, built), task.shared.status == _SOLVED
        alpha, trusted = _feasible(free, task.goal, offer.point)

        def distance(sums: Sums) -> Array:
            total = xp.where(design.free, carried_pull(turned, state), sums.total)
            # The carried e has the rounding of the white columns' terms, too.
            terms = matmul(xp.abs(design.coordinates(state.theta)), xp.abs(free.design.columns))
            sizes = xp.where(design.free, xp.sum(xp.abs(alpha)), sums.abs_total)
            error = offer.distance(Sums(sums.scores, total, sums.abs_scores + terms, sizes))
            if turned.l1 is None:  # That bound speaks only of the penalised features.
                system = damped(turned, state), state.point, built.solve, state.residual
                step = solve_hessian(*system, STEP_ACCURACY)
                error = error + SAFETY * length(design.lift(step)[:-1])
            return xp.where(trusted & bounded, error, xp.inf)

        point = offer.point._replace(alpha=xp.where(bounded, alpha, 0))
        return Candidate(design.lift(state.theta), point, distance)

    def resumed(self, task: Task, state: State, sums: Sums) -> State:
        return self.inner.resumed(task, state, sums)


def _feasible(free: Binary, goal: Goal, point: Point) -> tuple[Array, Array]:
    """Return α with Σαyz = 0 in the free columns, or else 0, and whether Newton's model holds."""
    root, alpha = inverse_root(free.design.gram(point.hessian)), point.alpha
    for _ in range(2):  # The second step removes the rounding of the first.
        alpha = alpha - point.hessian * margins(free, times_square(root, pull(free, alpha)))
        if not free.curve.is_quadratic:
            alpha = xp.clip(alpha, 0, free.curve.limit(free.cost))
    sums, mass = free.design.sums(root[0], free.signed(alpha), sized=True), xp.sum(xp.abs(alpha))
    balanced = xp.max(xp.abs(sums.total - excused(sums.total, sums))) <= goal.eps * mass
    small = xp.abs(alpha - point.alpha) <= TRUSTED * point.alpha + epsilon(alpha) * mass
    # Rounding hides the slope along a direction in which only rows far in the tail move.
    weakest = xp.max(xp.where(xp.any(free.design.columns != 0, axis=1), xp.sum(root**2, axis=1), 0))
    resolved = epsilon(alpha) ** RESOLVED * xp.sum(point.hessian) * weakest < 1
    return xp.where(balanced, alpha, 0), (xp.all(small) & resolved) | (not free.may_recede)


def _without_loss(free: Binary, goal: Goal, theta: Array) -> tuple[Array, Array]:
    """Return a plane of the free features near θ, and whether it leaves no loss.

    Newton's steps only approach a hinge's kink, so this moves the rows near it a little beyond.
    """
    e = excess_at(free, theta)
    perfect = is_perfect(loss_term(free, e), goal, free)
    if not free.is_kinked:
        return theta, perfect
    near = ((e < _CLEARANCE) & (free.cost > 0)).astype(e.dtype)
    root = inverse_root(free.design.gram(near))
    moved = theta + times_square(root, pull(free, near * (_CLEARANCE - e)))
    cleared = loss_term(free, excess_at(free, moved)) == 0
    return xp.where(cleared, moved, theta), cleared | perfect
