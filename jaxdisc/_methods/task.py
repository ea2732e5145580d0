"""What a soft-margin solve is given: one problem, and when to stop."""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc import losses
from jaxdisc._linalg.design import Design
from jaxdisc._linalg.preconditioner import Eigenbasis
from jaxdisc._model.curve import curve_of
from jaxdisc._model.problem import Data, Problem
from jaxdisc._model.softmax import CrossEntropy, Softmax
from jaxdisc._runtime.costs import Size


class Task(NamedTuple):
    """One problem and its limits.

    Attributes:
        loss: A `Loss`, or a `CrossEntropy`, for which `sign` holds the classes.
        rounded_dual: Whether α must prove the gap as it is returned, in one precision. A caller
            who drops α gets the gap of the unrounded one, which features of any size allow.
        shared: The Hessian that a batch starts with, if it has one in common.
        l1_ratio: ρ, if the penalty is an elastic net.
        column_lengths: What `screening` needs to know of x, if that is used.
    """

    data: Data
    loss: Any
    sign: Array
    cost: Array
    fit_intercept: bool
    rtol: Array
    max_steps: Array
    rounded_dual: bool = True
    shared: Eigenbasis | None = None
    l1_ratio: Any = None
    column_lengths: Array | None = None

    @property
    def original(self) -> Any:
        """The problem on the caller's rows, which a certificate speaks of."""
        return posed(self.data.original, self.loss, self.sign, self.cost, self.fit_intercept)

    @property
    def by_multipliers(self) -> bool:
        """Whether this is a hinge with no room for the factors of a working set."""
        return not (self.loss.smooth or self.data.reduced.size.factored)

    @property
    def problem(self) -> Any:
        """The smooth problem that the steps work on: with the hinge, that of a stage."""
        stage = losses.smooth_hinge if self.by_multipliers else losses.logistic
        loss = self.loss if self.loss.smooth else stage
        return posed(self.data.reduced, loss, self.sign, self.cost, self.fit_intercept)

    @property
    def size(self) -> Size:
        """The size of the problem on the caller's rows."""
        return self.data.original.size._replace(classes=getattr(self.loss, "classes", 1))


def posed(design: Design, loss: Any, labels: Array, cost: Array, fit_intercept: bool) -> Any:
    """Return the `Problem` of a `Loss`, or the `Softmax` of a `CrossEntropy`."""
    if isinstance(loss, CrossEntropy):
        return Softmax.of(design, labels, cost, loss.classes, fit_intercept)
    return Problem(design, labels, cost, curve_of(loss), fit_intercept)
