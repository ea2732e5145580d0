"""The support points of the hinge, found exactly, and the linear system that they impose.

At the optimum each row is free (m = 1 and 0 < α < cost), full (α = cost) or idle (α = 0). Given
the free rows F, a change (δu, δc, a) of the plane and of the multipliers solves

    δu − Σ_F aᵢyᵢzᵢ = g,    −Σ_F aᵢyᵢ = g₀,    −yᵢ(zᵢ·δu + δc) = gᵢ on F.

Repeated support points make that singular. They then share the change in equal parts.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._batch import stripes
from jaxdisc._linalg import null_space_and_root
from jaxdisc._numerics import epsilon, matmul, positive_or_one, select
from jaxdisc._products import products, row_sum
from jaxdisc._sampling import sample_rows
from jaxdisc._solvers.newton import Iterate, Model

# A row starts as free if its α is farther from a bound, against the mean α, than this many times
# its margin is from 1.
_SHARPNESS = 10
# Rows change sides one at a time, and at most this often.
_MOST_CHANGES = 12
# Each change factors the free rows, which takes about this many multiplications for each k³.
# All changes together get as many as this many steps of the solver would take.
_FACTOR_COST, _BUDGET = 25, 16


class System(NamedTuple):
    """The factored system of the `free` rows, which are centred on `mean` if there is an intercept.

    `null` has orthonormal columns that span the directions which move no free row, and zeros.
    `root rootᵀ` inverts the rows' Gram matrix on the other directions.
    """

    free: Array
    mean: Array
    null: Array
    root: Array


class Support(NamedTuple):
    """The exact optimum. If no row is free, b is midway between the two rows of `edges`."""

    system: System
    full: Array
    edges: Array
    u: Array
    alpha: Array
    excess: Array


def _factor(model: Model, free: Array, rotated: bool) -> System:
    z, weight = model.z, free.astype(model.z.dtype)
    if (size := max(2 * z.shape[1], 256) * stripes(len(z))) < len(z):
        z, weight = sample_rows(z, weight, jnp.ones_like(weight), size, jnp.int32(0))
    mean = model.offset
    if model.fit_intercept:
        # Measuring from one of the rows leaves a feature in which they all agree at exactly 0.
        anchor = z[jnp.argmax(weight)]
        z = jnp.where(weight[:, None] > 0, z - anchor[None], 0)
        mean = matmul(weight, z) / positive_or_one(jnp.sum(weight))
        z, mean = z - mean[None], anchor + mean
    return System(free, mean, *null_space_and_root(z, weight, scale_columns=not rotated))


def solve_system(
    model: Model, system: System, g: Array, g0: Array, gi: Array
) -> tuple[Array, Array, Array]:
    """Return `(δu, δc, a)`, with a = 0 off the free rows. The rows are `z − offset`."""
    free, mean, null, root = system
    share = free.astype(g.dtype) / positive_or_one(jnp.sum(free.astype(g.dtype)))

    def along(v: Array) -> Array:
        return jnp.where(free, products(v, model.z) - matmul(mean, v), 0)

    def across(r: Array) -> Array:
        return row_sum(r, model.z) - jnp.sum(r) * mean

    def inverse(v: Array) -> Array:
        return matmul(root, matmul(v, root))

    target, level = jnp.where(free, -model.sign * gi, 0), jnp.zeros_like(g0)
    if model.fit_intercept:
        level, g = jnp.sum(share * target), g - g0 * (mean - model.offset)
    target = jnp.where(free, target - level, 0)
    # Going through the Gram matrix squares the condition. One refinement wins that back.
    fitted = inverse(across(target))
    fitted += inverse(across(target - along(fitted)))
    du = fitted + matmul(null, matmul(g - fitted, null))
    pull = along(inverse(du - g))
    pull += along(inverse(du - g - across(pull)))
    if not model.fit_intercept:
        return du, level, model.sign * pull
    return du, level - matmul(mean - model.offset, du), model.sign * (pull - g0 * share)


def find_support(model: Model, it: Iterate, rotated: bool, exact: Array) -> Support:
    """Return the support points near an iterate. If not `exact`, take those that it suggests.

    `rotated` says that the columns of z mix features, and so share one level of rounding.
    """
    assert it.excess is not None
    (n, k), kept = model.z.shape, model.cost > 0
    room = jnp.minimum(it.alpha, model.cost - it.alpha)
    typical = jnp.sum(it.alpha * it.alpha) / positive_or_one(jnp.sum(it.alpha))
    # The solver leaves idle rows a trace of α, even those that the margin happens to touch.
    near = _SHARPNESS * (jnp.abs(it.excess) + epsilon(room))
    free = kept & (room > near * typical)
    full = kept & ~free & (it.alpha > model.cost / 2)
    changes = min(_MOST_CHANGES, _BUDGET * (18 * n * k + 10**7) // (_FACTOR_COST * k**3))

    def attempt(
        loop: tuple[Support, Array, Array, Array, Array],
    ) -> tuple[Support, Array, Array, Array, Array]:
        best, free, full, tries, _ = loop
        found = _on_support(model, it, _factor(model, free, rotated), full)
        free, full, optimal = _change_one(model, it, found, typical)
        return select(optimal | (tries == 0), found, best), free, full, tries + 1, optimal | ~exact

    square, zeros = jnp.zeros((k, k), room.dtype), jnp.zeros_like(room)
    blank = Support(System(free, it.u, square, square), full, zeros, it.u, zeros, zeros)
    loop = blank, free, full, jnp.int32(0), jnp.array(False)
    return lax.while_loop(lambda loop: ~loop[4] & (loop[3] <= changes), attempt, loop)[0]


def _on_support(model: Model, it: Iterate, system: System, full: Array) -> Support:
    """Return the optimum if the rows were on the given sides."""
    assert it.excess is not None
    free, sign = system.free, model.sign
    alpha = jnp.where(free, it.alpha, jnp.where(full, model.cost, 0))
    # The iterate is stationary, so only the change of α enters, and nothing large cancels.
    change = sign * (alpha - it.alpha)
    g = row_sum(change, model.z) - jnp.sum(change) * model.offset
    du, dc, a = solve_system(model, system, g, jnp.sum(change), it.excess)
    excess, edges = it.excess + model.margins(du, dc), jnp.zeros_like(alpha)
    if model.fit_intercept:
        shifts, above = -sign * excess, full == (sign > 0)
        low = jnp.argmax(jnp.where((model.cost > 0) & ~above, shifts, -jnp.inf))
        high = jnp.argmin(jnp.where((model.cost > 0) & above, shifts, jnp.inf))
        rows = jnp.arange(len(alpha), dtype=low.dtype)
        edges = jnp.where(((rows == low) | (rows == high)) & ~jnp.any(free), 0.5, edges)
        excess += sign * jnp.sum(edges * shifts)
    return Support(system, full, edges, it.u + du, alpha + a, excess)


def _change_one(
    model: Model, it: Iterate, found: Support, typical: Array
) -> tuple[Array, Array, Array]:
    """Move the row that most violates optimality, and say if none does."""
    free, full, alpha, excess = found.system.free, found.full, found.alpha, found.excess
    noise = epsilon(alpha) ** 0.7
    # More free rows than a plane can pass through: α slides along their misses until one is spent.
    missed = free & (jnp.abs(excess) > noise)
    spent = jnp.abs(excess) / jnp.maximum(
        jnp.where(excess > 0, it.alpha, model.cost - it.alpha), noise * typical
    )
    outside = jnp.where(free, jnp.maximum(-alpha, alpha - model.cost) / typical, 0)
    wrong = jnp.where(free | (model.cost == 0), 0, jnp.where(full, excess, -excess))
    overflows = jnp.any(outside > noise)
    urge = jnp.where(
        jnp.any(missed), jnp.where(missed, spent, 0), jnp.where(overflows, outside, wrong)
    )
    optimal = ~(jnp.any(missed) | overflows | jnp.any(wrong > noise))
    moved = (urge == jnp.max(urge)) & ~optimal
    fills = jnp.where(jnp.any(missed), excess < 0, alpha > model.cost)
    return free ^ moved, jnp.where(moved, free & fills, full), optimal
