"""The estimators."""

import dataclasses
import pickle
import runpy
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    estimator_checks_generator,
    parametrize_with_checks,
)

import jaxdisc as jd
import jaxdisc.sklearn
from jaxdisc.sklearn import MarginClassifier, MarginClassifierCV, MaxMarginClassifier

from helpers import (
    assert_close,
    compilations,
    f32,
    f64,
    largest_margin,
    logistic_optimum,
    margin64,
    normal,
    objective64,
    overlapping,
    separable,
)

# Version 1.10 deprecates parameters of LogisticRegression, such as C, that earlier versions need.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(C|Cs|C_|use_legacy_attributes)'? was deprecated:FutureWarning"
)

TIGHT = 1e-14
CS = [1e-3, 1.0, 1e3]
X, Y = map(f64, overlapping(120, 5))
APART = tuple(map(f64, separable(120, 5)))
IRIS = load_iris(return_X_y=True)
WEIGHT = np.random.default_rng(0).integers(1, 5, 150)
#: About the least shape that is solved in float32.
LARGE = 2622, 200


def search(**options):
    return MarginClassifierCV(**{"Cs": CS, "cv": 3, **options})


def exact(C=1.0, **options):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12, **options)


def plane(model, k=0):
    return model.coef_[k], model.intercept_[k]


def assert_same_planes(model, other, atol=1e-6):
    assert_close((model.coef_, model.intercept_), (other.coef_, other.intercept_), 0, atol)


each_estimator = pytest.mark.parametrize(
    "model", [MarginClassifier(), search(), MaxMarginClassifier()], ids=lambda m: type(m).__name__
)


# scikit-learn's own checks


@parametrize_with_checks([MarginClassifier(), search(Cs=3), MarginClassifier(l1_ratio=0.5)])
def test_estimator_check(estimator, check):
    check(estimator)


#: The expected failures of MaxMarginClassifier. Each fits classes that no plane separates.
OVERLAPPING_CHECKS = {
    "check_classifier_data_not_an_array",
    "check_classifiers_train",
    "check_dict_unchanged",
    "check_dont_overwrite_parameters",
    "check_dtype_object",
    "check_estimator_sparse_array",
    "check_estimator_sparse_matrix",
    "check_estimator_sparse_tag",
    "check_estimators_dtypes",
    "check_estimators_nan_inf",
    "check_f_contiguous_array_estimator",
    "check_fit2d_predict1d",
    "check_fit_check_is_fitted",
    "check_fit_idempotent",
    "check_fit_score_takes_y",
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    "check_n_features_in",
    "check_n_features_in_after_fitting",
    "check_non_transformer_estimators_n_iter",
    "check_positive_only_tag_during_fit",
    "check_sample_weights_list",
    "check_sample_weights_not_an_array",
    "check_sample_weights_pandas_series",
    "check_supervised_y_2d",
}


@pytest.mark.parametrize(
    ("estimator", "check"),
    [
        pytest.param(*pair, id=pair[1].func.__name__)
        for pair in estimator_checks_generator(MaxMarginClassifier())
    ],
)
def test_max_margin_fails_a_check_only_by_refusing_its_data(estimator, check, monkeypatch):
    if check.func.__name__ in OVERLAPPING_CHECKS:
        with pytest.raises((ValueError, AssertionError)) as caught:
            check(estimator)
        assert "ValueError: the classes overlap" in "".join(
            traceback.format_exception(caught.value)
        )
        monkeypatch.setattr("jaxdisc.sklearn._hard_margin._refuse_overlap", lambda *_: None)
    check(estimator)


@pytest.mark.parametrize("model", [MarginClassifier(), search()], ids=["one C", "CV"])
def test_feature_names_are_checked(model):
    check_dataframe_column_names_consistency(type(model).__name__, model)


# Answers


@pytest.mark.parametrize(("C", "fit_intercept"), [(0.01, True), (100, True), (1, False)])
def test_logistic_matches_logistic_regression(C, fit_intercept):
    options = {"C": C, "fit_intercept": fit_intercept, "class_weight": {0: 2.5}}
    ours = MarginClassifier(tol=TIGHT, **options).fit(X, Y, WEIGHT[:120])
    theirs = exact(**options).fit(X, Y, WEIGHT[:120])
    assert_same_planes(ours, theirs)
    for method in ("decision_function", "predict", "predict_proba", "predict_log_proba"):
        assert_close(getattr(ours, method)(X), getattr(theirs, method)(X), 0, 1e-6)


