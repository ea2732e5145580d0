"""Time a solve's value and gradient in x against the solve alone, and size the gradient's memory.

python benchmarks/derivatives.py [hinge logistic max_margin ...]
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import hardware, print_table, race, working_megabytes

import jaxdisc as jd

SOLVERS = ["logistic", "exponential", "squared_hinge", "smooth_hinge", "hinge", "max_margin"]
TALL, WIDE = (20_000, 100), (200, 5_000)
CASES = [*((name, TALL) for name in SOLVERS), ("logistic", WIDE), ("hinge", WIDE)]
STEP_LIMITS = 20, 20_000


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


def value(name, x, y, max_steps=2000):
    """Return a number that depends on the whole plane, and the status."""
    if name == "max_margin":
        result = jd.max_margin(x, y, max_steps=max_steps)
    else:
        result = jd.solve(x, y, loss=getattr(jd.losses, name), max_steps=max_steps)
    return jnp.sum(result.plane.w) + result.plane.b, result.status


def with_gradient(name, **options):
    return jax.value_and_grad(functools.partial(value, name, **options), has_aux=True)


def times(name, shape):
    x, y = problem(name, shape)
    programs = jax.jit(functools.partial(value, name)), jax.jit(with_gradient(name))
    _, (alone, both) = race([functools.partial(f, x, y) for f in programs], repeats=3)
    (_, status), gradient = programs[1](x, y)
    assert jnp.isfinite(gradient).all()
    figures = f"{alone:.3f}", f"{both:.3f}", f"{both / alone:.2f}"
    return name, "{:,} x {:,}".format(*shape), jd.Status(status).name, *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("solvers", nargs="*", help=f"any of {', '.join(SOLVERS)}; default all")
    names = parser.parse_args().solvers or SOLVERS
    if unknown := set(names) - set(SOLVERS):
        parser.error(f"unknown solvers: {', '.join(sorted(unknown))}")
    print(hardware(), end="\n\n")
    print_table(
        ["Solver", "x", "Status", "Solve (s)", "Value and gradient (s)", "Ratio"],
        [times(name, shape) for name, shape in CASES if name in names],
    )
    name, data = names[0], problem(names[0], TALL)
    sizes = [working_megabytes(with_gradient(name, max_steps=m), *data) for m in STEP_LIMITS]
    print_table(
        ["max_steps", f"Working memory of the {name} gradient (MB)"],
        [(limit, f"{size:.1f}") for limit, size in zip(STEP_LIMITS, sizes, strict=True)],
    )


if __name__ == "__main__":
    main()
