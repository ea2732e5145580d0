"""The coordinates of a `verdict`: each column in a unit of its own, and far rows at a low cost."""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import sample_centre
from jaxdisc._linalg.sampling import rough_median
from jaxdisc._linalg.sparse_coordinates import centred_columns, in_units
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import (
    matmul,
    power_of_two,
)
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._solvers import stages
from jaxdisc._solvers.design import COPIED, about
from jaxdisc._solvers.rank import robust_units
from jaxdisc._solvers.rounding import Goal
from jaxdisc._solvers.row_space import Span

# A column's unit is at least this many of the result's eps of its distance from 0.
_FAR = 1e4


class Units(NamedTuple):
    """The rows `z = (x − centre) / unit`, their `Span` if they are wide, and each one's cost.

    Attributes:
        spread: Each column's spread in its unit, which scales its penalty. A column so far from 0
            that using it would cost b its digits gets a greater unit, so others are used first.
    """

    x: Any
    z: Any
    centre: Array
    unit: Array
    cost: Array
    spread: Array
    span: Span | None

    @classmethod
    def of(cls, x: Any, kept: Array, fit_intercept: bool, goal: Goal) -> "Units":
        """Return the coordinates of all the problems that keep these rows."""
        dtype, span = goal.centre.dtype, None
        if isinstance(x, Sparse):
            z, columns = centred_columns(x, kept, fit_intercept, dtype)
            z, centre, unit, _, cost, *_ = in_units(z, kept, columns, power_of_two(columns.usual))
            usual = unit
        else:
            own = dtype if x.size <= COPIED else x.dtype
            centre, sample = sample_centre(x, kept, fit_intercept, own)
            z = xp.where(kept[:, None], x - centre, 0)
            median = rough_median(xp.abs(sample - centre))
            most = xp.concatenate([xp.where(median > 0, median, xp.inf), xp.ones(1, own)])
            design = about(z, xp.zeros_like(centre), 0.0)
            usual, cost = robust_units(design, kept.astype(own), xp.zeros_like(most), most)
            usual = usual[:-1]
            unit = xp.maximum(usual, _FAR * goal.eps * xp.abs(centre))
            z = z * (1 / unit)
        centre, unit, cost, spread = (a.astype(dtype) for a in (centre, unit, cost, usual / unit))
        cost = xp.where(kept, xp.maximum(cost, xp.finfo(dtype).tiny ** 0.5), 0)
        if stages.solves_in_span(Size.of(x)):
            span = Span.of(z, xp.zeros_like(centre), float(fit_intercept), kept)
            spread = xp.ones_like(cost)
        return cls(x, z, centre, unit, cost, xp.concatenate([spread, xp.ones(1, dtype)]), span)

    def lift(self, theta: Array, centre: Array) -> Array:
        """Return the θ of x about another centre."""
        theta = theta if self.span is None else self.span.lift(theta)
        w = theta[:-1] / self.unit
        return xp.concatenate([w, theta[-1:] + matmul(w, centre - self.centre)])

    def project(self, theta: Array, centre: Array) -> Array:
        """Return the inverse of `lift`."""
        w = theta[:-1]
        theta = xp.concatenate([w * self.unit, theta[-1:] - matmul(w, centre - self.centre)])
        return theta if self.span is None else self.span.project(theta)
