"""The estimators on sparse X, from warm starts, and on the host."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO, BCSR
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from jaxdisc._runtime import convert
from jaxdisc.sklearn import MarginClassifier, MarginClassifierCV, MaxMarginClassifier
from jaxdisc.sklearn._data import TrainingSet

from helpers import assert_close, coins, compilations, f32, f64, logistic_optimum, normal

TOL = 1e-8
X = f64(normal(0, 90, 120) * coins(1, 90, 120, p=0.1))
Y = X @ normal(2, 120) + normal(3, 90) > 0


@pytest.fixture(autouse=True)
def stays_sparse(monkeypatch):
    monkeypatch.setattr(convert, "SMALL_MATRIX", 0)


def assert_optimal(model, x, y, C=1.0):
    """`TOL` proves w to 1e-4 of its length."""
    w, b = logistic_optimum(x, y, C=C)
    assert np.linalg.norm(model.coef_[0] - w) <= 1e-4 * np.linalg.norm(w)
    assert_close(model.intercept_[0], b, atol=1e-4)


@pytest.mark.parametrize(
    "form",
    [
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.lil_array,
        lambda x: BCSR.from_scipy_sparse(sparse.csr_array(f32(x))),
        lambda x: BCOO(jax.device_put((f32(x[x != 0]), np.int32(np.argwhere(x)))), shape=x.shape),
    ],
)
def test_sparse_x_is_fitted_and_scored_without_compiling(form):
    x = form(X)
    with compilations() as compiled:
        model = MarginClassifier(tol=TOL).fit(x, Y)
        scores = model.decision_function(x)
    assert not compiled and type(scores) is np.ndarray
    assert_optimal(model, X, Y)
    assert_close(scores, X @ model.coef_[0] + model.intercept_[0], 1e-12)
    assert model.score(x, Y) == np.mean((scores > 0) == Y)


@pytest.mark.parametrize("kind", [MarginClassifier, MaxMarginClassifier])
def test_the_default_tolerance_is_looser_only_where_no_hessian_is_factored(kind):
    for x, tol in [(sparse.csr_array(X), 1e-4), (X, 1e-8)]:
        np.testing.assert_array_equal(kind().fit(x, Y).coef_, kind(tol=tol).fit(x, Y).coef_)


def test_a_sparse_softmax_matches_logistic_regression():
    x, y = sparse.csr_array(X), np.argmax(X @ normal(4, 120, 4), axis=1)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    model = MarginClassifier(tol=1e-14).fit(x, y)
    assert_close(
        (model.coef_, model.predict_proba(x)), (peer.coef_, peer.predict_proba(X)), 0, 1e-6
    )


@pytest.mark.parametrize(
    ("loss", "form", "highest"),
    [("hinge", sparse.csr_array, 1), ("logistic", sparse.csr_array, 4), ("hinge", np.array, 4)],
)
def test_a_grid_ends_where_the_steps_can_reach(loss, form, highest):
    model = MarginClassifierCV(Cs=3, cv=2, loss=loss).fit(form(X), Y)
    assert_close(model.Cs_, np.logspace(-4, highest, 3))


def test_no_penalty_needs_room_for_a_hessian():
    with pytest.raises(ValueError, match="C=inf needs room for a Hessian"):
        MarginClassifierCV(Cs=[1.0, np.inf]).fit(sparse.eye_array(4000, 3000), np.arange(4000) % 2)


def test_a_default_pipeline_turns_sparse():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"town": rng.integers(50, size=400), "pay": rng.normal(5e4, 1e4, 400)})
    y = normal(0, 50)[frame.town] + (frame.pay - 5e4) / 1e4 + rng.normal(size=400) > 0
    encode = ColumnTransformer([("town", OneHotEncoder(), ["town"])], remainder="passthrough")
    pipeline = make_pipeline(encode, MarginClassifier()).fit(frame, y)
    assert sparse.issparse(x := encode.transform(frame))
    assert_optimal(pipeline[-1], x.toarray(), y)
    assert pipeline.score(frame, y) > 0.8


@pytest.mark.filterwarnings("ignore:.*was deprecated:FutureWarning")
def test_a_path_of_warm_starts_keeps_the_order_of_Cs():
    Cs, x = [10.0, 0.1, 1.0], sparse.csr_array(X)
    model = MarginClassifierCV(Cs=Cs, cv=3, scoring="neg_log_loss", tol=TOL).fit(x, Y)
    for fold, (train, test) in enumerate(StratifiedKFold(3).split(X, Y)):
        for j, C in enumerate(Cs):
            peer = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12)
            chance = peer.fit(X[train], Y[train]).predict_log_proba(X[test])
            expected = np.where(Y[test], chance[:, 1], chance[:, 0]).mean()
            assert_close(model.scores_[fold, j], expected, 1e-4)
    assert_optimal(model, X, Y, model.C_)


def test_a_warm_start_halves_the_steps():
    model = MarginClassifier(C=10, tol=TOL, warm_start=True).fit(sparse.csr_array(X), Y)
    cold = model.n_iter_
    model.set_params(C=10.01).fit(sparse.csr_array(X), Y)
    assert model.n_iter_ <= cold / 2
    assert_optimal(model, X, Y, 10.01)


def test_planes_that_do_not_suit_are_no_start():
    model = MarginClassifier(warm_start=True).fit(X, np.arange(90) % 3)
    for x, y in [(X, Y), (X[:, :50], Y), (X[:, :50], np.where(Y, "a", "b"))]:
        np.testing.assert_array_equal(model.fit(x, y).coef_, clone(model).fit(x, y).coef_)


def test_a_warm_start_drops_an_intercept_that_is_no_longer_wanted():
    model = MarginClassifier(warm_start=True).fit(X, Y).set_params(fit_intercept=False).fit(X, Y)
    assert model.intercept_ == 0
    assert_close(model.coef_[0], logistic_optimum(X, Y, C=1, fit_intercept=False)[0], atol=1e-4)


def test_a_pickle_from_before_warm_start_refits():
    model = pickle.loads((Path(__file__).parent / "stored/version_1/logistic.pickle").read_bytes())
    assert "warm_start" not in vars(model) and model.get_params()["warm_start"] is False
    assert_optimal(model.fit(X, Y), X, Y, model.C)


def test_float64_is_solved_on_the_host_wherever_x_lay(monkeypatch):
    monkeypatch.setattr(
        "jaxdisc.sklearn._data.TrainingSet",
        lambda *a: TrainingSet(*a)._replace(device=jax.devices()[0]),
    )
    with compilations() as compiled:
        assert_optimal(MarginClassifier().fit(X, Y), X, Y)
    assert not compiled
