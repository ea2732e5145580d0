"""`solve`: check the input, minimise the objective of each problem, and build the result."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdisc import losses
from jaxdisc._batch import group_size, map_axes, varying_axes
from jaxdisc._inputs import Rows, as_count, as_parameter, batch_shape
from jaxdisc._numerics import float_dtype, poison
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._problem import (
    as_data,
    as_rtol,
    cleaned,
    input_status,
    kept_weights,
    refuse_large_square,
    report,
)
from jaxdisc._solvers import newton, soft_margin
from jaxdisc._solvers.soft_margin import Data, Start, Task
from jaxdisc._status import Status, show_result

# From this many labelings on, they start together with the Hessian that they have in common.
_SHARING = 8
# They go in groups of this size, which is enough for matrix products at full speed.
_SHARED_LANES = 128


class Solution(NamedTuple):
    """The result of `solve`. In a batch every field leads with the batch's axes.

    Attributes:
        plane: The best plane found, or NaN for bad input.
        dual: `[n]` multipliers α ≥ 0, which prove the gap.
        objective: P at the plane.
        gap: P(plane) − D(dual). The objective is at most this far above the optimum.
        steps: The number of steps taken, each of which reads x twice.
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

    Args:
        x: `[n, d]` features, scaled or not.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        loss: `hinge`, `squared_hinge`, `smooth_hinge`, `logistic` or `exponential`.
        C: The weight of the loss against the penalty, as in scikit-learn's `SVC`.
        sample_weight: `[*B, n]` weights. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: If false, the plane goes through the origin. `b` is never penalised.
        rtol: `CONVERGED` means `gap ≤ rtol · objective`. The default is 1e-4 in float32 and
            1e-8 in float64.
        max_steps: The most steps to take.

    >>> result = jd.solve([[99.0], [101.0]], [0, 1], loss=jd.losses.hinge)
    >>> jd.Status(result.status).name, round(float(result.plane.b))
    ('CONVERGED', -100)
    """
    if not isinstance(loss, losses.Loss) or loss.conjugate is None:
        raise (ValueError if callable(loss) else TypeError)(
            f"solve can't prove an optimum for loss={loss!r}; pass hinge, squared_hinge, "
            "smooth_hinge, logistic or exponential from jd.losses, or use fit"
        )
    x, rows = as_data(x, y, sample_weight, where)
    refuse_large_square(x)
    C = as_parameter("C", C)
    batch_shape(rows, C=C)
    limits = as_rtol(rtol, x), as_count("max_steps", max_steps)
    result = _solve(x, rows, C, *limits, loss, bool(fit_intercept))
    report(result, x, rows, "The gap still bounds the plane's distance from the optimum.")
    return result


@functools.partial(jax.jit, static_argnames=("loss", "fit_intercept"))
def _solve(
    x: Array,
    rows: Rows,
    C: Array,
    rtol: Array,
    max_steps: Array,
    loss: losses.Loss,
    fit_intercept: bool,
) -> Solution:
    dtype, shape = float_dtype(x), batch_shape(rows, C=C)
    rows = jax.tree.map(lambda a: lax.broadcast_to_rank(a, len(shape) + 1), rows)
    C = lax.broadcast_to_rank(C.astype(dtype), len(shape))
    x, finite, used = cleaned(x, rows)
    data = soft_margin.prepare(x, used, fit_intercept)
    blank = Task(
        data, loss, x[:, 0], x[:, 0], fit_intercept, rtol.astype(dtype), max_steps.astype(jnp.int32)
    )

    outer = varying_axes((rows.weight, rows.where, C), len(shape))
    inner = tuple(size for axis, size in enumerate(shape) if axis not in outer)
    (n, k), count = data.z.shape, math.prod(inner)
    lanes = newton.lanes(*x.shape)

    def with_same_costs(operands: tuple[Rows, Array]) -> Solution:
        rows, C = jax.tree.map(lambda a: a[(0,) * len(inner)], operands)
        task = blank._replace(cost=C * kept_weights(rows, finite, dtype))
        labels = operands[0].y.reshape(count, n)

        def pose(y: Array) -> tuple[Task, Array]:
            own = rows._replace(y=y)
            return task._replace(sign=own.signs(dtype)), input_status(own, finite, C, fit_intercept)

        def finish(problem: tuple[Array, Start]) -> Solution:
            return _finish(*pose(problem[0]), problem[1])

        if not inner:
            return finish((labels[0], soft_margin.zero_start(task)))
        if count < _SHARING:
            results = map_axes(
                lambda y: finish((y, soft_margin.zero_start(task))), labels, (count,), (0,), lanes
            )
        else:
            metric = soft_margin.first_metric(task)

            def begin(y: Array) -> Start:
                task, status = pose(y)
                return soft_margin.head_start(
                    task, metric, status == 0, round(2 * newton.hessian_cost(n, k))
                )

            together = min(_SHARED_LANES, group_size(16 * n))
            starts = map_axes(begin, labels, (count,), (0,), together)
            results = map_axes(
                finish, (labels, starts), (count,), (0,), lanes, order=jnp.argsort(starts.done)
            )
        return jax.tree.map(lambda a: a.reshape(inner + a.shape[1:]), results)

    return map_axes(with_same_costs, (rows, C), shape, outer, max(lanes // count, 1))


def _finish(task: Task, status: Array, start: Start) -> Solution:
    best, steps, ending, _ = soft_margin.minimise(task, start, status)
    # α = 0 is feasible too, and proves that P ≥ 0.
    useless = best.gap > best.objective
    values = (
        best.plane,
        jnp.where(useless, 0, best.alpha),
        best.objective,
        jnp.minimum(best.gap, best.objective),
    )
    return Solution(*jax.tree.map(lambda a: poison(a, status != 0), values), steps, ending)
