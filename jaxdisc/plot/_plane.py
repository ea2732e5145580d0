"""`plane`: labelled points with the boundary of one plane, or the regions of several."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

from jaxdisc.plot._points import REACH, THRONG, box, draw_points, finish
from jaxdisc.plot._regions import draw_regions
from jaxdisc.plot._scene import Contest, Scene, as_scene_or_contest, boundary_label
from jaxdisc.plot._style import CLASSES, COLOURS, as_axes, as_feature_names, as_names, ink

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
    ax: Axes | None = None,
) -> Axes:
    """Draw the points, the boundary, the margin band and the nearest points, and return the axes.

    Two features are drawn as they are, and one against the class. With more, each point's signed
    distance is drawn against its place along the direction within the plane in which the points
    vary most. Finding that direction factors a matrix of side min(n, d), so x may be wide. Two
    features get equal scales if their ranges are within a factor of 2.

    Each side is tinted with its class's colour, and the view always includes the boundary. Rings
    mark the points within 1% of the least distance, which for `max_margin` are the support points.
    Only a plane that separates has a band. For any other, the legend counts the points on the wrong
    side or on the plane. A band too thin to see is still in the legend, and with more than two
    features `ax.set_yscale("symlog", linthresh=margin)` opens it up.

    Every point is drawn. Past 1,000 the markers shrink, and the classes alternate in layers so that
    neither buries the other. Past 20,000 they are rasterised in vector files.

    K planes, such as those of `solve_softmax`, are drawn as the regions in which each has the
    highest score. They need one or two features. A plane with b = −inf has no region. The legend
    names up to 20 classes.

    Args:
        plane: A `Hyperplane` or `(w, b)` pair: one plane, or K with w of shape `[K, d]`.
        x: `[n, d]` features.
        y: `[n]` labels: bool, {0, 1} or {-1, +1}. With K planes, integers from 0 to K − 1.
        where: `[n]` mask of the rows to draw. The others may hold NaN.
        feature_names: `d` names for the axes. The default is a data frame's columns.
        class_names: The names of the negative and the positive class, or of the K classes.
        ax: The axes to draw on.

    >>> from matplotlib.figure import Figure
    >>> from jaxdisc import plot
    >>> ax = plot.plane(([3, 4], 0), [[-1, -1], [3, 4]], [0, 1], ax=Figure().subplots())
    >>> ax.get_legend_handles_labels()[1]
    ['negative', 'positive', 'boundary', 'margin 1.4', 'nearest']
    """
    scene = as_scene_or_contest(plane, x, y, where)
    if feature_names is None:
        feature_names = getattr(x, "columns", None)
    features = as_feature_names(feature_names, scene.x.shape[1])
    usual = CLASSES if isinstance(scene, Scene) else [f"class {k}" for k in range(len(scene.w))]
    classes = as_names("class_names", usual if class_names is None else class_names, len(usual))
    ax = as_axes(ax)
    if isinstance(scene, Scene):
        _draw_scene(ax, scene, features, classes)
    else:
        _draw_contest(ax, scene, features, classes)
    return ax


def _draw_scene(ax: Axes, scene: Scene, features: list[str], classes: list[str]) -> None:
    if len(features) <= 2:
        (points, w), b = _laid_out(ax, scene.x, scene.positive, scene.w, features, classes), scene.b
    else:
        points, w, b = np.c_[_along_plane(scene), scene.distance], np.array([0.0, 1.0]), 0.0
        ax.set(xlabel="main direction within the plane", ylabel="signed distance to the plane")
    draw_points(ax, points, scene.positive, classes)
    centre, half = _view(points, w, b)
    _draw_boundary(ax, w, b, scene.margins, centre, half)
    nearest = np.abs(scene.distance) <= (1 + _TIE) * np.abs(scene.distance).min()
    ax.scatter(
        points[nearest, 0],
        points[nearest, 1],
        s=110,
        facecolors="none",
        edgecolors=ink(),
        linewidths=1,
        rasterized=nearest.sum() > THRONG,
        label="nearest",
    )
    finish(ax, centre, half, len(points), to_scale=len(features) == 2)


def _draw_contest(ax: Axes, contest: Contest, features: list[str], classes: list[str]) -> None:
    points, w = _laid_out(ax, contest.x, contest.y, contest.w, features, classes)
    draw_points(ax, points, contest.y, classes)
    centre, half = box(points)
    missed = (points @ w.T + contest.b).argmax(axis=1) != contest.y
    draw_regions(ax, w, contest.b, centre, half, boundary_label(missed))
    finish(ax, centre, half, len(points), to_scale=len(features) == 2)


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


def _draw_boundary(
    ax: Axes, w: np.ndarray, b: float, gamma: np.ndarray, centre: np.ndarray, half: np.ndarray
) -> None:
    """Draw the line w·p + b = 0, a tint for each side, and the band if every margin is positive."""
    # In units of the view's sides, no slope is special and no corner is far off the screen.
    length = np.hypot(*(w * half))
    normal = w * half / length
    across, along = normal * half / length, REACH * np.array([-normal[1], normal[0]]) * half

    def level(f: float) -> np.ndarray:
        middle = centre + (f - (w @ centre + b)) * across
        return np.array([middle - along, middle + along])

    def strip(low: float, high: float, **style: Any) -> None:
        corners = np.r_[level(low), level(high)[::-1]]
        ax.add_artist(Polygon(corners, zorder=0.5, in_layout=False, **style))

    # Unlike `plot`, `add_artist` leaves the limits to the data.
    label = boundary_label(gamma <= 0)
    ax.add_artist(Line2D(*level(0).T, color=ink(), linewidth=1.2, label=label, in_layout=False))
    margin = max(gamma.min(), 0)
    for colour, sign in zip(COLOURS, (-1, 1), strict=False):
        strip(sign * margin, sign * REACH * length, facecolor=colour, alpha=0.07)
    if margin > 0:
        style = {"facecolor": ("grey", 0.2), "edgecolor": "grey", "linestyle": "--"}
        strip(-margin, margin, label=f"margin {margin:.3g}", **style)
