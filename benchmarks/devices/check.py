"""Check the default device, and time it: no network, no data files, and under eight minutes.

It runs a slice of the soak and checks derivatives against finite differences. Then it times
evaluation, one large problem and large batches, each beside the device's limit and a plain JAX
baseline. The exit status is 1 if any answer is wrong.
"""

import argparse
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jaxdisc as jd
from benchmarks import soak
from benchmarks.devices import jobs
from benchmarks.timing import hardware, print_table

from oracles import exact

SOAKED = (
    "logistic.200x10",
    "logistic.80x12.shared",
    "squared_hinge.12x30.origin",
    "hinge.120x10",
    "hinge.24x60",
    "max_margin.100x14",
    "separability.90x9",
    "l1_logistic.120x10",
)
SOAK_BATCHES = 3
# A gradient in float32 is right if it is this near to central differences in float64.
GRADIENT_ERROR, STEP = 2e-3, 1e-5


def soaked(name):
    (program,) = (program for program in soak.PROGRAMS if program.name == name)
    records = soak.run(program, SOAK_BATCHES)
    false = [record for record in records if record.false]
    for record in false:
        print(f"{record.name}: {record.false}", file=sys.stderr)
    short = sum(record.short for record in records)
    return (
        f"Soak, `{name}`",
        f"{len(records)} problems, {len(false)} false, {short} short",
        not false,
    )


def differentiated(job):
    """Compare the slope of Σw along a random change of x with that of the reference solver."""
    rng = np.random.default_rng(0)
    x, change = rng.normal(size=(2, 60, 8)).astype(np.float32)
    sign = np.sign(x[:, 0] + (job != "max_margin") * rng.normal(size=60))

    def ours(x):
        if job == "max_margin":
            return jd.max_margin(x, sign).plane.w.sum()
        return jd.solve(x, sign, loss=getattr(jd.losses, job)).plane.w.sum()

    def reference(t):
        # No multiplier of the hard margin reaches this C.
        data = x + t * change.astype(float), sign, np.full(60, 1e6 if job == "max_margin" else 1.0)
        if job == "logistic":
            return exact.smooth_optimum(*data, job, True).w.sum()
        return exact.hinge_optimum(*data, True).w.sum()

    gradient = np.asarray(jax.jit(jax.grad(ours))(x))
    expected = (reference(STEP) - reference(-STEP)) / (2 * STEP)
    # The gradient's length is the usual slope along a Gaussian change, and this one may be near 0.
    error = abs(np.sum(gradient * change) - expected) / np.linalg.norm(gradient)
    return f"Gradient of `{job}`", f"relative error {error:.1g}", error < GRADIENT_ERROR


def check():
    """Print the table of checks, and return whether all passed."""
    checks = [functools.partial(soaked, name) for name in SOAKED]
    checks += [functools.partial(differentiated, j) for j in ("logistic", "hinge", "max_margin")]
    # Nearly all their time is compilation, which threads share.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(pool.map(lambda run: run(), checks))
    print_table(("Check", "Result", ""), [(*row, "ok" if ok else "WRONG") for *row, ok in rows])
    return all(ok for *_, ok in rows)


def main(arguments=None):
    parts = ["checks", *jobs.JOBS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--shrink",
        type=int,
        default=128 if jax.default_backend() == "cpu" else 1,
        help="divide the rows of a large problem, and the problems of a batch, by this",
    )
    options = parser.parse_args(arguments)
    print(hardware(), end="\n\n")
    passed = "checks" not in options.only or check()
    print(
        "| Job | First call | Warm | Device's limit | Plain JAX | Result |\n" + "| --- " * 6 + "|"
    )
    for name in filter(jobs.JOBS.__contains__, options.only):
        row = jobs.JOBS[name](options.shrink)
        print(row, flush=True)
        passed &= row.right
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
