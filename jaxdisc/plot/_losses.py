"""`losses`: losses against the margin."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

import jaxdisc as jd
from jaxdisc._inputs.arguments import as_loss
from jaxdisc.plot._style import as_axes, as_names, next_style

_Loss = Callable[[Any], Any]


def losses(
    *losses: _Loss | Sequence[_Loss],
    limits: tuple[float, float] = (-1.5, 2.5),
    labels: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw losses against the margin, and return the axes.

    Args:
        *losses: Losses of `jaxdisc.losses`, their names or elementwise functions of the margin,
            one by one or in a list. The default is the six that `solve` takes, and
            `zero_one`.
        limits: The least and the greatest margin to draw.
        labels: One name for each loss. The default is its own name.
        ax: The axes to draw on.
    """
    if not losses:
        losses = (*(f for f in jd.losses.BY_NAME.values() if f.conjugate), jd.losses.zero_one)
    chosen = [f for item in losses for f in (item if isinstance(item, list | tuple) else [item])]
    chosen = [as_loss(f) if isinstance(f, str) else f for f in chosen]
    if not chosen:
        raise ValueError("the list of losses is empty; pass none to draw the usual ones")
    if np.shape(limits) != (2,) or not -np.inf < limits[0] < limits[1] < np.inf:
        raise ValueError(f"limits must be two finite margins, the lesser first, but is {limits!r}")
    kinks = np.clip([0, 1], *limits)
    m = jnp.asarray(np.union1d(np.linspace(*limits, 801), kinks))
    curves = [_evaluated(loss, m) for loss in chosen]
    if labels is None:
        labels = [_loss_name(loss, k) for k, loss in enumerate(chosen)]
    names = as_names("labels", labels, len(chosen))
    ax = as_axes(ax)

    for curve, name in zip(curves, names, strict=True):
        ax.plot(np.asarray(m), curve, label=name, **next_style(ax))
    ax.set(xlabel="margin", ylabel="loss")
    ax.legend(loc="best", fontsize="small")
    return ax


def _evaluated(loss: Any, m: jax.Array) -> np.ndarray:
    if not callable(loss):
        raise TypeError(f"a loss must be a function such as jd.losses.hinge, but is {loss!r}")
    values = np.asarray(loss(m), np.float64)
    if values.shape != m.shape:
        raise ValueError(
            f"a loss must be elementwise, but {loss!r} took shape {m.shape} to {values.shape}"
        )
    return values


def _loss_name(loss: Any, index: int) -> str:
    loss = getattr(loss, "func", loss)  # A `functools.partial` has no name of its own.
    name = getattr(loss, "name", getattr(loss, "__name__", "<lambda>"))
    return f"loss {index}" if name == "<lambda>" else name