def test_hinge_matches_svc():
    x = np.round(8 * X) / 8  # SVC keeps its kernel in float32, which holds these exactly.
    options = {"C": 0.5, "class_weight": {1: 3}}
    ours = MarginClassifier("hinge", tol=1e-13, **options).fit(x, Y, WEIGHT[:120])
    theirs = SVC(kernel="linear", tol=1e-10, **options).fit(x, Y, WEIGHT[:120])
    assert_same_planes(ours, theirs)


def test_support_holds_the_support_points_of_svc():
    x, (wine, kind) = np.round(8 * X) / 8, load_wine(return_X_y=True)

    def of_svc(x, y, C):
        return np.sort(SVC(kernel="linear", C=C, tol=1e-10).fit(x, y).support_)

    model = MarginClassifier("hinge").fit(x, Y)
    assert_close(model.support_, of_svc(x, Y, 1.0))
    tuned = search(loss="hinge", Cs=[0.1, 0.3, 1]).fit(x, Y)
    assert_close(tuned.support_, of_svc(x, Y, tuned.C_))
    assert_close(MaxMarginClassifier().fit(*APART).support_, of_svc(*APART, 1e6))
    wine = np.round(8 * StandardScaler().fit_transform(wine)) / 8
    each = np.concatenate([of_svc(wine, kind == k, 1.0) for k in range(3)])
    assert_close(model.fit(wine, kind).support_, np.unique(each))
    assert not hasattr(model.set_params(loss="logistic").fit(x, Y), "support_")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_features_and_rare_positives_give_the_right_direction(dtype):
    y = np.arange(20_000) < 1000
    x = (1e-4 * (normal(0, 20_000, 40) + np.outer(y, np.arange(40) == 0))).astype(dtype)
    w = logistic_optimum(x, y, C=1.0)[0]
    assert np.linalg.norm(MarginClassifier().fit(x, y).coef_[0] - w) <= 1e-2 * np.linalg.norm(w)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge"])
@pytest.mark.parametrize("per_second", [1e6, 1e9], ids=["µs", "ns"])
def test_a_column_of_timestamps_takes_the_usual_steps(loss, per_second):
    for seed in range(5):
        (x, y), when = overlapping(500, 5, seed=seed), np.random.default_rng(seed).random(500)
        y = np.where(when > 0.9, 1, y)
        # In seconds the penalty on this column is already far below the tolerance.
        plain = MarginClassifier(loss).fit(np.c_[x, 3e7 * when], y)
        model = MarginClassifier(loss).fit(np.c_[x, per_second * (1.36e9 + 3e7 * when)], y)
        assert_close(model.coef_ * np.r_[np.ones(5), per_second][None], plain.coef_, 1e-3)
        # That column's sum must cancel to twice the digits, which may take as many steps again.
        assert model.n_iter_ <= 2 * plain.n_iter_ + 5


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "smooth_hinge"])
@pytest.mark.parametrize("weight", [1e-8, 1e-12])
def test_weights_that_nearly_remove_a_class(loss, weight):
    for seed in range(5):
        x, y = overlapping(100, 4, seed=seed)
        model = MarginClassifier(loss, class_weight={1: weight}).fit(x, y)
        assert_close(plane(model), (np.zeros(4), -1.0), 0, 100 * weight)


def test_squared_hinge_matches_linear_svc_where_no_intercept_is_penalised():
    ours = MarginClassifier("squared_hinge", fit_intercept=False, tol=TIGHT).fit(X, Y)
    theirs = LinearSVC(fit_intercept=False, dual=True, tol=1e-10, max_iter=10**6).fit(X, Y)
    assert_close(ours.coef_, theirs.coef_, 0, 1e-6)
    assert ours.intercept_.tolist() == [0]


def test_the_intercept_is_not_penalised():
    model = MarginClassifier("hinge").fit([[99], [101]], [-1, 1])
    assert_close(plane(model), ([1.0], -100.0), 1e-4)


