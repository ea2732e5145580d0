"""Time direct fits of small tables against scikit-learn's newton-cholesky, at C = 1.

python -m benchmarks.speed.tables FILE.csv ...

A file has no header, and each row starts with its label, which is one of two. Ours has its default
tolerance. The peer has the loosest that brings the objective within 1e-4, and all cores or one
thread, whichever is faster. A first call is that of a fresh process, after its imports.
"""

import argparse
import contextlib
import functools
import warnings
from pathlib import Path

import numpy as np
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import jaxdisc as jd
from benchmarks.speed.estimators import TOLERANCES, newton, perform, worst_error
from benchmarks.speed.problems import ACCURACY
from benchmarks.timing import first_call, hardware, print_table, race
from jaxdisc.sklearn import MarginClassifier

REPEATS = 30
THREADS = contextlib.nullcontext, functools.partial(threadpool_limits, 1)


def ratios(x, y, first_calls):
    """Return the peer's time over that of `solve` and of the estimator, repeated and first."""
    peer = next(m for m in map(newton, TOLERANCES) if worst_error("first fit", m, x, y) <= ACCURACY)
    ours = [
        functools.partial(jd.solve, x, y),
        functools.partial(perform, "first fit", MarginClassifier(), x, y),
    ]
    theirs = functools.partial(perform, "first fit", peer, x, y)

    def repeated(run, context=contextlib.nullcontext):
        with context():
            return race([run], REPEATS)[1][0]

    clocks = [repeated, lambda *call: first_call(*call)[0]][: 1 + first_calls]
    best = [min(clock(theirs, context) for context in THREADS) for clock in clocks]
    return [time / clock(run) for clock, time in zip(clocks, best, strict=True) for run in ours]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--first-calls", action="store_true", help="time fresh processes too")
    options = parser.parse_args()
    # The peer says so when it hands an ill-conditioned table to lbfgs.
    warnings.filterwarnings("ignore", module="sklearn")
    print(hardware(), end="\n\n")
    rows = {}
    for file in options.files:
        table = np.loadtxt(file, delimiter=",")
        x, y = np.ascontiguousarray(table[:, 1:]), table[:, 0] == table[:, 0].max()
        rows["{}, {:,} × {:,}".format(file.stem, *x.shape)] = ratios(x, y, options.first_calls)
    rows["geometric mean"] = gmean(list(rows.values()))
    header = ["`solve`", "`MarginClassifier`"]
    header += [f"{name}, first call" for name in header] * options.first_calls
    print_table(["Table", *header], [[k, *(f"{r:.2f}×" for r in row)] for k, row in rows.items()])


if __name__ == "__main__":
    main()
