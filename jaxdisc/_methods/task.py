"""What a soft-margin solve is given: one problem, and when to stop."""

from typing import NamedTuple

from jax import Array

from jaxdisc import losses
from jaxdisc._linalg.preconditioner import Eigenbasis
from jaxdisc._model.curve import curve_of
from jaxdisc._model.problem import Data, Problem


class Task(NamedTuple):
    """One problem and its limits.

    Attributes:
        rounded_dual: Whether α must prove the gap as it is returned, in one precision. A caller
            who drops α gets the gap of the unrounded one, which features of any size allow.
        shared: The Hessian that a batch starts with, if it has one in common.
    """

    data: Data
    loss: losses.Loss
    sign: Array
    cost: Array
    fit_intercept: bool
    rtol: Array
    max_steps: Array
    rounded_dual: bool = True
    shared: Eigenbasis | None = None

    @property
    def original(self) -> Problem:
        """The problem on the caller's rows, which a certificate speaks of."""
        curve = curve_of(self.loss)
        return Problem(self.data.original, self.sign, self.cost, curve, self.fit_intercept)

    @property
    def by_multipliers(self) -> bool:
        """Whether this is a hinge with no room for the factors of a working set."""
        return not (self.loss.smooth or self.data.reduced.size.factored)

    @property
    def problem(self) -> Problem:
        """The smooth problem that the steps work on: with the hinge, that of a stage."""
        stage = losses.smooth_hinge if self.by_multipliers else losses.logistic
        curve = curve_of(self.loss if self.loss.smooth else stage)
        return Problem(self.data.reduced, self.sign, self.cost, curve, self.fit_intercept)
