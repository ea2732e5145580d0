"""Linear discriminants in JAX: geometry, margins, losses and solvers."""

# Importing `_export` registers the records with `jax.export`.
from jaxdisc import _export, losses  # noqa: F401
from jaxdisc._classes import class_accuracy, class_margin, probabilities, softmax_loss
from jaxdisc._descent import History
from jaxdisc._discriminants import LDA, fisher, lda, mean_difference
from jaxdisc._erasure import Eraser, erase, eraser
from jaxdisc._fit import Fit, fit
from jaxdisc._geometry import (
    augment,
    basis,
    closest_to_origin,
    decision,
    distance,
    from_augmented,
    normalize,
    predict,
    project,
    random_plane,
    reflect,
    side,
    signed_distance,
    to_augmented,
)
from jaxdisc._margins import (
    accuracy,
    clearance,
    functional_margins,
    geometric_margins,
    margin,
    separates,
    smooth_margin,
)
from jaxdisc._max_margin import MarginBounds, max_margin, separability
from jaxdisc._objective import margin_loss, objective
from jaxdisc._plane import Hyperplane
from jaxdisc._ranking import auc, classify, nearest
from jaxdisc._runtime.target import plan_for
from jaxdisc._search import Search, SearchInfo, SearchState, search
from jaxdisc._softmax import solve_softmax
from jaxdisc._solve import Solution, solve
from jaxdisc._standard_errors import standard_errors
from jaxdisc._status import ConvergenceWarning, Status, Verdict, raise_for_status

__version__ = "0.3.0"

__all__ = [
    "LDA",
    "ConvergenceWarning",
    "Eraser",
    "Fit",
    "History",
    "Hyperplane",
    "MarginBounds",
    "Search",
    "SearchInfo",
    "SearchState",
    "Solution",
    "Status",
    "Verdict",
    "accuracy",
    "auc",
    "augment",
    "basis",
    "class_accuracy",
    "class_margin",
    "classify",
    "clearance",
    "closest_to_origin",
    "decision",
    "distance",
    "erase",
    "eraser",
    "fisher",
    "fit",
    "from_augmented",
    "functional_margins",
    "geometric_margins",
    "lda",
    "losses",
    "margin",
    "margin_loss",
    "max_margin",
    "mean_difference",
    "nearest",
    "normalize",
    "objective",
    "plan_for",
    "predict",
    "probabilities",
    "project",
    "raise_for_status",
    "random_plane",
    "reflect",
    "search",
    "separability",
    "separates",
    "side",
    "signed_distance",
    "smooth_margin",
    "softmax_loss",
    "solve",
    "solve_softmax",
    "standard_errors",
    "to_augmented",
]
