"""Arithmetic that stays right at the edges of floating point."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

HIGHEST = lax.Precision.HIGHEST

# TPUs multiply in bfloat16 and GPUs in TF32 unless each product says otherwise.
matmul = functools.partial(jnp.matmul, precision=HIGHEST)


def short_sums(*vectors: Array) -> tuple[Array, ...]:
    """Return the sums of several short vectors of one length.

    On a CPU this compiles to one kernel, where each sum alone would take three.
    """
    zeros = (np.zeros((), vectors[0].dtype),) * len(vectors)
    return lax.reduce(vectors, zeros, lambda a, b: tuple(map(lax.add, a, b)), (0,))


def kept_sum(terms: Array, kept: Array) -> Array:
    """Return the sum of the kept terms.

    On a CPU the mask also keeps the terms in one fused loop. A bare sum would take them over, and
    compute them an operation at a time.
    """
    return jnp.sum(jnp.where(kept, terms, 0))


def float_dtype(*arrays: Any) -> jnp.dtype:
    """Return the dtype to compute in: the widest float given, and at least float32."""
    floats = [a for a in arrays if a is not None and jnp.issubdtype(a.dtype, jnp.floating)]
    sizes = [a.dtype.itemsize for a in floats if not getattr(a, "weak_type", False)]
    if not sizes:
        return jnp.result_type(float)
    return jnp.dtype(jnp.float64 if max(sizes) == 8 else jnp.float32)


def epsilon(like: Array) -> float:
    """Return the spacing of floats at 1, in the dtype of `like`."""
    return float(jnp.finfo(like.dtype).eps)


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
    return jax.tree.map(lambda a: lax.broadcast_to_rank(a, ndim), tree)


def power_of_two(size: Array) -> Array:
    """Return a power of two near `size`, or 1 for 0. Dividing by it rounds nothing."""
    info = jnp.finfo(size.dtype)
    size = lax.stop_gradient(size)
    # The cap keeps the reciprocal a normal number, which no backend flushes to zero.
    size = jnp.where(size >= info.tiny, jnp.minimum(size, 1 / info.tiny), 1)
    bits = lax.bitcast_convert_type(size, jnp.dtype(f"uint{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, size.dtype)


def norm(v: Array) -> Array:
    """Return the length of the last axis, without overflow and with gradient 0 at 0."""
    unit = power_of_two(jnp.max(jnp.abs(v), axis=-1))
    square = jnp.sum(jnp.square(v / unit[..., None]), axis=-1)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square))) * unit


def positive_or_one(a: Array) -> Array:
    """Return `a` as a safe divisor."""
    return jnp.where(a > 0, a, 1)


def poison(value: Array, bad: Array) -> Array:
    """Return `value`, or NaN where `bad`. Multiplying makes the gradient NaN too."""
    value, bad = same_rank((value, bad))
    return value * jnp.where(bad, jnp.nan, jnp.ones((), value.dtype))


def least(values: Array, kept: Array | None = None) -> Array:
    """Return the least kept value on the last axis, with NaN read as -inf.

    On a CPU, `jnp.min` of a long axis can drop a NaN and the true minimum with it.
    """
    return jnp.min(ranked(values, kept), axis=-1)


def ranked(values: Array, kept: Array | None) -> Array:
    """Return `values` with NaN below, and removed rows above, everything else."""
    values = jnp.where(jnp.isnan(values), -jnp.inf, values)
    return values if kept is None else jnp.where(kept, values, jnp.inf)


def barrier(tree: Any) -> Any:
    """Return the arrays as stored numbers, computed once.

    The compiler may otherwise compute a value again for each use, with or without a fused
    multiply-add, and a proof must be about the very numbers that it returns.
    The compiler can't look through a loop, here one that runs only if all is lost to a NaN.
    """
    broken = jnp.isnan(jax.tree.leaves(tree)[0].ravel()[0])

    def spoil(loop: tuple[Array, Any]) -> tuple[Array, Any]:
        return ~loop[0], jax.tree.map(lambda a: a * a, loop[1])

    return lax.while_loop(lambda loop: loop[0], spoil, (broken, tree))[1]


@jax.custom_jvp
def straight_through(value: Array, like: Array) -> Array:
    """Return `value`, with the derivatives of `like`."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))


def undefined(tangent: Array, bad: Array) -> Array:
    """Return a tangent, or NaN if `bad`. In reverse mode a cotangent of 0 stays 0.

    So a result that nothing uses adds nothing to a gradient.
    """
    return lax.custom_linear_solve(
        lambda t: t,
        tangent,
        solve=lambda _, t: jnp.where(bad, jnp.nan, t),
        transpose_solve=lambda _, t: jnp.where(bad & (t != 0), jnp.nan, t),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def opaque(message: str, tree: Any) -> Any:
    """Return `tree`. Differentiating through it raises a `TypeError` with the message."""
    return tree


@opaque.defjvp
def _refuse_derivative(message: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(message)


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """Choose between two pytrees by a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
