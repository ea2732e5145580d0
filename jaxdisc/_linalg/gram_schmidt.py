"""Gram–Schmidt, which unlike an SVD has derivatives where singular values repeat or vanish."""

from collections.abc import Callable

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul


def biorthonormal(
    left: Array, right: Array, is_real: Callable[[Array], Array] | None = None
) -> tuple[Array, Array]:
    """Combine the rows of two `[k, d]` arrays, in order, so that `left rightᵀ` is the identity.

    A pair of rows becomes 0 if what the earlier ones leave of it has no positive product, or if
    the left remainder fails `is_real`.
    """

    def step(done: tuple[Array, Array], pair: tuple[Array, Array, Array]) -> tuple[tuple, None]:
        (lefts, rights), (place, a, b) = done, pair
        for _ in range(2):  # The second pass removes the rounding of the first.
            a, b = a - matmul(matmul(rights, a), lefts), b - matmul(matmul(lefts, b), rights)
        product = matmul(a, b)
        real = product > 0 if is_real is None else (product > 0) & is_real(a)
        scale = xp.where(real, xp.rsqrt(xp.where(real, product, 1)), 0)
        row = xp.where(places == place, scale, 0)[:, None]
        return (lefts + row * a[None], rights + row * b[None]), None

    places, zeros = xp.arange(len(left), dtype=xp.int32), xp.zeros_like(left)
    return xp.scan(step, (zeros, zeros), (places, left, right))[0]
