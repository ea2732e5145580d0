"""One problem, `½ penalty ‖u‖² + Σ costᵢ φ(yᵢ (zᵢ·u + c))`, and the coordinates to solve it in."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import central_point
from jaxdisc._linalg.design import Design, MatrixFree
from jaxdisc._linalg.double_word import score_at
from jaxdisc._linalg.row_space import RowSpace, by_gram, by_householder
from jaxdisc._model.curve import Curve
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size, gram_pays
from jaxdisc._runtime.numerics import kept_sum, matmul

_FACTORED_STEPS, _MATRIX_FREE_STEPS = 200, 2000


def linear_solve_steps(size: Size) -> int:
    """Return the most steps of a linear solve. They are few with a factor of the whole Hessian."""
    return _FACTORED_STEPS if size.factored and size.classes == 1 else _MATRIX_FREE_STEPS


def inner(a: Array, b: Array) -> Array:
    """Return the sum of the products of entries."""
    return a * b if a.ndim == 0 else matmul(a.ravel(), b.ravel())


class Problem(NamedTuple):
    """Finite rows, labels as ±1, and `cost = C·s` for each row, which is 0 if it is removed."""

    design: Design
    sign: Array
    cost: Array
    curve: Curve
    fit_intercept: bool
    penalty: float = 1.0

    @property
    def size(self) -> Size:
        return self.design.size

    @property
    def kink(self) -> float:
        return self.curve.kink

    @property
    def is_rounded_hinge(self) -> bool:
        return self.curve.loss.softness is not None

    def zero(self) -> tuple[Array, Array]:
        """Return the zero plane."""
        u = xp.zeros_like(self.design.offset)
        return u, u[0]

    def margins(self, u: Array, c: Array) -> Array:
        """Return the margins of a plane whose score at the design's centre is c."""
        return xp.where(self.cost > 0, self.sign * self.design.matvec(u, c), 0)

    def signed(self, a: Array) -> Array:
        """Return the weights of the rows for these multipliers, or the margins for these scores."""
        return self.sign * a

    def sums(self, alpha: Array) -> tuple[Array, Array]:
        """Return Σ αᵢyᵢzᵢ and Σ αᵢyᵢ, which is 0 without an intercept: the adjoint of `margins`."""
        r = self.sign * alpha
        return self.design.rmatvec(r), xp.sum(r) if self.fit_intercept else xp.zeros_like(r[0])

    def total(self, terms: Array) -> Array:
        """Return the sum over the kept rows."""
        return kept_sum(terms, self.cost > 0)

    def losses(self, e: Array) -> Array:
        """Return each row's loss without its cost, given e = m − kink."""
        return self.curve.value(e)

    def loss(self, e: Array) -> Array:
        """Return the loss term of the objective."""
        return self.total(self.cost * self.curve.value(e))

    def multipliers(self, e: Array) -> Array:
        """Return minus the gradient of the loss term."""
        return self.cost * self.curve.slope(e)

    def curvature(self, e: Array) -> Array:
        """Return the diagonal of the loss term's Hessian."""
        return self.cost * self.curve.curvature(e)

    def tangent(self, e: Array) -> Callable[[Array], Array]:
        """Return the product with that Hessian."""
        weight = self.curvature(e)
        return lambda de: weight * de

    def sensitivity(self, e: Array, alpha: Array) -> Array:
        """Return how far the multipliers move if they and e are off by a share of 1."""
        return xp.abs(alpha) + self.curvature(e) * xp.abs(e)

    def is_feasible(self, alpha: Array) -> Array:
        """Return which multipliers are within their upper bounds."""
        return alpha <= self.cost * self.curve.loss.dual_limit

    # `Softmax` documents these. For one plane they have nothing to do.

    def centred(self, a: Array) -> Array:
        return a

    def leads(self, m: Array) -> Array:
        return m

    def from_rivals(self, weight: Array) -> Array:
        return weight

    def conserved(self, alpha: Array, low: Array) -> tuple[Array, Array]:
        return alpha, low

    def shown(self, plane: Hyperplane, alpha: Array) -> tuple[Hyperplane, Array]:
        return plane, alpha

    def locate(self, plane: Hyperplane) -> tuple[Array, Array]:
        """Return w, and the score at the design's centre."""
        return plane.w, score_at(plane, self.design.offset) * int(self.fit_intercept)

    def plane(self, w: Array, c: Array) -> Hyperplane:
        """Return the plane whose score at the design's centre is c."""
        return Hyperplane(w, -score_at(Hyperplane(w, -c), self.design.offset))


class Data(NamedTuple):
    """The caller's rows about a central point, and the solver's: those in a `basis`, if any.

    `kept` flags the rows that any problem uses, or is None for all.
    """

    original: Design
    reduced: Design
    basis: RowSpace | None
    kept: Array | None

    def lift(self, u: Array) -> Array:
        """Return a direction of the solver's as one of the caller's."""
        return u if self.basis is None else self.basis.lift(u)

    def project(self, w: Array) -> Array:
        """Return a direction of the caller's as one of the solver's."""
        return w if self.basis is None else self.basis.project(w)

    def project_near(self, w: Array, u: Array) -> Array:
        """Return `project(w)`, given a u near it, so that only their difference has an error."""
        return self.project(w) if self._orthonormal else u + self.project(w - self.lift(u))

    @property
    def _orthonormal(self) -> bool:
        return self.basis is None or self.basis.turn is None

    def factored(self, fit_intercept: bool, *, exact: bool = False) -> "Data":
        """Return the data in the form for factoring, if there is room, and if `exact` by a QR."""
        x = self.original.z
        ready = self.original.size.factored and (self._orthonormal or not exact)
        return (
            self
            if ready or not Size.of(x).factored
            else prepare(x, self.kept, fit_intercept, exact=exact)
        )


def prepare(
    x: Array,
    kept: Array | None,
    fit_intercept: bool,
    *,
    matrix_free: bool = False,
    exact: bool = False,
) -> Data:
    """Return the data of all problems that keep only these rows. Only wide data is copied."""
    size, mask = Size.of(x), xp.ones(len(x), bool) if kept is None else kept
    matrix_free = matrix_free or not size.factored
    if matrix_free or size.d <= size.n:
        design = (MatrixFree if matrix_free else Design)(x, central_point(x, kept, fit_intercept))
        return Data(design, design, None, kept)
    if gram_pays(size) and not exact:
        design = Design(x, central_point(x, kept, fit_intercept))
        centre, z, basis = by_gram(design, mask, fit_intercept)
    else:
        centre, z, basis = by_householder(x, mask, fit_intercept)
    return Data(Design(x, centre), Design(z, xp.zeros_like(z[0])), basis, kept)
