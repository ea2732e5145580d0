"""The objective `P(θ) = Σ (½ penaltyⱼ θⱼ² + l1ⱼ |θⱼ|) + Σ costᵢ φ(eᵢ)`, for a plane or a softmax.

The intercept is the last feature, and has no penalty. `l1` is None unless the user gave a ratio. A
removed row has cost 0. The two forms have the same methods. Where `Binary` has θ: [d + 1] and
e: [n], `Softmax` has a row for each class.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg.factor import inverse_root, times_square
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, kept_sum, matmul, positive_or_one, weighted_mean
from jaxdisc._runtime.shards import take
from jaxdisc._solvers.curves import CrossEntropy, curve_of

# The score of a class that has no row. Unlike −inf, it can be subtracted from itself.
_ABSENT = -1e30
#: The classes balance if Σαy is under this many eps of Σα.
BALANCED = 4


class Point(NamedTuple):
    """The loss term at some e: the multipliers α, which are minus its gradient, and its Hessian.

    `Binary` holds that as its diagonal, and `Softmax` as the probabilities that make it up.
    """

    e: Array
    alpha: Array
    hessian: Array


class Binary(NamedTuple):
    """One plane, with eᵢ = yᵢ zᵢ·θ − kinkᵢ.

    Attributes:
        sign: The labels as ±1, and 0 for a removed row.
        kink: A number or `[n]`.
        base: θ stores c − base. For the hinge it is the heavier class's label, and else 0. At a
            tiny C that class's margins are 1 ± 1e-20, and only the base keeps those digits.
            With `offsets` it is the best intercept for w = 0, too.
    """

    design: Any
    penalty: Array
    l1: Array | None
    cost: Array
    fit_intercept: bool
    penalised: bool
    sign: Array
    curve: Any
    kink: Any
    base: Any = 0.0

    @property
    def planes(self) -> tuple[int, ...]:
        """The leading axes of θ and e."""
        return ()

    @property
    def is_smooth(self) -> bool:
        return self.curve.loss.smooth

    @property
    def is_kinked(self) -> bool:
        """Whether the loss is a hinge, rounded or not."""
        return self.curve.loss.softness is not None

    @property
    def may_recede(self) -> bool:
        """Whether, with no penalty, the loss may fall for ever along some direction."""
        return not (self.is_kinked or self.curve.is_quadratic)

    @property
    def has_offset(self) -> bool:
        """Whether rows have `offsets`. Only a smooth loss takes them, as a `kink` for each row."""
        return self.is_smooth and not isinstance(self.kink, float)

    @property
    def has_base(self) -> bool:
        return type(self.base) is not float

    def signed(self, a: Array) -> Array:
        """Turn scores into margins, or multipliers into the weights of the rows."""
        return self.sign * a

    def excess(self, scores: Array) -> Array:
        """Return e."""
        return self.sign * scores - self.kink

    def at(self, e: Array) -> Point:
        slope, curvature = self.curve.derivatives(e)
        return Point(e, self.cost * slope, self.cost * curvature)

    def losses(self, e: Array) -> Array:
        """Return each row's loss, without its cost."""
        return self.curve.value(e)

    def weights(self, point: Point) -> Array:
        """Return the diagonal of the loss term's Hessian in e."""
        return point.hessian

    def times(self, point: Point, de: Array) -> Array:
        """Return that Hessian times de."""
        return point.hessian * de

    def bend(self, point: Point, de: Array) -> Array:
        """Return the loss term's second derivative along de."""
        return xp.vdot(point.hessian * de, de)

    def effective(self, point: Point, de: Array) -> Array:
        """Return de without any part that the loss ignores."""
        return de

    def centred(self, theta: Array) -> Array:
        return theta

    def balanced(self, v: Array, alpha: Array) -> Array:
        return v

    def best_intercept(self) -> Array:
        """Return the intercept of least loss at w = 0."""
        if self.has_base or not self.is_smooth:  # It is then the base.
            return xp.zeros((), self.cost.dtype)[()]
        costs = (xp.vdot(self.cost, xp.maximum(sign, 0)) for sign in (self.sign, -self.sign))
        return self.curve.best_intercept(*costs)

    def feasible(self, point: Point) -> Array:
        """Return multipliers near the point's that lie in the dual's domain, with Σαy = 0."""
        alpha, weight = point.alpha, point.hessian
        if not self.fit_intercept:
            return alpha
        # A Newton step in the intercept balances them, unless it takes some out of the domain.
        shift = xp.divide(xp.vdot(alpha, self.sign), positive_or_one(xp.sum(weight)))
        alpha = alpha - shift * self.sign * weight
        if self.curve.is_quadratic:
            return alpha
        alpha = xp.clip(alpha, 0, self.curve.limit(self.cost))
        # Then the heavier class is scaled down.
        net, total = xp.vdot(alpha, self.sign), xp.sum(alpha)
        share = xp.divide(total - abs(net), positive_or_one(total + abs(net)))
        return xp.where(self.sign * net > BALANCED * epsilon(net) * total, share * alpha, alpha)

    def conjugate(self, alpha: Array) -> Array:
        """Return Σ costᵢ ψ(αᵢ / costᵢ) − Σ αᵢyᵢ offsetᵢ, the loss term of the dual."""
        u = xp.divide(alpha, positive_or_one(self.cost))
        total = xp.vdot(self.cost, self.curve.conjugate(xp.minimum(u, self.curve.loss.dual_limit)))
        return total + xp.vdot(alpha, self.kink - self.curve.kink) if self.has_offset else total

    def shown(self, b: Array, alpha: Array, dtype: Any) -> tuple[Array, Array]:
        """Return `b` and `dual` as users get them. Rounding to `dtype` leaves α in its domain."""
        over = xp.rounded_to(alpha, dtype) > self.curve.limit(self.cost)
        return b, xp.where(over, (1 - float(np.finfo(dtype).eps)) * alpha, alpha)

    def leads(self, de: Array) -> Array:
        """Return by how much each row's own class leads its rival."""
        return de

    def from_rivals(self, weight: Array) -> Array:
        """Return the adjoint of `leads`."""
        return weight

    def rows(self, places: Array | None) -> "Binary":
        """Return the problem of the rows at these places, or of all, with a `Dense` design."""
        cost, sign = take(places, self.cost), take(places, self.sign)
        kink = self.kink if isinstance(self.kink, float) else take(places, self.kink)
        return self._replace(design=self.design.rows(places), cost=cost, sign=sign, kink=kink)


