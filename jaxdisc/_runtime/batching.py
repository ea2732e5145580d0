"""JAX's control flow that sees across the problems of a `vmap`, and its loops over batches."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdisc._runtime import target
from jaxdisc._runtime.control_flow import cond, while_loop
from jaxdisc._runtime.shards import greatest, put, shards, take


@custom_vmap
def batch_max(value: Array) -> Array:
    """Return the greatest `value` (bool or integer) among the problems of every outer `vmap`."""
    return value


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: Sequence[bool], value: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(value, axis=0, initial=jnp.zeros((), value.dtype))), False


@custom_vmap
def _is_mapped(*probes: Array) -> Array:
    return jnp.array(False)


@_is_mapped.def_vmap
def _is_mapped_rule(size: int, batched: Sequence[bool], *probes: Array) -> tuple[Array, bool]:
    return jnp.array(any(batched)), False


def if_mapped(tree: Any, mapped: Callable[[], Any], alone: Callable[[], Any]) -> Any:
    """Return `mapped()` if a `vmap` runs over any array of `tree`, and `alone()` otherwise.

    A `vmap` may be applied long after tracing, so both are traced. The condition is a constant
    to the compiler, which keeps one branch.
    """

    # Without the checkpoint, a gradient would keep room for the residuals of both branches.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def either() -> Any:
        # Comparing makes the probes bool, so that no derivative reaches the custom rule.
        return cond(_is_mapped(*(a == a for a in jax.tree.leaves(tree))), mapped, alone)

    return either()


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """Choose between two pytrees by a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def when(condition: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Return `compute()` or `otherwise`, and skip the work if no problem of a `vmap` needs it."""

    def where_needed() -> Any:
        # Outside a `vmap` the compiler then sees that there is nothing to choose.
        return select(condition | ~_is_mapped(condition), compute(), otherwise)

    return cond(batch_max(condition), where_needed, lambda: otherwise)


def broadcast_map(run: Callable[..., Any], shape: tuple[int, ...]) -> Callable[..., Any]:
    """Return `run` mapped over a whole batch. Operands lead with `shape`, or 1 if shared."""
    if not shape:
        return run

    def mapped(*operands: Any) -> Any:
        axes = jax.tree.map(lambda a: 0 if len(a) > 1 else None, operands)
        operands = jax.tree.map(lambda a: a if len(a) > 1 else a[0], operands)
        return jax.vmap(broadcast_map(run, shape[1:]), axes, axis_size=shape[0])(*operands)

    return mapped


def map_axes(
    run: Callable[[Any], Any],
    operands: Any,
    shape: tuple[int, ...],
    axes: Sequence[int],
    most: int,
) -> Any:
    """Map `run` over some axes of a batch, at `most` problems at a time on each device.

    Each operand leads with the axes of `shape`, or with 1 where it is shared. `run` gets them
    without `axes`, and returns arrays that lead with the other axes. Work on operands that are
    shared along all of `axes` is done once a group.
    """
    if not axes:
        return run(operands)
    sizes, front = tuple(shape[axis] for axis in axes), range(len(axes))
    count, rank = math.prod(sizes), len(axes)
    leaves, structure = jax.tree.flatten(operands)
    leaves = [jnp.moveaxis(a, axes, front) for a in leaves]
    varies = [count == 1 or math.prod(a.shape[:rank]) > 1 for a in leaves]
    own = [
        lax.collapse(jnp.broadcast_to(a, sizes + a.shape[rank:]), 0, rank)
        for a in itertools.compress(leaves, varies)
    ]

    @jax.vmap
    def run_all(own: list[Array]) -> Any:
        mine = iter(own)
        pairs = zip(leaves, varies, strict=True)
        return run(
            jax.tree.unflatten(structure, [next(mine) if v else a[(0,) * rank] for a, v in pairs])
        )

    results = _in_groups(run_all, own, most)
    return jax.tree.map(
        lambda a: jnp.moveaxis(a.reshape(sizes + a.shape[1:]), front, axes), results
    )


def _in_groups(run: Callable[[list[Array]], Any], arrays: list[Array], most: int) -> Any:
    # A group draws equally on each shard, so problems that are sharded stay where they lie.
    count = shards(len(arrays[0]))
    length = len(arrays[0]) // count
    groups = -(-length // most)
    if groups == 1:
        return run(arrays)
    lanes = -(-length // groups)
    # Groups are equal, so that one program serves all. The last problem fills the spare lanes.
    places = jnp.minimum(jnp.arange(groups * lanes), length - 1).reshape(groups, lanes)
    results = lax.map(
        lambda group: run([take(lax.broadcast(group, (count,)), a) for a in arrays]), places
    )

    def restored(a: Array) -> Array:
        a = lax.collapse(jnp.moveaxis(a.reshape(groups, count, lanes, *a.shape[2:]), 1, 0), 1, 3)
        return lax.collapse(a[:, :length], 0, 2)

    return jax.tree.map(restored, results)


def queued(
    going: Callable[[Any, Any], Array],
    advance: Callable[[Any, Any], Any],
    problem: Any,
    state: Any,
    lanes: int,
) -> Any:
    """Return `state` after `state = advance(problem, state)` for as long as `going` says so.

    A `vmap` of a plain loop would carry every problem until the slowest ends. Here each turn takes
    up to `lanes` problems that are still going. If `going` gives a count, the highest go first.
    The functions close over no array, and no derivative may reach the result. Leaves of `problem`
    other than arrays are constants.
    """
    leaves, structure = jax.tree.flatten(problem)

    def on_arrays(function: Callable[[Any, Any], Any]) -> Callable[[list[Array], Any], Any]:
        @jax.jit  # The rule may run several times, but then traces these once.
        def call(arrays: list[Array], state: Any) -> Any:
            given = iter(arrays)
            filled = [next(given) if isinstance(a, Array) else a for a in leaves]
            return function(jax.tree.unflatten(structure, filled), state)

        return call

    test, turn = on_arrays(going), on_arrays(advance)

    def loop(arrays: list[Array], state: Any) -> Any:
        return while_loop(
            lambda state: test(arrays, state).astype(bool), functools.partial(turn, arrays), state
        )

    mapped = custom_vmap(loop)

    @mapped.def_vmap
    @target.remembered
    def rule(size: int, batched: Sequence[Any], arrays: list[Array], state: Any) -> tuple[Any, Any]:
        axes = [0 if own else None for own in batched[0]], 0
        state = jax.tree.map(
            lambda a, own: a if own else lax.broadcast(a, (size,)), state, batched[1]
        )
        all_own, length = jax.tree.map(lambda _: True, state), size // shards(size)
        if length <= lanes:
            return jax.vmap(loop, axes)(arrays, state), all_own

        if lanes == 1 and length == size:

            def alone(one: tuple[list[Array], Any]) -> Any:
                mine = iter(one[0])
                pairs = zip(arrays, batched[0], strict=True)
                given = [next(mine) if own else a for a, own in pairs]
                # Without the branch, the compiler would hoist work out of loops that never run.
                return when(test(given, one[1]).astype(bool), lambda: loop(given, one[1]), one[1])

            return lax.map(alone, (list(itertools.compress(arrays, batched[0])), state)), all_own

        def waiting(state: Any) -> Array:
            return jax.vmap(test, axes)(arrays, state).astype(jnp.float32)

        def serve(state: Any) -> Any:
            priority = waiting(state)
            places = greatest(priority, lanes)
            group = [
                take(places, a) if own else a for a, own in zip(arrays, batched[0], strict=True)
            ]
            new = jax.vmap(turn, axes)(group, jax.tree.map(lambda a: take(places, a), state))
            # Finished problems fill the spare lanes, and what becomes of them is dropped.
            places = jnp.where(take(places, priority).reshape(places.shape) > 0, places, length)
            return jax.tree.map(lambda a, new: put(places, a, new), state, new)

        return while_loop(lambda s: batch_max(jnp.any(waiting(s) > 0)), serve, state), all_own

    return mapped([a for a in leaves if isinstance(a, Array)], state)


def grouped(
    run: Callable[[Any, Any], Any], most: int | Callable[[Any], int], batches: bool = False
) -> Callable[[Any, Any], Any]:
    """Return `run(data, problems)`, which a `vmap` takes at `most` lanes at a time.

    If `run` takes `batches` of problems, a `vmap` that shares the data becomes one more leading
    axis of them, so that it shares whatever a batch would. `most` may then be a function of one
    lane's problems. No derivative may reach the result.
    """
    mapped = custom_vmap(run)

    @mapped.def_vmap
    @target.remembered
    def rule(size: int, batched: Sequence[Any], *operands: Any) -> tuple[Any, Any]:
        leading = jax.tree.map(lambda a, own: a if own else a[None], operands, tuple(batched))
        if batches and not any(jax.tree.leaves(batched[0])):
            results = mapped(operands[0], leading[1])
        else:
            one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), leading[1])
            lanes = most(one) if callable(most) else most
            results = map_axes(lambda pair: run(*pair), leading, (size,), (0,), lanes)
        return results, jax.tree.map(lambda _: True, results)

    return mapped
