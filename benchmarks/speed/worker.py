"""Time the peers in a process of their own, which has no JAX and can be killed at a time cap."""

import contextlib
import functools
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
from joblib import Parallel, cpu_count, delayed, parallel_config
from threadpoolctl import threadpool_limits

from benchmarks.speed import peers


class Setting(NamedTuple):
    """How a peer runs. A `tol` of None means its default tolerance and iteration limit."""

    peer: peers.Peer
    dtype: str
    mode: str
    tol: float | None

    def __str__(self):
        limit = f"tol {self.tol:.0e}" if self.tol else "defaults"
        if self.tol and self.peer == peers.CYANURE:
            limit = f"{peers.passes(self.tol)} passes"
        return f"{limit}, {self.dtype}, {self.mode}"


class Worker(contextlib.AbstractContextManager):
    """Runs peers on one batch of problems, which it shares with its processes through files."""

    def __init__(self, problems):
        self.loss, self.process = problems.loss, None
        self.folder = tempfile.TemporaryDirectory()
        arrays = {dtype: problems.x.astype(dtype) for dtype in ("float32", "float64")}
        for name, array in (arrays | {"sign": problems.sign, "C": problems.C}).items():
            joblib.dump(array, Path(self.folder.name) / name)

    def run(self, setting, count, cap):
        """Return the seconds and answers for the first `count` problems, or None at the cap."""
        if self.process is None:
            self.process = subprocess.Popen(
                [sys.executable, "-c", "from benchmarks.speed.worker import serve; serve()"],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"PYTHONWARNINGS": "ignore"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        self._send((self.folder.name, self.loss, setting, count))
        pickle.load(self.process.stdout)  # The data is converted and the pool is warm.
        self._send("go")
        if select.select([self.process.stdout], [], [], cap)[0]:
            return pickle.load(self.process.stdout)
        self._kill()
        return None

    def least_time(self, setting, count, cap, first):
        """Return the least of a run's `first` time and its repeats."""
        # It imports JAX, which the peers' process must not.
        from benchmarks.timing import least_time

        return least_time(first, lambda: (self.run(setting, count, cap) or (cap,))[0])

    def _send(self, message):
        pickle.dump(message, self.process.stdin)
        self.process.stdin.flush()

    def _kill(self):
        if self.process is not None:
            # Under SIGTERM, joblib's tracker lives just long enough to free the pool's resources.
            with self.process, contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGTERM)
            self.process = None

    def __exit__(self, *exception):
        self._kill()
        self.folder.cleanup()


@functools.cache
def _load(folder, name):
    array = joblib.load(Path(folder) / name, mmap_mode="c")
    array = np.asarray(array) if isinstance(array, np.ndarray) else array
    array.sum()  # Page it in.
    return array


@functools.lru_cache(1)
def _by_columns(folder, dtype):
    """Return x in the order that skglm and adelie need to be fast."""
    return np.asfortranarray(_load(folder, dtype))


def _problem(folder, dtype, i):
    x, sign = _load(folder, dtype), _load(folder, "sign")[i]
    x, C = x if x.ndim == 2 else x[i], float(_load(folder, "C")[i])
    return (x, sign, C) if sign.all() else (x[sign != 0], sign[sign != 0], C)


@functools.lru_cache(1)
def _converted(folder, count):
    shared = _load(folder, "float64").ndim == 2 and _load(folder, "sign").all()
    result = []
    for i in range(count):
        x, sign, C = _problem(folder, "float64", i)
        twin = result[0][0] if shared and result else None
        result.append((peers.liblinear_problem(x, sign, twin), C))
    return result


def _answers(folder, loss, setting, count, indices, threads):
    peer, dtype, _, tol = setting
    if peer.library == "LIBLINEAR":
        converted = _converted(folder, count)
        return [peers.liblinear_plane(peer, *converted[i], tol, threads) for i in indices]
    problems = (_problem(folder, dtype, i) for i in indices)
    if peer.library == "SciPy":
        return [peers.is_separable(peer, x, sign) for x, sign, _ in problems]
    if peer == peers.CYANURE:
        return [peers.cyanure_plane(loss, *problem, tol, threads) for problem in problems]
    return [peers.estimator_plane(peer, loss, *problem, tol, threads) for problem in problems]


def _warm(folder, peer, dtype):
    """Import the peer and load its data, slowly enough that each process of a pool gets a turn."""
    modules = {
        "Snap ML": "snapml",
        "SciPy": "scipy.optimize",
        "LIBLINEAR": "liblinear.liblinearutil",
        "cyanure": "cyanure.estimators",
        "LogisticRegression": "sklearn.linear_model",
    }
    __import__(modules.get(peer.library, peer.library))
    _, sign, C = _problem(folder, dtype, 0)
    if peer in peers.PATHS:
        x = _by_columns(folder, dtype)
    if peer == peers.SKGLM:  # This compiles its kernels.
        peers.skglm_planes(x[:200, :50].copy("F"), sign[:200], [100 * C, 200 * C], None)
    time.sleep(0.02)


@contextlib.contextmanager
def _prepared(folder, loss, setting, count):
    """Do what is not timed, and yield a function that does the rest."""
    peer, dtype, mode, tol = setting
    jobs = cpu_count() if mode.startswith("joblib") else 1
    threads = cpu_count() if mode == "own threads" else 1
    chunks = np.array_split(np.arange(count), min(count, 16 * jobs))
    _warm(folder, peer, dtype)
    if peer.library == "LIBLINEAR":
        _converted(folder, count)

    def run():
        if peer in peers.PATHS:
            path = _by_columns(folder, dtype), _load(folder, "sign")[0], _load(folder, "C"), tol
            if peer == peers.SKGLM:
                return peers.skglm_planes(*path)
            return peers.adelie_planes(*path, threads)
        task = delayed(_answers)
        return np.concatenate(pool(task(folder, loss, setting, count, c, threads) for c in chunks))

    backend = "loky" if mode == "joblib processes" else "threading"
    with threadpool_limits(threads), parallel_config(backend), Parallel(jobs, batch_size=1) as pool:
        pool(delayed(_warm)(folder, peer, dtype) for _ in range(2 * jobs))
        yield run


def serve():
    """Answer requests on standard input until it closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The peers' C code prints.

    def reply(message):
        pickle.dump(message, replies)
        replies.flush()

    with contextlib.suppress(EOFError):
        while True:
            with _prepared(*pickle.load(sys.stdin.buffer)) as run:
                reply("ready")
                pickle.load(sys.stdin.buffer)
                start = time.perf_counter()
                answers = run()
                reply((time.perf_counter() - start, answers))
