"""Time `fisher` against scikit-learn, and `eraser` with `erase` against LEACE in plain NumPy.

Run `python -m benchmarks.speed.closed_forms`. Errors are relative, against float64. A peer's
time is that of its fastest solver and dtype whose error is under the tolerance.
"""

import functools

import jax
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxdisc as jd
from benchmarks.timing import fresh, hardware, once, print_table, race

#: The shapes of x, and the shrinkage of `fisher` on each.
SHRINKAGES = {(200_000, 64): 0, (10_000, 768): 0.1, (400, 1536): 0.1}
TOLERANCE = 1e-3


def data(n, d):
    """Return rows like a language model's: correlated, off the origin, with a few huge features."""
    rng = np.random.default_rng(0)
    y = rng.random(n) < 0.4
    x = rng.standard_normal((n, d), np.float32)
    x += rng.standard_normal((n, 16), np.float32) @ rng.standard_normal((16, d), np.float32) / 4
    x += np.outer(y, rng.standard_normal(d, np.float32) / 8) + rng.standard_normal(d, np.float32)
    x[:, :3] *= 30
    return x, y


def fisher(x, y, shrinkage):
    return jd.fisher(x, y, shrinkage=shrinkage).w


def lda(solver, dtype, x, y, shrinkage):
    model = LinearDiscriminantAnalysis(solver=solver, shrinkage=shrinkage or None)
    return model.fit(x.astype(dtype, copy=False), y).coef_[0]


def erased(x, y):
    return jd.erase(jd.eraser(x, y), x)


def leace(dtype, x, y):
    """Erase one concept, with the eigenvectors of the Gram matrix of the short side."""
    z, y = x - x.mean(axis=0, dtype=dtype), (y - y.mean()).astype(dtype)
    cross, tall = y @ z, len(z) > z.shape[1]
    values, vectors = np.linalg.eigh(z.T @ z if tall else z @ z.T)
    real = values > 10 * np.finfo(dtype).eps * values[-1]
    probe = vectors[:, real] @ ((cross if tall else y) @ vectors[:, real] / values[real])
    probe = probe if tall else probe @ z
    return x - np.outer(z @ probe, cross / (probe @ cross))


def first_time(run, shape):
    """Return the seconds of a process's first call."""
    x, y = data(*shape)
    return once(lambda: run(x, y))[0]


def compare(name, shape, ours, peers, change=False):
    """Return a row of the table. The first peer is exact, and a `change` is measured from x."""
    x, y = data(*shape)
    results = {peer: once(functools.partial(run, x, y)) for peer, run in peers.items()}
    exact = next(iter(results.values()))[1]
    size = np.linalg.norm(exact - x if change else exact)

    def error(result):
        return np.linalg.norm(np.asarray(result) - exact) / size

    accurate = [peer for peer in peers if error(results[peer][1]) < TOLERANCE]
    best = min(accurate, key=lambda peer: results[peer][0])
    compiled, arrays = jax.jit(ours), jax.device_put((x, y))
    runs = lambda: ours(x, y), lambda: compiled(*arrays), lambda: peers[best](x, y)
    direct, warm, peer = race(runs, 1 if results[best][0] > 0.3 else 3)[1]
    times = fresh(first_time, ours, shape), direct, warm, peer
    job = name, f"{shape[0]:,} × {shape[1]}"
    return *job, *(f"{1000 * t:.0f}" for t in times), best, f"{error(ours(x, y)):.0e}"


def rows():
    dtypes = np.float64, np.float32
    for shape, a in SHRINKAGES.items():
        # "svd" can't shrink.
        peers = {
            f"{solver}, {dtype.__name__}": functools.partial(lda, solver, dtype, shrinkage=a)
            for solver in ["lsqr", "eigen"] + ["svd"] * (a == 0)
            for dtype in dtypes
        }
        ours = functools.partial(fisher, shrinkage=a)
        yield compare(f"`fisher`, shrinkage {a}", shape, ours, peers)
    for shape in SHRINKAGES:
        peers = {f"NumPy, {dtype.__name__}": functools.partial(leace, dtype) for dtype in dtypes}
        yield compare("`eraser` and `erase`", shape, erased, peers, change=True)


if __name__ == "__main__":
    print(hardware())
    times = ["First call (ms)", "Direct (ms)", "Warm `jit` (ms)", "Peer (ms)"]
    print_table(["Job", "x", *times, "Fastest peer", "Our error"], rows())
