"""Continuation: Newton's method can't see past a kink, so the hinge is reached in stages.

The hinge goes by the method of multipliers with an entropy term: α = cost·σ(−e), and each stage
adds κ·(m − 1) to e, for a growing κ. A stage is a logistic regression. They end once the rows
whose side is in doubt are few enough for `working_set` to finish on.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._model import hinges
from jaxdisc._model.problem import Problem, inner
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import working_rows
from jaxdisc._runtime.numerics import epsilon, least, norm, positive_or_one, weighted_mean

# κ grows by this factor, once the decrement is this share of what the smoothing costs.
_HINGE_GROWTH, _SOLVED = 3.0, 0.1
# Where the rows in doubt hug the margin, κ jumps until they move e this far, up to this factor.
_STRIDE, _LONGEST_JUMP = 0.1, 300.0
# Rows still in doubt when κ is this large, against the scale of the scores, tie on the margin.
_SHARPEST = 1000.0
# The hinge's stages may end once their smoothing costs this share of the objective.
_NEAR = 0.01
# A w that has shrunk to this many eps of its greatest length is on its way to 0.
_VANISHED = 16
# A stage forgets how far e is beyond this, so that any row can come back from its bound.
_MEMORY = 12.0
# A least margin above this shows that no row is at its bound.
_FAR = 2.0


class Schedule(NamedTuple):
    """Whether this stage is `later` than the first, or the `last`, and what came before.

    That is the `longest` w so far, and the last stage's `violation` of the margins.
    """

    later: Array
    last: Array
    longest: Array
    violation: Array


class Stage(NamedTuple):
    """Where a solve stands.

    Attributes:
        loss: The loss term of the objective.
        mismatch: The part of the gap that only a later stage can close.
        over: Whether to go on to the next stage.
        final: Whether the hinge needs no more stages.
    """

    loss: Array
    mismatch: Array
    over: Array
    final: Array


def objective(problem: Problem, it: Iterate) -> Array:
    """Return the true objective, whatever the stage."""
    assert it.excess is not None
    return inner(it.u, it.u) / 2 + problem.total(problem.cost * xp.maximum(-it.excess, 0))


def assess(problem: Problem, it: Iterate, penalty: Array, decrement: Array, last: Array) -> Stage:
    """Assess the stage, which may be the `last`. `penalty` is ½‖u‖²."""
    excess = it.excess
    assert excess is not None
    spare = problem.curve.slope(-it.e)
    loss = problem.total(problem.cost * xp.maximum(-excess, 0))
    mismatch = xp.sum(xp.where(excess < 0, -problem.cost * spare, it.alpha) * excess)
    smoothing = problem.total(it.alpha * spare * xp.abs(excess))
    floor = epsilon(loss) * xp.sum(it.alpha) / it.kappa
    solved = decrement <= _SOLVED * xp.maximum(smoothing, floor)
    near = mismatch <= _NEAR * (penalty + loss)
    if (size := working_rows(problem.design.size)) < len(excess):
        # The participation ratio counts the rows in doubt, however small their multipliers are.
        freedom = hinges.freedom(it.alpha, problem.cost)
        total = xp.sum(freedom)
        near = near & ((total * total <= size / 2 * xp.sum(freedom * freedom)) | (total < _NEAR))
    return Stage(loss, mismatch, solved & ~(near | last), solved & (near | last))


def next_stage(problem: Problem, it: Iterate, schedule: Schedule) -> tuple[Iterate, Schedule]:
    """Return the first iterate of the next stage, yet to be `refreshed`."""
    assert it.excess is not None
    # With a large C the first stage leaves every margin far above 1. Shrinking the plane and
    # the multipliers to match gives the solution of a stage with that much more κ.
    kept, base = problem.cost > 0, hinges.base_intercept(problem)
    lowest = 1 + least(it.excess, kept)
    shrink = xp.where((lowest > _FAR) & xp.isfinite(lowest), lowest, 1)
    u, c = it.u / shrink, xp.where(shrink > 1, (it.c + base) / shrink - base, it.c)
    # The carried margins hold the rounding of earlier, larger steps, which κ would multiply.
    scores = problem.design.matvec(u)
    excess = hinges.excess_of(problem, scores, c)

    miss = weighted_mean(xp.abs(excess), hinges.freedom(it.alpha, problem.cost))
    growth = xp.clip(_STRIDE / positive_or_one(it.kappa * miss), _HINGE_GROWTH, _LONGEST_JUMP)
    longest = xp.maximum(schedule.longest, norm(u))
    vanished = norm(u) <= _VANISHED * epsilon(u) * longest
    most = xp.where(vanished, it.kappa, _SHARPEST / hinges.score_scale(scores, it.alpha))
    kappa = xp.minimum(xp.maximum(growth, shrink) * it.kappa, most)
    e = xp.clip(it.e, -_MEMORY, xp.maximum(least(it.e, kept), 0) + _MEMORY)
    e = xp.where(kept, e + xp.log(shrink) + kappa * excess, 0)
    it = it._replace(u=u, c=c, e=e, kappa=kappa, excess=excess)
    return it, schedule._replace(later=xp.array(True), last=kappa >= most, longest=longest)
