"""What steps and Hessians cost on `[n, k]` rows, and how much work to do at a time."""

import math
from typing import Any, NamedTuple

import jax

from jaxdisc._runtime.backend import xp


class Plan(NamedTuple):
    """The sizes that suit one way of running.

    Attributes:
        memory: How many values the state of a group of problems may hold.
        block: The values in a block of rows that planes are evaluated on.
        sweep: The same for a solver, which holds several such arrays for each problem.
        lanes: The problems in a group that have their own Hessians.
        cache: Tiny problems go in groups of up to this many values, to spread the overhead.
        shared_lanes: The problems in a group that share a Hessian.
        queue: How many groups may wait in a queue. Only its last few run part empty.
        coordinates: How many problems may each hold x in coordinates of their own.
        overhead: The time that a step takes however small z is, in multiplications.
    """

    memory: int
    block: int
    sweep: int
    lanes: int
    cache: int
    shared_lanes: int
    queue: int
    coordinates: int
    overhead: float


_ANY = 2**31
# A CPU wants its arrays to stay in cache. An accelerator wants few, large kernels.
CPU = Plan(2**26, 2**21, 2**16, 16, 2**18, 64, 256, _ANY, 2e5)
ACCELERATOR = Plan(2**29, 2**25, 2**25, _ANY, 0, _ANY, 256, _ANY, 2e5)
NUMPY = CPU._replace(
    sweep=2**17, cache=2**20, shared_lanes=64, queue=1, coordinates=1, overhead=1e7
)

# A sample of this many rows a column gives a Hessian that cuts the error sixfold a step.
_ROWS_PER_COLUMN = 6
# A working set has this many rows a column, one row in so many, or so many: whichever is most.
_WORKING_PER_COLUMN, _WORKING_SHARE, _FEWEST_WORKING = 3, 20, 256
# A step is limited by memory: it takes as long as this many multiplications for each entry of z.
_STEP_COST = 18
# Products with a short side run as if it were this much longer.
_SHORT_SIDE = 200
# In a batch, the work on each margin takes as long as this many multiplications.
_ROW_COST = 400


def hessian_rows(n: int, k: int) -> int:
    """Return how many rows a Hessian is built from: more where they cost little beside a step."""
    size = max(
        _ROWS_PER_COLUMN * k, 2 * _STEP_COST * n // k, int(_overhead() / (k * (k + _SHORT_SIDE)))
    )
    return n if 2 * size > n else size


def working_rows(n: int, k: int) -> int:
    """Return on how many rows the hinge is finished."""
    size = max(_WORKING_PER_COLUMN * k, n // _WORKING_SHARE, _FEWEST_WORKING)
    return n if 4 * size > 3 * n else size


def hessian_cost(n: int, k: int) -> float:
    """Return the time of building and inverting a Hessian, in steps."""
    work = (hessian_rows(n, k) + 2 * k) * k * (k + _SHORT_SIDE)
    return work / (_STEP_COST * n * k + _overhead())


def patience(n: int, k: int) -> int:
    """Return the steps of a batch that take a little longer than a Hessian for each problem."""
    return math.ceil(1.5 * (hessian_rows(n, k) + 2 * k) * k * k / (n * (2 * k + _ROW_COST)))


def group_size(values: int) -> int:
    """Return how many problems to run at once, if each holds so many values."""
    return max(xp.current_plan().memory // max(values, 1), 1)


def lanes(n: int, d: int) -> int:
    """Return the size of a group of problems that have their own Hessians."""
    k, plan = min(n, d), xp.current_plan()
    fitting = group_size(_state(n, d) + 4 * k * k + 2 * k * hessian_rows(n, k))
    return min(fitting, max(plan.lanes, plan.cache // (n * k)))


def shared_lanes(n: int, d: int) -> int:
    """Return the size of a group of problems that share a Hessian."""
    return min(group_size(_state(n, d)), max(xp.current_plan().shared_lanes, lanes(n, d)))


def queue_capacity(shape: tuple[int, ...], batch: tuple[int, ...] = ()) -> int:
    """Return how many problems may wait in a queue, or how many such batches to run at once."""
    n, d = shape
    if math.prod(batch) > 1:
        return max(lanes(n, d) // math.prod(batch), 1)
    queue = max(xp.current_plan().queue * lanes(n, d), shared_lanes(n, d))
    return min(group_size(_state(n, d)), queue)


def varying_axes(tree: Any, rank: int) -> tuple[int, ...]:
    """Return the axes of a batch along which some array of `tree` is not shared."""
    arrays = jax.tree.leaves(tree)
    return tuple(axis for axis in range(rank) if any(a.shape[axis] > 1 for a in arrays))


def _overhead() -> float:
    return xp.current_plan().overhead


def _state(n: int, d: int) -> int:
    """Return how many values a problem holds without its Hessian."""
    return 16 * n + 8 * d
