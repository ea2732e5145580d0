"""With no penalty: the directions of x that count, and whether the loss has an optimum.

A Newton step that changes no multiplier's sign leaves multipliers with Σαyz = 0, so by Stiemke's
lemma an optimum exists, and the step measures the way to it. The alternative is a direction of
recession, which raises some margin and lowers none.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg.conjugate_gradients import conjugate_gradients
from jaxdisc._linalg.least_norm import least_norm_root
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one
from jaxdisc._solvers.certificate import Certificate, certify
from jaxdisc._solvers.design import Dense, Turned
from jaxdisc._solvers.newton import State
from jaxdisc._solvers.preconditioners import solve_hessian
from jaxdisc._solvers.problem import Binary, Problem, margins, pull
from jaxdisc._solvers.rounding import Goal

# Features are often computed, so a direction is real only if it exceeds this many roundings.
_ROUNDINGS = 4
# Newton's model is trusted while its step changes no multiplier by more than this share.
_TRUSTED = 0.25
# The error is taken to be at most this many times the step.
_SAFETY = 2
# A margin is 0 if it is under this power of eps of its terms.
_ZERO = 0.75
# A direction is projected at most this often, each time in at most so many steps.
_PROJECTIONS, _STEPS = 16, 200
# It has vanished once it is down to this share.
_VANISHED = 1e-3


class Whitening(NamedTuple):
    """A square `basis` of planes in which the rows are white, and its pseudo-inverse.

    It is orthogonal to the directions whose spread is only rounding, and has a column of zeros for
    each, so every plane in it has the least w for its scores.

    Attributes:
        weight: The rows' weights in that, which sum to 1 and shrink far rows.
    """

    basis: Array
    inverse: Array
    weight: Array


class _Search(NamedTuple):
    theta: Array
    held: Array
    found: Array
    turns: Array


def whitening(problem: Problem, goal: Goal) -> Whitening:
    """Judge the rank of the kept rows at the rounding of x, by a QR and an SVD."""
    design, width, dtype = problem.design, len(problem.penalty), problem.cost.dtype
    weight = _unit_weights(design, (problem.cost > 0).astype(dtype), width)

    def absorb(r: Array, block: Dense, weight: Array) -> Array:
        # With the intercept's column first, the rest of R is that of the rows about their mean.
        z = xp.concatenate([block.columns[-1:], block.columns[:-1]]) * xp.sqrt(weight)
        return xp.qr_r(xp.concatenate([r, z.T]), batched=xp.device_count() > 1)

    r = design.fold(absorb, xp.zeros((width, width), dtype), weight)
    r = r[0] if len(r) == 1 else xp.qr_r(r.reshape(-1, width))
    if problem.fit_intercept:
        mean, factor = r[0, 1:] / r[0, 0], r[1:, 1:]
    else:
        mean, factor = xp.zeros(width - 1, dtype), xp.qr_r(r[:, 1:])
    sizes = xp.sqrt(xp.sum(r * r, axis=0))[1:] + xp.abs(goal.centre)
    eps = max(_ROUNDINGS * goal.x_eps, len(weight) ** 0.5 * epsilon(r))
    basis, _, inverse = least_norm_root(factor, eps * sizes, xp.ones_like(mean), eps)

    def bordered(square: Array, last_row: Array, corner: Array) -> Array:
        top = xp.concatenate([square, xp.zeros((width - 1, 1), dtype)], axis=1)
        return xp.concatenate([top, xp.concatenate([last_row, corner])[None]])

    one = xp.full(1, problem.fit_intercept, dtype)
    basis = bordered(basis, -matmul(mean, basis), one)
    return Whitening(basis, bordered(inverse, mean, one), weight)


def _unit_weights(design: Any, kept: Array, width: int) -> Array:
    """Return weights that keep a far row from hiding the others. They don't change the rank.

    A column's unit is the geometric mean of its entries that aren't 0, which resists an outlier.
    """

    def add(total: Array, block: Dense, weight: Array) -> Array:
        size = xp.abs(block.columns)
        terms = xp.log(positive_or_one(size)), (size > 0).astype(size.dtype)
        return total + xp.stack([matmul(a, weight) for a in terms])

    logs, counts = xp.sum(design.fold(add, xp.zeros((2, width), kept.dtype), kept), axis=0)
    sizes = design.sums(xp.exp(-logs / positive_or_one(counts)), kept, sized=True).sizes
    weight = kept / xp.square(xp.maximum(sizes / width, 1))
    return weight / positive_or_one(xp.sum(weight))


def examine(
    turned: Problem, goal: Goal, state: State, inverse: Any, white: Whitening
) -> tuple[Certificate, Array, Array]:
    """Certify a `Turned` problem. Also say if it meets the tolerance, and if it is unbounded."""
    design: Turned = turned.design
    point, weight, eps = state.point, white.weight, epsilon(state.theta)
    step = solve_hessian(turned, point, inverse, state.residual, eps**0.5)
    change = turned.times(point, margins(turned, step))
    dw = design.lift(step)[..., :-1]
    trusted, unbounded = xp.isfinite(xp.sum(dw)), xp.bool_(False)
    if not (isinstance(turned, Binary) and turned.curve.is_quadratic):
        unbounded = _recedes(turned, state.theta, weight)
        small = xp.abs(change) <= _TRUSTED * xp.abs(point.alpha) + eps * turned.cost
        trusted = xp.all(small) & ~unbounded
        change = xp.clip(change, -_TRUSTED * xp.abs(point.alpha), _TRUSTED * xp.abs(point.alpha))
    # At w = 0 the multipliers stay as they are, to show whether that is the optimum. Then only
    # Newton's decrement speaks for the gap.
    level = xp.all(design.lift(state.theta)[..., :-1] == 0)
    alpha = xp.where(trusted, point.alpha - xp.where(level, 0, change), 0)
    distance = xp.where(trusted, _SAFETY * xp.sqrt(xp.vdot(dw, dw)), xp.inf)
    problem = turned._replace(design=design.design)
    found, met, _ = certify(
        problem, goal, design.lift(state.theta), point._replace(alpha=alpha), lambda _: distance
    )
    decrement = xp.where(level & trusted, xp.vdot(state.residual, step), 0)
    found = found._replace(gap=xp.maximum(found.gap, xp.minimum(decrement, found.objective)))
    # A fit that is perfect but for the rounding of its plane counts as perfect.
    perfect = found.objective <= (4 * np.finfo(goal.dtype).eps) ** 2 * xp.sum(turned.cost)
    zero = xp.zeros_like(found.gap)
    found = xp.select(perfect, found._replace(objective=zero, gap=zero), found)
    return found, (met | perfect) & trusted, unbounded


def _recedes(problem: Problem, theta: Array, weight: Array) -> Array:
    """Look for a direction of recession near a plane.

    The margins that are not positive are held at 0, by projecting the plane on their null space,
    until no other is left that falls.
    """
    shape, root = theta.shape, xp.sqrt(weight)

    def leads(theta: Array) -> Array:
        return root * problem.leads(margins(problem, theta.reshape(*shape)))

    def projected(search: _Search) -> _Search:
        held = search.held | (leads(search.theta) < 0)

        def normal(v: Array) -> Array:
            return pull(problem, problem.from_rivals(held * root * leads(v))).ravel()

        move = conjugate_gradients(
            normal, lambda r: (r, xp.vdot(r, r)), normal(search.theta), _STEPS, checked=False
        )
        theta = search.theta - move
        lead, zero = leads(theta), epsilon(move) ** _ZERO * _norm(theta)
        found = xp.all(lead >= -zero) & xp.any(lead > _VANISHED * _norm(theta) / len(weight))
        return _Search(theta, held, found, search.turns + 1)

    def going(search: _Search) -> Array:
        return ~search.found & (_norm(search.theta) > _VANISHED) & (search.turns < _PROJECTIONS)

    theta = theta.ravel() / positive_or_one(_norm(theta))
    first = _Search(theta, leads(theta) < 0, xp.bool_(False), xp.int32(0))
    end = xp.while_loop(going, projected, first)
    return end.found & (_norm(end.theta) > _VANISHED)


def _norm(a: Array) -> Array:
    return xp.sqrt(xp.vdot(a, a))
