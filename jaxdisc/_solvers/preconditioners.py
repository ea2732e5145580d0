"""Inverses of the Hessian `diag(penalty) + Zᵀ diag(weight) Z`, exact or nearly so.

Each has `solve(r)`, and two fields that say how the intercept couples with w: `total`, which is
`[1]` and holds Σ weightᵢ, and `mean`, the weighted mean of Z's rows. A softmax has K of each.
`Diagonal` and `Woodbury` lack them, since they serve only within a `Centred`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.conjugate_gradients import conjugate_gradients
from jaxdisc._linalg.factor import inverse_root
from jaxdisc._linalg.sampling import sample_places
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one, weighted_mean
from jaxdisc._solvers.design import Dense, Turned
from jaxdisc._solvers.problem import Binary, Point, Problem, hessian_product

# Damped Jacobi: M⁻¹ = min(D^¼, this) / D. Plain 1 / D would spread the cluster of eigenvalues at 1
# that wide data has.
_MOST_LEFT = 4.0
# Woodbury's formula cancels, so its diagonal stays above this power of eps times the rows' own.
_LEAST_DIAGONAL = 0.9
# A linear solve gives up after this many steps.
_LINEAR_STEPS = 2000


class Cholesky(NamedTuple):
    """The matrix `root rootᵀ`, on all the entries of θ."""

    mean: Array
    total: Array
    root: Array

    def solve(self, r: Array) -> Array:
        return matmul(matmul(r.ravel(), self.root), self.root.T).reshape(r.shape)


class Classwise(NamedTuple):
    """A preconditioner for each class of a softmax, with the classes on its arrays' first axis."""

    mean: Array
    total: Array
    blocks: Any

    def solve(self, r: Array) -> Array:
        return xp.per_class(lambda _, block, r: block.solve(r), None, self.blocks, r)


class Centred(NamedTuple):
    """Elimination of the intercept, and an `inverse` for the rest: the Hessian about the mean."""

    mean: Array
    total: Array
    inverse: Any

    def solve(self, r: Array) -> Array:
        mean, imbalance = self.mean[..., :-1], r[..., -1:]
        dw = self.inverse.solve(r[..., :-1] - mean * imbalance)
        dc = imbalance / self.total - xp.sum(mean * dw, axis=-1)[..., None]
        return xp.concatenate([dw, dc], axis=-1)


class Diagonal(NamedTuple):
    """The matrix `diag(entries)`, in an optional `basis`."""

    entries: Array
    basis: Array | None = None

    def solve(self, r: Array) -> Array:
        if self.basis is None:
            return self.entries * r
        return matmul(self.entries * matmul(r, self.basis), self.basis.T)


class Woodbury(NamedTuple):
    """The inverse of `(I + rowsᵀ rows) / scale²`, where `root rootᵀ` inverts `I + rows rowsᵀ`."""

    scale: Array
    rows: Array
    root: Array

    def solve(self, r: Array) -> Array:
        # The formula cancels, which a second pass of iterative refinement makes up for.
        step, dual = self.scale * r, xp.zeros((), r.dtype)
        for _ in range(2):
            change = matmul(matmul(xp.products(step, self.rows) - dual, self.root), self.root.T)
            step, dual = step - matmul(change, self.rows), dual + change
        return self.scale * step


class Sample(NamedTuple):
    """Rows, weights with which their sums estimate those of all rows, and their chances."""

    rows: Dense
    weight: Array
    chance: Array | None = None


class Draw(NamedTuple):
    """How a Hessian samples its rows: their `leverage`, and a `number` that picks the sample."""

    leverage: Any
    number: Array


def sample(design: Any, weight: Array, count: int, draw: Draw) -> Sample:
    """Return about so many rows, drawn by their weight and their leverage."""
    places, *rest = sample_places(weight, 1 + draw.leverage, count, draw.number)
    return Sample(design.rows(places), *rest)


def cholesky(design: Any, weight: Array, penalty: Array) -> Cholesky:
    """Factor the Hessian of these rows."""
    gram = design.gram(weight)
    return Cholesky(*_moments(gram[-1]), inverse_root(xp.plus_diagonal(gram, penalty)))


def refactored(problem: Binary, point: Point, first: Cholesky) -> Cholesky:
    """Factor the Hessian again in the coordinates of a first factor, as accurately as a QR."""
    gram = Turned(problem.design, first.root).gram(point.hessian)
    root = inverse_root(gram + matmul(first.root.T * problem.penalty, first.root))
    return first._replace(root=matmul(first.root, root))


def whole_hessian(problem: Problem, point: Point) -> Cholesky:
    """Factor the Hessian. That of a softmax has the blocks Σ cost qₖ ([k = l] − qₗ) z zᵀ."""
    if isinstance(problem, Binary):
        return cholesky(problem.design, point.hessian, problem.penalty)
    z, q = problem.design.rows(None).columns, problem.curved(point)
    classes, width, size = len(q), len(z), len(q) * len(z)
    root = ((q * xp.sqrt(problem.cost))[:, None] * z).reshape(size, -1)
    same = xp.eye(classes, dtype=q.dtype)[:, None, :, None]
    pairs = matmul(root, root.T).reshape(classes, width, classes, width) * (1 - same)
    # Each block of the diagonal is minus the sum of the others in its row.
    own = xp.sum(pairs, axis=2)
    gram = (same * own[:, :, None] - pairs).reshape(size, size)
    penalty = xp.concatenate([problem.penalty] * classes)
    return Cholesky(*_moments(own[:, -1]), inverse_root(xp.plus_diagonal(gram, penalty)))


