"""Train a feature map through an SVM, so that three images of each of two digits are enough.

An episode fits the SVM to its support images and is scored on its queries. The gradient of that
score goes back through the SVM's optimum. Held-out episodes use images that training never saw.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxdisc as jd

SHOTS, QUERIES, EPISODES, WIDTH, STEPS = 3, 10, 16, 8, 150
images, digits = load_digits(return_X_y=True)
images = np.float32(images / 16)
held_out = np.arange(len(images)) >= 1200
rng = np.random.default_rng(0)
# An episode alternates between its two digits, and its support images come first.
y = np.arange(2 * (SHOTS + QUERIES)) % 2
support, query = slice(2 * SHOTS), slice(2 * SHOTS, None)


def episodes(pool):
    def draw(digit):
        return rng.choice(np.flatnonzero(pool & (digits == digit)), SHOTS + QUERIES, replace=False)

    pairs = (rng.choice(10, 2, replace=False) for _ in range(EPISODES))
    return images[np.array([np.column_stack([draw(a), draw(b)]).ravel() for a, b in pairs])]


def score(weight, episode):
    z = jnp.tanh(episode @ weight)
    plane = jd.solve(z[support], y[support], loss=jd.losses.hinge).plane
    return jd.margin_loss(plane, z[query], y[query]), jd.accuracy(plane, z[query], y[query])


optimizer = optax.adam(0.02)


@jax.jit
def step(weight, state, batch):
    def mean_score(weight):
        return jax.tree.map(jnp.mean, jax.vmap(score, (None, 0))(weight, batch))

    gradient, accuracy = jax.grad(mean_score, has_aux=True)(weight)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(weight, updates), state, accuracy


weight = jnp.asarray(rng.normal(size=(64, WIDTH)) / 8, jnp.float32)
state = optimizer.init(weight)
tests = [episodes(held_out) for _ in range(20)]


def held_out_accuracy():
    # Dropping a step's update leaves an evaluation, with no second program to compile.
    return np.mean([step(weight, state, batch)[2] for batch in tests])


print(f"held-out accuracy before {held_out_accuracy():.3f}")
for _ in range(STEPS):
    weight, state, _ = step(weight, state, episodes(~held_out))
print(f"held-out accuracy after {held_out_accuracy():.3f}")
