"""With no penalty: whether the loss has an optimum, and the way to it.

A Newton step that changes no multiplier's sign leaves multipliers with Σαyz = 0, so by Stiemke's
lemma an optimum exists, and the step measures the way to it. The alternative is a direction of
recession, which raises some margin and lowers none.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.conjugate_gradients import conjugate_gradients
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one
from jaxdisc._solvers.certificate import Assessment, Candidate, certify, length, noise
from jaxdisc._solvers.design import Sums, Turned
from jaxdisc._solvers.method import Progress, Task
from jaxdisc._solvers.newton import State
from jaxdisc._solvers.preconditioners import solve_hessian
from jaxdisc._solvers.problem import Binary, Problem, margins, pull
from jaxdisc._solvers.rank import whitening
from jaxdisc._solvers.rounding import Goal
from jaxdisc._solvers.smooth import Newton
from jaxdisc._status import RUNNING, Status

# Newton's model is trusted while its step changes no multiplier by more than this share.
_TRUSTED = 0.25
# The error is taken to be at most this many times the step.
_SAFETY = 2
# A margin is 0 if it is under this power of eps of its terms.
_ZERO = 0.75
# A direction is projected at most this often, each time in at most so many steps.
_PROJECTIONS, _STEPS = 16, 200
# It has vanished once it is down to this share.
_VANISHED = 1e-3


class _Search(NamedTuple):
    theta: Array
    held: Array
    found: Array
    turns: Array


@dataclasses.dataclass(frozen=True)
class Unpenalised(Newton):
    """Newton's method in whitened coordinates, whose certificate rests on a Newton step."""

    def start(self, task: Task, progress: Progress) -> tuple[Task, State]:
        white, theta = whitening(task.problem, task.goal.x_eps, task.goal.centre), progress.theta
        problem = task.problem._replace(design=Turned(task.problem.design, white.basis))
        theta = None if theta is None else matmul(theta, white.inverse.T)
        task = task._replace(problem=problem, shared=white.weight)
        return super().start(task, progress._replace(theta=theta))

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
    if not (isinstance(turned, Binary) and turned.curve.is_quadratic):
        unbounded = _recedes(turned, state.theta, weight)
        small = xp.abs(change) <= _TRUSTED * xp.abs(point.alpha) + eps * turned.cost
        trusted = xp.all(small) & ~unbounded
        change = xp.clip(change, -_TRUSTED * xp.abs(point.alpha), _TRUSTED * xp.abs(point.alpha))
    # At w = 0 the multipliers stay as they are, to show whether that is the optimum. Then only
    # Newton's decrement speaks for the gap.
    level = xp.all(design.lift(state.theta)[..., :-1] == 0)
    alpha = xp.where(trusted, point.alpha - xp.where(level, 0, change), 0)

    def distance(sums: Sums) -> Array:
        error = length(dw, 0)
        if dw.dtype == xp.float32:  # The step can't see what the gradient's own rounding hides.
            rounding = turned.centred(matmul(noise(sums), design.basis))
            doubt = solve_hessian(turned, point, inverse.solve, rounding, eps**0.5)
            error = error + length(design.lift(doubt)[..., :-1], 0)
        return xp.where(trusted, _SAFETY * error, xp.inf)

    problem = turned._replace(design=design.design)
    candidate = Candidate(design.lift(state.theta), point._replace(alpha=alpha), distance)
    found, met, sums = certify(problem, goal, candidate)
    decrement = xp.where(level & trusted, xp.vdot(state.residual, step), 0)
    found = found._replace(gap=xp.maximum(found.gap, xp.minimum(decrement, found.objective)))
    # A fit that is perfect but for the rounding of its plane counts as perfect.
    perfect = found.objective <= (4 * goal.eps) ** 2 * xp.sum(turned.cost)
    zero = xp.zeros_like(found.gap)
    found = xp.select(perfect, found._replace(objective=zero, gap=zero), found)
    return Assessment(found, (met | perfect) & trusted, sums), unbounded


def _recedes(problem: Problem, theta: Array, weight: Array) -> Array:
    """Look for a direction of recession near a plane.

    The margins that are not positive are held at 0, by projecting the plane on their null space,
    until no other is left that falls.
    """
    shape, root = theta.shape, xp.sqrt(weight)

    def leads(theta: Array) -> Array:
        return root * problem.leads(margins(problem, theta.reshape(*shape)))

    def projected(search: _Search) -> _Search:
        held = search.held | (leads(search.theta) < 0)

        def normal(v: Array) -> Array:
            return pull(problem, problem.from_rivals(held * root * leads(v))).ravel()

        move = conjugate_gradients(
            normal, lambda r: (r, xp.vdot(r, r)), normal(search.theta), _STEPS, checked=False
        )
        theta = search.theta - move
        lead, zero = leads(theta), epsilon(move) ** _ZERO * _norm(theta)
        found = xp.all(lead >= -zero) & xp.any(lead > _VANISHED * _norm(theta) / len(weight))
        return _Search(theta, held, found, search.turns + 1)

    def going(search: _Search) -> Array:
        return ~search.found & (_norm(search.theta) > _VANISHED) & (search.turns < _PROJECTIONS)

    theta = theta.ravel() / positive_or_one(_norm(theta))
    first = _Search(theta, leads(theta) < 0, xp.bool_(False), xp.int32(0))
    end = xp.while_loop(going, projected, first)
    return end.found & (_norm(end.theta) > _VANISHED)


def _norm(a: Array) -> Array:
    return xp.sqrt(xp.vdot(a, a))
