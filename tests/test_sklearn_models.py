"""The estimators as a softmax, with an L1 penalty, with no penalty, and as a ridge classifier."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.base import clone
from sklearn.datasets import load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier

from jaxdisc.sklearn import MarginClassifier, MarginClassifierCV

from helpers import assert_close, f32, f64, normal, overlapping

pytestmark = pytest.mark.filterwarnings("ignore:.*was deprecated:FutureWarning")

TIGHT = 1e-14
IRIS, WINE = load_iris(return_X_y=True), load_wine(return_X_y=True)
TWO = tuple(map(f64, overlapping(120, 5)))
LABELS = np.arange(120) % 3
THREE = f64(normal(0, 120, 5)) + np.eye(3, 5)[LABELS], LABELS
two_and_three = pytest.mark.parametrize("data", [TWO, THREE], ids=["two classes", "three classes"])


def exact(C=1.0, **options):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12, **options)


def saga(C, l1_ratio):
    return LogisticRegression(C=C, l1_ratio=l1_ratio, solver="saga", tol=1e-12, max_iter=10**5)


def assert_same_planes(model, other, atol=1e-6):
    assert_close((model.coef_, model.intercept_), (other.coef_, other.intercept_), 0, atol)


# The softmax


def test_sigmoids_are_not_a_softmax():
    y = np.repeat(np.arange(5), 100)
    x = 4 * y[:, None] + np.random.default_rng(0).normal(size=(500, 1))
    models = MarginClassifier(), exact(), OneVsRestClassifier(MarginClassifier())
    ours, theirs, sigmoids = (log_loss(y, m.fit(x, y).predict_proba(x)) for m in models)
    assert_close(ours, theirs, 1e-4)
    assert ours < 0.15 and sigmoids > 0.65


@pytest.mark.parametrize(
    "options",
    [{}, {"C": 100.0, "class_weight": {"b": 3}}, {"C": 0.01, "fit_intercept": False}],
    ids=["defaults", "class weights", "no intercept"],
)
def test_a_softmax_matches_logistic_regression_on_unscaled_data(options):
    x, y, weight = WINE[0], np.array(list("abc"))[WINE[1]], 1.0 + np.arange(178) % 3
    ours = MarginClassifier(tol=TIGHT, **options).fit(x, y, weight)
    theirs = exact(**options).fit(x, y, weight)
    assert_same_planes(ours, theirs, 1e-5)
    assert_close(ours.predict_proba(x), theirs.predict_proba(x), 0, 1e-6)
    assert ours.predict(x).tolist() == theirs.predict(x).tolist()


def test_a_softmax_has_one_objective_and_its_gap_holds():
    x, y = WINE

    def objective(model):
        chances = softmax(x @ model.coef_.T + model.intercept_, axis=1)
        return np.sum(model.coef_**2) / 2 - np.log(chances[np.arange(len(y)), y]).sum()

    model = MarginClassifier(tol=1e-2).fit(x, y)
    assert_close(model.objective_, [objective(model)], 1e-10)
    assert model.gap_.shape == (1,) and type(model.n_iter_) is int
    assert objective(model) - objective(exact().fit(x, y)) <= model.gap_ <= 1e-2 * model.objective_


def test_balanced_weights_and_a_class_with_no_weight():
    x, y = IRIS[0], np.where(np.arange(150) % 5 == 0, -1, IRIS[1])
    weight, kept = 1.0 * (y != 0), y != 0
    model = MarginClassifier(class_weight="balanced", tol=TIGHT).fit(x, y, weight)
    assert model.classes_.tolist() == [-1, 1, 2]
    assert_same_planes(model, exact(class_weight="balanced").fit(x[kept], y[kept]))


def test_a_warm_start_saves_a_softmax_steps():
    model = MarginClassifier(warm_start=True, tol=TIGHT).fit(*WINE)
    cold = model.n_iter_
    assert model.set_params(C=1.01).fit(*WINE).n_iter_ < cold
    assert_same_planes(model, exact(1.01).fit(*WINE), 1e-5)


def test_large_float32_data():
    y = np.arange(11_000) % 3
    x = f32(normal(1, 11_000, 50) + np.eye(3, 50)[y])
    w = exact().fit(f64(x), y).coef_
    assert np.linalg.norm(MarginClassifier().fit(x, y).coef_ - w) <= 1e-2 * np.linalg.norm(w)


@pytest.mark.parametrize(
    ("data", "options", "make"),
    [
        (THREE, {"Cs": [10.0, 0.01, 0.3]}, exact),
        (THREE, {"Cs": [np.inf, 0.01]}, exact),
        (TWO, {"Cs": [1.0, np.inf, 0.01]}, exact),
        (TWO, {"Cs": [1.0, 0.1], "l1_ratio": 1.0}, lambda C: saga(C, 1.0)),
        (THREE, {"Cs": [1.0, 0.1], "l1_ratio": 0.5}, lambda C: saga(C, 0.5)),
    ],
    ids=["softmax", "softmax to inf", "to inf", "L1", "softmax, elastic net"],
)
def test_cross_validation_matches_a_loop_over_logistic_regression(data, options, make):
    x, y = data
    model = MarginClassifierCV(cv=3, scoring="neg_log_loss", tol=1e-11, **options).fit(x, y)
    for i, (train, test) in enumerate(StratifiedKFold(3).split(x, y)):
        for j, C in enumerate(options["Cs"]):
            peer = make(C).fit(x[train], y[train])
            assert_close(model.coefs_paths_[i, j], np.c_[peer.coef_, peer.intercept_], 0, 1e-5)
            assert_close(model.scores_[i, j], -log_loss(y[test], peer.predict_proba(x[test])), 1e-5)
    assert options["Cs"][model.scores_.mean(axis=0).argmax()] == model.C_
    assert_same_planes(model, make(model.C_).fit(x, y), 1e-5)


def test_a_fold_that_lacks_a_class_is_a_softmax_of_the_others():
    x, y = THREE[0], np.where(np.arange(120) < 6, 3, LABELS)
    splits, options = list(KFold(3).split(x)), {"Cs": [0.1, 1.0], "cv": KFold(3), "tol": TIGHT}
    model = MarginClassifierCV(**options).fit(x, y)
    peer = exact().fit(x[40:], y[40:])
    assert_close(model.coefs_paths_[0, 1, :3], np.c_[peer.coef_, peer.intercept_], 0, 1e-6)
    assert_close(model.scores_[0, 1], peer.score(x[:40], y[:40]))
    assert_same_planes(model, exact(model.C_).fit(x, y))

    averaged = MarginClassifierCV(refit=False, **options).fit(x, y)
    whole = [
        exact(options["Cs"][scores.argmax()]).fit(x[train], y[train])
        for scores, (train, _) in zip(model.scores_[1:], splits[1:], strict=True)
    ]
    assert_close(averaged.intercept_, np.mean([m.intercept_ for m in whole], axis=0), 0, 1e-6)
    assert averaged.gap_.shape == (1,) and np.isnan(averaged.gap_)


@pytest.mark.parametrize(
    "options", [{}, {"fit_intercept": False}, {"l1_ratio": 1.0}, {"Cs": [1.0, np.inf]}], ids=str
)
def test_folds_of_one_or_two_classes_predict_only_those(options):
    (x, y), rows = THREE, np.arange(120)
    splits = [(rows[y == 1], rows), (rows[y != 2], rows[y == 2])]
    model = MarginClassifierCV(**{"Cs": [0.1, 1.0], "cv": splits, **options}).fit(x, y)
    assert_close(model.scores_, [[1 / 3, 1 / 3], [0, 0]])
    assert np.isfinite(model.coefs_paths_).all() and model.score(x, y) > 0.5


# L1


def test_l1_sets_all_to_zero_until_C_is_large_enough():
    model, data = MarginClassifier(l1_ratio=1, tol=TIGHT), ([[-1], [1]], [-1, 1])
    assert model.set_params(C=0.9).fit(*data).coef_ == 0
    assert_close(model.set_params(C=2).fit(*data).coef_, [[np.log(3)]], 1e-6)


@two_and_three
@pytest.mark.parametrize("l1_ratio", [0.6, 1.0])
def test_l1_matches_saga_and_has_its_zeros(data, l1_ratio):
    ours = MarginClassifier(C=0.1, l1_ratio=l1_ratio, tol=1e-13).fit(*data)
    theirs = saga(0.1, l1_ratio).fit(*data)
    assert_same_planes(ours, theirs, 1e-5)
    assert np.array_equal(ours.coef_ == 0, theirs.coef_ == 0) and not ours.coef_.all()


def test_a_ratio_of_zero_suits_the_hinge():
    model = MarginClassifier("hinge")
    assert_same_planes(clone(model).set_params(l1_ratio=0).fit(*TWO), model.fit(*TWO), 0)


# No penalty


@pytest.mark.parametrize("l1_ratio", [None, 1.0])
def test_no_penalty_gives_the_log_odds(l1_ratio):
    x, y = np.repeat([[0], [1]], 10, axis=0), np.arange(20) % 10 < np.repeat([2, 7], 10)
    model = MarginClassifier(C=np.inf, l1_ratio=l1_ratio, tol=1e-13).fit(x, y)
    assert_close((model.coef_, model.intercept_), ([[np.log(28 / 3)]], [np.log(1 / 4)]), 1e-6)


@pytest.mark.parametrize(
    ("model", "data", "where"),
    [
        (MarginClassifier(C=np.inf), ([[-1], [1]], [0, 1]), ":"),
        (MarginClassifier(C=np.inf), ([[0], [0], [1]], [0, 1, 1]), ":"),
        (MarginClassifier(C=np.inf, max_iter=100), IRIS, ":"),
        (MarginClassifierCV(Cs=[1.0, np.inf], cv=3), (TWO[0], TWO[0][:, 0] > 0), " in [34] of 7"),
    ],
)
def test_no_optimum_warns_with_advice_that_fits(model, data, where):
    advice = f"no optimum at C=inf{where}.*finite values of C, or MaxMarginClassifier"
    with pytest.warns(ConvergenceWarning, match=advice) as caught:
        model.fit(*data)
    assert [w.filename for w in caught] == [__file__] and "max_iter" not in str(caught[0].message)
    assert np.isfinite(model.predict_proba(data[0])).all() and model.score(*data) > 0.6


def test_no_penalty_needs_tall_x():
    with pytest.raises(ValueError, match="no more features than rows.*use MaxMarginClassifier"):
        MarginClassifier(C=np.inf).fit(np.eye(2, 3), [0, 1])


# Ridge


@pytest.mark.parametrize("data", [TWO, WINE], ids=["two classes", "three classes"])
@pytest.mark.parametrize("C", [0.1, np.inf])
def test_the_squared_loss_matches_ridge_classifier(data, C):
    ours = MarginClassifier("squared", C, class_weight={1: 2}, tol=1e-13).fit(*data)
    theirs = RidgeClassifier(alpha=1 / (2 * C), class_weight={1: 2}, solver="svd").fit(*data)
    assert_close(ours.decision_function(data[0]), theirs.decision_function(data[0]), 0, 1e-6)


def test_a_perfect_least_squares_fit_gives_no_warning():
    model = MarginClassifier("squared", np.inf).fit([[0], [1]], [0, 1])
    assert_close((model.coef_, model.intercept_), ([[2.0]], [-1.0]), 1e-8)
