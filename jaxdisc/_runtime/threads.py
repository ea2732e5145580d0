"""Threads for the kernels of a direct call that use one core: sparse products, and sorting."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxdisc._runtime.backend import in_numpy

# These kernels are limited by memory, so more threads gain nothing.
_MOST = 8
_worker = threading.local()


def available() -> int:
    """Return how many threads to use. Like BLAS it obeys `OMP_NUM_THREADS`, which joblib sets."""
    if hasattr(_worker, "busy"):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(int(asked) if asked.isdigit() else cores or 1, _MOST), 1)


def threaded_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Return `map(function, items)`, computed side by side with NumPy as the backend."""

    def run(item: Any) -> Any:
        _worker.busy = True
        with in_numpy():
            return function(item)

    return (
        map(function, items)
        if available() == 1
        else _pool(os.getpid(), available()).map(run, items)
    )


@functools.cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Return the pool of a process. A forked one inherits no threads."""
    return ThreadPoolExecutor(size, "jaxdisc")
