"""Derivatives of the optimum, through its optimality conditions and not through the steps.

The optimum satisfies penalty · θ = Σ αᵢyᵢzᵢ, where α = −cost · φ′(e). Differentiating gives
H δθ = the change of the right side at a fixed θ. That goes through `custom_linear_solve`, so
reverse mode and higher derivatives follow.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdisc._model.curve import Curve
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.numerics import matmul
from jaxdisc._runtime.tangents import undefined
from jaxdisc._solvers import existence, intervals, stages
from jaxdisc._solvers.design import Turned
from jaxdisc._solvers.driver import Job
from jaxdisc._solvers.preconditioners import solve_hessian
from jaxdisc._solvers.problem import (
    Binary,
    Point,
    Problem,
    hessian_product,
    loss_term,
    margins,
    pull,
)

# The linear solve is right to this power of the result's eps.
_ACCURACY = 0.6


class Optimum(NamedTuple):
    """The differentiable part of an outcome, or its tangent."""

    plane: Hyperplane
    dual: Array
    objective: Array
    e: Any


class Inputs(NamedTuple):
    """One problem's C and weights with their tangents, each of which is None if it is 0.

    Attributes:
        sound: The rows that count, or that would if their weight were not 0.
        bad: Whether the derivatives are undefined.
    """

    labels: Array
    C: Array
    weight: Array
    dC: Array | None
    dweight: Array | None
    sound: Array
    bad: Array


def tangent(
    job: Job, size: Any, design: Any, centre: Array, dx: Array | None, one: Inputs, at: Optimum
) -> Optimum:
    """Return the change of one problem's optimum."""
    dtype, cost = centre.dtype, one.C * one.weight
    w, b, e = (jnp.where(jnp.isfinite(a) & ~one.bad, a, 0).astype(dtype) for a in (*at.plane, at.e))
    theta = jnp.concatenate([w, (b + matmul(w, centre))[..., None]], axis=-1)
    problem = job.posed(design, size.d, one.labels, cost)
    if isinstance(problem, Binary) and not problem.curve.kink:
        # Higher derivatives go through the slope, which autodiff keeps finite far into the tails.
        problem = problem._replace(curve=Curve(job.loss))
    point, dloss = problem.at(e), jnp.zeros((), dtype)
    # These are the changes of e, of α and of the right side while θ stands still.
    de, push, dalpha = jnp.zeros_like(e), jnp.zeros_like(theta), jnp.zeros_like(e)
    white = None if job.penalised else _whitening(job, problem, centre)
    if dx is not None:
        de = problem.signed(matmul(w.astype(dx.dtype), dx.T))
        dv = matmul(problem.signed(point.alpha).astype(dx.dtype), dx).astype(dtype)
        if white is not None:  # Nearly any change of x would end a dependence, and make w jump.
            dependent = jnp.any(jnp.all(white.basis[:, :-1] == 0, axis=0))
            de, dv = undefined(de, dependent), undefined(dv, dependent)
        push = jnp.concatenate([dv, jnp.zeros_like(dv[..., :1])], axis=-1)
        dalpha, dloss = -problem.times(point, de), -jnp.vdot(point.alpha, de, precision="highest")
    rows, interval = problem, intervals.of(problem, e)
    if one.dweight is not None:
        rows, slopes, values = _per_unit_cost(problem, one, theta, e)
        dalpha = dalpha + one.C * one.dweight * slopes
        dloss = dloss + one.C * jnp.sum(one.dweight * values)
    right = push + pull(rows, dalpha)
    if one.dC is not None:
        # This is Σαyz again, which as a sum would cancel.
        right = right + one.dC / one.C * problem.penalty * theta
        dalpha = dalpha + one.dC / one.C * point.alpha
        dloss = dloss + one.dC / one.C * loss_term(problem, e)

    if white is None:
        dtheta = _solve(job, size, problem, point, right)
    else:
        turned = Turned(design, white.basis)
        dtheta = _solve(
            job, size, problem._replace(design=turned), point, matmul(right, white.basis)
        )
        dtheta = turned.lift(dtheta)
    moved = margins(problem, dtheta)
    if interval is not None:  # b keeps to the middle between two rows.
        dc = -jnp.sum(interval.ends * problem.signed(de + moved))
        if one.dweight is not None:  # Tipping the balance of the costs makes it jump to one end.
            dc = dc + undefined(jnp.sum(interval.exists * one.dweight), interval.exists)
        dtheta, moved = dtheta.at[-1].add(dc), moved + problem.signed(dc)
    de, ddual = de + moved, dalpha - problem.times(point, moved)
    if e.ndim > 1:  # The dual of a softmax is its probabilities, which a removed row lacks.
        ddual = jnp.where(cost > 0, jax.jvp(lambda e: problem.at(e).hessian, (e,), (de,))[1], 0)
    dplane = Hyperplane(dtheta[..., :-1], dtheta[..., -1] - matmul(dtheta[..., :-1], centre))
    return jax.tree.map(lambda a: undefined(a, one.bad), Optimum(dplane, ddual, dloss, de))


def _whitening(job: Job, problem: Problem, centre: Array) -> existence.Whitening:
    return existence.whitening(_constant(problem), job.goal(centre, None))


def _per_unit_cost(
    problem: Problem, one: Inputs, theta: Array, e: Array
) -> tuple[Problem, Array, Array]:
    """Return the problem with a cost of 1, even for rows of weight 0, and each row's α and loss."""
    unit = problem._replace(cost=one.sound.astype(e.dtype))
    if isinstance(unit, Binary):
        unit = unit._replace(sign=one.labels * unit.cost)
    e = jnp.where(problem.cost > 0, e, unit.excess(problem.design.matvec(theta)))
    sound = one.sound & jnp.isfinite(unit.losses(e))
    e = jnp.where(sound, e, 0)
    return unit, sound * unit.at(e).alpha, sound * unit.losses(e)


def _solve(job: Job, size: Any, problem: Problem, point: Point, right: Array) -> Array:
    """Return H⁻¹ times the right side, or NaN if the linear solve fails."""
    fixed, at = _constant((problem, point))
    inverse = stages.final_stage(size, job.penalised).build(
        fixed, at, stages.Draw(0, jnp.int32(0)), None
    )
    accuracy = float(np.finfo(job.dtype).eps) ** _ACCURACY
    return lax.custom_linear_solve(
        lambda step: hessian_product(problem, point, step),
        right,
        lambda _, r: solve_hessian(fixed, at, inverse, r, accuracy),
        symmetric=True,
    )


def _constant(tree: Any) -> Any:
    return jax.tree.map(lambda a: lax.stop_gradient(a) if isinstance(a, Array) else a, tree)
