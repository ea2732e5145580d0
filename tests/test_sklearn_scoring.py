"""How `MarginClassifierCV` scores its folds. Every fit has three folds and three Cs."""

import warnings

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import get_scorer, get_scorer_names, log_loss, make_scorer
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from jaxdisc.sklearn import MarginClassifier, MarginClassifierCV

from helpers import assert_close, f64, normal, overlapping

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # Of LogisticRegressionCV's parameters.
    pytest.mark.filterwarnings("ignore:The least populated class"),
]

VERSION = tuple(map(int, sklearn.__version__.split(".")[:2]))
CS = [1e-2, 1.0, 1e2]
X, Y = map(f64, overlapping(120, 5))
GROUPS, WEIGHT = np.arange(120) % 7, 1.0 + np.arange(120) % 4
RARE = np.repeat([0, 1, 2], [30, 30, 2])
RARE_X = f64(normal(0, len(RARE), 3)) + np.eye(3)[RARE]


def ours(**options):
    return MarginClassifierCV(**{"Cs": CS, "cv": 3, "tol": 1e-14, **options})


def theirs(**options):
    options = {"Cs": CS, "cv": 3, "tol": 1e-12, "solver": "newton-cholesky", **options}
    return LogisticRegressionCV(**options)


def scores_of(model):
    scores = model.scores_
    return np.reshape(next(iter(scores.values())) if isinstance(scores, dict) else scores, (3, 3))


def log_score(**request):
    scorer = make_scorer(log_loss, response_method="predict_proba", greater_is_better=False)
    return scorer.set_score_request(**request) if request else scorer


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize(
    "y", [RARE, np.array(list("abc"))[RARE], np.array(["no", "yes"])[RARE // 2]]
)
def test_every_scorer_that_scikit_learn_copes_with_scores_a_fold_that_lacks_a_class(y):
    coped = []
    for name in get_scorer_names():
        # From version 1.10 on, their regression scores read the classes' codes in place of strings.
        if y.dtype.kind == "U" and get_scorer(name)._score_func.__module__.endswith("_regression"):
            continue
        with warnings.catch_warnings(action="ignore"):  # Many scores are undefined on such a fold.
            try:
                theirs(scoring=name, Cs=[1.0], tol=1e-2).fit(RARE_X, y)
            except (ValueError, TypeError):
                continue
            model = ours(scoring=name, tol=None).fit(RARE_X, y)
            assert np.isfinite(model.scores_).any() and np.isfinite(model.score(RARE_X, y)), name
        coped.append(name)
    assert "neg_log_loss" in coped and "accuracy" in coped


@pytest.mark.parametrize("scoring", ["neg_brier_score", "d2_log_loss_score", "top_k_accuracy"])
def test_the_scores_of_a_fold_that_lacks_a_class(scoring):
    if scoring not in get_scorer_names() or VERSION < (1, 7):
        pytest.skip("this scikit-learn has no such score of three classes")
    model = ours(scoring=scoring).fit(RARE_X, RARE)
    splits = list(StratifiedKFold(3).split(RARE_X, RARE))
    (fold,) = (i for i, (_, test) in enumerate(splits) if 2 not in RARE[test])
    train, test = splits[fold]
    p = MarginClassifier(tol=1e-14).fit(RARE_X[train], RARE[train]).predict_proba(RARE_X[test])
    truth = np.eye(3, dtype=bool)[RARE[test]]
    expected = {
        "neg_brier_score": -np.mean(np.sum((p - truth) ** 2, axis=1)),
        "d2_log_loss_score": 1 - np.mean(np.log(p[truth])) / np.log(0.5),
        "top_k_accuracy": np.mean(p.argmin(axis=1) != RARE[test]),
    }
    assert_close(model.scores_[fold, 1], expected[scoring])


def test_a_scorer_object_learns_the_classes_and_is_left_as_it_was():
    scorer = log_score()
    before, model = repr(scorer), ours(scoring=scorer).fit(RARE_X, RARE)
    assert_close(model.scores_, ours(scoring="neg_log_loss").fit(RARE_X, RARE).scores_)
    assert repr(scorer) == before


def test_groups_reach_the_splitter_through_a_pipeline(routing):
    models = [make(cv=GroupKFold(3), scoring="neg_log_loss") for make in (ours, theirs)]
    for model in models:
        pipeline = make_pipeline(FunctionTransformer(), model).fit(X, Y, groups=GROUPS)
        assert_close(pipeline.score(X, Y), -log_loss(Y, model.predict_proba(X)))
    assert_close(*map(scores_of, models))
    asked = clone(models[0]).set_fit_request(groups=True)
    make_pipeline(FunctionTransformer(), asked).fit(X, Y, groups=GROUPS)
    assert_close(asked.scores_, models[0].scores_)


def test_groups_reach_both_levels_of_a_nested_cross_validation(routing):
    cv = GroupKFold(3)
    scores = [
        cross_validate(make(cv=cv, scoring="neg_log_loss"), X, Y, cv=cv, params={"groups": GROUPS})
        for make in (ours, theirs)
    ]
    assert_close(scores[0]["test_score"], scores[1]["test_score"])


@pytest.mark.parametrize("request_", [True, False, "score_weight"])
def test_the_scorer_gets_the_weights_it_requests(routing, request_):
    own = {"score_weight": list(WEIGHT[::-1])} if request_ == "score_weight" else {}
    models = [
        make(scoring=log_score(sample_weight=request_)).fit(X, Y, sample_weight=WEIGHT, **own)
        for make in (ours, theirs)
    ]
    assert_close(*map(scores_of, models))
    given = {"sample_weight": WEIGHT} if request_ is True else own
    assert_close(*(model.score(X, Y, **given) for model in models))


@pytest.mark.parametrize("make", [ours, theirs])
def test_metadata_that_nothing_requests_is_an_error(routing, make):
    if VERSION < (1, 10):  # Later scorers request the weights by themselves.
        with pytest.raises(UnsetMetadataPassedError, match="sample_weight"):
            make(scoring="accuracy").fit(X, Y, sample_weight=WEIGHT)
    with pytest.raises(TypeError, match="groups"):
        make(scoring="accuracy").fit(X, Y, groups=GROUPS)
    model = make(scoring=get_scorer("accuracy").set_score_request(sample_weight=False)).fit(X, Y)
    with pytest.raises(TypeError, match="sample_weight"):
        model.score(X, Y, sample_weight=WEIGHT)


@pytest.mark.skipif(VERSION < (1, 10), reason="earlier versions pass on only what is requested")
@pytest.mark.parametrize("model", [MarginClassifier(), ours()], ids=["plain", "cross-validated"])
def test_a_pipeline_passes_the_weights_unasked(routing, model):
    pipeline = make_pipeline(FunctionTransformer(), clone(model)).fit(X, Y, sample_weight=WEIGHT)
    assert_close(pipeline[-1].coef_, clone(model).fit(X, Y, sample_weight=WEIGHT).coef_)


def test_other_metadata_needs_routing():
    with pytest.raises(ValueError, match="score_weight.*enable_metadata_routing=True"):
        ours().fit(X, Y, score_weight=WEIGHT)
