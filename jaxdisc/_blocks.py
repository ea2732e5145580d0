"""Go through the rows of x in blocks, so that no `[planes, n]` array is ever held."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._batch import if_mapped, stripes

# A CPU wants a block to stay in cache. An accelerator wants few, large kernels.
_CPU_VALUES, _ACCELERATOR_VALUES = 2**21, 2**25
# A sweep holds several arrays like its block, for each of several problems.
_CPU_SWEEP = 2**16
# The size of an outer `vmap` is unknown while tracing, so blocks leave room for this many planes.
_MAPPED_PLANES = 4096
# Below this many rows a matrix product no longer runs at full speed.
_FEWEST_ROWS = 64

Step = Callable[..., Any]


def fold_rows(
    step: Step,
    start: Any,
    x: Array,
    per_row: Any,
    *,
    operands: Any = (),
    planes: int = 1,
    copies: bool = True,
    numbered: bool = False,
) -> Any:
    """Return `total` after `total = step(total, x[block], per_row[..., block])` for all blocks.

    Args:
        step: Folds in one block. Blocks come in no particular order.
        start: The first total. The first step may broadcast it.
        x: `[n, d]`.
        per_row: A pytree of `[..., n]` arrays.
        operands: The arrays that `step` closes over, in case a `vmap` runs over them.
        planes: How many values `step` computes for each row.
        copies: Whether `step` builds an array like `x`. If not, one plane takes all rows at once,
            because cutting a block out of `x` would cost as much as the product.
        numbered: Whether `step` takes the rows' indices as a last argument.
    """
    n, d = x.shape
    values = _CPU_VALUES if jax.default_backend() == "cpu" else _ACCELERATOR_VALUES
    fewest = min(_FEWEST_ROWS, max(values // (d + 1), 1))
    alone = n if planes == 1 and not copies else min(n, max(values // (planes + d), fewest))
    mapped = min(alone, max(values // (planes * _MAPPED_PLANES), fewest))
    indexed = step if numbered else lambda total, x, per_row, _: step(total, x, per_row)
    fold = functools.partial(_fold, indexed, start, x, per_row)
    if mapped == alone:
        return fold(alone)
    return if_mapped((operands, x, per_row), lambda: fold(mapped), lambda: fold(alone))


def sweep_rows(
    step: Step, start: Any, x: Array, weight: Array, *, fewest: int = 4
) -> tuple[Any, Any]:
    """Run `total, out[block] = step(total, x[block], weight[block])`, and return both.

    This is `fold_rows` for one problem and no derivatives, and it compiles `step` once: the last
    block overlaps the one before it. So `step` must ignore rows of weight 0, and keep the shape of
    `start`. Its second result is None or holds `[rows]` arrays.
    """
    (n, d), count = x.shape, stripes(len(x))
    values = _CPU_SWEEP if jax.default_backend() == "cpu" else _ACCELERATOR_VALUES
    length = n // count
    blocks = -(-length // max(values // d, fewest))
    if blocks == 1:
        return step(start, x, weight)
    depth = -(-length // blocks)
    blocks = -(-length // depth)
    x, weight = x.reshape(count, length, d), weight.reshape(count, length)

    def body(total: Any, block: Array) -> Any:
        first = jnp.minimum(block * depth, length - depth)
        rows, weights = (lax.dynamic_slice_in_dim(a, first, depth, 1) for a in (x, weight))
        unseen = (first + jnp.arange(depth) >= block * depth)[None]
        weights = jnp.where(unseen, weights, jnp.zeros_like(weights))
        return step(total, rows.reshape(-1, d), weights.ravel())

    def joined(out: Array) -> Array:
        out = jnp.moveaxis(out.reshape(blocks, count, depth), 1, 0).reshape(count, -1)
        last = (blocks - 1) * depth
        return jnp.concatenate([out[:, :last], out[:, last - length :]], axis=1).ravel()

    total, out = lax.scan(body, start, jnp.arange(blocks))
    return total, jax.tree.map(joined, out)


def sum_rows(term: Callable[[Array, Array], Array], x: Array, weight: Array, **how: Any) -> Array:
    """Return the sum of `term(x[block], weight[block])`, to which rows of weight 0 add nothing."""
    zero = jnp.zeros_like(jax.eval_shape(term, x, weight))
    return sweep_rows(lambda total, *block: (total + term(*block), None), zero, x, weight, **how)[0]


def _fold(step: Step, start: Any, x: Array, per_row: Any, size: int) -> Any:
    n = len(x)
    if size >= n:
        return step(start, x, per_row, jnp.arange(n, dtype=jnp.uint32))
    # A block takes `depth` rows from each stripe, so a sharded x is read where it lies.
    count = stripes(n)
    depth = max(size // count, 1)
    blocks, head = divmod(n // count - 1, depth)
    head += 1
    leaves, structure = jax.tree.flatten(per_row)
    arrays = [x, *leaves]
    axes = [0, *(a.ndim - 1 for a in leaves)]

    def split(a: Array, axis: int, *sizes: int) -> Array:
        return a.reshape(a.shape[:axis] + sizes + a.shape[axis + 1 :])

    def apply(total: Any, parts: list[Array], first: Array | int) -> Any:
        merged = [lax.collapse(a, k, k + 2) for a, k in zip(parts, axes, strict=True)]
        within = first + jnp.arange(parts[0].shape[1])
        index = (jnp.arange(0, n, n // count)[:, None] + within[None]).astype(jnp.uint32)
        return step(total, merged[0], jax.tree.unflatten(structure, merged[1:]), index.ravel())

    striped = [(split(a, k, count, n // count), k + 1) for a, k in zip(arrays, axes, strict=True)]
    stacked = [
        jnp.moveaxis(split(lax.slice_in_dim(a, head, None, axis=k), k, blocks, depth), k, 0)
        for a, k in striped
    ]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(total: Any, block: tuple[Array, list[Array]]) -> Any:
        first, sources = block
        cut = [lax.dynamic_slice_in_dim(lax.stop_gradient(a), first, depth, k) for a, k in striped]
        return apply(total, list(map(_read, cut, sources)), first), None

    total = apply(start, [lax.slice_in_dim(a, 0, head, axis=k) for a, k in striped], 0)
    return lax.scan(body, total, (head + depth * jnp.arange(blocks), stacked))[0]


@jax.custom_jvp
def _read(cut: Array, source: Array) -> Array:
    """Return a block, given twice: cut from the whole array, and as an input of the scan.

    Reading values from the scan's input would copy all of x first. Taking derivatives through
    the cut would add up one x-sized array a block. So values come from one and derivatives from
    the other, and the compiler drops what is unused.
    """
    return cut


@_read.defjvp
def _read_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _read(*primals), tangents[1]
