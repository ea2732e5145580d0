"""The least-norm solution of `S w = v`, with derivatives that pass through no factorisation."""

from typing import Any

from jax import Array, lax

from jaxdisc._linalg.pseudo_inverse import Reduced, Shrunk, pseudo_inverse
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.control_flow import varying_alike


def least_norm_solve(shrunk: Shrunk, rows: Reduced, v: Array) -> Array:
    """Return S⁺v for each row of `v: [k, d]`. Derivatives hold the rank of S fixed."""
    inverse = pseudo_inverse(shrunk, rows)
    if not xp.has_derivatives:
        return inverse.refined(shrunk, v)
    shrunk, inverse, v, zero = varying_alike((shrunk, inverse, v, xp.zeros_like(v)))

    # w = S⁺v if the residual s lies in the null space of S, and w in its range:
    #     S s = 0,    S w + s = v,    S t + w = 0.
    # That is one symmetric linear system, so implicit differentiation gives Golub and Pereyra's
    # formula, and derivatives of any order.
    def system(unknowns: tuple[Array, ...]) -> tuple[Array, ...]:
        t, w, s = unknowns
        return shrunk.times(s), shrunk.times(w) + s, shrunk.times(t) + w

    def solve(_: Any, sides: tuple[Array, ...]) -> tuple[Array, ...]:
        p, q, r = sides
        s = inverse.times(p)
        w = inverse.refined(shrunk, q - s) + inverse.null_part(r)
        # Only a null space makes t matter, and it could overflow.
        t = inverse.times(xp.where(inverse.is_singular, r - w, 0))
        return t, w, s + inverse.null_part(q)

    return lax.custom_linear_solve(system, (zero, v, zero), solve, symmetric=True)[1]
