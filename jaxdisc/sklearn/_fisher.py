"""`FisherClassifier`: `lda` as an estimator."""

import functools
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from jaxdisc._closed_form import checked, factorable, result_of
from jaxdisc._discriminants import as_shrinkage, lda_form
from jaxdisc._inputs.columns import column_names
from jaxdisc._inputs.narrowing import refuse_lost_integers
from jaxdisc._measure.rows import Rows
from jaxdisc._runtime.convert import as_matrix
from jaxdisc._runtime.direct import on_host
from jaxdisc.sklearn._data import TrainingSet, as_sample
from jaxdisc.sklearn._linear import LinearClassifier


class FisherClassifier(ClassNamePrefixFeaturesOutMixin, TransformerMixin, LinearClassifier):
    """Linear discriminant analysis, which classifies dense rows and reduces their dimension.

    Args:
        shrinkage: "auto", or a number in [0, 1], as in `jaxdisc.fisher`. With a number and the
            default priors, the probabilities are those of `LinearDiscriminantAnalysis`.
        priors: A positive number for each class, or None for their shares of the weight. They are
            scaled to sum to 1, and move only `intercept_`.
        n_components: How many axes `transform` returns, or None for all min(K − 1, d).

    Attributes:
        classes_: The sorted labels, less any whose rows all have weight 0.
        coef_: `[planes, d]`, with one plane for two classes.
        intercept_: `[planes]`.
        priors_: `[classes]`.
        components_: `[n_components, d]` axes, best first. Each class has unit variance along them,
            under the shrunk covariance.
        offsets_: `[n_components]`: what `transform` adds, so that the training rows have mean 0.
        explained_variance_ratio_: Each axis's share of the variance between the classes.
        n_features_in_: The number of features, d.
        feature_names_in_: The names of the features, if X had any.

    >>> from jaxdisc.sklearn import FisherClassifier
    >>> model = FisherClassifier(shrinkage=0).fit([[0.0], [2.0], [4.0], [6.0]], list("aabb"))
    >>> model.predict_proba([[3.0]]).round(3), model.transform([[5.0]]).round(3)
    (array([[0.5, 0.5]]), array([[2.]]))
    """

    def __init__(
        self, shrinkage: Any = "auto", priors: Any = None, n_components: int | None = None
    ) -> None:
        self.shrinkage = shrinkage
        self.priors = priors
        self.n_components = n_components

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `[n, d]` features to `[n]` labels. Weights act as repeats."""
        sample = as_sample(self, X, y, sample_weight, None)
        shares = sample.members @ sample.weight / sample.weight.sum()
        priors, count = self._priors(shares), self._count(sample)
        (w, b), axes, explained = self._analysis(sample)
        b = b + np.log(priors / shares)
        self.coef_, self.intercept_ = (np.diff(a, axis=0) if len(a) == 2 else a for a in (w, b))
        self.classes_, self.priors_ = sample.classes, priors
        self.components_, self.offsets_ = axes.w[:count], axes.b[:count]
        self.explained_variance_ratio_, self._n_features_out = explained[:count], count
        return self

    def _analysis(self, sample: TrainingSet) -> Any:
        """Return `lda` in float64."""
        x, weight = as_matrix(factorable("FisherClassifier", sample.x)), sample.weight
        rows = Rows(sample.members.argmax(axis=0), None if (weight == 1).all() else weight)
        if np.ndim(self.shrinkage):
            raise ValueError(f'shrinkage must be "auto" or one number, but is {self.shrinkage!r}')
        options = lda_form(len(sample.classes)), np.dtype(np.float64)
        with column_names(sample.names):
            refuse_lost_integers(x, rows)
            run, shrinkage = (
                functools.partial(result_of, options),
                as_shrinkage(self.shrinkage, rows),
            )
            return checked(*options, x, rows, *on_host(run, x, rows, shrinkage))

    def _priors(self, shares: np.ndarray) -> np.ndarray:
        if self.priors is None:
            return shares
        priors = np.asarray(self.priors)
        numbers = priors.shape == shares.shape and priors.dtype.kind in "iuf"
        if not (numbers and np.all((priors > 0) & np.isfinite(priors))):
            raise ValueError(
                f"priors must be a positive number for each of the {len(shares)} classes, "
                f"but are {self.priors!r}"
            )
        return priors / priors.sum(dtype=float)

    def _count(self, sample: TrainingSet) -> int:
        most, count = min(len(sample.classes) - 1, sample.x.shape[1]), self.n_components
        if count is not None and not (isinstance(count, Integral) and 1 <= int(count) <= most):
            raise ValueError(
                f"n_components must be None or an integer from 1 to {most}, the lesser of the "
                f"features and the classes less one, but is {count!r}"
            )
        return most if count is None else int(count)

    def transform(self, X: Any) -> np.ndarray:
        """Return `[n, n_components]` coordinates along the axes."""
        return self._affine(X, "components_", "offsets_")

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, which stays finite far from the planes."""
        scores = self.decision_function(X)
        return log_softmax(np.c_[0 * scores, scores] if scores.ndim == 1 else scores, axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the `[n, classes]` posteriors of the Gaussians."""
        return np.exp(self.predict_log_proba(X))
