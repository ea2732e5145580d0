"""Proximal Newton steps on a working set of features, for a smooth loss with an elastic net.

A step minimises the penalty plus a `quadratic` model of the loss, which is a `lasso`, and then
searches the line. A cycle picks the features that are in use or most wanted, builds their Hessian,
and takes a few steps. The distance to the optimal w is estimated by the last step.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import matmul, positive_or_one
from jaxdisc._solvers import lasso, newton, quadratic, smooth, stages
from jaxdisc._solvers.certificate import (
    Candidate,
    excused,
    length,
    noise,
    upper_length,
)
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.free_columns import damped, in_features
from jaxdisc._solvers.line_search import line_search
from jaxdisc._solvers.method import Progress, Task, is_going
from jaxdisc._solvers.newton import State, carried_pull
from jaxdisc._solvers.preconditioners import Draw, solve_hessian
from jaxdisc._solvers.problem import (
    Point,
    Problem,
    hessian_product,
    least_subgradient,
    margins,
    stationarity,
)
from jaxdisc._solvers.quadratic import Quadratic

# A working set asks for at least this many candidates, which are features that are not in use.
_FEWEST_CANDIDATES = 64
# A size of set serves while at least 1 / _SPARE of it is left for candidates.
_SPARE = 8
# The float32 steps start on sets of up to this size, if the widest is at least twice as great.
_SMALL_SET = 384
# A cycle has at most so many steps, and ends once their slope is down to this share.
_CYCLE_STEPS, _CYCLE_GAIN = 4, 0.01
# Up to so many values, each step has a new Hessian, whose products read the rows.
_FEW_VALUES = 2**16
# A step cuts its subproblem's subgradient to between these shares.
_CLOSEST, _FORCING = 1e-6, 0.1
# With a sampled Hessian, the distance to the optimum can be this many steps.
_SAFETY = 2
# A coefficient stays 0 while |v| is within this many of the result's eps of l1. Without that,
# rounding would keep trading one optimum for another of equal worth.
_TIE = 8
# A coefficient must be 0 if |v| is under this share of l1.
_CLEARLY = 0.95
# The steps that may pass with no gain.
_PATIENCE = 8


class _Last(NamedTuple):
    """The last step: its length in w, the subgradient's before it, and P's slope along it."""

    length: Array
    subgradient: Array
    slope: Array


class _Cycle(NamedTuple):
    state: State
    hessian: Quadratic
    steepest: Array
    going: Array


@dataclasses.dataclass(frozen=True)
class ProximalNewton(smooth.Newton):
    """A `Method` for rows of this `size`, and a result whose rounding is `eps`.

    Attributes:
        sizes: Those of the working sets whose Gram matrices a compiled program can build.
    """

    size: Size
    eps: float
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, size: Size, eps: float, quick: bool) -> "ProximalNewton":
        # A pure L1 optimum has at most n nonzeros. A wider support goes on with no Gram matrix.
        widest = min(quadratic.widest_gram(size), size.d)
        widest = widest if widest == size.d else min(widest, 2 * size.n + _FEWEST_CANDIDATES)
        sizes = (_SMALL_SET, widest) if quick and 2 * _SMALL_SET <= widest < size.d else (widest,)
        rows = quadratic.gram_rows(size._replace(d=widest))
        copied = size.n * widest if widest < size.d else 0
        values = size.classes * widest * (6 * widest + 2 * rows) + copied
        lanes = min(plan.lanes(size), plan.group_size(values), xp.current_plan().coordinates)
        # This method builds its own Hessians, so the stage's `build` and `pace` are unused.
        stage = stages.own_stage(size)._replace(lanes=lanes, fresh=True, sampled=True)
        return cls(stage, size, eps, sizes)

    def start(self, task: Task, progress: Progress) -> tuple[Task, State]:
        task, state = super().start(task, progress)
        inf = state.least
        sampled = quadratic.gram_rows(self.size._replace(d=1)) < self.size.n
        leverage = state.leverage if sampled else None
        # With no L1 weight, only a certificate can tell that w* is 0 to rounding.
        met = state.level & xp.all(task.problem.l1 == 0)
        return task, state._replace(memory=_Last(inf, inf, -inf), leverage=leverage, met=met)

    def cycle(self, task: Task, state: State, aim: Array) -> tuple[State, Any]:
        problem, size = task.problem, self.size
        theta, wanted = state.theta[..., :-1], (xp.abs(state.residual) - problem.l1)[..., :-1]
        priority = xp.max(xp.where(theta != 0, xp.inf, wanted).reshape(-1, size.d), axis=0)
        used, wanted = (xp.sum(a, dtype=xp.int32) for a in (priority == xp.inf, priority > 0))
        # Add two candidates for each violator and used / 8 more, since the steps may make new
        # violators. Apart from the fewest candidates, the set at most doubles.
        count = used + xp.minimum(used, 2 * (wanted - used) + used // 8) + _FEWEST_CANDIDATES
        # Take fewer candidates if that keeps to the small set. Compiled, the next costs far more.
        small = self.sizes[0]
        count = xp.where(used + small // _SPARE <= small, xp.minimum(count, small), count)

        def on(sizes: tuple[int, ...], factored: bool) -> State:
            run = functools.partial(self._on_features, task, state, aim, priority, factored)
            return xp.with_room(count, sizes, run)

        widest = self.sizes[-1]
        if widest == size.d or size.nonzeros is not None:
            new = on((size.d,), widest == size.d)
        else:
            fits = used + widest // _SPARE <= widest
            new = xp.when(fits, lambda: on(self.sizes, True), state)
            new = xp.when(~fits, lambda: on((size.d,), False), new)
        # The steps may have tipped features outside the working set.
        settled = ~self._enters(problem, new.theta, carried_pull(problem, new))
        stalled = new.stalled & (settled | (new.idle >= _PATIENCE))
        new = new._replace(met=self._seems_met(problem, new, aim), stalled=stalled)
        return xp.select(is_going(state, task.max_steps), new, state), None

    def _on_features(
        self, task: Task, state: State, aim: Array, priority: Array, factored: bool, count: int
    ) -> State:
        """Take a cycle's steps on so many features, or on all if copying them would not pay."""
        problem, d = task.problem, self.size.d
        if 2 * count > d and (not factored or self.sizes[-1] == d):
            return self._descend(task, state, aim, self.size, factored)
        index = xp.top_k(priority, count)
        places = xp.concatenate([index, xp.full(1, d, index.dtype)])

        def own(a: Array) -> Array:
            return xp.take(a.T, places).T

        design, reference = problem.design.features(index), state.reference
        few = problem._replace(design=design, penalty=own(problem.penalty), l1=own(problem.l1))
        first = state._replace(theta=own(state.theta), residual=own(state.residual))
        first = first._replace(reference=reference and (reference[0], own(reference[1])))
        size = self.size._replace(d=count)
        end = self._descend(task._replace(problem=few), first, aim, size, factored)
        theta = xp.put(state.theta.T, places, end.theta.T).T
        residual = newton.residual_at(problem, theta, end.point.alpha, reference)
        return end._replace(theta=theta, residual=residual, reference=reference)

    def _descend(self, task: Task, state: State, aim: Array, size: Size, factored: bool) -> State:
        problem, small = task.problem, self.size.stored <= _FEW_VALUES
        rows = quadratic.gram_rows(size) if factored else None
        draw = Draw(0 if state.leverage is None else state.leverage, state.steps)
        hessian = Quadratic.at(problem, state.point, rows, draw)
        explicit = factored and size.classes == 1 and not small
        if small:
            return self._step(problem, state, hessian, explicit)[0]
        end = xp.minimum(task.max_steps, state.steps + _CYCLE_STEPS)

        def advance(cycle: _Cycle) -> _Cycle:
            new, hessian = self._step(problem, cycle.state, cycle.hessian, explicit)
            steepest = xp.minimum(cycle.steepest, new.memory.slope)
            more = (new.steps < end) & (new.memory.slope < _CYCLE_GAIN * steepest) & ~new.stalled
            return _Cycle(new, hessian, steepest, more & ~self._seems_met(problem, new, aim))

        first = _Cycle(state, hessian, xp.zeros_like(state.least), is_going(state, end))
        return xp.while_loop(lambda cycle: cycle.going, advance, first).state

    def _step(
        self, problem: Problem, state: State, hessian: Quadratic, explicit: bool
    ) -> tuple[State, Quadratic]:
        """Take a step. If the Hessian is `explicit`, its products read no rows."""
        theta, point, l1 = state.theta, state.point, problem.l1
        assert l1 is not None
        scale = xp.sum(xp.abs(point.alpha))
        gradient = -state.residual
        threshold = l1 * xp.where(theta == 0, 1 + _TIE * self.eps, xp.ones_like(l1))
        # An entry without curvature gets enough to move it by about its own size.
        flat = positive_or_one(xp.abs(gradient) + l1) / positive_or_one(xp.abs(theta))
        penalty = damped(problem, state).penalty
        ridge = hessian.ridge(penalty, flat, exact=not explicit)

        def times(step: Array) -> Array:
            if explicit and hessian.gram is not None:
                return ridge * step + matmul(hessian.gram, step)
            return hessian_product(problem._replace(penalty=ridge), point, step)

        inverse = functools.partial(hessian.inverse, ridge=hessian.ridge(penalty, flat))
        model = lasso.Lasso(theta, gradient, threshold, times, inverse, hessian.diagonal + ridge)
        # With an exact Hessian, closer solves near the end keep Newton's fast convergence.
        closer = xp.clip(-state.memory.slope / positive_or_one(scale), _CLOSEST, _FORCING)
        step, solved = lasso.minimise(model, _FORCING if explicit else closer)
        step = problem.centred(step)
        de = margins(problem, step)

        # On [0, 1] the L1 term lies under its chord, so the search takes it for linear.
        new = theta + step
        chord = xp.where(theta * new > 0, xp.sign(theta) * step, xp.abs(new) - xp.abs(theta))
        slope = xp.sum(l1 * chord + gradient * step)
        stiffness = xp.vdot(problem.penalty * step, step)
        ends = [problem.at(point.e + t * de) for t in (0.5, 1.0)]
        rise = xp.vdot(2 * point.alpha - ends[0].alpha - ends[1].alpha, de) + 1.5 * stiffness
        # Only the whole step makes zeros. By convexity P(1) − P(0) ≤ (P′(½) + P′(1)) / 2.
        whole = (2 * slope + rise < 0) | newton.is_rounding(-slope, scale)
        search = line_search(
            problem, point, de, xp.where(whole, 0, slope), stiffness, scale, whole, 1.0
        )
        t, reached = xp.select(whole, (xp.ones_like(slope), ends[1]), (search.t, search.point))

        after = newton.moved(problem, state, theta + t * step, reached, de)
        after = newton.judged(after, -slope, -t * slope, scale, _PATIENCE)
        before = upper_length(least_subgradient(theta, gradient, l1)[..., :-1])
        size = length(in_features(problem.design, step)[..., :-1])
        last = _Last(xp.where(solved, size, xp.inf), before, slope)
        if explicit:
            hessian = hessian.updated(
                t * step, carried_pull(problem, state) - carried_pull(problem, after)
            )
        return after._replace(steps=state.steps + 1, memory=last), hessian

    def _enters(self, problem: Problem, theta: Array, v: Array) -> Array:
        """Return whether some coefficient that is 0 should not be."""
        assert problem.l1 is not None
        beyond = xp.abs(v) > (1 + 2 * _TIE * self.eps) * problem.l1
        return xp.any((beyond & (theta == 0))[..., :-1])

    def _seems_met(self, problem: Problem, state: State, aim: Array) -> Array:
        """Foretell the certificate."""
        theta, v = state.theta, carried_pull(problem, state)
        w, r = theta[..., :-1], stationarity(problem, theta, v)
        # Scaling α into its domain costs the gap about max|r| / l1 of the penalty.
        mass, allowed = (
            xp.sum(xp.abs(w)),
            xp.sqrt(aim) * length(in_features(problem.design, theta)[..., :-1]),
        )
        assert problem.l1 is not None
        value = xp.sum(problem.l1 * xp.abs(theta)) + xp.sum(xp.abs(state.point.alpha)) / 4
        tight = xp.max(xp.abs(r)) * mass <= aim / 2 * value
        near = (2 * _SAFETY * state.memory.length <= allowed) & ~self._enters(problem, theta, v)
        proved = length(r) <= xp.min(problem.penalty[:-1]) * allowed / 2
        return (tight | proved) & near & ~_should_vanish(problem, theta, v)

    def candidate(self, task: Task, state: State) -> Candidate:
        problem, theta = task.problem, state.theta
        point = problem.at(state.point.e)

        def distance(sums: Sums) -> Array:
            v = sums.total - excused(stationarity(problem, theta, sums.total), sums)
            r, last = length(stationarity(problem, theta, v)[..., :-1]), state.memory
            estimate = _SAFETY * last.length * xp.maximum(r / last.subgradient, 1)
            if sums.total.dtype == xp.float32:
                estimate = estimate + _hidden_by_rounding(problem, theta, point, sums)
            enters = self._enters(problem, theta, v)
            estimate = xp.where(enters, xp.inf, estimate)
            # An L2 part makes P strongly convex, as in `smooth`.
            shift, l2 = problem.excess(sums.scores) - point.e, xp.min(problem.penalty[:-1])
            raw = upper_length(stationarity(problem, theta, sums.total)[..., :-1])
            bound = raw / l2 + xp.sqrt(problem.bend(point, shift) / l2) / 2
            null = xp.all(theta[..., :-1] == 0) & ~enters
            found = xp.where(null, 0, xp.fmin(estimate, bound))
            found = xp.where(_should_vanish(problem, theta, v), xp.inf, found)
            return smooth.unless_drifted(task, state, sums, found.astype(theta.dtype))

        return Candidate(theta, point, distance)

    def offer(self, task: Task, state: State, built: Any) -> Candidate:
        return self.candidate(task, state)


def _hidden_by_rounding(problem: Problem, theta: Array, point: Point, sums: Sums) -> Array:
    """Return how far the gradient's rounding may move an optimum that an L2 part makes unique.

    The steps can't see that in float32, where they damp the weakest directions of the Hessian.
    """
    assert problem.l1 is not None
    support = (theta != 0) | (problem.l1 == 0)
    diagonal = positive_or_one(problem.design.squares(problem.weights(point)) + problem.penalty)
    system = problem, point, lambda r: support * r / diagonal, support * noise(sums)
    step = solve_hessian(*system, smooth.STEP_ACCURACY, support)
    size = length(in_features(problem.design, step)[..., :-1])
    return xp.where(xp.any(problem.penalty > 0), xp.where(size >= 0, size, xp.inf), 0)


def _should_vanish(problem: Problem, theta: Array, v: Array) -> Array:
    """Return whether some coefficient that is not 0 clearly should be."""
    assert problem.l1 is not None
    return xp.any((theta != 0) & (xp.abs(v) < _CLEARLY * problem.l1))
