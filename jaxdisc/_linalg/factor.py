"""Factorisations of tall or wide data that never build a square of the long side."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from jaxdisc._runtime.numerics import barrier, epsilon, matmul, positive_or_one, power_of_two
from jaxdisc._runtime.row_blocks import sum_rows, sweep_rows
from jaxdisc._runtime.shards import shards

# Each block of rows updates a square, so short blocks would do little else.
_ROWS_PER_COLUMN = 8
# Wide data is factored in at most this many blocks of features.
_MOST_BLOCKS = 16
# Up to this size a CPU factors a square without LAPACK. Its threads would gain nothing, and would
# go on spinning on the cores that the rest of the step needs.
_SMALL_SQUARE = 96
# A singular value under this many eps of the largest is rounding.
_RANK_ROUNDINGS = 32


def _in_turn(factor: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `vmap` of a factorisation take its matrices in turn on a CPU.

    There a batched factorisation waits for workers from the pool that it runs in, so two that the
    compiler schedules side by side can wait for each other for ever.
    """

    @functools.wraps(factor)
    def run(*arrays: Array) -> Any:
        return (sequential_vmap(factor) if jax.default_backend() == "cpu" else factor)(*arrays)

    return run


_qr = _in_turn(lambda a: tuple(jnp.linalg.qr(a)))
_qr_r = _in_turn(lambda a: jnp.linalg.qr(a, mode="r"))
#: The singular values of a square matrix, and its right singular vectors as rows.
principal_axes = _in_turn(lambda a: tuple(jnp.linalg.svd(a)[1:]))
#: The eigenvalues of a symmetric matrix, and its eigenvectors as columns.
eigen = _in_turn(lambda a: tuple(jnp.linalg.eigh(a)))


def gram(z: Array, weight: Array, mean: Array) -> Array:
    """Return `Σ weightᵢ (zᵢ − mean)(zᵢ − mean)ᵀ`."""

    def term(z: Array, root: Array) -> Array:
        a = root[:, None] * (z - mean[None])
        return matmul(a.T, a)

    return sum_rows(term, z, jnp.sqrt(weight), fewest=_ROWS_PER_COLUMN * z.shape[1])


def r_factor(z: Array, weight: Array, mean: Array) -> Array:
    """Return a square `R` with `RᵀR = gram(z, weight, mean)`, without squaring the condition."""
    count, k = shards(len(z)), z.shape[1]
    # Shards on different devices can't take turns.
    factor: Any = _qr_r if count == 1 else functools.partial(jnp.linalg.qr, mode="r")

    def step(r: Array, z: Array, weight: Array) -> tuple[Array, None]:
        return factor(jnp.concatenate([r, jnp.sqrt(weight)[:, None] * (z - mean[None])])), None

    start = jnp.zeros((k, k), z.dtype)
    r = sweep_rows(step, start, z, weight, fewest=_ROWS_PER_COLUMN * k)[0]
    return r[0] if count == 1 else _qr_r(r.reshape(-1, k))


def plus_diagonal(matrix: Array, value: Array | float) -> Array:
    """Return `matrix + value · I`."""
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + value, matrix)


def inverse_root(matrix: Array, active: Array | bool = True) -> Array:
    """Return `W` with `Wᵀ matrix W ≈ I`, for a matrix that is semidefinite up to rounding.

    Directions too weak to stand out from rounding get the least ridge that can be factored.
    A lane of a `vmap` that is not `active` may skip the work, and gets anything.
    """
    scale = lax.rsqrt(positive_or_one(matrix.ravel()[:: len(matrix) + 1]))
    ridge = jnp.where(active, 4 * epsilon(matrix), jnp.ones((), matrix.dtype))
    small = len(matrix) <= _SMALL_SQUARE and jax.default_backend() == "cpu"
    factor = functools.partial(_inverse_factor, _by_elimination) if small else _by_cholesky_in_turn
    return scale[:, None] * factor(matrix * scale[:, None] * scale[None], ridge)


