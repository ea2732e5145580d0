"""Products of planes with rows, in the form that reads x fastest or that isolates a NaN."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.lax import PrecisionLike

from jaxdisc._runtime import jax_sparse
from jaxdisc._runtime.batching import if_mapped
from jaxdisc._runtime.control_flow import by_platform
from jaxdisc._runtime.numerics import HIGHEST, matmul
from jaxdisc._runtime.row_blocks import map_rows
from jaxdisc._runtime.sparse import Sparse

# From this size on, one plane's product is limited by reading x from memory.
_MANY_VALUES, _LONG_ROW = 2**22, 256


def products(w: Array, x: Array, precision: PrecisionLike = HIGHEST) -> Array:
    """Return `[*P, *N]` dot products of `w: [*P, d]` with `x: [*N, d]`, in the dtype of `w`."""
    if isinstance(x, Sparse):
        return jax_sparse.products(w, x)
    d, plain = w.shape[-1], functools.partial(_dot, precision)
    large = not jax.export.is_symbolic_dim(x.size) and x.size >= _MANY_VALUES
    if large and w.size and x.dtype != w.dtype:  # Only a block of x is ever widened.
        return map_rows(lambda x: plain(w, x.astype(w.dtype)), x, operands=w, planes=w.size // d)
    x = x.astype(w.dtype)
    if not (w.size == d and large and w.dtype == jnp.float32):
        return plain(w, x)
    return _alone_on_cpu(_streamed, plain, w, x)


def products_in_order(w: Array, x: Array) -> Array:
    """Return `products` for `w: [d]`, with every row summed in one order."""
    if isinstance(x, Sparse):
        return products(w, x)
    return map_rows(lambda x: jnp.sum(x.astype(w.dtype) * w[None], axis=1), x, operands=w)


def row_sum(r: Array, x: Array) -> Array:
    """Return `Σ rᵢ xᵢ` for `r: [n]`. A `vmap` over its tangents would copy x, so take none."""
    if isinstance(x, Sparse):
        return jax_sparse.row_sum(r, x)
    if x.size < _MANY_VALUES or x.shape[1] < _LONG_ROW:
        return matmul(r, x)
    # A CPU reads long rows faster in a fused sum than in its vector-matrix kernel.
    return _alone_on_cpu(lambda r, x: jnp.sum(r[:, None] * x, axis=0), matmul, r, x)


def _alone_on_cpu(
    kernel: Callable[..., Array], plain: Callable[..., Array], *arrays: Array
) -> Array:
    """Apply `kernel` on a CPU, and `plain` under a `vmap` or on any other platform."""
    return if_mapped(
        arrays, lambda: plain(*arrays), lambda: by_platform(*arrays, cpu=kernel, default=plain)
    )


def _dot(precision: PrecisionLike, w: Array, x: Array) -> Array:
    axes = ((w.ndim - 1,), (x.ndim - 1,))
    return lax.dot_general(w, x, (axes, ((), ())), precision=precision)


def _product_rule(precision: PrecisionLike, *pairs: tuple[Any, Any]) -> Array:
    moving = [pair for pair in pairs if not any(isinstance(a, SymbolicZero) for a in pair)]
    return functools.reduce(jnp.add, [_dot(precision, *pair) for pair in moving])


@jax.custom_jvp
def _streamed(w: Array, x: Array) -> Array:
    """Return one plane's products with many rows, on a CPU."""
    # There every precision means float32 arithmetic, but recent XLA runs HIGHEST five times slower.
    return _dot(lax.DotAlgorithmPreset.F32_F32_F32, w, x)


@functools.partial(_streamed.defjvp, symbolic_zeros=True)
def _streamed_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (w, x), (dw, dx) = primals, tangents

    # Two rows make the gradient a matrix product, whose CPU kernel beats the vector one.
    def twice(a: Any) -> Any:
        return a if isinstance(a, SymbolicZero) else jnp.stack([a, a])

    return _streamed(w, x), _product_rule(HIGHEST, (twice(dw), x), (twice(w), dx))[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def guarded_products(precision: PrecisionLike, w: Array, x: Array) -> Array:
    """Return `products`, where a NaN in x spoils its own row but no derivative in `w`."""
    return _dot(precision, w, x)


@functools.partial(guarded_products.defjvp, symbolic_zeros=True)
def _guarded_jvp(precision: PrecisionLike, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (w, x), (dw, dx) = primals, tangents
    change = _product_rule(precision, (dw, jnp.where(jnp.isfinite(x), x, 0)), (w, dx))
    return guarded_products(precision, w, x), change
