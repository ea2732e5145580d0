"""`MarginClassifierCV`: every C, fold and class, in as few batches as pays."""

from typing import Any, Self

import numpy as np
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping
from sklearn.utils.validation import check_is_fitted

from jaxdisc import Status
from jaxdisc.losses import Loss
from jaxdisc.sklearn._data import TrainingSet, as_sample, readable
from jaxdisc.sklearn._folds import Fold, as_folds, ranked
from jaxdisc.sklearn._linear import LossClassifier, warn_if_short
from jaxdisc.sklearn._parameters import Objective, as_Cs, as_flag, as_objective, as_parameters
from jaxdisc.sklearn._scoring import Metadata, as_scorer, of_rows, routed, with_classes
from jaxdisc.sklearn._soft_margin import MarginClassifier
from jaxdisc.sklearn._solvers import Planes, highest_C, solve, solve_path

# The intercept of a class that a fold lacks tends to −∞, but scorers refuse infinite scores.
_NEVER = -1e30


class MarginClassifierCV(LossClassifier):
    """A `MarginClassifier` that chooses C by cross-validation, solving all folds at once.

    One C serves all classes. `loss`, `fit_intercept`, `class_weight`, `tol`, `l1_ratio` and
    `max_iter` are as in `MarginClassifier`, and `"balanced"` weights are counted within each fold.
    With a softmax, with `l1_ratio` and on text, each C starts from the planes of the one below.
    Otherwise the values of C join the batch. With a smooth loss the refit starts from the folds'
    mean plane.

    - A fold that trains without some class never predicts it. A fold with no weighted row to score
      is dropped, and one whose scores are all NaN has no say in the choice.
    - A scorer of probabilities or scores is told all the classes, so it can score a fold that holds
      out only some. Averages over predictions, such as `f1_macro`, cover the classes that occur, as
      in `GridSearchCV`.
    - `fit(X, y, groups=groups)` feeds a splitter such as `GroupKFold`, and `sample_weight` weights
      the scores too.
    - With `sklearn.set_config(enable_metadata_routing=True)`, the splitter and the scorer get what
      they request from `fit` and `score`, as in `LogisticRegressionCV`. `groups` then passes
      through a `Pipeline`, and a weighted fit needs a scorer that has called
      `set_score_request(sample_weight=...)`.

    Args:
        Cs: The values of C to try, which may include inf, or how many to space logarithmically
            from 1e-4 to 1e4. Where X is too large for a Hessian, as text is, that grid ends at 10
            for every loss but the logistic.
        cv: A number of stratified folds (5 if None), a splitter, or pairs of row indices.
        scoring: The name of a scorer, or a function `(estimator, X, y)` that also takes
            `sample_weight` if `fit` does. The default is accuracy. `score` uses it too.
        refit: If true, fit all rows at the C of best mean score, the first if several tie.
            If false, average each fold's best plane and C. That proves nothing, so `gap_` and
            `objective_` are NaN.

    Attributes:
        C_: The chosen C.
        Cs_: The values tried.
        scores_: `[folds, Cs]` held-out scores.
        coefs_paths_: `[folds, Cs, planes, d]` coefficients, then the intercept if there is one.
        n_iter_: The most steps that any problem took, the folds' included.

    It also has the other attributes of `MarginClassifier`.

    >>> from jaxdisc.sklearn import MarginClassifierCV
    >>> x, y = np.arange(12.0)[:, None], np.arange(12) >= 9
    >>> model = MarginClassifierCV(Cs=[1e-4, 1.0, 1e4], cv=3, scoring="neg_log_loss").fit(x, y)
    >>> model.C_, model.scores_.shape
    (1.0, (3, 3))
    """

    # The estimator only passes these on, so the splitter's and the scorer's requests decide.
    __metadata_request__fit = {"groups": False}
    __metadata_request__score = {"sample_weight": UNUSED}

    def __init__(
        self,
        *,
        Cs: Any = 10,
        cv: Any = None,
        loss: str | Loss = "logistic",
        fit_intercept: bool = True,
        class_weight: Any = None,
        scoring: Any = None,
        refit: bool = True,
        tol: float | None = None,
        l1_ratio: float | None = None,
        max_iter: int = 2000,
    ) -> None:
        self.Cs = Cs
        self.cv = cv
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.scoring = scoring
        self.refit = refit
        self.tol = tol
        self.l1_ratio = l1_ratio
        self.max_iter = max_iter

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Choose C and fit. `sample_weight` weights the scores too, and `groups` goes to `cv`.

        With metadata routing enabled, `cv` and the scorer get what they request, of those two and
        of `params`.
        """
        objective, options = as_objective(self), as_parameters(self)
        refit = as_flag("refit", self.refit)
        sample = as_sample(self, X, y, sample_weight, self.class_weight)
        Cs = as_Cs(self.Cs, highest_C(sample, objective))
        scorer = with_classes(as_scorer(self.scoring), sample.classes)
        weight = None if sample_weight is None else sample.weight
        to_split, to_score = routed(self, "fit", sample_weight=weight, groups=groups, **params)
        folds = as_folds(self.cv, sample, **to_split)

        weights = np.stack([fold.weight for fold in folds])
        paths = _with_constants(solve_path(sample, weights, Cs, objective, options), sample, folds)
        scores = self._scores(scorer, paths, Cs, objective, sample, folds, to_score)

        scored, merit = ranked(scores)
        if refit:
            best = merit.mean(axis=0).argmax()
            whole = sample.with_class_weight(sample.weight)[None]
            mean = _averaged(paths.pick(best))
            start = (mean.w, mean.b) if objective.loss.smooth else None  # A hinge gains nothing.
            final = solve(sample, whole, Cs[[best]], objective, options, start).pick(0, 0)
        else:
            best = merit.argmax(axis=1)
            final = _averaged(paths.pick(best, scored))

        self.C_, self.Cs_, self.scores_ = float(np.mean(Cs[best])), Cs, scores
        columns = [paths.w, paths.b[..., None]] if options.fit_intercept else [paths.w]
        self.coefs_paths_ = np.concatenate(columns, axis=-1).swapaxes(0, 1)
        self._keep(final, sample.classes, objective)
        used = Planes._make(map(np.append, paths, final)) if refit else paths
        self.n_iter_ = int(used.steps.max())
        warn_if_short(self, used.status, used.relative_gap)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """Return the score that `scoring` names. `params` need metadata routing enabled."""
        check_is_fitted(self, "coef_")
        scorer = with_classes(as_scorer(self.scoring), self.classes_)
        _, to_score = routed(self, "score", sample_weight=sample_weight, **params)
        return scorer(self, X, readable("y", y), **to_score)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the routes by which metadata reaches `cv` and the scorer."""
        splits = MethodMapping().add(caller="fit", callee="split")
        scores = MethodMapping().add(caller="fit", callee="score")
        scores.add(caller="score", callee="score")
        return (
            MetadataRouter(owner=self)
            .add_self_request(self)
            .add(splitter=self.cv, method_mapping=splits)
            .add(scorer=as_scorer(self.scoring), method_mapping=scores)
        )

    def _scores(
        self,
        scorer: Any,
        paths: Planes,
        Cs: np.ndarray,
        objective: Objective,
        sample: TrainingSet,
        folds: list[Fold],
        metadata: Metadata,
    ) -> np.ndarray:
        """Return `[folds, Cs]` scores, showing the scorer each fold's own `MarginClassifier`."""
        model = MarginClassifier(
            self.loss, fit_intercept=self.fit_intercept, l1_ratio=self.l1_ratio
        )
        model.n_features_in_ = self.n_features_in_
        scores = np.empty((len(folds), len(Cs)))
        for i, (_, test) in enumerate(folds):
            x, y = sample.x[test], sample.y[test]
            held_out = of_rows(metadata, test, len(sample.y))
            for j, C in enumerate(Cs):
                model.C = C
                model._keep(paths.pick(j, i), sample.classes, objective)
                scores[i, j] = scorer(model, x, y, **held_out)
        return scores


def _with_constants(paths: Planes, sample: TrainingSet, folds: list[Fold]) -> Planes:
    """Where a fold trains on only one side of a plane, always predict that side."""
    seen = np.array([sample.positive[:, fold.weight > 0].any(axis=1) for fold in folds])
    constant = (paths.status == Status.ONE_CLASS) | ~seen
    return paths._replace(
        w=np.where(constant[..., None], 0, paths.w),
        b=np.where(constant, np.where(seen, -_NEVER, _NEVER), paths.b),
    )


def _averaged(planes: Planes) -> Planes:
    """Return the mean over folds, leaving out constants wherever some fold has a real plane."""
    real, problems = np.abs(planes.b) != -_NEVER, planes.status.shape[1]
    whole = real.all(axis=1, keepdims=True)
    # A softmax's planes mean something only beside each other, so whole folds count or none.
    real = real & whole if problems == 1 and whole.any() else real
    counts = real | ~real.any(axis=0)
    unproved = np.full(problems, np.nan)
    return planes._replace(
        w=planes.w.mean(axis=0, where=counts[..., None]),
        b=planes.b.mean(axis=0, where=counts),
        objective=unproved,
        gap=unproved.copy(),
        support=planes.support.any(axis=0),
    )
