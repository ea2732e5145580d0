"""`history`: the loss or the margin at each step of a search."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

import jaxdisc as jd
from jaxdisc.plot._style import MOST_NAMED, as_axes, as_names, next_style


def history(
    result: Any,
    *,
    quantity: Literal["loss", "margin"] = "loss",
    labels: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the loss or the margin at each step of a search, and return the axes.

    Each problem of a batch is one curve, with a dot where it ended, and up to ten get a legend.
    Further calls on the same axes add curves in new styles. Losses that are positive and span a
    factor of 100 get a logarithmic axis.

    Args:
        result: The result of `fit(..., history=True)`, its `history`, or any record with `loss`
            and `margin` whose last axis counts steps, such as the `info` of a scan of `search`.
        quantity: `"loss"` or `"margin"`.
        labels: One name for each problem, in row-major order.
        ax: The axes to draw on.
    """
    values = _recorded(result, quantity)
    batch = values.shape[:-1]
    count = math.prod(batch)
    if labels is None and 1 < count <= MOST_NAMED:
        labels = ["problem " + ", ".join(map(str, index)) for index in np.ndindex(batch)]
    names = [None] * count if labels is None else as_names("labels", labels, count)
    ax = as_axes(ax)

    shared = next_style(ax) | ({"alpha": 0.4, "linewidth": 0.8} if count > 1 else {})
    for curve, name in zip(values.reshape(count, -1), names, strict=True):
        curve = curve[: np.flatnonzero(np.isfinite(curve)).max(initial=-1) + 1]
        style = shared if name is None else next_style(ax)
        end = slice(len(curve) - 1, None)
        ax.plot(curve, label=name, marker="o", markersize=4, markevery=end, **style)

    if quantity == "margin":
        ax.axhline(0, color="grey", linewidth=0.8, zorder=1)
    else:  # The limits cover earlier curves too, whose zeros a logarithm would hide.
        low, high = ax.dataLim.intervaly
        if low <= 0 and ax.get_yscale() == "log":
            ax.set_yscale("linear")
        elif 0 < 100 * low <= high:
            ax.set_yscale("log")
    ax.set(xlabel="step", ylabel=quantity)
    if ax.get_xscale() == "linear":
        ax.update_datalim([(0, 0), (1, 0)], updatey=False)  # The margin at w = 0 is NaN.
        ax.autoscale_view()
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if labels is not None:
        ax.legend(loc="best", fontsize="small")
    return ax


def _recorded(result: Any, quantity: str) -> np.ndarray:
    """Return one field of a history, as `[*B, steps]`."""
    if quantity not in ("loss", "margin"):
        raise ValueError(f"quantity must be 'loss' or 'margin', but is {quantity!r}")
    record = result.history if isinstance(result, jd.Fit) else result
    if isinstance(result, jd.Fit) and record is None:
        raise ValueError("this Fit has no history; call fit with history=True")
    if not hasattr(record, quantity):
        raise TypeError(
            f"result must be the result of fit(..., history=True) or its history, "
            f"not {type(result).__name__}"
        )
    values = np.asarray(getattr(record, quantity), np.float64)
    if values.ndim == 0:
        raise ValueError(f"the {quantity} must have an axis of steps, but is a single number")
    if not np.isfinite(values).any():
        raise ValueError(f"the history holds no finite {quantity}; check the fit's status")
    return values