def test_with_other_losses_many_classes_are_each_against_the_rest():
    options = {"fit_intercept": False, "tol": TIGHT}
    model = MarginClassifier("squared_hinge", **options).fit(*IRIS)
    assert_close(model.coef_, LinearSVC(dual=False, **options).fit(*IRIS).coef_, 0, 1e-5)
    assert model.gap_.shape == model.objective_.shape == (3,)


@pytest.mark.parametrize("tol", [None, 1e-2])
def test_the_gap_bounds_the_distance_from_the_optimum(tol):
    x, y = load_breast_cancer(return_X_y=True)
    model = MarginClassifier(tol=tol).fit(x, y)
    least = objective64(logistic_optimum(x, y, C=1.0), x, y)
    assert_close(model.objective_, [objective64(plane(model), x, y)], 1e-12)
    assert model.objective_ - least <= model.gap_ <= (tol or 1e-8) * model.objective_


def test_wide_data():
    x, y = map(f64, overlapping(30, 300))
    model = MarginClassifier(tol=TIGHT).fit(x, y)
    assert_close(plane(model), logistic_optimum(x, y, C=1.0), 0, 1e-6)


def test_probabilities_stay_finite_far_from_the_planes():
    for x, y in [(X, Y), IRIS]:
        model, far = MarginClassifier().fit(x, y), 1e12 * f64(normal(1, 50, x.shape[1]))
        assert np.isfinite(model.predict_log_proba(far)).all()
        assert_close(model.predict_proba(far).sum(axis=1), np.ones(50), 1e-12)


@pytest.mark.parametrize("kind", [MarginClassifier, MarginClassifierCV])
def test_only_the_logistic_loss_has_probabilities(kind):
    for method in ("predict_proba", "predict_log_proba"):
        assert hasattr(kind(loss=jd.losses.logistic), method)
        assert not hasattr(kind(loss="hinge"), method)
        assert not hasattr(MaxMarginClassifier(), method)


# Weights


def test_balanced_counts_weights_and_not_rows():
    weight = np.where(Y == 1, 7.0, 1.0) * WEIGHT[:120]
    model = MarginClassifier(class_weight="balanced", tol=TIGHT).fit(X, Y, weight)
    totals = np.where(Y == 1, weight[Y == 1].sum(), weight[Y == 0].sum())
    expected = logistic_optimum(X, Y, C=1.0, weight=weight * weight.sum() / (2 * totals))
    assert_close(plane(model), expected, 0, 1e-6)


@each_estimator
def test_a_weight_of_zero_removes_its_row(model):
    (x, y), kept = APART, WEIGHT[:120] > 1
    model = clone(model).set_params(tol=1e-13)
    spoilt = np.where(kept[:, None], x, 1e30), np.where(kept, y, np.arange(120) % 3)
    weighted, removed = clone(model).fit(*spoilt, kept), model.fit(x[kept], y[kept])
    assert_same_planes(weighted, removed, 1e-5)
    assert weighted.classes_.tolist() == [0, 1]
    assert_close(getattr(weighted, "scores_", 0), getattr(removed, "scores_", 0))


def test_a_class_weight_of_zero_removes_its_class():
    x, y = IRIS
    model = MarginClassifier(class_weight={1: 0}, tol=TIGHT).fit(x, y)
    assert model.classes_.tolist() == [0, 2]
    assert_same_planes(model, exact().fit(x[y != 1], y[y != 1]))


def test_class_weight_may_name_a_class_that_a_fold_lacks():
    model = MarginClassifier(class_weight={0: 2, 1: 1, 2: 5}, tol=TIGHT).fit(X, Y)
    assert_same_planes(model, exact(class_weight={0: 2}).fit(X, Y))


# Cross-validation


def test_cv_matches_logistic_regression_cv():
    ours = search(scoring="neg_log_loss", tol=TIGHT).fit(X, Y, WEIGHT[:120])
    theirs = LogisticRegressionCV(
        Cs=CS,
        cv=3,
        scoring="neg_log_loss",
        solver="newton-cholesky",
        tol=1e-12,
        l1_ratios=(0,),
        use_legacy_attributes=False,
    ).fit(X, Y, WEIGHT[:120])
    assert ours.C_ == theirs.C_ and ours.Cs_.tolist() == CS
    assert_close(ours.scores_, theirs.scores_[:, 0], 1e-6)
    assert_close(ours.coefs_paths_, theirs.coefs_paths_[:, 0], 0, 1e-6)
    assert_same_planes(ours, theirs)
    assert_close(ours.score(X, Y), theirs.score(X, Y), 1e-6)


