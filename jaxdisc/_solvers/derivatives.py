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
    """One problem's C, weights and `l1_ratio`, with their tangents. Each of those may be None.

    Attributes:
        sound: The rows that count, or that would if their weight were not 0.
        bad: Whether the derivatives are undefined.
        unsure: Whether the plane's are, because the hinge's support points are not known.
    """

    labels: Array
    C: Array
    weight: Array
    ratio: Array | None
    dC: Array | None
    dweight: Array | None
    dratio: Array | None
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
    problem = job.posed(design, size.d, one.labels, cost, one.ratio)
    theta = jnp.concatenate([w, (b + matmul(w, centre) - problem.base)[..., None]], axis=-1)
    if isinstance(problem, Binary) and not problem.curve.kink:
        # Higher derivatives go through the slope, which autodiff keeps finite far into the tails.
        problem = problem._replace(curve=Curve(job.loss))
    point, dloss = problem.at(e), jnp.zeros((), dtype)
    interval, basis = intervals.of(problem, point, job.dtype), None
    if not problem.is_smooth:  # A solve that is cut short early returns no multipliers.
        point = point._replace(alpha=jnp.where(jnp.any(dual > 0), dual, point.alpha))
    if not job.penalised:
        basis = rank.whitening(sensitivity.constant(problem), job.x_eps, centre).basis

    # These are the changes of e, of α and of the conditions while θ stands still.
    de, dalpha, right = jnp.zeros_like(e), jnp.zeros_like(e), jnp.zeros_like(theta)
    if dx is not None:
        de = problem.signed(matmul(w.astype(dx.dtype), dx.T))
        dv = matmul(problem.signed(point.alpha).astype(dx.dtype), dx).astype(dtype)
        if basis is not None:  # Nearly any change of x would end a dependence, and make w jump.
            dependent = jnp.any(jnp.all(basis[:, :-1] == 0, axis=0))
            de, dv = undefined(de, dependent), undefined(dv, dependent)
        right = jnp.concatenate([dv, jnp.zeros_like(dv[..., :1])], axis=-1)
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
        right = right + one.dratio * (theta - jnp.sign(theta)).at[..., -1].set(0)
        dloss = dloss + one.dratio * jnp.sum(jnp.sign(w) * w - w * w / 2)

    accuracy = float(np.finfo(job.dtype).eps) ** _ACCURACY
    if one.ratio is not None:
        dtheta = sensitivity.of_elastic_net(problem, point, size, theta, right, accuracy)
    elif problem.is_smooth:
        dtheta = sensitivity.of_smooth(problem, point, size, basis, right, accuracy)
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


def _per_unit_cost(
    problem: Problem, one: Inputs, theta: Array, e: Array
) -> tuple[Problem, Array, Array]:
    """Return the problem with a cost of 1, even for rows of weight 0, and each row's α and loss."""
    unit = problem._replace(cost=one.sound.astype(e.dtype))
    if isinstance(unit, Binary):
        sign = one.labels * unit.cost
        unit = unit._replace(sign=sign, kink=unit.curve.kink - sign * unit.base)
    e = jnp.where(problem.cost > 0, e, unit.excess(problem.design.matvec(theta)))
    sound = one.sound & jnp.isfinite(unit.losses(e))
    e = jnp.where(sound, e, 0)
    return unit, sound * unit.at(e).alpha, sound * unit.losses(e)
