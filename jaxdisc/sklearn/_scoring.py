"""The scorer of a cross-validation, and the metadata that goes to it and to the splitter."""

import copy
import inspect
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import process_routing

from jaxdisc.sklearn._data import readable

Metadata = dict[str, Any]


def as_scorer(scoring: Any) -> Any:
    """Return the scorer that `scoring` stands for."""
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(
            f"scoring must be None, one scorer's name or a function, but is {scoring!r}"
        )
    if isinstance(scoring, str) and scoring not in get_scorer_names():
        raise ValueError(
            f"the 'scoring' parameter {scoring!r} is not in sklearn.metrics.get_scorer_names()"
        )
    return get_scorer("accuracy" if scoring is None else scoring)


def with_classes(scorer: Any, classes: np.ndarray) -> Any:
    """Return a scorer that knows the classes, so that it can score rows that lack some of them.

    scikit-learn has no public way to add arguments to a scorer. `LogisticRegressionCV` reads the
    same attributes.
    """
    if not hasattr(scorer, "_score_func"):
        return scorer
    accepted, extra = inspect.signature(scorer._score_func).parameters, dict[str, Any]()
    # Here `labels` names the columns of the scores. For predictions it would change an average.
    if "labels" in accepted and scorer._response_method != "predict":
        extra["labels"] = classes
    if "pos_label" in accepted and len(classes) == 2:
        default = accepted["pos_label"].default
        extra["pos_label"] = default if default in classes.tolist() else classes[-1]
    scorer = copy.copy(scorer)
    scorer._kwargs = extra | scorer._kwargs
    return scorer


def routed(estimator: Any, method: str, **metadata: Any) -> tuple[Metadata, Metadata]:
    """Return the metadata for the splitter, and that for the scorer."""
    given = {name: readable(name, value) for name, value in metadata.items() if value is not None}
    if get_config()["enable_metadata_routing"]:
        routes = process_routing(estimator, method, **given)
        return routes["splitter"].get("split", {}), routes["scorer"]["score"]
    split = {"groups": given.pop("groups")} if method == "fit" and "groups" in given else {}
    if extra := sorted(given.keys() - {"sample_weight"}):
        raise ValueError(
            f"{type(estimator).__name__}.{method} takes {extra} only with "
            "sklearn.set_config(enable_metadata_routing=True)"
        )
    return split, given


def of_rows(metadata: Metadata, rows: np.ndarray, n: int) -> Metadata:
    """Return the metadata of some of the n rows. What has no entry per row stays whole."""

    def is_per_row(value: Any) -> bool:
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        return shape[:1] == (n,)

    return {k: _safe_indexing(v, rows) if is_per_row(v) else v for k, v in metadata.items()}
