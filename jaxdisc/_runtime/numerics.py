"""Arithmetic that stays right at the edges of floating point."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdisc._runtime.backend import xp

HIGHEST = lax.Precision.HIGHEST


def matmul(a: Array, b: Array) -> Array:
    """Return the product of vectors or matrices, at the full precision of their dtype."""
    return xp.matmul(a, b)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum and exactly what it lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def weighted_mean(values: Array, weight: Array) -> Array:
    """Return the mean of the values that have weight, or 0 if none has."""
    return kept_sum(weight / positive_or_one(xp.sum(weight)) * values, weight > 0)


def kept_sum(terms: Array, kept: Array) -> Array:
    """Return the sum of the kept terms.

    On a CPU the mask also keeps the terms in one fused loop. A bare sum would take them over, and
    compute them an operation at a time.
    """
    return xp.sum(xp.where(kept, terms, 0))


def float_dtype(*arrays: Any) -> jnp.dtype:
    """Return the dtype to compute in: the widest float given, and at least float32.

    None and Python's numbers count for nothing.
    """
    floats = [a for a in arrays if hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jnp.floating)]
    sizes = [a.dtype.itemsize for a in floats if not getattr(a, "weak_type", False)]
    if not sizes:
        return jnp.result_type(float)
    return jnp.dtype(jnp.float64 if max(sizes) == 8 else jnp.float32)


def needs_float64(a: Any) -> bool:
    """Return whether an array's dtype has more digits than float32. Python's numbers have none."""
    if not hasattr(a, "dtype") or getattr(a, "weak_type", False):
        return False
    return a.dtype.itemsize >= 4 and a.dtype != jnp.float32


def given_rounding(x: Any) -> float:
    """Return the eps of x as it was given: float32's for such floats, and otherwise float64's."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
    return float(np.finfo(np.float32 if narrow else np.float64).eps)


def epsilon(like: Array) -> float:
    """Return the spacing of floats at 1, in the dtype of `like`."""
    return float(np.finfo(like.dtype).eps)


def dot_rounding(like: Array, terms: int) -> float:
    """Return the rounding error of a dot product, as a share of the sum of its absolute terms.

    The 1 covers rounding the inputs and the result. Errors of the additions have random signs,
    so they grow with the root of their number.
    """
    return epsilon(like) * (1 + math.sqrt(terms) / 2)


def trailing(a: Array, ndim: int) -> Array:
    """Append axes of length 1 until `a` has `ndim` axes."""
    return a.reshape(a.shape + (1,) * (ndim - a.ndim))


def same_rank(tree: Any) -> Any:
    """Prepend axes of length 1 until all arrays in `tree` have as many axes."""
    ndim = max(a.ndim for a in jax.tree.leaves(tree))
    return jax.tree.map(lambda a: xp.broadcast_to_rank(a, ndim), tree)


def power_of_two(size: Array) -> Array:
    """Return a power of two near `size`, or 1 for 0. `xp.divide` by it rounds nothing."""
    info = xp.finfo(size.dtype)
    size = xp.stop_gradient(size)
    # The cap keeps the reciprocal a normal number, which no backend flushes to zero.
    size = xp.where(size >= info.tiny, xp.minimum(size, 1 / info.tiny), 1)
    return xp.floor_to_power_of_two(size)


def norm(v: Array) -> Array:
    """Return the length of the last axis, without overflow and with gradient 0 at 0."""
    unit = power_of_two(xp.max(xp.abs(v), axis=-1))
    square = xp.sum(xp.square(xp.divide(v, unit[..., None])), axis=-1)
    return xp.where(square == 0, 0, xp.sqrt(xp.where(square == 0, 1, square))) * unit


def positive_or_one(a: Array) -> Array:
    """Return `a` as a safe divisor."""
    return xp.where(a > 0, a, 1)


def poison(value: Array, bad: Array) -> Array:
    """Return `value`, or NaN where `bad`. Multiplying makes the gradient NaN too."""
    value, bad = same_rank((value, bad))
    return value * xp.where(bad, xp.nan, xp.ones((), value.dtype))


def least(values: Array, kept: Array | None = None) -> Array:
    """Return the least kept value on the last axis, with NaN read as -inf.

    Compiled for a CPU, `min` of a long axis can drop a NaN and the true minimum with it.
    """
    quick = xp.min(values if kept is None else xp.where(kept, values, xp.inf), axis=-1)
    return xp.only_if(
        xp.any(xp.isnan(quick)), lambda: xp.min(ranked(values, kept), -1), lambda: quick
    )


def at_greatest(values: Array) -> Array:
    """Flag the first of the greatest values. Indexing it would gather them from other devices."""
    first = xp.argmax(values)
    return xp.arange(len(values), dtype=first.dtype) == first


def ranked(values: Array, kept: Array | None) -> Array:
    """Return `values` with NaN below, and removed rows above, everything else."""
    values = xp.where(xp.isnan(values), -xp.inf, values)
    return values if kept is None else xp.where(kept, values, xp.inf)
