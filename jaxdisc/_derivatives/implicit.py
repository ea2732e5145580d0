"""Derivatives of an optimum, through its optimality conditions and not through the steps.

With rows centred and θ = (w, c), the optimum satisfies w = Σ αᵢyᵢxᵢ and Σ αᵢyᵢ = 0. For a smooth
loss αᵢ = −costᵢ φ′(mᵢ). For the hinge, αᵢ is 0 or costᵢ except on the support points, where mᵢ = 1
takes its place. Differentiating gives a symmetric linear system in δθ. It goes through
`custom_linear_solve`, so reverse mode and higher derivatives follow.

With an L1 penalty (1 − ρ)w + ρ·sign(w) takes the place of w on the support, and the rest stays 0.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxdisc._derivatives import active_set, polish
from jaxdisc._derivatives.polish import Reached
from jaxdisc._linalg.double_word import score_at
from jaxdisc._methods.driver import lanes_of
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.curve import Curve
from jaxdisc._model.problem import Data
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.batching import grouped
from jaxdisc._runtime.jax_sparse import products, row_sum
from jaxdisc._runtime.numerics import matmul, weighted_mean
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._runtime.tangents import straight_through, undefined
from jaxdisc.losses import Loss

# In a solve that ended short, a row is free if its freedom is this many times its excess.
_SHARPNESS = 10


class Optimum(NamedTuple):
    """The differentiable part of a solution."""

    plane: Hyperplane
    alpha: Array
    objective: Array


class Known(NamedTuple):
    """What a solve found, and its constants. No derivative reaches these.

    Attributes:
        sound: Rows that count, or that would if their weight were not 0.
        exact: Whether α marks the hinge's support points, to rounding.
        bad: Whether the derivatives are undefined. The other fields must still be finite.
    """

    optimum: Optimum
    sign: Array
    sound: Array
    steps: Array
    converged: Array
    exact: Array
    bad: Array


class _Change(NamedTuple):
    """The tangents of x and of `l1_ratio`, each None if it is constant, and of the costs."""

    x: Array | None
    cost: Array
    l1_ratio: Array | None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def attach(
    loss: Loss,
    fit_intercept: bool,
    x: Array,
    cost: Array,
    data: Data,
    known: Known,
    l1_ratio: Array | None = None,
) -> Optimum:
    """Return the known optimum, as a function of finite rows `x`, `cost` and `l1_ratio`."""
    return known.optimum


@functools.partial(attach.defjvp, symbolic_zeros=True)
def _attach_jvp(
    loss: Loss, fit_intercept: bool, primals: Any, tangents: Any
) -> tuple[Optimum, Optimum]:
    x, cost, data, known, l1_ratio = primals
    optimum = attach(loss, fit_intercept, *primals)
    moving: Any = (None if isinstance(t, SymbolicZero | Sparse) else t for t in tangents)
    dx, dcost, _, _, dratio = moving
    # Reverse mode needs every part of a linear system's right side to come from some tangent.
    if dcost is None:
        dcost = jnp.broadcast_to(0 * (dratio if dx is None else dx[:, 0]), cost.shape)
    change, data = _Change(dx, dcost, dratio), lax.stop_gradient(data)
    data = data.factored(fit_intercept, exact=True) if l1_ratio is None else data
    task = Task(
        data,
        loss,
        known.sign,
        lax.stop_gradient(cost),
        fit_intercept,
        jnp.zeros((), x.dtype),
        known.steps,
        l1_ratio=l1_ratio,
    )
    rule = _l1_rule if loss.smooth else _envelope_rule if task.by_multipliers else _hinge_rule
    (dw, dc, dalpha, dobjective), unsure = rule(task, known, optimum, x, cost, change)
    # This carries a NaN back to every row, though its cotangent may be 0.
    everything = 0 * jnp.sum(
        dcost if change.x is None else dcost + matmul(dx, 0 * data.original.offset)
    )
    everything = everything if dratio is None else everything + 0 * dratio
    dw, dc, dalpha = (undefined(a + everything, known.bad | unsure) for a in (dw, dc, dalpha))
    dplane = Hyperplane(dw, task.problem.centred(dc - matmul(dw, data.original.offset)))
    return optimum, Optimum(dplane, dalpha, undefined(dobjective + everything, known.bad))


def _in_groups(run: Callable[[Task, Any], Any], task: Task, operand: Any) -> Any:
    """Return `run(task, operand)`, in groups of problems under a `vmap`."""

    def rebuilt(data: Data, own: tuple[Any, ...]) -> Any:
        sign, cost, l1_ratio, operand = own
        limits = jnp.zeros_like(cost[0]), jnp.int32(0)
        return run(
            Task(data, task.loss, sign, cost, task.fit_intercept, *limits, l1_ratio=l1_ratio),
            operand,
        )

    own = task.sign, task.cost, lax.stop_gradient(task.l1_ratio), operand
    return grouped(rebuilt, lanes_of(task))(task.data, own)


class _Rows(NamedTuple):
    """The differentiable rows `yᵢ (xᵢ − centre, 1)`, as a matrix that is never formed.

    Its products are plain ones. Those that choose a kernel for large x can't be transposed.
    """

    x: Array
    task: Task

    def times(self, w: Array, c: Array) -> Array:
        c = c if self.task.fit_intercept else 0 * c
        f = products(w, self.x) if isinstance(self.x, Sparse) else matmul(w, self.x.T)
        return self.task.problem.signed(f + (c - self.at_centre(w))[..., None])

    def summed(self, alpha: Array) -> tuple[Array, Array]:
        def one(r: Array) -> tuple[Array, Array]:
            total = jnp.sum(r) if self.task.fit_intercept else 0 * r[0]
            v = row_sum(r, self.x) if isinstance(self.x, Sparse) else matmul(r, self.x)
            return v - total * self.task.data.original.offset, total

        return (one if alpha.ndim == 1 else jax.vmap(one))(self.task.problem.signed(alpha))

    def at_centre(self, w: Array) -> Array:
        return matmul(w, self.task.data.original.offset)

    def moved(self, change: _Change, w: Array, alpha: Array) -> tuple[Array, Array]:
        """Return what a change of x alone does to the margins, and to Σαyx."""
        if change.x is None:
            return jnp.broadcast_to(0 * change.cost, alpha.shape), jnp.zeros_like(w)
        signed = self.task.problem.signed
        return signed(matmul(w, change.x.T)), matmul(signed(alpha), change.x)


def _through_basis(
    data: Data, g: Array, solve: Callable[[Array], tuple[Array, ...]]
) -> tuple[Array, ...]:
    """Solve in the coordinates of z. Outside the span of the rows, the system is the identity."""
    if data.basis is None:
        return solve(g)
    within = data.project(g)
    du, *rest = solve(within)
    return g + data.lift(du - within), *rest


def _l1_rule(
    task: Task, known: Known, optimum: Optimum, x: Array, cost: Array, change: _Change
) -> tuple[tuple[Array, ...], Array]:
    """Return the tangents of w, c, α and the objective, and whether the first three are unsure."""
    reached = Reached(known.optimum.plane, known.steps, known.converged)
    ratio = task.l1_ratio
    it, inverse, unsure = _in_groups(polish.sparse_optimum, task, reached)
    rows, problem = _Rows(x, task), task.problem
    if task.size.classes == 1 and not problem.kink:
        # Higher derivatives go through the slope, which autodiff keeps finite far into the tails.
        problem = problem._replace(curve=Curve(task.loss))
    w = straight_through(task.data.lift(it.u), optimum.plane.w)
    m = rows.times(w, straight_through(it.c, optimum.plane.b + rows.at_centre(w)))

    def on(flags: Array, a: Array, otherwise: Array | int = 0) -> Array:
        return jnp.where(lax.broadcast_to_rank(flags, a.ndim), a, otherwise)

    e = on(task.cost > 0, it.e, lax.stop_gradient(m) - problem.kink)
    finite = jnp.all(jnp.isfinite(e).reshape(-1, len(cost)), axis=0)
    sound = known.sound & finite & jnp.isfinite(problem.losses(e))
    e = straight_through(on(sound, e), on(sound, m))
    dcost = on(sound, change.cost)
    alpha = problem._replace(cost=cost).multipliers(e)
    tangent = problem._replace(cost=cost).tangent(e)
    dm, dv = rows.moved(change, w, alpha)
    direct = problem._replace(cost=dcost).multipliers(e)
    direct -= tangent(dm)
    g, g0 = rows.summed(direct)
    g, dobjective = g + dv, jnp.sum(dcost * on(sound, problem.losses(e))) - jnp.sum(alpha * dm)
    if change.l1_ratio is not None:
        g += change.l1_ratio * (w - jnp.sign(it.u))
        dobjective += change.l1_ratio * jnp.sum(jnp.sign(it.u) * w - w * w / 2)
    free, l2 = (it.u != 0) | (ratio == 0), 1 - ratio

    def hessian(theta: tuple[Array, Array]) -> tuple[Array, Array]:
        u, c = theta
        v, total = rows.summed(tangent(on(sound, rows.times(jnp.where(free, u, 0), c))))
        return jnp.where(free, l2 * u + v, u), total if task.fit_intercept else c

    def solve(_: Any, b: tuple[Array, Array]) -> tuple[Array, ...]:
        return inverse.solve(task.problem, it.e, free, lax.stop_gradient(l2), *b)

    dw, dc = lax.custom_linear_solve(hessian, (jnp.where(free, g, 0), g0), solve, symmetric=True)
    dmargins = on(sound, rows.times(dw, dc))
    if task.loss.softness is not None and task.loss.dual_limit < jnp.inf:
        # With no row on the rounded part, b keeps to the middle between two others.
        bound = it.alpha > task.cost / 2
        ends = hinges.interval_ends(
            problem, bound, jnp.where(bound, it.e + task.loss.softness, it.e)
        )
        dc -= jnp.sum(
            jnp.where(jnp.any(problem.curvature(it.e) > 0), 0, ends) * task.sign * (dmargins + dm)
        )
    return (dw, dc, direct - tangent(dmargins), dobjective), unsure


def _envelope_rule(
    task: Task, known: Known, optimum: Optimum, x: Array, _: Array, change: _Change
) -> tuple[tuple[Array, ...], Array]:
    """Return the objective's tangent alone, for a hinge whose support points are not known."""
    rows, (w, b) = _Rows(x, task), optimum.plane
    short = 1 - rows.times(w, b + matmul(task.data.original.offset, w))
    dloss = jnp.sum(jnp.where(known.sound & (short > 0), change.cost * short, 0))
    dobjective = dloss - jnp.sum(optimum.alpha * rows.moved(change, w, optimum.alpha)[0])
    return (0 * dobjective * w, 0 * dobjective, 0 * change.cost, dobjective), jnp.array(True)


