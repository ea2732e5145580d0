"""A smooth loss as the solvers and their proofs see it: value, slope and curvature."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxdisc.losses import Loss

#: A computed slope is right to this many eps, of itself and of its argument.
SLOPE_ROUNDING = 4


@dataclasses.dataclass(frozen=True)
class Curve:
    """A smooth loss as a function of e = m − kink.

    The rounded hinges are measured from their corner, where a large C needs every digit.
    """

    loss: Loss

    @property
    def kink(self) -> float:
        return 0.0 if self.loss.softness is None else 1.0

    def value(self, e: Array) -> Array:
        if self.loss.softness is None:
            return self.loss.value(e)
        u = self.pull(e)
        return -u * (e + self.loss.softness * u / 2)

    def pull(self, e: Array) -> Array:
        """Return −φ′."""
        if self.loss.softness is None:
            return jax.jvp(self.loss.value, (e,), (jnp.full_like(e, -1),))[1]
        u, limit = -e / self.loss.softness, self.loss.dual_limit
        return jnp.where(u <= 0, 0, jnp.where(u > limit, limit, u))

    def bend(self, e: Array) -> Array:
        """Return φ″."""
        return jax.jvp(self.pull, (e,), (jnp.full_like(e, -1),))[1]
