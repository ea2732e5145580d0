"""Conjugate gradients, preconditioned by an occasional Hessian, on

    ½ penalty ‖u‖² + Σ (costᵢ / κ) φ(eᵢ),    where e moves as κ·y·(z·u + c) does.

With a fresh and exact Hessian a step is Newton's. Each step reads z twice, and its line search not
at all. e is carried along and never recomputed, and the multipliers α = −cost·φ′(e) are carried in
twice the precision. So they can meet the optimality conditions far more closely than those of the
rounded plane would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._linalg.compensated import two_sum
from jaxdisc._linalg.factor import gram, inverse_root, plus_diagonal
from jaxdisc._linalg.sampling import sample_rows
from jaxdisc._model.curve import SLOPE_ROUNDING, Curve
from jaxdisc._runtime.numerics import epsilon, kept_sum, matmul, positive_or_one, short_sums
from jaxdisc._runtime.plan import hessian_rows
from jaxdisc._runtime.products import products, row_sum

# No row is favoured by more than this, so that a sample still has room for the others.
_FARTHEST = 100.0
# A Hessian is kept for as long as each step cuts the decrement to this share.
_FAST = 0.2
# A line search ends once the slope is down to this share, or after so many tries.
_FLAT, _TRIES = 0.1, 40


class Model(NamedTuple):
    """One problem. Its rows are `z − offset`, which is never formed, and removed rows cost 0."""

    z: Array
    offset: Array
    sign: Array
    cost: Array
    penalty: Array
    curve: Curve
    fit_intercept: bool

    def margins(self, u: Array, c: Array) -> Array:
        f = products(u, self.z) + (c - matmul(self.offset, u))
        return jnp.where(self.cost > 0, self.sign * f, 0)

    def total(self, terms: Array) -> Array:
        return kept_sum(terms, self.cost > 0)


class Iterate(NamedTuple):
    """A plane `(u, c)` with its multipliers.

    Attributes:
        low: What `alpha` lost in rounding, or None if that is not kept.
        v: Σ αᵢyᵢ (zᵢ − offset).
        imbalance: Σ αᵢyᵢ, or 0 without an intercept.
        drift: The total change of α since those two sums were last formed anew.
        excess: m − 1, where e is not a function of m alone. Otherwise None.
        reach: How far recent steps moved each row, squared and against the mean. None if the
            Hessian takes all rows. A sample that missed a rare feature lets its rows move far,
            so favouring them mends the next sample.
    """

    u: Array
    c: Array
    e: Array
    kappa: Array
    excess: Array | None
    alpha: Array
    low: Array | None
    v: Array
    imbalance: Array
    drift: Array
    reach: Array | None


class Metric(NamedTuple):
    """An inverse Hessian: `root rootᵀ` for u about the rows' `mean`, and `1 / mass` for c."""

    mean: Array
    root: Array
    mass: Array
    #: A factor for each column of `root`, so that problems can share that matrix. Or None.
    scale: Array | None = None


class Heading(NamedTuple):
    """A direction and its slope, then the preconditioned gradient and the size of its slope."""

    direction: Array
    slope: Array
    descent: Array
    decrement: Array


def iterate_at(
    model: Model, u: Array, c: Array, e: Array, excess: Array | None = None, low: bool = False
) -> Iterate:
    """Return the iterate with these values and κ = 1. Its sums are unset until `refreshed`."""
    zero, zeros = jnp.zeros_like(c), jnp.zeros_like(e)
    return Iterate(
        u=u,
        c=c,
        e=e,
        kappa=zero + 1,
        excess=excess,
        alpha=model.cost * model.curve.pull(e),
        low=zeros if low else None,
        v=jnp.zeros_like(u),
        imbalance=zero,
        drift=zero + jnp.inf,
        reach=zeros if hessian_rows(*model.z.shape) < len(e) else None,
    )


