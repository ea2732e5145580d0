"""JAX's factorisations, with what a CPU needs to run them well."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from jaxdisc._runtime.control_flow import by_platform, fori_loop, while_loop

# jaxlib 0.10.2: OpenBLAS's threads spin after a small factorisation, and slow the next kernels. So
# up to this size a CPU factors a float32 square without LAPACK. The benchmark's `vmap` and unscaled
# rows show the gain. Float64 is for small jobs, whose kernels use one thread.
_SMALL_SQUARE = 96


def _in_turn(factor: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `vmap` of a factorisation take its matrices in turn on a CPU.

    There a batched factorisation waits for workers from the pool that it runs in, so two that the
    compiler schedules side by side can wait for each other for ever.
    """

    @functools.wraps(factor)
    def run(*arrays: Array) -> Any:
        return by_platform(*arrays, cpu=sequential_vmap(factor), default=factor)

    return run


qr = _in_turn(lambda a: tuple(jnp.linalg.qr(a)))
#: The singular values of a square matrix, and its right singular vectors as rows.
principal_axes = _in_turn(lambda a: tuple(jnp.linalg.svd(a)[1:]))
eigh = _in_turn(lambda a: tuple(jnp.linalg.eigh(a)))
inverse_upper = _in_turn(lambda r: solve_triangular(r, jnp.eye(len(r), dtype=r.dtype)))
_qr_r_in_turn = _in_turn(lambda a: jnp.linalg.qr(a, mode="r"))


def qr_r(a: Array, batched: bool = False) -> Array:
    """Return the R factor. Shards on different devices can't take turns, so they are `batched`."""
    return jnp.linalg.qr(a, mode="r") if batched else _qr_r_in_turn(a)


def inverse_cholesky(matrix: Array, ridge: Array) -> Array:
    """Return L⁻ᵀ for `LLᵀ = matrix + ridge · I`, and raise the ridge until there is such an L."""
    plain, small = (functools.partial(_with_ridge, f) for f in (_by_cholesky, _by_elimination))
    if len(matrix) <= _SMALL_SQUARE and matrix.dtype == jnp.float32:
        return by_platform(matrix, ridge, cpu=small, default=plain)
    return _in_turn(plain)(matrix, ridge)


def _with_ridge(invert: Callable[[Array], Array], matrix: Array, ridge: Array) -> Array:
    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        inverse = invert(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + state[0], matrix))
        return jnp.where(jnp.isfinite(inverse[-1, -1]), 1, 16 * state[0]), inverse.T

    return while_loop(lambda state: state[0] < 1, attempt, (ridge, matrix))[1]


def _by_cholesky(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    return solve_triangular(lower, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)


def _by_elimination(matrix: Array) -> Array:
    """Return L⁻¹ by elimination on `[matrix | I]`, with the I part kept in the cleared columns."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, matrix.shape, axis) for axis in (0, 1))

    def pivot_row(a: Array, j: Array) -> Array:
        row = lax.dynamic_index_in_dim(a, j, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, j, 1, allow_negative_indices=False)
        # A pivot that is not positive gives NaN, which spreads to every later row.
        return jnp.stack([row, jnp.where(columns[:1] == j, 1, row)])[:, 0] * lax.rsqrt(pivot)

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, (factors, row) = state
        below = jnp.where(columns == j, 0, a) - factors[:, None] * row[None]
        a = jnp.where(rows > j, below, jnp.where(rows < j, a, jnp.where(columns > j, 0, row[None])))
        return a, pivot_row(a, j + 1)

    first = jnp.int32(0)
    return fori_loop(first, len(matrix), eliminate, (matrix, pivot_row(matrix, first)))[0]
