"""Choose the last digits of the multipliers, so that Σαyx keeps its digits in large features.

Rounding α moves that sum by eps times its terms, which in a column of dollars can exceed all of w.
Matching pursuit takes the error back, a row at a time. Small multipliers and rows near the mean do
most of it, since they move the sum in the finest steps.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.compensated import Sums
from jaxdisc._linalg.design import Design
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul, norm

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
    design: Design,
    sign: Array,
    alpha: Array,
    limits: tuple[Array, Array],
    sums: Sums,
    mean: Array,
    target: Array,
    enough: Array,
) -> tuple[Array, Sums]:
    """Move α within its `limits` until Σαy(z − mean) is near `enough` to the `target`.

    `sums` are the exact sums of α over the design's rows z. They are returned with it, up to date.
    """

    def residual(state: _State) -> Array:
        return target - (state.rows - state.total * mean)

    def going(state: _State) -> Array:
        return (state.moves < _MOST_MOVES) & (norm(residual(state)) > enough)

    def move(state: _State) -> _State:
        left = residual(state)
        along = sign * design.matvec(left, -matmul(left, mean))
        square = sums.lengths * sums.lengths - design.matvec(2 * mean, -matmul(mean, mean))
        step = xp.clip(along / square, -state.budget / 2, state.budget / 2)
        new = xp.clip(state.alpha + step, *limits)
        gain = (new - state.alpha) * (2 * along - (new - state.alpha) * square)
        gain = xp.where(gain > _LEAST_GAIN * matmul(left, left), gain, 0)
        new = xp.where(at_greatest(gain) & (gain > 0), new, state.alpha)
        r = sign * (new - state.alpha)
        return _State(
            alpha=new,
            rows=state.rows + xp.sum(r) * design.rmatvec(xp.sign(xp.abs(r))),
            total=state.total + xp.sum(r),
            budget=state.budget - xp.sum(xp.abs(r)),
            moves=xp.where(xp.any(gain > 0), state.moves + 1, _MOST_MOVES),
        )

    budget = _BUDGET * epsilon(alpha) * xp.sum(xp.abs(alpha))
    end = xp.while_loop(going, move, _State(alpha, sums.rows, sums.total, budget, xp.int32(0)))
    slip = xp.where(end.budget < budget, _MOST_MOVES * epsilon(alpha) * xp.abs(sums.rows), 0)
    return end.alpha, sums._replace(
        rows=end.rows, rows_error=sums.rows_error + slip, total=end.total
    )
