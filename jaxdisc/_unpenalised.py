"""C = inf: solve whitened rows under a penalty below rounding, and then judge without it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdisc import _penalised, losses
from jaxdisc._inputs.arguments import batch_shape
from jaxdisc._inputs.data import as_floats, batch_plane, batch_rows, finite_rows, kept_weights
from jaxdisc._linalg.design import Design
from jaxdisc._linalg.least_norm import least_norm_basis
from jaxdisc._methods import existence
from jaxdisc._methods.task import posed
from jaxdisc._model.problem import inner
from jaxdisc._model.rows import Rows
from jaxdisc._model.softmax import CrossEntropy
from jaxdisc._penalised import Options, batch_of
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_traced
from jaxdisc._runtime.costs import LARGEST_SQUARE, Size
from jaxdisc._runtime.numerics import epsilon, matmul, poison, positive_or_one, trailing
from jaxdisc._runtime.tangents import without_derivative
from jaxdisc._status import Status, is_bad_input

# The costs add up to this power of eps. A direction then needs a curvature of only eps to be right
# to the default tolerance, and the solver's sums still have digits to spare.
_TOTAL_COST = -1.4


def drops_penalty(loss: Any, x: Any, C: Any) -> str | None:
    """Return `Options.unpenalised`, and refuse the losses and the data that need a penalty."""
    if is_traced(C) or not (infinite := np.asarray(C) == np.inf).any():
        return None
    if not (isinstance(loss, CrossEntropy) or loss in (losses.logistic, losses.squared)):
        advice = "for the hard margin use max_margin" if loss.softness is not None else "use fit"
        raise ValueError(
            f"C=inf needs losses.logistic or losses.squared, not {loss!r}; pass a finite C, "
            f"or {advice}"
        )
    n, d, nonzeros, *_ = Size.of(x)
    if d > n:
        raise ValueError(
            f"C=inf needs no more features than rows, but x has shape {x.shape}, which can nearly "
            "always be fitted perfectly; pass a finite C, or use max_margin"
        )
    if nonzeros is not None or d > LARGEST_SQUARE:
        raise ValueError(
            f"C=inf needs dense x of at most {LARGEST_SQUARE} features; pass a large finite C"
        )
    return "all" if infinite.all() else "some"


def minimise(
    options: Options,
    x: Array,
    rows: Rows,
    C: Array,
    rtol: Array,
    max_steps: Any,
    init: Hyperplane | None = None,
) -> tuple[Any, ...]:
    """Return the fields of a `Solution`, where some or all of the problems have C = inf."""
    x, loss, plain = as_floats(x), options.loss, dataclasses.replace(options, unpenalised=None)
    shape = batch_shape(rows, batch_of(loss, init), C)
    size = Size.of(x)._replace(classes=getattr(loss, "classes", 1))
    operands = (
        batch_rows(rows, len(shape), x.dtype),
        batch_plane(init, len(shape) + (size.classes > 1), x.dtype),
    )
    # Values of C that are all inf would only repeat a problem.
    own = batch_shape(operands[0], batch_of(loss, operands[1]))
    most = min(
        plan.group_size(4 * x.size + 32 * size.classes * size.n), xp.current_plan().coordinates
    )
    found = xp.map_axes(
        lambda one: _minimise_one(plain, x, rtol, max_steps, *one),
        operands,
        own,
        range(len(own)),
        most,
    )
    found = jax.tree.map(lambda a: xp.broadcast_to(a, shape + a.shape[len(shape) :]), found)
    if options.unpenalised == "all":
        return found
    infinite = xp.broadcast_to_rank(xp.inf == C, len(shape))
    others = _penalised.minimise(plain, x, rows, xp.where(xp.inf == C, 1, C), rtol, max_steps, init)
    return jax.tree.map(lambda a, b: xp.where(trailing(infinite, a.ndim), a, b), found, others)


def _minimise_one(
    options: Options, x: Array, rtol: Array, max_steps: Array, rows: Rows, init: Hyperplane | None
) -> tuple[Any, ...]:
    fit_intercept, finite = options.fit_intercept, finite_rows(xp.stop_gradient(x))
    weight = xp.stop_gradient(kept_weights(rows, finite, x.dtype))
    x = xp.where(finite[:, None], x, 0)
    centre, basis, inverse = least_norm_basis(xp.stop_gradient(x), weight, fit_intercept)
    if xp.has_derivatives:  # Nearly any change of x would end a dependence, and make w jump.
        x = without_derivative(x, xp.any(xp.all(basis == 0, axis=0)))
    z = matmul(x - centre[None], basis)
    if init is not None:
        init = Hyperplane(matmul(init.w, inverse.T), init.b + matmul(init.w, centre))
    C = epsilon(x) ** _TOTAL_COST / positive_or_one(xp.sum(weight))
    C = xp.minimum(C, xp.finfo(C.dtype).max / 4)
    spoiled = xp.where(finite[:, None], z, xp.nan)
    found = _penalised.minimise(
        dataclasses.replace(options, rough=True), spoiled, rows, C, rtol, max_steps, init
    )
    (u, c), dual, objective, _, steps, status = found

    labels = rows.y.astype(x.dtype) if u.ndim == 2 else rows.signs(x.dtype)
    design = Design(xp.where(weight[:, None] > 0, xp.stop_gradient(z), 0), xp.zeros_like(centre))
    problem = posed(design, options.loss, labels, C * weight, fit_intercept)
    u0, c0 = problem.locate(xp.stop_gradient(Hyperplane(u, c)))
    judged = existence.examine(problem, u0, c0, basis, xp.stop_gradient(rtol.astype(x.dtype)))
    short = xp.where(steps >= max_steps, int(Status.MAX_STEPS), xp.int32(Status.STALLED))
    ending = xp.where(judged.unbounded, int(Status.UNBOUNDED), short)
    ending = xp.where(judged.optimal, int(Status.CONVERGED), ending)

    w = matmul(u, basis.T)
    w = xp.straight_through(xp.where(judged.level, 0, w), w)
    present = xp.isfinite(c)
    b = xp.where(present, problem.centred(xp.where(present, c, 0) - matmul(w, centre)), c)
    alpha = judged.alpha if u.ndim == 2 else judged.alpha / C
    dual = xp.straight_through(
        problem.shown(Hyperplane(w, b), alpha)[1], dual if u.ndim == 2 else dual / C
    )
    objective = xp.straight_through(judged.loss, objective - inner(u, u) / 2) / C
    bad = is_bad_input(status)
    results = jax.tree.map(
        lambda a: xp.straight_through(poison(a, bad), a),
        (Hyperplane(w, b), dual, objective, judged.gap / C),
    )
    if xp.has_derivatives:  # With no optimum there is no derivative.
        results = jax.tree.map(lambda a: without_derivative(a, judged.unbounded), results)
    return *results, steps, xp.where(bad, status, ending)
