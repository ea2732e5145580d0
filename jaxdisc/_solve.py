"""`solve`: check the input, minimise the objective of each problem, and build the result."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc import losses
from jaxdisc._derivatives.implicit import Known, Optimum, attach
from jaxdisc._inputs.arguments import Rows, as_count, as_loss, as_parameter, batch_shape
from jaxdisc._inputs.data import (
    as_data,
    as_rtol,
    batch_rows,
    cleaned,
    input_status,
    kept_weights,
    refuse_large_square,
    report,
)
from jaxdisc._inputs.loss_check import check_solvable
from jaxdisc._methods.driver import Problems, minimise_all
from jaxdisc._methods.soft_margin import Outcome
from jaxdisc._model.problem import Data, Task, prepare
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.batching import broadcast_map, grouped
from jaxdisc._runtime.mesh import joined, leading, on_mesh
from jaxdisc._runtime.numerics import float_dtype, poison, straight_through, trailing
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
    rtol: ArrayLike = None,
    max_steps: int = 2000,
) -> Solution:
    """Minimise `P = ½‖w‖² + C Σ sᵢ loss(mᵢ)`, and prove how near the optimum the plane is.

    Leading axes of `y`, `sample_weight`, `where` and `C` make a batch of problems that share `x`.
    The plane and the objective are differentiable in `x`, `C` and `sample_weight`.

    Args:
        x: `[n, d]` features, scaled or not.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        loss: `hinge`, `squared_hinge`, `smooth_hinge`, `logistic` or `exponential`.
        C: The weight of the loss against the penalty, as in scikit-learn's `SVC`.
        sample_weight: `[*B, n]` weights. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: If false, the plane goes through the origin. `b` is never penalised.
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
    refuse_large_square(x)
    C = as_parameter("C", C)
    batch_shape(rows, C=C)
    limits = as_rtol(rtol, x), as_count("max_steps", max_steps)
    result = _solve(x, rows, C, *limits, loss, bool(fit_intercept), True)
    report(result, x, rows, "The objective is still within the gap of its optimum.")
    return result


def solve_quietly(
    x: Array,
    y: Array,
    sample_weight: Array,
    C: Array,
    *,
    loss: losses.Loss,
    fit_intercept: bool,
    rtol: float | None,
    max_steps: int,
) -> Solution:
    """Solve checked arrays for a caller who words the status, and keeps only the support of α.

    The gap is that of α before it is rounded, so it closes however large a feature is.
    """
    rows = Rows(y, sample_weight)
    return _solve(x, rows, C, as_rtol(rtol, x), max_steps, loss, fit_intercept, False)


def _layout(x: Array, rows: Rows, C: Array, *_: Any) -> Any:
    batch = leading(rows, scalars=C)
    return Solution._make([joined(batch)] * 6)._replace(dual=cast(Any, joined(batch, leading(x))))


@functools.partial(jax.jit, static_argnames=("loss", "fit_intercept", "rounded_dual"))
@on_mesh(_layout)
def _solve(
    x: Array,
    rows: Rows,
    C: Array,
    rtol: Array,
    max_steps: Array,
    loss: losses.Loss,
    fit_intercept: bool,
    rounded_dual: bool,
) -> Solution:
    dtype, shape = float_dtype(x), batch_shape(rows, C=C)
    rows = batch_rows(rows, len(shape), dtype)
    C = lax.broadcast_to_rank(C.astype(dtype), len(shape))
    x, finite, used = cleaned(x, rows)
    status = broadcast_map(lambda rows, C: input_status(rows, finite, C, fit_intercept), shape)(
        rows, C
    )
    weight = kept_weights(rows, lax.broadcast_to_rank(finite, len(shape) + 1), dtype)
    C = straight_through(jnp.where((C > 0) & jnp.isfinite(C), C, 1), C)
    problems = Problems(rows.signs(dtype), C[..., None] * weight, status)

    # Rows of weight 0 have a derivative, but must not touch the solver's sums.
    fixed = x if rows.weight is None or used is None else jnp.where(used[:, None], x, 0)
    data = prepare(lax.stop_gradient(fixed), used, fit_intercept)
    limits = lax.stop_gradient(rtol.astype(dtype)), max_steps.astype(jnp.int32)

    def run(common: tuple[Data, Array, Array], problems: Problems) -> Outcome:
        data, rtol, max_steps = common
        unset = data.x[:, 0]
        return minimise_all(
            Task(data, loss, unset, unset, fit_intercept, rtol, max_steps, rounded_dual), problems
        )

    best, steps, ending, _ = grouped(
        run, lambda p: plan.queue_capacity(x.shape, p.shape), batches=True
    )((data, *limits), lax.stop_gradient(problems))
    # α = 0 is feasible too, and proves that P ≥ 0.
    whole = best.objective + best.rounding
    alpha = jnp.where((best.gap > whole)[..., None], 0, best.alpha)
    y = rows.y.astype(dtype)
    sound = lax.broadcast_to_rank(finite, y.ndim) & ((y == 0) | (jnp.abs(y) == 1))
    sound = sound if rows.where is None else sound & rows.where
    optimum, converged = Optimum(best.plane, alpha, best.objective), ending == int(Status.CONVERGED)
    known = Known(
        optimum, problems.sign, sound, steps, converged, best.violations == 0, status != 0
    )
    optimum = broadcast_map(
        lambda cost, known: attach(loss, fit_intercept, x, cost, data, known), shape
    )(problems.cost, known)
    values = (*optimum, jnp.fmin(best.gap, whole))
    values = jax.tree.map(
        lambda a: straight_through(poison(a, trailing(status != 0, a.ndim)), a), values
    )
    plane, dual, objective, gap = values
    return Solution(plane, dual, objective, gap, steps, ending)
