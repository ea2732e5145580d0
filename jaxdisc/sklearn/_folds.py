"""The folds of a cross-validation, and the choice among their scores."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import check_cv

from jaxdisc.sklearn._data import TrainingSet


class Fold(NamedTuple):
    """The `[n]` weights to train with, and the indices of the rows to score."""

    weight: np.ndarray
    test: np.ndarray


def as_folds(cv: Any, sample: TrainingSet, /, groups: Any = None, **metadata: Any) -> list[Fold]:
    """Return the folds of `cv` as if rows of weight 0 were not there. It gets the metadata."""
    splitter, n = check_cv(cv, sample.y, classifier=True), len(sample.y)
    if groups is not None and np.shape(groups)[:1] != (n,):
        raise ValueError(f"groups has shape {np.shape(groups)}, but X has {n} rows")
    if cv is None or isinstance(cv, Integral):
        if groups is not None:
            raise ValueError(f"cv={cv!r} would ignore groups; pass a splitter such as GroupKFold()")
        rows = np.flatnonzero(sample.weight)
        splits = splitter.split(rows, sample.y[rows])
    else:  # The caller's splitter may know the rows by their place, so it sees all of them.
        rows, splits = np.arange(n), splitter.split(sample.x, sample.y, groups, **metadata)

    folds = []
    for number, (train, test) in enumerate(splits):
        weight, test = np.bincount(rows[train], minlength=n) * sample.weight, rows[test]
        if not weight.any():
            raise ValueError(f"fold {number} of cv has no row of nonzero weight to train on")
        if sample.weight[test].any():
            folds.append(Fold(sample.with_class_weight(weight), test[sample.weight[test] > 0]))
    if not folds:
        raise ValueError("cv gives no fold with a row of nonzero weight to score")
    return folds


def ranked(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the folds that have any score, and their `[folds, Cs]` scores with NaN as the worst.

    A score such as ROC AUC is NaN for every C on a fold that holds out only one class.
    """
    (folds,) = np.nonzero(~np.isnan(scores).all(axis=1))
    if not len(folds):
        raise ValueError("scoring is NaN on every fold, so no C can be chosen; change it or cv")
    return folds, np.where(np.isnan(scores), -np.inf, scores)[folds]
