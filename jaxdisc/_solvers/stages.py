"""Which preconditioners suit a job's size, how long each is kept, and in what order they run.

A small job has one stage: exact Newton steps in float64. A larger one first takes the same steps on
float32 products, with the cheapest Hessian that will do, and needs its last stage only if the
certificate then falls short.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._solvers import preconditioners
from jaxdisc._solvers.newton import Pace
from jaxdisc._solvers.preconditioners import Classwise, Draw, Eigenbasis, Sample
from jaxdisc._solvers.problem import Point, Problem

# From this many problems or classes on, they start with a Hessian in common, unless their own would
# cost no more than so many steps.
_SHARING, _LEAST_PATIENCE = 8, 2
# It is fitted to a problem again after so many steps.
_SHARED_PERIOD = 5
# Hessians and steps cost this much more in float64, so a cheap stage goes on that much longer.
_FLOAT64_COST = 3
# Conjugacy fades after this many steps with a Hessian of the problem's own.
_LONGEST_PERIOD = 24
# A rough Hessian gains little from being fresh. It is first kept for so many steps.
_FIRST_PERIOD = 6
# A factored Hessian is kept while a whole step leaves |P′(1)| under this share of |P′(0)|.
_MISFIT = 0.05
# The steps that may pass with no gain, with a factored Hessian and without.
_PATIENCE, _ROUGH_PATIENCE = 8, 50
# Up to so many multiplications each step gets a new Hessian, and a softmax factors the whole of it.
_FRESH, _JOINT = 2**20, 2**27
# A matrix-free solve costs about this many multiplications for each stored value.
_ROUGH_WORK = 64
# An interior-point step's multiplications a row, besides its Hessian, and the total up to which
# its overhead dominates.
_ROW_WORK, _FEW_ROWS = 1000, 2**22


class Stage(NamedTuple):
    """A way to take steps.

    Attributes:
        build: Returns the preconditioner, given the problem, the point, a draw and the eigenbasis.
        pace: Returns how long to keep it, given the steps so far.
        lanes: How many problems take this stage at once.
        fresh: Whether each step builds the whole Hessian, and so is Newton's own.
        sampled: Whether `build` draws rows, and so wants their leverage.
        shared: Whether it needs the eigenbasis. Directions then stay conjugate when it is refitted.
        factored: Whether it is a Hessian's factor, and not only a rough guide to one.
        limit: Returns the step at which the stage ends, given the most that are allowed.
    """

    build: Callable[[Problem, Point, Draw, Any], Any]
    pace: Callable[[Array], Pace]
    lanes: int
    fresh: bool = False
    sampled: bool = False
    shared: bool = False
    factored: bool = True
    limit: Callable[[Array], Array] = lambda max_steps: max_steps


def is_small(size: Size, problems: int) -> bool:
    """Return whether float32 steps would save too little to be worth their setting up."""
    work = size.classes**2 * size.stored * (size.k if size.factored else _ROUGH_WORK)
    # A GPU may be 64 times slower in float64, which only a single small problem doesn't notice.
    alone = problems == 1 or not xp.current_plan().accelerated
    return alone and problems * work <= xp.current_plan().small


def has_few_rows(size: Size, problems: int) -> bool:
    """Return whether interior points on all rows take less time than screening them would."""
    work = size.stored * size.k + _ROW_WORK * size.n
    return problems * (work if size.factored else _ROUGH_WORK * size.stored) <= _FEW_ROWS


def has_room(size: Size) -> bool:
    """Return whether there is room for a Hessian in float64, whose squares take twice as much."""
    return size.factored and 2 * size.k <= costs.LARGEST_SQUARE


def solves_in_span(size: Size) -> bool:
    """Return whether the hinge and the margins are solved in the span of the rows."""
    return has_room(size) and size.d > size.n


def shares_a_hessian(size: Size, problems: int, quadratic: bool) -> bool:
    """Return whether so many problems on one x should start with an `Eigenbasis`."""
    pays = problems >= _SHARING and costs.patience(size) > _LEAST_PATIENCE
    dense = size.factored and size.nonzeros is None and size.classes == 1
    return dense and (problems > 1 if quadratic else pays)


def _classes_share_a_hessian(size: Size) -> bool:
    """Return whether a softmax should too. At w = 0 its classes' differ only by a factor."""
    pays = size.classes >= _SHARING and _period(size) > _LEAST_PATIENCE and costs.own_hessians(size)
    return pays and size.has_square and size.nonzeros is None


def _period(size: Size) -> float:
    """Return for how many steps to keep a Hessian: as many as it costs, while conjugacy lasts."""
    return min(costs.hessian_cost(size), _LONGEST_PERIOD)


def takes_row_space(size: Size, problems: int) -> bool:
    """Return whether float32 steps should run in the span of wide rows."""
    pays = not costs.matrix_free_steps(size) or problems >= _SHARING
    return size.factored and size.d > size.n and pays


