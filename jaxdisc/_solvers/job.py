"""A batch of problems that share x: what they have in common, and what each has of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import sample_centre
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import matmul
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._solvers.design import Blocks
from jaxdisc._solvers.offsets import offset_by
from jaxdisc._solvers.problem import Problem, posed
from jaxdisc._solvers.rounding import Fold, Goal

# From this many nonzeros on, a step spends its time in kernels, which threads can share.
_THREADED = 2**17


class Job(NamedTuple):
    """What all the problems of a call have in common, and shapes its program.

    Attributes:
        loss: A `Loss` or a `CrossEntropy`.
        penalised: False for C = inf.
        dtype: That of the results.
        x_eps: The rounding of x as it was given.
        polished: Whether to go on past the tolerance, and return an anchor, for a derivative.
        free: How many features a `penalty_factor` may leave unpenalised.
    """

    loss: Any
    fit_intercept: bool
    penalised: bool
    dtype: Any
    x_eps: float
    polished: bool = False
    free: int = 0

    def size(self, x: Any) -> Size:
        return Size.of(x)._replace(classes=getattr(self.loss, "classes", 1))

    def goal(self, centre: Array, rtol: Any, x: Any = None, kept: Array | None = None) -> Goal:
        """Return the goal. For a problem with a mask of its own, pass x and its `kept` rows."""
        fold = None
        if kept is not None and self.fit_intercept and not isinstance(x, Sparse):
            middle = sample_centre(x, kept, True, centre.dtype)[0] - centre
            fold = Fold(middle, Blocks(x, xp.zeros_like(centre), 1.0, xp.bool_(True)))
        return Goal(centre, rtol, self.dtype, self.x_eps, self.polished, fold=fold)

    def posed(
        self,
        design: Any,
        width: int,
        labels: Array,
        cost: Array,
        l1_ratio: Any = None,
        factor: Array | None = None,
        offset: Array | None = None,
    ) -> Any:
        options = self.fit_intercept, self.penalised, l1_ratio, factor
        problem = posed(self.loss, design, width, labels, cost, *options)
        return problem if offset is None else offset_by(problem, offset)


class Batch(NamedTuple):
    """What differs between problems. Each array leads with the batch's axes, or 1 where shared.

    A removed row has weight 0, and a status other than 0 is that of bad input.
    """

    labels: Array
    weight: Array
    C: Array
    status: Array
    rtol: Any
    max_steps: Array
    init: Hyperplane | None
    l1_ratio: Array | None = None
    factor: Array | None = None
    offset: Array | None = None

    @property
    def has_folds(self) -> bool:
        """Whether the problems may keep different rows."""
        return self.weight.size > self.weight.shape[-1]


def map_problems(
    run: Callable[[Any], Any], operands: Any, shape: tuple[int, ...], size: Size, most: int
) -> Any:
    """Return `run` of each problem, at `most` so many at a time."""
    # BLAS keeps the cores busy with dense rows.
    over = xp.map_in_threads if (size.nonzeros or 0) >= _THREADED else xp.map_axes
    return over(run, operands, shape, range(len(shape)), most)


def initial_plane(problem: Problem, centre: Array, init: Hyperplane | None) -> Array | None:
    """Return `init` as θ. A class that it lacks gets the b of the least likely one."""
    if init is None:
        return None
    b = xp.where(init.b == -xp.inf, xp.min(xp.where(xp.isfinite(init.b), init.b, xp.inf)), init.b)
    c = (b + matmul(init.w, centre) - problem.base) * float(problem.fit_intercept)
    return problem.centred(xp.concatenate([init.w, c[..., None]], axis=-1))


def with_status(job: Job, status: Array, numbers: tuple[Array, ...]) -> list[Array]:
    """Return the numbers in the result's dtype, or NaN if the status is that of bad input."""
    one_or_nan = xp.where(status == 0, job.dtype.type(1), xp.nan)
    return [one_or_nan * a.astype(job.dtype) for a in numbers]
