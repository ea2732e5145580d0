"""`lax`'s loops and branches, which here pass the checks of `shard_map` whatever they start from.

There an array's type says over which axes of the mesh it varies. A loop's state must keep its type
and branches must agree on theirs, but a constant varies over no axis. Casting it costs nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxdisc._runtime import target


def varying_alike(tree: Any, *others: Any) -> Any:
    """Return `tree`, with each array varying over every axis that one of it or of `others` does."""
    axes = _axes(tree, others) if _in_shard_map() else None
    if not axes:
        return tree
    return jax.tree.map(lambda a: lax.pcast(a, tuple(sorted(axes - _axes(a))), to="varying"), tree)


def while_loop(going: Callable[[Any], Array], step: Callable[[Any], Any], state: Any) -> Any:
    """Loop, under the name of `step` in profiles and in the compiled program."""
    with jax.named_scope(getattr(step, "__qualname__", "loop").replace(".<locals>", "")):
        if not _in_shard_map():
            return lax.while_loop(going, step, state)
        going, step = jax.jit(going), jax.jit(step)
        state = _settled(state, lambda state: (going(state), step(state)))
        return lax.while_loop(going, lambda state: varying_alike(step(state), state), state)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], state: Any, xs: Any = None, **options: Any
) -> tuple[Any, Any]:
    if not _in_shard_map():
        return lax.scan(step, state, xs, **options)
    step = jax.jit(step)
    state = _settled(state, lambda state: step(state, jax.tree.map(lambda a: a[0], xs))[0])

    def cast(state: Any, x: Any) -> tuple[Any, Any]:
        new, out = step(state, x)
        return varying_alike(new, state), out

    return lax.scan(cast, state, xs, **options)


def fori_loop(first: Any, end: Any, step: Callable[[Array, Any], Any], state: Any) -> Any:
    if not _in_shard_map():
        return lax.fori_loop(first, end, step, state)
    step, (first, end) = jax.jit(step), varying_alike((first, end))
    state = _settled(state, lambda state: (end, step(first, state)))
    return lax.fori_loop(first, end, lambda i, state: varying_alike(step(i, state), state), state)


def cond(condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if not _in_shard_map():
        return lax.cond(condition, if_true, if_false)
    if_true, if_false = jax.jit(if_true), jax.jit(if_false)
    both = condition, jax.eval_shape(if_true), jax.eval_shape(if_false)
    return lax.cond(
        condition, lambda: varying_alike(if_true(), both), lambda: varying_alike(if_false(), both)
    )


def by_platform(*arrays: Any, **kernels: Callable[..., Any]) -> Any:
    """Apply the kernel of the platform that the program is lowered for, or the `default` one.

    Where that is not yet known all are traced, so keep them small. They close over no array.
    """
    if platform := target.current().platform:
        return kernels.get(platform, kernels["default"])(*arrays)
    cast = {f: lambda *a, f=f: varying_alike(f(*a), a) for f in kernels.values()}
    return lax.platform_dependent(*arrays, **{name: cast[f] for name, f in kernels.items()})


def _settled(state: Any, step: Callable[[Any], Any]) -> Any:
    """Return the state, varying over all that a step makes it. `jit` spares the loop a trace."""
    state = varying_alike(state)
    return varying_alike(state, jax.eval_shape(step, state))


def _in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _axes(*trees: Any) -> frozenset[Any]:
    types = map(jax.typeof, jax.tree.leaves(trees))
    return frozenset().union(*(a.manual_axis_type.varying for a in types))