class Softmax(NamedTuple):
    """K planes, whose scores are e. A row's multipliers are `costᵢ ([yᵢ = k] − qₖᵢ)`.

    Attributes:
        truth: `[K, n]`: 1 for each row's own class, and 0 for its rivals.
        present: `[K, 1]`: 1, or 0 for a class that drops out. Its plane stays at 0.
    """

    design: Any
    penalty: Array
    l1: Array | None
    cost: Array
    fit_intercept: bool
    penalised: bool
    truth: Array
    present: Array

    @property
    def base(self) -> float:
        return 0.0

    @property
    def kink(self) -> float:
        return 0.0

    @property
    def is_smooth(self) -> bool:
        return True

    @property
    def is_kinked(self) -> bool:
        return False

    @property
    def may_recede(self) -> bool:
        return True

    @property
    def has_offset(self) -> bool:
        return False

    @property
    def planes(self) -> tuple[int, ...]:
        return self.truth.shape[:1]

    def signed(self, a: Array) -> Array:
        return a

    def excess(self, scores: Array) -> Array:
        return scores + _ABSENT * (1 - self.present)

    def at(self, e: Array) -> Point:
        e = e - xp.stop_gradient(xp.max(e, axis=0))
        odds = xp.exp(e)
        q = odds * xp.divide(1, xp.sum(odds, axis=0))
        return Point(e, self.from_rivals(self.cost * q), q)

    def losses(self, e: Array) -> Array:
        e = e - xp.stop_gradient(xp.max(e, axis=0))
        own, rivals = xp.sum(self.truth * e, axis=0), xp.sum((1 - self.truth) * xp.exp(e), axis=0)
        # Where the right class leads, 1 + rivals would round a small loss away.
        return xp.log1p(rivals + xp.expm1(own)) - own

    def weights(self, point: Point) -> Array:
        # This is cost · q (1 − q), where the own class's 1 − q is the sum of its rivals'.
        return point.alpha * (self.curved(point) - (1 - self.truth))

    def curved(self, point: Point) -> Array:
        """Return q, with a floor under each row's own class that keeps Newton's step finite."""
        return xp.maximum(point.hessian, epsilon(self.cost) * self.truth)

    def times(self, point: Point, de: Array) -> Array:
        return self.from_rivals(self.cost * point.hessian * -self.effective(point, de))

    def bend(self, point: Point, de: Array) -> Array:
        squares = point.hessian * xp.square(self.effective(point, de))
        return xp.vdot(self.cost, xp.sum(squares, axis=0))

    def effective(self, point: Point, de: Array) -> Array:
        return de - xp.sum(point.hessian * de, axis=0)

    def centred(self, theta: Array) -> Array:
        """Return planes that sum to 0, or under an L1 penalty whose intercepts do.

        They have the same probabilities, and no greater a penalty.
        """
        mean = xp.divide(xp.sum(self.present * theta, axis=0), xp.sum(self.present))
        if self.l1 is None:
            return self.present * (theta - mean)
        last = np.arange(theta.shape[-1]) == theta.shape[-1] - 1
        return self.present * (theta - xp.where(last, mean, 0))

    def balanced(self, v: Array, alpha: Array) -> Array:
        """Return v = Σαyz less its sum over the classes, which is only rounding.

        Each class gives up a part in proportion to its own terms. Equal parts would swamp the
        gradient of a class whose probabilities are all tiny.
        """
        size = xp.sum(xp.abs(alpha), axis=1)[:, None]
        return v - xp.divide(size, positive_or_one(xp.sum(size))) * xp.sum(v, axis=0)

    def best_intercept(self) -> Array:
        return self.centred(xp.log(positive_or_one(matmul(self.truth, self.cost)))[:, None])[:, 0]

    def feasible(self, point: Point) -> Array:
        if not self.fit_intercept:
            return point.alpha
        # The Hessian in the intercepts is the Laplacian of the classes' confusions.
        q, same = point.hessian, xp.eye(len(self.truth), dtype=self.cost.dtype)
        pairs = matmul(self.cost * q, q.T) * (1 - same)
        root = inverse_root(same * xp.sum(pairs, axis=0) - pairs)
        shift = self.centred(times_square(root, xp.sum(point.alpha, axis=1))[:, None])
        return self.from_rivals(xp.maximum(self.times(point, shift) - point.alpha, 0))

    def conjugate(self, alpha: Array) -> Array:
        rivals = xp.divide((1 - self.truth) * -alpha, positive_or_one(self.cost))
        wrong = xp.minimum(xp.sum(rivals, axis=0), 1 - epsilon(alpha))
        own = (1 - wrong) * xp.log1p(-wrong)
        return -xp.vdot(self.cost, own + xp.sum(rivals * xp.log(positive_or_one(rivals)), axis=0))

    def shown(self, b: Array, alpha: Array, dtype: Any) -> tuple[Array, Array]:
        q = self.truth - xp.divide(alpha, positive_or_one(self.cost))
        return xp.where(self.present[:, 0] > 0, b, -xp.inf), xp.where(q < 0, 0, q)

    def leads(self, de: Array) -> Array:
        return self.present * (xp.sum(self.truth * de, axis=0) - de)

    def from_rivals(self, weight: Array) -> Array:
        weight = (1 - self.truth) * weight
        return self.truth * xp.sum(weight, axis=0) - weight


