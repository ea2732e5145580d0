"""The region in which each of K planes has the highest score."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Polygon

from jaxdisc.plot._points import REACH, class_colour

_SQUARE = REACH * np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])


def draw_regions(
    ax: Axes,
    w: np.ndarray,
    b: np.ndarray,
    centre: np.ndarray,
    half: np.ndarray,
    tinted: bool,
    **style: Any,
) -> None:
    """Tint the region of each of `[K, 2]` planes around a box, and draw where the regions meet."""
    # In units of the box, no slope is special and no corner is far off the screen.
    slopes, scores, edges = w * half, w @ centre + b, []
    for k in np.flatnonzero(np.isfinite(b)).tolist():
        corners = _region(k, slopes, scores)
        if len(corners) < 3:
            continue
        if tinted:
            look: Any = {"facecolor": class_colour(k), "alpha": 0.12, "zorder": 0.5}
            ax.add_artist(Polygon(centre + corners * half, in_layout=False, **look))
        sides = np.stack([corners, np.roll(corners, -1, axis=0)], axis=1)
        inner = np.abs(sides.mean(axis=1)).max(axis=1) < REACH
        edges += list(centre + sides[inner] * half)
    ax.add_collection(LineCollection(edges, linewidth=1, **style), autolim=False)


def _region(k: int, slopes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the corners of the part of the square where plane k leads. The first wins a tie."""
    corners = _SQUARE
    for j in np.flatnonzero(np.isfinite(scores)):
        lead = corners @ (slopes[k] - slopes[j]) + (scores[k] - scores[j])
        if j < k and not (lead > 0).any():
            return corners[:0]
        corners = _clipped(corners, lead)
    return corners


def _clipped(corners: np.ndarray, f: np.ndarray) -> np.ndarray:
    """Return the part of a convex polygon where an affine f ≥ 0: Sutherland–Hodgman clipping."""
    kept = []
    for p, q, at_p, at_q in zip(corners, np.roll(corners, -1, 0), f, np.roll(f, -1), strict=True):
        if at_p >= 0:
            kept.append(p)
        if min(at_p, at_q) < 0 < max(at_p, at_q):
            kept.append(p + at_p / (at_p - at_q) * (q - p))
    return np.reshape(kept, (-1, 2))
