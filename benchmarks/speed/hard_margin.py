"""Time `max_margin` on tall separable data, in seconds and in products `x @ w`.

The labels come from a plane and leave no gap, so the margin is thin. A first call is made in a
fresh process after its imports, and a warm one under `jax.jit`. The product is NumPy's.
"""

import argparse
import functools
import warnings

import jax

import jaxdisc as jd
from benchmarks.speed import data
from benchmarks.speed.ours import first_and_warm, tally
from benchmarks.timing import first_call, hardware, least_time, once, print_table

SOLVERS = {"`max_margin`": jd.max_margin, "`separability`": jd.separability}
HEADER = ["Function", "Call", "Time (s)", "Products", "Steps", "upper / lower", "Verdict", "Status"]


def quiet():
    """Hide the warning of a margin too thin for the default tolerance. The table has the status."""
    return warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning)


def product_seconds(x):
    def again():
        return once(lambda: x @ x[0])[0]

    return least_time(again(), again)


def cells(seconds, result, product):
    times = f"{seconds:.3g}", f"{seconds / product:.0f}"
    ending = tally(result.verdict, jd.Verdict), tally(result.status)
    return [*times, int(result.steps), f"{result.upper / result.lower:.5g}", *ending]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=100)
    options = parser.parse_args()
    if options.rows < 2 or options.features < 1:
        parser.error("--rows must be at least 2, and --features at least 1")
    x, y = data.gaussian(options.rows, options.features, noise=0)
    product, rows = product_seconds(x), []
    print(hardware(), end="\n\n")
    print(f"x is {len(x):,} × {x.shape[1]:,}, and one product takes {product:.3g} s\n", flush=True)
    for name, solver in SOLVERS.items():
        seconds, result = first_call(functools.partial(solver, x, y), quiet)
        rows.append([name, "first, direct", *cells(seconds, result, product)])
    arguments = jax.block_until_ready(jax.device_put((x, y)))
    for name, solver in SOLVERS.items():
        first, warm, result = first_and_warm(functools.partial(jax.jit(solver), *arguments))
        rows.append([name, "first, under `jit`", *cells(first, result, product)])
        rows.append([name, "warm, under `jit`", *cells(warm, result, product)])
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
