"""`xp` in a compiled program. Whatever isn't named here is from `jax.numpy`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, checkpoint, lax, vmap  # noqa: F401
from jax.custom_batching import custom_vmap
from jax.lax import broadcast_to_rank, rsqrt, stop_gradient  # noqa: F401

from jaxdisc._runtime import plan, target
from jaxdisc._runtime.batching import (  # noqa: F401
    batch_max,
    broadcast_map,
    grouped,
    map_axes,
    queued,
    select,
    when,
)
from jaxdisc._runtime.control_flow import by_platform, fori_loop, scan, varying_alike, while_loop  # noqa: F401
from jaxdisc._runtime.elementary import divide, exp, floor_to_power_of_two, log, log1p  # noqa: F401
from jaxdisc._runtime.jax_factor import eigh, inverse_cholesky, principal_axes, qr, qr_r  # noqa: F401
from jaxdisc._runtime.jax_sparse import dense_rows, segment_max, segment_sum  # noqa: F401
from jaxdisc._runtime.numerics import HIGHEST, two_sum
from jaxdisc._runtime.products import products, row_sum  # noqa: F401
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._runtime.sweeps import sum_rows, sweep_rows  # noqa: F401
from jaxdisc._runtime.tangents import straight_through  # noqa: F401

# Up to this many entries, comparing with each beats a binary search.
_SHORT = 256
# Past this many terms the small part of a sum can grow until its own rounding matters.
_LONG_SUM = 2**15

has_derivatives, map_in_threads = True, map_axes
# TPUs multiply in bfloat16 and GPUs in TF32 unless each product says otherwise.
matmul = functools.partial(jnp.matmul, precision=HIGHEST)


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)


def current_plan() -> plan.Plan:
    """Return the target's plan. With x64, half as many values fit in its memory."""
    chosen = target.current().plan
    return chosen._replace(memory=chosen.memory * 4 // jnp.result_type(float).itemsize)


def device_count() -> int:
    return target.current().devices


def only_if(needed: Array, careful: Callable[[], Any], quick: Callable[[], Any]) -> Any:
    return careful()


def either(condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return select(condition, if_true(), if_false())


def per_class(run: Callable[..., Any], shared: Any, *own: Any) -> Any:
    return vmap(functools.partial(run, shared))(*own)


def barrier(tree: Any) -> Any:
    """Return the arrays as stored numbers, computed once.

    The compiler may otherwise compute a value again for each use, with or without a fused
    multiply-add, and each use must see the same numbers.
    The compiler can't look through a loop, here one that runs only if all is lost to a NaN.
    """
    broken = jnp.isnan(jax.tree.leaves(tree)[0].ravel()[0])

    def spoil(loop: tuple[Array, Any]) -> tuple[Array, Any]:
        return ~loop[0], jax.tree.map(lambda a: a * a, loop[1])

    return while_loop(lambda loop: loop[0], spoil, (broken, tree))[1]


def accurately(plain: Any, compensated: Any, *arrays: Any) -> Any:
    """Sum float32 rows in float64 on the platforms that have it in hardware."""
    if arrays[-1].dtype == np.float64:
        return compensated(*arrays)
    wide = _with_x64(plain)
    return by_platform(*arrays, cpu=wide, cuda=wide, default=compensated)


def _with_x64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function of float32 arrays use float64 inside, even if a `vmap` is applied later."""

    @custom_vmap
    def run(*arrays: Any) -> Any:
        with jax.enable_x64(True):
            return function(*arrays)

    @run.def_vmap
    @target.remembered
    def rule(size: int, batched: Any, *arrays: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda own: 0 if own else None, tuple(batched))
        results = _with_x64(vmap(function, axes))(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return run


def compensated_sum(main: Array, small: Array) -> tuple[Array, Array]:
    def add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        total, lost = two_sum(a[0], b[0])
        small = lost + (a[1] + b[1])
        return (total, small) if len(main) <= _LONG_SUM else two_sum(total, small)

    terms, zeros = varying_alike(((main, small), (np.zeros((), main.dtype),) * 2))
    return lax.reduce(terms, zeros, add, (0,))


def widest_float() -> Any:
    return jnp.result_type(float)


def rounded_to(a: Array, dtype: Any) -> Array:
    # A compiler may drop a pair of casts, but not this.
    info = jnp.finfo(dtype)
    return lax.reduce_precision(a, info.nexp, info.nmant)


def vdot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


def narrow_difference(x: Array, centre: Array) -> Array:
    return (x - centre).astype(jnp.float32)


def plus_diagonal(matrix: Array, value: Array | float) -> Array:
    value = broadcast_to_rank(jnp.asarray(value, matrix.dtype), 2)
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + value, matrix)


def plus_product(x: Array, a: Array, b: Array) -> Array:
    return x + matmul(a, b)


def take(a: Array | Sparse, index: Array) -> Array:
    if isinstance(a, Sparse):
        return a[index]
    return jnp.asarray(a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(a: Array, index: Array, new: Array, *, in_place: bool = False) -> Array:
    return jnp.asarray(a).at[index].set(new, mode="drop", wrap_negative_indices=False)


def take_columns(x: Array, index: Array) -> Array:
    return jnp.take(x, index, axis=1, mode="clip")


def with_room(count: Array, sizes: tuple[int, ...], run: Callable[[int], Any]) -> Any:
    """A shape can't depend on a value, so take the first size that has room, or the last."""
    if len(sizes) == 1:
        return run(*sizes)
    place = batch_max(jnp.sum(count > np.array(sizes[:-1], np.int32), dtype=jnp.int32))
    return lax.switch(place, [functools.partial(run, k) for k in sizes])


def top_k(a: Array, size: int) -> Array:
    return lax.top_k(a, size)[1]


def compare_pairs(values: Array, first: Array, second: Array) -> Array:
    """Count the pairs from two subsets in which the first value is greater, equal and less."""
    # Integers of the same order sort four times faster on a CPU. Both zeros become 0.
    bits = values.view(f"int{8 * values.itemsize}")
    last = jnp.iinfo(bits.dtype).max
    keys = jnp.where(bits < 0, -(bits & last), bits)
    ordered = lax.sort(jnp.where(second, keys, last), is_stable=False)
    below, up_to = count_up_to(ordered, keys - 1), count_up_to(ordered, keys)
    counts = below, up_to - below, jnp.sum(second, dtype=up_to.dtype) - up_to
    return jnp.stack([jnp.sum(count.astype(values.dtype), where=first) for count in counts])


def count_up_to(ordered: Array, limits: Array) -> Array:
    how = "compare_all" if len(ordered) <= _SHORT else "scan"
    return jnp.searchsorted(ordered, limits, side="right", method=how)
