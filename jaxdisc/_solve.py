"""`solve`: check the input, and run the solver directly or compiled."""

import contextlib
import dataclasses
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jaxdisc import _solving, losses
from jaxdisc._inputs.arguments import as_count, as_loss, as_parameter, as_rows, as_table
from jaxdisc._inputs.batch import batch_axes, batch_of, drops_penalty
from jaxdisc._inputs.columns import names_columns
from jaxdisc._inputs.data import as_init, as_rtol, report
from jaxdisc._inputs.l1_ratio import as_l1_ratio, refuse_l1
from jaxdisc._inputs.loss_check import check_solvable
from jaxdisc._inputs.regression import as_penalty_factor, with_offset
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.direct import is_direct
from jaxdisc._runtime.mesh import joined, leading, on_mesh
from jaxdisc._runtime.numerics import float_dtype, trailing
from jaxdisc._runtime.programs import HEAVY, bounded_jit
from jaxdisc._runtime.progress import counting_steps
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._solvers.curves import CrossEntropy
from jaxdisc._solving import Problems, dispatch
from jaxdisc._status import Status, show_result


class Solution(NamedTuple):
    """The result of `solve` and `solve_softmax`. A batch's axes lead in every field.

    Attributes:
        plane: The best plane found, or NaN for bad input.
        dual: `[n]` multipliers α, which prove the gap, or a softmax's `[K, n]` probabilities.
            A removed row has α = 0. With the hinge, so has a row beyond the margin, and
            `dual > 0` marks the support points.
        objective: P at the plane.
        gap: P(plane) − D(dual), for the multipliers before they were rounded. The objective is
            at most this far above the optimum.
        steps: The number of steps taken.
        status: A `Status`, as an integer.
    """

    plane: Hyperplane
    dual: Array
    objective: Array
    gap: Array
    steps: Array
    status: Array

    def __repr__(self) -> str:
        return show_result(self, status=Status)


@dataclasses.dataclass(frozen=True)
class Options:
    """What shapes the program of a solve.

    Attributes:
        loss: A `Loss` or a `CrossEntropy`.
        dtype: That of the results.
        unpenalised: "all" or "some", if that many of the problems have C = inf.
        free: As in `Job`.
    """

    loss: Any
    fit_intercept: bool
    dtype: Any
    unpenalised: str | None = None
    free: int = 0


ADVICE = "The objective is still within the gap of its optimum."


@names_columns
def solve(
    x: ArrayLike,
    y: ArrayLike,
    *,
    loss: losses.Loss | str = losses.logistic,
    C: ArrayLike = 1.0,
    l1_ratio: ArrayLike = None,
    penalty_factor: ArrayLike = None,
    offset: ArrayLike = None,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    init: Any = None,
    rtol: ArrayLike = None,
    max_steps: int = 2000,
    progress: bool = False,
) -> Solution:
    """Minimise `P = ½‖w‖² + C Σ sᵢ loss(mᵢ)`, and prove how near the optimum the plane is.

    Leading axes of `y`, `sample_weight`, `where`, `offset`, `C`, `l1_ratio` and `init` make a
    batch of problems that share `x`. The plane and the objective are differentiable in `x`, `C`,
    `l1_ratio`, `penalty_factor`, `offset` and `sample_weight`.

    With the hinge, the plane is scaled by up to 1 + rtol/3 so that its support points
    clear the margin, because C would multiply any shortfall. `squared` is scikit-learn's
    `RidgeClassifier(alpha=1 / (2 * C))`, and its labelings that share C, mask and weights share
    one factorisation.

    Args:
        x: `[n, d]` features, scaled or not, dense or sparse.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        loss: `hinge`, `squared_hinge`, `smooth_hinge`, `logistic`, `exponential` or `squared`,
            from `jaxdisc.losses` or by name.
        C: The weight of the loss against the penalty, as in scikit-learn's `SVC`. With inf
            there is no penalty, and the status is `UNBOUNDED` if there is then no optimum.
        l1_ratio: ρ in [0, 1], which makes the penalty `½(1 − ρ)‖w‖² + ρ‖w‖₁` and sets
            coefficients to exactly 0. It needs a finite C, and a loss other than the hinge.
        penalty_factor: `[d]` numbers of at least 0, which multiply each feature's penalty. With 0
            a feature is unpenalised, like b. The status is `UNBOUNDED` if such features leave no
            optimum. A traced vector may hold up to 64 zeros. It needs a smooth loss.
        offset: `[*B, n]` numbers that are added to the rows' scores. It needs a smooth loss.
        sample_weight: `[*B, n]` weights. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: If false, the plane goes through the origin. `b` is never penalised.
        init: An earlier result or a plane to start from. It changes the answer only within its
            tolerance, and saves more steps with a smooth loss than with the hinge. One that is
            worse than the zero plane, or NaN, is ignored.
        rtol: `CONVERGED` means `gap ≤ rtol · objective` and `‖w − w*‖ ≤ √rtol · ‖w*‖`. The default
            is 1e-4 in float32 and 1e-8 in float64.
        max_steps: The most steps to take.
        progress: Count the steps on screen, in a direct call on a CPU. Needs the extra `progress`.

    >>> result = jd.solve([[99.0], [101.0]], [0, 1], loss=jd.losses.hinge)
    >>> jd.Status(result.status).name, round(float(result.plane.b))
    ('CONVERGED', -100)
    """
    loss = as_loss(loss)
    check_solvable(loss)
    table = as_table(x)
    rows = with_offset(as_rows(table, y, sample_weight, where), offset, table, loss)
    arguments = C, rtol, max_steps, as_init(init, table), l1_ratio, progress, penalty_factor
    result = run_checked(loss, fit_intercept, table, rows, *arguments)
    report(result, table, rows, ADVICE)
    return result


