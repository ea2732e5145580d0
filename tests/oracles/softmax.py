"""The softmax's reference optimum and check, for callers that hold plain arrays."""

import numpy as np

from oracles.exact_newton import Model, Multinomial
from oracles.smooth import check_smooth


@np.errstate(all="ignore")
def softmax_optimum(x, y, cost, classes, fit_intercept, start=None, penalty=1.0):
    """Return w, b and the objective. `start` is a guess `(w, b)`."""
    term = Multinomial(classes, np.asarray(y), np.asarray(cost, float))
    model = Model(x, term, fit_intercept, penalty)
    best = model.optimum(None if start is None else model.theta(*start))
    return *(a.astype(float) for a in model.plane(best)), float(model.objective(best))


def check_softmax(x, y, cost, fit_intercept, result):
    """Raise `FalseClaim` or `Uncertified`, or say whether the result ended short needlessly."""
    return check_smooth(x, y, cost, "softmax", fit_intercept, result)
