"""Factorisations of tall or wide data that never build a square of the long side."""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxdisc._linalg.gram import ROWS_PER_COLUMN
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one, power_of_two
from jaxdisc._runtime.shards import shards

# Wide data is factored in at most this many blocks of features.
_MOST_BLOCKS = 16
# The QR of up to this many rows is right to a few roundings.
_FEW_ROWS = 2048
# For any number, a singular value above this is real, if the columns have about unit size.
_DOUBTFUL = 0.01


def r_factor(z: Array, weight: Array, mean: Array, turn: Array | None = None) -> Array:
    """Return a triangle `R` with `RᵀR = Σ weightᵢ (zᵢ − mean)(zᵢ − mean)ᵀ`, without forming that.

    With a square `turn`, it is that of the centred rows times the square.
    """
    count, k = shards(len(z)), z.shape[1]

    def step(r: Array, z: Array, weight: Array) -> tuple[Array, None]:
        rows = xp.sqrt(weight)[:, None] * (z - mean[None])
        rows = rows if turn is None else matmul(rows, turn)
        return xp.qr_r(xp.concatenate([r, rows]), batched=count > 1), None

    r = xp.sweep_rows(step, xp.zeros((k, k), z.dtype), z, weight, fewest=ROWS_PER_COLUMN * k)[0]
    return r[0] if count == 1 else xp.qr_r(r.reshape(-1, k))


def rank_revealing_factor(z: Array, weight: Array, mean: Array) -> Array:
    """Return a square like `r_factor`'s, whose least singular values hold for any number of rows.

    A QR's error in a column grows with the rows, and follows that column's size. So a second QR,
    in the principal axes of the first, finds the small directions to their own digits.
    """
    r = r_factor(z, weight, mean)
    if len(z) <= _FEW_ROWS:
        return r
    size = xp.max(xp.abs(r), axis=0)
    unit = power_of_two(size)
    spread, axes = xp.principal_axes(r / unit[None])

    def again() -> Array:
        turned = r_factor(z, weight, mean, axes.T / unit[:, None])
        return matmul(turned, axes * xp.where(size > 0, unit, 0)[None])

    return xp.when(spread[-1] < min(len(z) * epsilon(r), _DOUBTFUL), again, r)


def inverse_root(matrix: Array) -> Array:
    """Return `W` with `Wᵀ matrix W ≈ I`, for a matrix that is semidefinite up to rounding.

    Directions too weak to stand out from rounding get the least ridge that can be factored.
    """
    scale = xp.rsqrt(positive_or_one(matrix.ravel()[:: len(matrix) + 1]))
    ridge = 4 * np.finfo(matrix.dtype).eps
    return scale[:, None] * xp.inverse_cholesky(matrix * scale[:, None] * scale[None], ridge)


def times_square(root: Array, r: Array) -> Array:
    """Return `root rootᵀ r`. For an `inverse_root`, that solves its matrix's system."""
    return matmul(root, matmul(r, root))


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
    shrink, order = xp.barrier((power_of_two(shrink)[:, None], xp.argsort(-size)))
    turn = xp.qr(columns(order[:n]) * shrink)[0]
    count = min(max(d // (ROWS_PER_COLUMN * n), 1), _MOST_BLOCKS)
    blocks = xp.pad(order, (0, -d % count), constant_values=d).reshape(count, -1)

    def factor(basis: Array, block: Array) -> tuple[Array, Array]:
        a = xp.where(block[None] < d, columns(xp.minimum(block, d - 1)) * shrink, 0)
        q, r = xp.qr(matmul(a.T, turn))
        return xp.put(basis, block, q, in_place=True), r

    # Plain zeros would be shared with any other span in the program, and so kept beside it.
    basis, r = xp.scan(factor, xp.full((d, n), 0 * turn[0, 0]), blocks)
    top, r = (None, r[0]) if count == 1 else xp.qr(r.reshape(-1, n))

    def basis_times(square: Array | None) -> Array:
        if top is None:
            return basis if square is None else matmul(basis, square)

        def finish(basis: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
            rows = matmul(xp.take(basis, xp.minimum(part[0], d - 1)), part[1])
            return xp.put(basis, part[0], rows, in_place=True), None

        parts = top if square is None else matmul(top, square)
        return xp.scan(finish, basis, (blocks, parts.reshape(count, n, n)))[0]

    return matmul(turn, r.T) / shrink, basis_times
