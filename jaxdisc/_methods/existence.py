"""Whether a loss with no penalty has an optimum near a plane, or has none at all.

A Newton step that changes no multiplier's sign leaves multipliers with Σαyz = 0, so by Stiemke's
lemma an optimum exists, and the step measures the way to it. The alternative is a direction of
recession, which raises some margin and lowers none. The rows must be white.
"""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.conjugate_gradients import conjugate_gradients
from jaxdisc._methods.hessians import preconditioner
from jaxdisc._model.problem import inner
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, positive_or_one

# Newton's model is trusted while its step changes no multiplier by more than this share.
_TRUSTED = 0.25
# The error is taken to be at most this many times the step.
_SAFETY = 2
# A margin or a sum is 0 if it is under this many eps of its terms.
_ROUNDING = 64
# A direction is projected at most this often, each time in at most so many steps.
_PROJECTIONS, _STEPS = 16, 200
# It has vanished once it is down to this share.
_VANISHED = 1e-3


class Existence(NamedTuple):
    """What a plane shows, and its loss, gap and multipliers. If it is `level`, w is 0."""

    optimal: Array
    unbounded: Array
    level: Array
    loss: Array
    gap: Array
    alpha: Array


class _Search(NamedTuple):
    theta: Array
    held: Array
    found: Array
    turns: Array


def examine(problem: Any, u: Array, c: Array, basis: Array, rtol: Array) -> Existence:
    """Judge a plane, whose w is `basis u`. The problem's own penalty of 1 only damps the step."""
    m, eps = problem.margins(u, c), epsilon(u)
    e = m - problem.kink
    alpha, loss = problem.multipliers(e), problem.loss(e)
    rough = preconditioner(problem, problem.curvature(e), None, xp.int32(0), xp.array(True))
    v, total = map(problem.centred, problem.sums(alpha))
    du, dc = problem.solve_hessian(e, rough, v, total)
    change = problem.tangent(e)(problem.margins(du, dc))
    gap = _SAFETY * xp.abs(inner(du, v) + inner(dc, total)) / 2 + 4 * eps * loss

    size, step = (norm(matmul(a, basis.T).ravel()) for a in (u, du))
    level = norm(u.ravel()) + norm(du.ravel()) <= _ROUNDING * eps * xp.sqrt(u.size * 1.0) / 4
    near = level | (_SAFETY * step <= xp.sqrt(rtol) * size)
    if problem.kink:  # The squared loss always has an optimum, and fits perfectly to rounding.
        exact = loss <= (_ROUNDING * eps) ** 2 * xp.sum(problem.cost)
        optimal = near & ((gap <= rtol * loss) | exact)
        gap = xp.fmin(gap, loss)
        return Existence(optimal, xp.array(False), level, loss, gap, alpha - change)
    # Rows whose multipliers the penalty outweighs say nothing.
    trusted = xp.all(xp.abs(change) <= _TRUSTED * xp.abs(alpha) + eps)
    unbounded = _recedes(problem, u, c)
    optimal = near & trusted & (gap <= rtol * loss) & ~unbounded
    alpha = xp.where(trusted & ~unbounded, alpha - change, 0)
    return Existence(
        optimal,
        unbounded,
        level,
        loss,
        xp.where(trusted & ~unbounded, xp.fmin(gap, loss), loss),
        alpha,
    )


def _recedes(problem: Any, u: Array, c: Array) -> Array:
    """Look for a direction of recession near a plane.

    The margins that are not positive are held at 0, by projecting the plane on their null space,
    until no other is left that falls.
    """
    shape, eps = (*c.shape, u.shape[-1] + 1), epsilon(u)
    lengths = xp.sqrt(xp.sum(problem.design.z * problem.design.z, axis=1) + 1)
    share = (problem.cost > 0).astype(u.dtype) / (lengths * lengths)

    def joined(u: Array, c: Array) -> Array:
        return xp.concatenate([u, c[..., None]], axis=-1).ravel()

    def leads(theta: Array) -> Array:
        theta = theta.reshape(*shape)
        return problem.leads(problem.margins(theta[..., :-1], theta[..., -1]))

    def projected(search: _Search) -> _Search:
        theta, held = search.theta, search.held | (leads(search.theta) < 0)
        weight = xp.where(held, xp.broadcast_to_rank(share, held.ndim), 0)

        def normal(v: Array) -> Array:
            return joined(*problem.sums(problem.from_rivals(weight * leads(v))))

        move = conjugate_gradients(
            normal, lambda r: (r, matmul(r, r)), normal(theta), _STEPS, checked=False
        )
        theta = theta - move
        lead = leads(theta) / xp.broadcast_to_rank(lengths, held.ndim)
        rounding = _ROUNDING * eps * norm(theta)
        found = xp.all(lead >= -rounding) & xp.any(lead > _ROUNDING * rounding)
        return _Search(theta, held, found, search.turns + 1)

    def going(search: _Search) -> Array:
        return ~search.found & (norm(search.theta) > _VANISHED) & (search.turns < _PROJECTIONS)

    theta = joined(u, c)
    theta = theta / positive_or_one(norm(theta))
    start = _Search(theta, leads(theta) < 0, xp.array(False), xp.int32(0))
    return xp.while_loop(going, projected, start).found
