"""Pictures of planes, margins, searches and losses. Needs the extra `plot`.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes. None shows or saves
the figure, or changes a setting of matplotlib.
"""

import importlib.util
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdisc as jd
from jaxdisc._inputs.arguments import as_labelled, batch_shape, refuse_bad_input, refuse_sparse
from jaxdisc._inputs.data import input_status
from jaxdisc._runtime.convert import as_numbers
from jaxdisc._runtime.direct import on_host

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("jaxdisc.plot needs matplotlib: install jaxdisc with the extra 'plot'")

import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import MaxNLocator

__all__ = ["history", "losses", "margins", "plane"]

# Okabe and Ito's colours for colour-blind readers. Their yellow is too faint on white.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = ("o", "^")
_CLASSES = ("negative", "positive")
# A solver's support points agree in distance only to its tolerance, so this near counts as a tie.
_TIE = 0.01
# Lines and bands run this many times the data's extent, which leaves room to zoom out.
_REACH = 20.0
# Past this many points, markers shrink and the classes are drawn in alternating layers.
_CROWD = 1000
# Each layer costs milliseconds. With this many, none hides much of a million points.
_MOST_LAYERS = 100
# Past this many, a vector file would be huge, and a search for the legend's place slow.
_THRONG = 20_000
# A legend with more curves than this would hide them.
_MOST_NAMED = 10

_Loss = Callable[[Any], Any]


class _Scene(NamedTuple):
    """One plane with ‖w‖ = 1 and the kept rows, in float64."""

    w: np.ndarray
    b: float
    x: np.ndarray
    positive: np.ndarray
    distance: np.ndarray

    @property
    def margins(self) -> np.ndarray:
        return np.where(self.positive, self.distance, -self.distance)


def plane(
    plane: Any,
    x: Any,
    y: Any,
    *,
    where: Any = None,
    feature_names: Sequence[Any] | None = None,
    class_names: Sequence[Any] = _CLASSES,
    ax: Axes | None = None,
) -> Axes:
    """Draw the points, the boundary, the margin band and the nearest points, and return the axes.

    Two features are drawn as they are, and one against the class. With more, each point's signed
    distance is drawn against its place along the direction within the plane in which the points
    vary most. Only a plane that separates has a band.

    Args:
        plane: One `Hyperplane` or `(w, b)` pair.
        x: `[n, d]` features.
        y: `[n]` labels: bool, {0, 1} or {-1, +1}.
        where: `[n]` mask of the rows to draw. The others may hold NaN.
        feature_names: `d` names for the axes. The default is a data frame's columns.
        class_names: The names of the negative and the positive class.
        ax: The axes to draw on.

    >>> from matplotlib.figure import Figure
    >>> from jaxdisc import plot
    >>> ax = plot.plane(([3, 4], 0), [[-1, -1], [3, 4]], [0, 1], ax=Figure().subplots())
    >>> ax.get_legend_handles_labels()[1]
    ['negative', 'positive', 'boundary', 'margin 1.4', 'nearest']
    """
    scene = _scene(plane, x, y, where)
    d = len(scene.w)
    if feature_names is None:
        feature_names = getattr(x, "columns", [f"feature {k}" for k in range(d)])
    features = _names("feature_names", feature_names, d)
    classes = _names("class_names", class_names, 2)
    ax = _axes(ax)

    if d == 1:
        points, w, b = np.c_[scene.x, scene.positive], np.r_[scene.w, 0], scene.b
        ax.set(xlabel=features[0], ylabel="class", ylim=(-1, 2.5))
        ax.set_yticks([0, 1], classes)
    elif d == 2:
        points, w, b = scene.x, scene.w, scene.b
        ax.set(xlabel=features[0], ylabel=features[1])
    else:
        points, w, b = np.c_[_along_plane(scene), scene.distance], np.array([0.0, 1.0]), 0.0
        ax.set(xlabel="main direction within the plane", ylabel="signed distance to the plane")

    _draw_points(ax, points, scene.positive, classes)
    centre, half = _view(points, w, b)
    _draw_boundary(ax, w, b, scene.margins, centre, half)
    nearest = np.abs(scene.distance) <= (1 + _TIE) * np.abs(scene.distance).min()
    ax.scatter(
        points[nearest, 0],
        points[nearest, 1],
        s=110,
        facecolors="none",
        edgecolors=_ink(),
        linewidths=1,
        rasterized=nearest.sum() > _THRONG,
        label="nearest",
    )

    ax.update_datalim([centre - half, centre + half])
    ax.autoscale_view()
    if d == 2 and half.max() <= 2 * half.min():
        ax.set_aspect("equal")  # Right angles then look right. Unlike scales would leave a sliver.
    legend = ax.legend(loc="best" if len(points) <= _THRONG else "upper right", fontsize="small")
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes(np.clip(handle.get_sizes(), 25, 60))
    return ax


