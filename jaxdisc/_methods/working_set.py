"""Finish the hinge on its support points, and check the optimality conditions on all rows.

A round takes the rows whose side is in doubt, and holds the other multipliers. An interior-point
method tells which of them are free, and a crossover solves for the plane through those. A gap says
little of w, so the error in w is measured by the Newton step that the exact residuals call for.
"""

from typing import NamedTuple

import jax
from jax import Array

from jaxdisc._linalg.compensated import Sums, exact_sum, exact_sums, score_at
from jaxdisc._linalg.sampling import lots
from jaxdisc._methods import interior_point, kkt
from jaxdisc._methods.kkt import Factor, Point, Rows
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate, balanced, certify, vanishes, with_low_part
from jaxdisc._model.problem import Problem
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, positive_or_one, weighted_mean
from jaxdisc._runtime.plan import working_rows
from jaxdisc._runtime.shards import greatest, put, shards, take

# A margin or a sum is off by mere rounding if it is off by under this many eps of its terms.
_ROUNDING = 16
# A row clears the margin by at least this many eps of its terms.
_FAR_CLEARANCE = 6
# A margin is thin if that is usually this many times the clearance that all rows get.
_THIN = 8
# A later round tries so many clearances, the widest this many times the first.
_CLEARANCES, _WIDEST = 64, 2.75
# A solve with the free rows is refined this often.
_REFINEMENTS = 4
# A single draw of rounding errors may understate their effect by this factor.
_SAFETY = 4


class _Finished(NamedTuple):
    """The working set, and the factor of its free rows."""

    chosen: Array | None
    rows: Rows
    factor: Factor


def finish(
    task: Task, it: Iterate, round_: Array, thorough: Array, budget: Array
) -> tuple[Certificate, Iterate, Array, Array]:
    """Run one round of at most `budget` steps.

    Returns:
        The certificate, the iterate with exact sums and margins, the steps taken, and whether the
        working set was solved. If not, the first two are those of the given iterate.
    """
    problem = task.problem
    chosen = _choose(problem, it, round_)
    alpha, rows, start = _restrict(task, it, chosen)
    state = interior_point.minimise(rows, start, thorough, budget)
    point, factor = _crossover(rows, state)
    solved = state.solved & xp.isfinite(xp.sum(point.u) + xp.sum(point.alpha))
    new = it._replace(u=point.u, c=point.c, alpha=put(chosen, alpha, point.alpha))
    it = xp.select(solved, new, it)
    certificate, it = _prove(task, it, _Finished(chosen, rows, factor), solved, round_)
    return certificate, it, state.steps, solved


