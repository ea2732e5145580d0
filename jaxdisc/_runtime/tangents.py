"""Values whose derivatives are not their own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.control_flow import varying_alike


class custom_jvp(jax.custom_jvp):
    """`jax.custom_jvp` for a function that is written against `xp`. NumPy runs it as it is."""

    def __call__(self, *arguments: Any) -> Any:
        return super().__call__(*arguments) if xp.has_derivatives else self.fun(*arguments)


def straight_through(value: Array, like: Array) -> Array:
    """Return `value`, with the derivatives of `like`."""
    return _straight_through(*varying_alike((value, like)))


@jax.custom_jvp
def _straight_through(value: Array, like: Array) -> Array:
    return value


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[1]))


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


def undefined_unless_zero(tangent: Array, bad: Array) -> Array:
    """Return a tangent, or in either mode NaN where `bad`, unless its whole vector is 0."""

    def spoil(_: Any, t: Array) -> Array:
        return jnp.where(bad & jnp.any(t != 0, axis=-1, keepdims=True), jnp.nan, t)

    return lax.custom_linear_solve(lambda t: t, tangent, spoil, symmetric=True)


@jax.custom_jvp
def without_derivative(value: Array, bad: Array) -> Array:
    """Return `value`, whose derivatives are `undefined` if `bad`."""
    return value


without_derivative.defjvp(lambda p, t: (without_derivative(*p), undefined(t[0], p[1])))


@jax.custom_jvp
def kinked(value: Array, flags: Array) -> Array:
    """Return `value`. Flagged entries have NaN derivatives, if their vector has any at all."""
    return value


kinked.defjvp(lambda p, t: (kinked(*p), undefined_unless_zero(t[0], p[1])))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def opaque(message: str, tree: Any) -> Any:
    """Return `tree`. Differentiating through it raises a `TypeError` with the message."""
    return tree


@opaque.defjvp
def _refuse_derivative(message: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(message)