def margins(
    plane: Any,
    x: Any,
    y: Any,
    *,
    where: Any = None,
    bins: int = 30,
    class_names: Sequence[Any] = _CLASSES,
    ax: Axes | None = None,
) -> Axes:
    """Draw a histogram of each class's geometric margins, and return the axes.

    One edge is at 0, and a bin holds its right edge, so the bins left of the boundary hold exactly
    the points that are not strictly on their own side.

    Args:
        plane: One `Hyperplane` or `(w, b)` pair.
        x: `[n, d]` features.
        y: `[n]` labels: bool, {0, 1} or {-1, +1}.
        where: `[n]` mask of the rows to count. The others may hold NaN.
        bins: The number of bins that span the margins and 0. The edge at 0 can add one.
        class_names: The names of the negative and the positive class.
        ax: The axes to draw on.
    """
    if not isinstance(bins, numbers.Integral) or bins < 1:
        raise ValueError(f"bins must be a positive integer, but is {bins!r}")
    scene = _scene(plane, x, y, where)
    classes = _names("class_names", class_names, 2)
    ax = _axes(ax)

    gamma = scene.margins
    width = np.ptp(np.r_[gamma, 0]) / bins or 1.0
    index = np.ceil(gamma / width).astype(int)  # Bin k is (k - 1, k] widths.
    first, last = min(index.min(), 1), max(index.max(), 0)
    edges = width * np.arange(first - 1, last + 1)
    for k in np.unique(scene.positive.astype(int)):
        counts = np.bincount(index[scene.positive == k] - first, minlength=len(edges) - 1)
        style = {"edgecolor": _COLOURS[k], "facecolor": (_COLOURS[k], 0.25), "linewidth": 1.2}
        ax.stairs(counts, edges, fill=True, hatch=(None, "///")[k], label=classes[k], **style)
    ax.axvline(0, color=_ink(), linewidth=1.2, label=_boundary_label(gamma))
    ax.axvline(gamma.min(), color=_ink(), linestyle=":", label=f"margin {gamma.min() + 0:.3g}")
    ax.set(xlabel="geometric margin", ylabel="points", ymargin=0.3)  # Room for the legend.
    if ax.get_yscale() == "linear":
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.legend(loc="best", fontsize="small")
    return ax


