"""What steps and Hessians cost on `[n, k]` rows, and how many problems to run side by side."""

import math

import jax

from jaxdisc._runtime.batching import group_size

# A sample of this many rows a column gives a Hessian that cuts the error sixfold a step.
_ROWS_PER_COLUMN = 6
# A working set has this many rows a column, one row in so many, or so many: whichever is most.
_WORKING_PER_COLUMN, _WORKING_SHARE, _FEWEST_WORKING = 3, 20, 256
# A step is limited by memory: it takes as long as this many multiplications for each entry of z.
_STEP_COST = 18
# And a step has this overhead, however small z is.
_STEP_OVERHEAD = 2e5
# Products with a short side run as if it were this much longer.
_SHORT_SIDE = 200
# In a batch, the work on each margin takes as long as this many multiplications.
_ROW_COST = 400
# On a CPU, a group of problems is small, so that it stays in cache. Tiny problems go in groups of
# up to this many values, to spread the overhead.
_CPU_LANES, _CPU_CACHE = 16, 2**18
# Problems that share a Hessian go in groups of this size, for matrix products at full speed.
_CPU_SHARED_LANES = 64
# A queue holds this many groups. Only its last few run part empty.
_QUEUE = 256


def hessian_rows(n: int, k: int) -> int:
    """Return how many rows a Hessian is built from: more where they cost little beside a step."""
    size = max(_ROWS_PER_COLUMN * k, 2 * _STEP_COST * n // k)
    return n if 2 * size > n else size


def working_rows(n: int, k: int) -> int:
    """Return on how many rows the hinge is finished."""
    size = max(_WORKING_PER_COLUMN * k, n // _WORKING_SHARE, _FEWEST_WORKING)
    return n if 4 * size > 3 * n else size


def hessian_cost(n: int, k: int) -> float:
    """Return the time of building and inverting a Hessian, in steps."""
    work = (hessian_rows(n, k) + 2 * k) * k * (k + _SHORT_SIDE)
    return work / (_STEP_COST * n * k + _STEP_OVERHEAD)


def patience(n: int, k: int) -> int:
    """Return the steps of a batch that take a little longer than a Hessian for each problem."""
    return math.ceil(1.5 * (hessian_rows(n, k) + 2 * k) * k * k / (n * (2 * k + _ROW_COST)))


def lanes(n: int, d: int) -> int:
    """Return the size of a group of problems that have their own Hessians."""
    k = min(n, d)
    fitting = group_size(_state(n, d) + 4 * k * k + 2 * k * hessian_rows(n, k))
    if jax.default_backend() != "cpu":
        return fitting
    return min(fitting, max(_CPU_LANES, _CPU_CACHE // (n * k)))


def shared_lanes(n: int, d: int) -> int:
    """Return the size of a group of problems that share a Hessian."""
    fitting = group_size(_state(n, d))
    if jax.default_backend() != "cpu":
        return fitting
    return min(fitting, max(_CPU_SHARED_LANES, lanes(n, d)))


def queue_capacity(shape: tuple[int, ...], batch: tuple[int, ...] = ()) -> int:
    """Return how many problems may wait in a queue, or how many such batches to run at once."""
    n, d = shape
    if math.prod(batch) > 1:
        return max(lanes(n, d) // math.prod(batch), 1)
    return min(group_size(_state(n, d)), _QUEUE * lanes(n, d))


def _state(n: int, d: int) -> int:
    """Return how many values a problem holds without its Hessian."""
    return 16 * n + 8 * d
