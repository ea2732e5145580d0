"""Time `fit` against a bare optax loop: python -m benchmarks.speed.search"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdisc as jd
from benchmarks.timing import fresh, hardware, once, print_table, race

N, D, RATES, STEPS = 500, 20, 64, 1000
OPTIMIZERS = {"the default": None, "`optax.adam`": optax.adam(1e-2)}


def bare(optimizer, x, y):
    """Take a fixed number of steps on the mean logistic loss, with no checks."""
    optimizer = optax.with_extra_args_support(optimizer)

    def loss(plane):
        return jnp.mean(jax.nn.softplus(-y * (x @ plane[0] + plane[1])))

    def step(carry, _):
        plane, state = carry
        value, grad = jax.value_and_grad(loss)(plane)
        updates, state = optimizer.update(grad, state, plane, value=value, grad=grad, value_fn=loss)
        return (optax.apply_updates(plane, updates), state), None

    plane = jnp.zeros(x.shape[1]), jnp.zeros(())
    return jax.lax.scan(step, (plane, optimizer.init(plane)), length=STEPS)[0][0]


def compile_seconds(name, ours):
    optimizer = OPTIMIZERS[name]
    run = functools.partial(bare, optimizer or optax.lbfgs())
    run = functools.partial(jd.fit, optimizer=optimizer) if ours else run
    arguments = jax.ShapeDtypeStruct((N, D), np.float32), jax.ShapeDtypeStruct((N,), np.float32)
    jax.jit(abs).lower(arguments[0]).compile()  # The compiler's own start is no part of a job.
    return once(lambda: jax.jit(run).lower(*arguments).compile())[0]


def compiling(name):
    times = [[fresh(compile_seconds, name, ours) for ours in (True, False)] for _ in range(3)]
    return f"compiling, with {name}", *np.min(times, axis=0)


def sweeps():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((N, D), np.float32)
    data = jax.device_put((x, np.sign(x[:, 0] + rng.standard_normal(N, np.float32))))
    rates = jnp.logspace(-4, -1, RATES)

    def every_step(optimizer, x, y):
        options = {"target_margin": np.inf, "rtol": 0, "max_steps": STEPS}
        return jd.fit(x, y, optimizer=optimizer, **options).plane

    def swept(run, make):
        sweep = jax.jit(jax.vmap(lambda rate, *data: run(make(rate), *data), (0, None, None)))
        return lambda: sweep(rates, *data)

    for make in optax.sgd, optax.adam:
        runs = swept(every_step, make), swept(bare, make)
        np.testing.assert_allclose(runs[0]()[0], runs[1]()[0], atol=1e-2)
        yield f"warm, {RATES} rates of `optax.{make.__name__}`", *race(runs, 10)[1]


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    rows = [*map(compiling, OPTIMIZERS), *sweeps()]
    rows = [[job, f"{ours:.3g}", f"{peer:.3g}", f"{ours / peer:.2f}"] for job, ours, peer in rows]
    print_table(["Job", "`fit` (s)", "The bare loop (s)", "Time ratio"], rows)
