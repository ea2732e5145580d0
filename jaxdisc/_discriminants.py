"""Two classical discriminants, which need no iteration: the mean difference, and Fisher's."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdisc._closed_form import as_data_to_factor, direct_or_compiled, prepared, refuse, unless_bad
from jaxdisc._inputs.arguments import as_parameter, batch_shape
from jaxdisc._inputs.data import as_data, shares
from jaxdisc._linalg.coordinates import centre_for_means
from jaxdisc._linalg.covariance import pooled_covariance
from jaxdisc._linalg.least_norm_solve import least_norm_solve
from jaxdisc._linalg.moments import mean_from
from jaxdisc._linalg.pseudo_inverse import Shrunk, reduced, without_null_noise
from jaxdisc._linalg.shrinkage import automatically_shrunk
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import matmul, positive_or_one
from jaxdisc._runtime.programs import HEAVY, MEDIUM
from jaxdisc._status import Status

# A problem's centred rows, their factorisation and their derivatives hold about this many x.
_COPIES = 8


def mean_difference(
    x: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike = None, where: ArrayLike = None
) -> Hyperplane:
    """Return the plane with `w = μ₊ − μ₋` through the midpoint of the class means.

    It assigns a point to the nearer mean, so it depends on the features' units and ignores their
    correlations, which `fisher` allows for. Leading axes of `y`, `sample_weight` and `where` make
    a batch of problems that share `x`. The plane is differentiable in dense `x`.

    Args:
        x: `[n, d]` features, dense or sparse.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        sample_weight: `[*B, n]` weights, which act as repeats. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.

    >>> jd.mean_difference([[0.0, 0.0], [2.0, 0.0], [3.0, 1.0]], [0, 0, 1])
    Hyperplane(w=Array([2., 1.], dtype=float32), b=Array(-4.5, dtype=float32))
    """
    x, rows = as_data(x, y, sample_weight, where)
    plane, status = _mean_difference(x, rows)
    refuse(status, x, rows)
    return plane


def fisher(
    x: ArrayLike,
    y: ArrayLike,
    *,
    shrinkage: ArrayLike = "auto",
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
) -> Hyperplane:
    """Return Fisher's discriminant `w = S⁻¹(μ₊ − μ₋)`, which scores two Gaussians' log odds.

    `S = (1 − a)·Σ + a·(tr Σ / d)·I`, where Σ is the covariance within the classes, and the priors
    are the classes' shares. This is scikit-learn's `LinearDiscriminantAnalysis(solver="lsqr")`.
    If S is singular, w has the least norm, and derivatives hold the rank fixed. A direction counts
    as singular if its spread is only rounding: in float32, under about 1e-5 of its features' own.

    Leading axes of `y`, `sample_weight`, `where` and `shrinkage` make a batch of problems that
    share `x`. The plane is differentiable in `x`. A problem holds a few copies of `x`, and factors
    a square of its short side, which may be up to 16,384.

    Args:
        x: `[n, d]` dense features, scaled or not.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        shrinkage: a in [0, 1], or "auto". That shrinks the average feature as far as the OAS rule
            would shrink the correlations, so that large features don't drown small ones. With few
            rows and very unequal units, standardising the features first still helps.
        sample_weight: `[*B, n]` weights, which act as repeats. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.

    >>> jd.fisher([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], shrinkage=0).w.round(3)
    Array([4.], dtype=float32)
    """
    x, rows = as_data_to_factor("fisher", x, y, sample_weight, where)
    plane, status = _fisher(x, rows, _as_shrinkage(shrinkage, rows))
    refuse(status, x, rows)
    return plane


def _as_shrinkage(shrinkage: ArrayLike, rows: Rows) -> Any:
    """Return checked numbers, or None for "auto"."""
    rule = 'shrinkage must be "auto" or lie in [0, 1]'
    if shrinkage is None or isinstance(shrinkage, str):
        if shrinkage != "auto":
            raise ValueError(f"{rule}, but is {shrinkage!r}")
        return None
    shrinkage = as_parameter("shrinkage", shrinkage)
    batch_shape(rows, shrinkage=shrinkage)
    if not is_hidden(shrinkage):
        values = np.asarray(shrinkage, float)
        if len(bad := values[~((values >= 0) & (values <= 1))]):
            raise ValueError(f"{rule}, but {'holds' if values.ndim else 'is'} {bad[0]:.8g}")
    return shrinkage


def _layout(x: Array, rows: Rows, shrinkage: Array | None = None) -> Any:
    return joined(leading(rows, scalars=shrinkage))


@direct_or_compiled(_layout, MEDIUM)
def _mean_difference(x: Array, rows: Rows) -> tuple[Hyperplane, Array]:
    shape = batch_shape(rows)
    x, positive, weight, status = prepared(x, rows, len(shape))

    def with_weight(weight: Array) -> Callable[[Array], Array]:
        share = shares(weight)[0]
        centre = centre_for_means(x, share > 0)

        def plane(positive: Array) -> Array:
            low, high = (
                mean_from(x, centre, xp.where(group, share, 0)) for group in (~positive, positive)
            )
            return _through(high - low, centre + (high + low) / 2, 0)

        return plane

    nonzeros = xp.current_plan().per_nonzero * (Size.of(x).nonzeros or 0)
    values = _COPIES * x.size, _COPIES * sum(x.shape) + nonzeros
    planes = _map_in_stages(with_weight, weight, positive, shape, values, inner_lanes=True)
    return _result(planes, status)


@direct_or_compiled(_layout, HEAVY)
def _fisher(x: Array, rows: Rows, shrinkage: Array | None) -> tuple[Hyperplane, Array]:
    shape = batch_shape(rows, shrinkage=shrinkage)
    x, positive, weight, status = prepared(x, rows, len(shape))
    status = xp.broadcast_to(status, shape)
    if shrinkage is not None:
        shrinkage = xp.broadcast_to_rank(shrinkage.astype(x.dtype), len(shape))
        valid = (shrinkage >= 0) & (shrinkage <= 1)
        status = xp.where((status == 0) & ~valid, int(Status.BAD_C), status)
        shrinkage = xp.where(valid, shrinkage, 1)

    def with_rows(own: tuple[Array, Array]) -> Callable[[Array | None], Array]:
        positive, (share, total) = own[0], shares(own[1])
        covariance, (centres, shifts, unit) = pooled_covariance(x, share, positive)
        factored = reduced(covariance)
        difference = ((centres[1] - centres[0]) + (shifts[1] - shifts[0])) / unit
        midpoint = (centres[0] + centres[1]) / 2 + (shifts[0] + shifts[1]) / 2
        low, high = (positive_or_one(xp.sum(xp.where(g, share, 0))) for g in (~positive, positive))

        def plane(a: Array | None) -> Array:
            if a is None:
                shrunk = automatically_shrunk(covariance, difference, total)
            else:
                shrunk = Shrunk(covariance, 1 - a, a * covariance.mean_variance)
            w = least_norm_solve(shrunk, factored, difference[None])[0]
            w = without_null_noise(shrunk, factored, difference, w) / unit
            return _through(w, midpoint, xp.log(high) - xp.log(low))

        return plane

    values = _COPIES * x.size, _COPIES * min(x.shape) ** 2 + _COPIES * sum(x.shape)
    planes = _map_in_stages(with_rows, (positive, weight), shrinkage, shape, values)
    return _result(planes, status)


def _map_in_stages(
    prepare: Callable[[Any], Callable[[Any], Array]],
    first: Any,
    second: Any,
    shape: tuple[int, ...],
    values: tuple[int, int],
    inner_lanes: bool = False,
) -> Array:
    """Return `prepare(first)(second)` over a batch, and prepare once for problems that share it.

    Each stage holds so many `values` for a problem. Only with `inner_lanes` can NumPy run the
    second for several problems at once.
    """
    outer = plan.varying_axes(first, len(shape))
    inner = tuple(size for axis, size in enumerate(shape) if axis not in outer)
    in_turn = xp.current_plan().coordinates
    lanes = min(plan.group_size(values[1]), math.prod(inner))
    lanes = lanes if inner_lanes else min(lanes, in_turn)

    def run(operands: tuple[Any, Any]) -> Array:
        finish = prepare(jax.tree.map(lambda a: a[(0,) * len(inner)], operands[0]))
        if operands[1] is None:
            return xp.broadcast_to_rank(finish(None), len(inner) + 1)
        finish = xp.checkpoint(finish) if lanes < math.prod(inner) else finish
        return xp.map_axes(finish, operands[1], inner, range(len(inner)), lanes)

    most = min(plan.group_size(values[0] + lanes * values[1]), in_turn)
    # A gradient would otherwise keep the rows of every group.
    many = math.prod(shape) > most * math.prod(inner)
    return xp.map_axes(xp.checkpoint(run) if many else run, (first, second), shape, outer, most)


def _through(w: Array, point: Array, score: Any) -> Array:
    """Return the augmented vector of the plane that gives a point this score."""
    return xp.concatenate([w, (score - matmul(point, w))[None]])


def _result(augmented: Array, status: Array) -> tuple[Hyperplane, Array]:
    augmented, status = unless_bad(augmented, status)
    return Hyperplane(augmented[..., :-1], augmented[..., -1]), status
