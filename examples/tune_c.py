"""Tune C by descending the held-out loss, with its gradient taken through the solver."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import jaxdisc as jd

x, y = load_breast_cancer(return_X_y=True)
train = np.arange(len(x)) % 2 == 0
x = (x - x[train].mean(axis=0)) / x[train].std(axis=0)


@jax.jit
@jax.value_and_grad
def held_out_loss(log_c):
    plane = jd.solve(x, y, C=jnp.exp(log_c), where=train).plane
    return jd.margin_loss(plane, x, y, where=~train)


optimizer = optax.adam(optax.cosine_decay_schedule(0.5, 60), b1=0.5, b2=0.9)
log_c = jnp.log(np.float32(1e-3))
state = optimizer.init(log_c)
for step in range(61):
    loss, slope = held_out_loss(log_c)
    if step % 15 == 0:
        print(f"step {step:2}: C {np.exp(log_c):.3f}, held-out loss {loss:.3f}, slope {slope:+.4f}")
    update, state = optimizer.update(slope, state)
    log_c += update