def quick_stages(size: Size, problems: int, quadratic: bool) -> tuple[Stage, ...]:
    """Return the stages in float32, for so many problems that share rows of this size.

    A rough Hessian gets about as many steps as a better one would cost.
    """
    if shares_a_hessian(size, problems, quadratic):
        most = max(costs.patience(size), _SHARED_PERIOD) * (_FLOAT64_COST if quadratic else 1)
        shared = _shared_stage(most, plan.shared_lanes(size))
        return (shared,) if quadratic else (shared, own_stage(size))
    if size.factored and (most := _FLOAT64_COST * costs.matrix_free_steps(size)):
        rough = own_stage(size._replace(factored=False))
        return (rough._replace(limit=lambda max_steps: xp.minimum(most, max_steps // 2)),)
    own = own_stage(size)
    if _classes_share_a_hessian(size):
        return _shared_stage(round(_period(size)), own.lanes), own
    return (own,)


def _shared_stage(most: int, lanes: int) -> Stage:
    """Return the stage of at most so many steps with the eigenbasis."""
    return Stage(
        lambda problem, point, _, basis: basis.fitted(problem.design, problem.weights(point)),
        lambda _: Pace(_SHARED_PERIOD, 0, False, 3 * _SHARED_PERIOD),
        lanes,
        shared=True,
        limit=lambda max_steps: xp.minimum(most, max_steps // 2),
    )


def final_stage(size: Size, penalised: bool, kinked: bool = False) -> Stage:
    """Return the stage in float64.

    Pure Newton steps zigzag across a kink, so a `kinked` loss keeps conjugate directions.
    """
    width = size.classes * (size.d + 1)
    work, most = (size.n + width) * width**2, _JOINT if size.classes > 1 else _FRESH
    if size.factored and size.nonzeros is None and size.d <= size.n and work <= most:
        return Stage(
            lambda problem, point, *_: preconditioners.whole_hessian(problem, point),
            lambda _: Pace(1, _MISFIT, True, _PATIENCE),
            plan.group_size(4 * (size.n + width) * width),
            fresh=work <= _FRESH and not kinked,
        )
    fits = has_room(size) and (size.d <= size.n or size.stored <= xp.current_plan().memory)
    stage = own_stage(size._replace(factored=size.factored and (fits or not penalised)), penalised)
    # Few problems get this far, and unless they are tiny a CPU gains nothing from a group.
    return (
        stage if xp.current_plan().accelerated or size.stored < 2**12 else stage._replace(lanes=1)
    )


def own_stage(size: Size, penalised: bool = True) -> Stage:
    """Return the stage in which each problem builds its own Hessians."""
    rows, cost = costs.hessian_rows(size), _period(size)
    exact = size.factored and rows == size.n and size.classes == 1

    def pace(steps: Array) -> Pace:
        if not size.factored:
            return Pace(xp.maximum(2 * steps, _FIRST_PERIOD), 1, False, _ROUGH_PATIENCE)
        if size.classes > 1:  # Blocks leave out how classes compete, which conjugacy must find.
            period = xp.maximum(steps if cost > 2 else steps // 2, max(round(cost), 2))
            return Pace(period, 1, False, _ROUGH_PATIENCE)
        # Each row of wide data may block a hinge's step once before any gains.
        patience = _PATIENCE if size.d <= size.n else _ROUGH_PATIENCE
        return Pace(max(round(cost), 1), _MISFIT, exact, patience)

    build = functools.partial(_own_hessian, size, penalised)
    return Stage(build, pace, plan.lanes(size), sampled=0 < rows < size.n, factored=size.factored)


def _own_hessian(
    size: Size, penalised: bool, problem: Problem, point: Point, draw: Draw, _: Any
) -> Any:
    design, weight, count = problem.design, problem.weights(point), costs.hessian_rows(size)
    common = design, problem.penalty, draw

    def block(common: Any, weight: Array) -> Any:
        design, penalty, draw = common
        sample = None if count == size.n else preconditioners.sample(design, weight, count, draw)
        if size.has_square:
            rows, weight = (sample or (design, weight))[:2]
            return preconditioners.cholesky(rows, weight, penalty)
        sample = sample or Sample(design.rows(None), weight)
        return preconditioners.nystrom(design, weight, penalty, sample)

    if not count:
        return preconditioners.diagonal(design, weight, problem.penalty)
    if size.classes == 1:
        return block(common, weight)
    if costs.own_hessians(size) or not penalised:
        if costs.hessians_at_once(size):
            blocks = xp.per_class(block, common, weight)
        else:
            blocks = xp.scan(lambda _, weight: (None, block(common, weight)), None, weight)[1]
        return Classwise(blocks.mean, blocks.total, blocks)
    pooled = xp.sum(weight, axis=0) / size.classes
    if not size.has_square:
        return preconditioners.about_own_means(block(common, pooled), design, weight)
    drawn = (
        (design, pooled) if count == size.n else preconditioners.sample(design, pooled, count, draw)
    )
    return Eigenbasis.of(*drawn[:2]).fitted(design, weight)
