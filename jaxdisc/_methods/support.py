"""Find the support points of a few rows by interior points, from a plane that is near the best.

With such a start the hinge needs no smooth stages. Each round is judged by the bounds that it
proves, so the search ends as soon as rounding keeps them from closing.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.double_word import score_at
from jaxdisc._methods import nonlinear_cg, working_set
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.stall import Stall
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate
from jaxdisc._model.margin_bounds import (
    Classes,
    Finding,
    Support,
    as_witness,
    examine,
    tightest,
    with_unit_margin,
)
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul
from jaxdisc._runtime.shards import greatest, put, shards

# A round gains if it cuts the distance between the bounds, the number of violated conditions or
# `upper` by these shares. The search has stalled after so many rounds that don't.
_GAINS, _IDLE_ROUNDS = (0.4, 0.4, 1e-4), 2


class _Round(NamedTuple):
    found: Finding
    it: Iterate
    stall: Stall
    number: Array
    going: Array


def search(
    task: Task, classes: Classes, found: Finding, start: Hyperplane, active: Array
) -> Finding:
    """Tighten a finding by solving `task`, a hinge whose C no multiplier reaches."""

    def next_round(loop: _Round) -> _Round:
        found, it, stall, number, going = loop
        budget = xp.where(going, task.max_steps - found.steps, 0)
        hinge, it, steps, _ = working_set.finish(task, it, number, stall.idle > 0, budget)
        found = tightened(classes, found._replace(steps=found.steps + steps), hinge, task.rtol)
        lower, upper = found.primal.lower, found.dual.upper
        now = xp.stack([upper / lower - 1, hinge.violations.astype(lower.dtype), upper])
        stall = stall.after(now, stall.improves(now, xp.array(_GAINS, now.dtype)))
        solved = (lower >= (1 - task.rtol) * upper) & (hinge.violations == 0)
        more = (stall.idle < _IDLE_ROUNDS) & (found.steps < task.max_steps)
        return _Round(found, it, stall, number + 1, going & more & ~solved)

    stall = Stall.fresh(xp.zeros(len(_GAINS), start.w.dtype))
    first = _Round(
        found.unsupported(), _iterate_at(task, classes, start), stall, xp.int32(0), active
    )
    return xp.while_loop(lambda loop: loop.going, next_round, first).found


def tightened(classes: Classes, found: Finding, hinge: Certificate, rtol: Array) -> Finding:
    """Return the finding with the bounds and the support that a solution of the hinge gives."""
    plane = with_unit_margin(classes, hinge.plane, rtol)
    bounds = tightest(found[:2], examine(classes, plane, hinge.alpha, rtol))
    return Finding(*bounds, found.steps, Support(hinge.alpha, hinge.violations == 0))


def _iterate_at(task: Task, classes: Classes, plane: Hyperplane) -> Iterate:
    """Return the plane with multipliers on its nearest rows. At the optimum they sum to ‖w‖²."""
    problem, u = task.problem, task.data.project(plane.w)
    c = score_at(plane, task.data.original.offset) - hinges.base_intercept(problem)
    excess = hinges.excess_of(problem, problem.design.matvec(u), c)
    nearest = greatest(
        xp.where(classes.kept, -excess, -xp.inf), -(-2 * len(u) // shards(len(excess)))
    )
    witness = as_witness(
        classes, put(nearest, xp.zeros_like(excess), xp.ones(nearest.size, u.dtype))
    )
    alpha = witness * (matmul(u, u) / xp.sum(witness))
    r = classes.sign * alpha
    return nonlinear_cg.iterate_at(problem, u, c, excess, excess)._replace(
        alpha=alpha, v=problem.design.rmatvec(r), imbalance=xp.sum(r) * int(task.fit_intercept)
    )
