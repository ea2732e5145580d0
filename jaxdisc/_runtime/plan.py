"""How much work to do at a time."""

from typing import Any, NamedTuple

import jax

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size, hessian_values, working_rows


class Plan(NamedTuple):
    """The sizes that suit one way of running.

    Attributes:
        memory: How many values a group of problems may hold as it runs. The problems that wait in
            its queue may hold as many again.
        block: The values in a block of rows that planes are evaluated on.
        sweep: The same for a solver, which holds several such arrays for each problem.
        lanes: The problems in a group that have their own Hessians.
        cache: Tiny problems go in groups of up to this many values, to spread the overhead.
        shared_lanes: The problems in a group that share a Hessian.
        queue: How many groups may wait in a queue. Only its last few run part empty.
        coordinates: How many problems may each hold x in coordinates of their own.
        overhead: The time that a step takes however small z is, in multiplications.
        accelerated: Whether only large groups keep the device busy, and float64 may be slow.
        per_nonzero: The values that a problem's products hold for each nonzero of sparse x.
        small: Up to this many multiplications for the exact Hessians of all its problems, a job
            takes no step in float32.
        path: The longest path of L1 penalties to solve in turn, each from the last one's plane.
        float64: Whether the solvers may use it though x64 is off.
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
    accelerated: bool
    per_nonzero: int
    small: int
    path: int
    float64: bool = True


_ANY = 2**31
_SHORT_QUEUE = 8
#: The bytes that a program may reserve on an accelerator, besides a few copies of its arguments.
BUDGET = 2 * 2**30
_VALUES = BUDGET // 4
# A CPU wants its arrays to stay in cache.
CPU = Plan(
    memory=2**26,
    block=2**21,
    sweep=2**16,
    lanes=16,
    cache=2**18,
    shared_lanes=64,
    queue=256,
    coordinates=_ANY,
    overhead=2e5,
    accelerated=False,
    per_nonzero=2,
    small=2**22,
    path=_ANY,
)
# An accelerator wants few, large kernels, so only the budget limits them.
ACCELERATOR = CPU._replace(
    memory=_VALUES // 2,
    block=_VALUES // 16,
    sweep=_VALUES // 128,
    lanes=_ANY,
    cache=0,
    shared_lanes=_ANY,
    accelerated=True,
    per_nonzero=1,
    path=1,
)
TPU = ACCELERATOR._replace(float64=False)
NUMPY = CPU._replace(
    block=2**20,
    sweep=2**17,
    cache=2**20,
    queue=1,
    coordinates=1,
    overhead=1e7,
    per_nonzero=0,
    small=2**24,
)


def group_size(values: int) -> int:
    """Return how many problems to run at once, if each holds so many values."""
    return max(xp.current_plan().memory // max(values, 1), 1)


def lanes(size: Size) -> int:
    """Return the size of a group of problems that have their own Hessians."""
    plan, fitting = xp.current_plan(), group_size(_state(size) + _workspace(size))
    return min(fitting, max(plan.lanes, plan.cache // (size.n * size.k)))


def shared_lanes(size: Size) -> int:
    """Return the size of a group of problems that share a Hessian."""
    return min(group_size(_state(size)), max(xp.current_plan().shared_lanes, lanes(size)))


def queue_capacity(size: Size) -> int:
    """Return how many problems may wait in a queue."""
    queue = max(xp.current_plan().queue * lanes(size), shared_lanes(size))
    return min(group_size(_state(size)), queue)


def short_queue(size: Size) -> int:
    """Return how many problems may wait in a queue if each holds a few copies of x."""
    return max(lanes(size), min(_SHORT_QUEUE * lanes(size), group_size(32 * size.stored)))


def dense_lanes(size: Size, rows: int) -> int:
    """Return the size of a group of problems that each multiply so many rows of their own."""
    cache = xp.current_plan().cache
    return min(lanes(size), max(cache // (4 * rows * size.k), 1) if cache else _ANY)


def varying_axes(tree: Any, rank: int) -> tuple[int, ...]:
    """Return the axes of a batch along which some array of `tree` is not shared."""
    arrays = jax.tree.leaves(tree)
    return tuple(axis for axis in range(rank) if any(a.shape[axis] > 1 for a in arrays))


def _state(size: Size) -> int:
    """Return how many values a problem holds without its Hessian."""
    return size.classes * (
        14 * size.n + 16 * size.d + xp.current_plan().per_nonzero * (size.nonzeros or 0)
    )


def _workspace(size: Size) -> int:
    """Return the most that a problem holds for a Hessian, for a working set or for a proof."""
    working = 4 * size.k * (working_rows(size) + 2 * size.k) if size.factored else 0
    # A proof may measure a block of rows from the problem's own centre, in float64.
    proof = 2 * min(size.stored, max(xp.current_plan().sweep, 4 * size.d))
    return max(hessian_values(size), working, proof if size.nonzeros is None else 0)
