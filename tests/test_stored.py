"""What users stored with an earlier release still opens. `stored/write.py` made the samples."""

import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import jaxdisc as jd

from closed_forms64 import leace64
from helpers import assert_close, assert_same, logistic_optimum, margin64

FOLDER = Path(__file__).parent / "stored/version_1"
with np.load(FOLDER / "expected.npz") as file:
    EXPECTED = dict(file)
X, Y = EXPECTED["x"], EXPECTED["y"]

# scikit-learn warns of any pickle from another of its versions.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def stored(name):
    """Return the values that were recorded under a name, by the rest of their keys."""
    return {k.removeprefix(name): v for k, v in EXPECTED.items() if k.startswith(f"{name}.")}


def test_a_saved_plane():
    with np.load(FOLDER / "plane.npz") as file:
        assert_close(jd.Hyperplane(**file), logistic_optimum(X, Y, C=1.0), 1e-2)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("solution", "Solution"),
        ("bounds", "MarginBounds"),
        ("overlap", "MarginBounds"),
        ("fit", "Fit"),
        ("search_state", "SearchState"),
        ("search_info", "SearchInfo"),
    ],
)
def test_a_record_keeps_every_field(name, kind):
    record = load(name)
    leaves = {jax.tree_util.keystr(path): a for path, a in jax.tree.leaves_with_path(record)}
    assert repr(record).startswith(kind) and leaves.keys() == stored(name).keys()
    assert_same(leaves, stored(name))


def test_statuses_and_verdicts_keep_their_meaning():
    assert load("solution").status == load("fit").status == jd.Status.CONVERGED
    assert load("bounds").verdict == jd.Verdict.SEPARABLE
    assert load("overlap").verdict == jd.Verdict.NOT_SEPARABLE
    assert load("bounds").separable and not load("overlap").separable


def test_a_search_goes_on_from_a_stored_state():
    search = jd.search(optax.adam(0.1))
    fresh, _ = search.step(search.init(([0.0, 0.0], 0.0)), X, Y)
    assert_close(search.step(load("search_state"), X, Y)[0].plane, search.step(fresh, X, Y)[0][0])


@pytest.mark.parametrize("again", [False, True], ids=["as stored", "pickled again"])
@pytest.mark.parametrize(
    "name", ["logistic", "hinge", "three_classes", "cross_validated", "max_margin"]
)
def test_an_estimator_prints_clones_and_predicts_as_it_did(name, again):
    model, outputs = load(name), stored(name)
    model = pickle.loads(pickle.dumps(model)) if again else model
    x = outputs.pop(".x")
    assert repr(clone(model)) == repr(model)
    np.testing.assert_array_equal(model.predict(x), outputs.pop(".predict"))
    for method, expected in outputs.items():
        assert_close(getattr(model, method[1:])(x), expected, 1e-12)


def test_a_refit_turns_planes_against_the_rest_into_a_softmax():
    model, (x, y) = load("three_classes"), load_iris(return_X_y=True)
    assert model.get_params()["l1_ratio"] is None
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    model.set_params(warm_start=True, tol=1e-14).fit(x, y)
    assert_close(model.predict_proba(x), peer.predict_proba(x), 0, 1e-6)


def test_one_vs_rest_gives_what_three_classes_did():
    outputs = stored("three_classes")
    model = OneVsRestClassifier(clone(load("three_classes"))).fit(*load_iris(return_X_y=True))
    assert_close(model.predict_proba(outputs[".x"]), outputs[".predict_proba"], 0, 1e-4)


@pytest.mark.parametrize("name", ["three_classes", "lasso", "three_classes_cross_validated"])
def test_a_softmax_or_an_l1_estimator_predicts_as_it_did(name):
    folder = FOLDER.with_name("version_2")
    model = pickle.loads((folder / f"{name}.pickle").read_bytes())
    assert repr(clone(model)) == repr(model)
    with np.load(folder / "expected.npz") as file:
        assert_close(model.predict_proba(file[f"{name}.x"]), file[f"{name}.predict_proba"], 1e-12)


def test_an_eraser_and_its_exported_program():
    folder = FOLDER.with_name("version_3")
    eraser = pickle.loads((folder / "eraser.pickle").read_bytes())
    erase = jax.export.deserialize(bytearray((folder / "erase.export").read_bytes()))
    with jax.default_device(jax.devices("cpu")[0]):
        for erased in jd.erase(eraser, X), erase.call(eraser, X):
            assert_close(erased, leace64(X, Y, X), atol=1e-5)


@pytest.mark.parametrize("name", ["fisher", "factors"])
def test_a_discriminant_or_an_estimator_with_factors_predicts_as_it_did(name):
    folder = FOLDER.with_name("version_4")
    model = pickle.loads((folder / f"{name}.pickle").read_bytes())
    assert repr(clone(model)) == repr(model)
    with np.load(folder / "expected.npz") as file:
        for method in ["predict_proba"] + ["transform"] * (name == "fisher"):
            assert_close(getattr(model, method)(file[f"{name}.x"]), file[f"{name}.{method}"], 1e-12)


def test_an_analysis_and_its_exported_program():
    folder, y = FOLDER.with_name("version_4"), np.arange(6, dtype=np.int32) // 2
    expected = LinearDiscriminantAnalysis("lsqr", 0.1).fit(X, y).predict_proba(X)
    lda = jax.export.deserialize(bytearray((folder / "lda.export").read_bytes()))
    with jax.default_device(jax.devices("cpu")[0]):
        for analysis in pickle.loads((folder / "lda.pickle").read_bytes()), lda.call(X, y):
            assert isinstance(analysis, jd.LDA)
            assert_close(jd.probabilities(analysis.plane, X), expected, atol=1e-5)


def test_losses():
    assert load("built_in_loss") is jd.losses.squared_hinge
    own = jd.losses.Loss("mine", optax.l2_loss, convex=True, smooth=True, dual_limit=2.0)
    assert load("own_loss") == own and load("own_loss")([3.0]) == 4.5


def test_exported_programs_run():
    margin, solve = (
        jax.export.deserialize(bytearray((FOLDER / f"{name}.export").read_bytes()))
        for name in ("margin", "solve")
    )
    with jax.default_device(jax.devices("cpu")[0]):
        result = solve.call(X, Y > 0)
        assert isinstance(result, jd.Solution) and result.status == jd.Status.CONVERGED
        assert_close(result.plane, logistic_optimum(X, Y, C=1.0), 1e-2)
        assert_close(margin.call(result.plane, X, Y > 0), margin64(result.plane, X, Y))
