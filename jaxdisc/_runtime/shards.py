"""Pick rows, or problems, without moving any between devices.

An axis is cut into equal shards, none of which crosses a device's edge. `places: [shards, k]`
holds indices within each shard, and None stands for the whole axis.
"""

import math

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.sparse import Sparse


def shards(n: int) -> int:
    """Return into how many shards to cut an axis of this length."""
    return math.gcd(n, xp.device_count())


def greatest(values: Array, size: int, count: int | None = None) -> Array:
    """Return the places of each shard's `size` greatest values.

    Values that were taken from a longer axis need its `count` of shards.
    """
    count = count or shards(len(values))
    if count == 1:
        return xp.top_k(values, size)[None]
    # The compiler would gather the shards for `top_k`, but sorts each where it lies.
    return xp.argsort(-values.reshape(count, -1), axis=1)[:, :size]


def take(places: Array | None, a: Array) -> Array:
    """Return the entries of the first axis at these places."""
    if places is None:
        return a
    if len(places) == 1:
        return xp.take(a, places[0])
    if isinstance(a, Sparse):  # Its rows are never sharded.
        return a[
            (places + xp.arange(0, len(a), len(a) // len(places), places.dtype)[:, None]).ravel()
        ]
    sharded = a.reshape(len(places), -1, *a.shape[1:])
    return xp.vmap(take)(places[:, None], sharded).reshape(-1, *a.shape[1:])


def put(places: Array | None, a: Array, new: Array) -> Array:
    """Return `a` with `new` at these places. Those past the end of a shard are skipped."""
    if places is None:
        return new
    if len(places) == 1:
        return xp.put(a, places[0], new)
    sharded = (b.reshape(len(places), -1, *a.shape[1:]) for b in (a, new))
    return xp.vmap(put)(places[:, None], *sharded).reshape(a.shape)
