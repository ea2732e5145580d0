"""Timing and reporting shared by the benchmarks."""

import contextlib
import gc
import multiprocessing
import os
import platform
import time
from concurrent.futures import ProcessPoolExecutor

import jax

REPEAT_SECONDS, MOST_REPEATS = 4, 20
# A first call gets fewer repeats, since each needs a process and its imports.
MOST_PROCESSES = 3


def once(run):
    """Return the seconds that one call takes, with its results blocked on, and the results."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def least_time(first, again, most=MOST_REPEATS):
    """Return the least of a time and its repeats, which go on until they outlast a slow spell."""
    times = [first]
    while len(times) < most and sum(times) < REPEAT_SECONDS:
        times.append(again())
    return min(times)


def fresh(function, *arguments):
    """Return `function(*arguments)` from a new process, which has only imported and unpickled."""
    # It must load no compiled program, and on a GPU must find room beside this process.
    os.environ.update(JAX_ENABLE_COMPILATION_CACHE="false", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _once_within(context, run):
    gc.collect()  # The imports leave a collection due, which takes longer than a small job.
    with context():
        return jax.device_get(once(run))


def first_call(run, context=contextlib.nullcontext):
    """Return the least time of `run()` as the first call of a fresh process, and its results.

    `context()` is entered before the clock starts.
    """
    seconds, result = fresh(_once_within, context, run)
    return least_time(seconds, lambda: fresh(_once_within, context, run)[0], MOST_PROCESSES), result


def race(runs, repeats):
    """Return each run's first time and its best warm time.

    The runs take turns, so that a slow spell of the machine hits all of them.
    """
    first = [once(run)[0] for run in runs]
    turns = [[once(run)[0] for run in runs] for _ in range(repeats)]
    return first, [min(times) for times in zip(*turns, strict=True)]


def working_megabytes(function, *arguments):
    """Return the temporary memory that the compiled function needs, besides inputs and outputs."""
    compiled = jax.jit(function).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def hardware():
    """Return a line that says where the figures come from."""
    device = jax.devices()[0]
    return (
        f"{device.device_kind.upper()}, {os.cpu_count()} {platform.machine()} cores, "
        f"JAX {jax.__version__}, Python {platform.python_version()}"
    )


def print_table(header, rows):
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
