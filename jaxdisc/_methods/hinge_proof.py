"""The certificate of an iterate of the hinge, from the optimality conditions on all rows.

A gap says little of w. So the error in w is measured by the Newton steps, on the free rows, that
the exact residuals and the rounding of the margins call for.
"""

from typing import NamedTuple

import jax
from jax import Array

from jaxdisc._linalg.compensated import Sums, exact_sums
from jaxdisc._linalg.double_word import score_at
from jaxdisc._linalg.sampling import noise
from jaxdisc._methods import kkt
from jaxdisc._methods.kkt import Factor, Point, WorkingRows
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate, balanced, certify, vanishes, with_low_part
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, positive_or_one
from jaxdisc._runtime.shards import put, take

# A later round tries so many clearances, the widest this many times the first.
_CLEARANCES, _WIDEST = 64, 2.75
# A single draw of rounding errors may understate their effect by this factor.
_SAFETY = 4
# Σαyx may yet be made 0 by the free rows if it is under this many times its rounding.
_NEARLY = 4


class Solved(NamedTuple):
    """A working set, and the factor of its free rows."""

    chosen: Array | None
    rows: WorkingRows
    factor: Factor


class _Errors(NamedTuple):
    """What the optimality conditions show.

    Attributes:
        distance: An estimate of ‖w − w*‖.
        violations: How many conditions fail by more than rounding.
        stray: Whether a row that is clearly beyond the margin has a multiplier.
        refined: The sums of the unrounded α.
        least: The sums with the least Σαyx that the free rows can make.
    """

    distance: Array
    violations: Array
    stray: Array
    refined: Sums
    least: Sums


def prove(
    task: Task, it: Iterate, working: Solved, solved: Array, round_: Array
) -> tuple[Certificate, Iterate]:
    """Return the iterate's certificate, and the iterate with its sums and margins made exact."""
    data, original, problem = task.data, task.original, task.problem
    w, base = data.lift(it.u), hinges.base_intercept(problem)
    scale = _clearing_scale(task, w, base + it.c, round_ > 0)
    w, alpha = xp.barrier((scale * w, balanced(original, it.alpha)))
    sums = exact_sums(data.original, w, task.sign * alpha, round_ > 0)
    excess = hinges.excess_of(problem, xp.divide(sums.scores, scale), it.c)
    total = sums.total if task.fit_intercept else it.imbalance
    it = it._replace(
        alpha=alpha,
        excess=excess,
        v=data.project_near(sums.rows, it.u),
        imbalance=total,
        drift=0 * total,
    )
    shift = hinges.midpoint_shift(problem, alpha, excess, 0.0)
    errors = _errors(task, it, shift, sums, working)

    # If α is optimal for the best plane with w = 0, that plane is the optimum.
    level, complementary = hinges.at_zero(problem, alpha)
    nearly = vanishes(sums._replace(spread=_NEARLY * sums.spread))
    zero = complementary & (vanishes(sums) | (solved & nearly & vanishes(errors.least)))
    shift = xp.where(zero, hinges.midpoint_shift(problem, alpha, level, 0.0), shift)

    c = xp.where(zero, base + shift, scale * (base + (it.c + shift)))
    plane = original.plane(*xp.barrier((xp.where(zero, 0, w), c)))
    sums = sums if task.rounded_dual else xp.select(solved & ~zero, errors.refined, sums)
    distance = xp.where(solved, errors.distance + (scale - 1) * norm(w), xp.inf)
    certificate = certify(original, plane, alpha, sums, xp.where(zero, 0, distance), task.rtol)
    return certificate._replace(
        error=xp.where(errors.stray & ~zero, xp.inf, certificate.error),
        violations=xp.where(zero, 0, xp.where(solved, errors.violations, len(alpha) + 1)),
    ), it


