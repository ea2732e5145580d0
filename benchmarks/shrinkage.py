"""Compare the held-out accuracy of `fisher`'s "auto" with scikit-learn's two discriminants.

Each cell is ours less the better peer's, in points, over the same random splits.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxdisc as jd
from benchmarks.timing import print_table

#: Training rows, and the number of splits. The last size is four fifths of the table.
SIZES = {10: 100, 30: 50, 100: 20, 300: 10, None: 10}
# scikit-learn's "auto" factors a d × d matrix for each class, so wide tables get fewer splits.
WIDE = 200


def drawn(rng):
    y = rng.random(2000) < 0.5
    units = (rng.normal(size=(2000, 300)) + 0.2 * y[:, None]) * np.tile([40, 1, 1], 100)
    mixed = (rng.normal(size=(2000, 32)) + 0.7 * y[:, None]) @ rng.normal(size=(32, 32))
    return {"unequal units": (units, y), "mixed channels": (mixed - mixed.mean(1)[:, None], y)}


def lead(rng, x, y, n, splits):
    peers = LinearDiscriminantAnalysis(), LinearDiscriminantAnalysis("lsqr", shrinkage="auto")
    found = []
    while len(found) < max(splits * min(WIDE**2 / x.shape[1] ** 2, 1), 10):
        train, test = np.split(rng.permutation(len(x)), [n])
        if 2 <= y[train].sum() <= n - 2:
            ours = jd.accuracy(jd.fisher(x[train], y[train]), x[test], y[test])
            found.append(
                [ours, *(p.fit(x[train], y[train]).score(x[test], y[test]) for p in peers)]
            )
    ours, *theirs = np.mean(found, axis=0)
    return 100 * (ours - max(theirs))


def row(rng, name, x, y):
    most = 4 * len(x) // 5
    leads = [lead(rng, x, y, n or most, k) if (n or 0) < most else None for n, k in SIZES.items()]
    return [name, *("–" if a is None else f"{a:+.1f}" for a in leads)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="CSV tables, with the label first")
    files, rng = parser.parse_args().files, np.random.default_rng(1)
    warnings.filterwarnings("ignore", "Variables are collinear")
    tables = {file.stem: np.loadtxt(file, delimiter=",") for file in files}
    kinds = {name: (a[:, 1:], a[:, 0] == a[:, 0].max()) for name, a in tables.items()}
    for name, load in ("breast cancer", load_breast_cancer), ("pixels of digits", load_digits):
        x, y = load(return_X_y=True)
        kinds[name] = x, y % 2 == 1
    header = ["Data", *(f"{n} rows" if n else "80% of the rows" for n in SIZES)]
    print_table(header, (row(rng, name, *data) for name, data in (kinds | drawn(rng)).items()))
