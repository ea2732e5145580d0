"""The standard errors of an unpenalised logistic regression, from its observed information.

Newton's steps take the plane to the optimum. Where there is none, they drive the rows that a
direction isolates far into the loss's tail. A coefficient is identified if the other rows fix it.
"""

import math
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.spectral import inverse
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, positive_or_one
from jaxdisc._solvers.curves import Curve
from jaxdisc._solvers.design import Dense, Turned
from jaxdisc._solvers.line_search import line_search
from jaxdisc._solvers.newton import best_start
from jaxdisc._solvers.problem import Binary, Point, excess_at, margins, pull
from jaxdisc._solvers.rank import whitening
from jaxdisc._solvers.rounding import Goal

# A row is in the tail once its slope is under this power of eps.
_TAIL = 0.75
# The steps end once no other row's score moves by this power of eps, or else fail after so many.
_SETTLED, _STEPS = 0.4, 200
# b is identified if no null direction moves it by this many of x's eps of its terms.
_ULPS = 64


class _Steps(NamedTuple):
    theta: Array
    point: Point
    moving: Array
    steps: Array


def standard_errors(problem: Binary, goal: Goal, theta: Array) -> tuple[Array, Array, Array]:
    """Return the errors of w and b, which of them are identified, and whether the steps settled."""
    design, cost, kink = xp.stop_gradient((problem.design, problem.cost, problem.kink))
    fixed = problem._replace(design=design, cost=cost, kink=kink)
    white = whitening(fixed, goal.x_eps, goal.centre)
    turned = fixed._replace(design=Turned(design, white.basis))
    end = _optimum(turned, matmul(white.inverse, xp.stop_gradient(theta)))
    theta, inner = turned.design.lift(end.theta), cost * ~_in_tail(end.point)
    white = xp.when(
        xp.any(inner != cost),
        lambda: whitening(fixed._replace(cost=inner), goal.x_eps, goal.centre),
        white,
    )

    turned, point = problem._replace(design=Turned(problem.design, white.basis)), end.point
    if xp.has_derivatives:  # Each of Newton's steps doubles the order to which they are right.
        turned = turned._replace(curve=Curve(problem.curve.loss))
        point = turned.at(xp.straight_through(point.e, excess_at(problem, theta)))
        for _ in range(2):
            step = matmul(_covariance(turned, point), pull(turned, point.alpha))
            point = turned.at(xp.straight_through(end.point.e, point.e + margins(turned, step)))

    def of_x(directions: Array) -> Array:
        """Turn the last row from the centre's score into b."""
        b = directions[-1] - matmul(goal.centre, directions[:-1])
        return xp.concatenate([directions[:-1], b[None]])

    basis = of_x(white.basis)
    size = norm(basis)
    unit = basis / positive_or_one(size)[:, None]
    squares = xp.sum(matmul(unit, _covariance(turned, point)) * unit, axis=1)
    terms = matmul(xp.abs(goal.centre) + goal.spread, xp.abs(white.null[:-1]))
    rounding = xp.concatenate([0 * white.null[:-1], _ULPS * goal.x_eps * terms[None]])
    identified = xp.all(xp.abs(of_x(white.null)) <= rounding, axis=1) & xp.any(inner > 0)
    return size * xp.sqrt(positive_or_one(squares)), identified, ~end.moving


def _in_tail(point: Point) -> Array:
    return point.e > -_TAIL * math.log(epsilon(point.e))


def _covariance(turned: Binary, point: Point) -> Array:
    """Return the inverse Hessian, with 1 for each column of the basis that is 0."""

    # Unlike `gram`, this takes no root of a curvature, whose derivative at 0 is infinite.
    def add(total: Array, block: Dense, weight: Array) -> Array:
        return total + matmul(block.columns * weight, block.columns.T)

    basis = turned.design.basis
    hessian = xp.sum(turned.design.fold(add, xp.zeros_like(basis), point.hessian), axis=0)
    return inverse(xp.plus_diagonal(hessian, xp.all(basis == 0, axis=0).astype(basis.dtype)))


def _optimum(turned: Binary, theta: Array) -> _Steps:
    def advance(state: _Steps) -> _Steps:
        point, residual = state.point, pull(turned, state.point.alpha)
        step = matmul(_covariance(turned, point), residual)
        de, slope = margins(turned, step), -xp.vdot(residual, step)
        change = xp.max(xp.where((turned.cost > 0) & ~_in_tail(point), xp.abs(de), 0))
        small, scale = change < 0.1, xp.sum(point.alpha)
        found = line_search(turned, point, de, slope, 0 * slope, scale, small)
        moving = ~(change <= epsilon(de) ** _SETTLED)
        return _Steps(state.theta + found.t * step, found.point, moving, state.steps + 1)

    theta, e, _ = best_start(turned, theta)
    first = _Steps(theta, turned.at(e), xp.bool_(True), xp.int32(0))
    return xp.while_loop(lambda state: state.moving & (state.steps < _STEPS), advance, first)