def _clearing_scale(task: Task, w: Array, c: Array, search: Array) -> Array:
    """Return a factor for the plane that puts its support points just beyond the margin.

    Far from the origin, rounding b can take them back. Each factor rounds differently, so a
    `search` tries many, and takes the one that leaves the most room.
    """
    least = hinges.clearance(task.rtol)

    def attempt(k: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        scale = 1 + least * (1 + (_WIDEST - 1) * (k.astype(c.dtype) / _CLEARANCES))
        plane = task.original.plane(*xp.barrier((scale * w, scale * c)))
        room = scale - 1 - xp.abs(score_at(plane, task.data.original.offset) - scale * c)
        return xp.select(room > best[1], (scale, room), best)

    tries = xp.where(search, _CLEARANCES, xp.int32(0))
    return xp.fori_loop(xp.int32(0), tries, attempt, (1 + least, least - xp.inf))[0]


def _errors(task: Task, it: Iterate, shift: Array, sums: Sums, working: Solved) -> _Errors:
    assert it.excess is not None
    (chosen, rows, factor), problem, eps = working, task.problem, epsilon(it.u)
    excess = it.excess + problem.sign * shift
    tolerance = hinges.tolerance(sums.sizes, it.c + shift, it.alpha)
    slack = xp.where(
        xp.abs(excess) <= tolerance, 0, hinges.fenchel_young(problem, it.alpha, excess)
    )

    # Three steps: for the residuals, for the margins with a draw of their rounding, and to w = 0.
    zero = Point(0 * it.u, 0 * it.c, 0 * rows.cost, 0 * rows.cost, 0 * it.u, 0 * it.c)
    rough = take(chosen, excess + noise(tolerance / hinges.ROUNDING, xp.int32(0)))
    starts = (
        zero._replace(residual=it.u - it.v, imbalance=it.imbalance),
        zero._replace(
            residual=task.data.project(noise(sums.rows_error, xp.int32(0))), excess=rough
        ),
        zero._replace(residual=-it.v, imbalance=it.imbalance),
    )
    steps = xp.vmap(lambda point: kkt.refine(rows, factor, point))(
        jax.tree.map(lambda *each: xp.stack(each), *starts)
    )
    # What would take α past a bound, if only by less than its last digit, stays in the residual.
    alpha = take(chosen, it.alpha)
    changes = xp.clip(steps.alpha, -alpha[None], (rows.cost - alpha)[None])
    refined = with_low_part(task.original, sums, put(chosen, 0 * it.alpha, changes[0]))
    least = sums.rows + task.data.lift(matmul(rows.sign * changes[2], rows.z))

    left = norm(task.data.lift(it.u + steps.u[0]) - refined.rows)
    distance = norm(steps.u[0]) + left + _SAFETY * norm(steps.u[1]) + xp.sqrt(2 * xp.sum(slack))
    # The intercept's rounding can hide a row's side. On the other side the row would pull on w
    # until its margin was mended, or its multiplier had crossed its whole range.
    mending = eps * xp.abs(it.c + shift) / positive_or_one(sums.lengths)
    pull = xp.minimum(mending, problem.cost * sums.lengths)
    distance = distance + _SAFETY * xp.max(xp.where(xp.abs(excess) <= tolerance, pull, 0))
    # Margins that differ by less than the smallest float say nothing of a row's side.
    underflows = xp.abs(excess) + tolerance < xp.finfo(excess.dtype).tiny / eps
    stationary = norm(it.u - it.v) <= hinges.ROUNDING * eps * (norm(sums.spread) + norm(it.u))
    return _Errors(
        distance=xp.where(xp.any(underflows & (problem.cost > 0)), xp.inf, distance),
        violations=xp.sum(~(slack <= 0), dtype=xp.int32) + (~stationary).astype(xp.int32),
        stray=xp.any((it.alpha > 0) & (excess > tolerance + xp.sqrt(task.rtol) / 2)),
        refined=refined,
        least=sums._replace(rows=least),
    )
