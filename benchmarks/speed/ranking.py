"""`classify`, `nearest` and `auc` for many planes: python -m benchmarks.speed.ranking"""

import functools

import jax
import numpy as np

import jaxdisc as jd
from benchmarks.timing import first_call, hardware, print_table, race, working_megabytes

N, D, PLANES = 1_000_000, 64, 1024
BLOCK = 2000


def data(n, planes):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((rows, D), dtype=np.float32) for rows in (n, planes))
    return jd.Hyperplane(w, w[:, 0]), x, x[:, 0] + rng.standard_normal(n) > 0


@jax.jit
def compiled_products(w, x):
    """Compute every score a block at a time, and keep only enough that none can be skipped."""

    def block(x):
        return jax.lax.optimization_barrier(jax.numpy.matmul(w, x.T, precision="highest"))[0, 0]

    return jax.lax.map(block, x.reshape(-1, BLOCK, D))


def numpy_products(w, x):
    out = np.empty((len(w), BLOCK), x.dtype)
    for rows in x.reshape(-1, BLOCK, D):
        np.matmul(w, rows.T, out=out)


def selection():
    """Time each function against the bare products, in whichever library is faster at them."""
    (w, b), x, _ = data(N, PLANES)
    planes, points = jax.device_put((jd.Hyperplane(w, b), x))
    jobs = {
        "`classify`": jd.classify,
        "`jit(classify)`": jax.jit(jd.classify),
        **{f"`nearest`, k = {k}": functools.partial(jd.nearest, k=k) for k in (10, 1000)},
        "`vmap(nearest)`, k = 10": jax.vmap(functools.partial(jd.nearest, k=10), (0, None)),
    }
    bare = [lambda: numpy_products(w, x), lambda: compiled_products(planes.w, points)]
    first, warm = race([functools.partial(job, planes, points) for job in jobs.values()] + bare, 1)
    products = min(warm[-2:])
    print(f"The bare products take {warm[-2]:.3g} s in NumPy, and {warm[-1]:.3g} s in JAX.\n")
    return [
        [name, f"{cold:.3g}", f"{hot:.3g}", f"{hot / products:.2f}", f"{memory:.1f}"]
        for (name, job), cold, hot in zip(jobs.items(), first, warm, strict=False)
        for memory in [working_megabytes(job, planes, points)]
    ]


def loop(planes, x, y):
    """Return `roc_auc_score` of each plane, with a thread for each core."""
    from joblib import Parallel, delayed
    from sklearn.metrics import roc_auc_score

    scores = planes.w @ x.T + planes.b[:, None]
    return np.array(Parallel(-1, prefer="threads")(delayed(roc_auc_score)(y, f) for f in scores))


def areas(n, count):
    arguments = data(n, count)
    direct, ours = first_call(functools.partial(jd.auc, *arguments))
    compiled, on_device = jax.jit(jd.auc), jax.device_put(arguments)
    _, (warm, peer) = race([lambda: compiled(*on_device), lambda: loop(*arguments)], 1)
    np.testing.assert_allclose([ours, compiled(*on_device)], [loop(*arguments)] * 2, atol=1e-6)
    more = data(1, 16 * count)[0]
    memory = (working_megabytes(jd.auc, p, *on_device[1:]) for p in (on_device[0], more))
    times = f"{direct:.3g}", f"{peer / direct:.3g}×", f"{warm:.3g}", f"{peer / warm:.3g}×"
    return [f"{count} planes, {n:,} rows", *times, f"{peer:.3g}", *(f"{m:.0f}" for m in memory)]


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    header = [f"{PLANES} planes, {N:,} × {D}", "First call (s)", "Warm (s)", "Over the products"]
    print_table([*header, "Working memory (MB)"], selection())
    header = ["`auc`", "First call (s)", "Ratio", "Warm, compiled (s)", "Ratio", "The loop (s)"]
    header += ["Working memory (MB)", "With 16 times the planes"]
    print_table(header, [areas(10_000, 1024), areas(N, 16)])
