"""Elementary functions that are right to a few roundings on every platform, as proofs assume.

By JAX's page on accuracy, a TPU's float32 `log` and `log1p` may be 4034 ULP off, its reciprocal 198
and its `exp` 116. It also refuses to bitcast float64. Other platforms run the plain functions.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._runtime import target
from jaxdisc._runtime.control_flow import by_platform
from jaxdisc._runtime.tangents import straight_through

_ROOT_2 = math.sqrt(2)
# Within a factor √2 of 1, so many terms of the logarithm's series give all of float32's digits.
_TERMS = 4
# A divisor above this is scaled down, or the correction to its reciprocal would underflow.
_LARGE = 2.0**64


def _mended(plain: Callable[..., Array], on_tpu: Callable[..., Array]) -> Callable[..., Array]:
    """Return `plain`, which a TPU computes by `on_tpu` in float32, with its own derivatives."""

    @jax.jit
    def narrow(*arrays: Array) -> Array:
        value = by_platform(*lax.stop_gradient(arrays), tpu=on_tpu, default=plain)
        return straight_through(value, plain(*arrays))

    def run(*arrays: Any) -> Array:
        if jnp.result_type(*arrays) != jnp.float32 or target.current().platform not in (
            None,
            "tpu",
        ):
            return plain(*arrays)
        return narrow(*(jnp.asarray(a, jnp.float32) for a in arrays))

    return run


def _refined_quotient(a: Array, b: Array) -> Array:
    """Return a / b after a Newton step on 1 / b, which leaves that exact for a power of two."""
    scale = jnp.where(jnp.abs(b) > _LARGE, 1 / _LARGE, jnp.ones_like(b))
    rough = 1 / (b * scale)
    residual = 1 - b * scale * rough
    return jnp.where(jnp.abs(residual) < 1, a * ((rough + rough * residual) * scale), a / b)


def log1p_series(f: Array, terms: int, divide: Callable[..., Array] = jnp.divide) -> Array:
    """Return log(1 + f) = 2 artanh(s), for s = f / (2 + f), from so many terms of its series."""
    s, series = divide(f, 2 + f), jnp.zeros_like(f)
    for k in range(terms, 0, -1):
        series = s * s * (series + 2 / (2 * k + 1))
    return f - s * (f - series)


def _log_near_one(f: Array) -> Array:
    return log1p_series(f, _TERMS, _refined_quotient)


def _log(a: Array) -> Array:
    fraction, exponent = jnp.frexp(a)
    low = fraction < 1 / _ROOT_2
    fraction, exponent = (
        jnp.where(low, 2 * fraction, fraction),
        jnp.where(low, exponent - 1, exponent),
    )
    value = exponent.astype(a.dtype) * math.log(2) + _log_near_one(fraction - 1)
    return jnp.where((a > 0) & jnp.isfinite(a), value, jnp.log(a))


def _log1p(a: Array) -> Array:
    return jnp.where((a > 1 / _ROOT_2 - 1) & (a < _ROOT_2 - 1), _log_near_one(a), _log(1 + a))


exp = _mended(jnp.exp, functools.partial(lax.exp, accuracy=lax.AccuracyMode.HIGHEST))
log = _mended(jnp.log, _log)
log1p = _mended(jnp.log1p, _log1p)
divide = _mended(jnp.divide, _refined_quotient)


def floor_to_power_of_two(a: Array) -> Array:
    """Return the greatest power of two that is at most a positive normal number."""
    if a.dtype != jnp.float64:
        return _without_fraction(a)
    return by_platform(a, cpu=_without_fraction, cuda=_without_fraction, default=_by_bisection)


def _without_fraction(a: Array) -> Array:
    info = jnp.finfo(a.dtype)
    bits = lax.bitcast_convert_type(a, jnp.dtype(f"uint{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, a.dtype)


@jax.jit
def _by_bisection(a: Array) -> Array:
    """Find the exponent a bit at a time, outwards from 1, so that any range of exponents serves."""
    below = above = jnp.ones_like(a)
    for bit in reversed(range(jnp.finfo(a.dtype).nexp - 1)):
        up, down = below * 2.0**2**bit, above * 0.5**2**bit
        below, above = jnp.where(up <= a, up, below), jnp.where(down > a, down, above)
    return jnp.where(a >= 1, below, above * 0.5)
