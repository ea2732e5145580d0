"""Time tracing and compiling, each job in a fresh process. Nothing is run, so it needs no data.

To compare with another version, put that on PYTHONPATH and run this again.
"""

import argparse
import functools

import jax
import numpy as np

import jaxdisc as jd
from benchmarks.timing import fresh, hardware, once, print_table

softmax = functools.partial(jd.solve_softmax, n_classes=3)
hinge = functools.partial(jd.solve, loss=jd.losses.hinge)


def gradient(solve):
    return jax.grad(lambda x, y: (solve(x, y).plane.w ** 2).sum())


SMALL = (333, 12), (333,)
JOBS = {
    "`solve`, 333 × 12": (jd.solve, *SMALL),
    "its gradient in x": (gradient(jd.solve), *SMALL),
    "`solve_softmax`, 333 × 12, three classes": (softmax, *SMALL),
    "the gradient of that": (gradient(softmax), *SMALL),
    "the hinge, 333 × 12": (hinge, *SMALL),
    "the hinge's gradient": (gradient(hinge), *SMALL),
    "`max_margin`, 333 × 12": (jd.max_margin, *SMALL),
    "`separability`, 333 × 12": (jd.separability, *SMALL),
    "L1, 333 × 12": (functools.partial(jd.solve, l1_ratio=1.0), *SMALL),
    "`solve`, 32 labelings of 60,000 × 400": (jd.solve, (60_000, 400), (32, 60_000)),
}


def seconds(name):
    function, x, y = JOBS[name]
    arguments = jax.ShapeDtypeStruct(x, np.float32), jax.ShapeDtypeStruct(y, np.int32)
    jax.jit(abs).lower(arguments[0]).compile()  # The compiler's own start is no part of a job.
    return once(lambda: jax.jit(function).lower(*arguments).compile())[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the best of so many counts")
    repeats = range(parser.parse_args().repeats)
    print(hardware(), end="\n\n")
    rows = [[name, f"{min(fresh(seconds, name) for _ in repeats):.2f}"] for name in JOBS]
    print_table(["Job", "Tracing and compiling (s)"], rows)
