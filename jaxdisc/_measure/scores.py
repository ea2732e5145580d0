"""The scores of planes on rows, and how far rounding can move them."""

import math

from jax import Array
from jax.lax import PrecisionLike

from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import HIGHEST, dot_rounding, poison, power_of_two, trailing
from jaxdisc._runtime.products import guarded_products
from jaxdisc._runtime.sparse import Sparse

# Unlike abs(w), sign(w) · w has slope 0 at 0.
_DUAL_NORMS = {
    1: lambda w: xp.max(xp.abs(w), axis=-1),
    2: lambda w: xp.sqrt(xp.sum(w * w, axis=-1)),
    math.inf: lambda w: xp.sum(xp.sign(w) * w, axis=-1),
}


def scores(
    plane: Hyperplane, x: Array, precision: PrecisionLike = HIGHEST, signs: Array | None = None
) -> Array:
    """Return f(x) for a plane of floats, or with the rows' `signs` the functional margins."""
    if (f := xp.in_one_product(*plane, x, signs)) is not None:
        return f
    f = xp.products(plane.w, x, precision)
    if isinstance(x, Sparse):  # The zeros that it leaves out would pass on a NaN, in both modes.
        f = f + xp.sum(0 * plane.w, axis=-1, keepdims=True)
    f = f + trailing(plane.b, f.ndim)
    return f if signs is None else f * signs


def guarded_scores(plane: Hyperplane, x: Array, precision: PrecisionLike = HIGHEST) -> Array:
    """Return `scores`, where a NaN in `[n, d]` x spoils its own row but no derivative in `w`."""
    if not xp.has_derivatives:
        return scores(plane, x, precision)
    x = x.astype(plane.w.dtype)
    if not isinstance(x, Sparse):
        return guarded_products(precision, plane.w, x) + plane.b[..., None]
    finite = x.with_values(xp.where(xp.isfinite(x.values), x.values, 0))
    return xp.straight_through(scores(xp.stop_gradient(plane), x), scores(plane, finite))


def rescaled(plane: Hyperplane, ord: float = 2) -> tuple[Hyperplane, Array]:
    """Return the same plane with `w` of moderate size, and that `w`'s length (NaN for 0).

    The factor is a power of two, so every f(x) keeps its digits and its sign. The length is in the
    dual of the norm `ord`, so f(x) over it is a distance in that norm.
    """
    unit = power_of_two(xp.max(xp.abs(plane.w), axis=-1))
    w = xp.divide(plane.w, unit[..., None])
    length = _DUAL_NORMS[ord](w)
    return Hyperplane(w, xp.divide(plane.b, unit)), poison(length, (length == 0) | xp.isinf(length))


def rescaled_together(planes: Hyperplane) -> Hyperplane:
    """Divide `[*P, K]` planes by one power of two, which keeps their scores' range and order."""
    sizes = xp.maximum(xp.max(xp.abs(planes.w), axis=-1), xp.abs(planes.b))
    unit = power_of_two(xp.max(xp.where(xp.isfinite(sizes), sizes, 0), axis=-1, keepdims=True))
    return Hyperplane(xp.divide(planes.w, unit[..., None]), xp.divide(planes.b, unit))


def signed_distances(plane: Hyperplane, x: Array, ord: float, precision: PrecisionLike) -> Array:
    """Return `f(x) / ‖w‖` for a plane of floats."""
    plane, length = rescaled(plane, ord)
    f = scores(plane, x, precision)
    return f / trailing(length, f.ndim)


def score_rounding(plane: Hyperplane, x: Array) -> Array:
    """Return the rounding error of `scores`."""
    sizes = xp.products(xp.abs(plane.w), abs(x)) + xp.abs(plane.b)[..., None]
    return dot_rounding(plane.w, x.shape[1]) * sizes