Problem = Binary | Softmax


def posed(
    loss: Any,
    design: Any,
    width: int,
    labels: Array,
    cost: Array,
    fit_intercept: bool,
    penalised: bool,
    l1_ratio: Array | None = None,
    factor: Array | None = None,
) -> Any:
    """Return the problem of a `Loss` and labels of ±1, or of a `CrossEntropy` and classes."""
    dtype = cost.dtype
    penalty = np.zeros(width + 1, dtype)
    penalty[:-1] = penalised
    if factor is not None:
        penalty = xp.concatenate([factor.astype(dtype), penalty[-1:]])
    l2, l1 = xp.asarray(penalty), None
    if l1_ratio is not None:
        l2, l1 = (1 - l1_ratio).astype(dtype) * penalty, l1_ratio.astype(dtype) * penalty
    common = design, l2, l1, cost, fit_intercept, penalised
    if not isinstance(loss, CrossEntropy):
        sign, curve = labels.astype(dtype) * (cost > 0), curve_of(loss)
        if loss.smooth or not fit_intercept:
            return Binary(*common, sign, curve, curve.kink)
        base = xp.where(xp.vdot(sign, cost) < 0, -1, dtype.type(1))
        return Binary(*common, sign, curve, curve.kink - sign * base, base)
    truth = xp.arange(loss.classes, dtype=labels.dtype)[:, None] == labels
    # Only an intercept lets a class drop out.
    present = xp.any(truth & (cost > 0), axis=1) | (not fit_intercept)
    present = present | ~xp.any(present)
    return Softmax(*common, truth.astype(dtype), present.astype(dtype)[:, None])