class _Support(NamedTuple):
    """The factored free rows, the rows at their bound, each row's α, and the intercept.

    `c` is measured from `hinges.base_intercept`. If no row is free, it is midway between the two
    rows that `ends` weights.
    """

    system: active_set.System
    bound: Array
    ends: Array
    alpha: Array
    c: Array


def _support(task: Task, known: Known) -> _Support:
    """Read the support points from the multipliers."""
    problem, (plane, alpha, _) = task.problem, known.optimum
    u = task.data.project(plane.w)
    scores = problem.design.matvec(u)
    base = hinges.base_intercept(problem)
    c = score_at(plane, task.data.original.offset) - base
    excess = hinges.excess_of(problem, scores, c)
    # A solve that is cut short early proves nothing, and returns no multipliers.
    alpha = jnp.where(jnp.any(alpha > 0) | (excess >= 0), alpha, task.cost)
    near = hinges.freedom(alpha, task.cost) > _SHARPNESS * jnp.abs(excess)
    free = (alpha > 0) & (alpha < task.cost) & (known.exact | near)
    bound = ~free & (alpha > task.cost / 2)
    if task.fit_intercept:  # The free rows give the intercept to more digits than b holds.
        exact = weighted_mean(task.sign - base - scores, free.astype(u.dtype))
        c = jnp.where(known.exact & jnp.any(free), exact, c)
    ends = jnp.where(jnp.any(free), 0, hinges.interval_ends(problem, bound, excess))
    return _Support(
        active_set.factor(problem, free, task.data.basis is not None), bound, ends, alpha, c
    )


