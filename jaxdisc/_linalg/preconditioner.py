"""Inverse Hessians of `½ penalty ‖u‖² + Σ weightᵢ (zᵢ·u + c)² / 2`, exact or rough."""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import inverse_root, plus_diagonal
from jaxdisc._linalg.sampling import Sample
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one, weighted_mean

# Many directions of wide data have only the penalty's curvature, and dividing by the whole diagonal
# would scatter those. So its fourth root is left in, up to this factor.
_MOST_LEFT = 4.0
# Woodbury's formula cancels, so the diagonal stays above this many eps of the rows' trace.
_LEAST_DIAGONAL = 64


class Root(NamedTuple):
    """The matrix `factor diag(scale²) factorᵀ`. Problems can share the factor, if it is scaled."""

    factor: Array
    scale: Array | None = None

    def times(self, g: Array) -> tuple[Array, Array]:
        """Return the product with g, and the product of that with g."""
        white = matmul(g, self.factor)
        weighted = white if self.scale is None else white * xp.square(self.scale)
        return matmul(self.factor, weighted), matmul(white, weighted)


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


class Preconditioner(NamedTuple):
    """An inverse Hessian, in coordinates where u and the intercept are uncoupled.

    Attributes:
        mean: The weighted mean of the design's rows, at which the intercept is measured.
        inverse: The inverse for u.
        intercept_curvature: Σ weightᵢ, or 1 if that is 0.
    """

    mean: Array
    inverse: Root | Diagonal | Woodbury
    intercept_curvature: Array

    def apply(self, g: Array, g0: Array) -> tuple[Array, Array, Array]:
        """Return H⁻¹(g, g₀) as its parts in u and in c, and its product with (g, g₀)."""
        (du, square), level = self.inverse.times(g - self.mean * g0), g0 / self.intercept_curvature
        return du, level - matmul(self.mean, du), square + g0 * level


def cholesky(
    design: Design,
    weight: Array,
    penalty: Array | float,
    centred: bool,
    active: Array | bool = True,
) -> Preconditioner:
    """Factor the Hessian of these rows. `penalty` is a number or a diagonal.

    A problem of a batch that is not `active` may skip the work, and gets anything.
    """
    about = design.centred(weight) if centred else design
    root = Root(inverse_root(plus_diagonal(about.gram(weight), penalty), active))
    return Preconditioner(about.offset - design.offset, root, positive_or_one(xp.sum(weight)))


def matrix_free(
    design: Design,
    weight: Array,
    penalty: Array | float,
    centred: bool,
    sample: Sample | None = None,
) -> Preconditioner:
    """Approximate the Hessian by its diagonal, and by a `sample` of the rows."""
    total = positive_or_one(xp.sum(weight))
    mean = (design.centred(weight) if centred else design).offset - design.offset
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


class Eigenbasis(NamedTuple):
    """One Hessian for a batch of problems that share a design, whatever their labels and costs.

    A problem's Hessian is I + Σ weightᵢ · S, where S is the rows' covariance under its weights.
    Taking the plain covariance for S leaves one number to each problem. In a basis that makes both
    I and S diagonal, a step of the batch is then only matrix products.

    Attributes:
        basis: In it I is `diag(share)`, and `rows` · S is `diag(1 − share)`.
    """

    basis: Array
    share: Array
    rows: Array

    def fitted(self, design: Design, weight: Array, centred: bool) -> Preconditioner:
        """Return the preconditioner of one problem's weights."""
        total = positive_or_one(xp.sum(weight))
        mean = (design.centred(weight) if centred else design).offset - design.offset
        diagonal = self.share + total / self.rows * (1 - self.share)
        return Preconditioner(mean, Root(self.basis, xp.rsqrt(diagonal)), total)


def eigenbasis(design: Design, kept: Array, centred: bool) -> Eigenbasis:
    """Return the eigenbasis of the kept rows."""
    # Whitening first keeps the small directions of unscaled data, which `eigh` would lose.
    _, (factor, _), rows = cholesky(design, kept.astype(design.z.dtype), 1, centred)
    share, rotation = xp.eigh(matmul(factor.T, factor))
    return Eigenbasis(matmul(factor, rotation), xp.clip(share, epsilon(share), 1), rows)
