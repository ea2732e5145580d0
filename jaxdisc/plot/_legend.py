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


def add_legend(ax: Axes) -> None:
    """Put the legend in a free place, or else beside the axes if the figure's layout makes room."""
    entries = len(ax.get_legend_handles_labels()[1])
    legend = ax.legend(fontsize="small", ncols=entries // (2 * MOST_NAMED) + 1)
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes(np.clip(handle.get_sizes(), 25, 60))
    legend.set_loc("center")
    ax.autoscale_view()
    ax.apply_aspect()
    size = (np.add(legend.get_window_extent().size, _CLEAR * ax.figure.dpi / 100)) / ax.bbox.size
    marks, lines = _marks(ax), _lines(ax)

    def covered(place: str) -> tuple[int, int]:
        low = np.multiply(_PLACES[place], 1 - size)
        inside = (np.all((low <= p) & (p <= low + size), axis=1) for p in (marks, lines))
        return int(next(inside).sum()), int(next(inside).any())

    best: Any = min(_PLACES, key=covered)
    crowded = covered(best)[0] > 0 and ax.figure.figure.get_layout_engine() is not None
    if crowded or entries > MOST_NAMED:
        legend.set_bbox_to_anchor((1, 1))
        best = "upper left"
    legend.set_loc(best)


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
