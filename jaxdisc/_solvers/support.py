"""The method of the hinge and the largest margin wherever there is room for a Hessian.

Each cycle solves the rows of a `working_set` exactly, by the `interior_point` method, and holds the
multipliers of the others. That is block coordinate ascent on the dual. It ends once no other row
violates optimality. Small or wide x is one set, and wide x is solved in the span of its rows.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, positive_or_one
from jaxdisc._runtime.shards import put, take
from jaxdisc._solvers import bounds, crossover, interior_point, multipliers, stages
from jaxdisc._solvers.certificate import (
    Assessment,
    Candidate,
    certify,
    excused,
    upper_length,
)
from jaxdisc._solvers.crossover import Vertex
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.job import Job
from jaxdisc._solvers.kkt import Subproblem
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.newton import best_start
from jaxdisc._solvers.problem import Binary, hinge_point, margins, pull
from jaxdisc._solvers.row_space import Span
from jaxdisc._solvers.working_set import WorkingSet, isolation
from jaxdisc._status import RUNNING, Status

# Pricing, or rounding the plane, moves a margin by up to this many eps of its terms.
_ULPS = 8
# The method has stalled after so many sets that neither raise the dual nor leave fewer violators.
_PATIENCE = 3


class Views(NamedTuple):
    """What the method needs of x: its `Span` if it is wide, and a design to price rows quickly."""

    span: Span | None
    narrow: Any

    @classmethod
    def of(
        cls, job: Job, x: Any, used: Any, design: Any, centre: Array, spanned: bool, priced: bool
    ) -> "Views":
        wide = spanned and stages.solves_in_span(job.size(x))
        span = Span.of(x, centre, float(job.fit_intercept), used) if wide else None
        return cls(span, design.narrowed() if priced and job.dtype == xp.float32 else None)


class _Search(NamedTuple):
    """The course of the working sets.

    Attributes:
        careful: Whether to price exactly, because a certificate has fallen short.
        fewest, highest, idle: The fewest violators and the highest dual so far, and the sets since
            either was bettered.
    """

    rows: WorkingSet
    careful: Array
    fewest: Array
    highest: Array
    idle: Array


class _State(NamedTuple):
    theta: Array
    alpha: Array
    steps: Array
    met: Array
    stalled: Array
    warm: Array
    search: _Search | None


class _Solved(NamedTuple):
    """A working set's places and vertex, and the e of all rows."""

    places: Array | None
    vertex: Vertex
    e: Array


@dataclasses.dataclass(frozen=True)
class SupportPoints:
    """A `Method` on working sets of so many `rows`, or on all if that is None.

    With `hard`, no multiplier reaches its bound, and the certificate is that of the largest margin.
    """

    rows: int | None
    lanes: int
    hard: bool = False

    def start(self, task: Task, progress: Progress) -> tuple[Task, _State]:
        problem, span, theta = _in_span(task), task.shared.span, progress.theta
        theta = theta if theta is None or span is None else span.project(theta)
        if progress.share is None:
            theta, alpha, warm = best_start(problem, theta)[0], problem.cost / 2, xp.bool_(False)
        else:
            alpha, warm = problem.cost * progress.share, xp.any(progress.share > 0)
        assert theta is not None
        no, search = xp.bool_(False), None
        if self.rows is not None:
            violation = crossover.violations(problem, alpha, priced(task, theta, no))
            inf, rows = xp.full_like(theta[0], xp.inf), WorkingSet.first(violation, problem.sign)
            search = _Search(rows, no, inf, -inf, xp.int32(0))
        return task, _State(theta, alpha, progress.steps, no, no, warm, search)

    def cycle(self, task: Task, state: _State, aim: Array) -> tuple[_State, _Solved]:
        problem, search, places = _in_span(task), state.search, None
        held = xp.zeros_like(state.theta)
        if search is not None and self.rows is not None:
            places = search.rows.places(self.rows, len(state.theta) - 1)
            state = state._replace(alpha=_within_reach(problem, places, state.alpha))
            others = put(places, state.alpha, xp.zeros(places.size, held.dtype))
            held = xp.when(xp.any(others > 0), lambda: pull(problem, others), held)
        rows = problem.rows(places)
        alpha = _or_even(rows, state.theta, take(places, state.alpha))
        budget, span = task.max_steps - state.steps, task.shared.span
        remoteness = xp.abs(task.goal.centre) if span is None else span.sizes
        terms = None if span is None else functools.partial(_terms_in_x, task)
        vertex, steps = interior_point.minimise(
            Subproblem(rows, held, remoteness, terms),
            task.goal,
            state.theta,
            alpha,
            state.warm,
            budget,
        )
        alpha, steps = put(places, state.alpha, vertex.alpha), state.steps + steps
        if search is None or places is None:
            yes = xp.bool_(True)
            done = _State(vertex.theta, alpha, steps, yes, ~vertex.optimal, ~yes, None)
            return done, _Solved(None, vertex, vertex.e)

        e = put(places, priced(task, vertex.theta, search.careful), vertex.e)
        violation = crossover.violations(problem, alpha, e)
        count = xp.sum(violation > _ULPS * task.goal.eps * vertex.size, dtype=e.dtype)
        dual = xp.sum(alpha) - xp.vdot(vertex.theta[:-1], vertex.theta[:-1]) / 2
        gained = (count < search.fewest) | (dual > (1 + epsilon(e) ** 0.75) * search.highest)
        idle = xp.where(gained & vertex.optimal, 0, search.idle + 1)
        # Free rows stay first, the most isolated ahead, and then those of least |e| / isolation.
        # So one row of a cluster outranks the others.
        alone = isolation(places, functools.partial(margins, rows), vertex.theta, steps)
        worth = xp.where(vertex.e == 0, alone, -xp.abs(vertex.e) / alone)
        worth = xp.where(rows.cost > 0, worth, -xp.inf)
        search = _Search(
            search.rows.after(places, worth, violation),
            search.careful,
            xp.minimum(count, search.fewest),
            xp.where(vertex.optimal, xp.maximum(dual, search.highest), search.highest),
            idle,
        )
        met = vertex.optimal & (count == 0)
        new = _State(vertex.theta, alpha, steps, met, idle >= _PATIENCE, vertex.optimal, search)
        return new, _Solved(places, vertex, e)

    def assess(self, task: Task, state: _State, built: _Solved) -> tuple[Assessment, Any]:
        (places, vertex, e), problem, span = built, task.problem, task.shared.span
        theta, alpha = state.theta if span is None else span.lift(state.theta), state.alpha
        if not self.hard:
            theta, alpha, e = crossover.or_level(problem, task.goal, theta, alpha, e)
        exact = vertex.optimal & state.met
        # Rows outside the working set may be free too, as copies often are.
        e = xp.where(exact, crossover.marked(problem, alpha, e), e)
        point = hinge_point(problem, alpha, e)
        near = problem if places is None else problem.rows(places), take(places, alpha)
        holds = functools.partial(_holds_outside, task, built, alpha)

        def distance(sums: Sums) -> Array:
            r = sums.total - problem.penalty * theta
            estimate = vertex.distance + upper_length((r - excused(r, sums))[:-1])
            bound = multipliers.gap_bound(task, theta, alpha, sums)
            return xp.where(exact, xp.where(holds(sums), xp.fmin(estimate, bound), xp.inf), bound)

        candidate = Candidate(theta, point, distance, near, exact)
        assessment = (bounds.certify if self.hard else certify)(problem, task.goal, candidate)
        # If this is the optimum, only the result's dtype can have failed it.
        final = exact & holds(assessment.evidence)
        return assessment, xp.where(final, int(Status.STALLED), xp.int32(RUNNING))

    def resumed(self, task: Task, state: _State, sums: Sums) -> _State:
        no, search = xp.bool_(False), state.search
        search = search and search._replace(careful=xp.bool_(True), idle=xp.int32(0))
        return state._replace(met=no, stalled=no, search=search)


