"""Scores and sums of rows with several more digits than their dtype's own arithmetic gives.

A proof rests on sums whose terms cancel. Each factor is split into a coarse part, a small integer
on a grid of powers of two, and the rest. Products of coarse parts add up without rounding, in any
order, so they can go through an ordinary matrix product. The rest is small, and so is its error.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdisc._linalg.sampling import rough_median, spread_rows
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.numerics import dot_rounding, epsilon, matmul, norm, power_of_two
from jaxdisc._runtime.row_blocks import sweep_rows

# Two coarse factors take a third of the digits each. The last third holds a sum of this many.
_RUN = 256
# Wide data goes in shorter runs, of about this many values.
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


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum and exactly what it lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _split(a: Array, size: Array, parts: int = 3) -> tuple[Array, Array, Array]:
    """Return a coarse part with 1/`parts` of the digits, the rest, and the grid for this `size`."""
    bits = (jnp.finfo(a.dtype).nmant + 1) // parts - 1
    grid = power_of_two(size / 2**bits)
    return *_on_grid(a, grid), grid


def _size(vector: Array) -> Array:
    """Return the largest magnitude. Reducing a pair takes one kernel on a CPU, and not three."""
    zeros = (np.zeros((), vector.dtype),) * 2
    return lax.max(
        *lax.reduce((vector, -vector), zeros, lambda a, b: tuple(map(lax.max, a, b)), (0,))
    )


def _reciprocal(power: Array) -> Array:
    """Return 1 over a power of two. Unlike a division, this needs no kernel of its own."""
    whole = jnp.dtype(f"uint{jnp.finfo(power.dtype).bits}")
    twice_one = 2 * np.ones((), power.dtype).view(whole)
    return lax.bitcast_convert_type(twice_one - lax.bitcast_convert_type(power, whole), power.dtype)


def _on_grid(a: Array, grid: Array) -> tuple[Array, Array]:
    """Return the nearest multiples of a power of two, and the rest."""
    grid = jnp.maximum(grid, jnp.finfo(a.dtype).tiny)
    coarse = jnp.round(a * _reciprocal(grid)) * grid
    return coarse, a - coarse


def _add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Add numbers that each have a main part and a small one."""
    total, lost = two_sum(a[0], b[0])
    return total, lost + (a[1] + b[1])


def _sum(main: Array, small: Array) -> tuple[Array, Array]:
    """Return the sum of `main + small` over the first axis, as a main part and a small one."""
    return lax.reduce((main, small), (np.zeros((), main.dtype),) * 2, _add, (0,))


def exact_sum(terms: Array) -> Array:
    """Return the sum of a vector, as if it were added in twice the precision."""
    return jnp.add(*_sum(terms, jnp.zeros_like(terms)))


def score_at(plane: Hyperplane, point: Array) -> Array:
    """Return `f(point)`, where `b` may cancel nearly all of `w·point`."""
    # Dekker's product: halves of the digits multiply without rounding.
    (w, w_rest, _), (x, x_rest, _) = (_split(a, jnp.abs(a), parts=2) for a in (plane.w, point))
    main, small = _sum(*_add(two_sum(w * x, w * x_rest), two_sum(w_rest * x, w_rest * x_rest)))
    return (main + plane.b) + small


def plane_scores(plane: Hyperplane, centre: Array, sums: Sums) -> tuple[Array, Array]:
    """Return `f(xᵢ)` from the sums of `plane.w`, and how far each may be off.

    At w = 0 the scores are exactly b, and the sums may be those of any w.
    """
    eps, at_centre = epsilon(centre), score_at(plane, centre)
    cancelled = len(centre) * eps * matmul(jnp.abs(plane.w), jnp.abs(centre))
    scores = sums.scores + at_centre
    errors = sums.errors + eps * (cancelled + jnp.abs(at_centre) + jnp.abs(scores) / 2)
    tilted = jnp.any(plane.w != 0)
    return jnp.where(tilted, scores, plane.b), jnp.where(tilted, errors, 0)


