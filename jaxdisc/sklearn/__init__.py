"""Classifiers for scikit-learn, fitted by the certified solvers or in closed form."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError(
        "jaxdisc.sklearn needs scikit-learn: install jaxdisc with the extra 'sklearn'"
    )

from jaxdisc.sklearn._cross_validated import MarginClassifierCV
from jaxdisc.sklearn._fisher import FisherClassifier
from jaxdisc.sklearn._hard_margin import MaxMarginClassifier
from jaxdisc.sklearn._soft_margin import MarginClassifier

__all__ = ["FisherClassifier", "MarginClassifier", "MarginClassifierCV", "MaxMarginClassifier"]
