"""What the estimators share: prediction in NumPy, and the warning for a fit that ends short."""

import warnings
from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, gen_batches
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxdisc as jd
from jaxdisc.sklearn._data import readable
from jaxdisc.sklearn._parameters import Objective
from jaxdisc.sklearn._solvers import Planes

# NumPy converts the whole of a narrower operand to float64, so it gets this many entries at a time.
_BLOCK = 2**20


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """A classifier with one plane for two classes, and a plane for each of more."""

    classes_: np.ndarray
    coef_: np.ndarray
    intercept_: np.ndarray
    # What `AutoRequestMixin` sets, which scikit-learn has only from 1.10: routing then passes
    # `sample_weight` unasked, as it does to `LogisticRegression`.
    _auto_request_sample_weight = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def decision_function(self, X: Any) -> np.ndarray:
        """Return `w·x + b`: `[n]` for two classes, positive for the second, else `[n, classes]`."""
        scores = self._affine(X, "coef_", "intercept_")
        return scores[:, 0] if len(self.coef_) == 1 else scores

    def _affine(self, X: Any, w: str, b: str) -> np.ndarray:
        """Return the `[n, planes]` scores of the planes in the attributes of these names."""
        check_is_fitted(self, w)
        x = validate_data(self, readable("X", X), reset=False, accept_sparse=["csr", "csc", "coo"])
        return _products(x, getattr(self, w)) + getattr(self, b)

    def predict(self, X: Any) -> np.ndarray:
        """Return the class of highest score. A point on the only plane gets the first class."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the weighted accuracy."""
        return super().score(X, readable("y", y), readable("sample_weight", sample_weight))


def _products(x: Any, w: np.ndarray) -> np.ndarray:
    if not isinstance(x, np.ndarray):
        return x @ w.T
    blocks = gen_batches(len(x), max(_BLOCK // x.shape[1], 1))
    return np.concatenate([x[rows] @ w.T for rows in blocks])


def _is_logistic(estimator: Any) -> bool:
    if estimator.loss not in ("logistic", jd.losses.logistic):
        raise AttributeError(
            f"only loss='logistic' gives probabilities, not loss={estimator.loss!r}; "
            "use decision_function, or scikit-learn's CalibratedClassifierCV"
        )
    return True


class LossClassifier(LinearClassifier):
    """A linear classifier with a `loss`, which gives probabilities if that is the logistic."""

    # Pickles from before L1 and the softmax lack these. Their planes are each against the rest.
    l1_ratio: float | None = None
    _softmax = False

    def _keep(self, planes: Planes, classes: np.ndarray, objective: Objective) -> None:
        """Set the attributes that describe the planes of one C and one set of rows."""
        self.classes_, self.coef_, self.intercept_ = classes, planes.w, planes.b
        self.objective_, self.gap_ = planes.objective, planes.gap
        self.n_iter_, self._softmax = int(planes.steps.max()), objective.is_softmax(classes)
        if not objective.loss.smooth:
            self.support_ = np.flatnonzero(planes.support.any(axis=0))
        elif hasattr(self, "support_"):
            del self.support_

    @available_if(_is_logistic)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, which stays finite far from the planes."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return -np.logaddexp(0, np.column_stack([scores, -scores]))
        return log_softmax(scores if self._softmax else -np.logaddexp(0, -scores), axis=1)

    @available_if(_is_logistic)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return `[n, classes]` probabilities: the sigmoid of one score, or the softmax of more."""
        return np.exp(self.predict_log_proba(X))


def warn_if_short(estimator: Any, status: np.ndarray, proved: np.ndarray) -> None:
    """Warn the caller of `fit` if any solve ended short, having `proved` only so much of `tol`."""
    name, unbounded = type(estimator).__name__, status == jd.Status.UNBOUNDED
    if unbounded.any():
        cause, remedy = "C=inf", "finite values of C"
        if getattr(estimator, "penalty_factor", None) is not None and np.inf > estimator.C:
            cause, remedy = "a penalty_factor of 0", "positive factors"
        warnings.warn(
            f"{name} has no optimum at {cause}{_among(unbounded)}: some direction raises a margin "
            f"and lowers none, so coef_ could grow without end; use only {remedy}, or "
            "MaxMarginClassifier if planes separate the classes",
            ConvergenceWarning,
            stacklevel=3,
        )
    ran_out, stalled = status == jd.Status.MAX_STEPS, status == jd.Status.STALLED
    short = ran_out | stalled
    if not short.any():
        return
    advice = (
        f"the steps ran out; raise max_iter from {estimator.max_iter}"
        if ran_out.any()
        else "rounding stopped its progress; raise tol, or centre and scale X"
    )
    warnings.warn(
        f"{name} did not converge{_among(short)}, so coef_ is not proved to be near "
        f"the optimum, and its relative gap is {proved[short].max():.2g}: {advice}",
        ConvergenceWarning,
        stacklevel=3,
    )


def _among(flags: np.ndarray) -> str:
    return f" in {flags.sum()} of {flags.size} problems" if flags.size > 1 else ""
