"""Fit a float16 file under a cap on memory that is smaller than the file. Linux only.

The cap is `RLIMIT_DATA`, on what the call may allocate besides what the process already holds. The
file's own pages lie outside it: the system reads and drops them as it has room.
"""

import argparse
import functools
import resource
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

import jaxdisc as jd
from benchmarks.speed.scaling import resident
from benchmarks.timing import fresh, hardware, once, print_table

JOBS = {
    "`solve`": jd.solve,
    "`solve`, hinge": functools.partial(jd.solve, loss="hinge", C=0.01),
    "`solve`, L1": functools.partial(jd.solve, l1_ratio=1, C=0.001),
    "`solve_softmax`": jd.solve_softmax,
    "`fisher`": jd.fisher,
    "`mean_difference`": jd.mean_difference,
    "`eraser`": jd.eraser,
}
# The cap, as a share of the file.
CAP = 0.9


def write(path, n, d):
    """Write Gaussian rows a block at a time, and return their noisy labels."""
    rng = np.random.default_rng(0)
    x, w = np.lib.format.open_memmap(path, "w+", np.float16, (n, d)), rng.normal(size=d) / d**0.5
    scores = []
    for block in np.array_split(x, 100):
        block[:] = rows = rng.standard_normal(block.shape, np.float32)
        scores.append(rows @ w.astype(np.float32))
    x.flush()
    return np.concatenate(scores) + rng.normal(size=n) / 2 > 0


def capped(job, path, y):
    """Return the cells of a job. It runs in a fresh process."""
    x = np.load(path, mmap_mode="r")
    JOBS[job](x[:3000, :768], y[:3000])  # This starts every thread.
    limit = int(1e6 * resident("VmData") + CAP * x.nbytes)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    tracemalloc.start()
    try:
        seconds, result = once(lambda: JOBS[job](x, y))
    except MemoryError:
        return job, "–", "over the cap", "–", "–"
    peak = tracemalloc.get_traced_memory()[1]
    status = jd.Status(result.status).name if hasattr(result, "status") else "–"
    return job, f"{seconds:.3g}", status, f"{peak / 1e6:.0f}", f"{peak / (4 * x.size):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(400_000, 768), metavar=("N", "D"))
    n, d = parser.parse_args().shape
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        y = write(path := Path(folder) / "x.npy", n, d)
        rows = [fresh(capped, job, path, y) for job in JOBS]
    title = f"{n:,} × {d:,}, {2 * n * d / 1e6:.0f} MB"
    print_table([title, "Time (s)", "Status", "Extra memory (MB)", "Over a float32 copy"], rows)


if __name__ == "__main__":
    main()
