"""Go through a batch of planes in groups, for work that holds many values for each."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxdisc._measure.reductions import problem_count, problem_shape
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import same_rank


def each_plane(
    run: Callable[..., Any], plane: Hyperplane, x: Array, rows: Rows, most: int, mapper: Any
) -> Any:
    """Map `run(x, plane, rows, group)` over a batch, and any outer `vmap`, `most` at a time.

    The `mapper` is `xp.map_in_threads`, or `xp.map_axes` if `run` has threads of its own.
    """

    def run_all(x: Array, batch: Any) -> Any:
        def one(problem: Any, group: int) -> Any:
            w, b, rows = problem
            return run(x, Hyperplane(w, b[0]), rows, group)

        return in_groups(one, batch, most, mapper)

    def lanes(batch: Any) -> int:
        return max(most // problem_count(batch), 1)

    batch = same_rank((plane.w, plane.b[..., None], rows))
    return xp.grouped(run_all, lanes, batches=True)(x, batch)


def in_groups(run: Callable[[Any, int], Any], vectors: Any, most: int, mapper: Any) -> Any:
    """Map `run(vectors, group)` over all axes but the last, in groups of up to `most`."""
    vectors = same_rank(vectors)
    shape = problem_shape(vectors)
    count = math.prod(shape)

    # A vector that some problems share, such as a fold, goes by its number and is not copied.
    def numbered(a: Array) -> Array:
        own = math.prod(a.shape[:-1])
        return xp.arange(own).reshape(*a.shape[:-1], 1) if 1 < own < count else a

    def fetched(a: Array, part: Array) -> Array:
        own = math.prod(a.shape[:-1])
        return xp.take(a.reshape(own, -1), part)[0] if 1 < own < count else part

    def run_one(parts: Any) -> Any:
        return run(jax.tree.map(fetched, vectors, parts), min(count, most))

    parts = jax.tree.map(numbered, vectors)
    return mapper(run_one, parts, shape, range(len(shape)), most)
