"""Inverse Hessians of `½ penalty ‖u‖² + Σ weightᵢ (zᵢ·u + c)² / 2`, exact or nearly so."""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import inverse_root
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one


class Root(NamedTuple):
    """The matrix `factor diag(scale²) factorᵀ`. Problems can share the factor, if it is scaled."""

    factor: Array
    scale: Array | None = None

    def times(self, g: Array) -> tuple[Array, Array]:
        """Return the product with g, and the product of that with g."""
        white = matmul(g, self.factor)
        weighted = white if self.scale is None else white * xp.square(self.scale)
        return matmul(self.factor, weighted), matmul(white, weighted)


class Preconditioner(NamedTuple):
    """An inverse Hessian, in coordinates where u and the intercept are uncoupled.

    Attributes:
        mean: The weighted mean of the design's rows, at which the intercept is measured.
        inverse: The inverse for u, in any form with the `times` of a `Root`.
        intercept_curvature: Σ weightᵢ, or 1 if that is 0.
    """

    mean: Array
    inverse: Any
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
    root = Root(inverse_root(xp.plus_diagonal(about.gram(weight), penalty), active))
    return Preconditioner(about.offset - design.offset, root, positive_or_one(xp.sum(weight)))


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
        mean = design.mean(weight, centred)
        return Preconditioner(mean, self.root(total), total)

    def root(self, total: Array) -> Root:
        """Return the inverse for u, given the sum of a problem's weights."""
        return Root(self.basis, xp.rsqrt(self.share + total / self.rows * (1 - self.share)))


def eigenbasis(hessian: Preconditioner) -> Eigenbasis:
    """Return the eigenbasis of a factored Hessian whose penalty is 1."""
    # Whitening first keeps the small directions of unscaled data, which `eigh` would lose.
    _, (factor, _), rows = hessian
    share, rotation = xp.eigh(matmul(factor.T, factor))
    return Eigenbasis(matmul(factor, rotation), xp.clip(share, epsilon(share), 1), rows)
