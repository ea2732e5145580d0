"""The test of whether a method still gains."""

from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp


class Stall(NamedTuple):
    """The `best` values of some measures that should fall, and the turns since any did."""

    best: Array
    idle: Array

    @classmethod
    def fresh(cls, like: Array) -> "Stall":
        """Return the record of no turns, for measures of this shape and dtype."""
        return cls(xp.full_like(like, xp.inf), xp.int32(0))

    def improves(self, now: Array, gains: Array | float) -> Array:
        """Return which measures are below their best by more than their share in `gains`."""
        return now + gains * xp.abs(now) < self.best

    def after(self, now: Array, improved: Array, turns: Array | int = 1) -> "Stall":
        """Return the record after more turns, in which the flagged measures have improved."""
        idle = xp.where(xp.any(improved), 0, self.idle + turns)
        return Stall(xp.where(improved, now, self.best), idle)
