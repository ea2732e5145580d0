"""Control flow that sees across the problems of a `vmap`, and loops over batches of problems."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdisc._numerics import select

# How many values the state of a group of problems may hold.
_CPU_VALUES, _ACCELERATOR_VALUES = 2**26, 2**29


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
        return lax.cond(_is_mapped(*(a == a for a in jax.tree.leaves(tree))), mapped, alone)

    return either()


def when(condition: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Return `compute()` or `otherwise`, and skip the work if no problem of a `vmap` needs it."""
    return lax.cond(
        batch_max(condition), lambda: select(condition, compute(), otherwise), lambda: otherwise
    )


def group_size(values: int) -> int:
    """Return how many problems to run at once, if each holds so many values."""
    budget = _CPU_VALUES if jax.default_backend() == "cpu" else _ACCELERATOR_VALUES
    return max(budget // max(values, 1), 1)


def varying_axes(tree: Any, rank: int) -> tuple[int, ...]:
    """Return the axes of a batch along which some array of `tree` is not shared."""
    arrays = jax.tree.leaves(tree)
    return tuple(axis for axis in range(rank) if any(a.shape[axis] > 1 for a in arrays))


def map_axes(
    run: Callable[[Any], Any],
    operands: Any,
    shape: tuple[int, ...],
    axes: Sequence[int],
    most: int,
    order: Array | None = None,
) -> Any:
    """Map `run` over some axes of a batch, at `most` problems at a time.

    Each operand leads with the axes of `shape`, or with 1 where it is shared. `run` gets them
    without `axes`, and returns arrays that lead with the other axes. Work on operands that are
    shared along all of `axes` is done once a group. Groups are filled in the given `order`.
    """
    if not axes:
        return run(operands)
    sizes, front = tuple(shape[axis] for axis in axes), range(len(axes))
    count = math.prod(sizes)
    operands = jax.tree.map(lambda a: jnp.moveaxis(a, axes, front), operands)

    def run_at(problem: Array) -> Any:
        index = jnp.unravel_index(problem, sizes)

        def own(a: Array) -> Array:
            return a[tuple(i if size > 1 else 0 for i, size in zip(index, a.shape, strict=False))]

        return run(jax.tree.map(own, operands))

    groups = -(-count // most)
    if groups == 1:
        results = jax.vmap(run_at)(jnp.arange(count))
    else:
        # Groups are equal, so that one program serves all. The last problem fills the spare places.
        problems = jnp.minimum(jnp.arange(groups * -(-count // groups)), count - 1)
        problems = problems if order is None else order[problems]
        results = lax.map(jax.vmap(run_at), problems.reshape(groups, -1))
        places = slice(count) if order is None else jnp.argsort(order)
        results = jax.tree.map(lambda a: lax.collapse(a, 0, 2)[places], results)
    return jax.tree.map(
        lambda a: jnp.moveaxis(a.reshape(sizes + a.shape[1:]), front, axes), results
    )
