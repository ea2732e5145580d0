"""The preconditioner of a problem, in the form that suits its size."""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.design import Design
from jaxdisc._linalg.matrix_free import matrix_free
from jaxdisc._linalg.preconditioner import Preconditioner, cholesky, eigenbasis
from jaxdisc._linalg.sampling import sample_rows
from jaxdisc._model.problem import Problem
from jaxdisc._model.softmax import Softmax
from jaxdisc._runtime import costs
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import positive_or_one


class Classwise(NamedTuple):
    """The inverse of each class's own block of a softmax's Hessian, centred over the classes.

    Attributes:
        blocks: A `Preconditioner` whose arrays lead with the classes.
        shared: Its `inverse`, with None for the fields that the classes don't share. Or None.
    """

    problem: Softmax
    blocks: Preconditioner
    shared: Any = None

    @property
    def mean(self) -> Array:
        return self.blocks.mean

    @property
    def intercept_curvature(self) -> Array:
        return self.blocks.intercept_curvature

    def apply(self, g: Array, g0: Array) -> tuple[Array, Array, Array]:
        """Return what `Preconditioner.apply` does."""

        def one(shared: Any, block: Preconditioner, g: Array, g0: Array) -> tuple[Array, ...]:
            if shared is not None:
                own = block.inverse or [None] * len(shared)
                fields = (a if b is None else b for a, b in zip(shared, own, strict=True))
                block = block._replace(inverse=shared._make(fields))
            return block.apply(g, g0)

        du, dc, squares = xp.per_class(one, self.shared, self.blocks, g, g0)
        return self.problem.centred(du), self.problem.centred(dc), xp.sum(squares)


def preconditioner(
    problem: Problem | Softmax,
    weight: Array,
    leverage: Array | None,
    draw: Array,
    active: Array,
    damping: float = 0.0,
) -> Any:
    """Return the inverse Hessian of these curvatures. With a `leverage` it samples the rows."""
    design, centred, size = problem.design, problem.fit_intercept, problem.size

    def block(common: tuple[Design, Array | None, Array, Array], weight: Array) -> Preconditioner:
        (design, leverage, draw, active), sample = common, None
        terms = problem.penalty + damping, centred
        if leverage is not None:
            sample = sample_rows(design.z, weight, 1 + leverage, costs.hessian_rows(size), draw)
        if not size.factored:
            return matrix_free(design, weight, *terms, sample)
        if sample is None:
            return cholesky(design, weight, *terms, active)
        inverse = cholesky(Design(sample.z, design.offset), sample.weight, *terms, active)
        return inverse._replace(intercept_curvature=positive_or_one(xp.sum(weight)))

    common = design, leverage, draw, active
    if isinstance(problem, Problem):
        return block(common, weight)
    if costs.own_hessians(size):
        return Classwise(problem, xp.per_class(block, common, weight))

    def moments(design: Design, weight: Array) -> Preconditioner:
        mean = design.mean(weight, centred)
        return Preconditioner(mean, None, positive_or_one(xp.sum(weight)))

    blocks, pooled = xp.per_class(moments, design, weight), xp.sum(weight, axis=0)
    if not size.factored:
        return Classwise(problem, blocks, block(common, pooled / size.classes).inverse)
    basis = eigenbasis(block(common, pooled))
    scales = xp.per_class(
        lambda b, total: b.root(total)._replace(factor=None), basis, blocks.intercept_curvature
    )
    return Classwise(
        problem, blocks._replace(inverse=scales), basis.root(basis.rows)._replace(scale=None)
    )
