"""A design whose unpenalised columns are white, and hold no direction that is only rounding."""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul
from jaxdisc._runtime.shards import take
from jaxdisc._solvers.design import Dense, each_plane
from jaxdisc._solvers.newton import State
from jaxdisc._solvers.problem import Binary
from jaxdisc._solvers.rank import whitening

#: The curvature of the free features is resolved down to this power of eps of its total.
RESOLVED = 0.85


class Selection(NamedTuple):
    """The problem of the unpenalised features `alone`, with room for k of them.

    Attributes:
        places: `[k]`: where they lie in θ.
        free: `[k]`: False for a spare place, whose column is 0.
        centre: That of their columns.
    """

    alone: Binary
    places: Array
    free: Array
    centre: Array

    @classmethod
    def of(cls, problem: Binary, centre: Array, count: int) -> "Selection":
        penalty = problem.penalty if problem.l1 is None else problem.penalty + problem.l1
        free = penalty[:-1] == 0
        places = xp.top_k(free.astype(xp.float32), count)
        free, columns = xp.take(free, places), problem.design.features(places).rows(None).columns
        kept = xp.concatenate([free, xp.ones(1, bool)])
        design, zeros = (
            Dense(xp.where(kept[:, None], columns, 0)),
            xp.zeros(count + 1, centre.dtype),
        )
        alone = problem._replace(design=design, penalty=zeros, l1=None, penalised=False)
        return cls(alone, places, free, xp.where(free, xp.take(centre, places), 0))


class FreeColumns(NamedTuple):
    """A `design` in which each `free` column gives way to the `white` one of its `slot`.

    Attributes:
        basis, inverse: Those of the `Whitening` of the free columns.
    """

    design: Any
    free: Array
    slot: Array
    white: Array
    basis: Array
    inverse: Array

    @classmethod
    def of(cls, problem: Binary, chosen: Selection, x_eps: float) -> "FreeColumns":
        fixed = chosen.alone._replace(
            design=xp.stop_gradient(chosen.alone.design), cost=xp.stop_gradient(problem.cost)
        )
        basis, inverse, *_ = whitening(fixed, x_eps, chosen.centre)
        width, count = len(problem.penalty), len(chosen.places)
        free = xp.put(xp.zeros(width, bool), chosen.places, chosen.free)
        # The real directions come last in the basis, so the free features take the last slots.
        ranks = xp.cumsum(free.astype(xp.int32))
        slot = xp.maximum(ranks - ranks[-1] + count - 1, 0)
        order = xp.argsort(xp.where(chosen.free, chosen.places, -1))
        order = xp.concatenate([order, xp.full(1, count, order.dtype)])
        white = matmul(basis[:, :-1].T, chosen.alone.design.columns)
        return cls(
            problem.design, free, slot, white, xp.take(basis, order), xp.take(inverse.T, order).T
        )

    def _gathered(self, theta: Array) -> Array:
        return xp.segment_sum(xp.where(self.free, theta, 0), self.slot, len(self.white))

    def _merged(self, own: Array, others: Any) -> Array:
        free = self.free if own.ndim == 1 else self.free[:, None]
        return xp.where(free, xp.take(own, self.slot), others)

    def coordinates(self, theta: Array) -> Array:
        """Return the entries of θ in the slots, and the intercept."""
        return xp.concatenate([self._gathered(theta), theta[-1:]])

    def plane_of(self, coordinates: Array, others: Any = 0) -> Array:
        """Return the θ that has those, and the `others` in the penalised features."""
        return xp.concatenate([self._merged(coordinates, others)[:-1], coordinates[-1:]])

    def _turned(self, square: Array, theta: Array) -> Array:
        return self.plane_of(matmul(square, self.coordinates(theta)), theta)

    def lift(self, theta: Array) -> Array:
        """Return the plane of the design itself that has these coordinates."""
        return self._turned(self.basis, theta)

    def project(self, theta: Array) -> Array:
        return self._turned(self.inverse, theta)

    def pulled_back(self, gradient: Array) -> Array:
        """Return the adjoint of `lift`."""
        return self._turned(self.basis.T, gradient)

    @each_plane
    def matvec(self, theta: Array) -> Array:
        others = self.design.matvec(xp.where(self.free, 0, theta))
        return others + matmul(self._gathered(theta), self.white)

    @each_plane
    def rmatvec(self, r: Array) -> Array:
        return self._merged(matmul(self.white, r), self.design.rmatvec(r))

    def squares(self, weight: Array) -> Array:
        return self._merged(matmul(xp.square(self.white), weight), self.design.squares(weight))

    def gram(self, weight: Array) -> Array:
        cross = self.rmatvec(self.white * weight)
        return self._merged(cross, self._merged(cross, self.design.gram(weight)).T)

    def rows(self, places: Array | None) -> Dense:
        return Dense(self._merged(take(places, self.white.T).T, self.design.rows(places).columns))

    def features(self, index: Array) -> "FreeColumns":
        free, slot = (xp.concatenate([xp.take(a, index), a[-1:]]) for a in (self.free, self.slot))
        return self._replace(design=self.design.features(index), free=free, slot=slot)


def in_features(design: Any, theta: Array) -> Array:
    """Return a θ of any design with x's columns, in the units of x."""
    return design.lift(theta) if isinstance(design, FreeColumns) else theta


def damped(problem: Any, state: State) -> Any:
    """Return the problem to take a Hessian of, which has some curvature in each free direction.

    On the straight part of a rounded hinge, rows pull and don't bend. So there the floor grows with
    the gradient, as in Levenberg and Marquardt's method, until a step moves no such row much
    farther than it lies from the kink.
    """
    design, (e, alpha, hessian) = problem.design, state.point
    if not isinstance(design, FreeColumns):
        return problem
    floor = epsilon(e) ** RESOLVED * xp.sum(hessian + xp.abs(alpha))
    if problem.is_kinked:
        nearness = xp.where((alpha > 0) & (hessian == 0), 1 / (1 + xp.abs(e)), 0)
        reach = xp.max(xp.abs(design.white) * nearness, axis=1)
        floor = floor + xp.abs(state.residual) * xp.take(reach, design.slot)
    return problem._replace(penalty=xp.where(design.free, floor, problem.penalty))