def loss_term(problem: Problem, e: Array) -> Array:
    """Return Σ costᵢ φ(eᵢ)."""
    return kept_sum(problem.cost * problem.losses(e), problem.cost > 0)


def objective(problem: Problem, theta: Array, e: Array) -> Array:
    """Return P."""
    value = xp.vdot(problem.penalty * theta, theta) / 2 + loss_term(problem, e)
    return value if problem.l1 is None else value + xp.sum(problem.l1 * xp.abs(theta))


def soft_threshold(a: Array, threshold: Array) -> Array:
    """Return `a` moved towards 0 by the threshold, but not past it."""
    return a - xp.clip(a, -threshold, threshold)


def least_subgradient(theta: Array, gradient: Array, l1: Array | None) -> Array:
    """Return the shortest subgradient of `f(θ) + Σ l1ⱼ |θⱼ|`, given the gradient of f."""
    if l1 is None:
        return gradient
    return xp.where(theta == 0, soft_threshold(gradient, l1), gradient + l1 * xp.sign(theta))


def stationarity(problem: Problem, theta: Array, v: Array) -> Array:
    """Return by how much v = Σαyz misses the nearest subgradient of the penalty."""
    return -least_subgradient(theta, problem.penalty * theta - v, problem.l1)


def hinge_point(hinge: Binary, alpha: Array, e: Array) -> Point:
    """Return the point of any α. Its curvature min(α, cost − α) lets `feasible` move free α."""
    return Point(e, alpha, xp.minimum(alpha, hinge.cost - alpha))


def fenchel_young(hinge: Binary, alpha: Array, e: Array) -> Array:
    """Return each row's part of the hinge's gap, which is 0 where α and e are complementary."""
    return xp.where(e > 0, alpha, alpha - hinge.cost) * e


def score_scale(hinge: Binary, theta: Array, alpha: Array, e: Array) -> Array:
    """Return min(1, the α-weighted mean of |w·(x − centre)|), the scale on which e varies."""
    return xp.minimum(weighted_mean(xp.abs(hinge.sign * (e + hinge.kink) - theta[-1]), alpha), 1)


def excess_at(problem: Problem, theta: Array) -> Array:
    """Return the e of a plane, in one pass over x."""
    return problem.excess(problem.design.matvec(theta))


def margins(problem: Problem, step: Array) -> Array:
    """Return the change of e along a step in θ."""
    return problem.signed(problem.design.matvec(step))


def pull(problem: Problem, alpha: Array) -> Array:
    """Return Σ αᵢyᵢzᵢ, the adjoint of `margins`."""
    return problem.design.rmatvec(problem.signed(alpha))


def hessian_product(problem: Problem, point: Point, step: Array) -> Array:
    """Apply the Hessian of P to a step in θ."""
    return problem.penalty * step + pull(problem, problem.times(point, margins(problem, step)))


def null_plane(problem: Problem) -> tuple[Array, Array]:
    """Return θ and e of the best plane with w = 0."""
    c = problem.best_intercept()[..., None]
    c = c if problem.fit_intercept else xp.zeros_like(c)
    w = xp.zeros((*c.shape[:-1], len(problem.penalty) - 1), c.dtype)
    return xp.concatenate([w, c], axis=-1), problem.excess(c + xp.zeros_like(problem.cost))
