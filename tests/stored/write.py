"""Write a sample of everything that users can store: `python tests/stored/write.py FOLDER`.

Run it when a format changes, into a new folder, and delete the samples whose format is as before.
`test_stored.py` opens the folders of all earlier versions, so those never change.
"""

import functools
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from sklearn.datasets import load_iris

import jaxdisc as jd
from jaxdisc.sklearn import (
    FisherClassifier,
    MarginClassifier,
    MarginClassifierCV,
    MaxMarginClassifier,
)

X = np.float32([[0, 1], [1, 2], [2, 0.5], [3, 3], [4, 1], [5, 2.5]])
Y = np.array([0, 0, 0, 1, 1, 1])


def estimators():
    x, y = load_iris(return_X_y=True)
    return {
        "logistic": (MarginClassifier().fit(X, Y), X),
        "hinge": (MarginClassifier(jd.losses.hinge, C=10).fit(X, np.where(Y, "yes", "no")), X),
        "three_classes": (MarginClassifier().fit(x, y), x[::10]),
        "cross_validated": (MarginClassifierCV(Cs=[0.1, 10], cv=3).fit(X, Y), X),
        "three_classes_cross_validated": (MarginClassifierCV(Cs=2, cv=2).fit(x, y), x[::10]),
        "lasso": (MarginClassifier(l1_ratio=1.0).fit(X, Y), X),
        "factors": (MarginClassifier(penalty_factor=[1, 0]).fit(X, Y), X),
        "fisher": (FisherClassifier(0.1).fit(x, y), x[::10]),
        "max_margin": (MaxMarginClassifier().fit(X, Y), X),
    }


def records():
    search = jd.search(optax.adam(0.1))
    state, info = search.step(search.init(([0.0, 0.0], 0.0)), X, Y)
    return {
        "solution": jd.solve(X, Y),
        "bounds": jd.max_margin(X, Y),
        "overlap": jd.separability(X[:, :1], [0, 1, 0, 1, 0, 1]),
        "fit": jd.fit(X, Y, C=1.0, max_steps=30, history=True),
        "search_state": state,
        "search_info": info,
        "eraser": jd.eraser(X, Y),
        "lda": jd.lda(X, [0, 0, 1, 1, 2, 2], shrinkage=0.1),
    }


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    expected, objects = {"x": X, "y": Y}, records()
    for name, record in objects.items():
        for path, leaf in jax.tree.leaves_with_path(record):
            expected[name + jax.tree_util.keystr(path)] = leaf
    for name, (model, x) in estimators().items():
        objects[name], expected[f"{name}.x"] = model, x
        for method in ("decision_function", "predict", "predict_proba", "transform"):
            if hasattr(model, method):
                expected[f"{name}.{method}"] = getattr(model, method)(x)
    # The functions of a user's loss travel by name, so these come from an importable module.
    objects["own_loss"] = jd.losses.Loss("mine", optax.l2_loss, True, True, True, None, 2.0, None)
    objects["built_in_loss"] = jd.losses.squared_hinge
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    np.savez(folder / "expected.npz", **expected)
    plane = objects["solution"].plane
    np.savez(folder / "plane.npz", **plane._asdict())
    programs = {"margin": (jd.margin, plane, X, Y > 0), "solve": (jd.solve, X, Y > 0)}
    programs["erase"] = jd.erase, objects["eraser"], X
    programs["lda"] = (
        functools.partial(jd.lda, n_classes=3, shrinkage=0.1),
        X,
        np.int32(np.arange(6) // 2),
    )
    for name, (function, *arguments) in programs.items():
        exported = jax.export.export(jax.jit(function))(*arguments)
        (folder / f"{name}.export").write_bytes(exported.serialize())


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Exports would hold file paths.
    write(Path(sys.argv[1]))
