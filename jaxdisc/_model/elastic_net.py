"""The penalty R(w) = ρ‖w‖₁ + ½(1 − ρ)‖w‖², and its optimality conditions v ∈ ∂R(w)."""

from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import positive_or_one


def soft_threshold(a: Array, threshold: Array) -> Array:
    """Return `a` moved towards 0 by the threshold, but not past it."""
    return a - xp.clip(a, -threshold, threshold)


def least_subgradient(w: Array, gradient: Array, threshold: Array) -> Array:
    """Return the shortest subgradient of `f(w) + Σ thresholdⱼ |wⱼ|`, given the gradient of f."""
    return xp.where(w == 0, soft_threshold(gradient, threshold), gradient + threshold * xp.sign(w))


class ElasticNet(NamedTuple):
    """`Σ l1 |wⱼ| + ½ l2 ‖w‖²`, over all entries of w. `l1` may differ from entry to entry."""

    l1: Array
    l2: Array

    @classmethod
    def of(cls, l1_ratio: Array) -> "ElasticNet":
        return cls(l1_ratio, 1 - l1_ratio)

    def terms(self, w: Array) -> Array:
        """Return each entry's part of R."""
        return xp.abs(w) * (self.l1 + self.l2 / 2 * xp.abs(w))

    def residual(self, w: Array, v: Array) -> Array:
        """Return the shortest vector in ∂R(w) − v, which is 0 at the optimum."""
        return least_subgradient(w, self.l2 * w - v, self.l1)

    def fenchel_young(self, w: Array, v: Array) -> Array:
        """Return `R(w) + R*(v) − v·w` for each entry, as a sum of terms ≥ 0.

        Without an L2 part it is infinite wherever |v| > l1.
        """
        beyond = soft_threshold(v, self.l1)
        miss = self.l2 * w - beyond
        smooth = xp.where(miss == 0, 0, miss * (miss / (2 * self.l2)))
        return smooth + xp.abs(w) * (self.l1 - xp.sign(w) * xp.clip(v, -self.l1, self.l1))

    def dual_scale(self, w: Array, v: Array, error: Array, stiffness: Array) -> Array:
        """Return 1, or if that gives a smaller gap, the factor that brings all |v| + error to l1.

        Scaling the multipliers by s adds about `(1 − s)² stiffness` to the loss's part of the gap.
        """
        largest = xp.max(xp.abs(v) + error)
        scale = xp.where(largest > self.l1, xp.divide(self.l1, positive_or_one(largest)), 1)
        scaled = xp.sum(self.fenchel_young(w, scale * v)) + xp.square(1 - scale) * stiffness
        return xp.where((self.l2 == 0) | (scaled < xp.sum(self.fenchel_young(w, v))), scale, 1)
