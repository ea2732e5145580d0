"""`max_margin` and `separability`: check the input, bracket the margin, and build the result."""

import functools
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jaxdisc import losses
from jaxdisc._derivatives.implicit import Known, Optimum, attach
from jaxdisc._inputs.arguments import as_count, batch_shape
from jaxdisc._inputs.data import (
    as_given_data,
    as_init,
    as_rtol,
    batch_plane,
    batch_rows,
    cleaned,
    input_status,
    report,
)
from jaxdisc._inputs.recheck import CAUSE, recheck
from jaxdisc._methods.driver import Batch
from jaxdisc._methods.hard_margin import decide_all, maximise_all
from jaxdisc._model.margin_bounds import Finding, Support
from jaxdisc._model.problem import Data, prepare
from jaxdisc._model.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.direct import is_direct, run_directly
from jaxdisc._runtime.mesh import joined, leading, on_mesh
from jaxdisc._runtime.numerics import float_dtype, poison, positive_or_one
from jaxdisc._runtime.programs import HEAVY, bounded_jit
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._runtime.tangents import opaque, straight_through
from jaxdisc._status import Status, Verdict, show_result


class MarginBounds(NamedTuple):
    """The result of `max_margin` and `separability`. In a batch every field leads with its axes.

    Attributes:
        plane: If it separates, its least functional margin is 1, to within `rtol`. Otherwise it
            means nothing.
        lower: The margin of `plane`, so no more than the largest margin.
        upper: No less than the largest margin: half the distance between the witness's class
            means, or without an intercept `‖Σ witnessᵢ yᵢ xᵢ‖`.
        witness: `[n]` weights ≥ 0 that sum to 1 in each class, or without an intercept in all.
        verdict: A `Verdict`, as an integer.
        steps: The number of steps taken.
        status: A `Status`, as an integer.
    """

    plane: Hyperplane
    lower: Array
    upper: Array
    witness: Array
    verdict: Array
    steps: Array
    status: Array

    @property
    def separable(self) -> Array:
        """Whether the verdict is `SEPARABLE`. It is false for `UNDECIDED` too.

        >>> jd.separability([[0.0], [1.0], [2.0]], [0, 1, 1]).separable
        Array(True, dtype=bool)
        """
        return self.verdict == int(Verdict.SEPARABLE)

    def __repr__(self) -> str:
        return show_result(self, verdict=Verdict, status=Status)


_ADVICE = "The bounds still hold. A verdict of UNDECIDED says nothing about the data."


def max_margin(
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    init: Any = None,
    rtol: ArrayLike = None,
    max_steps: int = 2000,
) -> MarginBounds:
    """Find the plane of largest margin, with bounds that prove it, or prove that none separates.

    Leading axes of `y`, `where` and `init` make a batch of problems that share `x`. If the verdict
    is `SEPARABLE`, the plane and `lower` are differentiable in `x`. Otherwise gradients are NaN.

    Args:
        x: `[n, d]` features, dense or sparse.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: If false, only planes through the origin count.
        init: An earlier result or a plane to start from. It changes the steps taken, and the
            answer only within its tolerance.
        rtol: `CONVERGED` means `upper − lower ≤ rtol · upper`, or `NOT_SEPARABLE`. The default
            is 1e-4 in float32 and 1e-8 in float64.
        max_steps: The most steps to take.

    >>> result = jd.max_margin([[0.0], [1.0], [5.0]], [0, 1, 1])
    >>> round(float(result.lower), 3), round(float(result.upper), 3)
    (0.5, 0.5)
    """
    x, rows, given, start = _arguments(x, y, where, init)
    limits = as_rtol(rtol, x), as_count("max_steps", max_steps)
    result = _run(bool(fit_intercept), x, rows, *limits, start)
    result, spoiled = recheck(result, given, rows, bool(fit_intercept), maximised=True)
    report(result, x, rows, f"{CAUSE} {_ADVICE}" if spoiled else _ADVICE)
    return result


def separability(
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    init: Any = None,
    max_steps: int = 2000,
) -> MarginBounds:
    """Prove that a plane separates the classes, or that none does.

    It takes the arguments of `max_margin`, and stops as soon as the verdict is known, so its
    bounds may be far apart. One class alone is `SEPARABLE` if there is an intercept, with `upper`
    infinite. An `init` that still separates settles the verdict in no steps.

    >>> result = jd.separability([[0.0], [1.0], [2.0]], [1, 0, 1])
    >>> jd.Verdict(result.verdict).name, result.witness.round(3)
    ('NOT_SEPARABLE', Array([0.5, 1. , 0.5], dtype=float32))
    """
    x, rows, given, start = _arguments(x, y, where, init)
    result = _run(bool(fit_intercept), x, rows, None, as_count("max_steps", max_steps), start)
    result, spoiled = recheck(result, given, rows, bool(fit_intercept), maximised=False)
    report(result, x, rows, f"{CAUSE} {_ADVICE}" if spoiled else _ADVICE)
    return result


def _arguments(
    x: ArrayLike, y: ArrayLike, where: ArrayLike, init: Any
) -> tuple[Array, Rows, np.ndarray | None, Hyperplane | None]:
    x, rows, given = as_given_data(x, y, None, where)
    start = as_init(init, x)
    batch_shape(rows, start and start.w)
    return x, rows, given, start


def _run(fit_intercept: bool, *arrays: Any) -> MarginBounds:
    if is_direct(arrays):
        return run_directly(functools.partial(bracket, fit_intercept), *arrays)
    return compiled(fit_intercept, *arrays)


