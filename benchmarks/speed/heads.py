"""Few-shot heads: value and gradient in x, under `vmap` over 500 episodes of 25 × 64.

The peers are JAX too: qpax on the hinge's dual, and a ridge as one linear solve. qpax can hang in
jaxlib 0.10.2, whose batched factorisations wait for each other, and then the script must be run
again. Errors are the worst episode's, against jaxdisc in float64, as a share of the norm of its w
or its gradient.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdisc as jd
from benchmarks.speed import data
from benchmarks.speed.ours import first_and_warm
from benchmarks.timing import fresh, hardware, print_table

WAYS, LABELS = 5, np.arange(25) % 5
EACH_WAY = np.arange(WAYS)[:, None] == LABELS
SIGNS = np.where(EACH_WAY, np.float32(1), -1)
# Our own tolerance for w.
ACCURACY = 1e-2


def ours(solver, x, **options):
    return solver(x, **options).plane.w


def qpax_hinge(x, tol):
    """Return w from the dual: the least ½‖Σαyx‖² − Σα, with Σαy = 0 and 0 ≤ α ≤ 1."""
    import qpax

    one, identity = jnp.ones(len(x)), jnp.eye(len(x))
    box = jnp.concatenate([-identity, identity]), jnp.concatenate([0 * one, one])

    def plane(sign):
        rows = sign[:, None] * x
        problem = rows @ rows.T, -one, sign[None], jnp.zeros(1), *box
        return qpax.solve_qp_primal(*problem, solver_tol=tol, target_kappa=tol) @ rows

    return jax.vmap(plane)(SIGNS)


def plain_ridge(x):
    z = x - x.mean(axis=0)
    return jnp.linalg.solve(z @ z.T + jnp.eye(len(z)) / 2, SIGNS.T).T @ z


HEADS = {
    "hinge": functools.partial(ours, jd.solve, y=EACH_WAY, loss=jd.losses.hinge),
    "ridge": functools.partial(ours, jd.solve, y=EACH_WAY, loss=jd.losses.squared),
    "softmax": functools.partial(ours, jd.solve_softmax, y=LABELS),
}
#: The settings of each head's peer, loosest first.
PEERS = {
    "hinge": {f"qpax, tol {t:g}": functools.partial(qpax_hinge, tol=t) for t in (1e-2, 1e-3, 1e-4)},
    "ridge": {"`jnp.linalg.solve`": plain_ridge},
}


def timed(head, x64=False):
    """Return the first and the warm time, w and the gradient. It runs in a fresh process."""

    def square(x):
        w = head(x)
        return (w * w).sum(), w

    with jax.enable_x64(x64):
        x = data.gaussian(500, 25, 64)[0].astype(float if x64 else np.float32)
        x = jax.block_until_ready(jax.device_put(x))
        step = jax.jit(jax.vmap(jax.value_and_grad(square, has_aux=True)))
        first, warm, ((_, w), gradient) = first_and_warm(lambda: step(x))
    return first, warm, np.asarray(w), np.asarray(gradient)


def scored(head, exact):
    """Return the first and the warm time, and the errors of w and of the gradient."""
    first, warm, *found = fresh(timed, head)
    norm = functools.partial(np.linalg.norm, axis=(1, 2))
    return first, warm, *(np.max(norm(a - b) / norm(b)) for a, b in zip(found, exact, strict=True))


def rows_of(name):
    exact = fresh(timed, HEADS[name], True)[2:]
    results = {"jaxdisc": scored(HEADS[name], exact)}
    for label, peer in PEERS.get(name, {}).items():
        if (result := scored(peer, exact))[2] <= ACCURACY or label == [*PEERS[name]][-1]:
            results[label] = result
            break
    return [[name, label, *(f"{a:.3g}" for a in result)] for label, result in results.items()]


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    header = [
        "Head",
        "Solver",
        "First compiled call (s)",
        "Warm (s)",
        "Error of w",
        "Of the gradient",
    ]
    print_table(header, [row for name in HEADS for row in rows_of(name)])
