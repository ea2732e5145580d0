"""`solve`: check the input, minimise the objective of each problem, and build the result."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
from jax import Array

from jaxdisc import losses
from jaxdisc._derivatives.implicit import Known, Optimum, attach
from jaxdisc._inputs.arguments import as_count, as_loss, as_parameter, batch_shape
from jaxdisc._inputs.data import (
    as_data,
    as_init,
    as_rtol,
    batch_plane,
    batch_rows,
    cleaned,
    input_status,
    kept_weights,
    report,
)
from jaxdisc._inputs.loss_check import check_solvable
from jaxdisc._methods.driver import Batch, minimise_all
from jaxdisc._methods.soft_margin import Outcome
from jaxdisc._methods.task import Task
from jaxdisc._model.curve import is_built_in
from jaxdisc._model.problem import Data, prepare
from jaxdisc._model.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.direct import is_direct, run_directly
from jaxdisc._runtime.mesh import joined, leading, on_mesh
from jaxdisc._runtime.numerics import float_dtype, poison, trailing
from jaxdisc._runtime.programs import HEAVY, bounded_jit
from jaxdisc._runtime.sparse import Sparse, kept_rows
from jaxdisc._runtime.tangents import kinked
from jaxdisc._status import Status, show_result


class Solution(NamedTuple):
    """The result of `solve`. In a batch every field leads with the batch's axes.

    Attributes:
        plane: The best plane found, or NaN for bad input.
        dual: `[n]` multipliers α ≥ 0, which prove the gap. With the hinge, α is exactly 0 on the
            rows beyond the margin.
        objective: P at the plane.
        gap: P(plane) − D(dual), with an allowance for rounding. The objective is at most this
            far above the optimum.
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


def solve(
    x: ArrayLike,
    y: ArrayLike,
    *,
    loss: losses.Loss = losses.logistic,
    C: ArrayLike = 1.0,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    init: Any = None,
    rtol: ArrayLike = None,
    max_steps: int = 2000,
) -> Solution:
    """Minimise `P = ½‖w‖² + C Σ sᵢ loss(mᵢ)`, and prove how near the optimum the plane is.

    Leading axes of `y`, `sample_weight`, `where`, `C` and `init` make a batch of problems that
    share `x`. The plane and the objective are differentiable in `x`, `C` and `sample_weight`.

    Args:
        x: `[n, d]` features, scaled or not, dense or sparse.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        loss: `hinge`, `squared_hinge`, `smooth_hinge`, `logistic` or `exponential`.
        C: The weight of the loss against the penalty, as in scikit-learn's `SVC`.
        sample_weight: `[*B, n]` weights. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: If false, the plane goes through the origin. `b` is never penalised.
        init: An earlier result or a plane to start from. A bad one costs only time.
        rtol: `CONVERGED` means `gap ≤ rtol · objective` and `‖w − w*‖ ≤ √rtol · ‖w*‖`. The default
            is 1e-4 in float32 and 1e-8 in float64.
        max_steps: The most steps to take.

    >>> result = jd.solve([[99.0], [101.0]], [0, 1], loss=jd.losses.hinge)
    >>> jd.Status(result.status).name, round(float(result.plane.b))
    ('CONVERGED', -100)
    """
    as_loss(loss)
    check_solvable(loss)
    x, rows = as_data(x, y, sample_weight, where)
    C, init = as_parameter("C", C), as_init(init, x)
    batch_shape(rows, init and init.w, C)
    limits = as_rtol(rtol, x), as_count("max_steps", max_steps)
    options = Options(loss, bool(fit_intercept))
    if is_built_in(loss) and is_direct((x, rows, C, limits, init)):
        result = run_directly(functools.partial(minimise, options), x, rows, C, *limits, init)
    else:
        result = compiled(options, x, rows, C, *limits, init)
    report(result, x, rows, "The objective is still within the gap of its optimum.")
    return result


@dataclasses.dataclass(frozen=True)
class Options:
    """What shapes the program of a solve. `rounded_dual` is as in `Task`."""

    loss: losses.Loss
    fit_intercept: bool
    rounded_dual: bool = True


