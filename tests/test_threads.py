"""The threads of a direct call."""

import subprocess
import sys
import threading

import jax  # noqa: F401 (`on_cpu` reads it)
import pytest
from threadpoolctl import threadpool_limits

from jaxdisc._runtime import threads

from helpers import on_cpu

AFTER_THE_MAIN_THREAD = """
import threading
import numpy as np, scipy.sparse, jaxdisc as jd

x = scipy.sparse.random_array((20_000, 5000), density=0.006, format="csr", rng=0)

def fit():
    threading.main_thread().join()
    print(jd.Status(jd.solve(x, np.arange(20_000) % 2).status).name)

threading.Thread(target=fit).start()
"""


@pytest.mark.parametrize("limit", [1, 2])
def test_threadpoolctl_limits_them(limit, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threadpool_limits(limit):
        used = set(threads.threaded_map(lambda _: threading.current_thread(), range(8)))
    assert (used == {threading.current_thread()}) == (limit == 1) and len(used) <= limit


@on_cpu
def test_a_fit_in_a_thread_that_outlives_the_main_one(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout == "CONVERGED\n", run.stderr
