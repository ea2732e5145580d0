"""Which rows of tall x to solve on next.

About d + 1 rows fix the hinge's plane or the largest margin, and d + 2 prove an overlap. So these
are solved on a few rows at a time, and x is read only to price the others: to find the rows that
the plane violates. Half of a set stays for the next, and the worst violators fill the rest.
"""

from collections.abc import Callable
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
        """Return the places of about so many rows of d features."""
        count = shards(len(self.jitter))
        each = max(-(-rows // count), _FEWEST_PER_COLUMN * (d + 1))
        return greatest(self.priority, min(each, len(self.jitter) // count))

    def after(self, places: Array, worth: Array, violation: Array) -> "WorkingSet":
        """Return the next set. The half of these places that is of most `worth` stays."""
        half = greatest(worth, -(-places.shape[1] // 2), len(places))
        stays = put(half, xp.zeros(worth.size, bool), xp.ones(half.size, bool))
        own = xp.minimum(take(places, violation), 0).astype(xp.float32)
        own = xp.where(stays & (worth > -xp.inf), xp.inf, own)
        return self._replace(priority=put(places, _priority(violation, self.jitter), own))


def isolation(places: Array, margins: Callable[[Array], Array], theta: Array, draw: Array) -> Array:
    """Return how far each row's margin is from the next lower one, for a pseudorandom plane.

    One row of a tight cluster gets the distance to the next cluster, and the others get about 0.
    Each shard is judged alone, and its lowest row gets inf. If the rows that stay were chosen only
    by their margins on the solved plane, they could all be of one cluster, and the sets cycle.

    Args:
        places: Those of the rows.
        margins: Returns their margins on a plane like `theta`.
        draw: Seeds the plane.
    """
    m = margins(lots(len(theta), draw, theta.dtype) - 0.5)
    order = xp.argsort(m.reshape(places.shape), axis=1)
    ordered = take(order, m).reshape(order.shape)
    lower = xp.concatenate([ordered[:, :1] - xp.inf, ordered[:, :-1]], axis=1)
    return put(order, m, (ordered - lower).ravel())


def _priority(violation: Array, jitter: Array) -> Array:
    violation = violation.astype(xp.float32)
    return xp.maximum(violation * jitter, violation)
