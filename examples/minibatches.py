"""Learn a plane from a stream of minibatches, in a loop of your own."""

import numpy as np
import optax

import jaxdisc as jd

FEATURES, STEPS = 20, 500
rng = np.random.default_rng(0)
truth = rng.normal(size=FEATURES)


def draw(rows):
    x = rng.normal(size=(rows, FEATURES))
    return x, x @ truth + 1 > 0


search = jd.search(optax.adam(optax.cosine_decay_schedule(0.1, STEPS)), l2=1e-4)
state = search.init((np.zeros(FEATURES), 0.0))
for step in range(STEPS):
    state, info = search.step(state, *draw(64))
    if step % 100 == 0:
        print(f"step {step:3}: loss {info.loss:.3f} on its batch")

print(f"held-out accuracy {jd.accuracy(state.plane, *draw(10_000)):.3f}")
