"""The Gram matrix of weighted rows, summed a block at a time."""

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul

#: A block has at least this many rows a column. Each updates a square, which must pay off.
ROWS_PER_COLUMN = 8


def weighted_gram(z: Array, weight: Array, mean: Array) -> Array:
    """Return `Σ weightᵢ (zᵢ − mean)(zᵢ − mean)ᵀ`."""

    def term(z: Array, root: Array) -> Array:
        a = root[:, None] * (z - mean[None])
        return matmul(a.T, a)

    return xp.sum_rows(term, z, xp.sqrt(weight), fewest=ROWS_PER_COLUMN * z.shape[1])