@pytest.mark.parametrize("scoring", [None, "f1_macro", lambda model, x, y: -abs(model.C - 2)])
def test_cv_matches_a_grid_search_with_groups_and_balancing(scoring):
    (x, y), groups = IRIS, WEIGHT
    options = {"class_weight": "balanced", "tol": TIGHT}
    ours = search(cv=GroupKFold(3), scoring=scoring, **options).fit(x, y, groups=groups)
    grid = GridSearchCV(MarginClassifier(**options), {"C": CS}, cv=GroupKFold(3), scoring=scoring)
    grid.fit(x, y, groups=groups)
    assert_close(ours.scores_, [grid.cv_results_[f"split{i}_test_score"] for i in range(3)])
    assert grid.best_params_ == {"C": ours.C_}
    assert_same_planes(ours, grid.best_estimator_, 1e-5)


def test_the_best_C_is_refitted_on_all_rows():
    model = search(cv=4, tol=TIGHT).fit(X, Y)
    assert_same_planes(model, exact(model.C_).fit(X, Y))
    assert 0 <= model.gap_ <= TIGHT * model.objective_


def test_without_refit_the_best_planes_of_the_folds_are_averaged():
    model = search(cv=KFold(4), refit=False, tol=TIGHT).fit(X, Y)
    best = [
        max(
            (exact(C).fit(X[train], Y[train]) for C in CS),
            key=lambda fitted: fitted.score(X[test], Y[test]),  # noqa: B023
        )
        for train, test in KFold(4).split(X)
    ]
    assert_close(model.C_, np.mean([fitted.C for fitted in best]))
    assert_close(model.coef_, np.mean([fitted.coef_ for fitted in best], axis=0), 0, 1e-6)
    assert np.isnan(model.gap_).all()


def test_a_fold_never_predicts_a_class_that_it_lacks():
    x, y = IRIS  # It is sorted, so each of three folds holds out a whole class.
    model = search(cv=KFold(3)).fit(x, y)
    assert (model.scores_ == 0).all() and np.isfinite(model.coefs_paths_).all()
    assert np.isfinite(search(cv=KFold(3), scoring="neg_log_loss").fit(x, y).scores_).all()


def test_a_fold_of_one_class_predicts_it_and_is_left_out_of_an_average():
    rows = np.arange(120)
    splits = [(rows[Y == 1], rows), (rows[Y == 0], rows), (rows, rows), (rows, rows)]
    model = search(cv=splits, refit=False, tol=TIGHT).fit(X, Y)
    assert_close(model.scores_[:2], np.repeat([[Y.mean()], [1 - Y.mean()]], 3, axis=1))
    assert_same_planes(model, exact(CS[model.scores_[2].argmax()]).fit(X, Y))


def test_folds_may_repeat_rows_be_masks_or_hold_out_one_class():
    train, test = np.repeat(np.arange(60), WEIGHT[:60]), (np.arange(120) >= 60) & (Y == 1)
    model = search(cv=[(train, test)] * 3, scoring="neg_log_loss", tol=TIGHT).fit(X, Y)
    chances = exact().fit(X[train], Y[train]).predict_proba(X[test])
    assert_close(model.scores_[0, 1], -log_loss(Y[test], chances, labels=[0, 1]), 1e-6)


def test_a_score_of_nan_is_never_the_best():
    def scoring(model, x, y):
        return np.nan if (x == X[0]).all(axis=1).any() or model.C < 1 else -model.C

    assert search(scoring=scoring).fit(X, Y).C_ == 1
    with pytest.raises(ValueError, match="NaN on every fold"):
        search(scoring=lambda *_: np.nan).fit(X, Y)


