"""Derivatives of the optimum, through its optimality conditions and not through the steps.

The optimum satisfies penalty · θ + l1 · sign(θ) = Σ αᵢyᵢzᵢ on the support of θ, where
α = −cost · φ′(e). On the hinge's support points, e = 0 takes the place of that formula for α.
This works out how the inputs change those conditions while θ stands still, and `sensitivity` solves
for the change of θ that restores them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import matmul
from jaxdisc._runtime.tangents import undefined, undefined_unless_zero
from jaxdisc._solvers import intervals, rank, sensitivity, stages
from jaxdisc._solvers.curves import Curve
from jaxdisc._solvers.free_columns import FreeColumns, Selection, in_features
from jaxdisc._solvers.job import Job
from jaxdisc._solvers.problem import Binary, Problem, loss_term, margins, pull
from jaxdisc._solvers.row_space import Span

# The linear solve is right to this power of the result's eps.
_ACCURACY = 0.6


class Optimum(NamedTuple):
    """The differentiable part of an outcome, or its tangent."""

    plane: Hyperplane
    dual: Array
    objective: Array
    e: Any


class Data(NamedTuple):
    """What the problems share: x as the solver saw it, and its tangent, or None if that is 0."""

    job: Job
    size: Size
    design: Any
    centre: Array
    span: Span | None
    dx: Array | None


class Inputs(NamedTuple):
    """One problem's arguments, with their tangents. Each tangent may be None.

    Attributes:
        sound: The rows that count, or that would if their weight were not 0.
        bad: Whether the derivatives are undefined.
        unsure: Whether the plane's are, because the hinge's support points are not known.
    """

    labels: Array
    C: Array
    weight: Array
    ratio: Array | None
    factor: Array | None
    offset: Array | None
    dC: Array | None
    dweight: Array | None
    dratio: Array | None
    dfactor: Array | None
    doffset: Array | None
    sound: Array
    bad: Array
    unsure: Array


def tangent(data: Data, one: Inputs, at: Optimum) -> Optimum:
    """Return the change of one problem's optimum."""
    job, size, design, centre, span, dx = data
    dtype, cost = centre.dtype, one.C * one.weight
    w, b, dual, e = (
        jnp.where(jnp.isfinite(a) & ~one.bad, a, 0).astype(dtype)
        for a in (*at.plane, at.dual, at.e)
    )
    problem = job.posed(design, size.d, one.labels, cost, one.ratio, one.factor, one.offset)
    theta = jnp.concatenate([w, (b + matmul(w, centre) - problem.base)[..., None]], axis=-1)
    if isinstance(problem, Binary) and not problem.curve.kink:
        # Higher derivatives go through the slope, which autodiff keeps finite far into the tails.
        problem = problem._replace(curve=Curve(job.loss))
    point = problem.at(e)
    interval, basis, white = intervals.of(problem, point, job.dtype), None, None
    dependent: Any = None
    if not problem.is_smooth:  # A solve that is cut short early returns no multipliers.
        point = point._replace(alpha=jnp.where(jnp.any(dual > 0), dual, point.alpha))
    if not job.penalised:
        basis = rank.whitening(sensitivity.constant(problem), job.x_eps, centre).basis
        dependent = jnp.any(jnp.all(basis[:, :-1] == 0, axis=0))
    if job.free:
        chosen = Selection.of(problem, centre, job.free)
        white = FreeColumns.of(problem, chosen, job.x_eps)
        dependent = jnp.sum(jnp.any(white.basis[:, :-1] != 0, axis=0)) < jnp.sum(chosen.free)

    # These are the changes of e, of α and of the conditions while θ stands still.
    de, right = jnp.zeros_like(e), jnp.zeros_like(theta)
    if dx is not None:
        de = problem.signed(matmul(w.astype(dx.dtype), dx.T))
        dv = matmul(problem.signed(point.alpha).astype(dx.dtype), dx).astype(dtype)
        if dependent is not None:  # Nearly any change of x would end that, and make w jump.
            de, dv = undefined(de, dependent), undefined(dv, dependent)
        right = jnp.concatenate([dv, jnp.zeros_like(dv[..., :1])], axis=-1)
    if one.doffset is not None:
        de = de + problem.signed(one.doffset)
    dalpha, dloss = -problem.times(point, de), -jnp.vdot(point.alpha, de, precision="highest")
    if one.dweight is None:
        right = right + pull(problem, dalpha)
    else:
        unit, slopes, values = _per_unit_cost(problem, one, theta, e)
        dcost, dloss = one.C * one.dweight, dloss + one.C * jnp.sum(one.dweight * values)
        if interval is not None:  # Tipping the balance of the costs makes b jump to one end.
            dcost = undefined_unless_zero(dcost, interval.exists)
        dalpha = dalpha + dcost * slopes
        right = right + pull(unit, dalpha)
    if one.dC is not None:
        # This is Σαyz again, which as a sum would cancel.
        v = problem.penalty * theta + (0 if one.ratio is None else problem.l1 * jnp.sign(theta))
        right, dalpha = right + one.dC / one.C * v, dalpha + one.dC / one.C * point.alpha
        dloss = dloss + one.dC / one.C * loss_term(problem, e)
    if one.dratio is not None:
        dl1 = one.dratio if one.factor is None else one.dratio * one.factor
        right, dloss = _with_penalties(right, dloss, w, dl1, -dl1)
    if one.dfactor is not None:
        ratio = 0 if one.ratio is None else one.ratio
        # Any penalty on one of some dependent features would make w jump.
        jumps = jnp.bool_(False) if white is None else white.free[:-1] & dependent
        dfactor = undefined(one.dfactor, jumps)
        right, dloss = _with_penalties(right, dloss, w, ratio * dfactor, (1 - ratio) * dfactor)

    accuracy = float(np.finfo(job.dtype).eps) ** _ACCURACY
    if problem.is_smooth:
        turned = problem if white is None else problem._replace(design=white)
        right = right if white is None else white.pulled_back(right)
        if one.ratio is None:
            dtheta = sensitivity.of_smooth(turned, point, size, basis, right, accuracy)
        else:
            dtheta = sensitivity.of_elastic_net(turned, point, size, theta, right, accuracy)
        dtheta = in_features(turned.design, dtheta)
    elif stages.has_room(size):
        free = (e == 0) & (cost > 0)
        dtheta, change = sensitivity.of_hinge(problem, span, free, right, de.astype(dtype))
        dalpha = dalpha + change
    else:  # A placeholder: with no room for a Hessian, `unsure` marks this undefined.
        dtheta = right
    if interval is not None:  # b keeps to the middle between two rows.
        middle = problem.design.rmatvec(interval.ends)
        dc = -jnp.sum(interval.ends * problem.signed(de)) - jnp.sum(middle * dtheta)
        dtheta = dtheta.at[-1].add(dc)
    moved = margins(problem, dtheta)
    de, ddual = de + moved, dalpha - problem.times(point, moved)
    if e.ndim > 1:  # The dual of a softmax is its probabilities, which a removed row lacks.
        ddual = jnp.where(cost > 0, jax.jvp(lambda e: problem.at(e).hessian, (e,), (de,))[1], 0)
    db = problem.centred(dtheta[..., -1:] - matmul(dtheta[..., :-1], centre)[..., None])
    dplane = Hyperplane(dtheta[..., :-1], db[..., 0])
    unknown = one.bad | one.unsure
    dplane, ddual, de = jax.tree.map(lambda a: undefined(a, unknown), (dplane, ddual, de))
    return Optimum(dplane, ddual, undefined(dloss, one.bad), de)


def _with_penalties(
    right: Array, dloss: Array, w: Array, dl1: Array, dl2: Array
) -> tuple[Array, Array]:
    """Add what changes of the features' L1 and L2 weights do to the conditions and to P."""
    pulled = dl1 * jnp.sign(w) + dl2 * w
    return right.at[..., :-1].add(-pulled), dloss + jnp.sum((pulled - dl2 * w / 2) * w)


def _per_unit_cost(
    problem: Problem, one: Inputs, theta: Array, e: Array
) -> tuple[Problem, Array, Array]:
    """Return the problem with a cost of 1, even for rows of weight 0, and each row's α and loss."""
    unit = problem._replace(cost=one.sound.astype(e.dtype))
    if isinstance(unit, Binary):
        sign, shift = one.labels * unit.cost, unit.base + (0 if one.offset is None else one.offset)
        unit = unit._replace(sign=sign, kink=unit.curve.kink - sign * shift)
    e = jnp.where(problem.cost > 0, e, unit.excess(problem.design.matvec(theta)))
    sound = one.sound & jnp.isfinite(unit.losses(e))
    e = jnp.where(sound, e, 0)
    return unit, sound * unit.at(e).alpha, sound * unit.losses(e)
