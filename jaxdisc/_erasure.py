"""Least-squares concept erasure (LEACE; Belrose and others, 2023)."""

import math
from typing import Any, NamedTuple

from jax import Array
from jax.sharding import PartitionSpec

from jaxdisc._closed_form import as_data_to_factor, direct_or_compiled, prepared, refuse, unless_bad
from jaxdisc._inputs.arguments import as_points, refuse_sparse
from jaxdisc._inputs.data import finite_rows, shares
from jaxdisc._linalg.covariance import Covariance, pooled_covariance
from jaxdisc._linalg.gram_schmidt import biorthonormal
from jaxdisc._linalg.least_norm_solve import least_norm_solve
from jaxdisc._linalg.moments import row_sums
from jaxdisc._linalg.pseudo_inverse import Shrunk, reduced
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import as_array
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import (
    dot_rounding,
    epsilon,
    float_dtype,
    matmul,
    norm,
    positive_or_one,
)
from jaxdisc._runtime.programs import HEAVY, LIGHT
from jaxdisc._runtime.sparse import kept_rows
from jaxdisc._status import Status

# A feature's correlation with a concept is real only if it exceeds this many roundings.
_ROUNDINGS = 8
# Scores have a spread of 1. If the mean's terms in one are larger than this, points are centred.
_FAR = 16


class Eraser(NamedTuple):
    """The affine map `x ↦ x − Σⱼ (probesⱼ·(x − mean)) directionsⱼ`, which `erase` applies.

    Row j holds what concept j adds to the earlier ones, and is 0 if that is nothing.

    Attributes:
        mean: `[d]` mean of the kept rows, which the map leaves in place.
        probes: `[k, d]` weights. Their scores on the kept rows are uncorrelated, with variance 1.
        directions: `[k, d]`: the covariance of x with each score, along which it is removed.
    """

    mean: Array
    probes: Array
    directions: Array


def eraser(x: ArrayLike, y: ArrayLike, *, where: ArrayLike = None) -> Eraser:
    """Return the affine map of least mean squared change after which the class means coincide.

    This is LEACE. On the erased rows no plane beats a constant under any convex loss. A nonlinear
    model still may, and on other rows the concept is only as well erased as the kept rows estimate
    it, which takes many more rows than features.

    The map uses the pseudo-inverse of the covariance, and is differentiable in `x` with its rank
    held fixed. It holds a few copies of `x`, and factors a square of the short side, which may be
    up to 16,384. For a batch of erasers use `jax.vmap`.

    Args:
        x: `[n, d]` dense features, scaled or not.
        y: `[n]` labels, or `[k, n]` for k concepts to erase together: bool, {0, 1} or {-1, +1}.
            Some may be redundant or constant, as in `y == np.arange(k)[:, None]` for k classes.
        where: `[n]` mask of the rows to use.

    >>> x = [[0.0, 0.0], [0.0, 2.0], [4.0, 0.0], [4.0, 2.0]]
    >>> jd.eraser(x, [0, 0, 1, 1]).directions.round(3)
    Array([[2., 0.]], dtype=float32)
    """
    x, rows = as_data_to_factor("eraser", x, y, None, where)
    if rows.y.ndim > 2 or (rows.where is not None and rows.where.ndim > 1):
        name, shape = ("y", rows.y.shape) if rows.y.ndim > 2 else ("where", rows.where.shape)
        raise ValueError(
            f"{name} has shape {shape}, but x has shape {x.shape}: y must be [n] or [k, n], "
            "and where [n]; use jax.vmap for many erasers"
        )
    result, status = _eraser(x, rows)
    refuse(status, x, rows)
    return result


def erase(eraser: Eraser, x: ArrayLike) -> Array:
    """Return the points of `x` with the concepts of an `eraser` removed.

    Erasing again changes nothing. A point that holds NaN or inf becomes NaN.

    Args:
        eraser: The result of `eraser`.
        x: `[*N, d]` dense points. bfloat16 and float16 ones come back in float32.

    >>> x = [[0.0, 0.0], [0.0, 2.0], [4.0, 0.0], [4.0, 2.0]]
    >>> jd.erase(jd.eraser(x, [0, 0, 1, 1]), [7.0, 5.0]).round(3)
    Array([2., 5.], dtype=float32)
    """
    return _erase(*_arguments(eraser, x))


