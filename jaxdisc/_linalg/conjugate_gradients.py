"""Preconditioned conjugate gradients, for a matrix that is known by its products."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, poison, positive_or_one

# The steps stop once the residual is down to this power of eps.
_ACCURACY = 0.45
# They have failed if the true residual is then above this power of eps.
_FAILURE = 0.25


class _State(NamedTuple):
    u: Array
    residual: Array
    direction: Array
    square: Array
    steps: Array


def conjugate_gradients(
    times: Callable[[Array], Array],
    precondition: Callable[[Array], tuple[Array, Array]],
    g: Array,
    most_steps: int,
    checked: bool = True,
) -> Array:
    """Return the u with `times(u) = g`, or if it is `checked`, NaN where the steps don't find it.

    `precondition(r)` returns M⁻¹r and rᵀM⁻¹r, in which norm the residual is measured.
    """
    size, eps = norm(g), epsilon(g)
    g = g / positive_or_one(size)

    def going(state: _State) -> Array:
        return (state.square > eps ** (2 * _ACCURACY) * first.square) & (state.steps < most_steps)

    def step(state: _State) -> _State:
        curved = times(state.direction)
        t = state.square / matmul(state.direction, curved)
        residual = state.residual - t * curved
        newton, square = precondition(residual)
        direction = newton + square / state.square * state.direction
        return _State(state.u + t * state.direction, residual, direction, square, state.steps + 1)

    first = _State(xp.zeros_like(g), g, *precondition(g), xp.int32(0))
    u = xp.while_loop(going, step, first).u
    if not checked:
        return u * size
    return poison(
        u * size, ~(precondition(times(u) - g)[1] <= eps ** (2 * _FAILURE) * first.square)
    )
