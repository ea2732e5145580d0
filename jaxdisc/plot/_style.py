"""What all the pictures share: axes, colours, and names that stay text."""

from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

#: Okabe and Ito's colours for colour-blind readers. Their yellow is too faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
#: Ten classes are common, and two regions of one colour could be neighbours.
CLASS_COLOURS = (*COLOURS, "#882255", "#999933", "#332288", "#777777")
#: The names of two classes, unless the user has others.
CLASSES = ("negative", "positive")
#: A column of a legend with more entries than this would hide the picture.
MOST_NAMED = 10
_DASHES = ("-", "--", "-.", ":")


def as_names(argument: str, names: Any, count: int) -> list[str]:
    """Return `count` strings that matplotlib will show as they are written."""
    single = isinstance(names, str) or not np.iterable(names)
    texts = [str(name) for name in ([names] if single else names)]
    if len(texts) != count:
        raise ValueError(f"{argument} must have length {count}, but has length {len(texts)}")
    if mpl.rcParams["text.parse_math"]:
        texts = [text.replace("$", r"\$") for text in texts]
    # A legend leaves out any label that starts with an underscore.
    return [" " + text if text.startswith("_") else text for text in texts]


def as_feature_names(names: Any, d: int) -> list[str]:
    """Return the names of `d` features, which are numbered if there are none."""
    return as_names(
        "feature_names", [f"feature {k}" for k in range(d)] if names is None else names, d
    )


def as_axes(ax: Axes | None) -> Axes:
    """Return the axes to draw on, which are new if there are none."""
    if ax is None:
        return plt.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    return ax


def once(ax: Axes, label: str) -> str | None:
    """Return a legend's entry, unless the axes have it already."""
    return None if label in ax.get_legend_handles_labels()[1] else label


def ink() -> Any:
    """Return the colour of text, which stands out in a dark style too."""
    return mpl.rcParams["text.color"]


def next_style(ax: Axes) -> dict[str, Any]:
    """Return a colour and dashes that differ from those of the curves already on `ax`."""
    k = sum(line.get_transform() is ax.transData for line in ax.lines)
    colours = (*COLOURS, ink())
    return {"color": colours[k % len(colours)], "linestyle": _DASHES[k % len(_DASHES)]}
