"""Selecting, ranking and counting in a compiled program. `numpy_order` says what each does."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._runtime.backend import xp

# Up to this many entries, comparing with each beats a binary search.
_SHORT = 256


def top_k(a: Array, size: int) -> Array:
    return lax.top_k(a, size)[1]


def places_of_least(values: Array, k: int) -> Array:
    # The compiler would gather the shards for `top_k`, but sorts each where it lies.
    return top_k(-values, k) if xp.device_count() == 1 else jnp.argsort(values)[:k]


def first_greatest(f: Array) -> Array:
    # On a CPU two plain reductions take half the time of an argmax.
    index = lax.broadcasted_iota(jnp.int32, f.shape, f.ndim - 2)
    highest = jnp.where(f == jnp.max(f, axis=-2, keepdims=True), index, f.shape[-2])
    return jnp.min(jnp.where(jnp.isnan(f), -1, highest), axis=-2)


def candidates(values: Array, k: int, limit: Array) -> tuple[Array, Array]:
    """The k least lie in the k runs of neighbours whose minima are least, and minima are cheap."""
    n = values.shape[0]
    width = 0 if jax.export.is_symbolic_dim(n) else math.isqrt(n // k)
    if width < 2:
        return values, jnp.arange(n)
    width = 1 << (width.bit_length() - 1)
    end = n - n % width
    runs = values[:end].reshape(-1, width)
    # Runs past the limit then tie, which spares the selection most of its work.
    chosen = jnp.sort(places_of_least(jnp.minimum(jnp.min(runs, axis=1), limit), k), stable=False)
    places = (width * chosen[:, None] + jnp.arange(width, dtype=chosen.dtype)[None]).ravel()
    places = jnp.concatenate([places, jnp.arange(end, n, dtype=places.dtype)])
    return jnp.concatenate([xp.take(runs, chosen).ravel(), values[end:]]), places


def compare_pairs(values: Array, first: Array, second: Array) -> Array:
    # Integers of the same order sort four times faster on a CPU. Both zeros become 0.
    bits = values.view(f"int{8 * values.itemsize}")
    last = jnp.iinfo(bits.dtype).max
    keys = jnp.where(bits < 0, -(bits & last), bits)
    ordered = lax.sort(jnp.where(second, keys, last), is_stable=False)
    below, up_to = count_up_to(ordered, keys - 1), count_up_to(ordered, keys)
    counts = below, up_to - below, jnp.sum(second, dtype=up_to.dtype) - up_to
    return jnp.stack([jnp.sum(count.astype(values.dtype), where=first) for count in counts])


def count_up_to(ordered: Array, limits: Array) -> Array:
    how = "compare_all" if len(ordered) <= _SHORT else "scan"
    return jnp.searchsorted(ordered, limits, side="right", method=how)
