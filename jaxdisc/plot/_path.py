"""`path`: coefficients against C."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxdisc._inputs.arguments import as_plane
from jaxdisc._runtime.convert import as_numbers
from jaxdisc.plot._scene import as_float64
from jaxdisc.plot._style import MOST_NAMED, as_axes, as_feature_names, next_style

# Past this many curves, a vector file would be huge.
_MOST_VECTORS = 2000


def path(
    planes: Any, C: Any, *, feature_names: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each coefficient against C, on a logarithmic axis, and return the axes.

    The legend names the ten features with the largest mean share of ‖w‖₁, which favours those that
    an L1 penalty admits first. The others are grey, and any that is always 0 is left out.

    Args:
        planes: A `Hyperplane` or `(w, b)` pair with w of shape `[Cs, d]`, as from
            `solve(x, y, C=C)`. Pick one fold or class of a larger batch. A plane of NaN leaves
            a gap.
        C: `[Cs]` values, in any order. The coefficients at inf are marked on the right edge.
        feature_names: `d` names for the legend.
        ax: The axes to draw on.

    >>> from matplotlib.figure import Figure
    >>> from jaxdisc import plot
    >>> C = [0.5, 2.0, 8.0]
    >>> result = jd.solve([[-1.0, 1.0], [1.0, 1.0]], [0, 1], C=C, l1_ratio=1.0)
    >>> ax = plot.path(result.plane, C, feature_names=["signal", "flat"], ax=Figure().subplots())
    >>> ax.get_legend_handles_labels()[1]
    ['signal']
    """
    w, C = _sorted_path(planes, C)
    names = as_feature_names(feature_names, w.shape[1])
    ax = as_axes(ax)

    finite, (named, others) = np.isfinite(C), np.split(_ranked(w), [MOST_NAMED])
    ax.set(xscale="log", xlabel="C", ylabel="coefficient")
    ax.axhline(0, color="grey", linewidth=0.8, zorder=1)
    colours = []
    for j in named:
        style = next_style(ax)
        ax.plot(C[finite], w[finite, j], label=names[j], marker="o", markersize=2.5, **style)
        colours.append(style["color"])
    if others.size:
        _draw_others(ax, C[finite], w[finite][:, others])
    if not finite.all():
        _draw_limit(ax, w[-1, np.r_[others, named]], ["0.7"] * len(others) + colours)
    ax.update_datalim([(C[0], 0), (C[finite][-1], 0)])
    ax.autoscale_view()
    if named.size:
        ax.legend(loc="upper left", bbox_to_anchor=(1.03, 1), borderaxespad=0, fontsize="small")
    return ax


def _sorted_path(planes: Any, C: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return `[Cs, d]` coefficients and `[Cs]` values of C, in rising order."""
    as_plane(planes, "planes")
    w, C = as_float64(planes[0]), as_float64(as_numbers("C", C))
    if w.ndim != 2 or C.shape != w.shape[:1]:
        raise ValueError(
            f"a path needs w of shape [Cs, d] and C of shape [Cs], but they have {w.shape} and "
            f"{C.shape}; pick one fold or class, as in (plane.w[:, k], plane.b[:, k])"
        )
    if not ((C > 0).all() and np.isfinite(C).any()):
        raise ValueError(f"each C must be positive, and some must be finite, but C is {C}")
    if not np.isfinite(w).all(axis=1).any():
        raise ValueError("every plane holds NaN or inf; if they came from a fit, check the status")
    order = np.argsort(C)
    return np.where(np.isfinite(w), w, np.nan)[order], C[order]


def _ranked(w: np.ndarray) -> np.ndarray:
    """Return the features that are ever nonzero, by their mean share of ‖w‖₁, the largest first."""
    size = np.abs(np.nan_to_num(w))
    total = size.sum(axis=1, keepdims=True)
    share = (size / np.where(total > 0, total, 1)).mean(axis=0)
    return np.argsort(-share, kind="stable")[: np.count_nonzero(share)]


def _draw_others(ax: Axes, C: np.ndarray, w: np.ndarray) -> None:
    """Draw the features that the legend has no room for, as one artist."""
    count = w.shape[1]
    curves = LineCollection(
        list(np.stack(np.broadcast_arrays(C, w.T), axis=-1)),
        color="0.7",
        linewidth=0.6,
        zorder=1.5,
        rasterized=count > _MOST_VECTORS,
        label=f"{count:,} more",
    )
    ax.add_collection(curves, autolim=False)
    _include(ax, w)


def _draw_limit(ax: Axes, w: np.ndarray, colours: list[Any]) -> None:
    """Mark the coefficients at C = inf on the right edge, since no logarithm reaches them."""
    edge = ax.get_yaxis_transform()
    ax.scatter(
        np.ones(len(w)), w, s=25, c=colours, marker="<", transform=edge, clip_on=False, zorder=3
    )
    ax.annotate("∞", (1, 1), (0, 2), "axes fraction", "offset points", ha="center", va="bottom")
    _include(ax, w)


def _include(ax: Axes, w: np.ndarray) -> None:
    """Widen the vertical limits to hold these coefficients."""
    seen = np.append(w[np.isfinite(w)], 0)
    ax.update_datalim([(1, seen.min()), (1, seen.max())], updatex=False)
