"""Preconditioned conjugate gradients, for a matrix that is known by its products."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, norm, poison, positive_or_one

# The steps stop once the residual is down to this power of eps.
_ACCURACY = 0.45
# They have failed if the true residual is then above this power of eps.
_FAILURE = 0.25


Preconditioning = Callable[[Array], tuple[Array, Array]]


class Krylov(NamedTuple):
    """An estimate u, its residual r, the next direction, rᵀM⁻¹r, and the steps so far."""

    u: Array
    residual: Array
    direction: Array
    square: Array
    steps: Array


def iterate(
    times: Callable[[Array], Array],
    precondition: Preconditioning,
    g: Array,
    going: Callable[[Krylov, Array], Array],
) -> Krylov:
    """Step towards `times(u) = g` while `going(state, gᵀM⁻¹g)`, or until rounding breaks a step.

    `precondition(r)` returns M⁻¹r and rᵀM⁻¹r.
    """

    def step(loop: tuple[Krylov, Array]) -> tuple[Krylov, Array]:
        state = loop[0]
        curved = times(state.direction)
        t = state.square / xp.sum(state.direction * curved)
        residual = state.residual - t * curved
        newton, square = precondition(residual)
        direction = newton + square / state.square * state.direction
        new = Krylov(state.u + t * state.direction, residual, direction, square, state.steps + 1)
        sound = (t > 0) & (t < xp.inf)
        return xp.select(sound, new, state), sound

    first = Krylov(xp.zeros_like(g), g, *precondition(g), xp.int32(0))
    start = first, xp.array(True)
    return xp.while_loop(lambda loop: loop[1] & going(loop[0], first.square), step, start)[0]


def conjugate_gradients(
    times: Callable[[Array], Array],
    precondition: Preconditioning,
    g: Array,
    most_steps: int,
    checked: bool = True,
    accuracy: float | None = None,
) -> Array:
    """Return the u with `times(u) = g`. If `checked`, it is NaN where the steps don't find it."""
    size, accuracy = norm(g), accuracy or epsilon(g) ** _ACCURACY
    g = g / positive_or_one(size)

    def going(state: Krylov, first: Array) -> Array:
        return (state.square > accuracy**2 * first) & (state.steps < most_steps)

    u = iterate(times, precondition, g, going).u
    if not checked:
        return u * size
    left, first = (precondition(r)[1] for r in (times(u) - g, g))
    return poison(u * size, ~(left <= max(epsilon(g) ** _FAILURE, 10 * accuracy) ** 2 * first))
