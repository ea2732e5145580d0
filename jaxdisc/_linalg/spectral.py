"""Functions of a small symmetric matrix, with derivatives that pass through no factorisation."""

from typing import Any

from jax import Array

from jaxdisc._linalg.factor import inverse_root
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul
from jaxdisc._runtime.tangents import custom_jvp

# Eigenvalues tie if they differ by under this power of eps of the greatest.
_TIE = 2 / 3


@custom_jvp
def eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues, greatest first, and the eigenvectors as columns.

    Those of values that tie don't turn into each other, so they spoil no other's derivative.
    """
    values, vectors = xp.eigh(matrix)
    return values[::-1], vectors[:, ::-1]


@eigenpairs.defjvp
def _eigenpairs_jvp(primals: Any, tangents: Any) -> Any:
    values, vectors = eigenpairs(*primals)
    change = matmul(vectors.T, matmul(tangents[0], vectors))
    gaps = values[None] - values[:, None]
    tied = ties(gaps, values)
    turn = change * xp.where(tied, 0, 1 / xp.where(tied, 1, gaps))
    return (values, vectors), (xp.diagonal(change), matmul(vectors, turn))


def ties(gaps: Array, values: Array) -> Array:
    """Flag the gaps that are only the rounding of these eigenvalues."""
    return xp.abs(gaps) <= epsilon(values) ** _TIE * values[0]


@custom_jvp
def inverse(matrix: Array) -> Array:
    """Return the inverse of a positive definite matrix."""
    root = inverse_root(matrix)
    return matmul(root, root.T)


@inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    found = inverse(*primals)
    return found, -matmul(found, matmul(tangents[0], found))
