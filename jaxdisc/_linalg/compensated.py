"""Scores and sums of rows with several more digits than their dtype's own arithmetic gives.

A proof rests on sums whose terms cancel. Each factor is split into a coarse part, a small integer
on a grid of powers of two, and the rest. Products of coarse parts add up without rounding, in any
order, so they can go through an ordinary matrix product. The rest is small, and so is its error.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg import sparse_sums
from jaxdisc._linalg.design import Design
from jaxdisc._linalg.double_word import add, exact_sum, on_grid, score_at, split
from jaxdisc._linalg.sampling import rough_median, spread_rows
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, epsilon, matmul, power_of_two, two_sum
from jaxdisc._runtime.sparse import Sparse

# A run of rows is added up without rounding. A block holds one, up to this many values.
_WIDEST_RUN = 2**19
# A row is far if it has an entry this many times as large as is usual in that feature.
_FAR = 256


class Sums(NamedTuple):
    """Sums over the centred rows `zᵢ = xᵢ − centre`, for a vector w and row weights r.

    Attributes:
        scores: `w·zᵢ` for each row.
        errors: How far each score may be off.
        sizes: `Σⱼ |wⱼ zᵢⱼ|` for each row. Rounding w or z moves a score by eps times this.
        lengths: `‖zᵢ‖` for each row.
        rows: `Σ rᵢ zᵢ`.
        rows_error: How far each entry of that may be off.
        spread: `Σ |rᵢ zᵢ|` for each feature.
        total: `Σ rᵢ`.
    """

    scores: Array
    errors: Array
    sizes: Array
    lengths: Array
    rows: Array
    rows_error: Array
    spread: Array
    total: Array


def plane_scores(plane: Hyperplane, centre: Array, sums: Sums) -> tuple[Array, Array]:
    """Return `f(xᵢ)` from the sums of `plane.w`, and how far each may be off.

    At w = 0 the scores are exactly b, and the sums may be those of any w.
    """
    eps, at_centre = epsilon(centre), score_at(plane, centre)
    cancelled = len(centre) * eps * matmul(xp.abs(plane.w), xp.abs(centre))
    scores = sums.scores + at_centre
    errors = sums.errors + eps * (cancelled + xp.abs(at_centre) + xp.abs(scores) / 2)
    tilted = xp.any(plane.w != 0)
    return xp.where(tilted, scores, plane.b), xp.where(tilted, errors, 0)


def exact_sums(design: Design, w: Array, r: Array, thorough: Array | bool = True) -> Sums:
    """Return the sums, in one pass over finite rows. `w` and `r` must have passed a `barrier`.

    Plain float64 sums are far faster, where the backend has them. They serve float32 rows, and may
    serve float64 rows until the sums have to be `thorough`. The errors say which was used.
    """
    if isinstance(design.z, Sparse):
        return Sums._make([*sparse_sums.sums(design, w, r, thorough), exact_sum(r)])
    return xp.accurately(_plain_sums, _split_sums, thorough, design, w, r)


def _plain_sums(design: Design, w: Array, r: Array) -> Sums:
    centre, wide = (a.astype(np.float64) for a in (design.offset, w))

    def step(totals: tuple[Array, Array], x: Array, r: Array) -> Any:
        z = xp.asarray(x, np.float64) - centre[None]
        size = xp.abs(x - design.offset[None])
        totals = totals[0] + matmul(r.astype(z.dtype), z), totals[1] + matmul(xp.abs(r), size)
        squares = matmul(size * size, xp.ones_like(w))
        return totals, (matmul(wide, z.T).astype(w.dtype), matmul(xp.abs(w), size.T), squares)

    start = xp.zeros_like(wide), xp.zeros_like(w)
    totals, (scores, sizes, squares) = xp.sweep_rows(step, start, design.z, r)
    rows, spread, eps = xp.sum(totals[0], 0).astype(w.dtype), xp.sum(totals[1], 0), epsilon(w)
    errors = dot_rounding(wide, len(w)) * sizes + eps / 2 * xp.abs(scores)
    rows_error = dot_rounding(wide, len(r)) * spread + eps / 2 * xp.abs(rows)
    return Sums(scores, errors, sizes, xp.sqrt(squares), rows, rows_error, spread, exact_sum(r))


def _split_sums(design: Design, w: Array, r: Array) -> Sums:
    (x, centre), zero = design, xp.zeros_like(w)
    usual = rough_median(xp.abs(xp.take(x, spread_rows(len(x), None)) - centre[None]))
    run = functools.partial(_run, w, centre, xp.where(usual > 0, 1 / (_FAR * usual), 0))

    def step(totals: tuple[Array, ...], x: Array, r: Array) -> Any:
        runs = -(-len(x) // _third(w))
        length = -(-len(x) // runs)

        def in_runs(a: Array, fill: Array) -> Array:
            spare = xp.zeros((runs * length - len(a), *a.shape[1:]), a.dtype) + fill[None]
            return xp.concatenate([a, spare]).reshape(runs, length, *a.shape[1:])

        parts, slip, spread, *per_row = xp.vmap(run)(in_runs(x, centre), in_runs(r, zero[0]))
        parts = parts.reshape(-1, len(w))
        total, small = add(totals[:2], xp.compensated_sum(parts, xp.zeros_like(parts)))
        # The runs round independently, so their errors add in squares.
        slip, spread = totals[2] + xp.sum(slip * slip, axis=0), totals[3] + xp.sum(spread, axis=0)
        return (total, small, slip, spread), [a.ravel()[: len(x)] for a in per_row]

    fewest = min(_third(w), max(_WIDEST_RUN // len(w), 4))
    (total, small, slip, spread), per_row = xp.sweep_rows(step, (zero,) * 4, x, r, fewest=fewest)
    total = xp.add(*xp.compensated_sum(total, small))
    rows_error = epsilon(x) * (xp.sqrt(xp.sum(slip, axis=0)) + xp.abs(total) / 2)
    return Sums._make([*per_row, total, rows_error, xp.sum(spread, axis=0), exact_sum(r)])


def _third(like: Array) -> int:
    """Return 2 to a third of the digits. Two coarse factors leave room for a sum of so many."""
    return 2 ** ((np.finfo(like.dtype).nmant + 1) // 3)


def _run(w: Array, centre: Array, per_unit: Array, x: Array, r: Array) -> tuple[Array, ...]:
    """Return parts of `Σ rᵢzᵢ`, their error in eps, the spread, and each row's four values."""
    z, lost = two_sum(x, -centre[None])
    # A far row would coarsen the grid of all, so it is scaled down, and its weight up.
    far = power_of_two(xp.maximum(xp.max(xp.abs(z) * per_unit[None], axis=1), 1))
    shrink = xp.divide(1, far)[:, None]
    z, lost, r = z * shrink, lost * shrink, r * far
    size, finer = xp.abs(z), float(_third(z))
    peak = xp.max(size, axis=0)
    coarse, fine, grid = split(z, peak[None])
    middle, rest = on_grid(fine, grid / finer)
    rest, grid = rest + lost, grid[0]

    # A large C or a thin margin multiplies the errors, so a second level of products is exact too.
    in_steps = xp.where(peak > 0, w * grid, 0)
    w_coarse, w_rest, w_grid = split(in_steps, xp.max(xp.abs(in_steps)))
    w_parts = xp.divide(xp.stack([w_coarse, *on_grid(w_rest, w_grid / finer)]), grid[None])
    main, second, small = matmul(w_parts, coarse.T)
    third, smaller = matmul(xp.divide(xp.stack([w_coarse, w_rest]), grid[None]), middle.T)
    main, lost = two_sum(main, second + third)
    small = small + smaller + matmul(rest, w)
    # Only the small parts' products are rounded, and they are no larger than the row's own.
    scores, sizes = main + (lost + small), matmul(size, xp.abs(w))
    rounded = xp.minimum(
        xp.sum(xp.abs(in_steps) / finer + xp.abs(w_parts[2]) * peak + xp.abs(w_rest)), sizes
    )
    errors = epsilon(z) * (rounded + xp.abs(scores) / 2)
    errors = errors + dot_rounding(z, len(w)) * xp.abs(small)

    r_coarse, r_rest, r_grid = split(r, xp.max(xp.abs(r)))
    r_parts = xp.stack([r_coarse, *on_grid(r_rest, r_grid / finer)])
    others = matmul(xp.stack([r_coarse, r_rest]), middle), matmul(r, rest)[None]
    parts, spread = xp.concatenate([matmul(r_parts, coarse), *others]), matmul(xp.abs(r), size)
    slip = xp.minimum((1 + len(r) ** 0.5 / 2) * xp.sum(xp.abs(r)) * grid / finer, spread)
    lengths = xp.sqrt(xp.sum(z * z, axis=1))
    return parts, slip, spread, *(far * a for a in (scores, errors, sizes, lengths))
