"""Least-squares concept erasure (LEACE; Belrose and others, 2023)."""

import math
from typing import Any, NamedTuple

from jax import Array
from jax.sharding import PartitionSpec

from jaxdisc._closed_form import Form, Job, computed, factorable, keeps_scores, prepared
from jaxdisc._inputs.arguments import as_points, as_unrounded, refuse_sparse
from jaxdisc._inputs.columns import names_columns
from jaxdisc._inputs.data import as_given, finite_rows, shares
from jaxdisc._linalg.coordinates import centre_for_means
from jaxdisc._linalg.covariance import Covariance, pooled_covariance
from jaxdisc._linalg.gram_schmidt import biorthonormal
from jaxdisc._linalg.least_norm_solve import least_norm_solve
from jaxdisc._linalg.moments import row_sums
from jaxdisc._linalg.pseudo_inverse import Shrunk, reduced
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.door import direct_or_compiled
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import (
    dot_rounding,
    matmul,
    norm,
    positive_or_one,
)
from jaxdisc._runtime.sparse import kept_rows
from jaxdisc._status import Status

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


@names_columns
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
    x, rows = as_given(factorable("eraser", x), y, None, where)
    if rows.y.ndim > 2 or (rows.where is not None and rows.where.ndim > 1):
        name, shape = ("y", rows.y.shape) if rows.y.ndim > 2 else ("where", rows.where.shape)
        raise ValueError(
            f"{name} has shape {shape}, but x has shape {x.shape}: y must be [n] or [k, n], "
            "and where [n]; use jax.vmap for many erasers"
        )
    return computed(_ERASER, x, rows)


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
    mean, probes, directions = map(as_unrounded, Eraser._fields, eraser)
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


def _eraser(job: Job, x: Array, rows: Rows) -> tuple[Array, Array]:
    x, positive, weight, status = prepared(x, rows, 1)
    # A constant concept is only redundant, unless there is no other.
    status = xp.where((status == int(Status.ONE_CLASS)) & xp.any(status == 0), 0, status)
    share = shares(weight[0])[0]
    centre, labels = (
        centre_for_means(x, share > 0).astype(share.dtype),
        positive.astype(share.dtype),
    )
    centred = (labels - matmul(labels, share)[:, None]) * share[None]
    sums = row_sums(xp.concatenate([share[None], centred]), x, centre)
    everything = xp.ones((1, len(x)), bool)
    covariance = pooled_covariance(x, job.x_eps, share, centre, sums[:1], everything)

    # With C the covariance of x and the labels, and B = Σ⁺C the coefficients of their regression
    # on x, LEACE subtracts C (BᵀC)⁺ Bᵀ(x − mean). That erases exactly, whatever the error in B.
    directions, one = _independent(covariance, centre, centred, sums[1:]), xp.ones((), share.dtype)
    whole = Shrunk(covariance, one, 0 * one)
    probes, held = least_norm_solve(whole, reduced(covariance), directions, job.dtype)
    directions, probes = biorthonormal(directions, probes)
    gain = covariance.gain[None]
    result = Eraser(centre + sums[0], probes * gain, directions / gain)
    if job.narrows(x):
        mean, kept = _rounded_mean(job, *xp.stop_gradient((x, share, result)))
        result, held = result._replace(mean=xp.straight_through(mean, result.mean)), held & kept
    status = xp.where(xp.any(status != 0) | held, status, int(Status.STALLED))
    fields = xp.concatenate([result.mean[None], result.probes, result.directions])
    return fields.ravel(), status if rows.y.ndim > 1 else status[0]


