"""The Hessian of the loss term, in the form that a method with an active set can use.

It acts on θ = (u, c), with c last and measured at the rows' mean under the curvature. There the
intercept is uncoupled from u. A softmax has one such row for each class.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.conjugate_gradients import conjugate_gradients
from jaxdisc._linalg.design import Design
from jaxdisc._linalg.factor import inverse_root
from jaxdisc._linalg.sampling import sample_rows
from jaxdisc._model.problem import linear_solve_steps
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size, hessian_rows
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul

# Without conjugate directions a step needs a closer Hessian, from this many times the usual rows.
_MORE_ROWS = 2
# Gram matrices have a side of at most the first, and those of all classes so many values.
_WIDEST_GRAM, _GRAM_VALUES = 1024, 2**24
# The diagonal grows by this power of eps, since an L1 penalty may leave the Hessian singular.
_DAMPING = 0.8


def widest_gram(size: Size) -> int:
    """Return of how many features there is room for the Gram matrices."""
    return min(_WIDEST_GRAM, math.isqrt(_GRAM_VALUES // size.classes))


def workspace(size: Size) -> int:
    """Return about how many values a problem holds for its working set and its Hessian."""
    k = min(size.d, widest_gram(size))
    copied = size.n * k if k < size.d and size.nonzeros is None else 0
    return copied + size.classes * k * (6 * k + 2 * _rows(size._replace(d=k)))


def _rows(size: Size) -> int:
    """Return from how many rows to build a Gram matrix."""
    rows = _MORE_ROWS * hessian_rows(size._replace(factored=True))
    return rows if 2 * rows < size.n else size.n


def joined(u: Array, c: Array) -> Array:
    """Return θ."""
    return xp.concatenate([u, c[..., None]], axis=-1)


def _by_class(function: Callable[..., Any], vector: Array, *others: Array) -> Any:
    return (function if vector.ndim == 1 else xp.vmap(function))(vector, *others)


class Quadratic(NamedTuple):
    """The Hessian at one point, or what preconditions its products at points nearby.

    Attributes:
        mean: Where each intercept is measured, from the design's centre.
        diagonal: The Hessian's diagonal.
        gram: Its block for each class, or None if there is no room for those.
    """

    mean: Array
    diagonal: Array
    gram: Array | None

    @classmethod
    def at(
        cls, problem: Any, e: Array, leverage: Array, draw: Array, factored: bool
    ) -> "Quadratic":
        """Return the Hessian at e. Blocks come from a sample if there are many rows."""
        design, rows = problem.design, _rows(problem.size)

        def of_class(weight: Array, leverage: Array) -> Quadratic:
            about, total = design, xp.sum(weight)
            if factored and rows < len(weight):
                z, weight, _ = sample_rows(design.z, weight, 1 + leverage, rows, draw)
                about = Design(z, design.offset)
            about = about.centred(weight) if problem.fit_intercept else about
            mean = about.offset - design.offset
            if not factored:
                return cls(mean, joined(about.squares(weight), total), None)
            gram = about.gram(weight)
            padded = xp.plus_diagonal(xp.pad(gram, (0, 1)), joined(xp.zeros_like(mean), total))
            return cls(mean, joined(xp.diagonal(gram), total), padded)

        return _by_class(of_class, problem.curvature(e), leverage)

    @property
    def is_explicit(self) -> bool:
        """Whether `gram` is the whole Hessian, so that a product reads no rows."""
        return self.gram is not None and self.gram.ndim == 2

    def intercepts(self, fit_intercept: bool) -> Array:
        """Flag the intercepts to solve for. A softmax holds one, since a common shift is idle."""
        curvature = self.diagonal[..., -1]
        if curvature.ndim == 0 or not fit_intercept:
            return xp.full(curvature.shape, fit_intercept)
        return ~at_greatest(curvature)

    def plane(self, theta: Array) -> tuple[Array, Array]:
        """Return u, and the score at the design's centre."""
        return theta[..., :-1], theta[..., -1] - xp.sum(self.mean * theta[..., :-1], axis=-1)

    def covector(self, v: Array, total: Array) -> Array:
        """Return a gradient in u and c as one in θ."""
        return joined(v - self.mean * total[..., None], total)

    def product(self, problem: Any, e: Array, exact: Array | bool) -> Callable[[Array], Array]:
        """Return the product with the Hessian at e. Unless `exact`, it may come from `gram`."""
        tangent = problem.tangent(e)

        def by_rows(theta: Array) -> Array:
            return self.covector(*problem.sums(tangent(problem.margins(*self.plane(theta)))))

        if exact is True or (gram := self.gram) is None or not self.is_explicit:
            return by_rows
        return lambda theta: xp.when(exact, lambda: by_rows(theta), matmul(gram, theta))

    def inverse(self, free: Array, ridge: Array) -> Callable[[Array], Array]:
        """Return a preconditioner of the `free` entries, with `ridge` added to the diagonal."""
        if self.gram is None:
            entries = xp.where(free, 1 / (self.diagonal + ridge), 0)
            return lambda g: entries * g
        size = xp.room_for(xp.max(xp.sum(free, axis=-1)), free.shape[-1])

        def root(free: Array, gram: Array, ridge: Array) -> Array:
            index, kept = None, free
            if size < len(free):
                index = xp.top_k(free.astype(gram.dtype), size)
                gram = xp.take_columns(xp.take(gram, index), index)
                kept, ridge = xp.take(free, index), xp.take(ridge, index)
            block = xp.plus_diagonal(xp.where(kept[:, None] & kept[None], gram, 0), ridge)
            factor = xp.where(kept[:, None], inverse_root(block), 0)
            if index is None:
                return factor
            return xp.put(xp.zeros((len(free), size), gram.dtype), index, factor)

        factor = _by_class(root, free, self.gram, ridge)
        return lambda g: matmul(factor, matmul(g[..., None, :], factor)[..., 0, :, None])[..., 0]

    def solve(
        self, problem: Any, e: Array, support: Array, l2: Array, g: Array, g0: Array
    ) -> tuple[Array, Array]:
        """Return `(H + l2·I)⁻¹(g, g₀)` on the support and g off it, or NaN if that fails."""
        free = joined(support, self.intercepts(problem.fit_intercept))
        ridge = joined(xp.zeros_like(g) + l2, xp.zeros_like(g0))
        times = self.product(problem, e, True)
        inverse = self.inverse(free, self.damped(ridge, xp.ones_like(ridge)))

        def product(theta: Array) -> Array:
            theta = theta.reshape(free.shape)
            return xp.where(free, times(theta) + ridge * theta, 0).ravel()

        def precondition(r: Array) -> tuple[Array, Array]:
            newton = inverse(r.reshape(free.shape)).ravel()
            return newton, matmul(r, newton)

        right = xp.where(free, self.covector(g, problem.centred(g0)), 0).ravel()
        theta = conjugate_gradients(product, precondition, right, linear_solve_steps(problem.size))
        du, dc = self.plane(theta.reshape(free.shape))
        return xp.where(support, du, g), dc

    def damped(self, ridge: Array, flat: Array, exact: Array | bool = False) -> Array:
        """Return a ridge that makes the Hessian definite. It is `flat` where all else is 0.

        A Gram matrix has lost half of the rows' digits, so `exact` products need far less.
        """
        share = xp.full((), epsilon(ridge) ** _DAMPING, ridge.dtype)
        damping = xp.where(exact, share * share, share) * self.diagonal
        return xp.where(self.diagonal + ridge > 0, xp.maximum(ridge, damping), flat)

    def updated(self, step: Array, change: Array) -> "Quadratic":
        """Return an explicit Hessian after the BFGS update for a step and the gradient's change."""
        if not self.is_explicit:
            return self
        assert self.gram is not None
        expected = matmul(self.gram, step)
        thought, found = matmul(step, expected), matmul(step, change)
        # A secant through a flat direction, or through rounding, would spoil the other directions.
        sound = xp.minimum(thought, found) > epsilon(step) ** 0.5 * matmul(self.diagonal, step**2)
        pair = xp.stack([change / xp.sqrt(found), expected / xp.sqrt(thought)])
        pair = xp.where(sound, pair, 0)
        gram = self.gram + matmul(pair.T, xp.stack([pair[0], -pair[1]]))
        return self._replace(gram=gram, diagonal=xp.maximum(xp.diagonal(gram), 0))
