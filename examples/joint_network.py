"""Train a small network with its plane, so that two rings become separable in its features."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import make_circles

import jaxdisc as jd

WIDTH = 16
x, y = make_circles(200, noise=0.05, factor=0.5, random_state=0)
optimizer = optax.adam(0.03)


def features(network, x):
    return jnp.tanh(x @ network["weight"] + network["bias"])


def loss(params):
    network, plane = params
    return jd.margin_loss(plane, features(network, x), y, loss=jd.losses.squared_hinge)


@jax.jit
def step(params, state):
    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


network_key, plane_key = jax.random.split(jax.random.key(0))
network = {"weight": jax.random.normal(network_key, (2, WIDTH)), "bias": jnp.zeros(WIDTH)}
params = network, jd.random_plane(plane_key, WIDTH)  # a Hyperplane is a pytree like any other
state = optimizer.init(params)
for _ in range(300):
    params, state = step(params, state)

network, plane = params
z = features(network, x)
print(f"accuracy {jd.accuracy(plane, z, y):.3f}, margin {jd.margin(plane, z, y):.3f}")
