"""Look for cliffs: a direct call that takes 1.5 times as long as a larger one of its sweep.

Each sweep varies one of n, d, the classes and the batch, on features whose spectrum decays as that
of a network's activations does. A larger job may also be an easier one, so the steps are shown.
"""

import argparse
import functools
import warnings

import numpy as np

import jaxdisc as jd
from benchmarks.timing import hardware, least_time, once, print_table

CLIFF = 1.5
MODELS = {
    "logistic": jd.solve,
    "hinge": functools.partial(jd.solve, loss="hinge"),
    "l1": functools.partial(jd.solve, l1_ratio=1, C=0.1),
    "softmax": jd.solve_softmax,
    "max_margin": jd.max_margin,
}
BASE = {"n": 3000, "d": 100, "classes": 5, "batch": 1}
SWEEPS = {
    "n": (30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000),
    "d": (3, 10, 30, 100, 300, 1000, 3000, 10_000),
    "classes": (3, 10, 30, 100),
    "batch": (1, 3, 10, 30, 100),
}


def problem(model, n, d, classes, batch):
    """Return x and the labels. Those of `max_margin` have no noise, so that there is a margin."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, d), np.float32) / np.sqrt(np.arange(1, d + 1, dtype=np.float32))
    w = rng.standard_normal((batch, classes if model == "softmax" else 2, d), np.float32)
    scores = w @ x.T + (model != "max_margin") * rng.gumbel(size=(*w.shape[:2], n))
    y = scores.argmax(axis=1)
    y[:, :2] = y[:, :2] if model == "max_margin" else (0, 1)
    return x, y[0] if batch == 1 else y


def timed(model, **size):
    run = functools.partial(MODELS[model], *problem(model, **size))
    seconds, result = once(run)
    return least_time(seconds, lambda: once(run)[0]), int(np.max(result.steps))


def sweep(base, model, axis):
    """Return a row of the table."""
    values = SWEEPS[axis]
    results = [timed(model, **base | {axis: value}) for value in values]
    times = [seconds for seconds, _ in results]
    cliffs = [v for i, v in enumerate(values) if times[i] >= CLIFF * min(times[i:])]
    cells = (f"{v}: {t:.2g} ({steps})" for v, (t, steps) in zip(values, results, strict=True))
    return [model, axis, ", ".join(cells), ", ".join(map(str, cliffs)) or "none"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--axes", nargs="+", choices=SWEEPS, default=SWEEPS)
    for axis, size in BASE.items():
        parser.add_argument(f"--{axis}", type=int, default=size, help="while another is swept")
    options = parser.parse_args()
    base = {axis: getattr(options, axis) for axis in BASE}
    warnings.simplefilter("ignore", jd.ConvergenceWarning)
    print(hardware(), end="\n\n", flush=True)
    pairs = [
        (m, a) for m in options.models for a in options.axes if a != "classes" or m == "softmax"
    ]
    rows = [sweep(base, *pair) for pair in pairs]
    print_table(["Model", "Sweep", "Size: seconds (steps)", "Cliffs"], rows)


if __name__ == "__main__":
    main()
