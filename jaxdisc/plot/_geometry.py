"""`geometry`: the textbook's picture of a plane."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.text import Annotation

from jaxdisc._inputs.arguments import as_plane, as_points, refuse_sparse
from jaxdisc.plot._legend import add_legend
from jaxdisc.plot._line import Levels
from jaxdisc.plot._points import box
from jaxdisc.plot._scene import as_float64, unit_plane
from jaxdisc.plot._style import COLOURS, as_axes, as_feature_names, ink

# More distances than this would be written over each other.
_MOST_WRITTEN = 12
# The arrow's length, and the room around all that is drawn, as shares of half the view.
_ARROW, _ROOM = 0.45, 0.35
# A text stands so many points from its place. Beyond the first gap, a line leads to it.
_GAPS = 5, 18, 32, 48


def geometry(
    plane: Any,
    points: Any = None,
    *,
    feature_names: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a plane in two dimensions with its sides, its normal and x₀, and return the axes.

    x₀ is the plane's nearest point to the origin. The arrow from it shows the direction of w, and
    not its length. Each point is joined to its projection, and up to 12 have their signed distance
    written beside them. Both features have the same scale, so right angles look right.

    Args:
        plane: A `Hyperplane`, a `(w, b)` pair or a solver's result, with w of shape `[2]`.
        points: `[n, 2]` points, or one of shape `[2]`.
        feature_names: Two names for the axes. The default is a data frame's columns.
        ax: The axes to draw on.

    >>> from matplotlib.figure import Figure
    >>> from jaxdisc import plot
    >>> ax = plot.geometry(([3, 4], -10), [[3, 4], [-1, 0]], ax=Figure().subplots())
    >>> [text.get_text() for text in ax.texts][-2:]
    ['+3', '−2.6']
    """
    (w, b), x = _checked(getattr(plane, "plane", plane), points)
    names = getattr(points, "columns", None) if feature_names is None else feature_names
    names, ax = as_feature_names(names, 2), as_axes(ax)
    distance, nearest = x @ w + b, -b * w
    feet = x - distance[:, None] * w

    shown = np.r_[x, feet, [nearest, (0, 0)]]
    tip = nearest + _ARROW * box(shown)[1].max() * w
    centre, half = box(np.r_[shown, [tip, 2 * nearest - tip]])
    half = np.maximum(half, 0.7 * half.max()) + _ROOM * half.max()
    levels = Levels(ax, w, b, centre, half)
    levels.line(0, color=ink(), linewidth=1.4, label="f = 0")
    levels.tint(labels=("f < 0", "f > 0"))

    along = np.array([w[1], -w[0]])
    ax.plot(*np.c_[(0, 0), nearest], color="grey", linestyle=":", marker="o", markersize=4)
    ax.annotate("", tip, nearest, arrowprops={"arrowstyle": "-|>", "color": ink(), "shrinkB": 0})
    _write(ax, "w", tip, w - along)
    _write(ax, "x₀" if b else "x₀ = 0", nearest, along - 1.5 * w)
    if b:
        _write(ax, "0", np.zeros(2), along)

    low, high = centre - half, centre + half
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    ax.set(xlabel=names[0], ylabel=names[1])
    if len(x):
        _draw_projections(ax, x, feet, distance, w, along)
    add_legend(ax)
    return ax


def _checked(plane: Any, points: Any) -> tuple[tuple[np.ndarray, float], np.ndarray]:
    """Return the plane with ‖w‖ = 1, and `[n, 2]` points."""
    checked = as_plane(plane)
    if checked.w.shape != (2,):
        raise ValueError(
            f"geometry draws one plane in two dimensions, but w has shape {checked.w.shape}; "
            "pick one plane, or for more features use plot.plane"
        )
    refuse_sparse(points, "a plot")
    x = (
        np.empty((0, 2))
        if points is None
        else as_float64(as_points(points, checked)).reshape(-1, 2)
    )
    if (broken := np.flatnonzero(~np.isfinite(x).all(axis=1))).size:
        raise ValueError(f"point {broken[0]} holds NaN or inf")
    return unit_plane(plane), x


def _draw_projections(
    ax: Axes,
    x: np.ndarray,
    feet: np.ndarray,
    distance: np.ndarray,
    w: np.ndarray,
    along: np.ndarray,
) -> None:
    colours = [COLOURS[int(d > 0)] if d else ink() for d in distance]
    joins = LineCollection(list(np.stack([x, feet], axis=1)), colors=colours, linestyle="--")
    ax.add_collection(joins, autolim=False)
    ax.scatter(x[:, 0], x[:, 1], s=30, c=colours, zorder=3)
    look: Any = {"s": 30, "facecolors": ax.get_facecolor(), "edgecolors": ink(), "zorder": 3}
    ax.scatter(feet[:, 0], feet[:, 1], label="projection", **look)
    if len(x) > _MOST_WRITTEN:
        return
    ax.apply_aspect()
    marks = ax.transData.transform(np.r_[x, feet])
    taken = [text.get_window_extent() for text in ax.texts]
    for i in np.argsort(-np.abs(distance)):
        text = f"{distance[i]:+.3g}".replace("-", "−") if distance[i] else "0"
        out = np.copysign(1, distance[i]) * w
        # The text goes to the nearest free place on its point's side of the plane.
        for gap, turn in itertools.product(_GAPS, (0, 1, -1, 9, -9)):
            trial = _write(ax, text, x[i], out + turn * along, gap)
            extent = trial.get_window_extent().padded(2)
            trial.remove()
            inside = ax.bbox.count_contains(extent.corners()) == 4
            if inside and not (extent.count_contains(marks) or extent.count_overlaps(taken)):
                break
        lead = {"arrowstyle": "-", "color": "grey", "linewidth": 0.5} if gap > _GAPS[0] else None
        _write(ax, text, x[i], out + turn * along, gap, color=colours[i], arrowprops=lead)
        taken.append(extent)


def _write(
    ax: Axes, text: str, place: np.ndarray, way: np.ndarray, gap: int = _GAPS[0], **style: Any
) -> Annotation:
    """Write beside a place, in this direction from it."""
    way = way / np.abs(way).max()
    sides = np.round(way).astype(int) + 1
    style |= {
        "ha": ("right", "center", "left")[sides[0]],
        "va": ("top", "center", "bottom")[sides[1]],
    }
    return ax.annotate(text, tuple(place), tuple(gap * way), textcoords="offset points", **style)
