"""The hinge with no factorisation, by the method of multipliers with a quadratic term.

Each stage has α = clip(α₀ − κ·cost·(m − 1), 0, cost) for the last stage's α₀, which makes it a
smooth hinge in e = −α₀/cost + κ·(m − 1). The multipliers reach their bounds exactly, and converge
at any κ. A greater κ needs fewer stages and makes each harder, so it grows only as needed.
"""

from jax import Array

from jaxdisc._linalg.compensated import Sums, exact_sums
from jaxdisc._methods.continuation import Schedule, Stage
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate, balanced, certify, vanishes, with_low_part
from jaxdisc._model.problem import Problem
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, positive_or_one

# At the first κ, a row of usual length has this many times the penalty's curvature.
_FIRST = 4.0
# A stage is solved once its gap is this share of its move.
_SOLVED = 0.2
# Unless a stage cuts the violation to this share, κ grows by this factor.
_GAIN, _GROWTH = 0.5, 3.0
# Against the scale of the scores, κ stops growing past this.
_SHARPEST = 1000.0


def first_kappa(problem: Problem) -> Array:
    """Return the κ of the first stage."""
    squares = xp.sum(problem.design.squares(problem.cost))
    rows = xp.sum((problem.cost > 0).astype(squares.dtype))
    return xp.fmin(_FIRST * rows / squares, 1)


def assess(problem: Problem, it: Iterate, inner_gap: Array, enough: Array) -> Stage:
    """Assess the stage, given its own gap. None follows once the mismatch is small `enough`."""
    assert it.excess is not None
    loss = problem.total(problem.cost * xp.maximum(-it.excess, 0))
    mismatch = xp.sum(hinges.fenchel_young(problem, it.alpha, it.excess))
    # Rockafellar's test: solve each stage about as closely as it moves the multipliers.
    moved = it.kappa * _violation(problem, it) / 2
    over = (inner_gap <= _SOLVED * moved) & (mismatch > enough)
    return Stage(loss, mismatch, over, xp.array(False))


def _violation(problem: Problem, it: Iterate) -> Array:
    """Return Σ cost·(m − 1)², where each m − 1 counts as far as it has moved its multiplier."""
    assert it.excess is not None
    effect = it.excess - (it.e - xp.clip(it.e, -1, 0)) / it.kappa
    return problem.total(problem.cost * effect * effect)


def next_stage(problem: Problem, it: Iterate, schedule: Schedule) -> tuple[Iterate, Schedule]:
    """Return the first iterate of the next stage, yet to be `refreshed`."""
    assert it.excess is not None
    violation = _violation(problem, it)
    slow = schedule.later & (violation > _GAIN * schedule.violation)
    most = _SHARPEST / hinges.score_scale(problem.design.matvec(it.u), it.alpha)
    kappa = xp.where(slow & ~(it.kappa > most), _GROWTH * it.kappa, it.kappa)
    it = it._replace(e=xp.clip(it.e, -1, 0) + kappa * it.excess, kappa=kappa)
    return it, schedule._replace(later=xp.array(True), violation=violation)


def prove(task: Task, it: Iterate, round_: Array) -> tuple[Certificate, Iterate]:
    """Return the certificate, and the iterate with its sums and margins made exact."""
    assert it.low is not None and it.excess is not None
    problem, base = task.original, hinges.base_intercept(task.problem)
    scale = _clearing_scale(problem, it, task.rtol)
    balance = _balancing(problem, it.alpha, it.imbalance)
    w, alpha = xp.barrier((scale * it.u, balanced(problem, it.alpha + (it.low + balance))))
    low = (it.alpha - alpha) + (it.low + balance)
    low = xp.where(xp.abs(low) <= epsilon(low) * alpha, low, 0)
    sums = exact_sums(problem.design, w, task.sign * alpha, round_ > 0)
    excess = hinges.excess_of(problem, xp.divide(sums.scores, scale), it.c)
    total = sums.total + xp.sum(task.sign * low)
    last = _balancing(problem, alpha, total)
    refined = with_low_part(problem, sums, low + last)
    cleared = hinges.excess_of(problem, sums.scores, scale * it.c) + (scale - 1) * task.sign * base
    distance = _distance(problem, w, alpha, low + last, refined, cleared, it.c)

    # If α is optimal for the best plane with w = 0, that plane is the optimum.
    level, complementary = hinges.at_zero(problem, alpha)
    zero = vanishes(sums) & complementary
    shift = hinges.midpoint_shift(problem, alpha, xp.where(zero, level, excess), 0.0)
    c = xp.where(zero, base + shift, scale * (base + (it.c + shift)))
    plane = problem.plane(*xp.barrier((xp.where(zero, 0, w), c)))
    sums = sums if task.rounded_dual else refined
    certificate = certify(problem, plane, alpha, sums, xp.where(zero, 0, distance), task.rtol)

    far = hinges.tolerance(sums.sizes, it.c, alpha) + xp.sqrt(task.rtol) / 2
    stray = xp.sum((alpha > 0) & (excess + task.sign * shift > far) & ~zero, dtype=xp.int32)
    error = xp.where(stray > 0, xp.inf, certificate.error)
    return certificate._replace(error=error, violations=stray), it._replace(
        e=it.e + it.kappa * (excess - it.excess),
        excess=excess,
        alpha=alpha,
        low=low + last,
        v=refined.rows,
        imbalance=refined.total if task.fit_intercept else it.imbalance,
        drift=xp.zeros_like(it.c),
    )


def _clearing_scale(problem: Problem, it: Iterate, rtol: Array) -> Array:
    """Return a factor that puts the support points beyond the margin, if C makes that pay."""
    bound = problem.total(xp.where(it.alpha < problem.cost, 0, problem.cost))
    return xp.where(bound < matmul(it.u, it.u) / 2, 1 + hinges.clearance(rtol), 1)


def _balancing(problem: Problem, alpha: Array, imbalance: Array) -> Array:
    """Return the change of the free multipliers that takes Σαy to 0, as far as they have room."""
    room = xp.minimum(alpha, problem.cost - alpha) * int(problem.fit_intercept)
    return -problem.sign * room * xp.clip(imbalance / positive_or_one(xp.sum(room)), -0.5, 0.5)


def _distance(
    problem: Problem, w: Array, alpha: Array, low: Array, sums: Sums, excess: Array, c: Array
) -> Array:
    """Return √(2 gap) for `α + low` and an unrounded intercept, which bounds ‖w − w*‖."""
    # Each row's part of the gap is convex in its margin, so it is greatest at an end of its range.
    error = sums.errors + epsilon(w) * (xp.abs(sums.scores) + xp.abs(c) + xp.abs(excess))
    ends = (
        hinges.fenchel_young(problem, alpha, e) + low * e for e in (excess - error, excess + error)
    )
    mismatch = problem.total(xp.maximum(xp.maximum(*ends), 0))
    residual = norm(xp.abs(w - sums.rows) + sums.rows_error)
    if problem.fit_intercept:  # Shrinking the heavier class would balance α exactly.
        share = 2 * xp.abs(sums.total) / positive_or_one(xp.sum(alpha))
        residual = residual + share * norm(sums.spread)
        mismatch = mismatch + share * problem.total(alpha * xp.abs(excess))
    return xp.sqrt(residual * residual + 2 * mismatch)
