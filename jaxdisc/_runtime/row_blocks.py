"""Go through the rows of x in blocks, so that no `[planes, n]` array is ever held."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.batching import if_mapped, when
from jaxdisc._runtime.jax_sparse import row_range
from jaxdisc._runtime.shards import shards
from jaxdisc._runtime.sparse import Sparse

# The size of an outer `vmap` is unknown while tracing, so blocks leave room for this many planes.
_MAPPED_PLANES = 4096
# Below this many rows a matrix product no longer runs at full speed.
_FEWEST_ROWS = 64

Step = Callable[..., Any]


def summed(totals: Any) -> Any:
    """Merge sums."""
    return jax.tree.map(lambda a: xp.sum(a, axis=0, dtype=a.dtype), totals)


def fold_rows(
    step: Step,
    merge: Step,
    start: Any,
    x: Array,
    per_row: Any,
    *,
    operands: Any = (),
    planes: int = 1,
    copies: bool = True,
    numbered: bool = False,
    outer: int = _MAPPED_PLANES,
    blocks: int = 1,
) -> Any:
    """Return `total` after `total = step(total, x[block], per_row[..., block])` for all blocks.

    Args:
        step: Folds in one block. Each shard's blocks come in order.
        merge: Joins totals that are stacked along a first axis.
        start: The total of no rows. The first step may broadcast it.
        x: `[n, d]`.
        per_row: A pytree of `[..., n]` arrays.
        operands: The arrays that `step` closes over, in case a `vmap` runs over them.
        planes: How many values `step` computes for each row.
        copies: Whether `step` builds an array like `x`. If not, one plane takes all rows at once,
            because cutting a block out of `x` would cost as much as the product.
        numbered: Whether `step` takes the rows' indices as a last argument.
        outer: How many times as many planes a `vmap` over the operands may bring.
        blocks: How many of the plan's blocks to take as one, if `step` has a high fixed cost.
    """
    indexed = step if numbered else lambda total, x, per_row, _: step(total, x, per_row)
    if jax.export.is_symbolic_dim(n := x.shape[0]):  # No size of block is known to fit.
        return indexed(start, x, per_row, jnp.arange(n, dtype=jnp.uint32))
    fold = functools.partial(_fold, indexed, merge, start, x, per_row)
    return _by_size(fold, (operands, x, per_row), *block_rows(x, planes, outer, copies, blocks))


def map_rows(
    function: Callable[[Any], Array], x: Array | Sparse, *, operands: Any = (), planes: int = 1
) -> Array:
    """Return `function(x)`, which turns `[n, d]` into `[..., n]`, a block of rows at a time.

    x may also be `[*N, d]`, which gives `[..., *N]`. The other arguments are as in `fold_rows`.
    """
    if x.ndim != 2:
        assert not isinstance(x, Sparse)
        flat = map_rows(function, x.reshape(-1, x.shape[-1]), operands=operands, planes=planes)
        return flat.reshape(flat.shape[:-1] + x.shape[:-1])
    if jax.export.is_symbolic_dim(n := x.shape[0]) or n == 0:
        return function(x)
    whole = jax.eval_shape(function, x)
    if isinstance(x, Sparse):

        def scatter(out: Array, x: Sparse, _: Any, index: Array, real: Array | None) -> Array:
            places = index if real is None else jnp.where(real, index, n)
            return out.at[..., places].set(function(x), mode="drop")

        empty = jnp.zeros(whole.shape, whole.dtype)
        return fold_sparse_rows(scatter, empty, x, (), operands=operands, planes=planes)

    def write(out: Array, x: Array, _: Any, index: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(out, function(x), index[0], out.ndim - 1)

    def in_blocks(size: int) -> Array:
        if size >= n:
            return function(x)
        count = shards(n)
        empty = jnp.zeros((*whole.shape[:-1], n // count), whole.dtype)
        fill = functools.partial(_fold_shard, write, empty, max(size // count, 1), per_row=())
        if count == 1:
            return fill(x)
        return jax.vmap(fill, out_axes=-2)(x.reshape(count, n // count, -1)).reshape(whole.shape)

    return _by_size(in_blocks, (operands, x), *block_rows(x, planes, _MAPPED_PLANES, True))


def rows_at(x: Array | Sparse, index: Array) -> Array:
    """Return `x[index]`, as dense rows."""
    if isinstance(x, Sparse) or x.dtype != jnp.bfloat16:
        return x[index]

    # A CPU would widen all of x to gather from it in a loop, or to scatter a gradient into it.
    def step(total: Array, x: Array, _: Any, rows: Array) -> Array:
        place = index.astype(jnp.int32) - rows[0].astype(jnp.int32)
        found = (
            x.astype(jnp.float32)
            .at[place]
            .get(mode="fill", fill_value=0, wrap_negative_indices=False)
        )
        return total + found

    return fold_rows(step, summed, 0.0, x, (), numbered=True, outer=1)


def block_rows(x: Array, planes: int, outer: int, copies: bool, blocks: int = 1) -> tuple[int, int]:
    """Return the rows in a block under a `vmap`, and under none."""
    (n, d), values = x.shape, blocks * xp.current_plan().block
    fewest = min(_FEWEST_ROWS, max(values // (d + 1), 1))
    alone = n if planes == 1 and not copies else min(n, max(values // (planes + d), fewest))
    return min(alone, max(values // (planes * outer), fewest)), alone


def _by_size(fold: Callable[[int], Any], arrays: Any, mapped: int, alone: int) -> Any:
    """Fold in blocks of the size that suits a `vmap` over any of the arrays, or none."""
    if mapped == alone:
        return fold(alone)
    # Branches share the places of their residuals, so a `vmap` of a gradient would copy the labels
    # for each plane, into a place where the other branch keeps its margins.
    sizes = mapped, alone
    return if_mapped(
        arrays,
        *(jax.checkpoint(functools.partial(fold, size), prevent_cse=False) for size in sizes),
    )


def _fold(step: Step, merge: Step, start: Any, x: Array, per_row: Any, size: int) -> Any:
    n, count = len(x), shards(len(x))
    if size >= n:
        return step(start, x, per_row, jnp.arange(n, dtype=jnp.uint32))
    if count == 1:
        return _fold_shard(step, start, size, x, per_row)
    # Each shard keeps its own total, so a sharded x sends one message and not one a block. For
    # the same reason it gets its own copy of what `step` closes over, to gather gradients in.
    per_row = jax.tree.map(
        lambda a: jnp.moveaxis(a.reshape(*a.shape[:-1], count, -1), -2, 0), per_row
    )
    parts = x.reshape(count, n // count, x.shape[1]), per_row, jnp.arange(0, n, n // count)
    fold = functools.partial(_fold_shard, step, start, max(size // count, 1))
    closed, shared = jax.closure_convert(fold, *jax.tree.map(lambda a: a[0], parts))
    return merge(jax.vmap(closed)(*parts, *(lax.broadcast(a, (count,)) for a in shared)))


def _fold_shard(
    step: Step, start: Any, size: int, x: Array, per_row: Any, offset: Array | int = 0
) -> Any:
    blocks, head = divmod(len(x) - 1, size)
    head += 1
    leaves, structure = jax.tree.flatten(per_row)
    arrays = [(x, 0), *((a, a.ndim - 1) for a in leaves)]

    def apply(total: Any, first: Array | int, length: int, sources: list[Array]) -> Any:
        cut = [_cut(lax.stop_gradient(a), first, length, axis) for a, axis in arrays]
        parts = list(map(_read, cut, sources))
        index = (offset + first + jnp.arange(length)).astype(jnp.uint32)
        return step(total, parts[0], jax.tree.unflatten(structure, parts[1:]), index)

    def stacked(a: Array, axis: int) -> Array:
        shape = a.shape[:axis] + (blocks, size) + a.shape[axis + 1 :]
        return jnp.moveaxis(lax.slice_in_dim(a, head, None, axis=axis).reshape(shape), axis, 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(total: Any, block: tuple[Array, list[Array]]) -> Any:
        first, sources = block
        return apply(total, first, size, sources), None

    total = apply(start, 0, head, [lax.slice_in_dim(a, 0, head, axis=k) for a, k in arrays])
    if not blocks:
        return total
    firsts = head + size * jnp.arange(blocks)
    return xp.scan(body, total, (firsts, [stacked(*a) for a in arrays]))[0]


def _cut(a: Array, first: Array | int, length: int, axis: int) -> Array:
    # jaxlib 0.10.2 widens bfloat16 to slice it on a CPU, and does that to the whole array ahead of
    # the loop, unless the array seems to change with the turn. 0.12 needs no barrier.
    if a.dtype == jnp.bfloat16:
        a, first = lax.optimization_barrier((a, first))
    return lax.dynamic_slice_in_dim(a, first, length, axis)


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


def fold_sparse_rows(
    step: Step,
    start: Any,
    x: Sparse,
    per_row: Any,
    *,
    operands: Any = (),
    planes: int = 1,
    outer: int = _MAPPED_PLANES,
    blocks: int = 1,
) -> Any:
    """Do as `fold_rows` does, with `total = step(total, x[block], per_row[..., block], i, real)`.

    The rows `i` of a block are padded to one length. `real` marks the others, or is None for all.
    """
    n, values = len(x), blocks * xp.current_plan().block

    # A gradient in the planes is added up once a block, so a block has as many entries as a plane.
    def depth(values: int) -> int:
        return min(max(values, x.width, _FEWEST_ROWS), n)

    def fold(size: int) -> Any:
        if size == n:
            return step(start, x, per_row, jnp.arange(n, dtype=jnp.uint32), None)
        return _fold_sparse(step, start, x, per_row, size)

    alone = n if planes == 1 else depth(values // planes)
    return _by_size(
        fold, (operands, x, per_row), min(depth(values // (planes * outer)), alone), alone
    )


def _fold_sparse(step: Step, start: Any, x: Sparse, per_row: Any, size: int) -> Any:
    """Fold blocks of as many whole rows as fit in `size` entries, which must be at least d."""
    n = len(x)
    # Twice the usual number of rows, so that the entries seldom go spare.
    depth = min(-(-2 * size * n // max(x.size, 1)), size)

    def end_of(first: Array) -> Array:
        limit = x.starts[first] + jnp.minimum(size, x.size - x.starts[first])
        fitting = jnp.searchsorted(x.starts, limit, side="right").astype(first.dtype) - 1
        return jnp.minimum(fitting, first + depth)

    def apply(total: Any, first: Array, end: Array) -> Any:
        index = first + jnp.arange(depth, dtype=first.dtype)
        real, index = index < end, jnp.minimum(index, n - 1)
        own = jax.tree.map(lambda a: a[..., index], per_row)
        return step(
            total, row_range(x, first, end, depth, size), own, index.astype(jnp.uint32), real
        )

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(total: Any, edges: tuple[Array, Array]) -> tuple[Any, None]:
        return when(edges[0] < n, lambda: apply(total, *edges), total), None

    # A block is full of rows, or holds over `size` entries with the next one. The last are empty.
    blocks = n // depth + 2 * -(-x.size // size) + 1
    ends = xp.scan(lambda first, _: (end_of(first),) * 2, jnp.int32(0), length=blocks)[1]
    return xp.scan(body, apply(start, jnp.int32(0), ends[0]), (ends[:-1], ends[1:]))[0]