def _multipliers(model: Model, it: Iterate, de: Array) -> tuple[Array, Array | None, Array]:
    """Return α after e has moved by `de`, its low part, and its change.

    A new slope has new rounding errors, which would drown a small step. So α follows its tangent
    for as long as that stays within rounding of the slope.
    """
    e = it.e + de
    slope = model.cost * model.curve.pull(e)
    if it.low is None:
        return slope, None, slope - it.alpha
    curvature = model.cost * model.curve.bend(it.e)
    alpha, low = two_sum(it.alpha, it.low - curvature * de)
    near = jnp.abs(alpha - slope) < SLOPE_ROUNDING * epsilon(e) * (slope + curvature * jnp.abs(e))
    near &= alpha <= model.cost * model.curve.loss.dual_limit
    alpha, low = jnp.where(near, alpha, slope), jnp.where(near, low, 0)
    return alpha, low, (alpha - it.alpha) + (low - it.low)


def refreshed(model: Model, it: Iterate, de: Array) -> Iterate:
    """Move e by `de`, and bring α and its sums up to date with it.

    While α changes little, the sums take only its change. Their rounding then stands still and
    doesn't disturb convergence, and sums that were set exactly stay exact.
    """
    alpha, low, change = _multipliers(model, it, de)
    drift = it.drift + jnp.sum(jnp.abs(change))
    anew = ~(drift < jnp.sum(alpha) / 2)
    r = model.sign * jnp.where(anew, alpha, change)
    total = jnp.sum(r) if model.fit_intercept else jnp.zeros_like(drift)
    return it._replace(
        e=it.e + de,
        alpha=alpha,
        low=low,
        v=jnp.where(anew, 0, it.v) + (row_sum(r, model.z) - total * model.offset),
        imbalance=jnp.where(anew, 0, it.imbalance) + total,
        drift=jnp.where(anew, 0, drift),
    )


def gradient(model: Model, it: Iterate) -> Array:
    """Return the gradient in `(u, c)` as one vector."""
    return jnp.append(model.penalty * it.u - it.v, -it.imbalance)


def curvatures(model: Model, it: Iterate) -> Array:
    """Return each row's weight in the Hessian."""
    return model.cost * it.kappa * model.curve.bend(it.e)


def metric_at(
    model: Model, it: Iterate, draw: Array, active: Array, damping: float = 0.0
) -> Metric:
    """Return the inverse Hessian at an iterate, from a sample of the rows if there are many."""
    z, weight = model.z, curvatures(model, it)
    mass = jnp.sum(weight)
    if it.reach is not None:
        z, weight = sample_rows(z, weight, 1 + it.reach, hessian_rows(*z.shape), draw)
    return metric_of(model._replace(z=z), weight, active, damping)._replace(
        mass=positive_or_one(mass)
    )


def metric_of(model: Model, weight: Array, active: Array, damping: float = 0.0) -> Metric:
    """Return the inverse of the Hessian with these row weights, and `damping` on its diagonal."""
    z, total = model.z, jnp.sum(weight)
    mean = model.offset
    if model.fit_intercept:
        mean = jnp.where(total > 0, matmul(weight, z) / total, mean)
    root = inverse_root(plus_diagonal(gram(z, weight, mean), model.penalty + damping), active)
    return Metric(mean - model.offset, root, positive_or_one(total))


def heading(model: Model, metric: Metric, it: Iterate, last: Heading | None = None) -> Heading:
    """Return the next direction: conjugate to the `last`, by Polak and Ribière's rule."""
    g = gradient(model, it)
    white = matmul(g[:-1] - metric.mean * g[-1], metric.root)
    weighted = white if metric.scale is None else white * jnp.square(metric.scale)
    du = matmul(metric.root, weighted)
    square, at_mean = short_sums(white * weighted, metric.mean * du)
    descent = jnp.append(-du, at_mean - g[-1] / metric.mass)
    decrement = square + g[-1] * (g[-1] / metric.mass)
    if last is None:
        return Heading(descent, -decrement, descent, decrement)
    overlap, left = short_sums(g * last.descent, g * last.direction)
    beta = (decrement + overlap) / last.decrement
    conjugate = (beta > 0) & (beta * left < decrement)
    direction = jnp.where(conjugate, descent + beta * last.direction, descent)
    return Heading(direction, jnp.where(conjugate, beta * left, 0) - decrement, descent, decrement)


def nowhere(it: Iterate) -> Heading:
    """Return the heading of an idle step, which only brings the sums up to date."""
    zeros = jnp.zeros(len(it.u) + 1, it.u.dtype)
    return Heading(zeros, zeros[0], zeros, zeros[0] + jnp.inf)


