"""The Hessian of the loss term, in a form that an active set of features can use."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.factor import inverse_root
from jaxdisc._runtime import costs
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import epsilon, matmul
from jaxdisc._solvers.preconditioners import Draw, sample
from jaxdisc._solvers.problem import Point, Problem

# Without conjugate directions a step needs a closer Hessian, from this many times the usual rows.
_MORE_ROWS = 2
# The longest side of a Gram matrix, and the most values in those of all classes together.
_WIDEST_GRAM, _GRAM_VALUES = 1024, 2**24
# The diagonal grows by this power of eps, since an L1 penalty may leave the Hessian singular.
_DAMPING = 0.8


def widest_gram(size: Size) -> int:
    """Return the most features whose Gram matrices there is room for."""
    return min(_WIDEST_GRAM, math.isqrt(_GRAM_VALUES // size.classes))


def gram_rows(size: Size) -> int:
    """Return from how many rows to build a Gram matrix."""
    rows = _MORE_ROWS * costs.hessian_rows(size._replace(factored=True))
    return rows if 2 * rows < size.n else size.n


class Quadratic(NamedTuple):
    """The Hessian's diagonal, and its block for each class, or None if there is no room."""

    diagonal: Array
    gram: Array | None

    @classmethod
    def at(cls, problem: Problem, point: Point, rows: int | None, draw: Draw) -> "Quadratic":
        """Return the Hessian at a point, with blocks from so many rows."""
        weight = problem.weights(point)
        if rows is None:
            return cls(problem.design.squares(weight), None)

        def block(common: Any, weight: Array) -> Quadratic:
            design, draw = common
            if rows < len(weight):
                design, weight, _ = sample(design, weight, rows, draw)
            gram = design.gram(weight)
            return cls(xp.diagonal(gram), gram)

        return _by_class(block, (problem.design, draw), weight)

    def ridge(self, penalty: Array, flat: Any, exact: bool = False) -> Array:
        """Return a diagonal that makes the Hessian definite. It is `flat` where all else is 0.

        A Gram matrix has lost half of the rows' digits, so `exact` products need far less.
        """
        damping = epsilon(penalty) ** (_DAMPING * (1 + exact)) * self.diagonal
        return xp.where(self.diagonal + penalty > 0, xp.maximum(penalty, damping), flat)

    def inverse(self, free: Array, ridge: Array) -> Callable[[Array], Array]:
        """Return a preconditioner that is 0 off the `free` entries."""
        if self.gram is None:
            entries = xp.where(free, 1 / (self.diagonal + ridge), 0)
            return lambda g: entries * g

        def roots(size: int) -> Array:
            return _by_class(lambda _, *own: _root(size, *own), None, free, self.gram, ridge)

        root = xp.with_room(xp.max(xp.sum(free, axis=-1)), (free.shape[-1],), roots)
        return lambda g: matmul(root, matmul(g[..., None, :], root)[..., 0, :, None])[..., 0]

    def updated(self, step: Array, change: Array) -> "Quadratic":
        """Return one plane's Hessian after the BFGS update for a step and the gradient's change."""
        assert self.gram is not None
        expected = matmul(self.gram, step)
        thought, found = matmul(step, expected), matmul(step, change)
        # A secant through a flat direction, or through rounding, would spoil the other directions.
        sound = xp.minimum(thought, found) > epsilon(step) ** 0.5 * matmul(self.diagonal, step**2)
        pair = xp.where(sound, xp.stack([change / xp.sqrt(found), expected / xp.sqrt(thought)]), 0)
        gram = self.gram + matmul(pair.T, xp.stack([pair[0], -pair[1]]))
        return Quadratic(xp.maximum(xp.diagonal(gram), 0), gram)


def _by_class(run: Callable[..., Any], common: Any, vector: Array, *others: Any) -> Any:
    if vector.ndim == 1:
        return run(common, vector, *others)
    return xp.per_class(run, common, vector, *others)


def _root(size: int, free: Array, gram: Array, ridge: Array) -> Array:
    """Return `size` columns whose square inverts the block of the free entries."""
    index, kept = None, free
    if size < len(free):
        index = xp.top_k(free.astype(gram.dtype), size)
        gram = xp.take(xp.take(gram, index).T, index)
        kept, ridge = xp.take(free, index), xp.take(ridge, index)
    block = xp.plus_diagonal(xp.where(kept[:, None] & kept[None], gram, 0), ridge)
    root = xp.where(kept[:, None], inverse_root(block), 0)
    return root if index is None else xp.put(xp.zeros((len(free), size), gram.dtype), index, root)
