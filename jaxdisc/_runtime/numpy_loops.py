"""The loops of the NumPy backend. They are Python's, and they drop finished problems."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdisc._runtime import plan
from jaxdisc._runtime.lanes import Lanes, aligned, count, joining, picked, spread, values
from jaxdisc._runtime.threads import available, threaded_map

_stack = joining(np.stack)
# A thread takes at most this many problems at once, so that their vectors stay in its cache.
_THREAD_LANES = 4


def batch_max(value: Any) -> Any:
    """Return the greatest `value` among the problems."""
    return value.data.max() if type(value) is Lanes else value


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose between two pytrees by a scalar condition."""
    if type(condition) is not Lanes:
        return if_true if condition else if_false
    if (holds := np.count_nonzero(condition.data)) in (0, len(condition.data)):
        return if_true if holds else if_false

    def choose(a: Any, b: Any) -> Any:
        return a if a is b else Lanes(np.where(*aligned((condition, a, b))))

    return jax.tree.map(choose, if_true, if_false)


def when(condition: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Return `compute()` or `otherwise`, and skip the work if no problem needs it."""
    return select(condition, compute(), otherwise) if batch_max(condition) else otherwise


def only_if(needed: Any, careful: Callable[[], Any], quick: Callable[[], Any]) -> Any:
    """Return `careful()`, or `quick()` if no problem needs the care. JAX always takes the first."""
    return careful() if batch_max(needed) else quick()


def either(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Return `select` of two results, without one that no problem needs. JAX computes both."""
    if not batch_max(condition):
        return if_false()
    return select(condition, if_true(), if_false()) if batch_max(~condition) else if_true()


def while_loop(going: Callable[[Any], Any], advance: Callable[[Any], Any], state: Any) -> Any:
    """Advance each problem's state for as long as it is going."""
    while (active := going(state)) is np.True_ or batch_max(active):
        state = advance(state) if active is np.True_ else select(active, advance(state), state)
    return state


def fori_loop(low: Any, high: Any, advance: Callable[[Any, Any], Any], state: Any) -> Any:
    """Advance the state once for each integer from `low` up to `high`."""
    for i in np.arange(low, batch_max(high), dtype=np.int32):
        state = select(i < high, advance(i, state), state)
    return state


def scan(step: Callable[[Any, Any], Any], state: Any, inputs: Any) -> tuple[Any, Any]:
    """Run `state, out = step(state, input)` along a first axis, and stack the outputs."""
    outputs = []
    for i in range(len(jax.tree.leaves(inputs)[0])):
        state, out = step(state, jax.tree.map(lambda a, i=i: a[i], inputs))
        outputs.append(out)
    return state, jax.tree.map(lambda *each: _stack(each), *outputs)


def vmap(run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run` mapped over a short first axis."""
    return lambda *inputs: scan(lambda _, one: (None, run(*one)), None, inputs)[1]


def per_class(run: Callable[..., Any], shared: Any, *own: Any) -> Any:
    """Map `run(shared, *own)` over a first axis, as one batch. It may close over no array."""
    size, classes = count(jax.tree.leaves((shared, own))), len(jax.tree.leaves(own)[0])
    lead = (classes,) if size is None else (size, classes)

    def folded(a: Any) -> Lanes:
        return Lanes(a if size is None else spread(a, size).reshape(-1, *a.shape[1:]))

    def unfolded(a: Any) -> Any:
        a = spread(a, math.prod(lead)).reshape(*lead, *a.shape)
        return a if size is None else Lanes(a)

    shared = jax.tree.map(
        lambda a: Lanes(a.data.repeat(classes, axis=0)) if type(a) is Lanes else a, shared
    )
    return jax.tree.map(unfolded, run(shared, *jax.tree.map(folded, own)))


def sweep_rows(
    step: Callable[..., Any], start: Any, x: Any, weight: Any, *, fewest: int = 4
) -> tuple[Any, Any]:
    """Run `total, out[block] = step(total, x[block], weight[block])`, as in `sweeps`."""
    size, total, outputs = max(plan.NUMPY.sweep // x.shape[1], fewest), start, []
    for first in range(0, len(x), size):
        total, out = step(total, x[first : first + size], weight[first : first + size])
        outputs.append(out)
    joined = jax.tree.map(lambda *each: joining(np.concatenate)(each), *outputs)
    return jax.tree.map(lambda a: a[None], total), joined


def sum_rows(term: Callable[[Any, Any], Any], x: Any, weight: Any, **how: Any) -> Any:
    """Return the sum of `term(x[block], weight[block])`."""

    def step(total: Any, *block: Any) -> tuple[Any, None]:
        return term(*block) if total is None else total + term(*block), None

    return sweep_rows(step, None, x, weight, **how)[0][0]


def queued(
    going: Callable[[Any, Any], Any],
    advance: Callable[[Any, Any], Any],
    problem: Any,
    state: Any,
    lanes: int,
) -> Any:
    """Run `state = advance(problem, state)` on up to `lanes` of the problems that are going."""
    if (size := count(jax.tree.leaves((problem, state)))) is None:
        while going(problem, state):
            state = advance(problem, state)
        return state
    while len(waiting := np.flatnonzero(spread(going(problem, state), size))):
        if len(waiting) == size <= lanes:
            state = advance(problem, state)
            continue
        state = jax.tree.map(lambda a: Lanes(spread(a, size).copy()), state)
        for group in np.array_split(waiting, -(-len(waiting) // lanes)):
            new = advance(*picked((problem, state), group if len(group) > 1 else group[0]))
            for old, part in zip(jax.tree.leaves(state), jax.tree.leaves(new), strict=True):
                old.data[group] = values(part)
    return state


def map_axes(
    run: Callable[[Any], Any],
    operands: Any,
    shape: tuple[int, ...],
    axes: Sequence[int],
    most: int,
    each: Callable[..., Any] = map,
) -> Any:
    """Map `run` over some axes of a batch, at `most` problems at a time, as in `batching`."""
    if not axes:
        return run(operands)
    if len(axes) == len(shape) and math.prod(shape) == 1:
        alone = run(jax.tree.map(lambda a: a[(0,) * len(shape)], operands))
        return jax.tree.map(lambda a: a[(None,) * len(shape)], alone)
    sizes, front = tuple(shape[axis] for axis in axes), range(len(axes))
    operands, total = (
        jax.tree.map(lambda a: np.moveaxis(a, axes, front), operands),
        math.prod(sizes),
    )

    def part(a: np.ndarray, group: np.ndarray) -> Any:
        if len(group) > 1 and math.prod(a.shape[: len(axes)]) > 1:
            return Lanes(
                np.broadcast_to(a, sizes + a.shape[len(axes) :])[np.unravel_index(group, sizes)]
            )
        return a[
            tuple(
                np.minimum(np.unravel_index(group[0], sizes), np.subtract(a.shape[: len(axes)], 1))
            )
        ]

    def solved(group: np.ndarray) -> Any:
        return run(jax.tree.map(lambda a: part(a, group), operands))

    results, groups = None, np.array_split(np.arange(total), -(-total // most))
    for group, new in zip(groups, each(solved, groups), strict=True):
        if results is None:
            results = jax.tree.map(lambda a: np.empty((total, *a.shape), a.dtype), new)
        for whole, a in zip(jax.tree.leaves(results), jax.tree.leaves(new), strict=True):
            whole[group] = values(a)
    return jax.tree.map(lambda a: np.moveaxis(a.reshape(sizes + a.shape[1:]), front, axes), results)


def map_in_threads(
    run: Callable[[Any], Any], operands: Any, shape: tuple[int, ...], axes: Sequence[int], most: int
) -> Any:
    """Return `map_axes`, with a thread for each group, and as many groups for each thread."""
    total = math.prod(shape[axis] for axis in axes)
    threads = available() if total > 1 else 1
    turns = -(-total // max(min(most, _THREAD_LANES * threads), threads))
    each = threaded_map if total > 1 else map
    return map_axes(run, operands, shape, axes, -(-total // (turns * threads)), each)


def broadcast_map(run: Callable[..., Any], shape: tuple[int, ...]) -> Callable[..., Any]:
    """Return `run` mapped over a whole batch. Operands lead with `shape`, or 1 if shared."""
    axes, most = range(len(shape)), plan.NUMPY.shared_lanes
    return lambda *operands: map_axes(lambda each: run(*each), operands, shape, axes, most)


def grouped(run: Callable[[Any, Any], Any], *_: Any, **__: Any) -> Callable[[Any, Any], Any]:
    """Return `run`. No outer `vmap` can reach a direct call."""
    return run