def step(model: Model, metric: Metric, it: Iterate, way: Heading, active: Array) -> Iterate:
    """Go to the least point along a heading. A step that is not `active` holds up no batch."""
    du, dc = way.direction[:-1], way.direction[-1]
    at_offset, square = short_sums(model.offset * du, du * du)
    q = jnp.where(model.cost > 0, model.sign * (products(du, model.z) + (dc - at_offset)), 0)
    stiffness = model.penalty * square

    def slope(t: Array) -> Array:
        change = _multipliers(model, it, t * it.kappa * q)[2]
        return way.slope + t * stiffness - model.total(change * q)

    def bend(t: Array) -> Array:
        return model.total(curvatures(model, it._replace(e=it.e + t * it.kappa * q)) * q * q)

    t, bent = _line_search(slope, bend, stiffness, way.slope, active)

    def moved(a: Array, rate: Array, change: Array) -> Array:
        return jnp.where(t > 0, a + rate * change, a)

    if it.reach is not None:
        reach = q * q * jnp.where(bent > 0, metric.mass / bent, metric.mass)
        it = it._replace(reach=jnp.fmax(it.reach, jnp.minimum(reach, _FARTHEST)))
    it = it._replace(
        u=moved(it.u, t, du),
        c=moved(it.c, t, dc),
        excess=None if it.excess is None else moved(it.excess, t, q),
    )
    return refreshed(model, it, jnp.where(t > 0, t * it.kappa * q, 0))


def descend(
    model: Model,
    metric: Metric,
    state: Any,
    way: Heading,
    end: Array,
    going: Callable[[Any], Array],
    judge: Callable[[Any, Metric, Array], Any],
    fast: float = _FAST,
) -> tuple[Any, Heading]:
    """Step with one Hessian up to step `end`, and on while each cuts the decrement to `fast`.

    `state` is a record with the fields `it` and `steps`. After each step `judge` updates it, given
    the decrement, and `going` says whether to go on. `way` is the first heading, and the one that
    would come next is returned with the state.
    """

    def advance(loop: tuple[Any, Heading, Array]) -> tuple[Any, Heading, Array]:
        state, last, active = loop
        it = step(model, metric, state.it, last, active)
        new = heading(model, metric, it, last)
        # An idle step ends nothing, so that each round and each stage moves at least once.
        decrement = jnp.where(jnp.isinf(last.decrement), jnp.inf, new.decrement)
        state = judge(state._replace(it=it, steps=state.steps + 1), metric, decrement)
        more = (state.steps < end) | (new.decrement < fast * last.decrement)
        return state, new, going(state) & more

    return lax.while_loop(lambda loop: loop[2], advance, (state, way, going(state)))[:2]


def _line_search(
    slope_at: Callable[[Array], Array],
    bend_at: Callable[[Array], Array],
    stiffness: Array,
    first: Array,
    active: Array,
) -> tuple[Array, Array]:
    """Return a near root of a slope that rises from `first`, and the last bend seen on the way.

    The slope rises at `stiffness + bend_at(t)`. This is Newton's method within a bracket.
    """

    def attempt(state: Any) -> Any:
        t, slope, low, high, _, tries = state
        bend = bend_at(t)
        halfway = jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 16)
        halfway = jnp.where(jnp.isinf(high), 8 * t + 1, halfway)
        guess = t - slope / (stiffness + bend)
        # Newton's method crawls down an exponential, so later tries alternate with bisection.
        trusted = (low < guess) & (guess < high) & ((tries < 4) | (tries % 2 == 1))
        t = jnp.where(trusted, guess, halfway)
        slope = slope_at(t)
        return (
            t,
            slope,
            jnp.where(slope < 0, t, low),
            jnp.where(slope < 0, high, t),
            bend,
            tries + 1,
        )

    def found(slope: Array) -> Array:
        return jnp.abs(slope) <= _FLAT * jnp.abs(first)

    def going(state: Any) -> Array:
        return active & (first < 0) & ~found(state[1]) & (state[5] < _TRIES)

    zero = jnp.zeros_like(first)
    start = zero, first, zero, zero + jnp.inf, zero, jnp.int32(0)
    t, slope, low, _, bend, _ = lax.while_loop(going, attempt, start)
    return jnp.where(found(slope), t, low), bend
