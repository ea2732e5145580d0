"""Train a feature map through a solver, so that three images of each digit are enough.

An episode fits a head to its support images and is scored on its queries. The gradient of that
score goes back through the head's optimum. Held-out episodes use images that training never saw.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxdisc as jd

SHOTS, QUERIES, EPISODES, WIDTH, STEPS = 3, 10, 16, 8, 150
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--head", choices=["svm", "softmax", "ridge"], default="svm")
parser.add_argument("--ways", type=int, choices=range(2, 11), default=2, help="digits an episode")
options = parser.parse_args()
ways = options.ways

images, digits = load_digits(return_X_y=True)
images = np.float32(images / 16)
held_out = np.arange(len(images)) >= 1200
rng = np.random.default_rng(0)
# An episode takes its digits in turn, and its support images come first.
y = np.arange(ways * (SHOTS + QUERIES)) % ways
support, query = slice(ways * SHOTS), slice(ways * SHOTS, None)


def episodes(pool):
    def draw(digit):
        return rng.choice(np.flatnonzero(pool & (digits == digit)), SHOTS + QUERIES, replace=False)

    choices = (rng.choice(10, ways, replace=False) for _ in range(EPISODES))
    return images[np.array([np.column_stack([draw(k) for k in ks]).ravel() for ks in choices])]


def head(z, y):
    """Return a plane for each digit: a softmax, or each digit against the rest."""
    if options.head == "softmax":
        return jd.solve_softmax(z, y, n_classes=ways).plane
    loss = jd.losses.hinge if options.head == "svm" else jd.losses.squared
    return jd.solve(z, y == np.arange(ways)[:, None], loss=loss).plane


def score(weight, episode):
    z = jnp.tanh(episode @ weight)
    queries = head(z[support], y[support]), z[query], y[query]
    return jd.softmax_loss(*queries), jd.class_accuracy(*queries)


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
