"""One problem, `½ penalty ‖u‖² + Σ costᵢ φ(yᵢ (zᵢ·u + c))`, and the coordinates to solve it in."""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.compensated import score_at
from jaxdisc._linalg.coordinates import metric_coordinates, sample_centre
from jaxdisc._linalg.design import Design
from jaxdisc._model.curve import Curve
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import kept_sum, matmul


class Problem(NamedTuple):
    """Finite rows, labels as ±1, and `cost = C·s` for each row, which is 0 if it is removed."""

    design: Design
    sign: Array
    cost: Array
    curve: Curve
    fit_intercept: bool
    penalty: float = 1.0

    def margins(self, u: Array, c: Array) -> Array:
        """Return the margins of a plane whose score at the design's centre is c."""
        return xp.where(self.cost > 0, self.sign * self.design.matvec(u, c), 0)

    def total(self, terms: Array) -> Array:
        """Return the sum over the kept rows."""
        return kept_sum(terms, self.cost > 0)

    def plane(self, w: Array, c: Array) -> Hyperplane:
        """Return the plane whose score at the design's centre is c."""
        return Hyperplane(w, -score_at(Hyperplane(w, -c), self.design.offset))


class Data(NamedTuple):
    """The caller's rows about a central point, and the solver's: those times a `basis`, if any."""

    original: Design
    reduced: Design
    basis: Array | None

    def lift(self, u: Array) -> Array:
        """Return a direction of the solver's as one of the caller's."""
        return u if self.basis is None else matmul(self.basis, u)

    def project(self, w: Array) -> Array:
        """Return a direction of the caller's as one of the solver's."""
        return w if self.basis is None else matmul(w, self.basis)


def prepare(x: Array, kept: Array | None, fit_intercept: bool) -> Data:
    """Return the data of all problems that keep only these rows. Tall data is not copied."""
    if x.shape[1] <= len(x):
        design = Design(x, sample_centre(x, kept, fit_intercept, x.dtype)[0])
        return Data(design, design, None)
    kept = xp.ones(len(x), bool) if kept is None else kept
    z, centre, unit, basis, *_ = metric_coordinates(x, kept, fit_intercept, x.dtype)
    return Data(Design(x, centre), Design(z * unit[0], xp.zeros_like(z[0])), basis)
