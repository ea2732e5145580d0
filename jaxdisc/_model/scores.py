"""The scores of planes on rows, and how far rounding can move them."""

from jax import Array
from jax.lax import PrecisionLike

from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import HIGHEST, dot_rounding, poison, power_of_two, trailing
from jaxdisc._runtime.products import products


def scores(plane: Hyperplane, x: Array, precision: PrecisionLike = HIGHEST) -> Array:
    """Return f(x) for a plane of floats."""
    f = products(plane.w, x, precision)
    return f + trailing(plane.b, f.ndim)


def rescaled(plane: Hyperplane) -> tuple[Hyperplane, Array]:
    """Return the same plane with `w` of moderate size, and that `w`'s length (NaN for 0).

    The factor is a power of two, so every f(x) keeps its digits and its sign.
    """
    unit = power_of_two(xp.max(xp.abs(plane.w), axis=-1))
    w = plane.w / unit[..., None]
    length = xp.sqrt(xp.sum(w * w, axis=-1))
    return Hyperplane(w, plane.b / unit), poison(length, (length == 0) | xp.isinf(length))


def score_rounding(plane: Hyperplane, x: Array) -> Array:
    """Return the rounding error of `scores`."""
    sizes = xp.products(xp.abs(plane.w), xp.abs(x)) + xp.abs(plane.b)[..., None]
    return dot_rounding(plane.w, x.shape[1]) * sizes
