"""Which combinations of the columns of tall x, or of the rows of wide x, are only rounding.

Rounding follows each entry's size, so rank is judged on an equilibrated matrix. Otherwise the
rounding of one sentinel or far row would hide all that the other entries show. Which combinations
vanish depends neither on that scaling nor on the rows' weights.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.covariance import Covariance
from jaxdisc._linalg.factor import r_factor
from jaxdisc._linalg.least_norm import least_norm_root
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul, norm, positive_or_one


class Range(NamedTuple):
    """The directions in which tall rows vary within their groups.

    Attributes:
        basis: A square whose columns are 0, or span those directions.
        null: A square whose columns are 0, or an orthonormal basis of the others.
        holds_means: Whether the groups' means differ only in those directions, up to rounding.
    """

    basis: Array
    null: Array
    holds_means: Array


def column_range(covariance: Covariance) -> Range:
    """Judge the rank of tall rows by a QR and an SVD."""
    x, kept = _features(covariance)
    reach = _sizes(x)[0]
    weight = xp.where(kept, 1 / xp.square(xp.maximum(reach, 1)), 0)
    weight = weight / positive_or_one(xp.sum(weight))
    z, means = _centred(covariance, x, weight)
    r, noise = _factor(covariance, x, z, weight)
    basis, null, _ = least_norm_root(r, noise, covariance.slack)

    # The null space is known as closely as rounding leaves the rows, so far out it is less so.
    present = xp.any(covariance.groups & kept[None], axis=1)
    difference = xp.where(present[:, None], means - means[xp.argmax(present)][None], 0)
    allowed = (1 + norm(matmul(difference, basis)))[:, None] * norm(null.T * noise[None])[None]
    return Range(basis, null, xp.all(xp.abs(matmul(difference, null)) <= allowed))


def independent_rows(covariance: Covariance) -> tuple[Array, Array]:
    """Return `[n, d]` rows that span wide ones, and flags of those that do. The last are 0."""
    x, kept = _features(covariance)
    reach, unit = _sizes(x.T)
    z = _centred(covariance, x, xp.where(kept, 1 / xp.square(unit), 0))[0] / unit[:, None]
    scale = 1 / positive_or_one(reach)[:, None]
    r, noise = _factor(covariance, x.T / unit[None] * scale, z.T * scale, xp.ones_like(reach))
    noise = positive_or_one(noise)
    sizes, axes = xp.principal_axes(r / noise[None])
    combinations = xp.where(sizes[:, None] > 1, axes * (xp.min(noise) / noise)[None], 0)
    return matmul(combinations, z), sizes > 1


def _features(covariance: Covariance) -> tuple[Array, Array]:
    """Return the features, with 0 in the removed rows, and the rows that are kept."""
    kept = covariance.share > 0
    return xp.where(kept[:, None], covariance.x, 0) * covariance.gain[None], kept


def _sizes(a: Array) -> tuple[Array, Array]:
    """Return each row's largest entry in units, and each column's unit.

    A unit is the geometric mean of the entries other than 0, which resists a sentinel.
    """
    logs = xp.sum(xp.log(positive_or_one(xp.abs(a))), axis=0)
    unit = xp.exp(logs / positive_or_one(xp.sum((a != 0).astype(a.dtype), axis=0)))
    return xp.max(xp.abs(a) / unit[None], axis=1), unit


def _centred(covariance: Covariance, x: Array, weight: Array) -> tuple[Array, Array]:
    """Return the rows less the weighted mean of their group, and those means."""
    members = (covariance.groups & (weight > 0)[None]).astype(x.dtype)
    shares = members * weight[None] / positive_or_one(matmul(members, weight))[:, None]
    means = matmul(shares, x)
    z = x - matmul(members.T, means)
    rest = matmul(shares, z)  # The rounding of those sums follows the offsets.
    return xp.where(covariance.variances[None] > 0, z - matmul(members.T, rest), 0), means + rest


def _factor(covariance: Covariance, x: Array, z: Array, weight: Array) -> tuple[Array, Array]:
    """Return a square factor of `zᵀ diag(weight) z`, and the rounding in each of its columns."""
    r = r_factor(z, weight, xp.zeros(z.shape[1], z.dtype))
    sizes = norm((xp.sqrt(weight)[:, None] * x).T)
    return r, covariance.x_eps * sizes + covariance.slack * norm(r.T)
