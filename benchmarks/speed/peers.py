"""The other solvers: how each is set up for our objective, and how its plane is read.

All minimise ½‖w‖² + C Σ loss or ‖w‖₁ + C Σ loss, with Snap ML's `regularizer` as 1 / C, and the
penalties of cyanure, skglm and adelie as 1 / nC.

Snap ML and the dual solvers of LIBLINEAR penalise the intercept as the weight of a constant column.
Snap ML's primal logistic solver is left out, because it returns 0 for the intercept that it fitted.
So are those that win no row: newton-cholesky, LIBLINEAR's -s 6 and -s 7, and its -s 3 with a larger
constant column.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

# A run with a chosen tolerance ends by that tolerance or by the clock, never by this limit.
ITERATIONS = 1_000_000


class Peer(NamedTuple):
    """A solver. `loosest` is the tolerance at which the search for one begins."""

    library: str
    solver: str
    loosest: float

    def __str__(self):
        return f"{self.library} {self.solver}".strip()

    @property
    def dtypes(self):
        """The precisions that it computes in. Snap ML converts to float32 and liblinear to 64."""
        if self.library == "Snap ML":
            return ("float32",)
        return ("float64",) if self.library in ("LIBLINEAR", "SciPy") else ("float32", "float64")

    def modes(self, count, size):
        """Return ways to use the cores on `count` problems of `size` entries, likeliest first."""
        if count == 1 or self in PATHS:
            modes = "own threads", "one thread"
            return modes if size > 1e6 else modes[::-1]
        if self.library == "LIBLINEAR":  # It releases the GIL, and its data can't be pickled.
            return "joblib threads", "own threads"
        return "joblib processes", "joblib threads"


LBFGS = Peer("LogisticRegression", "lbfgs", 1e-2)
CYANURE, ADELIE = Peer("cyanure", "", 1e-1), Peer("adelie", "", 1e-4)
SKGLM = Peer("skglm", "", 1e-2)
#: These take the values of C in turn, and want x by columns.
PATHS = ADELIE, SKGLM
HIGHS, NNLS = Peer("SciPy", "HiGHS", 0), Peer("SciPy", "NNLS", 0)
# Roughly the fastest first, since the best time so far cuts the later ones short.
BY_LOSS = {
    "logistic": [
        CYANURE,
        Peer("LIBLINEAR", "-s 0 -R", 1e-1),
        Peer("LogisticRegression", "newton-cg", 1e-2),
        LBFGS,
    ],
    "squared_hinge": [CYANURE, Peer("LIBLINEAR", "-s 2 -R", 1e-1), Peer("LIBLINEAR", "-s 1", 1.0)],
    "hinge": [Peer("Snap ML", "dual", 1e-1), Peer("LIBLINEAR", "-s 3", 1.0)],
    "softmax": [CYANURE, Peer("LogisticRegression", "newton-cg", 1e-2), LBFGS],
    "l1_logistic": [ADELIE, CYANURE, SKGLM],
}
NAMED = {str(peer): peer for peer in chain(*BY_LOSS.values(), [HIGHS, NNLS])}


def passes(tol):
    """Return the passes that stand for a tolerance of cyanure's, whose own test costs it time."""
    return round(5 * tol**-0.2)


def _limits(tol):
    return {} if tol is None else {"tol": tol, "max_iter": ITERATIONS}


def estimator_plane(peer, loss, x, sign, C, tol, threads):
    """Fit one of scikit-learn's or Snap ML's estimators. A `tol` of None means its defaults."""
    options = {"random_state": 0, **_limits(tol)}
    if peer.library == "Snap ML":
        from snapml import SupportVectorMachine

        options |= {"regularizer": 1 / C, "fit_intercept": True, "n_jobs": threads}
        model = SupportVectorMachine(loss=loss, **options)
    else:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(C=C, solver=peer.solver, **options)
    model.fit(x, sign)
    return np.column_stack([np.atleast_2d(model.coef_), np.ravel(model.intercept_)]).ravel()


def cyanure_plane(loss, x, sign, C, tol, threads):
    """Fit cyanure, whose squared hinge has a factor of ½."""
    from cyanure.estimators import Classifier

    name = {"squared_hinge": "sqhinge", "softmax": "multiclass-logistic"}.get(loss, "logistic")
    limits = {} if tol is None else {"max_iter": passes(tol), "duality_gap_interval": ITERATIONS}
    model = Classifier(
        loss=name,
        penalty="l1" if loss == "l1_logistic" else "l2",
        lambda_1=1 / (C * len(sign) * (2 if loss == "squared_hinge" else 1)),
        n_threads=threads,
        verbose=False,
        **limits,
    ).fit(x, sign - 1 if loss == "softmax" else sign.astype(x.dtype))
    return np.column_stack(
        [model.coef_.reshape(x.shape[1], -1).T, model.intercept_.ravel()]
    ).ravel()


def skglm_planes(x, sign, Cs, tol):
    """Fit skglm's L1 logistic regression at each C, from the plane of the last."""
    from skglm import SparseLogisticRegression

    limits = {} if tol is None else {"tol": tol, "max_iter": 1000}
    model, planes = SparseLogisticRegression(warm_start=True, **limits), []
    for C in Cs:
        model.set_params(alpha=1 / (float(C) * len(sign))).fit(x, sign.astype(x.dtype))
        planes.append(np.append(model.coef_, model.intercept_))
    return np.array(planes)


def adelie_planes(x, sign, Cs, tol, threads):
    """Fit adelie's path of L1 logistic regressions. The planes that it gives up on are 0."""
    import adelie

    path = adelie.grpnet(
        x,
        adelie.glm.binomial((sign > 0).astype(x.dtype)),
        lmda_path=(1 / (len(sign) * Cs)).astype(x.dtype),
        early_exit=False,
        n_threads=threads,
        progress_bar=False,
        **({} if tol is None else {"tol": tol}),
    )
    planes = np.column_stack([path.betas.toarray(), path.intercepts])
    return np.pad(planes, [(0, len(Cs) - len(planes)), (0, 0)])


def liblinear_problem(x, sign, twin=None):
    """Convert a problem for LIBLINEAR. It shares the points of a `twin` with the same rows."""
    from liblinear.liblinear import problem
    from scipy.sparse import csr_matrix

    if twin is None:
        return problem(sign, csr_matrix(x), 1)
    result = twin.copy()
    result.y = np.ctypeslib.as_ctypes(sign.copy())
    return result


def liblinear_plane(peer, problem, C, tol, threads):
    from liblinear.liblinearutil import train

    options = f"{peer.solver} -B 1 -c {C} -m {threads} -q" + (f" -e {tol}" if tol else "")
    model = train(problem, options)
    return np.ctypeslib.as_array(model.w, (problem.n,)) * model.get_labels()[0]


def is_separable(peer, x, sign):
    """Look for a plane with margins of 1 (HiGHS), or for class hulls that meet (NNLS)."""
    from scipy.optimize import linprog, nnls

    n, d = x.shape
    rows = sign[:, None] * np.column_stack([x, np.ones(n)])
    if peer == HIGHS:
        free, options = (None, None), {"presolve": False}
        status = linprog(np.zeros(d + 1), -rows, -np.ones(n), bounds=free, options=options).status
        return {0: 1.0, 2: 0.0}.get(status, np.nan)
    return float(nnls(np.vstack([rows.T, np.ones(n)]), np.eye(d + 2)[-1])[1] > 1e-9)
