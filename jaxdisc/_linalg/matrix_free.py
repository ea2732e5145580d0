"""Rough inverse Hessians that take no square of the design's short side."""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import inverse_root
from jaxdisc._linalg.preconditioner import Preconditioner, Root
from jaxdisc._linalg.sampling import Sample
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one, weighted_mean

# Many directions of wide data have only the penalty's curvature, and dividing by the whole diagonal
# would scatter those. So its fourth root is left in, up to this factor.
_MOST_LEFT = 4.0
# Woodbury's formula cancels, so the diagonal stays above this many eps of the rows' trace.
_LEAST_DIAGONAL = 64


class Diagonal(NamedTuple):
    """The matrix `diag(entries)`."""

    entries: Array

    def times(self, g: Array) -> tuple[Array, Array]:
        du = self.entries * g
        return du, matmul(g, du)


class Woodbury(NamedTuple):
    """The inverse of `(I + rowsᵀ rows) / scale²`, given that of `I + rows rowsᵀ`."""

    scale: Array
    rows: Array
    inner: Root

    def times(self, g: Array) -> tuple[Array, Array]:
        g = self.scale * g
        left = g - matmul(self.inner.times(matmul(self.rows, g))[0], self.rows)
        return self.scale * left, matmul(g, left)


def matrix_free(
    design: Design,
    weight: Array,
    penalty: Array | float,
    centred: bool,
    sample: Sample | None = None,
) -> Preconditioner:
    """Approximate the Hessian by its diagonal, and by a `sample` of the rows."""
    total = positive_or_one(xp.sum(weight))
    mean = design.mean(weight, centred)
    squares = design.squares(weight)
    squares = xp.maximum(squares - total * mean * mean, epsilon(total) ** 0.5 * squares)
    if sample is None:
        diagonal = positive_or_one(penalty + squares)
        left = xp.fmin(xp.sqrt(xp.sqrt(diagonal / penalty)), _MOST_LEFT)
        return Preconditioner(mean, Diagonal(left / diagonal), total)
    rows = xp.sqrt(sample.weight)[:, None] * (sample.z - (design.offset + mean)[None])
    scale = xp.rsqrt(positive_or_one(penalty + squares))
    half = -(-len(rows) // 2)
    missed = _missed(rows[:half] * scale[None], sample.chance[:half])
    scale = xp.rsqrt(positive_or_one(penalty + missed * squares))
    rows = rows * scale[None]
    gram = matmul(rows, rows.T)
    ridge = xp.maximum(_LEAST_DIAGONAL * epsilon(gram) * xp.sum(xp.diagonal(gram)), 1)
    inner = Root(inverse_root(gram + ridge * xp.eye(len(gram), dtype=gram.dtype)))
    return Preconditioner(mean, Woodbury(scale * xp.rsqrt(ridge), rows, inner), total)


def _missed(rows: Array, chance: Array) -> Array:
    """Return the curvature of the directions that a sample of this size only begins to see."""
    # A Cholesky pivot is the part of a row that the rows before it don't span.
    gram = matmul(rows, rows.T)
    pivots = xp.diagonal(inverse_root(gram)) ** -2
    late = (xp.arange(len(rows)) >= len(rows) // 2) & (xp.diagonal(gram) > 0)
    return xp.maximum(weighted_mean(pivots * (1 - chance), late.astype(rows.dtype)), epsilon(gram))
