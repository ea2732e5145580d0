"""Arithmetic in twice the precision, on numbers that have a main part and a small one."""

from typing import Any

from jax import Array

from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import positive_or_one, power_of_two, two_sum


def split(a: Array, size: Array, parts: int = 3) -> tuple[Array, Array, Array]:
    """Return a coarse part with 1/`parts` of the digits, the rest, and the grid for this `size`."""
    bits = (xp.finfo(a.dtype).nmant + 1) // parts - 1
    grid = power_of_two(size / 2**bits)
    return *on_grid(a, grid), grid


def on_grid(a: Array, grid: Array) -> tuple[Array, Array]:
    """Return the nearest multiples of a power of two, and the rest."""
    grid = xp.maximum(grid, xp.finfo(a.dtype).tiny)
    coarse = xp.round(a * xp.divide(1, grid)) * grid
    return coarse, a - coarse


def add(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, Array]:
    """Add numbers that each have a main part and a small one."""
    total, lost = two_sum(a[0], b[0])
    return total, lost + (a[1] + b[1])


def exact_mean(z: Array, weight: Array) -> Array:
    """Return the weighted mean of the rows, as if they were added in twice the precision.

    A plain sum of many equal terms, as in a one-hot column, rounds the same way every time. That
    bias would make dependent columns look independent.
    """

    def step(total: tuple[Array, Array], z: Array, weight: Array) -> tuple[Any, None]:
        terms = weight[:, None] * xp.pad(z, [(0, 0), (0, 1)], constant_values=1)
        return add(total, xp.compensated_sum(terms, xp.zeros_like(terms))), None

    zero = xp.zeros(z.shape[1] + 1, z.dtype)
    sums = xp.add(*xp.compensated_sum(*xp.sweep_rows(step, (zero, zero), z, weight)[0]))
    return sums[:-1] / positive_or_one(sums[-1])


def product(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the products of entries, each as a main part and a small one."""
    # Dekker's product: halves of the digits multiply without rounding.
    (a, a_rest, _), (b, b_rest, _) = (split(v, xp.abs(v), parts=2) for v in (a, b))
    return add(two_sum(a * b, a * b_rest), two_sum(a_rest * b, a_rest * b_rest))


def score_at(plane: Hyperplane, point: Array) -> Array:
    """Return `f(point)`, where `b` may cancel nearly all of `w·point`."""

    def exact() -> Array:
        main, small = xp.compensated_sum(*product(plane.w, point))
        return (main + plane.b) + small

    return xp.only_if(xp.any(point != 0), exact, lambda: xp.sum(plane.w * point) + plane.b)
