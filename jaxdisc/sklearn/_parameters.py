"""The checks of an estimator's parameters, which scikit-learn leaves until `fit`."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from jaxdisc import losses
from jaxdisc._inputs.l1_ratio import refuse_l1
from jaxdisc._inputs.loss_check import check_solvable

_SOLVABLE = {name: loss for name, loss in losses.BY_NAME.items() if loss.conjugate is not None}
# The solvers count their steps in 32 bits.
_MOST_STEPS = 2**31 - 1


class Parameters(NamedTuple):
    """The checked parameters that all the estimators have."""

    fit_intercept: bool
    tol: float | None
    max_iter: int


class Objective(NamedTuple):
    """What a soft-margin estimator minimises, C apart. `l1_ratio` is None for ½‖w‖².

    The `factor` of each feature's penalty is as the user gave it, since its checks need X.
    """

    loss: losses.Loss
    l1_ratio: float | None
    factor: Any = None

    def is_softmax(self, classes: np.ndarray) -> bool:
        """Return whether the planes of these classes make one problem, and not one each."""
        return self.loss == losses.logistic and len(classes) > 2


def as_objective(estimator: Any) -> Objective:
    """Return the estimator's loss and penalty."""
    loss, ratio = _as_loss(estimator.loss), estimator.l1_ratio
    if ratio is not None and not (_is_a(Real, ratio) and 0 <= ratio <= 1):
        raise ValueError(f"l1_ratio must be None or one number from 0 to 1, but is {ratio!r}")
    if ratio:
        refuse_l1(loss, C=1.0)
    return Objective(loss, float(ratio) if ratio else None)


def as_parameters(estimator: Any) -> Parameters:
    """Return the estimator's common parameters."""
    tol, max_iter = estimator.tol, estimator.max_iter
    if tol is not None and not (_is_a(Real, tol) and 0 <= tol < math.inf):
        raise ValueError(f"tol must be None or a finite number of at least 0, but is {tol!r}")
    if not (_is_a(Integral, max_iter) and max_iter >= 1):
        raise ValueError(f"max_iter must be an integer of at least 1, but is {max_iter!r}")
    return Parameters(
        as_flag("fit_intercept", estimator.fit_intercept),
        None if tol is None else float(tol),
        min(int(max_iter), _MOST_STEPS),
    )


def as_flag(name: str, value: Any) -> bool:
    """Return a parameter that must be a bool."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def _as_loss(loss: Any) -> losses.Loss:
    """Return the loss that a name or an object stands for."""
    found = _SOLVABLE.get(loss) if isinstance(loss, str) else loss
    if not isinstance(found, losses.Loss) or found.conjugate is None:
        raise ValueError(
            f"loss must be one of {', '.join(map(repr, _SOLVABLE))}, by name or from "
            f"jaxdisc.losses, or a Loss that declares its conjugate, but is {loss!r}"
        )
    check_solvable(found)
    return found


def as_C(C: Any, name: str = "C") -> float:
    """Return one value of C."""
    if not (_is_a(Real, C) and C > 0):
        raise ValueError(f"{name} must be a positive number or inf, but is {C!r}")
    return float(C)


def as_Cs(Cs: Any, highest: float) -> np.ndarray:
    """Return the values of C to try. A count stands for a logarithmic grid up to the `highest`."""
    if _is_a(Integral, Cs) and Cs >= 1:
        return np.logspace(-4, math.log10(highest), Cs)
    values = np.asarray(Cs, dtype=object)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"Cs must be a count of at least 1 or a list of values, but is {Cs!r}")
    return np.array([as_C(C, "each of Cs") for C in values])


def _is_a(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
