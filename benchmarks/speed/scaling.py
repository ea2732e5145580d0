"""How the solvers' time and memory grow with the data and the batch, and what a first call costs.

Warm times are under `jax.jit`, and working memory is what the compiler reserves besides inputs and
outputs. A first call is made in a fresh process after its imports. Its extra memory is that
process's peak RSS over its RSS before the call (Linux only).
"""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import scipy.sparse

import jaxdisc as jd
from benchmarks.speed import data
from benchmarks.speed.derivatives import with_gradient
from benchmarks.speed.ours import first_and_warm, tally
from benchmarks.timing import first_call, fresh, hardware, once, print_table

SOLVERS = {
    "`solve`, logistic": jd.solve,
    "`solve`, squared hinge": functools.partial(jd.solve, loss=jd.losses.squared_hinge),
    "`solve`, hinge": functools.partial(jd.solve, loss=jd.losses.hinge),
    "`max_margin`": jd.max_margin,
    "`separability`": jd.separability,
    "gradient of `solve`, hinge": with_gradient("hinge"),
    "`fit`": jd.fit,
}
HEADER = ["Warm, compiled (s)", "Steps", "Statuses", "Working memory (MB)", "Working memory / x"]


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


def call(name, x, y):
    return SOLVERS[name](x, y)


def direct_batch(x, y):
    """Return the time and extra memory of a direct call. It runs in a fresh process."""
    before = resident("VmRSS")
    seconds, _ = once(lambda: jd.solve(x, y))
    return f"{seconds:.3g}", f"{resident('VmHWM') - before:.0f}"


def batches(folder, shrink):
    x, classes = data.pooled(folder, max(4096 // shrink, 256))
    rows = [
        [len(y), *fresh(direct_batch, x, y), *measure(*compiled(jd.solve, x, y))]
        for y in (data.splits(classes, count) for count in (10, 100, 511, 1000))
    ]
    direct = ["First call (s)", "Its extra memory (MB)"]
    print_table([f"Logistic problems of {len(x)} × 196", *direct, *HEADER], rows)


def sizes(title, names, problems):
    rows = [
        [name, f"{len(x):,} × {x.shape[1]:,}", *measure(*compiled(SOLVERS[name], x, y))]
        for name in names
        for x, y in problems
    ]
    print_table([title, "x", *HEADER], rows)


def compiled_calls(name, x, y):
    """Return the first and the warm time under `jax.jit`. It runs in a fresh process."""
    arguments = jax.block_until_ready(jax.device_put((x, y)))
    return first_and_warm(functools.partial(jax.jit(SOLVERS[name]), *arguments))[:2]


def first_calls():
    """The gradient and `fit` compile even when they are called directly."""
    x, y = data.gaussian(200, 10)
    rows = []
    for name in SOLVERS:
        direct, _ = first_call(functools.partial(call, name, x, y))
        rows.append([name, *(f"{t:.3g}" for t in (direct, *fresh(compiled_calls, name, x, y)))])
    print_table(["200 × 10", "First call (s)", "First compiled call (s)", HEADER[0]], rows)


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


def direct_call(name, n):
    """Return the cells of a direct call on large data. It runs in a fresh process."""
    if name == "sparse":
        x = scipy.sparse.random_array((n, n), density=20 / n, format="csr", dtype="f", rng=0)
        y, size = x @ data.gaussian(n, 1)[0][:, 0] > 0, x.data.nbytes + x.indices.nbytes
    else:
        x, y = data.gaussian(n, n)
        x *= np.geomspace(1e-2, 1e2, n, dtype="f") if name == "unscaled" else 1
        size = x.nbytes
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident("VmRSS")
    seconds, result = once(lambda: jd.solve(x, y))
    extra = resident("VmHWM") - before
    outcome = int(result.steps), tally(result.status), f"{extra:.0f}", f"{1e6 * extra / size:.2f}"
    return f"{name}, {n:,} × {n:,}", f"{seconds:.3g}", *outcome


def large(shrink):
    """Sparse x has 20 nonzeros a row, and unscaled columns span four orders of magnitude."""
    jobs = ("dense", 20_000), ("unscaled", 20_000), ("sparse", 100_000), ("sparse", 1_000_000)
    header = ["Logistic", "First call (s)", "Steps", "Status", "Extra memory (MB)", "Extra / x"]
    print_table(header, [fresh(direct_call, name, n // shrink) for name, n in jobs])


def main():
    parts = "batches", "fashion", "shapes", "first-calls", "large"
    options = data.parser(__doc__, parts).parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    print(hardware(), end="\n\n", flush=True)
    runs = (
        lambda: batches(options.folder, options.shrink),
        lambda: fashion(options.folder, options.shrink),
        lambda: shapes(options.shrink),
        first_calls,
        lambda: large(options.shrink),
    )
    for part, run in zip(parts, runs, strict=True):
        if part in options.only:
            run()


if __name__ == "__main__":
    main()
