"""Feasible multipliers for the certificate of a softmax with an L1 penalty."""

from jax import Array

from jaxdisc._linalg.factor import inverse_root
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._model.softmax import Softmax
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul, positive_or_one, two_sum


def balanced(problem: Softmax, it: Iterate) -> tuple[Array, Array, Array]:
    """Return a Newton step in the intercepts, and the multipliers it leads to, in two parts.

    They sum to 0 over the rows by that step, and over the classes by construction.
    """
    assert it.low is not None
    alpha, low = problem.conserved(it.alpha, it.low)
    if not problem.fit_intercept:
        return xp.zeros_like(it.c), alpha, low
    q = problem.probabilities(it.e)
    diagonal, others = xp.sum(problem.curvature(it.e), axis=1), ~xp.eye(len(q), dtype=bool)
    hessian = xp.where(others, -matmul(q * problem.cost[None], q.T), diagonal[None])
    # A shift of all the intercepts has no curvature, so it is given some.
    share = diagonal / positive_or_one(xp.sum(diagonal))
    root = inverse_root(hessian + diagonal[:, None] * share[None])
    total = xp.add(*xp.compensated_sum(alpha.T, low.T))
    dc = problem.centred(matmul(root, matmul(total, root)))
    change = problem.tangent(it.e)(xp.broadcast_to(dc[:, None], it.e.shape))
    return dc, *problem.conserved(*two_sum(alpha, low - change))
