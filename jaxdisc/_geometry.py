"""Planes against points: scores, sides, distances and projections.

`w: [*P, d]` and `x: [*N, d]` give `[*P, *N]`: every plane against every point.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from jaxdisc._inputs.arguments import (
    as_count,
    as_ord,
    as_parameter,
    as_plane,
    as_points,
    as_scalar,
    as_unrounded,
    float_plane,
    refuse_sparse,
)
from jaxdisc._measure.scores import rescaled, scores, signed_distances
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.door import direct_or_compiled
from jaxdisc._runtime.mesh import joined, leading
from jaxdisc._runtime.numerics import (
    HIGHEST,
    poison,
    same_rank,
    trailing,
)
from jaxdisc._runtime.programs import bounded_jit


def _pairwise(function: Callable[..., Array]) -> Callable[..., Array]:
    """Return the way into a function of a plane and x, whose result leads with `[*P, *N]`."""

    def run(plane: Hyperplane, x: Array, *arrays: Array, **options: Any) -> Array:
        plane = float_plane(plane)

        def of(x: Array) -> Array:
            return function(plane, x, *arrays, **options)

        if any(a.ndim for a in arrays):  # An offset for each point would have to be cut too.
            return of(x)
        return xp.blockwise(of, x, plane.b.ndim, max(plane.b.size, 1))

    run.__name__ = function.__name__
    return direct_or_compiled(lambda plane, x, *_, **__: joined(leading(plane.w), leading(x)))(run)


_planewise = direct_or_compiled(lambda plane: joined(leading(plane.w)))


def _arguments(plane: PlaneLike, x: ArrayLike) -> tuple[Hyperplane, Array]:
    plane = as_plane(plane)
    return plane, as_points(x, plane)


def decision(plane: PlaneLike, x: ArrayLike, *, precision: PrecisionLike = HIGHEST) -> Array:
    """Return `f(x) = w·x + b`. It is a score, and a distance only if `‖w‖ = 1`.

    >>> jd.decision(([3.0, 4.0], -5.0), [3.0, 4.0])
    Array(20., dtype=float32)
    """
    return _decision(*_arguments(plane, x), precision=precision)


_decision = _pairwise(scores)


def side(
    plane: PlaneLike, x: ArrayLike, *, atol: ArrayLike = 0.0, precision: PrecisionLike = HIGHEST
) -> Array:
    """Return +1 on the side that `w` points to, -1 on the other, and 0 within distance `atol`.

    >>> jd.side(([1.0], 0.0), [[-2.0], [0.05], [2.0]], atol=0.1)
    Array([-1.,  0.,  1.], dtype=float32)
    """
    atol = as_scalar("atol", atol, "at least 0", lambda a: a >= 0)
    return _side(*_arguments(plane, x), atol, precision=precision)


@_pairwise
def _side(plane: Hyperplane, x: Array, atol: Array, precision: PrecisionLike) -> Array:
    plane, length = rescaled(plane)
    f = scores(plane, x, precision)
    band = trailing(xp.where(atol == 0, 0, atol.astype(f.dtype) * length), f.ndim)
    return poison(xp.where(xp.abs(f) <= band, 0, xp.sign(f)), ~(band >= 0))


def predict(plane: PlaneLike, x: ArrayLike, *, precision: PrecisionLike = HIGHEST) -> Array:
    """Return whether `f(x) > 0`. A point on the plane is not positive.

    >>> jd.predict(([1.0], -1.0), [[0.0], [1.0], [2.0]])
    Array([False, False,  True], dtype=bool)
    """
    return _predict(*_arguments(plane, x), precision=precision)


@_pairwise
def _predict(plane: Hyperplane, x: Array, precision: PrecisionLike) -> Array:
    return scores(rescaled(plane)[0], x, precision) > 0


def signed_distance(
    plane: PlaneLike, x: ArrayLike, *, ord: float = 2, precision: PrecisionLike = HIGHEST
) -> Array:
    """Return `f(x) / ‖w‖`: the distance, positive on the side that `w` points to.

    `ord` is 1, 2 or inf: the norm that measures the way from x to the plane. `‖w‖` is then in the
    dual norm, so `ord=inf` divides by `Σ|wⱼ|`, and `ord=1` by the largest `|wⱼ|`.

    >>> jd.signed_distance(([1.0, 0.0], -2.0), [0.0, 0.0])
    Array(-2., dtype=float32)
    """
    return _signed_distance(*_arguments(plane, x), ord=as_ord(ord), precision=precision)


_signed_distance = _pairwise(signed_distances)


def distance(
    plane: PlaneLike, x: ArrayLike, *, ord: float = 2, precision: PrecisionLike = HIGHEST
) -> Array:
    """Return the distance from each point to the plane, in the norm `ord`: 1, 2 or inf.

    >>> jd.distance(([3.0, 4.0], -5.0), [3.0, 4.0])
    Array(4., dtype=float32)
    """
    return _distance(*_arguments(plane, x), ord=as_ord(ord), precision=precision)


@_pairwise
def _distance(plane: Hyperplane, x: Array, ord: float, precision: PrecisionLike) -> Array:
    return xp.abs(signed_distances(plane, x, ord, precision))


def project(
    plane: PlaneLike, x: ArrayLike, *, offset: ArrayLike = 0.0, precision: PrecisionLike = HIGHEST
) -> Array:
    """Return the nearest point at signed distance `offset` from the plane, as `[*P, *N, d]`.

    `offset` is a scalar or broadcasts to `[*P, *N]`.

    >>> jd.project(([1.0, 0.0], -2.0), [0.0, 7.0])
    Array([2., 7.], dtype=float32)
    """
    refuse_sparse(x, "project")
    plane, x = _arguments(plane, x)
    offset = as_parameter("offset", offset)
    given, shape = np.shape(offset), plane.w.shape[:-1] + x.shape[:-1]
    pairs = zip(given[::-1], shape[::-1], strict=False)
    if len(given) > len(shape) or any(a not in (1, b) for a, b in pairs):
        raise ValueError(f"offset has shape {given}, which doesn't broadcast to {shape}")
    return _project(plane, x, offset, precision=precision)


@_pairwise
def _project(plane: Hyperplane, x: Array, offset: Array, precision: PrecisionLike) -> Array:
    height, normal, b, x = _heights(plane, x, precision)
    offset = xp.broadcast_to_rank(offset.astype(x.dtype)[..., None], x.ndim)
    p = x - (height - offset) * normal
    # That leaves an error on the scale of x, which still tells where x was. A second step
    # leaves only the rounding of p.
    return p - (xp.row_products(p, normal, precision)[..., None] + b - offset) * normal


def reflect(plane: PlaneLike, x: ArrayLike, *, precision: PrecisionLike = HIGHEST) -> Array:
    """Return the mirror image of each point in the plane, as `[*P, *N, d]`.

    >>> jd.reflect(([1.0, 0.0], -2.0), [0.0, 7.0])
    Array([4., 7.], dtype=float32)
    """
    refuse_sparse(x, "reflect")
    return _reflect(*_arguments(plane, x), precision=precision)


@_pairwise
def _reflect(plane: Hyperplane, x: Array, precision: PrecisionLike) -> Array:
    height, normal, _, x = _heights(plane, x, precision)
    return x - 2 * height * normal


def _heights(plane: Hyperplane, x: Array, precision: PrecisionLike) -> tuple[Array, ...]:
    """Return the signed distances, the unit plane and x, all with the axes of `[*P, *N, d]`."""
    height = signed_distances(plane, x, 2, precision)[..., None]
    normal, b = _unit_plane(plane)
    normal = normal.reshape(b.shape + (1,) * (x.ndim - 1) + x.shape[-1:])
    x = xp.broadcast_to_rank(x.astype(height.dtype, copy=False), height.ndim)
    return height, normal, trailing(b, height.ndim), x


def normalize(plane: PlaneLike) -> Hyperplane:
    """Return the same plane, with the same orientation and `‖w‖ = 1`.

    >>> jd.normalize(([0.0, 4.0], -2.0))
    Hyperplane(w=Array([0., 1.], dtype=float32), b=Array(-0.5, dtype=float32))
    """
    return _normalize(as_plane(plane))


def _unit_plane(plane: Hyperplane) -> Hyperplane:
    (w, b), length = rescaled(float_plane(plane))
    return Hyperplane(w / length[..., None], b / length)


_normalize = _planewise(_unit_plane)


def closest_to_origin(plane: PlaneLike) -> Array:
    """Return the point of the plane nearest to the origin, `-b w / ‖w‖²`.

    >>> jd.closest_to_origin(([0.0, 4.0], -2.0))
    Array([0. , 0.5], dtype=float32)
    """
    return _closest_to_origin(as_plane(plane))


@_planewise
def _closest_to_origin(plane: Hyperplane) -> Array:
    w, b = _unit_plane(plane)
    return -b[..., None] * w


def basis(plane: PlaneLike) -> Array:
    """Return `[*P, d-1, d]` orthonormal rows that span the directions within the plane.

    >>> jd.basis(([2.0, 0.0], 1.0))
    Array([[0., 1.]], dtype=float32)
    """
    return _basis(as_plane(plane))


@_planewise
def _basis(plane: Hyperplane) -> Array:
    # The reflection that swaps the normal with ∓e₀ takes the other axes into the plane.
    # The sign keeps the divisor at 1 or more.
    normal = _unit_plane(plane).w
    first, rest = normal[..., :1], normal[..., 1:]
    sign = xp.where(first < 0, -1, xp.ones_like(first))
    mirror = xp.concatenate([sign, rest / (1 + sign * first)], axis=-1)
    d = normal.shape[-1]
    axes = xp.eye(d - 1, d, k=1, dtype=normal.dtype)
    return xp.subtract(*same_rank((axes, rest[..., :, None] * mirror[..., None, :])))


def augment(x: ArrayLike) -> Array:
    """Return `x̂ = (x, 1)`, so that `f(x) = ŵ·x̂`.

    >>> jd.augment([3, 4])
    Array([3., 4., 1.], dtype=float32)
    """
    refuse_sparse(x, "augment")
    return _augment(None, as_points(x))


@direct_or_compiled(lambda _, x: joined(leading(x)))
def _augment(_: None, x: Array) -> Array:
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(xp.widest_float())
    return xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)], constant_values=1)


def to_augmented(plane: PlaneLike) -> Array:
    """Return `ŵ = (w, b)` as one `[*P, d+1]` array.

    >>> jd.to_augmented(([3.0, 4.0], -5.0))
    Array([ 3.,  4., -5.], dtype=float32)
    """
    return _to_augmented(as_plane(plane))


@_planewise
def _to_augmented(plane: Hyperplane) -> Array:
    w, b = float_plane(plane)
    return xp.concatenate([w, b[..., None]], axis=-1)


def from_augmented(w_hat: ArrayLike) -> Hyperplane:
    """Return the plane of `ŵ = (w, b)`.

    >>> jd.from_augmented([3.0, 4.0, -5.0])
    Hyperplane(w=Array([3., 4.], dtype=float32), b=Array(-5., dtype=float32))
    """
    w_hat = as_unrounded("w_hat", w_hat)
    if w_hat.ndim == 0 or w_hat.shape[-1] < 2:
        raise ValueError(f"w_hat must have shape [..., d+1], d ≥ 1, but has shape {w_hat.shape}")
    return _from_augmented(w_hat)


@direct_or_compiled(lambda w_hat: joined(leading(w_hat)))
def _from_augmented(w_hat: Array) -> Hyperplane:
    return Hyperplane(w_hat[..., :-1], w_hat[..., -1])


def random_plane(key: Array, d: int, *, shape: int | tuple[int, ...] = ()) -> Hyperplane:
    """Return planes through the origin, with `w` uniform on the unit sphere.

    >>> jd.random_plane(jax.random.key(0), 3, shape=(5,)).w.shape
    (5, 3)
    """
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return _random_plane(key, (*(as_count("shape", s) for s in sizes), as_count("d", d, 1)))


@bounded_jit("shape")
def _random_plane(key: Array, shape: tuple[int, ...]) -> Hyperplane:
    w = jax.random.normal(key, shape)
    return _unit_plane(Hyperplane(w, jnp.zeros(shape[:-1], w.dtype)))