def diagonal(design: Any, weight: Array, penalty: Array) -> Centred:
    """Approximate the Hessian by its diagonal."""
    mean, total = _moments(design.rmatvec(weight))
    entries = positive_or_one(penalty[:-1] + _variances(design, weight, mean, total))
    left = xp.fmin(xp.sqrt(xp.sqrt(entries / penalty[:-1])), _MOST_LEFT)
    return Centred(mean, total, Diagonal(left / entries))


def nystrom(design: Any, weight: Array, penalty: Array, sample: Sample) -> Centred:
    """Approximate the Hessian by a sample of rows and a diagonal for the rest.

    With all the rows it is exact, and the way to invert the Hessian of wide data.
    """
    mean, total = _moments(design.rmatvec(weight))
    rows = xp.sqrt(sample.weight)[:, None] * (sample.rows.columns.T - mean)[:, :-1]
    missed = epsilon(rows) ** _LEAST_DIAGONAL
    if sample.chance is None:
        squares = xp.sum(rows * rows, axis=0)
    else:
        squares, half = _variances(design, weight, mean, total), -(-len(rows) // 2)
        unseen = _missed(
            rows[:half] * xp.rsqrt(positive_or_one(penalty[:-1] + squares)), sample.chance[:half]
        )
        missed = xp.maximum(unseen, missed)
    scale = xp.rsqrt(positive_or_one(penalty[:-1] + missed * squares))
    rows = rows * scale
    root = inverse_root(xp.plus_diagonal(matmul(rows, rows.T), 1))
    return Centred(mean, total, Woodbury(scale, rows, root))


class Eigenbasis(NamedTuple):
    """One Hessian for all the problems or classes that share a design, for a penalty of 1.

    Each one's Hessian about its mean is I + Σ weightᵢ · S, where S is the rows' covariance under
    its weights. Taking one S for all leaves one number to each. In a basis that makes both I and S
    diagonal, a step of the whole batch is then only matrix products.

    Attributes:
        basis: In it I is `diag(share)`, and `total` · S is `diag(1 − share)`.
    """

    basis: Array
    share: Array
    total: Array

    @classmethod
    def of(cls, design: Any, weight: Array) -> "Eigenbasis":
        mean, total = _moments(design.rmatvec(weight))
        gram = design.gram(weight)
        scatter = (gram - total * mean[:, None] * mean)[:-1, :-1]
        # Whitening first keeps the small directions of unscaled data, which `eigh` would lose.
        root = inverse_root(xp.plus_diagonal(scatter, 1))
        share, rotation = xp.eigh(matmul(root.T, root))
        total = positive_or_one(xp.sum(weight))
        return cls(matmul(root, rotation), xp.clip(share, epsilon(share) ** 2, 1), total)

    def fitted(self, design: Any, weight: Array) -> Centred:
        """Return the preconditioner for these weights."""
        growth = xp.sum(weight, axis=-1)[..., None] / self.total
        entries = 1 / (self.share + growth * (1 - self.share))
        return Centred(*_moments(design.rmatvec(weight)), Diagonal(entries, self.basis))


def about_own_means(shared: Centred, design: Any, weight: Array) -> Centred:
    """Return one inverse for all the classes, each of which keeps its own intercept."""
    return Centred(*_moments(design.rmatvec(weight)), shared.inverse)


def solve_hessian(
    problem: Problem,
    point: Point,
    inverse: Callable[[Array], Array],
    r: Array,
    accuracy: float,
    free: Array | bool = True,
) -> Array:
    """Return H⁻¹r by conjugate gradients, or NaN if they don't reach about this `accuracy`.

    H is the Hessian of the `free` entries. r and the preconditioner `inverse` are 0 on the others.
    """

    def times(v: Array) -> Array:
        return (free * hessian_product(problem, point, v.reshape(r.shape))).ravel()

    def precondition(v: Array) -> tuple[Array, Array]:
        step = problem.centred(inverse(v.reshape(r.shape))).ravel()
        return step, xp.vdot(v, step)

    # The planes of a softmax always sum to 0, so what its classes share of r has no effect.
    right = problem.centred(r).ravel()
    found = conjugate_gradients(times, precondition, right, _LINEAR_STEPS, accuracy=accuracy)
    return found.reshape(r.shape)


def _moments(sums: Array) -> tuple[Array, Array]:
    """Return `mean` and `total`, given Zᵀ weight. With no intercept nothing is centred."""
    total = positive_or_one(sums[..., -1:])
    return sums * ((sums[..., -1:] > 0) / total), total


def _variances(design: Any, weight: Array, mean: Array, total: Array) -> Array:
    """Return the diagonal of the rows' scatter about their mean, without the intercept's entry."""
    squares = design.squares(weight)
    return xp.maximum(squares - total * mean * mean, epsilon(total) ** 0.5 * squares)[..., :-1]


def _missed(rows: Array, chance: Array) -> Array:
    """Estimate the curvature outside a sample's span: the mean pivot of its later half."""
    # A Cholesky pivot is the part of a row that the rows before it don't span.
    gram = matmul(rows, rows.T)
    pivots = xp.diagonal(inverse_root(gram)) ** -2
    late = (xp.arange(len(rows)) >= len(rows) // 2) & (xp.diagonal(gram) > 0)
    return weighted_mean(pivots * (1 - chance), late.astype(rows.dtype))
