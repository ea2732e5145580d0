"""`MarginClassifier`: `solve` and `solve_softmax` as an estimator."""

from typing import Any, Self

import numpy as np

from jaxdisc.losses import Loss
from jaxdisc.sklearn._data import TrainingSet, as_sample
from jaxdisc.sklearn._linear import LossClassifier, warn_if_short
from jaxdisc.sklearn._parameters import as_C, as_flag, as_objective, as_parameters
from jaxdisc.sklearn._solvers import Start, solve


class MarginClassifier(LossClassifier):
    """A logistic regression or linear SVM that proves how near the optimum it is.

    It minimises `½‖w‖² + C Σ sᵢ loss(mᵢ)`. More than two classes get a plane each: a softmax with
    the logistic loss, as in `LogisticRegression`, and otherwise each class against the rest.

    Args:
        loss: `"logistic"`, `"hinge"`, `"squared_hinge"`, `"smooth_hinge"`, `"exponential"` or
            `"squared"`, or the object from `jaxdisc.losses`. Only the logistic has `predict_proba`.
        C: The weight of the loss against the penalty, as in `SVC` and `LogisticRegression`. With
            inf there is no penalty, which needs the logistic or the squared loss and tall X.
            `l1_ratio` then has no effect.
        fit_intercept: If false, the planes go through the origin. `b` is never penalised.
        class_weight: A dict from labels to weights, or `"balanced"` to give every class the same
            total weight.
        tol: The fit ends once `gap_ ≤ tol · objective_`, and each problem's `coef_` is right to a
            share √tol of its length. The default is 1e-8. It is 1e-4 where X is too large for a
            Hessian, as text is, and for float32 X of over 2¹⁹ entries.
        l1_ratio: ρ from 0 to 1, which makes the penalty `½(1 − ρ)‖w‖² + ρ‖w‖₁` and sets
            coefficients to exactly 0. None means 0, which is all that the hinge takes.
        penalty_factor: `[d]` numbers of at least 0, which multiply each feature's penalty, so 0
            leaves a feature unpenalised. Neither the hinge nor a softmax takes it.
        max_iter: The most steps to take for each problem, at least 1.
        warm_start: If true, start from the last fit's planes, where the classes and the number of
            features are the same. That changes the steps taken, and the answer only within `tol`.

    Attributes:
        classes_: The sorted labels, less any whose rows all have weight 0.
        coef_: `[planes, d]`, with one plane for two classes.
        intercept_: `[planes]`.
        objective_: `[problems]`: the objective of each plane, or the one of a softmax.
        gap_: `[problems]`: each objective is at most this far above its optimum. It is the gap of
            the multipliers before they are rounded, so a column of timestamps converges too.
        support_: With the hinge, the sorted indices of the rows that support any plane.
        n_iter_: The most steps that any problem took.
        n_features_in_: The number of features, d.
        feature_names_in_: The names of the features, if X had any.

    >>> from jaxdisc.sklearn import MarginClassifier
    >>> model = MarginClassifier().fit([[-1.0], [1.0]], ["no", "yes"])
    >>> model.coef_.round(3), model.predict([[0.5]])
    (array([[0.675]]), array(['yes'], dtype='<U3'))
    """

    # Pickles from before these parameters lack them.
    warm_start = False
    penalty_factor: Any = None

    def __init__(
        self,
        loss: str | Loss = "logistic",
        C: float = 1.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        tol: float | None = None,
        *,
        l1_ratio: float | None = None,
        penalty_factor: Any = None,
        max_iter: int = 2000,
        warm_start: bool = False,
    ) -> None:
        self.loss = loss
        self.C = C
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.l1_ratio = l1_ratio
        self.penalty_factor = penalty_factor
        self.max_iter = max_iter
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `[n, d]` features to `[n]` labels. A weight of 0 removes its row."""
        objective, C, options = as_objective(self), as_C(self.C), as_parameters(self)
        objective = objective._replace(factor=self.penalty_factor)
        warm = as_flag("warm_start", self.warm_start)
        sample = as_sample(self, X, y, sample_weight, self.class_weight)
        weights = sample.with_class_weight(sample.weight)[None]
        init = self._last_planes(sample) if warm else None
        planes = solve(sample, weights, np.array([C]), objective, options, init).pick(0, 0)
        self._keep(planes, sample.classes, objective)
        warn_if_short(self, planes.status, planes.relative_gap)
        return self

    def _last_planes(self, sample: TrainingSet) -> Start | None:
        """Return the planes of the last fit, if they suit the sample."""
        shape = len(sample.positive), sample.x.shape[1]
        if not hasattr(self, "coef_") or np.shape(self.coef_) != shape:
            return None
        same = self.classes_.tolist() == sample.classes.tolist()
        return (self.coef_, self.intercept_) if same else None