def _choose(problem: Problem, it: Iterate, draw: Array) -> Array | None:
    """Return the places of the rows in doubt, and then of the nearest to the margin."""
    assert it.excess is not None
    n, size = len(it.alpha), working_rows(*problem.design.shape)
    if size == n:
        return None
    # Half of the places go to free rows, and half to those that violate optimality the most.
    freedom = hinges.freedom(it.alpha, problem.cost)
    freedom = xp.where(draw > 0, xp.sign(freedom), freedom)
    violation = hinges.fenchel_young(problem, it.alpha, it.excess) / hinges.units(
        it.alpha, problem.cost
    )
    chance = sum(size / 2 * a / positive_or_one(xp.sum(a)) for a in (freedom, violation))
    # Copies of a few rows could fill every place, so the rows draw lots.
    chance = chance / lots(n, draw, freedom.dtype)
    priority = xp.where(chance > 1, chance, -xp.abs(it.excess))
    return greatest(xp.where(problem.cost > 0, priority, -xp.inf), -(-size // shards(n)))


def _restrict(task: Task, it: Iterate, chosen: Array | None) -> tuple[Array, Rows, Point]:
    """Return the multipliers that the other rows hold, the chosen rows, and their start."""
    problem, alpha, residual = task.problem, it.alpha, it.u - it.v
    bound = alpha > problem.cost / 2
    if chosen is not None:
        # Other rows go to their nearer bound, as far as the chosen ones can make up for it.
        # More rows than the working set holds may tie on the margin, and those must stay free.
        room, unit = xp.minimum(alpha, problem.cost - alpha), hinges.units(alpha, problem.cost)
        spare = xp.sum(take(chosen, room))
        few = xp.sum(room) <= 1.5 * spare + weighted_mean(unit, room) / 2
        held = xp.where(
            few | (room <= spare / (2.0 * len(room))), xp.where(bound, problem.cost, 0), alpha
        )
        alpha = put(chosen, held, take(chosen, alpha))
        r = problem.sign * (alpha - it.alpha)
        residual = residual - problem.design.rmatvec(r)
    imbalance = xp.zeros_like(it.c)
    if task.fit_intercept:
        # Costs that balance only up to their rounding must not free a row.
        rounding, level = hinges.rounding_imbalance(problem, bound)
        imbalance = exact_sum(problem.sign * alpha) - xp.where(level, rounding, 0)
    cost, sign = take(chosen, problem.cost), take(chosen, problem.sign)
    z = xp.where(cost[:, None] > 0, problem.design.rows(chosen), 0)
    assert it.excess is not None
    # A far row must clear the margin by its own rounding, which costs its tiny α next to nothing.
    rounding = _FAR_CLEARANCE * epsilon(z) * matmul(xp.abs(z), xp.abs(it.u))
    # If the margin is so thin that all rows would have to, it would cost more than it saves.
    usual, clearance = weighted_mean(rounding, take(chosen, alpha)), hinges.clearance(task.rtol)
    covered = xp.where(usual > _THIN * clearance, _THIN * usual, clearance)
    excess = take(chosen, it.excess) - xp.maximum(rounding - covered, 0)
    start = Point(it.u, it.c, excess, take(chosen, alpha), residual, imbalance)
    return alpha, Rows(z, sign, cost, task.fit_intercept), start


def _tolerance(sizes: Array, c: Array, alpha: Array) -> Array:
    """Return how far from 1 each margin may be and still count as 1."""
    size = sizes + xp.abs(c) + hinges.score_scale(sizes, alpha)
    return xp.maximum(_ROUNDING * epsilon(size) * size, xp.finfo(size.dtype).tiny)


def _crossover(rows: Rows, state: interior_point.State) -> tuple[Point, Factor]:
    """Put each multiplier on the bound that it tends to, and the free rows on the margin."""
    point, (inactive, bound) = state.point, state.bounds()
    alpha = xp.where(inactive, 0, xp.where(bound, rows.cost, point.alpha))
    alpha = xp.clip(alpha, 0, rows.cost)
    # With this weight, misses that no plane can remove move α by less than its room.
    sizes = matmul(xp.abs(rows.z), xp.abs(point.u))
    miss = _tolerance(sizes + state.reach, point.c, alpha)
    weight = xp.minimum(alpha, rows.cost - alpha) / miss
    factor = kkt.refactor(rows, state.factor, weight, state.solved)
    point = kkt.with_multipliers(rows, point, alpha)
    new = _refine(rows, factor, point)
    # If the sides were misjudged, the interior point is the better start for another round.
    outside = xp.maximum(-new.alpha, new.alpha - rows.cost) / hinges.units(alpha, rows.cost)
    return xp.select(xp.all(outside < epsilon(alpha) ** 0.5), new, point), factor


def _refine(rows: Rows, factor: Factor, point: Point) -> Point:
    """Remove the residuals and the free rows' excess, by iterative refinement."""

    def step(_: Array, point: Point) -> Point:
        return kkt.moved(rows, point, kkt.direction(rows, factor, point, -point.excess))

    return xp.fori_loop(0, _REFINEMENTS, step, point)


def _prove(
    task: Task, it: Iterate, finished: _Finished, solved: Array, round_: Array
) -> tuple[Certificate, Iterate]:
    """Return the iterate's certificate, and the iterate with its sums and margins made exact."""
    data, original, problem = task.data, task.original, task.problem
    w, base = data.lift(it.u), hinges.base_intercept(problem)
    scale = _clearing_scale(task, w, base + it.c, round_ > 0)
    w, alpha = xp.barrier((scale * w, balanced(original, it.alpha)))
    sums = exact_sums(data.original, w, task.sign * alpha, round_ > 0)
    excess = hinges.excess_of(problem, sums.scores / scale, it.c)
    total = sums.total if task.fit_intercept else it.imbalance
    it = it._replace(
        alpha=alpha, excess=excess, v=data.project(sums.rows), imbalance=total, drift=0 * total
    )

    # If α is optimal for the best plane with w = 0, that plane is the optimum.
    level = hinges.excess_of(problem, xp.zeros_like(excess), xp.zeros_like(it.c))
    shift = hinges.midpoint_shift(problem, alpha, excess, 0.0)
    distance, violations, refined, least = _distance(task, it, shift, sums, finished)
    slack = xp.sum(hinges.fenchel_young(problem, alpha, level))
    zero = vanishes(sums) | (solved & vanishes(least))
    zero = zero & (slack <= _ROUNDING * epsilon(w) * xp.sum(alpha))
    shift = xp.where(zero, hinges.midpoint_shift(problem, alpha, level, 0.0), shift)
    distance = xp.where(solved, distance + (scale - 1) * norm(w), xp.inf)

    c = xp.where(zero, base + shift, scale * (base + (it.c + shift)))
    plane = original.plane(*xp.barrier((xp.where(zero, 0, w), c)))
    sums = sums if task.rounded_dual else xp.select(solved & ~zero, refined, sums)
    certificate = certify(original, plane, alpha, sums, xp.where(zero, 0, distance), task.rtol)
    violations = xp.where(zero, 0, xp.where(solved, violations, len(alpha) + 1))
    return certificate._replace(violations=violations), it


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


def _distance(
    task: Task, it: Iterate, shift: Array, sums: Sums, finished: _Finished
) -> tuple[Array, Array, Sums, Sums]:
    """Estimate ‖w − w*‖ and count the violations.

    Also return the sums of the unrounded α, and the least that the free rows can make of Σαyx.
    """
    assert it.excess is not None
    (chosen, rows, factor), problem, eps = finished, task.problem, epsilon(it.u)
    excess = it.excess + problem.sign * shift
    tolerance = _tolerance(sums.sizes, it.c + shift, it.alpha)
    slack = xp.where(
        xp.abs(excess) <= tolerance, 0, hinges.fenchel_young(problem, it.alpha, excess)
    )

    # One step answers the residuals. Another answers the margins, with a draw of their rounding.
    def signs(like: Array) -> Array:
        return xp.where(lots(len(like), xp.int32(0), like.dtype) < 0.5, -like, like)

    noise = take(chosen, excess + signs(tolerance / _ROUNDING))
    zero = Point(0 * it.u, 0 * it.c, 0 * rows.cost, 0 * rows.cost, 0 * it.u, 0 * it.c)
    starts = (
        zero._replace(residual=it.u - it.v, imbalance=it.imbalance),
        zero._replace(residual=task.data.project(signs(sums.rows_error)), excess=noise),
        zero._replace(residual=-it.v, imbalance=it.imbalance),
    )
    steps = xp.vmap(lambda point: _refine(rows, factor, point))(
        jax.tree.map(lambda *each: xp.stack(each), *starts)
    )
    refined = with_low_part(task.original, sums, put(chosen, 0 * it.alpha, steps.alpha[0]))
    left = norm(task.data.lift(it.u + steps.u[0]) - refined.rows)
    distance = norm(steps.u[0]) + left + _SAFETY * norm(steps.u[1]) + xp.sqrt(2 * xp.sum(slack))

    # Margins that differ by less than the smallest float say nothing of a row's side.
    underflows = xp.any(
        (problem.cost > 0) & (xp.abs(excess) + tolerance < xp.finfo(excess.dtype).tiny / eps)
    )
    distance = xp.where(underflows, xp.inf, distance)

    rounding = _ROUNDING * eps * (norm(sums.spread) + norm(it.u))
    stationary = norm(it.u - it.v) <= rounding
    violations = xp.sum(~(slack <= 0), dtype=xp.int32) + (~stationary).astype(xp.int32)

    alpha = take(chosen, it.alpha)
    feasible = xp.all(xp.abs(steps.alpha[2]) <= xp.minimum(alpha, rows.cost - alpha))
    change = task.data.lift(matmul(rows.sign * steps.alpha[2], rows.z))
    return (
        distance,
        violations,
        refined,
        sums._replace(rows=sums.rows + xp.where(feasible, change, 0)),
    )
