"""Minima and sums of margins over rows, for any number of planes, in bounded memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxdisc._measure.rows import Rows, fault_status, row_faults
from jaxdisc._measure.scores import guarded_scores, rescaled, score_rounding, scores
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import HIGHEST, least, poison, ranked, same_rank
from jaxdisc._runtime.row_blocks import Step, rows_at, summed
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._runtime.tangents import custom_jvp


def least_of(totals: Array) -> Array:
    """Merge minima."""
    return xp.min(totals, axis=0)


def aligned(plane: Hyperplane, rows: Rows) -> tuple[Hyperplane, Rows]:
    """Give a plane and its rows the same number of leading axes."""
    w, b, rows = same_rank((plane.w, plane.b[..., None], rows))
    return Hyperplane(w, b[..., 0]), rows


def fold_planes(
    step: Step,
    merge: Step,
    start: Any,
    plane: Hyperplane,
    x: Array,
    rows: Rows,
    copies: bool = False,
    numbered: bool = False,
    **sizes: Any,
) -> Any:
    """Run `fold_rows`, by default in blocks that suit the number of planes and problems."""
    sizes = {"operands": plane, "planes": problem_count((plane.w, rows)), **sizes}
    if not isinstance(x, Sparse):
        copies = copies or x.dtype != plane.w.dtype
        return xp.fold_rows(step, merge, start, x, rows, copies=copies, numbered=numbered, **sizes)

    def masked(total: Any, x: Sparse, rows: Rows, index: Array, real: Array | None) -> Any:
        if real is not None:
            real = xp.broadcast_to_rank(real, plane.w.ndim)
            rows = rows._replace(where=real if rows.where is None else rows.where & real)
        return step(total, x, rows, index) if numbered else step(total, x, rows)

    return xp.fold_sparse_rows(masked, start, x, rows, **sizes)


def problem_shape(tree: Any) -> tuple[int, ...]:
    """Return the shape that the leading axes of some vectors broadcast to."""
    return jnp.broadcast_shapes(*(a.shape[:-1] for a in jax.tree.leaves(tree)))


def problem_count(tree: Any) -> int:
    """Return how many problems that is."""
    return math.prod(problem_shape(tree))


def rows_status(rows: Rows) -> Array:
    """Return `BAD_LABELS`, `BAD_WEIGHTS` or 0 for each problem."""
    if rows.y.dtype == bool and rows.weight is None:
        return xp.zeros(problem_shape(rows), xp.int32)

    def step(faults: Array, _: Array, rows: Rows) -> Array:
        return faults | row_faults(rows)

    no_features = xp.zeros((rows.y.shape[-1], 0))
    faults = xp.fold_rows(
        step,
        lambda found: xp.any(found, axis=0),
        False,
        no_features,
        same_rank(rows),
        planes=problem_count(rows),
    )
    return fault_status(faults)


def _oriented(f: Array, rows: Rows) -> Array:
    """Return the functional margins, or |f| if there are no labels."""
    return xp.abs(f) if rows.y is None else f * rows.signs(f.dtype)


def _margins(plane: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike = HIGHEST) -> Array:
    """Return the `_oriented` scores."""
    if rows.y is None:
        return xp.abs(scores(plane, x, precision))
    return scores(plane, x, precision, rows.signs(plane.w.dtype))


def least_distance(
    plane: Hyperplane, x: Array, rows: Rows, ord: float = 2, precision: PrecisionLike = HIGHEST
) -> Array:
    """Return the margin of a plane of floats, or its clearance if `rows` has no labels."""
    plane, rows = aligned(plane, rows)
    plane, length = rescaled(plane, ord)
    lowest = _lowest(precision, plane, x, rows)
    return poison(lowest, ~xp.isfinite(lowest)) / length


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _lowest(precision: PrecisionLike, plane: Hyperplane, x: Array, rows: Rows) -> Array:
    def step(lowest: Array, x: Array, rows: Rows) -> Array:
        return xp.minimum(lowest, least(_margins(plane, x, rows, precision), rows.kept))

    return fold_planes(step, least_of, xp.inf, plane, x, rows)


@_lowest.defjvp
def _lowest_jvp(precision: PrecisionLike, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # A minimum moves as the row that attains it does, so derivatives need that row alone.
    plane, x, rows = primals
    lowest, row, sign = _nearest_row(precision, *lax.stop_gradient(primals))

    def at_row(plane: Hyperplane, x: Array) -> Array:
        w = jnp.broadcast_to(plane.w, row.shape + x.shape[1:])
        m = sign * (jnp.sum(w * rows_at(x, row).astype(w.dtype), axis=-1) + plane.b)
        return lowest + (m - lax.stop_gradient(m))

    return jax.jvp(at_row, (plane, x), tangents[:2])


def _nearest_row(
    precision: PrecisionLike, plane: Hyperplane, x: Array, rows: Rows
) -> tuple[Array, Array, Array]:
    """Return the least margin, its row, and the sign that turned that row's f into it."""

    def step(best: Any, x: Array, rows: Rows, index: Array) -> Any:
        f = scores(plane, x, precision)
        m = ranked(_oriented(f, rows), rows.kept)
        lowest = jnp.min(m, axis=-1)
        negative = f < 0 if rows.y is None else rows.signs(f.dtype) < 0
        # One integer holds the row and its sign, so that a plain minimum finds both.
        code = 2 * lax.broadcast_to_rank(index, m.ndim) + negative.astype(index.dtype)
        code = jnp.min(jnp.where(m == lowest[..., None], code, ~jnp.uint32(0)), axis=-1)
        return jnp.minimum(best[0], lowest), jnp.where(lowest < best[0], code, best[1])

    def merge(best: tuple[Array, Array]) -> tuple[Array, Array]:
        lowest = least_of(best[0])
        return lowest, least_of(jnp.where(best[0] == lowest[None], best[1], ~jnp.uint32(0)))

    lowest, code = fold_planes(step, merge, (jnp.inf, 0), plane, x, rows, numbered=True)
    return lowest, code // 2, 1 - 2 * (code % 2).astype(lowest.dtype)


