"""The least-norm solution of `S w = v`, with derivatives that pass through no factorisation."""

from typing import Any

from jax import Array, lax

from jaxdisc._linalg.pseudo_inverse import PseudoInverse, Reduced, Shrunk, pseudo_inverse
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, norm

# A solution is lost if the rounding of the arithmetic may move its scores by this share.
_LOST = 1e-2


def least_norm_solve(shrunk: Shrunk, rows: Reduced, v: Array, dtype: Any) -> tuple[Array, Array]:
    """Return S⁺v for each row of `v: [k, d]`, and whether the arithmetic could resolve it.

    If S has a ridge, v must be the difference of the groups' means. The result will be rounded to
    `dtype`. Derivatives hold the rank of S fixed.
    """
    inverse = pseudo_inverse(shrunk, rows, v, dtype)

    def times(v: Array) -> Array:
        return inverse.refined(shrunk, v) if dtype == v.dtype else inverse.times(v)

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
        w = times(q - s) + inverse.null_part(r)
        # Only a null space makes t matter, and it could overflow.
        t = inverse.times(xp.where(inverse.is_singular, r - w, 0))
        return t, w, s + inverse.null_part(q)

    v, zero = _cleaned(inverse, v), xp.zeros_like(v)
    if xp.has_derivatives:
        w = lax.custom_linear_solve(system, (zero, v, zero), solve, symmetric=True)[1]
    else:
        w = times(v)
    w = _cleaned(inverse, w)
    return w, _is_resolved(*xp.stop_gradient((shrunk, v, w)))


def _cleaned(inverse: PseudoInverse, v: Array) -> Array:
    """Return v without its part outside the range of Σ, if a ridge would magnify mere rounding."""
    fixed, needed = xp.stop_gradient(v), inverse.holds_means & (inverse.ridge > 0)
    return xp.straight_through(xp.when(needed, lambda: fixed - inverse.parts(fixed)[1], fixed), v)


def _is_resolved(shrunk: Shrunk, v: Array, w: Array) -> Array:
    """Compare the rounding of the terms of w's scores with their spread, `√(wᵀSw)`."""
    terms = norm(w * xp.sqrt(shrunk.keep * shrunk.covariance.variances)[None])
    return xp.all(epsilon(w) * terms <= _LOST * xp.sqrt(xp.abs(xp.sum(w * v, axis=1)) + epsilon(w)))