def _layout(_: bool, x: Array, rows: Rows, rtol: Any, max_steps: Any, init: Any = None) -> Any:
    batch = leading(rows, init and init.w)
    return MarginBounds._make([joined(batch)] * 7)._replace(
        witness=cast(Any, joined(batch, () if isinstance(x, Sparse) else leading(x)))
    )


def bracket(
    fit_intercept: bool,
    x: Array,
    rows: Rows,
    rtol: Array | None,
    max_steps: Array,
    init: Hyperplane | None = None,
) -> MarginBounds:
    """Settle the verdict with the current backend, and with an `rtol` maximise the margin."""
    if rtol is None and xp.has_derivatives:
        x = opaque("separability has no derivative, since any plane will do; use max_margin", x)
    shape = batch_shape(rows, init and init.w)
    rows = batch_rows(rows, len(shape), float_dtype(x))
    x, finite, used = cleaned(x, rows)
    rtol = None if rtol is None else rtol.astype(x.dtype)
    needs_both = fit_intercept and rtol is not None
    check = xp.broadcast_map(lambda rows: input_status(rows, finite, None, needs_both), shape)
    status = check(rows)
    kept = xp.broadcast_to_rank(finite, len(shape) + 1)
    kept = kept if rows.where is None else kept & rows.where
    labels = Batch(rows.signs(x.dtype), kept.astype(x.dtype), status)

    fixed, max_steps = xp.stop_gradient(x), max_steps.astype(xp.int32)

    def lanes(labels: Batch) -> int:
        return min(plan.queue_capacity(Size.of(x), labels.shape), plan.group_size(3 * x.size))

    decide = xp.grouped(functools.partial(decide_all, fit_intercept), lanes, batches=True)
    start = batch_plane(xp.stop_gradient(init), len(shape), x.dtype)
    found, data = decide((fixed, max_steps), labels._replace(init=start)), None
    if rtol is not None:
        if x.shape[1] > len(x):
            # Waiting for the verdicts keeps two bases of wide data from being held at once.
            used = (finite if used is None else used) & (xp.batch_max(xp.max(found.steps)) >= 0)
        data = prepare(fixed, used, fit_intercept, exact=True)
        maximise = xp.grouped(
            functools.partial(maximise_all, fit_intercept),
            lambda pair: lanes(pair[0]),
            batches=True,
        )
        found = maximise((data, xp.stop_gradient(rtol), max_steps), (labels, found))

    def conclude(found: Finding, labels: Batch, status: Array) -> MarginBounds:
        primal, dual, _, support = found
        tight = True if rtol is None else primal.lower >= (1 - rtol) * dual.upper
        result = _result(found, primal.separates & tight, status, max_steps)
        if data is None or support is None or isinstance(x, Sparse) or not xp.has_derivatives:
            return result
        return _differentiable(result, support, x, data, labels, fit_intercept)

    return xp.broadcast_map(conclude, shape)(found, labels, status)


compiled = bounded_jit("fit_intercept", maps=HEAVY)(on_mesh(_layout)(bracket))


def _differentiable(
    result: MarginBounds,
    support: Support,
    x: Array,
    data: Data,
    labels: Batch,
    fit_intercept: bool,
) -> MarginBounds:
    """Give the result the derivatives of a hinge whose C no multiplier reaches."""
    bad = result.verdict != int(Verdict.SEPARABLE)
    converged, exact = result.status == int(Status.CONVERGED), support.exact
    plane, lower = jax.tree.map(lambda a: xp.where(bad, 0, a), (result.plane, result.lower))
    square = positive_or_one(xp.sum(plane.w**2))
    mass = square / (2 if fit_intercept else 1)
    alpha = xp.where(bad, 0, xp.where(exact & converged, support.alpha, result.witness * mass))
    known = Known(
        Optimum(plane, alpha, square / 2),
        labels.sign,
        labels.cost > 0,
        result.steps,
        converged,
        exact & converged,
        bad,
    )
    cost = xp.where(labels.cost > 0, 4 * square, 0)
    plane, alpha, objective = attach(losses.hinge, fit_intercept, x, cost, data, known)
    # The margin is (2P)^-½, and the multipliers sum to 2P.
    growth = objective / (square / 2)
    margin = lower * xp.rsqrt(growth)
    # A product with a bound of 0 would hide that a bad problem's result is used.
    margin = xp.where(bad, objective, margin)
    return result._replace(
        plane=jax.tree.map(straight_through, result.plane, plane),
        lower=straight_through(result.lower, margin),
        upper=straight_through(result.upper, margin),
        witness=straight_through(result.witness, alpha / (mass * growth)),
    )


def _result(found: Finding, closed: Array, status: Array, max_steps: Array) -> MarginBounds:
    primal, dual, steps, _ = found
    overlaps = dual.overlaps & ~primal.separates
    verdict = xp.where(overlaps, int(Verdict.NOT_SEPARABLE), xp.int32(Verdict.UNDECIDED))
    verdict = xp.where(primal.separates, int(Verdict.SEPARABLE), verdict)
    ending = xp.where(steps >= max_steps, int(Status.MAX_STEPS), xp.int32(Status.STALLED))
    ending = xp.where(closed | overlaps, int(Status.CONVERGED), ending)
    lower = xp.where(overlaps, xp.minimum(primal.lower, 0), primal.lower)
    values = jax.tree.map(
        lambda a: poison(a, status != 0), (primal.plane, lower, dual.upper, dual.witness)
    )
    plane, lower, upper, witness = values
    return MarginBounds(
        plane, lower, upper, witness, verdict, steps, xp.where(status != 0, status, ending)
    )