def _in_span(task: Task) -> Binary:
    return task.problem if task.shared.span is None else task.shared.span.posed(task.problem)


def _terms_in_x(task: Task, theta: Array) -> Array:
    """Return |Z||θ| for a θ of the span, or 0 where it can't be large enough to matter."""
    problem, span, goal = task.problem, task.shared.span, task.goal
    greatest = xp.sqrt(xp.max(xp.sum(xp.square(span.design.columns), axis=0))) * upper_length(theta)
    return xp.when(
        goal.eps * greatest > goal.clearance,
        lambda: problem.design.sums(span.lift(theta), problem.cost, sized=True).abs_scores,
        xp.zeros_like(problem.cost),
    )


def _within_reach(problem: Binary, places: Array, alpha: Array) -> Array:
    """Return α, or a copy with Σαy = 0 if the rows at these places could not bring that about.

    With the other rows' α held, the working set would then have no feasible point.
    """
    if not problem.fit_intercept:
        return alpha
    net, sign = xp.vdot(alpha, problem.sign), take(places, problem.sign)
    own = take(places, alpha)
    room = xp.sum(xp.where(sign * net > 0, own, take(places, problem.cost) - own))

    def balanced() -> Array:
        return problem.feasible(hinge_point(problem, alpha, xp.zeros_like(alpha)))

    return xp.when(room < abs(net), balanced, alpha)


def _or_even(rows: Binary, theta: Array, alpha: Array) -> Array:
    """Return α, or if it is 0, a start whose sum is ‖w‖², as that of a hard margin's optimum is."""
    kept = (rows.cost > 0).astype(alpha.dtype)
    even = positive_or_one(xp.vdot(theta[:-1], theta[:-1])) / xp.sum(kept)
    return xp.where(xp.any(alpha > 0), alpha, xp.minimum(even, rows.cost / 2))


def priced(task: Task, theta: Array, careful: Array) -> Array:
    """Return e for all rows, from float32 products if the result has no more digits."""
    problem, narrow = task.problem, task.shared.narrow

    def exact() -> Array:
        return problem.design.matvec(theta)

    if narrow is None:
        return problem.excess(exact())
    rough = narrow.matvec(theta.astype(xp.float32)).astype(theta.dtype)
    return problem.excess(xp.when(careful, exact, rough))


def _holds_outside(task: Task, solved: _Solved, alpha: Array, sums: Sums) -> Array:
    """Return whether exact sums show that no row outside the working set violates optimality."""
    if solved.places is None:
        return xp.bool_(True)
    violation = crossover.violations(task.problem, alpha, task.problem.excess(sums.scores))
    rounding = 2 * _ULPS * task.goal.eps * (sums.abs_scores + solved.vertex.size)
    wrong = violation > rounding + crossover.tolerance(sums.abs_scores, alpha)
    return ~xp.any(put(solved.places, wrong, xp.zeros(solved.places.size, bool)))
