"""From checked arrays to a solution: clean the rows, run the method, and attach derivatives."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdisc._derivatives.implicit import Known, Optimum, attach
from jaxdisc._inputs.batch import as_batch, batch_axes, sound_rows
from jaxdisc._inputs.data import batch_plane, batch_rows, cleaned
from jaxdisc._methods.driver import Batch, minimise_all, minimise_with_l1
from jaxdisc._methods.outcome import Outcome
from jaxdisc._methods.task import Task, posed
from jaxdisc._model.problem import Data, prepare
from jaxdisc._model.rows import Rows
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import float_dtype, poison, trailing
from jaxdisc._runtime.sparse import kept_rows
from jaxdisc._runtime.tangents import kinked
from jaxdisc._status import Status


@dataclasses.dataclass(frozen=True)
class Options:
    """What shapes the program of a solve.

    Attributes:
        loss: A `Loss` or a `CrossEntropy`.
        dtype: That of the results.
        unpenalised: "all" or "some", if that many of the problems have C = inf.
        rounded_dual: As in `Task`.
    """

    loss: Any
    fit_intercept: bool
    dtype: Any
    unpenalised: str | None = None
    rounded_dual: bool = True


def minimise(
    options: Options,
    x: Array,
    rows: Rows,
    C: Array,
    rtol: Array,
    max_steps: Any,
    init: Hyperplane | None = None,
    l1_ratio: Array | None = None,
) -> tuple[Any, ...]:
    """Return the fields of a `Solution`."""
    loss, fit_intercept = options.loss, options.fit_intercept
    dtype, shape = float_dtype(x), batch_axes(loss, rows, init, C)
    shape = shape if l1_ratio is None else np.broadcast_shapes(shape, l1_ratio.shape)
    rows, C = batch_rows(rows, len(shape), dtype), xp.broadcast_to_rank(C, len(shape))
    size = Size.of(x)._replace(classes=getattr(loss, "classes", 1))
    x, finite, _ = cleaned(x, rows)
    labels, weight, C, status, used = as_batch(loss, fit_intercept, rows, C, finite, dtype)
    status = xp.broadcast_to(status, shape)
    init = batch_plane(init, len(shape) + (size.classes > 1), dtype)
    path = None
    if l1_ratio is not None:
        l1_ratio = xp.broadcast_to_rank(l1_ratio.astype(dtype), len(shape))
        valid = (l1_ratio >= 0) & (l1_ratio <= 1)
        status = xp.where((status == 0) & ~valid, int(Status.BAD_C), status)
        l1_ratio = xp.straight_through(xp.where(valid, l1_ratio, 1), l1_ratio)
        path = _path_axis(shape, (rows, init))
    batch = Batch(labels, C[..., None] * weight, status, init, l1_ratio=l1_ratio)

    # Rows of weight 0 have a derivative, but must not touch the solver's sums.
    fixed = x if rows.weight is None or used is None else kept_rows(x, used)
    # An L1 penalty is not the same in another basis, so it takes the rows as they are.
    matrix_free = l1_ratio is not None
    data = prepare(xp.stop_gradient(fixed), used, fit_intercept, matrix_free=matrix_free)
    limits = xp.stop_gradient(rtol.astype(dtype)), max_steps.astype(xp.int32)

    def run(common: tuple[Data, Array, Array], batch: Batch) -> Outcome:
        (data, rtol, max_steps), unset = common, batch.status
        task = Task(data, loss, unset, unset, fit_intercept, rtol, max_steps, options.rounded_dual)
        if batch.l1_ratio is None:
            return minimise_all(task, batch)
        return minimise_with_l1(task, batch, path)

    run_all = xp.grouped(run, lambda batch: plan.queue_capacity(size, batch.shape), batches=True)
    best, steps, ending, _ = run_all((data, *limits), xp.stop_gradient(batch))
    # α = 0 is feasible too, and proves that P ≥ 0.
    whole = best.objective + best.rounding
    alpha = xp.where(trailing(best.gap > whole, best.alpha.ndim), 0, best.alpha)
    optimum = Optimum(best.plane, alpha, best.objective)
    if xp.has_derivatives:
        flags = ending == int(Status.CONVERGED), best.violations == 0, status != 0
        known = Known(optimum, labels, sound_rows(rows, finite, size.classes), steps, *flags)
        cost = batch.cost
        if rows.weight is not None and fit_intercept and loss.softness is not None:
            cost = C[..., None] * _with_kinks(weight, best.alpha, cost * loss.dual_limit)
        optimum = xp.broadcast_map(
            lambda cost, *own: attach(loss, fit_intercept, x, cost, data, *own), shape
        )(cost, known, l1_ratio)

    def shown(labels: Array, cost: Array, optimum: Optimum) -> Optimum:
        problem = posed(data.original, loss, labels, cost, fit_intercept)
        plane, dual = problem.shown(optimum.plane, optimum.alpha)
        return Optimum(plane, dual, optimum.objective)

    if size.classes > 1:
        optimum = xp.broadcast_map(shown, shape)(labels, batch.cost, optimum)
    results = jax.tree.map(
        lambda a: xp.straight_through(poison(a, trailing(status != 0, a.ndim)), a),
        (*optimum, xp.fmin(best.gap, whole)),
    )
    return *results, steps, ending


def _path_axis(shape: tuple[int, ...], fixed: Any) -> int | None:
    """Return the longest axis of a batch that the `fixed` arrays share, counted from the end."""
    varying = plan.varying_axes(fixed, len(shape))
    shared = [axis for axis, size in enumerate(shape) if size > 1 and axis not in varying]
    return max(shared, key=lambda axis: shape[axis]) - len(shape) if shared else None


def _with_kinks(weight: Array, alpha: Array, limit: Array) -> Array:
    """Return the weights, with no derivative wherever a whole interval of b is optimal.

    The rows at their bound then balance exactly, and tipping that makes b jump to one end. C tips
    nothing, so it keeps its derivative.
    """
    flat = ~xp.any((alpha > 0) & (alpha < limit), axis=-1, keepdims=True)
    return kinked(xp.broadcast_to(weight, alpha.shape), flat & ((alpha > 0) | (weight == 0)))
