"""Labelled points in two dimensions, and the box that holds them."""

import math
import zlib

import numpy as np
from matplotlib.axes import Axes

from jaxdisc.plot._legend import add_legend
from jaxdisc.plot._style import CLASS_COLOURS, MOST_NAMED, once

#: Lines and tints run this many times the data's extent, which leaves room to zoom out.
REACH = 20.0
#: Past this many points, a vector file would be huge.
THRONG = 20_000
# Their number shares no factor with that of the colours, so 70 classes all look different.
_MARKERS = ("o", "^", "s", "D", "v", "P", "X")
# Past this many points, markers shrink and the classes are drawn in alternating layers.
_CROWD = 1000
# Each layer of a class costs milliseconds. With this many, none hides much of a million points.
_MOST_LAYERS = 200


def class_colour(k: int) -> str:
    """Return the colour of the points and the region of class k."""
    return CLASS_COLOURS[k % len(CLASS_COLOURS)]


def box(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and half the sides of a box that holds the points, and is not flat."""
    low, high = points.min(axis=0), points.max(axis=0)
    centre, half = (low + high) / 2, (high - low) / 2
    return centre, np.where(half > 0, half, half.max() or 1.0)


def draw_points(ax: Axes, points: np.ndarray, y: np.ndarray, names: list[str]) -> None:
    """Draw every point, in layers that alternate so that no class buries another.

    Points that an earlier call drew on these axes are not drawn again.
    """
    mark = f"points {zlib.crc32(np.c_[points, y].tobytes()):x}"
    if any(drawn.get_gid() == mark for drawn in ax.collections):
        return
    n = len(points)
    size = np.clip(25 * _CROWD / n, 2, 25)
    layers = math.ceil(min(n / _CROWD, _MOST_LAYERS / len(names)))
    groups = [points[y == k] for k in range(len(names))]
    named = len(names) <= 2 * MOST_NAMED
    for layer in range(layers):
        for k, group in enumerate(groups):
            if layer < len(group):
                ax.scatter(
                    group[layer::layers, 0],
                    group[layer::layers, 1],
                    s=size,
                    marker=_MARKERS[k % len(_MARKERS)],
                    color=class_colour(k),
                    alpha=0.8,
                    linewidths=0,
                    rasterized=n > THRONG,
                    label=once(ax, names[k]) if named and not layer else None,
                    gid=None if layer or k != y.min() else mark,
                )


def finish(ax: Axes, centre: np.ndarray, half: np.ndarray, *, to_scale: bool) -> None:
    """Show the box, and add the legend."""
    ax.update_datalim([centre - half, centre + half])
    ax.autoscale_view()
    if to_scale and half.max() <= 2 * half.min():
        ax.set_aspect("equal")  # Right angles then look right. Unlike scales would leave a sliver.
    add_legend(ax)
