"""Finish the hinge on its support points, and check the optimality conditions on all rows.

A round takes the rows whose side is in doubt, and holds the other multipliers. An interior-point
method tells which of them are free, and a crossover solves for the plane through those. A gap says
little of w, so the error in w is measured by the Newton step that the exact residuals call for.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._linalg.compensated import Sums, exact_sum, exact_sums, score_at
from jaxdisc._linalg.sampling import lots
from jaxdisc._methods import interior_point, kkt
from jaxdisc._methods.kkt import Factor, Point, Rows
from jaxdisc._methods.nonlinear_cg import Iterate, Model
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate, balanced, certify, vanishes, with_low_part
from jaxdisc._model.problem import Task
from jaxdisc._runtime.numerics import barrier, epsilon, matmul, norm, positive_or_one, select
from jaxdisc._runtime.plan import working_rows
from jaxdisc._runtime.products import row_sum
from jaxdisc._runtime.shards import greatest, put, shards, take

# A margin or a sum is off by mere rounding if it is off by under this many eps of its terms.
_ROUNDING = 16
# A row clears the margin by at least this many eps of its terms.
_FAR_CLEARANCE = 6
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
    model = task.model
    chosen = _choose(model, it, round_)
    alpha, rows, start = _restrict(task, it, chosen)
    state = interior_point.minimise(rows, start, thorough, budget)
    point, factor = _crossover(rows, state)
    solved = state.solved & jnp.isfinite(jnp.sum(point.u) + jnp.sum(point.alpha))
    new = it._replace(u=point.u, c=point.c, alpha=put(chosen, alpha, point.alpha))
    it = select(solved, new, it)
    certificate, it = _prove(task, it, _Finished(chosen, rows, factor), solved, round_)
    return certificate, it, state.steps, solved


def _choose(model: Model, it: Iterate, draw: Array) -> Array | None:
    """Return the places of the rows in doubt, and then of the nearest to the margin."""
    assert it.excess is not None
    n, size = len(it.alpha), working_rows(*model.z.shape)
    if size == n:
        return None
    # Half of the places go to free rows, and half to those that violate optimality the most.
    freedom = hinges.freedom(it.alpha, model.cost)
    freedom = jnp.where(draw > 0, jnp.sign(freedom), freedom)
    violation = _fenchel_young(model, it.alpha, it.excess) / hinges.units(it.alpha, model.cost)
    chance = sum(size / 2 * a / positive_or_one(jnp.sum(a)) for a in (freedom, violation))
    # Copies of a few rows could fill every place, so the rows draw lots.
    chance = chance / lots(n, draw, freedom.dtype)
    priority = jnp.where(chance > 1, chance, -jnp.abs(it.excess))
    return greatest(jnp.where(model.cost > 0, priority, -jnp.inf), -(-size // shards(n)))


def _restrict(task: Task, it: Iterate, chosen: Array | None) -> tuple[Array, Rows, Point]:
    """Return the multipliers that the other rows hold, the chosen rows, and their start."""
    model, alpha, residual = task.model, it.alpha, it.u - it.v
    bound = alpha > model.cost / 2
    if chosen is not None:
        # Other rows go to their nearer bound, as far as the chosen ones can make up for it.
        # More rows than the working set holds may tie on the margin, and those must stay free.
        room, unit = jnp.minimum(alpha, model.cost - alpha), hinges.units(alpha, model.cost)
        spare = jnp.sum(take(chosen, room))
        few = jnp.sum(room) <= 1.5 * spare + hinges.weighted_mean(unit, room) / 2
        held = jnp.where(
            few | (room <= spare / (2 * len(room))), jnp.where(bound, model.cost, 0), alpha
        )
        alpha = put(chosen, held, take(chosen, alpha))
        r = model.sign * (alpha - it.alpha)
        residual -= row_sum(r, model.z) - jnp.sum(r) * model.offset
    imbalance = jnp.zeros_like(it.c)
    if task.fit_intercept:
        # Costs that balance only up to their rounding must not free a row.
        rounding, level = hinges.rounding_imbalance(model, bound)
        imbalance = exact_sum(model.sign * alpha) - jnp.where(level, rounding, 0)
    cost, sign = take(chosen, model.cost), take(chosen, model.sign)
    z = jnp.where(cost[:, None] > 0, take(chosen, model.z) - model.offset[None], 0)
    assert it.excess is not None
    # A far row must clear the margin by its own rounding, which costs its tiny α next to nothing.
    rounding = _FAR_CLEARANCE * epsilon(z) * matmul(jnp.abs(z), jnp.abs(it.u))
    excess = take(chosen, it.excess) - jnp.maximum(rounding - hinges.clearance(task.rtol), 0)
    start = Point(it.u, it.c, excess, take(chosen, alpha), residual, imbalance)
    return alpha, Rows(z, sign, cost, task.fit_intercept), start


def _tolerance(sizes: Array, c: Array, alpha: Array) -> Array:
    """Return how far from 1 each margin may be and still count as 1."""
    size = sizes + jnp.abs(c) + hinges.score_scale(sizes, alpha)
    return jnp.maximum(_ROUNDING * epsilon(size) * size, jnp.finfo(size.dtype).tiny)


def _crossover(rows: Rows, state: interior_point.State) -> tuple[Point, Factor]:
    """Put each multiplier on the bound that it tends to, and the free rows on the margin."""
    point, (inactive, bound) = state.point, state.bounds()
    alpha = jnp.where(inactive, 0, jnp.where(bound, rows.cost, point.alpha))
    alpha = jnp.clip(alpha, 0, rows.cost)
    # With this weight, misses that no plane can remove move α by less than its room.
    sizes = matmul(jnp.abs(rows.z), jnp.abs(point.u))
    miss = _tolerance(sizes + state.reach, point.c, alpha)
    weight = jnp.minimum(alpha, rows.cost - alpha) / miss
    factor = kkt.refactor(rows, state.factor, weight, state.solved)
    point = kkt.with_multipliers(rows, point, alpha)
    new = _refine(rows, factor, point)
    # If the sides were misjudged, the interior point is the better start for another round.
    outside = jnp.maximum(-new.alpha, new.alpha - rows.cost) / hinges.units(alpha, rows.cost)
    return select(jnp.all(outside < epsilon(alpha) ** 0.5), new, point), factor


def _refine(rows: Rows, factor: Factor, point: Point) -> Point:
    """Remove the residuals and the free rows' excess, by iterative refinement."""

    def step(_: Array, point: Point) -> Point:
        return kkt.moved(rows, point, kkt.direction(rows, factor, point, -point.excess))

    return lax.fori_loop(0, _REFINEMENTS, step, point)


