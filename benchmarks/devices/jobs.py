"""The timed jobs of `device.py`. Their data is drawn on the device."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdisc as jd
from benchmarks.timing import once

matmul = functools.partial(jnp.matmul, precision="highest")
REPEATS, MOST_LBFGS_STEPS = 10, 2000


class Row(NamedTuple):
    """Seconds of jaxdisc, and the name and seconds of the limit and of the baseline."""

    job: str
    first: float
    warm: float
    limit: tuple[str, float]
    baseline: tuple[str, float]
    result: str
    right: bool

    def __str__(self):
        limit, baseline = self.limit[1], self.baseline[1]
        cells = (
            self.job,
            f"{self.first:.1f} s",
            f"{1e3 * self.warm:.3g} ms",
            f"{self.warm / limit:.2f}× {self.limit[0]} ({1e3 * limit:.3g} ms)",
            f"{baseline / self.warm:.2f}× as fast as {self.baseline[0]} ({1e3 * baseline:.4g} ms)",
            self.result + " WRONG" * (not self.right),
        )
        return "| " + " | ".join(cells) + " |"


def timed(function, *arguments):
    """Return the seconds of the first call under `jit`, the least of later ones, and the result."""
    run = functools.partial(jax.jit(function), *arguments)
    first, result = once(run)
    times = [once(run)[0]]
    while len(times) < REPEATS and sum(times) < 1:
        times.append(once(run)[0])
    return first, min(times), result


def warm(function, *arguments):
    return timed(function, *arguments)[1]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def activations(n, d, problems):
    """Return ReLU features whose spectrum follows a power law, and noisy linear labelings."""
    keys = jax.random.split(jax.random.key(0), 4)
    latent = jax.random.normal(keys[0], (n, d))
    mixing = jax.random.normal(keys[1], (d, d)) / jnp.arange(1, d + 1)[:, None]
    x = jax.nn.relu(latent @ mixing)
    f = jax.random.normal(keys[2], (problems, d)) @ x.T
    f = (f - f.mean(axis=1, keepdims=True)) / f.std(axis=1, keepdims=True)
    return x, 3 * f + jax.random.logistic(keys[3], f.shape) > 0


def margin(planes, n, d, shrink):
    x, (y,) = activations(n // shrink, d, 1)
    plane = jd.random_plane(jax.random.key(1), d, shape=() if planes == 1 else planes)

    def plain(plane, x, y):
        f = matmul(plane.w, x.T) + plane.b[..., None]
        return jnp.min(jnp.where(y, f, -f), axis=-1) / jnp.linalg.norm(plane.w, axis=-1)

    first, seconds, ours = timed(jd.margin, plane, x, y)
    _, baseline, expected = timed(plain, plane, x, y)
    limit = "the bare product", warm(lambda w, x: matmul(w, x.T), plane.w, x)
    error = float(jnp.max(jnp.abs(ours / expected - 1)))
    result = f"differs by {error:.1g}; a bare read takes {1e3 * warm(jnp.sum, x):.3g} ms"
    job = f"`margin`, {planes} × {len(x):,} × {d}"
    return Row(job, first, seconds, limit, ("the formula", baseline), result, error < 1e-4)


def lbfgs(loss, x, y, goal):
    """Run optax's L-BFGS until its objective is within 1e-4 of the goal's, and its w within 1%."""
    centre, optimizer = x.mean(axis=0), optax.lbfgs()

    def objective(plane):
        f = matmul(x, plane[0]) + (plane[1] - matmul(centre, plane[0]))
        return matmul(plane[0], plane[0]) / 2 + jnp.sum(loss(jnp.where(y, f, -f)))

    def short(loop):
        (w, _), state = loop
        far = jnp.linalg.norm(w - goal.plane.w) > 1e-2 * jnp.linalg.norm(goal.plane.w)
        far |= optax.tree.get(state, "value") > (1 + 1e-4) * goal.objective
        return far & (optax.tree.get(state, "count") < MOST_LBFGS_STEPS)

    def step(loop):
        plane, state = loop
        value, grad = optax.value_and_grad_from_state(objective)(plane, state=state)
        updates, state = optimizer.update(
            grad, state, plane, value=value, grad=grad, value_fn=objective
        )
        return optax.apply_updates(plane, updates), state

    zero = jnp.zeros(x.shape[1]), jnp.zeros(())
    return optax.tree.get(jax.lax.while_loop(short, step, (zero, optimizer.init(zero)))[1], "count")


def solve(name, problems, n, d, shrink):
    problems, n = (problems // shrink, n) if problems > 1 else (1, n // shrink)
    (x, y), loss = activations(n, d, problems), getattr(jd.losses, name)
    y = y if problems > 1 else y[0]
    first, seconds, result = timed(functools.partial(jd.solve, loss=loss), x, y)
    peer = functools.partial(lbfgs, loss)
    _, baseline, steps = timed(jax.vmap(peer, (None, 0, 0)) if problems > 1 else peer, x, y, result)
    product = warm(lambda w, x: matmul(w, x.T), result.plane.w, x)
    converged = np.mean(np.asarray(result.status) == jd.Status.CONVERGED)
    return Row(
        f"`solve`, {name}, {problems} × {n:,} × {d}",
        first,
        seconds,
        ("the bare product", product),
        (f"{steps.max()} steps of L-BFGS", baseline),
        f"{converged:.0%} converged in {result.steps.max()} steps",
        converged == 1,
    )


JOBS = {
    "margin": functools.partial(margin, 1, 2**23, 256),
    "margins": functools.partial(margin, 4096, 2**18, 128),
    "logistic": functools.partial(solve, "logistic", 1, 2**21, 512),
    "logistic-batch": functools.partial(solve, "logistic", 4096, 4096, 196),
    "squared-hinge-batch": functools.partial(solve, "squared_hinge", 4096, 4096, 196),
}