def _hinge_rule(
    task: Task, known: Known, optimum: Optimum, x: Array, _: Array, change: _Change
) -> tuple[tuple[Array, ...], Array]:
    """Return the tangents of w, c, α and the objective, and whether the first three are unsure."""
    found = _in_groups(_support, task, known)
    rows, free, w = _Rows(x, task), found.system.free, optimum.plane.w
    alpha = straight_through(found.alpha, optimum.alpha)
    c = straight_through(found.c, optimum.plane.b + matmul(task.data.original.offset, w))
    excess = rows.times(w, c) + (task.sign * hinges.base_intercept(task.problem) - 1)
    sound = known.sound & jnp.isfinite(excess)
    excess = jnp.where(sound, excess, 0)
    direct = jnp.where(sound & jnp.where(task.cost > 0, found.bound, excess < 0), change.cost, 0)
    dm, dv = rows.moved(change, w, alpha)
    g, g0 = rows.summed(direct)

    def conditions(unknown: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        dw, dc, a = unknown
        v, total = rows.summed(jnp.where(free, a, 0))
        return dw - v, -total, jnp.where(free, -rows.times(dw, dc), 0)

    def solve(_: Any, b: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        return _through_basis(
            task.data,
            b[0],
            lambda g: active_set.solve_system(task.problem, found.system, g, *b[1:]),
        )

    dw, dc, a = lax.custom_linear_solve(
        conditions, (g + dv, g0, jnp.where(free, dm, 0)), solve, symmetric=True
    )
    # With no free row, b keeps to the middle between two others.
    dc -= jnp.sum(found.ends * task.sign * jnp.where(sound, rows.times(dw, dc) + dm, 0))
    dloss = -jnp.sum(jnp.where(sound & (excess < 0), change.cost, 0) * excess)
    return (dw, dc, direct + a, dloss - jnp.sum(alpha * dm)), known.converged & ~known.exact
