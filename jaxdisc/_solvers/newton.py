"""Conjugate gradients, preconditioned by an occasional Hessian, on

    ½ penalty ‖u‖² + Σ (costᵢ / κ) φ(eᵢ),    where e moves as κ·y·(z·u + c) does.

With a fresh and exact Hessian a step is Newton's. Each step reads z twice, and its line search not
at all. e is carried along and never recomputed, so the multipliers α = −cost·φ′(e) can meet the
optimality conditions far more closely than those of the rounded plane would.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._batch import group_size
from jaxdisc._linalg import gram, inverse_root
from jaxdisc._numerics import matmul, positive_or_one
from jaxdisc._products import products, row_sum
from jaxdisc._sampling import sample_rows
from jaxdisc.losses import Loss

# A sample of this many rows a column gives a Hessian that cuts the error sixfold a step.
_ROWS_PER_COLUMN = 6
# A step is limited by memory: it takes as long as this many multiplications for each entry of z.
_STEP_COST = 18
# And a step has this overhead, however small z is.
_STEP_OVERHEAD = 2e5
# Products with a short side run as if it were this much longer.
_SHORT_SIDE = 200
# In a batch, the work on each margin takes as long as this many multiplications.
_ROW_COST = 400
# No row is favoured by more than this, so that a sample still has room for the others.
_FARTHEST = 100.0
# A Hessian is kept for as long as each step cuts the decrement to this share.
_FAST = 0.2
# On a CPU, a group of problems is small, so that a slow one holds up few. Tiny problems go in
# groups of up to this many values, to spread the overhead.
_CPU_LANES, _CPU_CACHE = 16, 2**18
# A line search ends once the slope is down to this share, or after so many tries.
_FLAT, _TRIES = 0.1, 40


@dataclasses.dataclass(frozen=True)
class Curve:
    """A smooth loss as a function of e = m − knee.

    The rounded hinges are measured from their corner, where a large C needs every digit.
    """

    loss: Loss

    @property
    def knee(self) -> float:
        return 0.0 if self.loss.softness is None else 1.0

    def value(self, e: Array) -> Array:
        if self.loss.softness is None:
            return self.loss.value(e)
        u = self.pull(e)
        return -u * (e + self.loss.softness * u / 2)

    def pull(self, e: Array) -> Array:
        """Return −φ′."""
        if self.loss.softness is None:
            return jax.jvp(self.loss.value, (e,), (jnp.full_like(e, -1),))[1]
        u, limit = -e / self.loss.softness, self.loss.dual_limit
        return jnp.where(u <= 0, 0, jnp.where(u > limit, limit, u))

    def bend(self, e: Array) -> Array:
        """Return φ″."""
        return jax.jvp(self.pull, (e,), (jnp.full_like(e, -1),))[1]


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


class Iterate(NamedTuple):
    """A plane `(u, c)` with its multipliers.

    Attributes:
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
    v: Array
    imbalance: Array
    drift: Array
    reach: Array | None


class Metric(NamedTuple):
    """An inverse Hessian: `root rootᵀ` for u about the rows' `mean`, and `1 / mass` for c."""

    mean: Array
    root: Array
    mass: Array


class Heading(NamedTuple):
    """A direction, the preconditioned gradient, and that gradient's product with the gradient."""

    direction: Array
    descent: Array
    decrement: Array


def iterate_at(model: Model, u: Array, c: Array, e: Array, excess: Array | None = None) -> Iterate:
    """Return the iterate with these values and κ = 1. Its `v` is unset until `refreshed`."""
    zero, alpha = jnp.zeros_like(c), model.cost * model.curve.pull(e)
    imbalance = jnp.sum(model.sign * alpha) if model.fit_intercept else zero
    reach = jnp.zeros_like(e) if hessian_rows(*model.z.shape) < len(e) else None
    return Iterate(
        u, c, e, zero + 1, excess, alpha, jnp.zeros_like(u), imbalance, zero + jnp.inf, reach
    )