# The hard margin


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_bounds_hold_the_largest_margin(fit_intercept):
    x, y = map(f64, separable(120, 5, gap=0.5))
    model = MaxMarginClassifier(fit_intercept=fit_intercept).fit(x, y)
    assert_close(model.margin_, [margin64(plane(model), x, y)], 1e-12)
    assert_close(model.margin_bounds_, np.full((1, 2), largest_margin(x, y, fit_intercept)), 2e-8)
    assert model.margin_ == model.margin_bounds_[0, 0] <= model.margin_bounds_[0, 1]
    assert_close(np.abs(model.decision_function(x)).min(), 1.0, 1e-9)


def test_the_hard_margin_of_many_classes():
    x, y = load_wine(return_X_y=True)
    model = MaxMarginClassifier().fit(x, y)
    assert_close(model.margin_, [largest_margin(x, y == k) for k in range(3)], 2e-8)
    assert model.score(x, y) == 1


def test_classes_one_float32_step_apart_do_not_overlap():
    model = MaxMarginClassifier().fit(f32([[0], [2**24 - 1], [2**24], [2**25]]), [0, 0, 1, 1])
    assert_close(model.margin_, [0.5], 1e-8)


def test_overlap_is_an_error_that_names_the_classes():
    with pytest.raises(ValueError, match="overlap.*'a' from class 'b'; use MarginClassifier"):
        MaxMarginClassifier().fit([[0], [1], [2]], list("aba"))
    with pytest.raises(ValueError, match="overlap.* separates class 'b' from the rest"):
        MaxMarginClassifier().fit([[0], [1], [2]], list("abc"))
    with pytest.raises(ValueError, match="overlap.*origin.*fit_intercept=True"):
        MaxMarginClassifier(fit_intercept=False).fit([[1], [2]], [0, 1])


def test_an_undecided_fit_warns_and_claims_no_overlap():
    with pytest.warns(ConvergenceWarning, match="could not decide.*max_iter") as caught:
        model = MaxMarginClassifier(max_iter=1).fit(*load_breast_cancer(return_X_y=True))
    assert "overlap" not in str(caught[0].message)
    assert model.margin_ <= 0 < model.margin_bounds_[0, 1]


# Precision and short endings


@each_estimator
@pytest.mark.parametrize(
    ("options", "advice"), [({"max_iter": 2}, "raise max_iter from 2"), ({"tol": 0}, "raise tol")]
)
def test_a_short_ending_gives_only_the_warning_of_scikit_learn(model, options, advice):
    with pytest.warns(ConvergenceWarning, match=advice) as caught:
        model = clone(model).set_params(**options).fit(*APART)
    assert [(w.category, w.filename) for w in caught] == [(ConvergenceWarning, __file__)]
    assert np.isfinite(model.coef_).all()


@pytest.mark.parametrize("convert", [np.array, list, pd.DataFrame, f64])
def test_a_spread_that_float32_would_lose_is_kept(convert):
    model = MarginClassifier(tol=1e-10).fit(convert([[10**9 - 1], [10**9 + 1]]), [0, 1])
    assert_close(model.coef_, [[0.6748316]], 1e-4)
    assert model.predict(convert([[10**9 - 1], [10**9 + 1]])).tolist() == [0, 1]


def test_fits_in_threads_change_no_setting():
    before = dict(jax.config.values)

    def fit(C):
        model = MarginClassifier(C=C, tol=TIGHT).fit(X, Y)
        return model, jax.dtypes.canonicalize_dtype(float)

    with ThreadPoolExecutor(3) as pool:
        for C, (model, dtype) in zip(3 * CS, pool.map(fit, 3 * CS), strict=True):
            assert dtype == jax.dtypes.canonicalize_dtype(float) == np.float32
            assert_same_planes(model, exact(C).fit(X, Y))
    assert dict(jax.config.values) == before


@pytest.fixture
def dtypes(monkeypatch):
    """The dtype of x in each call of the solver."""
    seen, minimise = [], jd._solve.minimise

    def spy(options, x, *arrays):
        seen.append(x.dtype.name)
        return minimise(options, x, *arrays)

    monkeypatch.setattr("jaxdisc._solve.minimise", spy)
    return seen


