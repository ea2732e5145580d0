"""Which rows of tall x to solve on next.

About d + 1 rows fix the hinge's plane or the largest margin, and d + 2 prove an overlap. So these
are solved on a few rows at a time, and x is read only to price the others: to find the rows that
the plane violates. Half of a set stays for the next, and the worst violators fill the rest.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.sampling import lots
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest
from jaxdisc._runtime.shards import greatest, put, shards, take

# Each shard gives at least this many rows a column, since one may hold all that matter.
_FEWEST_PER_COLUMN = 3


class WorkingSet(NamedTuple):
    """Each row's priority, and a pseudorandom factor that scales a violator's.

    That factor breaks ties, or copies of a few rows could fill every place.
    """

    priority: Array
    jitter: Array

    @classmethod
    def first(cls, violation: Array, sign: Array) -> "WorkingSet":
        """Start with the greatest violations, and a row of each class. A removed row has sign 0."""
        jitter = 1 / lots(len(sign), xp.int32(0), xp.float32)
        priority = _priority(xp.where(sign == 0, -xp.inf, violation), jitter)
        best = [at_greatest(xp.where(sign == y, priority, -xp.inf)) for y in (1, -1)]
        return cls(xp.where((best[0] | best[1]) & (sign != 0), xp.inf, priority), jitter)

    def places(self, rows: int, d: int) -> Array:
        """Return the places of about so many rows."""
        count = shards(len(self.jitter))
        each = max(-(-rows // count), _FEWEST_PER_COLUMN * (d + 1))
        return greatest(self.priority, min(each, len(self.jitter) // count))

    def after(self, places: Array, worth: Array, violation: Array) -> "WorkingSet":
        """Return the next set. The half of these places that is of most `worth` stays."""
        half = greatest(worth, -(-places.shape[1] // 2))
        stays = put(half, xp.zeros(worth.size, bool), xp.ones(half.size, bool))
        own = xp.minimum(take(places, violation), 0).astype(xp.float32)
        own = xp.where(stays & (worth > -xp.inf), xp.inf, own)
        return self._replace(priority=put(places, _priority(violation, self.jitter), own))


def isolation(z: Array, draw: Array) -> Array:
    """Return each row's distance from the one before it, along a pseudorandom direction.

    Of a tight cluster, one row gets the distance to the next cluster, and the others about 0.
    """
    along = xp.products(lots(z.shape[1], draw, z.dtype) - 0.5, z)
    order = xp.argsort(along)
    ordered = xp.take(along, order)
    return xp.put(xp.full_like(along, xp.inf), order[1:], ordered[1:] - ordered[:-1])


def _priority(violation: Array, jitter: Array) -> Array:
    violation = violation.astype(xp.float32)
    return xp.maximum(violation * jitter, violation)
