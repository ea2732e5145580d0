"""Time a solve's value and gradient in x against the solve alone, and size the gradient's memory.

python -m benchmarks.speed.derivatives [hinge logistic max_margin ...]
"""

import argparse
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxdisc as jd
from benchmarks.timing import hardware, once, print_table, race

SOLVERS = ["logistic", "exponential", "squared_hinge", "smooth_hinge", "hinge", "max_margin"]
TALL, WIDE = (20_000, 100), (200, 5_000)
CASES = [*((name, TALL) for name in SOLVERS), ("logistic", WIDE), ("hinge", WIDE)]
STEP_LIMITS = 2, 2000
# Each case is repeated until its gradients have taken about this long.
SECONDS = 1.0


def problem(name, shape):
    """Return x and y, which overlap unless `max_margin` needs them apart."""
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=shape), rng.normal(size=shape[1])
    w /= np.linalg.norm(w)
    if name == "max_margin":
        y = x @ w > 0
        x += 0.1 * np.outer(2 * y - 1, w)
    else:
        y = x @ w + 0.5 * rng.normal(size=len(x)) > 0
    return jnp.asarray(x, jnp.float32), jnp.asarray(y)


def value(name, x, y, max_steps=STEP_LIMITS[-1]):
    """Return a number that depends on the whole plane, and the status and steps."""
    if name == "max_margin":
        result = jd.max_margin(x, y, max_steps=max_steps)
    else:
        result = jd.solve(x, y, loss=getattr(jd.losses, name), max_steps=max_steps)
    return jnp.sum(result.plane.w) + result.plane.b, (result.status, result.steps)


def with_gradient(name, **options):
    return jax.value_and_grad(functools.partial(value, name, **options), has_aux=True)


def compiled(function, shape):
    x, y = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:1], bool)
    return jax.jit(function).lower(x, y).compile()


def times(name, shape, programs):
    data = problem(name, shape)
    runs = [functools.partial(program, *data) for program in programs]
    seconds, ((_, (status, _)), gradient) = once(runs[1])
    assert jnp.isfinite(gradient).all()
    _, (alone, both) = race(runs, repeats=max(int(SECONDS / seconds), 3))
    figures = f"{alone:.3f}", f"{both:.3f}", f"{both / alone:.2f}"
    return name, "{:,} x {:,}".format(*shape), jd.Status(status).name, *figures


def memory(name, limit, program):
    (_, (_, steps)), _ = program(*problem(name, TALL))
    return limit, int(steps), f"{program.memory_analysis().temp_size_in_bytes / 1e6:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("solvers", nargs="*", help=f"any of {', '.join(SOLVERS)}; default all")
    names = parser.parse_args().solvers or SOLVERS
    if unknown := set(names) - set(SOLVERS):
        parser.error(f"unknown solvers: {', '.join(sorted(unknown))}")
    print(hardware(), end="\n\n")
    cases, first = [case for case in CASES if case[0] in names], names[0]
    # Compiling takes most of the time, so it uses all cores, and ends before any timing starts.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        start = functools.partial(pool.submit, compiled)
        pairs = {
            (name, shape): (
                start(functools.partial(value, name), shape),
                start(with_gradient(name), shape),
            )
            for name, shape in cases
        }
        limited = start(with_gradient(first, max_steps=STEP_LIMITS[0]), TALL), pairs[first, TALL][1]
    print_table(
        ["Solver", "x", "Status", "Solve (s)", "Value and gradient (s)", "Ratio"],
        [times(*case, [job.result() for job in pair]) for case, pair in pairs.items()],
    )
    print_table(
        ["max_steps", "Steps taken", f"Working memory of the {first} gradient (MB)"],
        [memory(first, n, job.result()) for n, job in zip(STEP_LIMITS, limited, strict=True)],
    )


if __name__ == "__main__":
    main()
