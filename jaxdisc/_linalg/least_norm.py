"""Whitened coordinates in which a plane with given scores has the least w."""

import math

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, epsilon, matmul, positive_or_one

# Features are often computed, so a direction is real only if it exceeds this many roundings.
_ROUNDINGS = 8
# An entry of a null direction is taken for 0 under this power of eps, however exact the rows are.
_LEAST_ENTRY = 2 / 3
# It always counts from this share of the entries' root mean square.
_LARGE_ENTRY = 0.5


def least_norm_root(r: Array, rounding: Array, eps: Array | float) -> tuple[Array, Array, Array]:
    """Return that basis, orthonormal columns for the directions that it drops, and its inverse.

    Args:
        r: A square factor of the rows' covariance.
        rounding: The spread that rounding the rows could give each feature.
        eps: Their relative rounding.
    """
    spread = xp.sqrt(xp.sum(r * r, axis=0))
    noise = positive_or_one(dot_rounding(r, len(r)) * _ROUNDINGS * spread + rounding)
    size, axes = (a[::-1] for a in _principal_axes(r / noise[None]))
    real, scale = (size > 1)[None], noise[:, None]

    # In the caller's units, the rounding of a null direction could outweigh its true entries.
    null = _unmixed(xp.where(real, 0, axes.T), real[0])
    least = xp.maximum(_ROUNDINGS * eps, epsilon(r) ** _LEAST_ENTRY)
    # So could an entry that moves the scores by less than their noise, which is only chance.
    chance = xp.minimum(noise / positive_or_one(spread), _LARGE_ENTRY / len(r) ** 0.5)
    stored = xp.abs(null) > xp.maximum(least, chance[:, None])
    order = xp.argsort(noise)
    null = xp.take(xp.qr(xp.take(xp.where(stored, null, 0) / scale, order))[0], xp.argsort(order))
    pattern = stored.astype(r.dtype)
    null = xp.where(matmul(pattern, matmul(pattern.T, pattern)) > 0, null, 0)

    basis = xp.where(real, axes.T / size[None], 0) / scale
    inverse = xp.where(real.T, axes * size[:, None], 0) * scale.T
    return basis - matmul(null, matmul(null.T, basis)), null, inverse


def _unmixed(null: Array, last: Array) -> Array:
    """Turn orthonormal columns so that none mixes dependences that share no feature.

    An SVD mixes them freely. The eigenvectors of a diagonal with unrelated entries, restricted to
    their span, don't. The flagged columns are 0, and stay so.
    """
    diagonal = 1 / xp.log(xp.arange(len(null), dtype=null.dtype) + math.pi)
    restricted = matmul(null.T * diagonal[None], null)
    return matmul(null, xp.eigh(xp.plus_diagonal(restricted, last.astype(null.dtype)))[1])


def _principal_axes(r: Array) -> tuple[Array, Array]:
    """Return singular values and right singular vectors, none of which mixes in a constant column.

    An SVD would mix it with the other null directions, whose units may be far from its own. So it
    gets a singular value to itself, which is still under the 1 that marks noise.
    """
    constant = xp.all(r == 0, axis=0)
    apart = xp.eye(len(r), dtype=r.dtype) * xp.where(constant, 0.5, xp.zeros_like(r[0]))[None]
    size, axes = xp.principal_axes(xp.qr_r(xp.concatenate([r, apart])))
    is_constant = xp.sum(xp.where(constant[None], axes * axes, 0), axis=1) > 0.5
    return size, xp.where(is_constant[:, None] == constant[None], axes, 0)
