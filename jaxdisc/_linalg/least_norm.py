"""Whitened coordinates in which a plane with given scores has the least w."""

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, matmul, positive_or_one

# Features are often computed, so a direction is real only if it exceeds this many roundings.
_ROUNDINGS = 8


def null_noise(spread: Array, rounding: Array) -> Array:
    """Return how much spread each feature may give a direction that still counts as null."""
    return dot_rounding(spread, len(spread)) * _ROUNDINGS * spread + rounding


def least_norm_root(
    r: Array, rounding: Array, unit: Array, eps: float = 0.0
) -> tuple[Array, Array, Array]:
    """Return that basis, orthonormal columns for the directions that it drops, and its inverse.

    Args:
        r: A square factor of the rows' covariance, with each feature measured in its `unit`.
        rounding: The spread that rounding could give each feature, in the same unit.
        unit: `[d]`.
        eps: The rounding of the rows, if it is coarser than the factor's.
    """
    noise = positive_or_one(null_noise(xp.sqrt(xp.sum(r * r, axis=0)), rounding))
    size, axes = (a[::-1] for a in _principal_axes(r / noise[None]))
    real, scale = (size > 1)[None], (noise * unit)[:, None]

    # In the caller's units, the rounding of a null direction could outweigh its true entries.
    least = _ROUNDINGS * max(dot_rounding(r, len(r)), eps)
    null = xp.where(xp.abs(axes.T) > least, axes.T, 0) / scale
    order = xp.argsort(scale[:, 0])
    null = xp.where(real, 0, xp.qr(null[order])[0][xp.argsort(order)])
    basis = xp.where(real, axes.T / size[None], 0) / scale
    inverse = xp.where(real.T, axes * size[:, None], 0) * scale.T
    return basis - matmul(null, matmul(null.T, basis)), null, inverse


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
