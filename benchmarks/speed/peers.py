"""The other solvers: how each is set up for our objective, and how its plane is read.

All minimise ½‖w‖² + C Σ loss or ‖w‖₁ + C Σ loss, with Snap ML's `regularizer` as 1 / C.

LinearSVC, Snap ML and the
dual solvers of LIBLINEAR penalise the intercept as the weight of a constant column, so they also
run with that column at 10, which cuts the penalty a hundredfold. Snap ML's primal logistic solver
is left out, because it returns 0 for the intercept that it fitted.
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
    column: int = 1

    def __str__(self):
        name = f"{self.library} {self.solver}".strip()
        return name if self.column == 1 else f"{name}, intercept column {self.column}"

    @property
    def dtypes(self):
        """The precisions that it computes in. Snap ML converts to float32 and liblinear to 64."""
        if self.library == "Snap ML":
            return ("float32",)
        if self.library.startswith(("Logistic", "skglm")) and self.solver != "liblinear":
            return "float32", "float64"
        return ("float64",)

    def modes(self, count, size):
        """Return ways to use the cores on `count` problems of `size` entries, likeliest first."""
        if count == 1 or self == SKGLM_PATH:
            modes = "own threads", "one thread"
            return modes if size > 1e6 else modes[::-1]
        if self.library == "LIBLINEAR":  # It releases the GIL, and its data can't be pickled.
            return "joblib threads", "own threads"
        return "joblib processes", "joblib threads"


LBFGS = Peer("LogisticRegression", "lbfgs", 1e-2)
LINEAR_SVC = Peer("LinearSVC", "dual", 1.0)
KERNEL_SVC = Peer("SVC", "linear kernel", 1e-1)
PATHS = [Peer("LogisticRegressionCV", s, 1e-2) for s in ("newton-cholesky", "newton-cg", "lbfgs")]
HIGHS, NNLS = Peer("SciPy", "HiGHS", 0), Peer("SciPy", "NNLS", 0)
# Roughly the fastest first, since the best time so far cuts the later ones short.
BY_LOSS = {
    "logistic": [
        Peer("LogisticRegression", "newton-cholesky", 1e-2),
        Peer("LIBLINEAR", "-s 0 -R", 1e-1),
        Peer("LogisticRegression", "newton-cg", 1e-2),
        Peer("Snap ML", "dual", 1e-1),
        Peer("Snap ML", "dual", 1e-1, 10),
        LBFGS,
        Peer("LIBLINEAR", "-s 7", 1.0, 10),
        Peer("LogisticRegression", "liblinear", 1e-2, 10),
        Peer("LogisticRegression", "sag", 1e-1),
        Peer("LogisticRegression", "saga", 1e-1),
    ],
    "squared_hinge": [
        Peer("LIBLINEAR", "-s 2 -R", 1e-1),
        Peer("LinearSVC", "primal", 1e-2),
        Peer("LinearSVC", "primal", 1e-2, 10),
        Peer("Snap ML", "dual", 1e-1),
        Peer("Snap ML", "dual", 1e-1, 10),
        Peer("LIBLINEAR", "-s 1", 1.0),
        LINEAR_SVC,
    ],
    "hinge": [
        Peer("Snap ML", "dual", 1e-1),
        Peer("LIBLINEAR", "-s 3", 1.0),
        LINEAR_SVC,
        Peer("LIBLINEAR", "-s 3", 1.0, 10),
    ],
    "softmax": [Peer("LogisticRegression", "newton-cg", 1e-2), LBFGS],
    "l1_logistic": [Peer("skglm", "", 1e-2), Peer("LIBLINEAR", "-s 6 -R", 1e-1)],
}
SKGLM_PATH = Peer("skglm", "with warm starts", 1e-2)
_OTHERS = [*PATHS, SKGLM_PATH, KERNEL_SVC, HIGHS, NNLS]
NAMED = {str(peer): peer for peer in chain(*BY_LOSS.values(), _OTHERS)}


def for_sparse_data(loss):
    """Return the peers that suit sparse x with very many features."""
    dense = "newton-cholesky", "sag", "saga", "liblinear"
    return [peer for peer in BY_LOSS[loss] if peer.solver not in dense]


def for_wide_data(loss):
    """Return the peers in the order for d ≫ n: a d×d Hessian last, and an n×n kernel welcome."""
    field = sorted(BY_LOSS[loss], key=lambda peer: peer.solver == "newton-cholesky")
    return [*field, KERNEL_SVC] if loss == "hinge" else field


def _limits(tol):
    return {} if tol is None else {"tol": tol, "max_iter": ITERATIONS}


def estimator_plane(peer, loss, x, sign, C, tol, threads):
    """Fit one of scikit-learn's or Snap ML's estimators. A `tol` of None means its defaults."""
    options = {"intercept_scaling": float(peer.column), "random_state": 0, **_limits(tol)}
    if peer.library == "Snap ML":
        import snapml

        options |= {"regularizer": 1 / C, "fit_intercept": True, "n_jobs": threads}
        if loss == "logistic":
            model = snapml.LogisticRegression(dual=True, **options)
        else:
            model = snapml.SupportVectorMachine(loss=loss, **options)
    elif peer.library == "LinearSVC":
        from sklearn.svm import LinearSVC

        model = LinearSVC(C=C, loss=loss, dual=peer.solver == "dual", **options)
    elif peer == KERNEL_SVC:
        from sklearn.svm import SVC

        model = SVC(C=C, kernel="linear", **_limits(tol))
    else:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(C=C, solver=peer.solver, **options)
    model.fit(x, sign)
    # Snap ML reports the constant column's weight, and scikit-learn the intercept itself.
    scale = peer.column if peer.library == "Snap ML" else 1
    return np.column_stack([np.atleast_2d(model.coef_), scale * np.ravel(model.intercept_)]).ravel()


def skglm_planes(x, sign, Cs, tol):
    """Fit skglm's L1 logistic regression at each C in turn, each from the last one's plane."""
    from skglm import SparseLogisticRegression

    limits = {} if tol is None else {"tol": tol, "max_iter": 1000}
    model, planes = SparseLogisticRegression(warm_start=True, **limits), []
    for C in Cs:
        model.set_params(alpha=1 / (C * len(sign))).fit(x, sign.astype(x.dtype))
        planes.append(np.append(model.coef_, model.intercept_))
    return np.array(planes)


def path_planes(peer, x, sign, C, tol, jobs):
    """Fit `LogisticRegressionCV` to problems that run through the folds for each C in turn."""
    from sklearn.linear_model import LogisticRegressionCV

    folds = [(np.flatnonzero(s), np.flatnonzero(s == 0)) for s in sign[C[0] == C]]
    model = LogisticRegressionCV(
        Cs=C[:: len(folds)],
        cv=folds,
        solver=peer.solver,
        scoring="accuracy",
        refit=False,
        n_jobs=jobs,
        l1_ratios=(0,),
        use_legacy_attributes=False,
        **_limits(tol),
    ).fit(x, sign.sum(0) > 0)
    return model.coefs_paths_[:, 0, :, 0].swapaxes(0, 1).reshape(len(C), -1)


def liblinear_problem(peer, x, sign, twin=None):
    """Convert a problem for LIBLINEAR. It shares the points of a `twin` with the same rows."""
    from liblinear.liblinear import problem
    from scipy.sparse import csr_matrix

    if twin is None:
        return problem(sign, csr_matrix(x), peer.column)
    result = twin.copy()
    result.y = np.ctypeslib.as_ctypes(sign.copy())
    return result


def liblinear_plane(peer, problem, C, tol, threads):
    from liblinear.liblinearutil import train

    options = f"{peer.solver} -B {peer.column} -c {C} -q" + (f" -e {tol}" if tol else "")
    # The dual logistic solver has no threads.
    model = train(problem, options + ("" if peer.solver == "-s 7" else f" -m {threads}"))
    plane = np.ctypeslib.as_array(model.w, (problem.n,)) * model.get_labels()[0]
    plane[-1] *= peer.column
    return plane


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