def refreshed(model: Model, it: Iterate) -> Iterate:
    """Bring α and its sums up to date with e.

    While α changes little, the sums take only its change. Their rounding then stands still and
    doesn't disturb convergence, and sums that were set exactly stay exact.
    """
    alpha = model.cost * model.curve.pull(it.e)
    drift = it.drift + jnp.sum(jnp.abs(alpha - it.alpha))
    anew = ~(drift < jnp.sum(alpha) / 2)
    r = model.sign * (alpha - jnp.where(anew, 0, it.alpha))
    total = jnp.sum(r) if model.fit_intercept else jnp.zeros_like(drift)
    return it._replace(
        alpha=alpha,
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


def hessian_rows(n: int, k: int) -> int:
    """Return how many rows a Hessian is built from: more where they cost little beside a step."""
    size = max(_ROWS_PER_COLUMN * k, 2 * _STEP_COST * n // k)
    return n if 2 * size > n else size


def hessian_cost(n: int, k: int) -> float:
    """Return the time of building and inverting a Hessian, in steps."""
    work = (hessian_rows(n, k) + 2 * k) * k * (k + _SHORT_SIDE)
    return work / (_STEP_COST * n * k + _STEP_OVERHEAD)


def lanes(n: int, d: int) -> int:
    """Return how many problems with their own Hessians to run side by side."""
    k = min(n, d)
    fitting = group_size(16 * n + 8 * d + 4 * k * k + 2 * k * hessian_rows(n, k))
    if jax.default_backend() != "cpu":
        return fitting
    return min(fitting, max(_CPU_LANES, _CPU_CACHE // (n * k)))


def shared_hessian_cost(n: int, k: int) -> float:
    """Return `hessian_cost` in steps of a batch, whose products with z run at full speed."""
    return (hessian_rows(n, k) + 2 * k) * k * k / (n * (2 * k + _ROW_COST))


def metric_at(
    model: Model, it: Iterate, draw: Array, wanted: Array, damping: float = 0.0
) -> Metric:
    """Return the inverse Hessian at an iterate, from a sample of the rows if there are many."""
    z, weight = model.z, curvatures(model, it)
    mass = jnp.sum(weight)
    if it.reach is not None:
        z, weight = sample_rows(z, weight, 1 + it.reach, hessian_rows(*z.shape), draw)
    return metric_of(model._replace(z=z), weight, wanted, damping)._replace(
        mass=positive_or_one(mass)
    )


def metric_of(model: Model, weight: Array, wanted: Array, damping: float = 0.0) -> Metric:
    """Return the inverse of the Hessian with these row weights, and `damping` on its diagonal."""
    z, total = model.z, jnp.sum(weight)
    mean = model.offset
    if model.fit_intercept:
        mean = jnp.where(total > 0, matmul(weight, z) / total, mean)
    diagonal = jnp.diag(jnp.full(len(mean), model.penalty + damping))
    root = inverse_root(gram(z, weight, mean) + diagonal, wanted)
    return Metric(mean - model.offset, root, positive_or_one(total))


def heading(model: Model, metric: Metric, it: Iterate, last: Heading | None = None) -> Heading:
    """Return the next direction: conjugate to the `last`, by Polak and Ribière's rule."""
    g = gradient(model, it)
    white = matmul(g[:-1] - metric.mean * g[-1], metric.root)
    du = -matmul(metric.root, white)
    descent = jnp.append(du, -g[-1] / metric.mass - matmul(metric.mean, du))
    decrement = jnp.sum(white * white) + g[-1] * (g[-1] / metric.mass)
    if last is None:
        return Heading(descent, descent, decrement)
    beta = jnp.maximum((decrement + matmul(g, last.descent)) / last.decrement, 0)
    direction = descent + beta * last.direction
    return Heading(jnp.where(matmul(g, direction) < 0, direction, descent), descent, decrement)


def step(model: Model, it: Iterate, direction: Array, wanted: Array) -> Iterate:
    """Go to the least point along `direction`. A step that is not `wanted` holds up no batch."""
    du, dc = direction[:-1], direction[-1]
    q = model.margins(du, dc)
    first, stiffness = matmul(gradient(model, it), direction), model.penalty * jnp.sum(du * du)

    def derivatives(t: Array) -> tuple[Array, Array]:
        e = it.e + t * it.kappa * q
        slope = first + t * stiffness - jnp.sum((model.cost * model.curve.pull(e) - it.alpha) * q)
        return slope, stiffness + jnp.sum(curvatures(model, it._replace(e=e)) * q * q)

    t = _line_search(derivatives, first, wanted)

    def moved(a: Array, change: Array) -> Array:
        return jnp.where(t > 0, a + t * change, a)

    if it.reach is not None:
        weight = curvatures(model, it)
        reach = q * q * (jnp.sum(weight) / positive_or_one(jnp.sum(weight * q * q)))
        it = it._replace(reach=jnp.fmax(it.reach, jnp.minimum(reach, _FARTHEST)))
    it = it._replace(
        u=moved(it.u, du),
        c=moved(it.c, dc),
        e=moved(it.e, it.kappa * q),
        excess=None if it.excess is None else moved(it.excess, q),
    )
    return refreshed(model, it)


def descend(
    model: Model,
    metric: Metric,
    state: Any,
    period: int,
    going: Callable[[Any], Array],
    judge: Callable[[Any, Metric, Array], Any],
) -> Any:
    """Take `period` steps with one Hessian, and more while they converge fast.

    `state` is a record with the fields `it` and `steps`. After each step `judge` updates it, given
    the decrement, and `going` says whether to go on.
    """
    first = state.steps

    def wanted(loop: tuple[Any, Heading, Array]) -> Array:
        state, _, fast = loop
        return going(state) & ((state.steps - first < period) | fast)

    def advance(loop: tuple[Any, Heading, Array]) -> tuple[Any, Heading, Array]:
        state, last, _ = loop
        it = step(model, state.it, last.direction, wanted(loop))
        new = heading(model, metric, it, last)
        state = judge(state._replace(it=it, steps=state.steps + 1), metric, new.decrement)
        return state, new, new.decrement < _FAST * last.decrement

    start = state, heading(model, metric, state.it), jnp.array(False)
    return lax.while_loop(wanted, advance, start)[0]


def _line_search(derivatives: Callable[[Array], Any], first: Array, wanted: Array) -> Array:
    """Return a near root of a rising slope, by Newton's method within a bracket."""

    def attempt(state: Any) -> Any:
        t, low, high, tries, _ = state
        slope, curvature = derivatives(t)
        found = jnp.abs(slope) <= _FLAT * jnp.abs(first)
        low, high = jnp.where(slope < 0, t, low), jnp.where(slope < 0, high, t)
        halfway = jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 16)
        halfway = jnp.where(jnp.isinf(high), 8 * t + 1, halfway)
        guess = t - slope / curvature
        # Newton's method crawls down an exponential, so later tries alternate with bisection.
        trusted = (low < guess) & (guess < high) & ((tries < 4) | (tries % 2 == 1))
        return jnp.where(found, t, jnp.where(trusted, guess, halfway)), low, high, tries + 1, found

    zero, skip = jnp.zeros_like(first), ~(wanted & (first < 0))
    start = zero, zero, zero + jnp.inf, jnp.int32(0), skip
    t, low, _, _, found = lax.while_loop(lambda s: ~s[4] & (s[3] < _TRIES), attempt, start)
    return jnp.where(found, t, low)
