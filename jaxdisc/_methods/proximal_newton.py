"""Proximal Newton steps on a working set of features, for a smooth loss with an elastic net.

A step minimises the penalty plus a quadratic model of the loss, and then searches the line. A cycle
picks the features that are in use or most wanted, builds their Hessian, and takes a few steps.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdisc._methods import lasso
from jaxdisc._methods.line_search import line_search
from jaxdisc._methods.nonlinear_cg import MOST_LEVERAGE, with_sums
from jaxdisc._model.elastic_net import ElasticNet
from jaxdisc._model.problem import Problem
from jaxdisc._model.quadratic import Quadratic, joined, widest_gram
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, norm, positive_or_one

# A working set has room for at least this many features that are not in use.
_FEWEST_CANDIDATES = 64
# Copying columns pays only if they are at most this part of x.
_COPIED_PART = 2
# A cycle has at most so many steps, and ends once their slope is down to this share.
_CYCLE_STEPS, _CYCLE_GAIN = 4, 0.01
# A product with so few values costs no more than one with their Gram matrix.
_FEW_VALUES = 2**16
# Where v is as large as the L1 weight, it is right to no more than this many eps.
_ROUNDING = 8


class ProximalIterate(NamedTuple):
    """A plane `(u, c)` with its margins e and multipliers α, which the steps carry along.

    Attributes:
        v, imbalance: The sums of α.
        drift: The total change of α since those were last formed anew.
        leverage: How far recent steps moved each row, squared and against the mean.
    """

    u: Array
    c: Array
    e: Array
    alpha: Array
    v: Array
    imbalance: Array
    drift: Array
    leverage: Array


class Descent(NamedTuple):
    """An iterate, and what is known of the step that led to it.

    Attributes:
        steps: The number of steps so far.
        slope: The objective's slope along the whole Newton step.
        length: The length of that step in u, or inf if its subproblem was not solved.
    """

    it: ProximalIterate
    steps: Array
    slope: Array
    length: Array

    @classmethod
    def at(cls, it: ProximalIterate, steps: Array | int = 0) -> "Descent":
        """Return the record of an iterate that no step is known to have led to."""
        inf = xp.full_like(it.drift, xp.inf)
        return cls(it, xp.int32(0) + steps, -inf, inf)


class Limits(NamedTuple):
    """How to step, and for how long.

    Attributes:
        forcing: The share to which a step cuts its subproblem's subgradient.
        exact: Whether products with the Hessian must read the rows, even if that is slow.
        noise: How far rounding moves each entry of v. No feature enters for less.
        end: The step to stop at, unless `is_done` holds sooner.
    """

    forcing: Array
    exact: Array
    noise: Array
    end: Array
    is_done: Callable[[Descent], Array]


class _Cycle(NamedTuple):
    descent: Descent
    hessian: Quadratic
    steepest: Array
    active: Array


def iterate_at(problem: Problem, u: Array, c: Array, e: Array) -> ProximalIterate:
    """Return the iterate at a plane with these margins."""
    alpha = problem.multipliers(e)
    return ProximalIterate(
        u, c, e, alpha, *problem.sums(alpha), xp.zeros((), u.dtype), xp.zeros_like(e)
    )


def with_margins(problem: Problem, it: ProximalIterate, e: Array) -> ProximalIterate:
    """Return the iterate with other margins."""
    alpha = problem.multipliers(e)
    return with_sums(problem, it._replace(e=e, alpha=alpha), alpha - it.alpha)


def take_features(a: Array, index: Array) -> Array:
    """Return some entries of the last axis."""
    return xp.take(a.T, index).T


def put_features(a: Array, index: Array, new: Array) -> Array:
    """Return `a` with new entries in its last axis."""
    return xp.put(a.T, index, new.T).T


def cycle(problem: Problem, penalty: ElasticNet, descent: Descent, limits: Limits) -> Descent:
    """Take a few steps on one working set. `penalty.l1` has an entry for each of u's."""
    it, size, widest = descent.it, problem.size, widest_gram(problem.size)
    run = functools.partial(_on_working_set, problem, penalty, descent, limits)

    priority = xp.where(it.u != 0, xp.inf, xp.abs(it.v) - penalty.l1).reshape(-1, size.d)
    priority = xp.max(priority, axis=0)
    used, wanted = (xp.sum(a, dtype=xp.int32) for a in (priority == xp.inf, priority > 0))
    # Features that all but violate optimality come along, since the steps may tip them.
    count = used + xp.minimum(used, 2 * (wanted - used) + used // 8) + _FEWEST_CANDIDATES

    def room(most: int) -> int:
        columns = xp.room_for(count, most)
        return most if most == size.d < _COPIED_PART * columns else columns

    if size.d <= widest:
        return run(priority, room(size.d), True)
    if size.nonzeros is not None:
        return run(priority, room(size.d), False)
    # The support of an L1 penalty is no larger than the number of rows.
    widest = min(widest, 2 * size.n + _FEWEST_CANDIDATES)
    fits = used + widest // 8 <= widest
    descent = xp.when(fits, lambda: run(priority, room(widest), True), descent)
    return xp.when(~fits, lambda: run(priority, room(size.d), False), descent)


def _on_working_set(
    problem: Problem,
    penalty: ElasticNet,
    descent: Descent,
    limits: Limits,
    priority: Array,
    size: int,
    factored: bool,
) -> Descent:
    if size == len(priority):
        return _descend(problem, penalty, descent, limits, factored)
    index, it = xp.top_k(priority, size), descent.it
    u, v, l1, noise = (take_features(a, index) for a in (it.u, it.v, penalty.l1, limits.noise))
    end = _descend(
        problem._replace(design=problem.design.columns(index)),
        penalty._replace(l1=l1),
        descent._replace(it=it._replace(u=u, v=v)),
        limits._replace(noise=noise),
        factored,
    )
    it = it._replace(u=put_features(it.u, index, end.it.u), c=end.it.c, leverage=end.it.leverage)
    return end._replace(it=with_margins(problem, it, end.it.e))


def _descend(
    problem: Problem, penalty: ElasticNet, descent: Descent, limits: Limits, factored: bool
) -> Descent:
    def advance(state: _Cycle) -> _Cycle:
        new, hessian = _step(problem, penalty, state.descent, state.hessian, limits, state.active)
        steepest = xp.minimum(state.steepest, new.slope)
        more = (new.steps < end) & (new.slope < _CYCLE_GAIN * steepest) & ~limits.is_done(new)
        return _Cycle(new, hessian, steepest, more)

    it, end = descent.it, xp.minimum(limits.end, descent.steps + _CYCLE_STEPS)
    hessian = Quadratic.at(problem, it.e, it.leverage, descent.steps, factored)
    start = _Cycle(descent, hessian, xp.zeros_like(descent.slope), descent.steps < end)
    return xp.while_loop(lambda state: state.active, advance, start).descent


def _step(
    problem: Problem,
    penalty: ElasticNet,
    descent: Descent,
    hessian: Quadratic,
    limits: Limits,
    active: Array,
) -> tuple[Descent, Quadratic]:
    it = descent.it
    subproblem = _subproblem(problem, penalty, it, hessian, limits)
    p, solved = lasso.minimise(subproblem, limits.forcing, active)
    du, dc = hessian.plane(p)
    dc = problem.centred(dc)
    de = problem.margins(problem.centred(du), dc)

    theta, gradient, threshold, *_ = subproblem
    leaving = xp.sign(xp.where(theta == 0, p, theta))
    first = xp.sum(p * (gradient + threshold * leaving))
    stiffness = penalty.l2 * xp.sum(du * du)

    def slope(t: Array) -> Array:
        kinks = xp.sum(xp.where(leaving * (theta + t * p) < 0, 2 * threshold * xp.abs(p), 0))
        loss = xp.sum((it.alpha - problem.multipliers(it.e + t * de)) * de)
        return first + t * stiffness + kinks + loss

    def guarded(t: Array) -> Array:
        rate = slope(t)
        # With no L2 part the slope can level off just above 0, far beyond the least point.
        level = (rate > 0) & (rate < -first)
        rate = xp.when(level, lambda: xp.where(slope(t / 2) < -rate, rate, -first), rate)
        # Only the whole step makes zeros, so the search goes no farther.
        return xp.where((t >= 1) & (rate < 0), 0, rate)

    def curvature(t: Array) -> Array:
        return xp.sum(de * problem.tangent(it.e + t * de)(de))

    t, _ = line_search(guarded, curvature, xp.zeros_like(first), first, -first, active)
    t = xp.minimum(t, 1)
    new = it._replace(u=it.u + t * du, c=it.c + t * dc)
    if hessian.gram is not None:
        weight = problem.curvature(it.e)
        leverage = de * de * (xp.sum(weight) / positive_or_one(xp.sum(weight * de * de)))
        new = new._replace(leverage=xp.fmax(it.leverage, xp.minimum(leverage, MOST_LEVERAGE)))
    new = with_margins(problem, xp.select(t > 0, new, it), xp.where(t > 0, it.e + t * de, it.e))
    change = hessian.covector(it.v - new.v, it.imbalance - new.imbalance)
    length = xp.where(solved, norm(du.ravel()), xp.inf)
    return Descent(new, descent.steps + 1, first, length), hessian.updated(t * p, change)


def _subproblem(
    problem: Problem, penalty: ElasticNet, it: ProximalIterate, hessian: Quadratic, limits: Limits
) -> lasso.Lasso:
    cheap = problem.size.stored <= _FEW_VALUES or not hessian.is_explicit
    zero, exact = xp.zeros_like(it.c), cheap or limits.exact
    # Without this hysteresis, rounding would keep trading one optimum for another of equal worth.
    noise = xp.minimum(limits.noise, penalty.l1 / 2) + _ROUNDING * epsilon(zero) * penalty.l1
    theta = joined(it.u, zero)
    threshold = joined(penalty.l1 + xp.where(it.u == 0, noise, 0), zero)
    l2 = joined(xp.zeros_like(it.u) + penalty.l2, zero)
    gradient = l2 * theta - hessian.covector(it.v, it.imbalance)
    # An entry without curvature gets enough to move it by about its own size.
    flat = positive_or_one(xp.abs(gradient) + threshold) / positive_or_one(xp.abs(theta))
    times, ridge = hessian.product(problem, it.e, exact), hessian.damped(l2, flat, exact)
    return lasso.Lasso(
        theta,
        gradient,
        threshold,
        movable=joined(xp.ones(it.u.shape, bool), hessian.intercepts(problem.fit_intercept)),
        times=lambda p: times(p) + ridge * p,
        inverse=lambda free: hessian.inverse(free, hessian.damped(l2, flat)),
        diagonal=hessian.diagonal + ridge,
    )
