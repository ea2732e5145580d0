"""`plane`: labelled points with the boundary of one plane, or the regions of several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxdisc.plot._line import Levels
from jaxdisc.plot._points import THRONG, box, draw_points, finish
from jaxdisc.plot._regions import draw_regions
from jaxdisc.plot._scene import Contest, Scene, as_scene_or_contest, boundary_label
from jaxdisc.plot._style import (
    CLASS_COLOURS,
    CLASSES,
    as_axes,
    as_feature_names,
    as_names,
    ink,
    once,
)
from jaxdisc.plot._support import Support, support_of

# A solver's support points agree in distance only to its tolerance, so this near counts as a tie.
_TIE = 0.01


def plane(
    plane: Any,
    x: Any,
    y: Any,
    *,
    where: Any = None,
    feature_names: Sequence[Any] | None = None,
    class_names: Sequence[Any] | None = None,
    label: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the points, the boundary, the margin band and the nearest points, and return the axes.

    Two features are drawn as they are, and one against the class. With more, each point's signed
    distance is drawn against its place along the direction within the plane in which the points
    vary most. Finding that direction factors a matrix of side min(n, d), so x may be wide. Two
    features get equal scales if their ranges are within a factor of 2.

    Each side is tinted with its class's colour, and the view always includes the boundary. Rings
    mark the points within 1% of the least distance. Given the result of a hinge or of `max_margin`,
    and its own rows, they mark the support points, and dashes the lines f = ±1.
    Only a plane that separates has a band. For any other, the legend counts the points on the wrong
    side or on the plane. A band too thin to see is still in the legend, and with more than two
    features `ax.set_yscale("symlog", linthresh=margin)` opens it up.

    Every point is drawn. Past 1,000 the markers shrink, and the classes alternate in layers so that
    neither buries the other. Past 20,000 they are rasterised in vector files.

    Further calls on the same axes add planes, each in its own colour and with no band. The points
    and the first plane's tint are drawn once. That takes one or two features.

    K planes, such as those of `solve_softmax`, are drawn as the regions in which each has the
    highest score. They need one or two features. A plane with b = −inf has no region. The legend
    names up to 20 classes.

    Args:
        plane: A `Hyperplane`, a `(w, b)` pair or a result that holds one: one plane, or K with w
            of shape `[K, d]`.
        x: `[n, d]` features.
        y: `[n]` labels: bool, {0, 1} or {-1, +1}. With K planes, integers from 0 to K − 1.
        where: `[n]` mask of the rows to draw. The others may hold NaN.
        feature_names: `d` names for the axes. The default is a data frame's columns.
        class_names: The names of the negative and the positive class, or of the K classes.
        label: The name of this plane in the legend, among others on the same axes.
        ax: The axes to draw on.

    >>> from matplotlib.figure import Figure
    >>> from jaxdisc import plot
    >>> ax = plot.plane(([3, 4], 0), [[-1, -1], [3, 4]], [0, 1], ax=Figure().subplots())
    >>> ax.get_legend_handles_labels()[1]
    ['negative', 'positive', 'boundary', 'margin 1.4', 'nearest']
    """
    scene = as_scene_or_contest(getattr(plane, "plane", plane), x, y, where)
    if feature_names is None:
        feature_names = getattr(x, "columns", None)
    features = as_feature_names(feature_names, scene.x.shape[1])
    usual = CLASSES if isinstance(scene, Scene) else [f"class {k}" for k in range(len(scene.w))]
    classes = as_names("class_names", usual if class_names is None else class_names, len(usual))
    ax = as_axes(ax)
    layer = _Layer.on(ax, label, len(classes))
    if layer.number and len(features) > 2:
        raise ValueError(
            f"planes can share axes in one or two features, but x has {len(features)}, where each "
            "plane has a view of its own; give each its own ax"
        )
    if isinstance(scene, Scene):
        _draw_scene(ax, scene, support_of(plane, scene), layer, features, classes)
    else:
        _draw_contest(ax, scene, layer, features, classes)
    return ax


class _Layer(NamedTuple):
    """How many planes came before this one on its axes, its label or None, and its colour."""

    number: int
    label: str | None
    colour: Any

    @classmethod
    def on(cls, ax: Axes, label: Any, classes: int) -> "_Layer":
        number = sum(str(a.get_gid()).startswith("boundary") for a in (*ax.lines, *ax.collections))
        if label is None and not number:
            return cls(0, None, ink())
        (name,) = as_names("label", [f"plane {number + 1}" if label is None else label], 1)
        colours = *CLASS_COLOURS[classes:], *CLASS_COLOURS[:classes]
        return cls(number, name, colours[number % len(colours)])

    def boundary(self, missed: np.ndarray) -> dict[str, Any]:
        """Return the style of the boundary."""
        label = boundary_label(missed, self.label or "boundary")
        return {"color": self.colour, "label": label, "gid": f"boundary {self.number}"}


