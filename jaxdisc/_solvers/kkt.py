"""The linearised optimality conditions of the hinge, on dense rows aᵢ = yᵢzᵢ.

    penalty · dθ − Σ dαᵢ aᵢ = residual,    dαᵢ = weightᵢ (targetᵢ − aᵢ·dθ).

A weight of 0 holds αᵢ, and a large one holds the row to its target. Eliminating dα leaves the
normal equations, whose matrix is penalty + Σ weightᵢ aᵢaᵢᵀ. It grows too ill-conditioned to form,
but changes little from step to step. So it is formed in the coordinates that whitened it last, as
in CholeskyQR2, which is as accurate as a QR.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.factor import inverse_root, times_square
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul
from jaxdisc._solvers.design import Dense
from jaxdisc._solvers.problem import Binary, excess_at, pull

# The coordinates are renewed once a pivot has fallen to this power of eps of its diagonal entry.
_STALE = 0.4
# For up to so many values, a compiled program renews them at each step and saves the branch.
_FEW_VALUES = 2**13


class Subproblem(NamedTuple):
    """A hinge on some rows, with the multipliers of all others fixed.

    Attributes:
        held: The Σαyz of those other rows.
        remoteness: |centre|, or `Span.sizes`. A column of x is uncertain by x's eps times this.
        terms: Returns the sizes of the terms in a θ's scores on x, if the rows are in a span.
    """

    problem: Binary
    held: Array
    remoteness: Array
    terms: Callable[[Array], Array] | None = None


class Iterate(NamedTuple):
    """A plane and multipliers, with their e and with the residual Σαyz − penalty · θ."""

    theta: Array
    alpha: Array
    e: Array
    residual: Array


class Step(NamedTuple):
    theta: Array
    alpha: Array
    e: Array


class Coordinates(NamedTuple):
    """A `basis` of planes, and the rows and the penalty's Hessian in it."""

    basis: Array
    white: Dense
    penalty: Array


class Factor(NamedTuple):
    """The normal equations of some weights, whose inverse in the coordinates is `root rootᵀ`."""

    coordinates: Coordinates
    root: Array
    weight: Array
    stale: Array


def iterate_at(rows: Subproblem, theta: Array, alpha: Array) -> Iterate:
    problem = rows.problem
    residual = rows.held + pull(problem, alpha) - problem.penalty * theta
    return Iterate(theta, alpha, excess_at(problem, theta), residual)


def unfactored(problem: Binary) -> Factor:
    """Return a factor of no weights, in the design's own coordinates."""
    identity = xp.eye(len(problem.penalty), dtype=problem.cost.dtype)
    coordinates = Coordinates(identity, problem.design, identity * _diagonal(problem))
    return Factor(coordinates, identity, xp.zeros_like(problem.cost), xp.bool_(False))


def refactored(problem: Binary, last: Factor, weight: Array) -> Factor:
    """Return the factor of new weights."""

    def renewed() -> Coordinates:
        basis = matmul(last.coordinates.basis, last.root)
        white = Dense(matmul(basis.T, problem.design.columns))
        return Coordinates(basis, white, matmul(basis.T * _diagonal(problem), basis))

    if problem.design.columns.size <= _FEW_VALUES:
        coordinates = xp.only_if(last.stale, renewed, lambda: last.coordinates)
    else:
        coordinates = xp.when(last.stale, renewed, last.coordinates)
    matrix = coordinates.white.gram(weight) + coordinates.penalty
    root = inverse_root(matrix)
    stiffest = xp.max(xp.diagonal(matrix) * xp.square(xp.diagonal(root)))
    return Factor(coordinates, root, weight, stiffest > epsilon(root) ** -_STALE)


def direction(problem: Binary, factor: Factor, residual: Array, target: Array) -> Step:
    """Solve the conditions."""
    (basis, white, _), root, weight, _ = factor
    right = white.rmatvec(problem.sign * weight * target) + matmul(residual, basis)
    u = times_square(root, right)
    de = problem.sign * white.matvec(u)
    return Step(matmul(basis, u), weight * (target - de), de)


def _diagonal(problem: Binary) -> Array:
    """Return the penalty. With no intercept, θ's last entry gets one too, which holds it at 0."""
    return problem.penalty if problem.fit_intercept else xp.ones_like(problem.penalty)