def least_sure_margin(plane: Hyperplane, x: Array, rows: Rows) -> Array:
    """Return the least of one plane's functional margins, each less its rounding error."""

    def step(lowest: Array, x: Array, rows: Rows) -> Array:
        x = x.astype(plane.w.dtype)
        error = score_rounding(plane, x)
        return xp.minimum(lowest, least(_margins(plane, x, rows) - error, rows.kept))

    return fold_planes(step, least_of, xp.inf, plane, x, rows, copies=True)


def weighted_sum(
    term: Callable[[Array], Array],
    plane: Hyperplane,
    x: Array,
    rows: Rows,
    precision: PrecisionLike = HIGHEST,
    oriented: Callable[[Array, Rows], Array] = _oriented,
) -> tuple[Array, Array]:
    """Return `Σ sᵢ term(mᵢ)` and `Σ sᵢ` over the kept rows, for an aligned plane and rows.

    `oriented` turns the scores into the margins m.
    """
    dtype = plane.w.dtype

    def step(totals: tuple[Array, Array], x: Array, rows: Rows) -> tuple[Array, Array]:
        if rows.kept is None:
            if oriented is _oriented:
                m = _margins(plane, x, rows, precision)
            else:
                m = oriented(scores(plane, x, precision), rows)
            count = xp.asarray(x.shape[0]).astype(dtype)
            return totals[0] + xp.sum(_keep_nan(term(m), m), axis=-1), totals[1] + count
        m = oriented(guarded_scores(plane, x, precision), rows)
        s, counted = xp.ones((), dtype), rows.kept
        if rows.weight is not None:
            s = rows.weight.astype(dtype)
            s = s if rows.where is None else xp.where(rows.where, s, 0)
        if rows.weight is not None and xp.has_derivatives:
            # A sound row of weight 0 adds 0, but keeps its derivative in that weight.
            y, probe = rows.y.astype(dtype), xp.stop_gradient(m)
            labelled = (y == 0) | (xp.abs(y) == 1) | (oriented is not _oriented)
            sound = xp.isfinite(probe) & xp.isfinite(term(probe)) & labelled
            counted = counted | sound
        m = xp.where(counted, m, 1)
        terms = s * xp.where(counted, _keep_nan(term(m), m), 0)
        weights = xp.where(counted, s, 0)
        return totals[0] + xp.sum(terms, axis=-1), totals[1] + xp.sum(weights, axis=-1)

    zero, masked = xp.zeros((), dtype), rows.kept is not None
    total, weight = fold_planes(step, summed, (zero, zero), plane, x, rows, copies=masked)
    return poison(total, xp.isnan(total)), weight


def share_of_rows(
    judged: Callable[[Array, Rows], tuple[Array, Array]],
    plane: Hyperplane,
    x: Array,
    rows: Rows,
    **sizes: Any,
) -> Array:
    """Return the weighted share of the kept rows that are right, or NaN if one is undefined.

    `judged(x, rows)` flags the rows of a block that are right, and those that are undefined.
    """
    dtype = plane.w.dtype

    # Counts are integers, because float32 stops counting at 2²⁴.
    def step(totals: tuple[Array, ...], x: Array, rows: Rows) -> tuple[Array, ...]:
        right, undefined = judged(x, rows)
        kept = xp.ones(rows.y.shape, bool) if rows.kept is None else rows.kept
        if rows.weight is None:
            flags = [a if rows.where is None else kept & a for a in (right, kept, undefined)]
            new = [xp.count_nonzero(a, axis=-1) for a in flags]
        else:
            s = rows.weight.astype(dtype)
            s = s if rows.where is None else xp.where(rows.where, s, 0)
            new = [xp.sum(a, axis=-1) for a in (xp.where(right, s, 0), s)]
            new.append(xp.count_nonzero(kept & undefined, axis=-1))
        return tuple(total + a for total, a in zip(totals, new, strict=True))

    zero = 0 if rows.weight is None else xp.zeros((), dtype)
    right, total, undefined = fold_planes(step, summed, (zero, zero, 0), plane, x, rows, **sizes)
    share = xp.where(right == total, 1, right.astype(dtype) / total.astype(dtype))
    return poison(share, (undefined > 0) | (total == 0) | ~xp.isfinite(total))


def _keep_nan(terms: Array, m: Array) -> Array:
    """Return `terms`, with NaN wherever the margin was: a user's loss may swallow it."""
    if np.shape(terms) != m.shape:
        raise ValueError(
            f"loss must be elementwise, but turned shape {m.shape} into {np.shape(terms)}"
        )
    return xp.where(xp.isnan(m), xp.nan, xp.asarray(terms, m.dtype))
