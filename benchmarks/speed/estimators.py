"""Time our estimator against scikit-learn's, at C = 1.

python -m benchmarks.speed.estimators FOLDER [--only first-calls cancer fashion]

`first-calls` times jobs on the breast-cancer data, each as the first call of a fresh process after
its imports. An error is the worst relative excess of the objective among a job's fits. Ours has its
default tolerance. The peer has the loosest that brings it within 1e-4, and all cores or one thread,
whichever is faster. Neither gets worker processes, which take longer to start than these jobs last.

`cancer` and `fashion` time five-fold `cross_val_score` at default tolerances. The peers' folds run
on all cores, in workers that are started before the clock is. On the small data they also run in
one process, and the faster way counts. "Above the optimum" is the excess on the first fold.
"""

import contextlib
import functools
import warnings

import jax
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from benchmarks.speed import data
from benchmarks.speed.problems import ACCURACY, LOSSES
from benchmarks.timing import first_call, hardware, once, print_table
from jaxdisc.sklearn import MarginClassifier

IMAGES = 20_000
FOLDS = StratifiedKFold(5)
TOLERANCES = [float(f"{digit}e-{power}") for power in range(1, 9) for digit in (3, 1)]
PEERS = {
    "logistic": [LogisticRegression(), LogisticRegression(solver="newton-cholesky")],
    "squared_hinge": [LinearSVC()],
}
JOBS = {
    "first fit": lambda model, x, y: model.fit(x, y).coef_,
    "`cross_val_score`": functools.partial(cross_val_score, cv=FOLDS, error_score="raise"),
    "`RFE` down to 5 features": lambda model, x, y: (
        RFE(model, n_features_to_select=5).fit(x, y).support_
    ),
}


def timed(model, x, y, n_jobs):
    """Return the seconds of the second and of the first run, and the mean accuracy."""
    (first, _), (second, scores) = (
        once(lambda: cross_val_score(model, x, y, cv=FOLDS, n_jobs=n_jobs, error_score="raise"))
        for _ in range(2)
    )
    return second, first, scores.mean()


def objective(model, loss, x, y):
    """Return the float64 objective of a fitted model."""
    w, b = np.float64(model.coef_[0]), np.float64(model.intercept_[0])
    return w @ w / 2 + LOSSES[loss](np.where(y, 1, -1) * (x @ w + b)).sum()


def newton(tol):
    return LogisticRegression(solver="newton-cholesky", tol=tol)


def perform(job, model, x, y):
    return JOBS[job](clone(model), x, y)


def worst_error(job, model, x, y):
    """Do a job, untimed, and return the worst excess of the logistic objective among its fits."""
    errors = []

    class Scored(type(model)):
        def fit(self, x, y):
            least = objective(newton(1e-12).fit(x, y), "logistic", x, y)
            errors.append(objective(super().fit(x, y), "logistic", x, y) / least - 1)
            return self

    perform(job, Scored(**model.get_params()), x, y)
    return np.max(errors)


def first_call_row(job, x, y):
    def seconds(model, context=contextlib.nullcontext):
        return first_call(functools.partial(perform, job, model, x, y), context)[0]

    ours = MarginClassifier()
    peer = next(m for m in map(newton, TOLERANCES) if worst_error(job, m, x, y) <= ACCURACY)
    own = seconds(ours)
    theirs = min(seconds(peer), seconds(peer, functools.partial(threadpool_limits, 1)))
    error, its_error = (f"{worst_error(job, model, x, y):.1e}" for model in (ours, peer))
    figures = f"{own:.3g}", f"{theirs / own:.3g}×", error
    return job, *figures, f"{theirs:.3g}", f"{peer.tol:.0e}", its_error


def rows(name, x, y, modes):
    """Yield a row for each estimator. `modes` are the values of `n_jobs` that peers may use."""
    train = next(FOLDS.split(x, y))[0]
    fold = x[train], y[train]
    for loss, peers in PEERS.items():
        ours = MarginClassifier(loss)
        runs = [timed(ours, x, y, None)]
        runs += [min(timed(peer, x, y, n_jobs) for n_jobs in modes) for peer in peers]
        least = objective(MarginClassifier(loss, tol=1e-12).fit(*fold), loss, *fold)
        for model, (second, first, accuracy) in zip([ours, *peers], runs, strict=True):
            excess = objective(clone(model).fit(*fold), loss, *fold) / least - 1
            figures = f"{first:.3f}", f"{second:.3f}", f"{accuracy:.4f}", f"{max(excess, 0):.0e}"
            yield "{}, {:,} x {:,}".format(name, *x.shape), f"`{model}`", *figures


def main():
    options = data.parser(__doc__, ("first-calls", "cancer", "fashion")).parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    # The peers' defaults may end short, which the last column shows.
    warnings.filterwarnings("ignore", "(lbfgs|Liblinear) failed to converge")
    print(hardware(), end="\n\n")

    cancer, benign = load_breast_cancer(return_X_y=True)
    cancer = scale(cancer)
    if "first-calls" in options.only:
        header = ["Breast cancer, standardised", "First call (s)", "Ratio", "Error"]
        header += ["newton-cholesky (s)", "Its tolerance", "Its error"]
        print_table(header, [first_call_row(job, cancer, benign) for job in JOBS])

    cases = []
    if "fashion" in options.only:
        images, classes = data.fashion(options.folder, max(IMAGES // options.shrink, 100))
        cases.append(("Fashion-MNIST, shirt against the rest", images, classes == data.SHIRT, [-1]))
    if "cancer" in options.only:
        cases.append(("Breast cancer, standardised", cancer, benign, [-1, None]))
    if cases:
        # This starts the workers.
        cross_val_score(LinearSVC(), cancer, benign, cv=100, n_jobs=-1)
        header = ["Data", "Estimator", "First run (s)", "Second run (s)", "Accuracy"]
        print_table([*header, "Above the optimum"], [row for case in cases for row in rows(*case)])


if __name__ == "__main__":
    main()
