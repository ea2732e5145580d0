"""Choose the last digits of the multipliers, so that Σαyx keeps its digits in large features.

Rounding α moves that sum by eps times its terms, which in a column of dollars can exceed all of w.
Matching pursuit takes the error back, a row at a time. Small multipliers and rows near the mean do
most of it, since they move the sum in the finest steps.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._linalg.compensated import Sums
from jaxdisc._runtime.numerics import epsilon, matmul, norm
from jaxdisc._runtime.products import products, row_sum

# So many rows may move, by this many eps of Σα in all. That keeps α balanced to rounding.
_MOST_MOVES, _BUDGET = 12, 2.0
# The pursuit ends at a move that removes less than this share of the squared residual.
_LEAST_GAIN = 0.02


class _State(NamedTuple):
    alpha: Array
    rows: Array
    total: Array
    budget: Array
    moves: Array


def pursue(
    x: Array,
    centre: Array,
    sign: Array,
    alpha: Array,
    limits: tuple[Array, Array],
    sums: Sums,
    mean: Array,
    target: Array,
    enough: Array,
) -> tuple[Array, Sums]:
    """Move α within its `limits` until Σαy(x − centre − mean) is near `enough` to the `target`.

    `sums` are the exact sums of α about the centre. They are returned with it, up to date.
    """

    def residual(state: _State) -> Array:
        return target - (state.rows - state.total * mean)

    def going(state: _State) -> Array:
        return (state.moves < _MOST_MOVES) & (norm(residual(state)) > enough)

    def move(state: _State) -> _State:
        left = residual(state)
        directions = jnp.stack([left, mean])
        along, shift = products(directions, x) - matmul(directions, centre)[:, None]
        along = sign * (along - matmul(left, mean))
        square = sums.lengths * sums.lengths - 2 * shift + matmul(mean, mean)
        step = jnp.clip(along / square, -state.budget / 2, state.budget / 2)
        new = jnp.clip(state.alpha + step, *limits)
        gain = (new - state.alpha) * (2 * along - (new - state.alpha) * square)
        gain = jnp.where(gain > _LEAST_GAIN * matmul(left, left), gain, 0)
        rows = jnp.arange(len(x), dtype=jnp.argmax(gain).dtype)
        new = jnp.where((rows == jnp.argmax(gain)) & (gain > 0), new, state.alpha)
        r = sign * (new - state.alpha)
        return _State(
            alpha=new,
            rows=state.rows + jnp.sum(r) * (row_sum(jnp.sign(jnp.abs(r)), x) - centre),
            total=state.total + jnp.sum(r),
            budget=state.budget - jnp.sum(jnp.abs(r)),
            moves=jnp.where(jnp.any(gain > 0), state.moves + 1, _MOST_MOVES),
        )

    budget = _BUDGET * epsilon(x) * jnp.sum(alpha)
    end = lax.while_loop(going, move, _State(alpha, sums.rows, sums.total, budget, jnp.int32(0)))
    slip = jnp.where(end.budget < budget, _MOST_MOVES * epsilon(x) * jnp.abs(sums.rows), 0)
    return end.alpha, sums._replace(
        rows=end.rows, rows_error=sums.rows_error + slip, total=end.total
    )
