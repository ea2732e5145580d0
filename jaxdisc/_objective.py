"""Losses of a plane on labelled data."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxdisc import losses
from jaxdisc._inputs.arguments import as_labelled, as_loss, as_parameter, batch_shape
from jaxdisc._inputs.l1_ratio import as_l1_ratio
from jaxdisc._margins import evaluate
from jaxdisc._measure.reductions import weighted_sum
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.scores import rescaled
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_traced
from jaxdisc._runtime.numerics import poison, same_rank

LossLike = Callable[[Array], Array]


def margin_loss(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    loss: LossLike | str = losses.logistic,
    geometric: bool = False,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """Return the weighted mean of `loss` over the functional margins.

    With `geometric=True` it acts on the geometric margins. That is not convex in the plane,
    and its minimiser can miss a plane that separates.

    >>> jd.margin_loss(([1.0], 0.0), [[-2.0], [0.5]], [0, 1], loss=jd.losses.hinge)
    Array(0.25, dtype=float32)
    """
    arguments = as_labelled(plane, x, y, sample_weight, where)
    return evaluate(mean_loss, arguments, geometric=geometric, **_loss_options(loss))


def _loss_options(loss: LossLike | str) -> dict[str, Any]:
    """Return the options of `evaluate` for a loss. A user's own is JAX code, so it must compile."""
    own = as_loss(loss)
    options = {"loss": own.value} if losses.is_built_in(own) else {"loss": own, "compiled": True}
    return options | {"for_classes": "softmax_loss"}


def mean_loss(plane: Hyperplane, x: Array, rows: Rows, loss: LossLike, geometric: bool) -> Array:
    """Return `margin_loss` of an aligned plane of floats."""
    if not geometric:
        return xp.divide(*weighted_sum(loss, plane, x, rows))
    plane, length = rescaled(plane)
    total, weight = weighted_sum(lambda m: loss(m / length[..., None]), plane, x, rows)
    return poison(total / weight, xp.isnan(length))


def objective(
    plane: PlaneLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    loss: LossLike | str = losses.logistic,
    C: ArrayLike = 1.0,
    l1_ratio: ArrayLike = None,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """Return `P = ½‖w‖² + C Σ sᵢ loss(mᵢ)`. `C` broadcasts with the planes, and `b` is free.

    With an `l1_ratio` ρ, which broadcasts too, the penalty is `½(1 − ρ)‖w‖² + ρ‖w‖₁`.

    >>> jd.objective(([1.0], 0.0), [[-2.0], [0.5]], [0, 1], loss=jd.losses.hinge, C=10)
    Array(5.5, dtype=float32)
    """
    plane, x, rows = as_labelled(plane, x, y, sample_weight, where)
    C = as_parameter("C", C)
    shape = batch_shape(rows, plane.w, C)
    ratios = () if l1_ratio is None else (as_l1_ratio(l1_ratio, shape),)
    if not is_traced(C) and not np.all(np.isfinite(C) & (np.asarray(C) >= 0)):
        raise ValueError(f"C must be finite and not negative, but is {C}")
    return evaluate(_objective, (plane, x, rows), C, *ratios, **_loss_options(loss))


def _objective(
    plane: Hyperplane, x: Array, rows: Rows, C: Array, ratio: Array | None = None, *, loss: LossLike
) -> Array:
    total = weighted_sum(loss, plane, x, rows)[0]
    penalty = xp.sum(plane.w**2, axis=-1) / 2
    if ratio is not None:
        l1 = xp.sum(xp.sign(plane.w) * plane.w, axis=-1)  # Unlike abs, this has slope 0 at 0.
        ratio, l1, l2 = same_rank((ratio.astype(total.dtype), l1, penalty))
        penalty = poison(ratio * l1 + (1 - ratio) * l2, (ratio < 0) | (ratio > 1))
    penalty, C, total = same_rank((penalty, C.astype(total.dtype), total))
    return poison(penalty + C * total, ~(C >= 0) | xp.isinf(C))
