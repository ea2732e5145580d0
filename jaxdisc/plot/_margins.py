"""`margins`: histograms of the geometric margins."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxdisc.plot._legend import add_legend
from jaxdisc.plot._scene import as_scene, boundary_label
from jaxdisc.plot._style import CLASSES, COLOURS, as_axes, as_names, ink


def margins(
    plane: Any,
    x: Any,
    y: Any,
    *,
    where: Any = None,
    bins: int = 30,
    class_names: Sequence[Any] = CLASSES,
    ax: Axes | None = None,
) -> Axes:
    """Draw a histogram of each class's geometric margins, and return the axes.

    One edge is at 0, and a bin holds its right edge, so the bins left of the boundary hold exactly
    the points that are not strictly on their own side.

    Args:
        plane: One `Hyperplane` or `(w, b)` pair, or a solver's result.
        x: `[n, d]` features.
        y: `[n]` labels: bool, {0, 1} or {-1, +1}.
        where: `[n]` mask of the rows to count. The others may hold NaN.
        bins: The number of bins that span the margins and 0. The edge at 0 can add one.
        class_names: The names of the negative and the positive class.
        ax: The axes to draw on.
    """
    if not isinstance(bins, numbers.Integral) or bins < 1:
        raise ValueError(f"bins must be a positive integer, but is {bins!r}")
    scene = as_scene(getattr(plane, "plane", plane), x, y, where)
    classes = as_names("class_names", class_names, 2)
    ax = as_axes(ax)

    gamma = scene.margins
    width = np.ptp(np.r_[gamma, 0]) / bins or 1.0
    index = np.ceil(gamma / width).astype(int)  # Bin k is (k - 1, k] widths.
    first, last = min(index.min(), 1), max(index.max(), 0)
    edges = width * np.arange(first - 1, last + 1)
    for k in np.unique(scene.positive.astype(int)):
        counts = np.bincount(index[scene.positive == k] - first, minlength=len(edges) - 1)
        style = {"edgecolor": COLOURS[k], "facecolor": (COLOURS[k], 0.25), "linewidth": 1.2}
        ax.stairs(counts, edges, fill=True, hatch=(None, "///")[k], label=classes[k], **style)
    ax.axvline(0, color=ink(), linewidth=1.2, label=boundary_label(gamma <= 0))
    ax.axvline(gamma.min(), color=ink(), linestyle=":", label=f"margin {gamma.min() + 0:.3g}")
    ax.set(xlabel="geometric margin", ylabel="points", ymargin=0.3)  # Room for the legend.
    if ax.get_yscale() == "linear":
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    add_legend(ax)
    return ax