def _layout(
    _: Options, x: Array, rows: Rows, C: Array, rtol: Any, max_steps: Any, init: Any = None
) -> Any:
    batch = leading(rows, init and init.w, scalars=C)
    return Solution._make([joined(batch)] * 6)._replace(
        dual=cast(Any, joined(batch, () if isinstance(x, Sparse) else leading(x)))
    )


def minimise(
    options: Options,
    x: Array,
    rows: Rows,
    C: Array,
    rtol: Array,
    max_steps: Any,
    init: Hyperplane | None = None,
) -> Solution:
    """Solve checked arrays with the current backend, and leave the status to the caller."""
    loss, fit_intercept = options.loss, options.fit_intercept
    dtype, shape = float_dtype(x), batch_shape(rows, init and init.w, C)
    rows = batch_rows(rows, len(shape), dtype)
    C = xp.broadcast_to_rank(C.astype(dtype), len(shape))
    x, finite, used = cleaned(x, rows)
    check = xp.broadcast_map(lambda rows, C: input_status(rows, finite, C, fit_intercept), shape)
    status = check(rows, C)
    weight = kept_weights(rows, xp.broadcast_to_rank(finite, len(shape) + 1), dtype)
    C = xp.straight_through(xp.where((C > 0) & xp.isfinite(C), C, 1), C)
    batch = Batch(
        rows.signs(dtype), C[..., None] * weight, status, batch_plane(init, len(shape), dtype)
    )

    # Rows of weight 0 have a derivative, but must not touch the solver's sums.
    fixed = x if rows.weight is None or used is None else kept_rows(x, used)
    matrix_free = loss.smooth and costs.matrix_free_steps(Size.of(x)) > 0
    data = prepare(xp.stop_gradient(fixed), used, fit_intercept, matrix_free=matrix_free)
    limits = xp.stop_gradient(rtol.astype(dtype)), max_steps.astype(xp.int32)

    def run(common: tuple[Data, Array, Array], batch: Batch) -> Outcome:
        (data, rtol, max_steps), unset = common, batch.status
        task = Task(data, loss, unset, unset, fit_intercept, rtol, max_steps, options.rounded_dual)
        return minimise_all(task, batch)

    size = Size.of(x)
    run_all = xp.grouped(run, lambda batch: plan.queue_capacity(size, batch.shape), batches=True)
    best, steps, ending, _ = run_all((data, *limits), xp.stop_gradient(batch))
    # α = 0 is feasible too, and proves that P ≥ 0.
    whole = best.objective + best.rounding
    optimum = Optimum(
        best.plane, xp.where((best.gap > whole)[..., None], 0, best.alpha), best.objective
    )
    if xp.has_derivatives:
        flags = ending == int(Status.CONVERGED), best.violations == 0, status != 0
        known = Known(optimum, batch.sign, _sound_rows(rows, finite), steps, *flags)
        cost = batch.cost
        if rows.weight is not None and fit_intercept and loss.softness is not None:
            cost = C[..., None] * _with_kinks(weight, best.alpha, cost * loss.dual_limit)
        optimum = xp.broadcast_map(
            lambda cost, known: attach(loss, fit_intercept, x, cost, data, known), shape
        )(cost, known)
    plane, dual, objective, gap = jax.tree.map(
        lambda a: xp.straight_through(poison(a, trailing(status != 0, a.ndim)), a),
        (*optimum, xp.fmin(best.gap, whole)),
    )
    return Solution(plane, dual, objective, gap, steps, ending)


def _with_kinks(weight: Array, alpha: Array, limit: Array) -> Array:
    """Return the weights, with no derivative wherever a whole interval of b is optimal.

    The rows at their bound then balance exactly, and tipping that makes b jump to one end. C tips
    nothing, so it keeps its derivative.
    """
    flat = ~xp.any((alpha > 0) & (alpha < limit), axis=-1, keepdims=True)
    return kinked(xp.broadcast_to(weight, alpha.shape), flat & ((alpha > 0) | (weight == 0)))


def _sound_rows(rows: Rows, finite: Array) -> Array:
    """Return the rows that count, or that would if their weight were not 0."""
    y = rows.y.astype(float_dtype(rows.y))
    sound = xp.broadcast_to_rank(finite, y.ndim) & ((y == 0) | (xp.abs(y) == 1))
    return sound if rows.where is None else sound & rows.where


compiled = bounded_jit("options", maps=HEAVY)(on_mesh(_layout)(minimise))