def _arguments(eraser: Any, x: ArrayLike) -> tuple[Eraser, Array]:
    if not isinstance(eraser, Eraser):
        raise TypeError(f"eraser must be the result of jd.eraser, not {type(eraser).__name__}")
    refuse_sparse(x, "erase")
    x = as_points(x)
    mean, probes, directions = map(as_array, Eraser._fields, eraser)
    if mean.ndim != 1 or probes.shape[1:] != mean.shape or directions.shape != probes.shape:
        raise ValueError(
            f"the eraser's fields have shapes {mean.shape}, {probes.shape} and {directions.shape}, "
            "but must be [d], [k, d] and [k, d]; use jax.vmap for many erasers"
        )
    if x.shape[-1:] != mean.shape:
        raise ValueError(
            f"x has shape {x.shape}, but the eraser's mean has shape {mean.shape}: "
            "their last axes count the features and must agree"
        )
    return Eraser(mean, probes, directions), x


@direct_or_compiled(lambda x, rows: PartitionSpec(), HEAVY)
def _eraser(x: Array, rows: Rows) -> tuple[Eraser, Array]:
    x, positive, weight, status = prepared(x, rows, 1)
    # A constant concept is only redundant, unless there is no other.
    status = xp.where((status == int(Status.ONE_CLASS)) & xp.any(status == 0), 0, status)
    covariance, ((centre,), (shift,), unit) = pooled_covariance(x, shares(weight[0])[0])

    # With C the covariance of x and the labels, and B = Σ⁺C the coefficients of their regression
    # on x, LEACE subtracts C (BᵀC)⁺ Bᵀ(x − mean). That erases exactly, whatever the error in B.
    directions = _cross_covariance(covariance, positive.astype(x.dtype))
    one = xp.ones((), x.dtype)
    probes = least_norm_solve(Shrunk(covariance, one, 0 * one), reduced(covariance), directions)
    directions, probes = biorthonormal(directions, probes)
    fields = xp.concatenate([(centre + shift)[None], probes / unit, directions * unit])
    flat, worst = unless_bad(fields.ravel(), xp.max(status))
    fields, status = flat.reshape(fields.shape), xp.where(xp.any(status != 0), status, worst)
    result = Eraser(fields[0], fields[1 : 1 + len(probes)], fields[1 + len(probes) :])
    return result, status if rows.y.ndim > 1 else status[0]


def _cross_covariance(covariance: Covariance, labels: Array) -> Array:
    """Return rows that span the covariances of x with the labels, with 0 for a redundant one."""
    z, share, variances, rounding, *_ = covariance
    centred = labels - xp.sum(labels * share[None], axis=1)[:, None]
    cross = row_sums(centred * share[None], z, xp.zeros_like(variances))
    summing = dot_rounding(z, len(z)) * math.sqrt(len(labels)) * xp.max(xp.abs(cross), axis=0)
    noise = _ROUNDINGS * epsilon(z) * xp.sqrt(variances) + rounding * xp.sqrt(xp.max(share))
    noise = xp.stop_gradient(positive_or_one(noise + summing))[None]
    scaled = cross / noise
    basis = biorthonormal(scaled, scaled, lambda rest: xp.any(xp.abs(rest) > 1))[0]
    return basis * (noise / epsilon(z))


@direct_or_compiled(lambda eraser, x: joined(leading(x)), LIGHT)
def _erase(eraser: Eraser, x: Array) -> Array:
    dtype = float_dtype(*eraser, x)
    mean, probes, directions = (a.astype(dtype) for a in eraser)
    points = xp.asarray(x, dtype).reshape(-1, x.shape[-1])
    finite = finite_rows(xp.stop_gradient(points))
    # A NaN in one point must not reach the gradient of the others.
    points = kept_rows(points, finite)
    scores = xp.only_if(
        xp.any(norm(probes * mean[None]) > _FAR),
        lambda: xp.products(probes, points - mean[None]),
        lambda: xp.products(probes, points) - matmul(probes, mean)[:, None],
    )
    erased = xp.plus_product(points, scores.T, -directions)
    return xp.where(finite[:, None], erased, xp.nan).reshape(x.shape)
