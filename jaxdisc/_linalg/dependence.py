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
from jaxdisc._runtime.sparse import kept_rows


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
    """Judge the rank of tall rows by a QR and an SVD. Huge x is read a block at a time."""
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
    x = xp.asarray(x)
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
    kept, gain = covariance.share > 0, covariance.gain[None]
    return xp.rowwise(lambda x: x * gain, kept_rows(covariance.x, kept)), kept


def _sizes(a: Array) -> tuple[Array, Array]:
    """Return each row's largest entry in units, and each column's unit.

    A unit is the geometric mean of the entries other than 0, which resists a sentinel.
    """

    def term(a: Array, weight: Array) -> Array:
        logs = xp.log(positive_or_one(xp.abs(a)))
        return xp.stack([matmul(weight, logs), matmul(weight, (a != 0).astype(a.dtype))])

    logs, count = xp.sum_rows(term, a, xp.ones(len(a), a.dtype))
    unit = xp.exp(logs / positive_or_one(count))
    return xp.map_rows(lambda a: xp.max(xp.abs(a) / unit[None], axis=1), a, operands=unit), unit


def _centred(covariance: Covariance, x: Array, weight: Array) -> tuple[Array, Array]:
    """Return the rows less the weighted mean of their group, and those means."""
    members = (covariance.groups & (weight > 0)[None]).astype(x.dtype)
    shares = members * weight[None] / positive_or_one(matmul(members, weight))[:, None]

    def less_means(x: Array) -> tuple[Array, Array]:
        means = matmul(shares, x)
        return xp.rowwise(lambda x, own: x - matmul(own, means), x, members.T), means

    z, means = less_means(x)
    z, rest = less_means(z)  # The rounding of the first sums follows the offsets.
    return xp.rowwise(lambda z: xp.where(covariance.variances[None] > 0, z, 0), z), means + rest


def _factor(covariance: Covariance, x: Array, z: Array, weight: Array) -> tuple[Array, Array]:
    """Return a square factor of `zᵀ diag(weight) z`, and the rounding in each of its columns."""

    def add(sizes: Array, x: Array, weight: Array) -> tuple[Array, None]:
        return xp.hypot(sizes, norm((xp.sqrt(weight)[:, None] * x).T)), None

    zero = xp.zeros(z.shape[1], z.dtype)
    r, sizes = r_factor(z, weight, zero), norm(xp.sweep_rows(add, zero, x, weight)[0].T)
    return r, covariance.x_eps * sizes + covariance.slack * norm(r.T)
