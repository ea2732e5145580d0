"""Safe screening: spare a proof the exact sums of features that are far from entering.

If a plain sum puts |vⱼ| below the L1 weight by more than its error, feature j adds nothing to the
gap or to the subgradient. By Cauchy and Schwarz, changing α by δ moves vⱼ by at most ‖δ‖‖zⱼ‖.
"""

from collections.abc import Callable

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._methods.proximal_newton import ProximalIterate, put_features, take_features
from jaxdisc._methods.proximal_proof import Proof
from jaxdisc._methods.task import Task
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, norm, positive_or_one

# Screening pays for dense rows of at least this length, if it leaves at most this part of them.
_LONG_ROW, _PART = 1024, 4
# A feature is left out if it stays inactive while α changes by this share.
_CHANGE = 1e-3


def column_lengths(design: Design) -> Array | None:
    """Return bounds on the length of each column, centred or not, or None if it won't pay."""
    (n, d), offset = design.shape, design.offset
    if d < _LONG_ROW or design.size.nonzeros is not None:
        return None
    return xp.sqrt(design.squares(xp.ones(n, offset.dtype))) + 2 * n**0.5 * xp.abs(offset)


def screened(
    prove: Callable[[Task, ProximalIterate], Proof], task: Task, it: ProximalIterate
) -> Proof:
    """Return `prove(task, it)`, from a few features alone where the backend can pick those."""
    if task.column_lengths is None:
        return prove(task, it)
    problem, d, mass = task.original, task.size.d, norm(it.alpha)[..., None]
    lengths = xp.broadcast_to_rank(task.column_lengths, it.u.ndim)
    v = problem.sums(it.alpha)[0]
    room = task.l1_ratio - xp.abs(v) - dot_rounding(v, task.size.n) * xp.max(mass) * lengths
    near = xp.any(((it.u != 0) | ~(room > _CHANGE * mass * lengths)).reshape(-1, d), axis=0)
    size = xp.room_for(xp.sum(near), d)
    if _PART * size > d:
        return prove(task, it)

    index = xp.top_k(near.astype(v.dtype), size)
    design = problem.design.columns(index)
    few = prove(
        task._replace(data=task.data._replace(original=design, reduced=design)),
        it._replace(u=take_features(it.u, index), v=take_features(it.v, index)),
    )
    zeros, found = xp.zeros_like(v), few.certificate
    plane = found.plane._replace(w=put_features(zeros, index, found.plane.w))
    proof = few._replace(
        certificate=found._replace(plane=plane),
        it=few.it._replace(u=it.u, v=put_features(v, index, few.it.v)),
        noise=put_features(zeros, index, few.noise),
    )

    def change(alpha: Array) -> Array:
        # Balancing α, or centring x at its mean, would move v by a share of its terms.
        total = xp.abs(xp.sum(problem.signed(alpha), axis=-1)) * int(task.fit_intercept)
        share = 2 * total / positive_or_one(xp.sum(xp.abs(alpha), axis=-1))
        return norm(alpha - it.alpha)[..., None] + share[..., None] * mass

    moved = xp.maximum(change(found.alpha), change(few.it.alpha)) * lengths
    holds = xp.all(xp.broadcast_to_rank(near, v.ndim) | (moved < room))
    return xp.when(~holds, lambda: prove(task, it), proof)
