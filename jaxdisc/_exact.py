"""Scores and sums of rows with several more digits than their dtype's own arithmetic gives.

A proof rests on sums whose terms cancel. Each factor is split into a coarse part, a small integer
on a grid of powers of two, and the rest. Products of coarse parts add up without rounding, in any
order, so they can go through an ordinary matrix product. The rest is small, and so is its error.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdisc._batch import stripes
from jaxdisc._blocks import sweep_rows
from jaxdisc._numerics import epsilon, matmul, power_of_two
from jaxdisc._plane import Hyperplane
from jaxdisc._products import products

# Two coarse factors take a third of the digits each. The last third holds a sum of this many.
_RUN = 256


class Sums(NamedTuple):
    """`f(xᵢ)` for each row with a bound on its error, `Σ rᵢ (xᵢ − centre)`, and `Σ rᵢ`."""

    scores: Array
    errors: Array
    rows: Array
    total: Array


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum and exactly what it lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _split(a: Array, axis: int | tuple[()], parts: int = 3) -> tuple[Array, Array, Array]:
    """Return a coarse part with 1/`parts` of the digits, the rest, and the grid along `axis`."""
    bits = (jnp.finfo(a.dtype).nmant + 1) // parts - 1
    grid = power_of_two(jnp.max(jnp.abs(a), axis=axis, keepdims=True) / 2**bits)
    coarse = jnp.round(a / grid) * grid
    return coarse, a - coarse, grid


def _sum(a: Array) -> tuple[Array, Array]:
    """Return the sum over the first axis, as an exact part and a small one."""
    coarse, rest, _ = _split(a, 0, parts=2)
    return jnp.sum(coarse, axis=0), jnp.sum(rest, axis=0)


def score_at(plane: Hyperplane, point: Array) -> Array:
    """Return `f(point)`, where `b` may cancel nearly all of `w·point`."""
    (w, w_rest, _), (x, x_rest, _) = _split(plane.w, (), parts=2), _split(point, (), parts=2)
    main, side = _sum(w * x)
    return (main + plane.b) + (side + jnp.sum(w * x_rest + w_rest * point))


def exact_sums(plane: Hyperplane, x: Array, r: Array, centre: Array) -> Sums:
    """Return the plane's scores and the `r`-weighted sums, in one pass over finite rows.

    The plane and the size of `r` must be `pinned`.
    """
    at_centre, count, size = score_at(plane, centre), stripes(len(x)), jnp.abs(plane.w)

    def run(x: Array, r: Array) -> tuple[Array, Array, Array, Array]:
        z, lost = _two_sum(x, -centre[None])
        coarse, rest, grid = _split(z, 0)
        rest, grid = rest + lost, grid[0]
        w = _split(plane.w * grid, 0)[0] / grid
        small = products(plane.w - w, coarse) + products(plane.w, rest)
        scores = (products(w, coarse) + at_centre) + small
        # What is rounded is no larger than the grid, and no larger than the row itself.
        inexact = jnp.minimum(matmul(size, grid), products(size, jnp.abs(z)))
        errors = epsilon(z) * (inexact + jnp.abs(scores) + jnp.abs(at_centre))

        r_coarse, r_rest, _ = _split(r, 0)
        main = jnp.append(matmul(r_coarse, coarse), jnp.sum(r_coarse))
        side = jnp.append(matmul(r_rest, coarse) + matmul(r, rest), jnp.sum(r_rest))
        return main, side, scores, errors

    def step(totals: tuple[Array, Array], x: Array, r: Array) -> Any:
        depth = len(x) // count
        runs = -(-depth // _RUN)
        length = -(-depth // runs)

        def in_runs(a: Array, fill: Array) -> Array:
            a = a.reshape(count, depth, -1)
            spare = jnp.broadcast_to(fill, (count, runs * length - depth, a.shape[2]))
            return jnp.concatenate([a, spare], axis=1).reshape(count * runs, length, -1)

        main, side, *per_row = jax.vmap(run)(in_runs(x, centre), in_runs(r, zero[0])[..., 0])
        main, small = _sum(main) if len(main) > 1 else (main[0], 0)
        total, lost = _two_sum(totals[0], main)
        per_row = [a.reshape(count, -1)[:, :depth].ravel() for a in per_row]
        return (total, totals[1] + lost + small + jnp.sum(side, axis=0)), per_row

    zero = jnp.zeros(x.shape[1] + 1, x.dtype)
    (total, small), (scores, errors) = sweep_rows(step, (zero, zero), x, r, fewest=_RUN)
    total = total + small
    return Sums(scores, errors, total[:-1], total[-1])