def _inverse_factor(invert: Callable[[Array], Array], matrix: Array, ridge: Array) -> Array:
    """Return L⁻ᵀ for `LLᵀ = matrix + ridge · I`, and raise the ridge until there is such an L."""

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        inverse = invert(plus_diagonal(matrix, state[0]))
        return jnp.where(jnp.isfinite(inverse[-1, -1]), 1, 16 * state[0]), inverse.T

    return lax.while_loop(lambda state: state[0] < 1, attempt, (ridge, matrix))[1]


def _by_cholesky(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    return solve_triangular(lower, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)


_by_cholesky_in_turn = _in_turn(functools.partial(_inverse_factor, _by_cholesky))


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
    return lax.fori_loop(first, len(matrix), eliminate, (matrix, pivot_row(matrix, first)))[0]


def null_space_and_root(z: Array, scale_columns: bool) -> tuple[Array, Array]:
    """Return two squares for `zᵀz`, whose other columns are 0.

    The first has orthonormal columns that span its null space. The second times its transpose
    inverts it elsewhere. With `scale_columns`, the rank is judged in each column's own unit.
    """
    r = r_factor(z, jnp.ones_like(z[:, 0]), jnp.zeros_like(z[0]))
    size = jnp.max(jnp.abs(r), axis=0)
    unit = power_of_two(size if scale_columns else jnp.full_like(size, jnp.max(size)))
    spread, axes = principal_axes(r / unit[None])
    real = (spread > _RANK_ROUNDINGS * epsilon(r) * spread[0])[::-1]
    axes = (axes / unit[None])[::-1].T
    order = jnp.argsort(unit)
    null = _qr(axes[order])[0][jnp.argsort(order)]
    return jnp.where(real[None], 0, null), jnp.where(real[None], axes / spread[None, ::-1], 0)


def row_basis(
    columns: Callable[[Array], Array], size: Array, shrink: Array
) -> tuple[Array, Callable[[Array | None], Array]]:
    """Factor wide rows as `z spanᵀ`, with `z: [n, n]` and orthonormal `span: [d, n]`.

    Householder's QR keeps each feature's own precision if large features come first and pivots
    are large. Sorting gives the first. Turning the rows, so that the n largest features form a
    triangle, gives the second without a pivoted QR, which accelerators lack. Features go in
    blocks, so that the span is the only array of the data's size.

    Args:
        columns: Returns `[n, len(features)]` of the rows.
        size: `[d]` sizes of the features.
        shrink: `[n]` factors that keep the turn from smearing an outlier over the other rows.

    Returns:
        z, and a function that returns the span times a square, or with None the span itself.
    """
    n, d = len(shrink), len(size)
    shrink, order = barrier((power_of_two(shrink)[:, None], jnp.argsort(-size)))
    turn = _qr(columns(order[:n]) * shrink)[0]
    count = min(max(d // (_ROWS_PER_COLUMN * n), 1), _MOST_BLOCKS)
    blocks = jnp.pad(order, (0, -d % count), constant_values=d).reshape(count, -1)

    def factor(basis: Array, block: Array) -> tuple[Array, Array]:
        a = jnp.where(block[None] < d, columns(jnp.minimum(block, d - 1)) * shrink, 0)
        q, r = _qr(matmul(a.T, turn))
        return basis.at[block].set(q, mode="drop"), r

    # Plain zeros would be shared with any other span in the program, and so kept beside it.
    basis, r = lax.scan(factor, jnp.full((d, n), 0 * turn[0, 0]), blocks)
    top, r = (None, r[0]) if count == 1 else _qr(r.reshape(-1, n))

    def basis_times(square: Array | None) -> Array:
        if top is None:
            return basis if square is None else matmul(basis, square)

        def finish(basis: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
            return basis.at[part[0]].set(matmul(basis[part[0]], part[1]), mode="drop"), None

        parts = top if square is None else matmul(top, square)
        return lax.scan(finish, basis, (blocks, parts.reshape(count, n, n)))[0]

    return matmul(turn, r.T) / shrink, basis_times
