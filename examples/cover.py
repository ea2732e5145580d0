"""Count the labelings that a plane through the origin separates, against Cover's theorem.

N points in general position in d dimensions have 2 Σ_{k<d} binom(N − 1, k) of them, wherever the
points lie. That is half of all labelings at N = 2d, and the fall there sharpens as d grows.

The formula is exact at every size, so where labelings are sampled, that is the only error. A
verdict of `UNDECIDED` is counted apart, and never as a labeling that no plane separates.
"""

import argparse
import math

import matplotlib.pyplot as plt
import numpy as np

import jaxdisc as jd


def cover(n, d):
    """Return the number of separable labelings of n points in d dimensions."""
    return 2 * sum(math.comb(int(n) - 1, k) for k in range(d))


def tally(x, y, where):
    """Return how many of the labelings y are proved separable, and how many are undecided."""
    verdict = np.asarray(jd.separability(x, y, where=where, fit_intercept=False).verdict)
    return np.sum(verdict == jd.Verdict.SEPARABLE), np.sum(verdict == jd.Verdict.UNDECIDED)


def enumerate_all(n, rng):
    """Return the tallies of all 2ⁿ labelings of n points, for each d from 1 to n."""
    x, everything = rng.normal(size=(n, n)), np.ones(n, bool)
    y = np.arange(2**n)[:, None] >> np.arange(n) & 1 == 1
    # Columns of zeros stand in for missing dimensions.
    return np.transpose([tally(x * (np.arange(n) < d), y, everything) for d in range(1, n + 1)])


def sample(d, sizes, trials, rng):
    """Return the tallies of random labelings of N points, for each N in `sizes`."""
    x, rows = rng.normal(size=(max(sizes), d)), np.arange(max(sizes))
    return np.transpose([tally(x, rng.random((trials, len(x))) < 0.5, rows < n) for n in sizes])


def main(figure, n=12, dimensions=(5, 40), trials=512):
    rng = np.random.default_rng(0)
    fig, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")

    ds = range(1, n + 1)
    (counts, undecided), known = enumerate_all(n, rng), [cover(n, d) for d in ds]
    print(f"All {2**n} labelings of {n} points\n   d  separable  Cover  undecided")
    for row in zip(ds, counts, known, undecided, strict=True):
        print("{:4} {:10} {:6} {:10}".format(*row))
    left.bar(ds, known, color="lightgrey", label="Cover")
    left.plot(ds, counts, "ko", label="counted")
    left.set(xlabel="dimensions d", ylabel=f"separable labelings of {n} points", xticks=ds)

    print(f"\nShare of {trials} random labelings\n   d     N  separable  Cover ± s.e.  undecided")
    for d, colour, marker in zip(dimensions, ("#0072B2", "#D55E00"), "o^", strict=False):
        sizes = np.unique(np.round(d * np.linspace(1, 3, 11)).astype(int))
        counts, undecided = sample(d, sizes, trials, rng)
        every = range(d, 3 * d + 1)
        exact = {size: cover(size, d) / 2**size for size in every}
        for size, count, unknown in zip(sizes, counts, undecided, strict=True):
            p = exact[size]
            error = math.sqrt(p * (1 - p) / trials)
            print(f"{d:4} {size:5} {count / trials:10.3f}  {p:.3f} ± {error:.3f} {unknown:9}")
        right.plot(np.divide(every, d), list(exact.values()), color=colour, linewidth=1)
        right.plot(sizes / d, counts / trials, marker, color=colour, label=f"d = {d}")
    right.plot([], color="grey", linewidth=1, label="Cover")
    right.axvline(2, color="grey", linestyle=":")
    right.set(xlabel="points per dimension, N / d", ylabel="share of labelings separable")
    left.legend()
    right.legend()
    fig.savefig(figure)
    plt.close(fig)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="cover.png", help="where to save the figure")
    main(parser.parse_args().figure)