def _prove(
    task: Task, it: Iterate, finished: _Finished, solved: Array, round_: Array
) -> tuple[Certificate, Iterate]:
    """Return the iterate's certificate, and the iterate with its sums and margins made exact."""
    data, problem, model = task.data, task.problem, task.model
    w, base = data.lift(it.u), hinges.base_intercept(model)
    scale = _clearing_scale(task, w, base + it.c, round_ > 0)
    w, alpha = barrier((scale * w, balanced(problem, it.alpha)))
    sums = exact_sums(w, data.x, task.sign * alpha, data.centre)
    excess = hinges.excess_of(model, sums.scores / scale, it.c)
    total = sums.total if task.fit_intercept else it.imbalance
    it = it._replace(
        alpha=alpha, excess=excess, v=data.project(sums.rows), imbalance=total, drift=0 * total
    )

    # If α is optimal for the best plane with w = 0, that plane is the optimum.
    level = hinges.excess_of(model, jnp.zeros_like(excess), jnp.zeros_like(it.c))
    shift = hinges.midpoint_shift(model, alpha, excess, 0.0)
    distance, violations, refined, least = _distance(task, it, shift, sums, finished)
    slack = jnp.sum(_fenchel_young(model, alpha, level))
    zero = vanishes(sums) | (solved & vanishes(least))
    zero &= slack <= _ROUNDING * epsilon(w) * jnp.sum(alpha)
    shift = jnp.where(zero, hinges.midpoint_shift(model, alpha, level, 0.0), shift)
    distance = jnp.where(solved, distance + (scale - 1) * norm(w), jnp.inf)

    c = jnp.where(zero, base + shift, scale * (base + (it.c + shift)))
    plane = problem.plane(*barrier((jnp.where(zero, 0, w), c)))
    sums = sums if task.rounded_dual else select(solved & ~zero, refined, sums)
    certificate = certify(problem, plane, alpha, sums, jnp.where(zero, 0, distance), task.rtol)
    violations = jnp.where(zero, 0, jnp.where(solved, violations, len(alpha) + 1))
    return certificate._replace(violations=violations), it


