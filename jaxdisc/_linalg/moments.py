"""Means and second moments of rows, with errors that don't grow with the number of rows.

A plain sum of many equal terms, as in a one-hot column, rounds the same way every time. That bias
would make dependent columns look independent.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxdisc._linalg.double_word import add, exact_sum, segment_products
from jaxdisc._linalg.gram import ROWS_PER_COLUMN, weighted_gram
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul, positive_or_one
from jaxdisc._runtime.sparse import Sparse


def mean_from(x: Any, centre: Array, weight: Array) -> Array:
    """Return the weighted mean of `x − centre`. Sparse x must have a `centre_for_means`."""
    total = positive_or_one(_differentiated_as(xp.sum, exact_sum, weight))
    if not isinstance(x, Sparse):
        return row_sums(weight[None], x, centre)[0] / total
    z = x.with_values(xp.where(x.values != 0, x.values - xp.take(centre, x.columns), 0))
    return _differentiated_as(xp.row_sum, _sparse_sum, weight, z) / total


def row_sums(r: Array, x: Array, centre: Array) -> Array:
    """Return `Σᵢ rₖᵢ (xᵢ − centre)` for `r: [k, n]`, as if added in twice the precision."""

    def plain(r: Array, centre: Array, x: Array) -> Array:
        return matmul(r, x - centre[None])

    def accurate(*arrays: Array) -> Array:
        return xp.accurately(_in_float64, _compensated, *arrays)

    return _differentiated_as(plain, accurate, r, centre, x)


def _in_float64(r: Array, centre: Array, x: Array) -> Array:
    def step(total: Array, x: Array, r: Array) -> tuple[Array, None]:
        return total + matmul(r.T.astype(np.float64), (x - centre[None]).astype(np.float64)), None

    zero = xp.zeros((len(r), len(centre)), np.float64)
    return xp.sum(xp.sweep_rows(step, zero, x, r.T)[0], axis=0).astype(x.dtype)


def _compensated(r: Array, centre: Array, x: Array) -> Array:
    def step(total: tuple[Array, Array], x: Array, r: Array) -> tuple[Any, None]:
        terms = r[:, None] * (x - centre[None])
        return add(total, xp.compensated_sum(terms, xp.zeros_like(terms))), None

    def one(r: Array) -> Array:
        zero = xp.zeros_like(centre)
        return xp.add(*xp.compensated_sum(*xp.sweep_rows(step, (zero, zero), x, r)[0]))

    return xp.vmap(one)(r)


def _sparse_sum(r: Array, x: Sparse) -> Array:
    """Return `Σ rᵢ xᵢ` likewise."""

    def in_float64(x: Sparse, r: Array) -> Array:
        return xp.row_sum(r.astype(np.float64), x).astype(r.dtype)

    def compensated(x: Sparse, r: Array) -> Array:
        return segment_products(x.values, xp.take(r, x.rows), x.columns, x.width)

    return xp.accurately(in_float64, compensated, x, r)


def gram(z: Array, share: Array) -> Array:
    """Return `zᵀ diag(share) z`, from blocks of rows. It is right to a few hundred roundings."""

    def equal(z: Array, _: Array) -> Array:
        return share[0] * matmul(z.T, z)

    def summed(z: Array, share: Array) -> Array:
        return xp.only_if(
            xp.min(share) != xp.max(share),
            lambda: weighted_gram(z, share, xp.zeros(z.shape[1], z.dtype)),
            lambda: xp.sum_rows(equal, z, share, fewest=ROWS_PER_COLUMN * z.shape[1]),
        )

    return _differentiated_as(lambda z, share: matmul(z.T * share[None], z), summed, z, share)


def _differentiated_as(
    plain: Callable[..., Array], careful: Callable[..., Array], *arrays: Any
) -> Array:
    """Return a careful sum, with the derivatives of the plain one, which are far cheaper."""
    value = careful(*xp.stop_gradient(arrays))
    return xp.straight_through(value, plain(*arrays)) if xp.has_derivatives else value
