"""Scores and sums of rows with several more digits than their dtype's own arithmetic gives.

A proof rests on sums whose terms cancel. Each factor is split into a coarse part, a small integer
on a grid of powers of two, and the rest. Products of coarse parts add up without rounding, in any
order, so they can go through an ordinary matrix product. The rest is small, and so is its error.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._blocks import scan_rows, stripes
from jaxdisc._numerics import HIGHEST, epsilon, power_of_two
from jaxdisc._plane import Hyperplane

# Two coarse factors take a third of the digits each. The last third holds a sum of this many.
_RUN = 256

_einsum = functools.partial(jnp.einsum, precision=HIGHEST)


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


def pinned(tree: Any) -> Any:
    """Return the arrays as stored numbers, so that a proof is about the very ones that it returns.

    The compiler may otherwise compute a value again for each use, with or without a fused
    multiply-add. It can't look through a loop, here one that runs only to spread a NaN.
    """
    broken = jnp.isnan(jax.tree.leaves(tree)[0].ravel()[0])

    def spread(loop: tuple[Array, Any]) -> tuple[Array, Any]:
        return ~loop[0], jax.tree.map(lambda a: a * jnp.nan, loop[1])

    return lax.while_loop(lambda loop: loop[0], spread, (broken, tree))[1]


def score_at(plane: Hyperplane, point: Array) -> Array:
    """Return `f(point)`, where `b` may cancel nearly all of `w·point`."""
    (w, w_rest, _), (x, x_rest, _) = _split(plane.w, (), parts=2), _split(point, (), parts=2)
    main, side = _sum(w * x)
    return (main + plane.b) + (side + jnp.sum(w * x_rest + w_rest * point))


def exact_sums(plane: Hyperplane, x: Array, r: Array, centre: Array) -> Sums:
    """Return the plane's scores and the `r`-weighted sums, in one pass over finite rows.

    The plane and the size of `r` must be `pinned`.
    """
    at_centre, count = score_at(plane, centre), stripes(len(x))

    def step(totals: tuple[Array, Array], x: Array, r: Array) -> Any:
        depth = len(x) // count
        runs = -(-depth // _RUN)
        length = -(-depth // runs)

        def in_runs(a: Array) -> Array:
            a = a.reshape(count, depth, -1)
            a = jnp.pad(a, ((0, 0), (0, runs * length - depth), (0, 0)))
            return a.reshape(count * runs, length, -1)

        z, lost = map(in_runs, _two_sum(x, -centre[None]))
        coarse, rest, grid = _split(z, 1)
        rest = rest + lost

        w = _split(plane.w[None, None] * grid, 2)[0] / grid
        both = _einsum("snd,spd->psn", coarse, jnp.concatenate([w, plane.w[None, None] - w], 1))
        scores = (both[0] + at_centre) + (both[1] + _einsum("snd,d->sn", rest, plane.w))
        # What is rounded is no larger than the grid, and no larger than the row itself.
        size = jnp.abs(plane.w)[None, None]
        inexact = jnp.minimum(jnp.sum(size * grid, axis=2), jnp.sum(size * jnp.abs(z), axis=2))
        errors = epsilon(z) * (inexact + jnp.abs(scores) + jnp.abs(at_centre))

        r = in_runs(r)[..., 0]
        parts = jnp.stack(_split(r, 1)[:2])
        both = _einsum("psn,snd->psd", parts, coarse)
        both = jnp.concatenate([both, jnp.sum(parts, axis=2, keepdims=True)], axis=2)
        main, side = _sum(both[0])
        side += jnp.sum(both[1] + jnp.pad(_einsum("sn,snd->sd", r, rest), ((0, 0), (0, 1))), 0)
        total, lost = _two_sum(totals[0], main)
        per_row = [a.reshape(count, -1)[:, :depth].ravel() for a in (scores, errors)]
        return (total, totals[1] + lost + side), per_row

    zero = jnp.zeros((), x.dtype)
    (total, small), (scores, errors) = scan_rows(step, (zero, zero), x, r, operands=(plane, centre))
    total = total + small
    return Sums(scores, errors, total[:-1], total[-1])
