"""`MaxMarginClassifier`: `max_margin` as an estimator."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from jaxdisc import Verdict
from jaxdisc.sklearn._data import as_sample
from jaxdisc.sklearn._linear import LinearClassifier, warn_if_short
from jaxdisc.sklearn._parameters import as_parameters
from jaxdisc.sklearn._solvers import max_margin


class MaxMarginClassifier(LinearClassifier):
    """The separating plane of largest margin, with bounds that prove it: a hard-margin SVM.

    More than two classes get a plane each, against the rest. `fit` raises a `ValueError` if it
    proves that the classes overlap. If it proves neither that nor the opposite, it gives a
    `ConvergenceWarning`, and the plane need not separate. Weights matter only where they are 0, so
    there is no `class_weight`.

    Args:
        fit_intercept: If false, only planes through the origin count.
        tol: The fit ends once the bounds agree to this share of the upper. The default is 1e-8,
            or 1e-4 where X is too large for a Hessian, as text is.
        max_iter: The most steps to take for each plane.

    Attributes:
        classes_: The sorted labels, less any whose rows all have weight 0.
        coef_: `[planes, d]`, scaled so that the nearest rows have scores of ±1.
        intercept_: `[planes]`.
        margin_: `[planes]`: the distance from each plane to its nearest row.
        margin_bounds_: `[planes, 2]`: the largest margin of any plane lies between the two.
            The lower is `margin_`.
        support_: The sorted indices of the rows that support any plane.
        n_iter_: The most steps that any plane took.
        n_features_in_: The number of features, d.
        feature_names_in_: The names of the features, if X had any.

    >>> from jaxdisc.sklearn import MaxMarginClassifier
    >>> MaxMarginClassifier().fit([[0.0], [1.0], [5.0]], [0, 1, 1]).margin_bounds_.round(6)
    array([[0.5, 0.5]])
    """

    def __init__(
        self, *, fit_intercept: bool = True, tol: float | None = None, max_iter: int = 2000
    ) -> None:
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `[n, d]` features to `[n]` labels.

        A weight of 0 removes its row. Other weights change nothing, as repeating a row would not.
        """
        options = as_parameters(self)
        sample = as_sample(self, X, y, sample_weight, None)
        result = max_margin(sample, options)
        verdict, status, lower, upper = result.verdict, result.status, result.lower, result.upper
        _refuse_overlap(sample.classes, verdict == Verdict.NOT_SEPARABLE, options.fit_intercept)
        self.classes_ = sample.classes
        self.coef_, self.intercept_ = result.plane
        self.margin_, self.margin_bounds_ = lower, np.column_stack([lower, upper])
        # A weight within rounding of 0 only trims the last digits of the upper bound.
        self.support_ = np.flatnonzero((result.witness > 4 * np.finfo(float).eps).any(axis=0))
        self.n_iter_ = int(result.steps.max())
        if (undecided := verdict == Verdict.UNDECIDED).any():
            warnings.warn(
                "MaxMarginClassifier could not decide whether any plane separates "
                f"{_sides(sample.classes, undecided)}, and its own may not; raise max_iter from "
                f"{self.max_iter}, centre and scale X, or use MarginClassifier",
                ConvergenceWarning,
                stacklevel=2,
            )
        else:
            warn_if_short(self, status, 1 - lower / np.where(upper > 0, upper, np.inf))
        return self


def _refuse_overlap(classes: np.ndarray, overlaps: np.ndarray, fit_intercept: bool) -> None:
    if not overlaps.any():
        return
    sides = _sides(classes, overlaps)
    if fit_intercept:
        raise ValueError(
            f"the classes overlap: no plane separates {sides}; "
            "use MarginClassifier, which allows errors"
        )
    raise ValueError(
        f"the classes overlap as seen from the origin: no plane through it separates {sides}; "
        "pass fit_intercept=True, or use MarginClassifier, which allows errors"
    )


def _sides(classes: np.ndarray, flagged: np.ndarray) -> str:
    """Name what the flagged planes should separate."""
    if len(classes) == 2:
        return "class {!r} from class {!r}".format(*classes.tolist())
    return " or ".join(f"class {label!r}" for label in classes[flagged].tolist()) + " from the rest"