def _draw_scene(
    ax: Axes,
    scene: Scene,
    support: Support | None,
    layer: _Layer,
    features: list[str],
    classes: list[str],
) -> None:
    if len(features) <= 2:
        (points, w), b = _laid_out(ax, scene.x, scene.positive, scene.w, features, classes), scene.b
    else:
        points, w, b = np.c_[_along_plane(scene), scene.distance], np.array([0.0, 1.0]), 0.0
        ax.set(xlabel="main direction within the plane", ylabel="signed distance to the plane")
    draw_points(ax, points, scene.positive, classes)
    levels = Levels(ax, w, b, *_view(points, w, b))
    _draw_margins(levels, scene, support, layer)

    ringed, name = np.abs(scene.distance) <= (1 + _TIE) * np.abs(scene.distance).min(), "nearest"
    if support is not None:
        ringed, name = support.rows, "support points"
    ax.scatter(
        points[ringed, 0],
        points[ringed, 1],
        s=(10.5 + 3 * layer.number) ** 2,  # Each plane's rings show around the earlier ones'.
        facecolors="none",
        edgecolors=layer.colour,
        linewidths=np.clip(30 / ringed.sum(), 0.3, 1),
        rasterized=ringed.sum() > THRONG,
        label=once(ax, name),
    )
    finish(ax, levels.centre, levels.half, to_scale=len(features) == 2)


def _draw_margins(levels: Levels, scene: Scene, support: Support | None, layer: _Layer) -> None:
    """Draw the boundary, the tints, and the band or the lines f = ±1."""
    margin, style = max(scene.margins.min(), 0), layer.boundary(scene.margins <= 0)
    if layer.label and margin > 0:
        style["label"] += f", margin {margin:.3g}"
    levels.line(0, linewidth=1.2 if layer.label is None else 1.6, **style)
    band = 0 if layer.label else margin
    if not layer.number:
        levels.tint(band)
    if band > 0:
        look = {"facecolor": ("grey", 0.2), "edgecolor": "grey", "linestyle": "--"}
        levels.strip(-band, band, label=f"margin {band:.3g}", **look)
    if support is not None and abs(support.distance - band) > _TIE * band:
        for f in -support.distance, support.distance:
            label = once(levels.ax, "f = ±1")
            levels.line(f, color=layer.colour, linewidth=0.9, linestyle="--", label=label)


def _draw_contest(
    ax: Axes, contest: Contest, layer: _Layer, features: list[str], classes: list[str]
) -> None:
    points, w = _laid_out(ax, contest.x, contest.y, contest.w, features, classes)
    draw_points(ax, points, contest.y, classes)
    centre, half = box(points)
    missed = (points @ w.T + contest.b).argmax(axis=1) != contest.y
    draw_regions(ax, w, contest.b, centre, half, tinted=not layer.number, **layer.boundary(missed))
    finish(ax, centre, half, to_scale=len(features) == 2)


def _laid_out(
    ax: Axes, x: np.ndarray, y: np.ndarray, w: np.ndarray, features: list[str], classes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Name the axes for one or two features, and return the points and w in two dimensions."""
    if len(features) == 2:
        ax.set(xlabel=features[0], ylabel=features[1])
        return x, w
    ax.set(xlabel=features[0], ylabel="class", ylim=(-1, len(classes) + 0.5))
    ax.set_yticks(range(len(classes)), classes)
    return np.c_[x, y], np.concatenate([w, np.zeros_like(w)], axis=-1)


def _along_plane(scene: Scene) -> np.ndarray:
    """Return the first principal component of the points' projections onto the plane."""
    feet = scene.x - scene.x.mean(axis=0)
    n, d = feet.shape
    rounding = d * np.finfo(float).eps * np.abs(scene.x).max()
    feet -= np.outer(feet @ scene.w, scene.w)
    if np.abs(feet).max() <= rounding:
        return np.zeros(n)
    top = np.linalg.eigh(feet.T @ feet if d <= n else feet @ feet.T).eigenvectors[:, -1]
    direction = top if d <= n else top @ feet
    # An eigenvector's sign is arbitrary. This one grows with the feature that it weights most.
    direction = direction / direction[np.abs(direction).argmax()]
    return feet @ direction / np.linalg.norm(direction)


def _view(points: np.ndarray, w: np.ndarray, b: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and half the sides of a box that holds the points and meets the line."""
    centre, half = box(points)
    # Over the box, f is within |w|·half of its value at the centre. Stretch it by what that lacks.
    f, swing = w @ centre + b, np.abs(w) @ half
    stretch = max(abs(f) / swing - 1, 0) / 2 * half * np.abs(np.sign(w))
    return centre - np.sign(f * w) * stretch, half + stretch
