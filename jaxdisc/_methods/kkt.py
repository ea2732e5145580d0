"""The linearised optimality conditions of the hinge, on a working set of rows.

    du − Σ dαᵢyᵢzᵢ = −residual,    Σ dαᵢyᵢ = −imbalance,    dαᵢ = weightᵢ (targetᵢ − dmᵢ),

where dmᵢ = yᵢ(zᵢ·du + dc). A weight of 0 holds αᵢ, and a large one holds the row to its target.
Eliminating dα leaves the normal equations, whose matrix is I + Σ weightᵢ zᵢzᵢᵀ.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import inverse_root
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul, positive_or_one

# A solve with the free rows is refined this often.
_REFINEMENTS = 4


class WorkingRows(NamedTuple):
    """Centred rows, of which those that cost 0 are 0 and are ignored."""

    z: Array
    sign: Array
    cost: Array
    fit_intercept: bool


class Point(NamedTuple):
    """A plane, its margins less 1, and multipliers.

    Only changes are ever added to the last two, so they can fall far below the rounding of the
    sums that they stand for.

    Attributes:
        residual: u − Σ αᵢyᵢzᵢ, over all rows of the problem.
        imbalance: Σ αᵢyᵢ likewise, or 0 without an intercept.
    """

    u: Array
    c: Array
    excess: Array
    alpha: Array
    residual: Array
    imbalance: Array


class Step(NamedTuple):
    """A change of the plane, of the margins and of the multipliers."""

    u: Array
    c: Array
    excess: Array
    alpha: Array


class Factor(NamedTuple):
    """The normal equations in the coordinates `z·root = white + mean`, factored by `turn`."""

    white: Array
    mean: Array
    root: Array
    turn: Array
    weight: Array


def unfactored(rows: WorkingRows) -> Factor:
    """Return the factor of no weights."""
    identity = xp.eye(rows.z.shape[1], dtype=rows.z.dtype)
    return Factor(rows.z, xp.zeros_like(rows.z[0]), identity, identity, xp.zeros_like(rows.cost))


def refactor(rows: WorkingRows, last: Factor, weight: Array, active: Array) -> Factor:
    """Return the factor of new weights.

    The matrix grows too stiff to form, but changes little from step to step. So it is formed in
    the coordinates that whitened it last.
    """
    white, mean, root = (matmul(a, last.turn) for a in (last.white, last.mean, last.root))
    if rows.fit_intercept:
        share = weight / positive_or_one(xp.sum(weight))
        for _ in range(2):  # The weights would multiply the rounding of a single pass.
            shift = matmul(share, white)
            white, mean = white - shift[None], mean + shift
    matrix = Design(white, xp.zeros_like(mean)).gram(weight) + matmul(root.T, root)
    return Factor(white, mean, root, inverse_root(matrix, active), weight)


def direction(rows: WorkingRows, factor: Factor, point: Point, target: Array) -> Step:
    """Solve the conditions at a point."""
    white, mean, root, turn, weight = factor
    r, mass = rows.sign * weight * target, xp.sum(weight)
    right = matmul(r, white) - matmul(point.residual, root) - point.imbalance * mean
    v = matmul(turn, matmul(right, turn))
    level = xp.where((mass > 0) & rows.fit_intercept, (xp.sum(r) + point.imbalance) / mass, 0)
    dm = xp.where(rows.cost > 0, rows.sign * (matmul(white, v) + level), 0)
    return Step(matmul(root, v), level - matmul(mean, v), dm, weight * (target - dm))


def moved(rows: WorkingRows, point: Point, step: Step) -> Point:
    """Return the point after a step."""
    r = rows.sign * step.alpha
    return Point(
        u=point.u + step.u,
        c=point.c + step.c,
        excess=point.excess + step.excess,
        alpha=point.alpha + step.alpha,
        residual=point.residual + (step.u - matmul(r, rows.z)),
        imbalance=point.imbalance + (xp.sum(r) if rows.fit_intercept else 0),
    )


def with_multipliers(rows: WorkingRows, point: Point, alpha: Array) -> Point:
    """Return the point with other multipliers."""
    zeros = (xp.zeros_like(a) for a in (point.u, point.c, point.excess))
    step = Step._make([*zeros, alpha - point.alpha])
    return moved(rows, point, step)._replace(alpha=alpha)


def refine(rows: WorkingRows, factor: Factor, point: Point) -> Point:
    """Remove the residuals and the free rows' excess, by iterative refinement."""

    def step(_: Array, point: Point) -> Point:
        return moved(rows, point, direction(rows, factor, point, -point.excess))

    return xp.fori_loop(0, _REFINEMENTS, step, point)
