"""`FisherClassifier` against scikit-learn, and fits with standard errors against statsmodels.

Each time is a first call in a fresh process, unless it says warm.
"""

import functools

import jax
import numpy as np
import statsmodels.api as sm
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from threadpoolctl import threadpool_limits

import jaxdisc as jd
from benchmarks.speed import data
from benchmarks.speed.ours import first_and_warm
from benchmarks.timing import first_call, hardware, print_table
from jaxdisc.sklearn import FisherClassifier

SHRINKAGE, FITS = 0.1, 1000


def posteriors(model, x, y):
    return model.fit(x, y).predict_proba(x[:100])


def lda_rows(name, x, y):
    """Return a row for a given shrinkage, and one for "auto". Only svd takes none."""
    rows = []
    for a, solvers in (SHRINKAGE, ["lsqr", "eigen"]), ("auto", ["lsqr", "eigen"]), (0, ["svd"]):
        ours = first_call(functools.partial(posteriors, FisherClassifier(a), x, y))[0]
        solvers += ["lsqr"] * (a == 0 and len(x) > x.shape[1])
        peers = {s: LinearDiscriminantAnalysis(s, a or None) for s in solvers}
        times = {s: first_call(functools.partial(posteriors, p, x, y))[0] for s, p in peers.items()}
        best = min(times, key=times.get)
        rows.append(
            [name, str(a), f"{ours:.3g}", best, f"{times[best]:.3g}", ratio(times[best], ours)]
        )
    return rows


def ratio(theirs, ours):
    return f"{theirs / ours:.3g}×"


def with_errors(x, y, weight):
    plane = jd.solve(x, y, C=np.inf, sample_weight=weight).plane
    return jd.standard_errors(plane, x, y, sample_weight=weight).w


def statsmodels_errors(x, y, weight):
    """Return the errors from `Logit` on repeated rows. BLAS's threads would slow it tenfold."""
    z = sm.add_constant(x, prepend=False)
    if weight is not None:
        problems = ((y.repeat(counts), z.repeat(counts, axis=0)) for counts in weight)
    else:
        problems = ((labels, z) for labels in y)
    with threadpool_limits(1):
        return np.array([sm.Logit(*problem).fit(disp=0).bse[:-1] for problem in problems])


def error_row(n, d, bootstrap):
    rng, (x, y) = np.random.default_rng(0), data.gaussian(n, d, noise=1)
    weight = rng.poisson(size=(FITS, n)) if bootstrap else None
    arguments = x.astype(float), y if bootstrap else y ^ (rng.random((FITS, n)) < 0.1), weight
    ours, found = first_call(functools.partial(with_errors, *arguments))
    theirs, expected = first_call(functools.partial(statsmodels_errors, *arguments))
    program, given = jax.jit(with_errors), jax.device_put(arguments)
    warm = first_and_warm(lambda: program(*given))[1]
    job = f"{FITS} {'resamples' if bootstrap else 'labelings'} of {n:,} × {d}"
    cells = f"{ours:.3g}", ratio(theirs, ours), f"{warm:.3g}", ratio(theirs, warm), f"{theirs:.3g}"
    return [job, *cells, f"{np.max(np.abs(found / expected - 1)):.0e}"]


def main():
    options = data.parser(__doc__, ["lda", "errors"]).parse_args()
    print(hardware(), end="\n\n")
    if "lda" in options.only:
        rows = lda_rows("Fashion-MNIST", *data.fashion(options.folder, 60_000 // options.shrink))
        rows += lda_rows(
            "400 × 4096", *data.relu_features(options.folder, 400, 4096 // options.shrink)
        )
        print_table(
            ["x", "Shrinkage", "First fit (s)", "Fastest solver", "Its time (s)", "Ratio"], rows
        )
    if "errors" in options.only:
        rows = [error_row(n, d, b) for n, d in [(200, 5), (2000, 20)] for b in (False, True)]
        header = [
            "Job",
            "First call (s)",
            "Ratio",
            "Warm (s)",
            "Ratio",
            "statsmodels (s)",
            "Difference",
        ]
        print_table(header, rows)


if __name__ == "__main__":
    main()
