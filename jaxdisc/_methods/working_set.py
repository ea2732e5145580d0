"""Finish the hinge on its support points.

A round takes the rows whose side is in doubt, and holds the other multipliers. An interior-point
method tells which of them are free, and a crossover solves for the plane through those.

Exact sums then count the rows of all x that violate optimality.
"""

from jax import Array

from jaxdisc._linalg.double_word import exact_sum
from jaxdisc._linalg.sampling import lots
from jaxdisc._methods import hinge_proof, interior_point, kkt
from jaxdisc._methods.hinge_proof import Solved
from jaxdisc._methods.kkt import Factor, Point, WorkingRows
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate
from jaxdisc._model.problem import Problem
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import working_rows
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one, weighted_mean
from jaxdisc._runtime.shards import greatest, put, shards, take

# A row clears the margin by at least this many eps of its terms.
_FAR_CLEARANCE = 2
# A margin is thin if that is usually this many times the clearance that all rows get.
_THIN = 8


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
    certificate, it = hinge_proof.prove(task, it, Solved(chosen, rows, factor), solved, round_)
    return certificate, it, state.steps, solved


def _choose(problem: Problem, it: Iterate, draw: Array) -> Array | None:
    """Return the places of the rows in doubt, and then of the nearest to the margin."""
    assert it.excess is not None
    n, size = len(it.alpha), working_rows(problem.design.size)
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


def _restrict(task: Task, it: Iterate, chosen: Array | None) -> tuple[Array, WorkingRows, Point]:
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
    return alpha, WorkingRows(z, sign, cost, task.fit_intercept), start


def _crossover(rows: WorkingRows, state: interior_point.State) -> tuple[Point, Factor]:
    """Put each multiplier on the bound that it tends to, and the free rows on the margin."""
    point, (inactive, bound) = state.point, state.bounds()
    alpha = xp.where(inactive, 0, xp.where(bound, rows.cost, point.alpha))
    alpha = xp.clip(alpha, 0, rows.cost)
    # With this weight, misses that no plane can remove move α by less than its room.
    sizes = matmul(xp.abs(rows.z), xp.abs(point.u))
    miss = hinges.tolerance(sizes + state.reach, point.c, alpha)
    weight = xp.minimum(alpha, rows.cost - alpha) / miss
    factor = kkt.refactor(rows, state.factor, weight, state.solved)
    point = kkt.with_multipliers(rows, point, alpha)
    new = kkt.refine(rows, factor, point)
    # If the sides were misjudged, the interior point is the better start for another round.
    outside = xp.maximum(-new.alpha, new.alpha - rows.cost) / hinges.units(alpha, rows.cost)
    return xp.select(xp.all(outside < epsilon(alpha) ** 0.5), new, point), factor