def _clearing_scale(task: Task, w: Array, c: Array, search: Array) -> Array:
    """Return a factor for the plane that puts its support points just beyond the margin.

    Far from the origin, rounding b can take them back. Each factor rounds differently, so a
    `search` tries many, and takes the one that leaves the most room.
    """
    least = hinges.clearance(task.rtol)

    def attempt(k: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        scale = 1 + least * (1 + (_WIDEST - 1) * (k.astype(c.dtype) / _CLEARANCES))
        plane = task.problem.plane(*barrier((scale * w, scale * c)))
        room = scale - 1 - jnp.abs(score_at(plane, task.data.centre) - scale * c)
        return select(room > best[1], (scale, room), best)

    tries = jnp.where(search, _CLEARANCES, jnp.int32(0))
    return lax.fori_loop(jnp.int32(0), tries, attempt, (1 + least, least - jnp.inf))[0]


def _fenchel_young(model: Model, alpha: Array, excess: Array) -> Array:
    """Return each row's part of the gap."""
    return jnp.where(excess > 0, alpha, alpha - model.cost) * excess


def _distance(
    task: Task, it: Iterate, shift: Array, sums: Sums, finished: _Finished
) -> tuple[Array, Array, Sums, Sums]:
    """Estimate ‖w − w*‖ and count the violations.

    Also return the sums of the unrounded α, and the least that the free rows can make of Σαyx.
    """
    assert it.excess is not None
    (chosen, rows, factor), model, eps = finished, task.model, epsilon(it.u)
    excess = it.excess + model.sign * shift
    tolerance = _tolerance(sums.sizes, it.c + shift, it.alpha)
    slack = jnp.where(jnp.abs(excess) <= tolerance, 0, _fenchel_young(model, it.alpha, excess))

    # One step answers the residuals. Another answers the margins, with a draw of their rounding.
    def signs(like: Array) -> Array:
        return jnp.where(lots(len(like), jnp.int32(0), like.dtype) < 0.5, -like, like)

    noise = take(chosen, excess + signs(tolerance / _ROUNDING))
    zero = Point(0 * it.u, 0 * it.c, 0 * rows.cost, 0 * rows.cost, 0 * it.u, 0 * it.c)
    starts = (
        zero._replace(residual=it.u - it.v, imbalance=it.imbalance),
        zero._replace(residual=task.data.project(signs(sums.rows_error)), excess=noise),
        zero._replace(residual=-it.v, imbalance=it.imbalance),
    )
    steps = jax.vmap(lambda point: _refine(rows, factor, point))(
        jax.tree.map(lambda *each: jnp.stack(each), *starts)
    )
    refined = with_low_part(task.problem, sums, put(chosen, 0 * it.alpha, steps.alpha[0]))
    left = norm(task.data.lift(it.u + steps.u[0]) - refined.rows)
    distance = norm(steps.u[0]) + left + _SAFETY * norm(steps.u[1]) + jnp.sqrt(2 * jnp.sum(slack))

    rounding = _ROUNDING * eps * (norm(sums.spread) + norm(it.u))
    stationary = norm(it.u - it.v) <= rounding
    violations = jnp.sum(~(slack <= 0), dtype=jnp.int32) + (~stationary).astype(jnp.int32)

    alpha = take(chosen, it.alpha)
    feasible = jnp.all(jnp.abs(steps.alpha[2]) <= jnp.minimum(alpha, rows.cost - alpha))
    change = task.data.lift(matmul(rows.sign * steps.alpha[2], rows.z))
    return (
        distance,
        violations,
        refined,
        sums._replace(rows=sums.rows + jnp.where(feasible, change, 0)),
    )
