"""One soft-margin problem, in the caller's coordinates and in the solver's."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc import losses
from jaxdisc._linalg.coordinates import metric_coordinates, sample_centre
from jaxdisc._linalg.preconditioner import Spectrum
from jaxdisc._methods.nonlinear_cg import Model
from jaxdisc._model.curve import Curve
from jaxdisc._model.duality_gap import Problem
from jaxdisc._runtime.numerics import matmul


class Data(NamedTuple):
    """Finite rows x, and the rows `z − offset = (x − centre) basis` that the solver works on."""

    x: Array
    centre: Array
    z: Array
    offset: Array
    basis: Array | None

    def lift(self, u: Array) -> Array:
        """Return a direction of z as one of x."""
        return u if self.basis is None else matmul(self.basis, u)

    def project(self, w: Array) -> Array:
        """Return a direction of x as one of z."""
        return w if self.basis is None else matmul(w, self.basis)


class Task(NamedTuple):
    """One problem, and when to stop.

    Attributes:
        rounded_dual: Whether α must prove the gap as it is returned, in one precision. A caller
            who drops α gets the gap of the unrounded one, which features of any size allow.
        spectrum: That of z, if a batch shares one.
    """

    data: Data
    loss: losses.Loss
    sign: Array
    cost: Array
    fit_intercept: bool
    rtol: Array
    max_steps: Array
    rounded_dual: bool = True
    spectrum: Spectrum | None = None

    @property
    def problem(self) -> Problem:
        """The problem that a certificate speaks of."""
        x, centre = self.data.x, self.data.centre
        return Problem(x, centre, self.sign, self.cost, self.loss, self.fit_intercept)

    @property
    def model(self) -> Model:
        """The smooth problem that Newton's method works on."""
        curve = Curve(self.loss if self.loss.smooth else losses.logistic)
        z, offset, one = self.data.z, self.data.offset, jnp.ones_like(self.rtol)
        return Model(z, offset, self.sign, self.cost, one, curve, self.fit_intercept)


def prepare(x: Array, kept: Array | None, fit_intercept: bool) -> Data:
    """Return the data of all problems that keep only these rows. Tall data is not copied."""
    if x.shape[1] <= len(x):
        centre = sample_centre(x, kept, fit_intercept, x.dtype)[0]
        return Data(x, centre, x, centre, None)
    coordinates = metric_coordinates(
        x, jnp.ones(len(x), bool) if kept is None else kept, fit_intercept, x.dtype
    )
    return Data(
        x,
        coordinates.centre,
        coordinates.z * coordinates.unit[0],
        jnp.zeros_like(coordinates.z[0]),
        coordinates.basis,
    )
