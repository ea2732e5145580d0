"""Weighted sums of rows, in the dtype of the weights. Only a block of x is ever widened."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxdisc._linalg.gram import ROWS_PER_COLUMN, weighted_gram
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul, positive_or_one
from jaxdisc._runtime.sparse import Sparse


def class_means(x: Any, centre: Array, share: Array, classes: Array) -> tuple[Array, Array]:
    """Return the means of `x − centre` in the `[K, n]` flagged classes, and their shares."""
    weights = xp.where(classes, share[None], 0)
    priors = xp.sum(weights, axis=1)
    return row_sums(weights / positive_or_one(priors)[:, None], x, centre), priors


def row_sums(r: Array, x: Any, centre: Array) -> Array:
    """Return `Σᵢ rₖᵢ (xᵢ − centre)` for `r: [k, n]`. Sparse x must have a `centre_for_means`."""
    if isinstance(x, Sparse):
        values = x.values.astype(r.dtype)
        z = x.with_values(xp.where(values != 0, values - xp.take(centre, x.columns), 0))
        return xp.stack([xp.row_sum(weight, z) for weight in r])

    def term(x: Array, r: Array) -> Array:
        return matmul(r.T, x.astype(r.dtype) - centre[None])

    return _differentiated_as(term, lambda x, r: xp.sum_rows(term, x, r), x, r.T)


def gram(z: Array, share: Array) -> Array:
    """Return `zᵀ diag(share) z`, without a derivative."""

    def equal(z: Array, _: Array) -> Array:
        return share[0] * matmul(z.T, z)

    z, share = xp.stop_gradient((z, share))
    return xp.only_if(
        xp.min(share) != xp.max(share),
        lambda: weighted_gram(z, share, xp.zeros(z.shape[1], z.dtype)),
        lambda: xp.sum_rows(equal, z, share, fewest=ROWS_PER_COLUMN * z.shape[1]),
    )


def _differentiated_as(
    plain: Callable[..., Array], by_blocks: Callable[..., Array], *arrays: Any
) -> Array:
    """Return a sum over blocks, with the derivatives of the plain one, which are far cheaper."""
    value = by_blocks(*xp.stop_gradient(arrays))
    return xp.straight_through(value, plain(*arrays)) if xp.has_derivatives else value