def _rounded_mean(job: Job, x: Array, share: Array, exact: Eraser) -> tuple[Array, Array]:
    """Return a mean in the result's dtype, and whether the rounded eraser keeps its scores.

    Rounding the mean of a far column shifts every score, which the other columns then make up for.
    """
    probes, mean = xp.rounded_to(exact.probes, job.dtype), xp.rounded_to(exact.mean, job.dtype)
    shifts = matmul(probes, exact.mean - mean)
    mean = xp.rounded_to(mean + matmul(shifts, exact.directions), job.dtype)

    def keeps(probe: Array, rounded: Array) -> Array:
        # A shift undoes no erasure, and adds only its square to the mean squared change.
        shift = xp.square(matmul(rounded, exact.mean - mean))
        return keeps_scores(x, share, exact.mean, probe[None], (rounded - probe)[None], shift)

    return mean, xp.all(xp.vmap(keeps)(exact.probes, probes))


def _record(vector: Array, d: int) -> Eraser:
    fields = vector.reshape(-1, d)
    return Eraser(fields[0], fields[1 : 1 + len(fields) // 2], fields[1 + len(fields) // 2 :])


_ERASER = Form(
    _eraser,
    shapes=lambda x, rows: (
        ((1 + 2 * math.prod(rows.y.shape[:-1])) * x.shape[1],),
        rows.y.shape[:-1],
    ),
    record=_record,
    layout=lambda x, rows: PartitionSpec(),
    for_classes="to erase them all y == np.unique(y)[:, None]",
)


def _independent(covariance: Covariance, centre: Array, weights: Array, cross: Array) -> Array:
    """Return rows that span `cross = weights (x − centre)`, with 0 for a redundant concept.

    That is one whose covariance with x the earlier concepts explain, up to rounding.
    """
    x, gain, slack, (k, d) = covariance.x, covariance.gain, covariance.slack, cross.shape
    cross = xp.where(covariance.variances[None] > 0, cross * gain[None], 0)
    summing = dot_rounding(cross, len(x)) * math.sqrt(k) * xp.max(xp.abs(cross), axis=0)
    least = covariance.rounding * xp.sqrt(xp.max(covariance.share)) + summing
    unit = xp.stop_gradient(positive_or_one(slack * xp.sqrt(covariance.variances) + least))

    def is_real(rest: Array) -> Array:
        rest = xp.stop_gradient(rest)
        clear = xp.any(xp.abs(rest[:d]) > 1)

        # The variances overstate the rounding of a combination in which a far row cancels.
        def closely() -> Array:
            fixed, middle, own = xp.stop_gradient((x, centre[None], matmul(rest[d:], weights)))
            sizes = xp.sum_rows(lambda x, r: matmul(r, xp.abs(x - middle)), fixed, xp.abs(own))
            return clear | xp.any(xp.abs(rest[:d]) * unit > slack * sizes * gain + least)

        return xp.only_if(~clear, closely, lambda: clear)

    # The last k entries of a row say which combination of the concepts it is.
    scaled, identity = cross / unit[None], xp.eye(k, dtype=cross.dtype)
    left, right = (xp.concatenate([scaled, a], axis=1) for a in (identity, 0 * identity))
    return biorthonormal(left, right, is_real)[0][:, :d] * (unit / slack)[None]


@direct_or_compiled(lambda eraser, x: joined(leading(x)))
def _erase(eraser: Eraser, x: Array) -> Array:
    mean, probes, directions = eraser
    far = xp.any(norm(probes * mean[None]) > _FAR)

    def erased(x: Array) -> Array:
        points = xp.asarray(x, mean.dtype).reshape(-1, x.shape[-1])
        finite = finite_rows(xp.stop_gradient(points))
        # A NaN in one point must not reach the gradient of the others.
        points = kept_rows(points, finite)
        scores = xp.only_if(
            far,
            lambda: xp.products(probes, points - mean[None]),
            lambda: xp.products(probes, points) - matmul(probes, mean)[:, None],
        )
        change = scores.T * directions if len(probes) == 1 else matmul(scores.T, directions)
        return xp.where(finite[:, None], points - change, xp.nan).reshape(x.shape)

    return xp.blockwise(erased, x, 0, len(probes))
