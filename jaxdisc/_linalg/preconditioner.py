"""Inverse Hessians of `½ penalty ‖u‖² + Σ weightᵢ (zᵢ·u + c)² / 2`, exact or nearly so."""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import inverse_root, plus_diagonal
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one


class Preconditioner(NamedTuple):
    """An inverse Hessian, in coordinates where u and the intercept are uncoupled.

    Attributes:
        mean: The weighted mean of the design's rows, at which the intercept is measured.
        factor: `factor factorᵀ` is the inverse for u.
        intercept_curvature: Σ weightᵢ, or 1 if that is 0.
        scale: A factor for each column of `factor`, so that problems can share it. Or None.
    """

    mean: Array
    factor: Array
    intercept_curvature: Array
    scale: Array | None = None

    def apply(self, g: Array, g0: Array) -> tuple[Array, Array, Array]:
        """Return H⁻¹(g, g₀) as its parts in u and in c, and its product with (g, g₀)."""
        white = matmul(g - self.mean * g0, self.factor)
        weighted = white if self.scale is None else white * xp.square(self.scale)
        du, level = matmul(self.factor, weighted), g0 / self.intercept_curvature
        return du, level - matmul(self.mean, du), matmul(white, weighted) + g0 * level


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
    factor = inverse_root(plus_diagonal(about.gram(weight), penalty), active)
    return Preconditioner(about.offset - design.offset, factor, positive_or_one(xp.sum(weight)))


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
        return Preconditioner(mean, self.basis, total, xp.rsqrt(diagonal))


def eigenbasis(design: Design, kept: Array, centred: bool) -> Eigenbasis:
    """Return the eigenbasis of the kept rows."""
    # Whitening first keeps the small directions of unscaled data, which `eigh` would lose.
    _, factor, rows, _ = cholesky(design, kept.astype(design.z.dtype), 1, centred)
    share, rotation = xp.eigh(matmul(factor.T, factor))
    return Eigenbasis(matmul(factor, rotation), xp.clip(share, epsilon(share), 1), rows)