@pytest.mark.parametrize(
    ("shape", "offset", "options", "tol"),
    [
        (LARGE, 0, {}, 1e-4),
        (LARGE, 1e7, {}, 1e-4),
        (LARGE, 0, {"C": 1e-50}, 1e-4),
        (LARGE, 0, {"tol": 1e-9}, 1e-9),
        ((100, 5), 0, {}, 1e-8),
    ],
    ids=["enough", "far from the origin", "C out of range", "tight", "small"],
)
def test_float32_data_takes_one_solve_and_no_wider_copy(shape, offset, options, tol, dtypes):
    x, y = overlapping(*shape)
    x = f32(4 * x + offset)
    model = MarginClassifier(**options).fit(x, y)
    assert dtypes == ["float32"] and model.coef_.dtype == np.float64
    centred, C = f64(x) - offset, model.C
    least = objective64(logistic_optimum(centred, y, C=C), centred, y, C=C)
    assert objective64(plane(model), x, y, C=C) <= (1 + tol) * least
    assert_close(
        model.decision_function(np.tile(x, (3, 1))),
        np.tile(f64(x) @ model.coef_[0] + model.intercept_, 3),
        0,
        1e-7,
    )


@pytest.mark.parametrize("offset", [0, 1e7])
def test_l1_takes_one_solve_of_float32_data(offset, dtypes):
    x, y = overlapping(*LARGE)
    model = MarginClassifier(l1_ratio=0.5).fit(f32(4 * x + offset), y)
    assert dtypes == ["float32"] and model.gap_ <= 1e-4 * model.objective_


# Running at once


@each_estimator
def test_no_shape_compiles_anything(model):
    with compilations() as events:
        for rows in (60, 90, 120):
            clone(model).fit(*(a[:rows] for a in APART)).predict(APART[0])
    assert events == []


def test_feature_elimination_matches_scikit_learn():
    x, y = load_breast_cancer(return_X_y=True)
    ours, theirs = (RFE(m, n_features_to_select=5).fit(x, y) for m in (MarginClassifier(), exact()))
    assert ours.ranking_.tolist() == theirs.ranking_.tolist()


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_folds_may_run_in_parallel(backend):
    with joblib.parallel_config(backend):
        scores = cross_val_score(MarginClassifier(), X, Y, n_jobs=2, scoring="neg_log_loss")
    assert_close(scores, cross_val_score(exact(), X, Y, scoring="neg_log_loss"), 1e-4)


def test_a_loss_of_ones_own_is_compiled_in_float64():
    own = dataclasses.replace(jd.losses.logistic, name="mine")
    assert_same_planes(MarginClassifier(own, tol=TIGHT).fit(X, Y), exact().fit(X, Y))


# Containers and scikit-learn's tools


@each_estimator
def test_frames_and_strings_in_a_pipeline_in_a_grid_search(model):
    x, y = separable(120, 5, gap=1.0)
    frame = pd.DataFrame(x, columns=list("abcde"))
    labels = pd.Series(np.where(y, "yes", "no"), dtype="category")
    pipeline = make_pipeline(StandardScaler(), model).set_output(transform="pandas")
    grid = GridSearchCV(pipeline, {f"{pipeline.steps[1][0]}__tol": [1e-4, 1e-6]}, cv=2)
    fitted = grid.fit(frame, labels).best_estimator_[1]
    assert fitted.feature_names_in_.tolist() == list("abcde")
    assert grid.predict(frame).tolist() == labels.tolist()
    with pytest.raises(ValueError, match="feature names"):
        fitted.predict(frame.iloc[:, ::-1])


@each_estimator
def test_a_fitted_model_pickles_as_numpy(model):
    model = clone(model).fit(*APART)
    saved = pickle.dumps(model)
    assert b"jax." not in saved and b"jaxlib" not in saved and isinstance(model.n_iter_, int)
    assert_same_planes(pickle.loads(saved), model, 0)


def test_a_loss_object_survives_clone_and_pickle():
    model = MarginClassifier(jd.losses.hinge)
    assert clone(model).loss is pickle.loads(pickle.dumps(model)).loss is jd.losses.hinge
    assert_same_planes(model.fit(X, Y), MarginClassifier("hinge").fit(X, Y), 0)
    own = jd.losses.Loss("hinge", np.negative, conjugate=np.positive)
    assert pickle.loads(pickle.dumps(MarginClassifier(own))).loss == own


@each_estimator
def test_bfloat16_arrays(model):
    x = jax.numpy.asarray(APART[0], jax.numpy.bfloat16)
    model, expected = clone(model).fit(x, APART[1]), clone(model).fit(f32(x), APART[1])
    assert_close(model.decision_function(x), expected.decision_function(f32(x)), 0)


