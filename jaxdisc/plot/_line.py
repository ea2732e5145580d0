"""The line w·p + b = 0 in a box, the lines beside it, and the strips between them."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

from jaxdisc.plot._points import REACH
from jaxdisc.plot._style import COLOURS


class Levels(NamedTuple):
    """The lines on which w·p + b is constant, around the box with this centre and half sides.

    They are added as artists, which unlike plots leave the limits to the data.
    """

    ax: Axes
    w: np.ndarray
    b: float
    centre: np.ndarray
    half: np.ndarray

    @property
    def _length(self) -> float:
        return float(np.hypot(*(self.w * self.half)))

    def _ends(self, f: float) -> np.ndarray:
        # In units of the box's sides, no slope is special and no corner is far off the screen.
        normal = self.w * self.half / self._length
        across = normal * self.half / self._length
        along = REACH * np.array([-normal[1], normal[0]]) * self.half
        middle = self.centre + (f - (self.w @ self.centre + self.b)) * across
        return np.array([middle - along, middle + along])

    def line(self, f: float, **style: Any) -> None:
        self.ax.add_artist(Line2D(*self._ends(f).T, in_layout=False, **style))

    def strip(self, low: float, high: float, **style: Any) -> None:
        corners = np.r_[self._ends(low), self._ends(high)[::-1]]
        self.ax.add_artist(Polygon(corners, zorder=0.5, in_layout=False, **style))

    def tint(self, margin: float = 0, labels: tuple[Any, Any] = (None, None)) -> None:
        """Tint the negative and the positive side, beyond a margin."""
        for colour, sign, label in zip(COLOURS, (-1, 1), labels, strict=False):
            far = sign * REACH * self._length
            self.strip(
                sign * margin, far, facecolor=colour, alpha=0.07 + 0.05 * bool(label), label=label
            )
