"""The preconditioner of a problem, in the form that suits its size."""

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.matrix_free import matrix_free
from jaxdisc._linalg.preconditioner import Preconditioner, cholesky
from jaxdisc._linalg.sampling import sample_rows
from jaxdisc._model.problem import Problem
from jaxdisc._runtime import costs
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import positive_or_one


def preconditioner(
    problem: Problem,
    weight: Array,
    leverage: Array | None,
    draw: Array,
    active: Array,
    damping: float = 0.0,
) -> Preconditioner:
    """Return the inverse Hessian of these curvatures. With a `leverage` it samples the rows."""
    design, size, sample = problem.design, problem.size, None
    terms = problem.penalty + damping, problem.fit_intercept
    if leverage is not None:
        sample = sample_rows(design.z, weight, 1 + leverage, costs.hessian_rows(size), draw)
    if not size.factored:
        return matrix_free(design, weight, *terms, sample)
    if sample is None:
        return cholesky(design, weight, *terms, active)
    inverse = cholesky(Design(sample.z, design.offset), sample.weight, *terms, active)
    return inverse._replace(intercept_curvature=positive_or_one(xp.sum(weight)))