def run_checked(
    loss: Any,
    fit_intercept: bool,
    x: Any,
    rows: Rows,
    C: ArrayLike,
    rtol: ArrayLike,
    max_steps: int,
    init: Hyperplane | None,
    l1_ratio: ArrayLike = None,
    progress: bool = False,
    penalty_factor: ArrayLike = None,
) -> Solution:
    """Check the arguments that `solve` and `solve_softmax` share, and solve for x as given."""
    C, dtype = as_parameter("C", C), jax.dtypes.canonicalize_dtype(float_dtype(x))
    shape = batch_axes(loss, rows, init, C)
    limits = as_rtol(rtol, np.empty(0, dtype)), as_count("max_steps", max_steps)
    ratio, factor, free = None, None, 0
    if l1_ratio is not None:
        refuse_l1(loss, C)
        ratio = as_l1_ratio(l1_ratio, shape)
    if penalty_factor is not None:
        factor, free = as_penalty_factor(penalty_factor, x, loss)
    arrays = rows, C, *limits, init, ratio, factor
    options = Options(loss, bool(fit_intercept), dtype, drops_penalty(loss, x, C), free)
    numpy = isinstance(loss, CrossEntropy) or losses.is_built_in(loss)
    if progress and not (numpy and is_direct((x, arrays))):
        raise ValueError(
            "progress=True needs a direct call on a CPU, with a built-in loss. A compiled solve "
            "reports nothing until it ends"
        )
    classes = getattr(loss, "classes", None)
    with counting_steps() if progress else contextlib.nullcontext():
        return dispatch(minimise, compiled, options, x, arrays, numpy, classes)


def minimise(options: Options, x: Any, rows: Rows, C: Any, *rest: Any) -> Solution:
    """Solve with the current backend. The status is unchecked."""
    job = _solving.job_for(options.loss, options.fit_intercept, x, options.dtype)

    def solved(C: Any, penalised: bool = True) -> Solution:
        own, problems = job._replace(free=options.free), Problems(rows, C, *rest)
        if not penalised:
            own, problems = job._replace(penalised=False), problems._replace(factor=None)
        return Solution(*_solving.minimise(own, x, problems)[:6])

    if options.unpenalised is None:
        return solved(C)
    infinite = np.inf == C
    # Values of C that are all inf would only repeat a problem.
    found = solved(xp.ones((1,) * C.ndim, options.dtype), penalised=False)
    shape = np.broadcast_shapes(found.status.shape, C.shape)
    found = jax.tree.map(lambda a: xp.broadcast_to(a, shape + a.shape[len(shape) :]), found)
    if options.unpenalised == "all":
        return found
    others = solved(xp.where(infinite, 1, C))
    infinite = xp.broadcast_to_rank(infinite, len(shape))
    return jax.tree.map(lambda a, b: xp.where(trailing(infinite, a.ndim), a, b), found, others)


def _layout(
    options: Options,
    x: Array,
    rows: Rows,
    C: Array,
    rtol: Any,
    max_steps: Any,
    init: Any = None,
    l1_ratio: Any = None,
    factor: Any = None,
) -> Any:
    batch = leading(rows, batch_of(options.loss, init), scalars=(C, l1_ratio))
    classes = (None,) * isinstance(options.loss, CrossEntropy)
    dual = joined(batch, classes, () if isinstance(x, Sparse) else leading(x))
    return Solution._make([joined(batch)] * 6)._replace(dual=cast(Any, dual))


compiled = bounded_jit("options", maps=HEAVY)(on_mesh(_layout)(minimise))
