"""Few-shot heads: value and gradient in x, under `vmap` over 100 episodes of 25 × 64."""

import functools

import jax
import numpy as np

import jaxdisc as jd
from benchmarks.speed import data
from benchmarks.speed.ours import first_and_warm
from benchmarks.timing import fresh, hardware, print_table

WAYS, LABELS = 5, np.arange(25) % 5
EACH_WAY = np.arange(WAYS)[:, None] == LABELS
HEADS = {
    "hinge": functools.partial(jd.solve, y=EACH_WAY, loss=jd.losses.hinge),
    "ridge": functools.partial(jd.solve, y=EACH_WAY, loss=jd.losses.squared),
    "softmax": functools.partial(jd.solve_softmax, y=LABELS),
}


def times(name):
    """Return the first and the warm time. It runs in a fresh process."""
    x = jax.block_until_ready(jax.device_put(data.gaussian(100, 25, 64)[0]))
    step = jax.jit(jax.vmap(jax.value_and_grad(lambda x: (HEADS[name](x).plane.w ** 2).sum())))
    return first_and_warm(lambda: step(x))[:2]


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    rows = [[name, *(f"{t:.3g}" for t in fresh(times, name))] for name in HEADS]
    print_table(["Head", "First compiled call (s)", "Warm (s)"], rows)