@each_estimator
def test_torch_tensors(model):
    torch = pytest.importorskip("torch")
    x, y, weight = (torch.tensor(a).bfloat16() for a in (*APART, WEIGHT[:120]))
    expected = clone(model).fit(x.float().numpy(), APART[1], WEIGHT[:120])
    model = clone(model).fit(x.requires_grad_(), y, weight)
    assert_same_planes(model, expected, 0)
    assert model.score(x, y, weight) == 1
    with pytest.raises(TypeError, match="sparse; densify"):
        model.fit(x.to_sparse(), y)


# Errors


@each_estimator
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": sparse.csr_array(X * np.nan)}, ValueError, "X contains NaN"),
        ({"y": np.full(120, "a")}, ValueError, "only one class, 'a'"),
        ({"sample_weight": Y}, ValueError, "only one class among the rows of nonzero weight, 1"),
        ({"sample_weight": 0}, ValueError, "weight is zero"),
        ({"sample_weight": -np.arange(120)}, ValueError, "negative, but row 1 has -1"),
        ({"sample_weight": np.full(120, np.nan)}, ValueError, "sample_weight contains NaN"),
        ({"sample_weight": [1, 2]}, ValueError, r"shape \(2,\), but X has 120 rows"),
    ],
)
def test_bad_data(model, change, error, message):
    with pytest.raises(error, match=message):
        clone(model).fit(**{"X": X, "y": Y, **change})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MarginClassifier("log_loss"), "loss must be one of 'hinge', .* but is 'log_loss'"),
        (MarginClassifier("ramp"), "loss must be"),
        (MarginClassifier(jd.losses.ramp), "loss must be"),
        (MarginClassifier(C=0), "C must be a positive number or inf, but is 0$"),
        (MarginClassifier(C="1"), "C must be"),
        (MarginClassifier(C=np.ones(2)), "C must be"),
        (MarginClassifier(C=np.nan), "C must be"),
        (MarginClassifier("hinge", C=np.inf), "hard margin use MaxMarginClassifier"),
        (search(loss="exponential", Cs=[1, np.inf]), "pass a finite C, or use jaxdisc.fit"),
        (MarginClassifier(l1_ratio=1.5), "l1_ratio must be None or one number from 0 to 1"),
        (search(l1_ratio=[0.5, 1]), "l1_ratio must be None or one number"),
        (MarginClassifier("hinge", l1_ratio=1), "l1_ratio needs a smooth loss"),
        (MarginClassifier(C=1e308), "beyond the range of float64"),
        (MarginClassifier(fit_intercept="no"), "fit_intercept must be True or False"),
        (MarginClassifier(warm_start=1), "warm_start must be True or False"),
        (MarginClassifier(class_weight="even"), "class_weight must be None, 'balanced' or a dict"),
        (MarginClassifier(class_weight={"1": 2}), r"class_weight names \['1'\]"),
        (MarginClassifier(class_weight={1: -2}), "class_weight must be finite and not negative"),
        (MaxMarginClassifier(tol=-1), "tol must be"),
        (MaxMarginClassifier(max_iter=1.5), "max_iter must be"),
        (search(Cs=0), "Cs must be a count"),
        (search(Cs=[]), "Cs must be a count"),
        (search(Cs=[1, -1]), "each of Cs must be a positive"),
        (search(refit="yes"), "refit must be"),
        (search(scoring="best"), "'scoring' parameter"),
        (search(scoring=["accuracy", "f1"]), "one scorer"),
        (search(cv=[]), "no fold"),
        (search(cv=[(Y > 1, Y < 2)]), "fold 0 of cv has no row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y)


def test_bad_groups():
    with pytest.raises(ValueError, match="would ignore groups.*GroupKFold"):
        search().fit(X, Y, groups=WEIGHT[:120])
    with pytest.raises(ValueError, match=r"groups has shape \(150,\)"):
        search(cv=GroupKFold(3)).fit(X, Y, groups=WEIGHT)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ImportError, match="needs scikit-learn.*extra 'sklearn'"):
        runpy.run_path(jaxdisc.sklearn.__file__)
