"""The linear system that the hinge's support points impose on a change of the optimum.

Given the free rows F, a change (δu, δc, a) of the plane and of the multipliers solves

    δu − Σ_F aᵢyᵢzᵢ = g,    −Σ_F aᵢyᵢ = g₀,    −yᵢ(zᵢ·δu + δc) = gᵢ on F.

Repeated support points make that singular. They then share the change in equal parts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import null_space_and_root, r_factor
from jaxdisc._model.problem import Problem
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul, norm, poison, positive_or_one
from jaxdisc._runtime.shards import shards, take

# A solve takes this many passes, and has failed if the last still changes it by this share.
_REFINEMENTS, _UNSETTLED = 3, 0.01
# Free rows are factored in blocks of twice as many rows as columns, or this many if that is more.
_FEWEST_ROWS = 256


class System(NamedTuple):
    """The factored system of the `free` rows, which are centred on `mean` if there is an intercept.

    `null` has orthonormal columns that span the directions which move no free row, and zeros.
    `root rootᵀ` inverts the rows' Gram matrix on the other directions.
    """

    free: Array
    mean: Array
    null: Array
    root: Array


def factor(problem: Problem, free: Array, rotated: bool) -> System:
    """Factor the free rows. If z is `rotated`, its columns share one level of rounding."""
    mean = problem.design.offset
    if problem.fit_intercept:
        # Measuring from one of the rows leaves a feature in which they all agree at exactly 0.
        # Indexing all rows at once would gather them from other devices.
        first = jnp.argmax(free.reshape(shards(len(free)), -1), axis=1, keepdims=True)
        mean = take(first, problem.design.z)[jnp.argmax(take(first, free))]
    # Eliminating a first column of ones centres the others.
    r = _free_r_factor(problem.design.z, free, mean, float(problem.fit_intercept))
    if problem.fit_intercept:
        mean, r = mean + jnp.where(jnp.any(free), r[0, 1:] / r[0, 0], 0), r[1:]
    return System(free, mean, *null_space_and_root(r[:, 1:], scale_columns=not rotated))


def _free_r_factor(z: Array, free: Array, origin: Array, first: float) -> Array:
    """Return the triangle of a QR of the free rows `(first, z − origin)`, and read no others."""
    (n, k), count = z.shape, shards(len(z))
    size, zero = -(-max(2 * k, _FEWEST_ROWS) // count), jnp.zeros(k + 1, z.dtype)

    def extended(z: Array, kept: Array) -> Array:
        rows = jnp.pad(z - origin[None], ((0, 0), (1, 0)), constant_values=first)
        return jnp.where(kept[:, None], rows, 0)

    if size * count >= n:
        return r_factor(
            extended(Design(z, 0 * origin).rows(None), free), jnp.ones(n, z.dtype), zero
        )
    running = jnp.cumsum(free.reshape(count, -1), axis=1, dtype=jnp.int32)

    def add(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        r, done = loop
        ranks = done + jnp.arange(size, dtype=done.dtype)
        chosen = jax.vmap(lambda a: jnp.searchsorted(a, ranks, side="right"))(running)
        rows = take(jnp.minimum(chosen, n // count - 1), z)
        rows = jnp.concatenate([r, extended(rows, chosen.ravel() < n // count)])
        return r_factor(rows, jnp.ones(len(rows), z.dtype), zero), done + size

    start = jnp.diag(zero), jnp.int32(0)
    return xp.while_loop(lambda loop: loop[1] < jnp.max(running[:, -1]), add, start)[0]


def solve_system(
    problem: Problem, system: System, g: Array, g0: Array, gi: Array
) -> tuple[Array, Array, Array]:
    """Return `(δu, δc, a)`, with a = 0 off the free rows, or NaN if rounding defeats the solve."""
    free, mean, null, root = system
    centred = Design(problem.design.z, mean)
    share = free.astype(g.dtype) / positive_or_one(jnp.sum(free.astype(g.dtype)))

    def along(v: Array) -> Array:
        return jnp.where(free, centred.matvec(v), 0)

    def inverse(v: Array) -> Array:
        return matmul(root, matmul(v, root))

    target, level = jnp.where(free, -problem.sign * gi, 0), jnp.zeros_like(g0)
    if problem.fit_intercept:
        level, g = jnp.sum(share * target), g - g0 * (mean - problem.design.offset)
    target = jnp.where(free, target - level, 0)
    # Going through the Gram matrix squares the condition. Refinement wins that back.
    fitted, multipliers = jnp.zeros_like(g), jnp.zeros_like(target)
    for _ in range(_REFINEMENTS):
        fitted += (correction := inverse(centred.rmatvec(target - along(fitted))))
    failed = norm(along(correction)) > _UNSETTLED * norm(target)
    du = fitted + matmul(null, matmul(g - fitted, null))
    for _ in range(_REFINEMENTS):
        multipliers += (correction := along(inverse(du - g - centred.rmatvec(multipliers))))
    failed |= norm(correction) > _UNSETTLED * norm(multipliers)
    du, multipliers = poison(du, failed), poison(multipliers, failed)
    if not problem.fit_intercept:
        return du, level, problem.sign * multipliers
    return (
        du,
        level - matmul(mean - problem.design.offset, du),
        problem.sign * (multipliers - g0 * share),
    )
