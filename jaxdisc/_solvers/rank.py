"""The directions of x that count, once those whose spread is only rounding are dropped."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg.least_norm import least_norm_root
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one
from jaxdisc._solvers.design import Dense
from jaxdisc._solvers.problem import Problem

# Features are often computed, so a direction is real only if it exceeds this many roundings.
_ROUNDINGS = 4
# A row is far if its entries average this many units.
_FAR = 4


class Whitening(NamedTuple):
    """A square `basis` of planes in which the rows are white, and its pseudo-inverse.

    It is orthogonal to the directions whose spread is only rounding, and has a column of zeros for
    each, so every plane in it has the least w for its scores.

    Attributes:
        null: The planes that give every row the score 0, as columns whose w are orthonormal or 0.
        weight: The rows' weights in the whitening, which sum to 1 and shrink far rows.
    """

    basis: Array
    inverse: Array
    null: Array
    weight: Array


def whitening(problem: Problem, x_eps: float, remoteness: Array) -> Whitening:
    """Judge the rank of the kept rows by a QR and an SVD.

    Each column is right to `x_eps` of its spread plus its `remoteness`.
    """
    design, width, dtype = problem.design, len(problem.penalty), problem.cost.dtype
    noise = xp.concatenate([x_eps * xp.abs(remoteness), xp.zeros(1, dtype)])
    # One far entry must still stand clear of its column's rounding once its row is shrunk.
    least = _ROUNDINGS * len(problem.cost) ** 0.5 * noise
    weight = robust_units(design, (problem.cost > 0).astype(dtype), noise, least=least)[1]
    weight = weight / positive_or_one(xp.sum(weight))

    def absorb(r: Array, block: Dense, weight: Array) -> Array:
        # With the intercept's column first, the rest of R is that of the rows about their mean.
        z = xp.concatenate([block.columns[-1:], block.columns[:-1]]) * xp.sqrt(weight)
        return xp.qr_r(xp.concatenate([r, z.T]), batched=xp.device_count() > 1)

    r = design.fold(absorb, xp.zeros((width, width), dtype), weight)
    r = r[0] if len(r) == 1 else xp.qr_r(r.reshape(-1, width))
    if problem.fit_intercept:
        mean, factor = r[0, 1:] / xp.where(r[0, 0] == 0, 1, r[0, 0]), r[1:, 1:]
    else:
        mean, factor = xp.zeros(width - 1, dtype), xp.qr_r(r[:, 1:])
    sizes = xp.sqrt(xp.sum(r * r, axis=0))[1:] + xp.abs(remoteness)
    eps = max(_ROUNDINGS * x_eps, len(weight) ** 0.5 * epsilon(r))
    basis, null, inverse = least_norm_root(factor, eps * sizes, eps)

    def bordered(square: Array, last_row: Array, corner: Array) -> Array:
        top = xp.concatenate([square, xp.zeros((width - 1, 1), dtype)], axis=1)
        return xp.concatenate([top, xp.concatenate([last_row, corner])[None]])

    one = xp.full(1, problem.fit_intercept, dtype)
    basis = bordered(basis, -matmul(mean, basis), one)
    null = bordered(null, -matmul(mean, null), 0 * one)
    return Whitening(basis, bordered(inverse, mean, one), null, weight)


def robust_units(
    design: Any, kept: Array, noise: Array, most: Any = np.inf, least: Any = 0.0
) -> tuple[Array, Array]:
    """Return a unit for each column, and weights that keep a far row from hiding the others.

    A unit is the geometric mean of the entries above the column's `noise`, which resists an
    outlier. It is kept between `least` and `most`.
    """
    width = len(noise)

    def add(total: Array, block: Dense, weight: Array) -> Array:
        size = xp.abs(block.columns)
        size = xp.where(size > noise[:, None], size, 0)
        terms = xp.log(positive_or_one(size)), (size > 0).astype(size.dtype)
        return total + xp.stack([matmul(a, weight) for a in terms])

    sums = design.fold(add, xp.zeros((2, width), kept.dtype), kept, tall=False)
    logs, counts = xp.sum(sums, axis=0)
    unit = xp.clip(xp.exp(logs / positive_or_one(counts)), least, most)
    sizes = design.sums(1 / unit, kept, sized=True).abs_scores
    return unit, xp.where(kept > 0, 1 / xp.square(xp.maximum(sizes / (_FAR * width), 1)), 0)
