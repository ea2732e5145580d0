"""A legend that covers no points or bars. Matplotlib's "best" sees only the corners of a bar."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.patches import StepPatch
from matplotlib.text import Annotation

from jaxdisc.plot._style import MOST_NAMED

# Each place, in order of preference, and how far across and up the axes it lies.
_PLACES = {
    "upper right": (1, 1),
    "upper left": (0, 1),
    "lower left": (0, 0),
    "lower right": (1, 0),
    "center right": (1, 0.5),
    "center left": (0, 0.5),
    "lower center": (0.5, 0),
    "upper center": (0.5, 1),
}
# Pixels to keep clear, for the legend's own margin and a marker's radius, at 100 to the inch.
_CLEAR = 16
# A bar or a line counts as so many points along each side.
_SAMPLES = 60
# Axes that make room for their legend keep at least this share of the figure's width.
_NARROWEST = 0.4


def add_legend(ax: Axes) -> None:
    """Put the legend in a free place, or else beside the axes if room can be made there."""
    entries = len(ax.get_legend_handles_labels()[1])
    legend = ax.legend(fontsize="small", ncols=entries // (2 * MOST_NAMED) + 1)
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes(np.clip(handle.get_sizes(), 25, 60))
    legend.set_loc("center")
    ax.autoscale_view()
    ax.apply_aspect()
    pixels = np.add(legend.get_window_extent().size, _CLEAR * ax.figure.dpi / 100)
    size, marks, lines = pixels / ax.bbox.size, _marks(ax), _lines(ax)

    def covered(place: str) -> tuple[int, int]:
        low = np.multiply(_PLACES[place], 1 - size)
        inside = (np.all((low <= p) & (p <= low + size), axis=1) for p in (marks, lines))
        return int(next(inside).sum()), int(next(inside).any())

    best: Any = min(_PLACES, key=covered)
    many = entries > MOST_NAMED
    beside = (many or covered(best)[0] > 0) and _make_room(ax, pixels[0])
    if beside or many:
        legend.set_bbox_to_anchor((1, 1))
        best = "upper left"
    legend.set_loc(best)


def _make_room(ax: Axes, width: float) -> bool:
    """Try to free so many pixels right of the axes, and return whether they will be free."""
    figure = ax.figure.figure
    if figure.get_layout_engine() is not None:
        return True
    right = min(1 - width / figure.bbox.width, figure.subplotpars.right)
    alone = len(figure.axes) == 1 and ax.get_subplotspec() is not None
    if not alone or right - figure.subplotpars.left < _NARROWEST:
        return False
    figure.subplots_adjust(right=right)
    return True


def _marks(ax: Axes) -> np.ndarray:
    """Return the points, the bars and the places of texts, where the axes are the unit square."""
    found = [c.get_offsets() for c in ax.collections if isinstance(c, PathCollection)]
    found += [[t.xy] for t in ax.texts if isinstance(t, Annotation) and t.xycoords == "data"]
    for bars in (patch for patch in ax.patches if isinstance(patch, StepPatch)):
        heights, edges, _ = bars.get_data()
        across = np.concatenate([edges[:-1], edges[1:]])[np.tile(heights > 0, 2)]
        up = np.linspace(0, np.tile(heights[heights > 0], 2), _SAMPLES)
        found.append(np.stack(np.broadcast_arrays(across, up), axis=-1).reshape(-1, 2))
    points = np.concatenate([np.empty((0, 2)), *found])
    return (ax.transData - ax.transAxes).transform(points)


def _lines(ax: Axes) -> np.ndarray:
    """Return points along the lines likewise. A boundary runs far beyond the view."""
    found = [np.empty((0, 2))]
    for line in ax.lines:
        corners = (line.get_transform() - ax.transAxes).transform(line.get_xydata())
        steps = _SAMPLES**2 // len(corners) + 2
        found.append(np.linspace(corners[:-1], corners[1:], steps).reshape(-1, 2))
    return np.concatenate(found)
