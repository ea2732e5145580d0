"""How the solvers' time and memory grow with the data and the batch, and what a first call costs.

Working memory is what the compiler reserves besides inputs and outputs. Added memory is the rise
of a fresh process's peak RSS (Linux only), over its RSS after compiling and over that before.
Both are upper bounds on what the call takes, since the peak may be the compiler's.
"""

import functools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import data
import jax
from ours import tally
from timing import hardware, once, print_table

import jaxdisc as jd

SOLVERS = {
    "`solve`, logistic": jd.solve,
    "`solve`, squared hinge": functools.partial(jd.solve, loss=jd.losses.squared_hinge),
    "`solve`, hinge": functools.partial(jd.solve, loss=jd.losses.hinge),
    "`max_margin`": jd.max_margin,
    "`separability`": jd.separability,
    "`fit`": jd.fit,
}
HEADER = ["Warm (s)", "Steps", "Statuses", "Working memory (MB)", "Working memory / x"]


def compiled(solver, x, y):
    """Return the compiled solver and its arguments on the device."""
    arguments = jax.block_until_ready(jax.device_put((x, y)))
    return jax.jit(solver).lower(*arguments).compile(), arguments


def measure(program, arguments):
    """Return the cells of `HEADER`. A long run is timed once, as it was compiled beforehand."""
    seconds, result = once(lambda: program(*arguments))
    if seconds < 1.5:
        seconds = min(seconds, once(lambda: program(*arguments))[0])
    working = program.memory_analysis().temp_size_in_bytes
    memory = f"{working / 1e6:.1f}", f"{working / arguments[0].nbytes:.2f}"
    return [f"{seconds:.3g}", int(result.steps.max()), tally(result.status), *memory]


def resident(field):
    """Return the process's RSS (VmRSS) or its peak (VmHWM) in MB, or NaN outside Linux."""
    status = Path("/proc/self/status")
    found = status.exists() and re.search(rf"{field}:\s*(\d+)", status.read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def batch(folder, n, count):
    """Return the row of `count` problems. It runs in a fresh process."""
    x, classes = data.pooled(folder, n)
    x, y = jax.block_until_ready(jax.device_put((x, data.splits(classes, count))))
    start = resident("VmRSS")
    program, arguments = compiled(jd.solve, x, y)
    before = resident("VmRSS")
    cells = measure(program, arguments)
    peak = resident("VmHWM")
    return [count, *cells, f"{peak - before:.0f}", f"{peak - start:.0f}"]


def batches(folder, shrink):
    n, spawn = max(4096 // shrink, 256), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        rows = list(pool.map(functools.partial(batch, folder, n), (10, 100, 511, 1000)))
    added = ["Added by the call (MB)", "With compilation (MB)"]
    print_table([f"Logistic problems of {n} × 196", *HEADER, *added], rows)


def sizes(title, names, problems):
    rows = [
        [name, f"{len(x):,} × {x.shape[1]:,}", *measure(*compiled(SOLVERS[name], x, y))]
        for name in names
        for x, y in problems
    ]
    print_table([title, "x", *HEADER], rows)


def first_calls():
    x, y = jax.device_put(data.gaussian(200, 10))
    rows = []
    for name, solver in SOLVERS.items():
        jax.clear_caches()
        rows.append([name, *(f"{once(functools.partial(solver, x, y))[0]:.3g}" for _ in range(2))])
    print_table(["200 × 10", "First call (s)", "Second call (s)"], rows)


def fashion(folder, shrink):
    images = [data.fashion(folder, max(n // shrink, 100)) for n in (6000, 60_000)]
    shirts = [(x, classes == data.SHIRT) for x, classes in images]
    sizes("Shirt against the rest", ["`solve`, logistic", "`solve`, hinge"], shirts)


def shapes(shrink):
    """The labels have no noise, so that there is a margin to maximise."""
    names = ["`solve`, logistic", "`solve`, hinge", "`max_margin`", "`separability`"]
    tall = [data.gaussian(max(n // shrink, 10), 100, noise=0) for n in (100_000, 1_000_000)]
    sizes("Tall, separable", names, tall)
    wide = [data.gaussian(100, max(d // shrink, 10), noise=0) for d in (10_000, 100_000)]
    sizes("Wide", names, wide)


def main():
    parser = data.parser(__doc__)
    parts = "batches", "fashion", "shapes", "first-calls"
    parser.add_argument("--only", choices=parts, help="run one part")
    options = parser.parse_args()
    # The fresh processes inherit these, and on a GPU must find room beside this one.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_ENABLE_COMPILATION_CACHE="false")
    jax.config.update("jax_enable_compilation_cache", False)
    print(hardware(), end="\n\n", flush=True)
    runs = (
        lambda: batches(options.folder, options.shrink),
        lambda: fashion(options.folder, options.shrink),
        lambda: shapes(options.shrink),
        first_calls,
    )
    for part, run in zip(parts, runs, strict=True):
        if options.only in (None, part):
            run()


if __name__ == "__main__":
    main()
