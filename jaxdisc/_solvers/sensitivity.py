"""The linear systems of the optimality conditions, which give the change of an optimum.

Each goes through `custom_linear_solve`, so reverse mode and higher derivatives follow, and each
gives NaN if its solve fails.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import epsilon, matmul, norm, poison
from jaxdisc._runtime.shards import greatest, put, shards, take
from jaxdisc._solvers import quadratic, rank, stages
from jaxdisc._solvers.design import Turned
from jaxdisc._solvers.preconditioners import Draw, solve_hessian
from jaxdisc._solvers.problem import Binary, Point, Problem, hessian_product, margins, pull
from jaxdisc._solvers.quadratic import Quadratic
from jaxdisc._solvers.row_space import Span

# The support points are usually among this many rows a column. Picking them out pays once x has
# more than the second number of values.
_ROWS_PER_COLUMN, _FEW_VALUES = 2, 2**14
# They are dependent if they are so to this power of eps, which is well above the noise of a QR.
_RANK = 0.85
# Their solve has failed if a second pass still changes it by this share.
_UNSETTLED = 0.01


def constant(tree: Any) -> Any:
    return jax.tree.map(lambda a: lax.stop_gradient(a) if isinstance(a, Array) else a, tree)


def of_smooth(
    problem: Problem, point: Point, size: Size, basis: Array | None, right: Array, accuracy: float
) -> Array:
    """Solve H dθ = right. With no penalty, dθ lies in the span of a `basis`."""
    if basis is not None:
        turned = problem._replace(design=Turned(problem.design, basis))
        step = of_smooth(turned, point, size, None, matmul(right, basis), accuracy)
        return turned.design.lift(step)
    fixed, at = constant((problem, point))
    stage = stages.final_stage(size, problem.penalised)
    inverse = stage.build(fixed, at, Draw(0, jnp.int32(0)), None)
    return lax.custom_linear_solve(
        lambda step: hessian_product(problem, point, step),
        right,
        lambda _, r: solve_hessian(fixed, at, inverse.solve, r, accuracy),
        symmetric=True,
    )


def of_elastic_net(
    problem: Problem, point: Point, size: Size, theta: Array, right: Array, accuracy: float
) -> Array:
    """Solve H dθ = right on the support of θ. Its zeros stay."""
    fixed, at = constant((problem, point))
    free = (theta != 0) | (fixed.l1 == 0)
    rows = quadratic.gram_rows(size) if size.d <= quadratic.widest_gram(size) else None
    hessian = Quadratic.at(fixed, at, rows, Draw(0, jnp.int32(0)))
    inverse = hessian.inverse(free, hessian.ridge(fixed.penalty, 1))
    return lax.custom_linear_solve(
        lambda step: free * hessian_product(problem, point, free * step),
        free * right,
        lambda _, r: solve_hessian(fixed, at, inverse, free * r, accuracy, free),
        symmetric=True,
    )


def of_hinge(
    problem: Binary, span: Span | None, free: Array, right: Array, de: Array
) -> tuple[Array, Array]:
    """Return dθ, and the change a of the multipliers of the `free` rows F. They solve

        penalty · dθ − Σ_F aᵢyᵢzᵢ = right,    yᵢzᵢ·dθ = −deᵢ on F.

    Repeated support points make that singular. They then share the change in equal parts.
    """

    def conditions(unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        step, a = unknowns
        return problem.penalty * step - pull(problem, free * a), -(free * margins(problem, step))

    def solve(_: Any, sides: tuple[Array, Array]) -> tuple[Array, Array]:
        fixed, (g, de) = constant(problem)._replace(cost=free.astype(right.dtype)), sides
        if span is None:
            return _on_free_rows(fixed, g, -de)
        # Outside the span of the rows, the system is the identity.
        within = span.project(g)
        step, a = _least_squares(span.posed(fixed), span.sizes, within, -de)
        return g + span.lift(step - within), a

    # Reverse mode needs both parts of each side to depend on a tangent.
    sides = right, free * de + 0 * right[-1]
    step, a = lax.custom_linear_solve(conditions, sides, solve, symmetric=True)
    return step + 0 * jnp.sum(a), a


def _on_free_rows(problem: Binary, g: Array, target: Array) -> tuple[Array, Array]:
    """Return `_least_squares`, from a copy of the free rows if they are few."""
    n, each, exact = len(target), _ROWS_PER_COLUMN * len(g), jnp.zeros_like(g[:-1])
    if 2 * each * shards(n) >= n or n * len(g) <= _FEW_VALUES:
        return _least_squares(problem, exact, g, target)
    places = greatest(problem.cost.astype(jnp.float32), each)
    step, a = _least_squares(problem.rows(places), exact, g, take(places, target))
    many = jnp.sum(take(places, problem.cost)) < jnp.sum(problem.cost)
    few = step, put(places, jnp.zeros_like(target), a)
    return xp.when(many, lambda: _least_squares(problem, exact, g, target), few)


def _least_squares(problem: Binary, sizes: Array, g: Array, target: Array) -> tuple[Array, Array]:
    """Solve the system by the null-space method. Rounding may have changed columns by eps·sizes."""
    white = rank.whitening(problem, epsilon(g) ** _RANK, sizes)

    def inverse(v: Array) -> Array:
        return matmul(white.basis, matmul(v, white.basis))

    # Going through the Gram matrix squares the condition. A second pass wins that back.
    fitted = inverse(pull(problem, white.weight * target))
    again = inverse(pull(problem, white.weight * (target - margins(problem, fitted))))
    fitted = fitted + again
    step = fitted + matmul(white.null, matmul(g - problem.penalty * fitted, white.null))
    v = problem.penalty * step - g
    a = white.weight * margins(problem, inverse(v))
    more = white.weight * margins(problem, inverse(v - pull(problem, a)))
    failed = (norm(again) > _UNSETTLED * norm(fitted)) | (norm(more) > _UNSETTLED * norm(a))
    return poison(step, failed), poison(a + more, failed)
