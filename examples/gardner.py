"""Measure how many random points a plane can hold at margin κ, against Gardner's capacity.

For standard Gaussian points with random labels and no intercept, the capacity N/d tends to
1 / E[max(0, t + κ)²] as d grows, where t is standard normal.

At κ = 0 the expected N is exactly 2d at every d, by Cover's formula. For κ > 0 Gardner's value is
only the limit: with `--d 8 --trials 2048` the mean at κ = 1 is five standard errors below it, about
a fifth of a row. At d = 40 a gap of that many rows is smaller than the sampling error. The values
of κ share their points, so their errors are correlated.

A trial is undecided if a verdict is `UNDECIDED`, or if the bounds on a margin straddle κ. It counts
with the rows that it is proved to hold, and the largest mean that deciding it could give is
printed.
"""

import argparse
import functools
from statistics import NormalDist

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxdisc as jd


def gardner(kappa):
    """Return the capacity N/d in the limit of large d."""
    return 1 / ((1 + kappa**2) * NormalDist().cdf(kappa) + kappa * NormalDist().pdf(kappa))


@functools.partial(jax.jit, static_argnums=0)
def bounds(solver, x, y, n):
    """Bracket the largest margin of each trial's first n rows. With a mask, n compiles nothing."""
    where = np.arange(y.shape[1])[None] < n[:, None]
    return jax.vmap(functools.partial(solver, fit_intercept=False))(x, y, where=where)


def capacity(x, y, kappa):
    """Return bounds on the number of leading rows that each trial holds with margin above κ.

    A new row never widens the margin, so bisection finds it. Only a proof moves a bound, so the
    two are equal unless a solve was undecided, or the trial ran out of rows.
    """
    trials, rows, d = x.shape
    solver = jd.max_margin if kappa > 0 else jd.separability
    low, high, stuck = np.zeros(trials, int), np.full(trials, rows + 1), np.zeros(trials, bool)
    while (active := (low < np.minimum(high, rows)) & ~stuck).any():
        # Thin margins are slow to find, so never try far more rows than are known to hold.
        n = np.where(active, np.minimum((low + high + 1) // 2, low + d // 2 + 1), 1)
        result = jax.device_get(bounds(solver, x, y, n))
        holds = result.separable & (result.lower > kappa)
        fails = (result.verdict == jd.Verdict.NOT_SEPARABLE) | (result.upper < kappa)
        low, high = np.where(active & holds, n, low), np.where(active & fails, n - 1, high)
        stuck |= active & ~holds & ~fails
    return low, np.where(high > rows, np.inf, high)


def main(figure, d, trials, kappas=(0.0, 0.5, 1.0)):
    rng = np.random.default_rng(0)
    rows = round(2 * d + 8 * np.sqrt(2 * d))  # At κ = 0, N has mean 2d and variance 2d.
    x, y = rng.normal(size=(trials, rows, d)), rng.random((trials, rows)) < 0.5

    print(f"Mean capacity in {trials} trials at d = {d}\n  κ    N/d ± s.e.   Gardner  undecided")
    means, errors = [], []
    for kappa in kappas:
        low, high = capacity(x, y, kappa)
        means.append(low.mean() / d)
        errors.append(low.std(ddof=1) / d / np.sqrt(trials))
        print(f"{kappa:3}  {means[-1]:.3f} ± {errors[-1]:.3f}", end="")
        print(f" {gardner(kappa):8.3f} {np.sum(low < high):10}")
        if np.any(low < high):
            print(f"     with those decided, N/d could be up to {high.mean() / d:.3f}")

    fig, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    grid = np.linspace(0, 1.2 * max(kappas), 100)
    ax.plot(grid, [gardner(kappa) for kappa in grid], color="grey", label="Gardner, d → ∞")
    style = {"fmt": "o", "color": "#0072B2", "markersize": 4, "capsize": 4}
    ax.errorbar(kappas, means, 2 * np.array(errors), label=f"d = {d}, mean ± 2 s.e.", **style)
    ax.set(xlabel="margin κ", ylabel="capacity N / d", ylim=(0, None))
    ax.legend()
    fig.savefig(figure)
    plt.close(fig)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="gardner.png", help="where to save the figure")
    parser.add_argument("--d", type=int, default=40, help="the number of dimensions")
    parser.add_argument("--trials", type=int, default=128, help="the number of sets of points")
    arguments = parser.parse_args()
    if arguments.d < 1 or arguments.trials < 2:
        parser.error("d must be at least 1, and a standard error needs at least 2 trials")
    main(**vars(arguments))
