"""The softmax form of a problem: `½ penalty Σ ‖uₖ‖² + Σ costᵢ (log Σₖ exp eₖᵢ − e_yᵢ)`.

Where `Problem` has u: [d], c: [] and margins e: [n], this has `[K, d]`, `[K]` and scores `[K, n]`.
The multipliers are `costᵢ ([yᵢ = k] − qₖᵢ)`, for probabilities q.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.double_word import score_at
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import epsilon, kept_sum, positive_or_one, trailing, two_sum

# A sum of a row's multipliers is right to this many eps.
_ROUNDING = 32


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """The loss of a softmax over so many classes. It declares what a `Loss` does."""

    classes: int
    smooth, softness = True, None


class Softmax(NamedTuple):
    """Finite rows, `[K, n]` flags of their classes, and their costs, which are 0 if removed.

    A class that is not `present` has probability 0, and its plane stays at 0 until the end.
    """

    design: Design
    truth: Array
    cost: Array
    present: Array
    fit_intercept: bool
    penalty: float = 1.0

    @classmethod
    def of(cls, design: Design, y: Array, cost: Array, classes: int, intercept: bool) -> "Softmax":
        """Return the problem of integer labels. Only an intercept lets a class drop out."""
        truth = xp.arange(classes, dtype=y.dtype)[:, None] == y[None]
        present = xp.any(truth & (cost > 0)[None], axis=1) | (not intercept)
        return cls(design, truth, cost, present | ~xp.any(present), intercept)

    @property
    def size(self) -> Size:
        return self.design.size._replace(classes=len(self.truth))

    @property
    def kink(self) -> float:
        return 0.0

    @property
    def is_rounded_hinge(self) -> bool:
        return False

    def zero(self) -> tuple[Array, Array]:
        """Return the zero plane."""
        u = xp.zeros((len(self.truth), self.design.shape[1]), self.cost.dtype)
        return u, u[:, 0]

    def margins(self, u: Array, c: Array) -> Array:
        """Return the scores of planes that have the scores c at the design's centre."""
        scores = xp.per_class(Design.matvec, self.design, u, c)
        return xp.where((self.cost > 0)[None], scores, 0)

    def signed(self, a: Array) -> Array:
        """Return the weights of the rows for these multipliers, which carry their own signs."""
        return a

    def sums(self, alpha: Array) -> tuple[Array, Array]:
        """Return Σ αₖᵢzᵢ and Σ αₖᵢ, which is 0 without an intercept: the adjoint of `margins`."""
        total = xp.sum(alpha, axis=1) * int(self.fit_intercept)
        return xp.per_class(Design.rmatvec, self.design, alpha), total

    def centred(self, a: Array) -> Array:
        """Return `[K, ...]` values less their mean over the classes, and 0 for an absent one."""
        present = trailing(self.present, a.ndim)
        share = xp.divide(1, xp.sum(self.present.astype(a.dtype)))
        mean = share * xp.sum(xp.where(present, a, 0), axis=0)
        return xp.where(present, a - mean[None], 0)

    def total(self, terms: Array) -> Array:
        """Return the sum over the kept rows."""
        return kept_sum(terms, xp.broadcast_to_rank(self.cost > 0, terms.ndim))

    def shifted(self, e: Array) -> Array:
        """Return each score less the highest of its row, and −inf for an absent class."""
        e = xp.where(self.present[:, None], e, -xp.inf)
        return e - xp.stop_gradient(xp.max(e, axis=0))[None]

    def probabilities(self, e: Array) -> Array:
        odds = xp.exp(self.shifted(e))
        return odds * xp.divide(1, xp.sum(odds, axis=0))[None]

    def losses(self, e: Array) -> Array:
        """Return each row's loss, without its cost."""
        e = self.shifted(e)
        own = xp.sum(xp.where(self.truth, e, 0), axis=0)
        others = xp.sum(xp.where(self.truth, 0, xp.exp(e)), axis=0)
        # Where the right class leads, 1 + others would round a small loss away.
        return xp.log1p(others + xp.expm1(own)) - own

    def loss(self, e: Array) -> Array:
        """Return the loss term of the objective."""
        return self.total(self.cost * self.losses(e))

    def multipliers(self, e: Array) -> Array:
        """Return minus the gradient of the loss term."""
        return self.from_rivals(self.probabilities(e) * self.cost[None])

    def from_rivals(self, weight: Array) -> Array:
        """Return the multipliers that put these weights on each row's wrong classes."""
        weight = xp.where(self.truth, 0, weight)
        return xp.where(self.truth, xp.sum(weight, axis=0)[None], -weight)

    def leads(self, e: Array) -> Array:
        """Return by how much each row's class leads each class. `from_rivals` is its adjoint."""
        own = xp.sum(xp.where(self.truth, e, 0), axis=0)
        return xp.where(self.present[:, None], own[None] - e, 0)

    def curvature(self, e: Array) -> Array:
        """Return the diagonal of the loss term's Hessian."""
        q = self.probabilities(e)
        small = xp.where(q > 0.5, 0, q)
        return xp.where(q > 0.5, xp.sum(small, axis=0)[None], 1 - q) * q * self.cost[None]

    def tangent(self, e: Array) -> Callable[[Array], Array]:
        """Return the product with that Hessian."""
        q = self.probabilities(e)
        weight, top = q * self.cost[None], q > 0.5

        def times(de: Array) -> Array:
            # Measuring from a class that has nearly all the probability avoids cancellation.
            de = de - xp.sum(xp.where(top, de, 0), axis=0)[None]
            return weight * (de - xp.sum(q * de, axis=0)[None])

        return times

    def sensitivity(self, e: Array, alpha: Array) -> Array:
        """Return how far the multipliers move if they and the scores are off by a share of 1."""
        return xp.abs(alpha) + self.curvature(e) * xp.max(xp.abs(e), axis=0)[None]

    def is_feasible(self, alpha: Array) -> Array:
        """Return which multipliers stand for probabilities."""
        return xp.where(self.truth, alpha >= 0, alpha <= 0) & (xp.abs(alpha) <= self.cost[None])

    def conserved(self, alpha: Array, low: Array) -> tuple[Array, Array]:
        """Return two-part multipliers, with each row's own class minus the sum of the others."""
        own = two_sum(*xp.compensated_sum(*(xp.where(self.truth, 0, -a) for a in (alpha, low))))
        alpha, low = (
            xp.where(self.truth, a[None], b) for a, b in zip(own, (alpha, low), strict=True)
        )
        # A row that is all wrong can exceed its cost by rounding, which the low part takes.
        over = xp.clip(xp.abs(alpha) - self.cost[None], 0, _ROUNDING * epsilon(low) * xp.abs(alpha))
        return alpha - over * xp.sign(alpha), low + over * xp.sign(alpha)

    def shown(self, plane: Hyperplane, alpha: Array) -> tuple[Hyperplane, Array]:
        """Return a solution as users get it: b = −inf for an absent class, and probabilities."""
        q = self.truth.astype(alpha.dtype) - xp.divide(alpha, positive_or_one(self.cost)[None])
        return plane._replace(b=xp.where(self.present, plane.b, -xp.inf)), xp.where(q < 0, 0, q)

    def plane(self, w: Array, c: Array) -> Hyperplane:
        """Return the planes whose scores at the design's centre are c, up to a common shift."""
        b = -xp.per_class(
            lambda point, w, c: score_at(Hyperplane(w, -c), point), self.design.offset, w, c
        )
        return Hyperplane(w, self.centred(b))

    def locate(self, plane: Hyperplane) -> tuple[Array, Array]:
        """Return w and the scores at the design's centre, with 0 for an absent class."""
        lowest = xp.min(xp.where(xp.isfinite(plane.b), plane.b, xp.inf))
        b = xp.where(plane.b == -xp.inf, lowest, plane.b)
        c = xp.per_class(
            lambda point, w, b: score_at(Hyperplane(w, b), point), self.design.offset, plane.w, b
        )
        w = xp.where(self.present[:, None], plane.w, 0)
        return w, self.centred(c) * int(self.fit_intercept)