def exact_sums(w: Array, x: Array, r: Array, centre: Array) -> Sums:
    """Return the sums, in one pass over finite rows. `w` and the size of `r` must be `barrier`."""
    size, finer = jnp.abs(w), 2.0 ** ((jnp.finfo(x.dtype).nmant + 1) // 3)
    usual = rough_median(jnp.abs(x[spread_rows(len(x), None)] - centre[None]))
    per_unit = jnp.where(usual > 0, 1 / (_FAR * usual), 0)

    def run(x: Array, r: Array) -> tuple[Array, ...]:
        z, lost = two_sum(x, -centre[None])
        # A far row would coarsen the grid of all, so it is scaled down, and its weight up.
        far = power_of_two(jnp.maximum(jnp.max(jnp.abs(z) * per_unit[None], axis=1), 1))
        shrink = _reciprocal(far)[:, None]
        z, lost, r = z * shrink, lost * shrink, r * far
        peak = jnp.max(jnp.abs(z), axis=0)
        coarse, fine, grid = _split(z, peak[None])
        middle, rest = _on_grid(fine, grid / finer)
        rest, grid = rest + lost, grid[0]
        in_steps = jnp.where(peak > 0, w * grid, 0)
        w_coarse = _split(in_steps, _size(in_steps))[0] / grid
        main, small = matmul(coarse, jnp.column_stack([w_coarse, w - w_coarse])).T
        small += matmul(middle + rest, w)
        scores = main + small
        # Only the small parts' products are rounded, and they are no larger than the row's own.
        sizes = matmul(jnp.abs(z), size)
        rounded = jnp.minimum(jnp.sum(jnp.abs(in_steps) + jnp.abs(w - w_coarse) * peak), sizes)
        errors = dot_rounding(z, len(w)) * jnp.abs(small) + epsilon(z) * (
            rounded + jnp.abs(scores) / 2
        )

        # C multiplies the error of these sums twice over, so they keep a second level exact.
        r_coarse, r_rest, r_grid = _split(r, _size(r))
        r_parts = r_coarse, *_on_grid(r_rest, r_grid / finer)
        others = matmul(jnp.stack([r_coarse, r_rest]), middle), matmul(r, rest)[None]
        parts = jnp.concatenate([matmul(jnp.stack(r_parts), coarse), *others])
        spread = matmul(jnp.abs(r), jnp.abs(z))
        slip = epsilon(z) * jnp.minimum(8 * jnp.sum(jnp.abs(r)) * grid / finer, spread)
        lengths = jnp.sqrt(jnp.sum(z * z, axis=1))
        return parts, slip, spread, *(far * a for a in (scores, errors, sizes, lengths))

    def step(totals: tuple[Array, ...], x: Array, r: Array) -> Any:
        runs = -(-len(x) // _RUN)
        length = -(-len(x) // runs)

        def in_runs(a: Array, fill: Array) -> Array:
            spare = jnp.broadcast_to(fill, (runs * length - len(a), *a.shape[1:]))
            return jnp.concatenate([a, spare]).reshape(runs, length, *a.shape[1:])

        parts, slip, spread, *per_row = jax.vmap(run)(in_runs(x, centre), in_runs(r, zero[0]))
        parts = lax.collapse(parts, 0, 2)
        total, small = _add((totals[0], totals[1]), _sum(parts, jnp.zeros_like(parts)))
        # The runs round independently, so their errors add in squares.
        slip = jnp.hypot(totals[2], norm(slip.T))
        per_row = [a.ravel()[: len(x)] for a in per_row]
        return (total, small, slip, totals[3] + jnp.sum(spread, axis=0)), per_row

    zero = jnp.zeros(x.shape[1], x.dtype)
    fewest = min(_RUN, max(_WIDEST_RUN // x.shape[1], 4))
    (total, small, slip, spread), per_row = sweep_rows(step, (zero,) * 4, x, r, fewest=fewest)
    total = jnp.add(*_sum(total, small))
    rows_error = norm(slip.T) + epsilon(x) / 2 * jnp.abs(total)
    return Sums._make([*per_row, total, rows_error, jnp.sum(spread, axis=0), exact_sum(r)])
