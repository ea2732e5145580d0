"""`xp` in a compiled program. Whatever isn't named here is from `jax.numpy`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, checkpoint, lax, vmap  # noqa: F401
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
from jaxdisc._runtime.elementary import divide, exp, floor_to_power_of_two, log, log1p, log1p_series  # noqa: F401
from jaxdisc._runtime.jax_factor import (  # noqa: F401
    eigh,
    inverse_cholesky,
    inverse_upper,
    principal_axes,
    qr,
    qr_r,
)
from jaxdisc._runtime.jax_order import (  # noqa: F401
    candidates,
    compare_pairs,
    count_up_to,
    first_greatest,
    places_of_least,
    top_k,
)
from jaxdisc._runtime.jax_sparse import dense_rows, segment_max, segment_sum  # noqa: F401
from jaxdisc._runtime.numerics import HIGHEST, two_sum
from jaxdisc._runtime.products import products, products_in_order, row_sum  # noqa: F401
from jaxdisc._runtime.row_blocks import fold_rows, fold_sparse_rows, map_rows  # noqa: F401
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._runtime.sweeps import sum_rows, sweep_rows  # noqa: F401
from jaxdisc._runtime.tangents import straight_through  # noqa: F401

# Past this many terms the small part of a sum can grow until its own rounding matters.
_LONG_SUM = 2**15

has_derivatives, map_in_threads, sigmoid = True, map_axes, jax.nn.sigmoid
# No proof rests on it, so it needs none of `elementary`'s care.
plain_exp = jnp.exp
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


def in_one_product(w: Array, b: Array, x: Array, signs: Array | None) -> None:
    """The compiler fuses b and the signs into whatever reads the scores."""


def blockwise(function: Callable[[Array], Array], x: Array, axis: int, planes: int) -> Array:
    return function(x)


def relu(a: Array) -> Array:
    return jnp.where(a <= 0, 0, a)


def log1p_of_fraction(t: Array) -> Array:
    # Each term adds three bits, and on a CPU the whole series is three times as fast as `log1p`.
    return log1p_series(t, jnp.finfo(t.dtype).nmant // 3)


def row_products(a: Array, b: Array, precision: Any) -> Array:
    return jnp.vecdot(a, b, precision=precision)


def lazily(function: Callable[..., Array], *arrays: Array) -> Array:
    return function(*arrays)


rowwise = lazily


def read_as(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def take(a: Array | Sparse, index: Array) -> Array:
    if isinstance(a, Sparse):
        return a[index]
    return jnp.asarray(a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(a: Array, index: Array, new: Array, *, in_place: bool = False) -> Array:
    return jnp.asarray(a).at[index].set(new, mode="drop", wrap_negative_indices=False)


def take_columns(x: Array | Sparse, index: Array) -> Array:
    if isinstance(x, Sparse):  # No fewer nonzeros are known to do, so the columns are dense.
        slot = put(jnp.full(x.width, len(index)), index, jnp.arange(len(index)))
        zeros = jnp.zeros((len(x), len(index)), x.dtype)
        return zeros.at[x.rows, take(slot, x.columns)].add(x.values, mode="drop")
    return jnp.take(x, index, axis=1, mode="clip")


def with_room(count: Array, sizes: tuple[int, ...], run: Callable[[int], Any]) -> Any:
    """A shape can't depend on a value, so take the first size that has room, or the last."""
    if len(sizes) == 1:
        return run(*sizes)
    place = batch_max(jnp.sum(count > np.array(sizes[:-1], np.int32), dtype=jnp.int32))
    return lax.switch(place, [functools.partial(run, k) for k in sizes])
