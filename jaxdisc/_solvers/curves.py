"""A loss as the solvers and their proofs see it: a function of e = m − kink.

The hinges are measured from their kink at m = 1, where a large C needs every digit.
"""

import dataclasses
import math

import jax
from jax import Array

from jaxdisc import losses
from jaxdisc._runtime.backend import xp
from jaxdisc.losses import Loss

# Bisection looks for arsinh(b) up to this size, and ends at the rounding of float64.
_REACH, _HALVINGS = 16.0, 58


@dataclasses.dataclass(frozen=True)
class Curve:
    """Any smooth loss, by autodiff, which only JAX can run. Its subclasses are closed forms."""

    loss: Loss
    kink = 0.0
    #: Whether φ″ is constant. Then φ also rises, so that multipliers can be negative.
    is_quadratic = False

    def value(self, e: Array) -> Array:
        """Return φ."""
        return self.loss.value(e)

    def slope(self, e: Array) -> Array:
        """Return −φ′."""
        return jax.jvp(self.value, (e,), (xp.full_like(e, -1),))[1]

    def curvature(self, e: Array) -> Array:
        """Return φ″."""
        return jax.jvp(self.slope, (e,), (xp.full_like(e, -1),))[1]

    def derivatives(self, e: Array) -> tuple[Array, Array]:
        """Return −φ′ and φ″."""
        return self.slope(e), self.curvature(e)

    def best_intercept(self, up: Array, down: Array) -> Array:
        """Return the b of least `up·φ(b) + down·φ(−b)`."""

        def halve(k: Array, place: Array) -> Array:
            b = xp.sinh(place)
            falls = xp.sign(up * self.slope(b) - down * self.slope(-b))
            return place + falls * _REACH * 0.5 ** (k + 1).astype(b.dtype)

        return xp.sinh(xp.fori_loop(0, _HALVINGS, halve, xp.zeros_like(up)))

    def conjugate(self, u: Array) -> Array:
        """Return ψ(u) = −φ*(−u)."""
        assert self.loss.conjugate is not None
        return self.loss.conjugate(u)

    def limit(self, cost: Array) -> Array:
        """Return the upper bound of each multiplier."""
        return xp.where(cost > 0, cost * self.loss.dual_limit, 0)


class Logistic(Curve):
    """log(1 + e⁻ᵐ)."""

    def value(self, e: Array) -> Array:
        return xp.maximum(-e, 0) + xp.log1p(xp.exp(-xp.abs(e)))

    def slope(self, e: Array) -> Array:
        return xp.divide(1, 1 + xp.exp(e))

    def derivatives(self, e: Array) -> tuple[Array, Array]:
        # odds · slope is 1 − slope without its cancellation, or NaN where the odds overflow.
        odds = xp.exp(e)
        slope = xp.divide(1, 1 + odds)
        return slope, slope * xp.fmin(odds * slope, 1)

    def best_intercept(self, up: Array, down: Array) -> Array:
        return xp.log(xp.divide(up, down))


class Exponential(Curve):
    """e⁻ᵐ."""

    def value(self, e: Array) -> Array:
        return xp.exp(-e)

    slope = curvature = value

    def best_intercept(self, up: Array, down: Array) -> Array:
        return xp.log(xp.divide(up, down)) / 2


class Squared(Curve):
    """(1 − m)²."""

    kink, is_quadratic = 1.0, True

    def value(self, e: Array) -> Array:
        return e * e

    def slope(self, e: Array) -> Array:
        return -2 * e

    def curvature(self, e: Array) -> Array:
        return xp.full_like(e, 2)

    def best_intercept(self, up: Array, down: Array) -> Array:
        return xp.divide(up - down, up + down)


class Hinge(Curve):
    """The hinge, with its kink rounded over a width of `softness`, which may be 0."""

    kink = 1.0

    @property
    def softness(self) -> float:
        return self.loss.softness or 0.0

    def value(self, e: Array) -> Array:
        u = self.slope(e)
        return -u * (e + self.softness / 2 * u)

    def slope(self, e: Array) -> Array:
        if not self.softness:
            return (e < 0).astype(e.dtype)
        u = xp.maximum(e / -self.softness, 0)
        return u if math.isinf(self.loss.dual_limit) else xp.minimum(u, self.loss.dual_limit)

    def curvature(self, e: Array) -> Array:
        rounded = (e < 0) & (e >= -self.softness * self.loss.dual_limit)
        return rounded.astype(e.dtype) / (self.softness or 1)

    def best_intercept(self, up: Array, down: Array) -> Array:
        # The lighter class pulls with its slope at −|b|, which is on the rounded part or is capped.
        ratio = xp.divide(xp.minimum(up, down), xp.maximum(up, down))
        capped = 1 - ratio * self.softness * self.loss.dual_limit
        return xp.sign(up - down) * xp.fmax(xp.divide(1 - ratio, 1 + ratio), capped)


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """The loss of a softmax over so many classes. It declares what a `Loss` does."""

    classes: int
    smooth, softness = True, None


def curve_of(loss: Loss) -> Curve:
    """Return the loss in closed form, if it has one."""
    if loss.softness is not None:
        return Hinge(loss)
    forms = {losses.logistic: Logistic, losses.exponential: Exponential, losses.squared: Squared}
    return forms.get(loss, Curve)(loss)
