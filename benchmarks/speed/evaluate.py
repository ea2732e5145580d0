"""Speed and memory of measuring planes against points: python -m benchmarks.speed.evaluate"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdisc as jd
from benchmarks.timing import first_call, hardware, print_table, race, working_megabytes

D, PLANES = 128, 4096
each_plane = jax.vmap(jd.margin, (0, None, None))


def data(n, planes=()):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((n, D), dtype=np.float32))
    w = jnp.asarray(rng.standard_normal((*planes, D), dtype=np.float32))
    return jax.block_until_ready((jd.Hyperplane(w, w[..., 0]), x, jnp.sign(x[:, 0])))


def formula(plane, x, y):
    f = jnp.matmul(x, plane.w, precision="highest") + plane.b
    return jnp.min(y * f) / jnp.linalg.norm(plane.w)


def compare(pairs, runs, repeats):
    first, warm = (dict(zip(runs, t, strict=True)) for t in race(list(runs.values()), repeats))
    return [
        [
            ours,
            f"{first[ours] * 1e3:.4g}",
            f"{warm[ours] * 1e3:.4g}",
            peer,
            f"{first[peer] * 1e3:.4g}",
            f"{warm[peer] * 1e3:.4g}",
            f"{warm[ours] / warm[peer]:.2f}",
        ]
        for ours, peer in pairs
    ], warm


def one_plane():
    plane, x, y = data(1_000_000)
    gradient = jax.jit(jax.value_and_grad(jd.margin_loss))
    margin, loss = "`margin`, 1 plane", "value and gradient of `margin_loss`, 1 plane"
    narrow, half = "`margin`, 1 plane, bfloat16", jax.block_until_ready(x.astype(jnp.bfloat16))
    compiled, traced = jax.jit(jd.margin), "`jit(margin)`, 1 plane"
    runs = {
        margin: lambda: jd.margin(plane, x, y),
        traced: lambda: compiled(plane, x, y),
        narrow: lambda: jd.margin(plane, half, y),
        loss: lambda: gradient(plane, x, y),
        "`x.sum()`": x.sum,
    }
    pairs = [(job, "`x.sum()`") for job in (margin, traced, loss)]
    rows, warm = compare([*pairs, (narrow, margin)], runs, 15)
    print(f"`margin` of one plane reads x at {x.nbytes / warm[margin] / 1e9:.1f} GB/s.\n")
    return rows


def many_planes():
    plane, x, y = data(100_000, (PLANES,))
    plain = jax.jit(jax.vmap(formula, (0, None, None)))
    host_w, host_x = np.asarray(plane.w), np.asarray(x)
    stacked, mapped = f"`margin`, {PLANES} planes", f"`vmap(margin)`, {PLANES} planes"
    matmul, naive = "NumPy's matmul alone", "`jit(vmap)` of the formula"
    loss, traced_loss = f"`margin_loss`, {PLANES} planes", "the same under `jit`"
    compiled = jax.jit(jd.margin_loss)
    runs = {
        stacked: lambda: jd.margin(plane, x, y),
        loss: lambda: jd.margin_loss(plane, x, y),
        traced_loss: lambda: compiled(plane, x, y),
        mapped: lambda: each_plane(plane, x, y),
        matmul: lambda: host_w @ host_x.T,
        naive: lambda: plain(plane, x, y),
    }
    rows, _ = compare(
        [(stacked, matmul), (mapped, matmul), (mapped, naive), (loss, traced_loss)], runs, 2
    )
    np.testing.assert_allclose(runs[stacked](), runs[naive](), rtol=1e-5)
    np.testing.assert_allclose(runs[mapped](), runs[naive](), rtol=1e-5)
    return rows


@contextlib.contextmanager
def backend_started():
    """Start JAX's backend, as a process does once for its first array."""
    yield jax.device_put(0.0)


def small_calls():
    rng = np.random.default_rng(0)
    x, w, b = rng.normal(size=(500, 20)), rng.normal(size=20), 0.1
    y = np.sign(x[:, 0])
    jobs = {
        jd.margin: ((x, y), lambda: np.min(y * (x @ w + b)) / np.linalg.norm(w)),
        jd.accuracy: ((x, y), lambda: np.mean((x @ w + b > 0) == (y > 0))),
        jd.project: ((x,), lambda: x - np.outer(x @ w + b, w / (w @ w))),
    }
    for function, (data, plain) in jobs.items():
        run = functools.partial(function, (w, b), *data)
        times = first_call(run, backend_started)[0], *race([run, plain], 200)[1]
        yield f"`{function.__name__}`", *(f"{1e3 * t:.2g}" for t in times)


def memory():
    def gradient(function):
        return jax.grad(lambda *arguments: function(*arguments).sum())

    def smooth(*arguments):
        return jd.smooth_margin(*arguments, temperature=0.1)

    jobs = {
        "`margin`": jd.margin,
        "`vmap(margin)`": each_plane,
        "gradient of `margin`": gradient(jd.margin),
        "`vmap(grad(margin))`": jax.vmap(jax.grad(jd.margin), (0, None, None)),
        "`accuracy`": jd.accuracy,
        "gradient of `smooth_margin`": gradient(smooth),
        "gradient of `margin_loss`": gradient(jd.margin_loss),
    }
    plane = data(1, (PLANES,))[0]

    def megabytes(job, n, dtype=jnp.float32):
        x, y = jax.ShapeDtypeStruct((n, D), dtype), jax.ShapeDtypeStruct((n,), jnp.float32)
        return f"{working_megabytes(job, plane, x, y):.1f}"

    rows = [
        [name, megabytes(job, 100_000), megabytes(job, 1_000_000)] for name, job in jobs.items()
    ]
    narrow = [megabytes(jd.margin, n, jnp.bfloat16) for n in (100_000, 1_000_000)]
    return [*rows, ["`margin` on bfloat16", *narrow]]


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    header = ["Job", "First call (ms)", "Warm (ms)", "Against", "Its first call (ms)"]
    header += ["Its warm time (ms)", "Warm time ratio"]
    print_table(header, one_plane() + many_planes())
    print_table(["500 × 20", "First call (ms)", "Repeated (ms)", "Plain NumPy (ms)"], small_calls())
    print_table([f"{PLANES} planes", "MB at 100,000 rows", "MB at 1,000,000 rows"], memory())