def history(
    result: Any,
    *,
    quantity: Literal["loss", "margin"] = "loss",
    labels: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the loss or the margin at each step of a search, and return the axes.

    Each problem of a batch is one curve, with a dot where it ended. Losses that are positive and
    span a factor of 100 get a logarithmic axis.

    Args:
        result: The result of `fit(..., history=True)`, its `history`, or any record with `loss`
            and `margin` whose last axis counts steps, such as the `info` of a scan of `search`.
        quantity: `"loss"` or `"margin"`.
        labels: One name for each problem, in row-major order.
        ax: The axes to draw on.
    """
    values = _recorded(result, quantity)
    batch = values.shape[:-1]
    count = math.prod(batch)
    if labels is None and 1 < count <= _MOST_NAMED:
        labels = ["problem " + ", ".join(map(str, index)) for index in np.ndindex(batch)]
    names = [None] * count if labels is None else _names("labels", labels, count)
    ax = _axes(ax)

    shared = _next_style(ax) | ({"alpha": 0.4, "linewidth": 0.8} if count > 1 else {})
    for curve, name in zip(values.reshape(count, -1), names, strict=True):
        curve = curve[: np.flatnonzero(np.isfinite(curve)).max(initial=-1) + 1]
        style = shared if name is None else _next_style(ax)
        end = slice(len(curve) - 1, None)
        ax.plot(curve, label=name, marker="o", markersize=4, markevery=end, **style)

    if quantity == "margin":
        ax.axhline(0, color="grey", linewidth=0.8, zorder=1)
    else:  # The limits cover earlier curves too, whose zeros a logarithm would hide.
        low, high = ax.dataLim.intervaly
        if low <= 0 and ax.get_yscale() == "log":
            ax.set_yscale("linear")
        elif 0 < 100 * low <= high:
            ax.set_yscale("log")
    ax.set(xlabel="step", ylabel=quantity)
    if ax.get_xscale() == "linear":
        ax.update_datalim([(0, 0), (1, 0)], updatey=False)  # The margin at w = 0 is NaN.
        ax.autoscale_view()
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if labels is not None:
        ax.legend(loc="best", fontsize="small")
    return ax


def losses(
    *losses: _Loss | Sequence[_Loss],
    limits: tuple[float, float] = (-1.5, 2.5),
    labels: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw losses against the margin, and return the axes.

    Args:
        *losses: Losses of `jaxdisc.losses` or elementwise functions of the margin, one by one or
            in a list. The default is the five that `solve` takes, and `zero_one`.
        limits: The least and the greatest margin to draw.
        labels: One name for each loss. The default is its own name.
        ax: The axes to draw on.
    """
    if not losses:
        known = [getattr(jd.losses, name) for name in jd.losses.__all__]
        losses = (*(f for f in known if getattr(f, "conjugate", None)), jd.losses.zero_one)
    chosen = [f for item in losses for f in (item if isinstance(item, list | tuple) else [item])]
    if not chosen:
        raise ValueError("the list of losses is empty; pass none to draw the usual ones")
    if np.shape(limits) != (2,) or not -np.inf < limits[0] < limits[1] < np.inf:
        raise ValueError(f"limits must be two finite margins, the lesser first, but is {limits!r}")
    kinks = np.clip([0, 1], *limits)
    m = jnp.asarray(np.union1d(np.linspace(*limits, 801), kinks))
    curves = [_evaluated(loss, m) for loss in chosen]
    if labels is None:
        labels = [_loss_name(loss, k) for k, loss in enumerate(chosen)]
    names = _names("labels", labels, len(chosen))
    ax = _axes(ax)

    for curve, name in zip(curves, names, strict=True):
        ax.plot(np.asarray(m), curve, label=name, **_next_style(ax))
    ax.set(xlabel="margin", ylabel="loss")
    ax.legend(loc="best", fontsize="small")
    return ax


def _scene(plane: Any, x: Any, y: Any, where: Any) -> _Scene:
    """Check the arguments as `jaxdisc.margin` does, and refuse what has no picture."""
    if hasattr(plane, "coef_"):
        raise TypeError(
            f"plane is a {type(plane).__name__}; pass (model.coef_[k], model.intercept_[k]) and "
            "the labels y == model.classes_[k], or for two classes k = 0 and y == model.classes_[1]"
        )
    refuse_sparse(x, "a plot")
    checked, _, rows = as_labelled(plane, x, y, where=where)
    if math.prod(batch := batch_shape(rows, checked.w)) != 1:
        raise ValueError(
            f"a plot shows one plane and one labeling, but plane, y and where make a batch "
            f"of shape {batch}; pick one, as in (plane.w[k], plane.b[k]) and y[k]"
        )
    rows = jax.tree.map(lambda a: np.asarray(a).ravel(), rows)
    status = on_host(
        lambda rows, ok: input_status(rows, ok, None, False), rows, np.ones(len(rows.y), bool)
    )
    if status == jd.Status.BAD_LABELS:
        refuse_bad_input(status, rows)
    # The numbers as given, so that data far from the origin keeps its digits.
    x, w, b = (np.asarray(as_numbers("x", a), np.float64) for a in (x, *plane))
    w_hat = np.append(w, b)
    if not np.isfinite(w_hat).all():
        raise ValueError("the plane holds NaN or inf; if it came from a fit, check the status")
    if not w_hat[:-1].any():
        raise ValueError("w is 0, so there is no plane to draw: every point has the same score")
    kept = np.ones(len(x), bool) if where is None else rows.where
    if not kept.any():
        raise ValueError("where masks every row, so there is nothing to draw")
    broken = np.flatnonzero(kept & ~np.isfinite(x).all(axis=1))
    if broken.size:
        raise ValueError(f"row {broken[0]} of x holds NaN or inf; mend it or mask it with where")
    w_hat = w_hat / np.abs(w_hat[:-1]).max()  # The norm can then neither overflow nor vanish.
    w_hat = w_hat / np.linalg.norm(w_hat[:-1])
    w, b, x = w_hat[:-1], w_hat[-1], x[kept]
    return _Scene(w, b, x, rows.y[kept] > 0, x @ w + b)


def _along_plane(scene: _Scene) -> np.ndarray:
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
    low, high = points.min(axis=0), points.max(axis=0)
    centre, half = (low + high) / 2, (high - low) / 2
    half = np.where(half > 0, half, half.max() or 1.0)
    # Over the box, f is within |w|·half of its value at the centre. Stretch it by what that lacks.
    f, swing = w @ centre + b, np.abs(w) @ half
    stretch = max(abs(f) / swing - 1, 0) / 2 * half * np.abs(np.sign(w))
    return centre - np.sign(f * w) * stretch, half + stretch


def _draw_points(ax: Axes, points: np.ndarray, positive: np.ndarray, names: list[str]) -> None:
    """Draw every point, in layers that alternate so that neither class buries the other."""
    n = len(points)
    size, layers = np.clip(25 * _CROWD / n, 2, 25), min(math.ceil(n / _CROWD), _MOST_LAYERS)
    groups = points[~positive], points[positive]
    for layer in range(layers):
        for k, group in enumerate(groups):
            if layer < len(group):
                ax.scatter(
                    group[layer::layers, 0],
                    group[layer::layers, 1],
                    s=size,
                    marker=_MARKERS[k],
                    color=_COLOURS[k],
                    alpha=0.8,
                    linewidths=0,
                    rasterized=n > _THRONG,
                    label=None if layer else names[k],
                )


def _draw_boundary(
    ax: Axes, w: np.ndarray, b: float, gamma: np.ndarray, centre: np.ndarray, half: np.ndarray
) -> None:
    """Draw the line w·p + b = 0, a tint for each side, and the band if every margin is positive."""
    # In units of the view's sides, no slope is special and no corner is far off the screen.
    length = np.hypot(*(w * half))
    normal = w * half / length
    across, along = normal * half / length, _REACH * np.array([-normal[1], normal[0]]) * half

    def level(f: float) -> np.ndarray:
        middle = centre + (f - (w @ centre + b)) * across
        return np.array([middle - along, middle + along])

    def strip(low: float, high: float, **style: Any) -> None:
        corners = np.r_[level(low), level(high)[::-1]]
        ax.add_artist(Polygon(corners, zorder=0.5, in_layout=False, **style))

    # Unlike `plot`, `add_artist` leaves the limits to the data.
    label = _boundary_label(gamma)
    ax.add_artist(Line2D(*level(0).T, color=_ink(), linewidth=1.2, label=label, in_layout=False))
    margin = max(gamma.min(), 0)
    for colour, sign in zip(_COLOURS, (-1, 1), strict=False):
        strip(sign * margin, sign * _REACH * length, facecolor=colour, alpha=0.07)
    if margin > 0:
        style = {"facecolor": ("grey", 0.2), "edgecolor": "grey", "linestyle": "--"}
        strip(-margin, margin, label=f"margin {margin:.3g}", **style)


def _boundary_label(gamma: np.ndarray) -> str:
    missed = np.count_nonzero(gamma <= 0)
    return f"boundary, misses {missed:,} of {len(gamma):,}" if missed else "boundary"


def _recorded(result: Any, quantity: str) -> np.ndarray:
    """Return one field of a history, as `[*B, steps]`."""
    if quantity not in ("loss", "margin"):
        raise ValueError(f"quantity must be 'loss' or 'margin', but is {quantity!r}")
    record = result.history if isinstance(result, jd.Fit) else result
    if isinstance(result, jd.Fit) and record is None:
        raise ValueError("this Fit has no history; call fit with history=True")
    if not hasattr(record, quantity):
        raise TypeError(
            f"result must be the result of fit(..., history=True) or its history, "
            f"not {type(result).__name__}"
        )
    values = np.asarray(getattr(record, quantity), np.float64)
    if values.ndim == 0:
        raise ValueError(f"the {quantity} must have an axis of steps, but is a single number")
    if not np.isfinite(values).any():
        raise ValueError(f"the history holds no finite {quantity}; check the fit's status")
    return values


def _evaluated(loss: Any, m: jax.Array) -> np.ndarray:
    if not callable(loss):
        raise TypeError(f"a loss must be a function such as jd.losses.hinge, but is {loss!r}")
    values = np.asarray(loss(m), np.float64)
    if values.shape != m.shape:
        raise ValueError(
            f"a loss must be elementwise, but {loss!r} took shape {m.shape} to {values.shape}"
        )
    return values


def _loss_name(loss: Any, index: int) -> str:
    loss = getattr(loss, "func", loss)  # A `functools.partial` has no name of its own.
    name = getattr(loss, "name", getattr(loss, "__name__", "<lambda>"))
    return f"loss {index}" if name == "<lambda>" else name


def _names(argument: str, names: Any, count: int) -> list[str]:
    """Return `count` strings that matplotlib will show as they are written."""
    single = isinstance(names, str) or not np.iterable(names)
    texts = [str(name) for name in ([names] if single else names)]
    if len(texts) != count:
        raise ValueError(f"{argument} must have length {count}, but has length {len(texts)}")
    if mpl.rcParams["text.parse_math"]:
        texts = [text.replace("$", r"\$") for text in texts]
    # A legend leaves out any label that starts with an underscore.
    return [" " + text if text.startswith("_") else text for text in texts]


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        return plt.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    return ax


def _ink() -> Any:
    """Return the colour of text, which stands out in a dark style too."""
    return mpl.rcParams["text.color"]


def _next_style(ax: Axes) -> dict[str, Any]:
    """Return a colour and dashes that differ from those of the curves already on `ax`."""
    k = sum(line.get_transform() is ax.transData for line in ax.lines)
    colours = (*_COLOURS, _ink())
    return {"color": colours[k % len(colours)], "linestyle": _DASHES[k % len(_DASHES)]}
