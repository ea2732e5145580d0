"""Threads for the kernels of a direct call that use one core: all but dense products."""

import contextlib
import contextvars
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxdisc._runtime.backend import in_numpy

# These kernels are limited by memory, so more threads gain nothing.
_MOST = 8
_COUNTERS = "scipy_openblas_get_num_threads64_", "openblas_get_num_threads", "MKL_Get_Max_Threads"
_worker = threading.local()


def available() -> int:
    """Return how many threads to use. It obeys `OMP_NUM_THREADS`, and any limit on BLAS."""
    if hasattr(_worker, "busy"):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(int(asked) if asked.isdigit() else cores or 1, _blas_threads()(), _MOST), 1)


@functools.cache
def _blas_threads() -> Callable[[], int]:
    """Return the function that counts the threads of NumPy's BLAS.

    threadpoolctl would take 25 ms to find it, which is as long as a small fit.
    """
    library = ctypes.CDLL(np.linalg._umath_linalg.__file__)
    return next((getattr(library, n) for n in _COUNTERS if hasattr(library, n)), lambda: _MOST)


def threaded_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Return `map(function, items)`, computed side by side with NumPy as the backend."""

    def run(item: Any) -> Any:
        _worker.busy = True
        with in_numpy():
            return function(item)

    items, context = list(items), contextvars.copy_context()
    if (size := available()) > 1:
        # Once the main thread has ended, a pool takes no more work.
        with contextlib.suppress(RuntimeError):
            return _pool(os.getpid(), size).map(lambda a: context.copy().run(run, a), items)
    return map(function, items)


@functools.cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Return the pool of a process. A forked one inherits no threads."""
    return ThreadPoolExecutor(size, "jaxdisc")
