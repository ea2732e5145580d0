"""The checks of planes and labelled points, which refuse whatever has no picture."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdisc as jd
from jaxdisc._inputs.arguments import as_labelled, batch_shape, refuse_bad_input, refuse_sparse
from jaxdisc._inputs.data import input_status
from jaxdisc._measure.rows import Rows
from jaxdisc._runtime.convert import as_numbers
from jaxdisc._runtime.direct import on_host

_NOT_FINITE = "the plane holds NaN or inf; if it came from a fit, check the status"


class Scene(NamedTuple):
    """One plane with ‖w‖ = 1 and the rows that are `kept`, in float64."""

    w: np.ndarray
    b: float
    x: np.ndarray
    positive: np.ndarray
    distance: np.ndarray
    kept: np.ndarray

    @property
    def margins(self) -> np.ndarray:
        return np.where(self.positive, self.distance, -self.distance)


class Contest(NamedTuple):
    """K planes whose highest score names the class, and the kept rows, in float64."""

    w: np.ndarray
    b: np.ndarray
    x: np.ndarray
    y: np.ndarray


def as_scene(plane: Any, x: Any, y: Any, where: Any) -> Scene:
    """Return one plane and two classes, checked as `jaxdisc.margin` checks them."""
    w, rows = _checked(plane, x, y, where)
    _refuse_batch(batch_shape(rows, w))
    rows = jax.tree.map(lambda a: np.asarray(a).ravel(), rows)
    status = on_host(
        lambda rows, ok: input_status(rows, ok, None, False), rows, np.ones(len(rows.y), bool)
    )
    if status == jd.Status.BAD_LABELS:
        refuse_bad_input(status, rows)
    w, b = unit_plane(plane)
    kept = np.ones(len(rows.y), bool) if rows.where is None else rows.where
    x, y = _kept(x, rows)
    return Scene(w, b, x, y > 0, x @ w + b, kept)


def unit_plane(plane: Any) -> tuple[np.ndarray, float]:
    """Return one plane with ‖w‖ = 1."""
    w_hat = np.append(*map(as_float64, plane))
    if not np.isfinite(w_hat).all():
        raise ValueError(_NOT_FINITE)
    if not w_hat[:-1].any():
        raise ValueError("w is 0, so there is no plane to draw: every point has the same score")
    w_hat = w_hat / np.abs(w_hat[:-1]).max()  # The norm can then neither overflow nor vanish.
    w_hat = w_hat / np.linalg.norm(w_hat[:-1])
    return w_hat[:-1], w_hat[-1]


def as_scene_or_contest(plane: Any, x: Any, y: Any, where: Any) -> Scene | Contest:
    """Return a `Contest` if w is `[K, d]` with K > 1, and otherwise what `as_scene` does."""
    w, rows = _checked(plane, x, y, where)
    if w.ndim != 2 or len(w) == 1:
        return as_scene(plane, x, y, where)
    count, d = w.shape
    # Flags can't name a third class, so these planes are a batch of rivals for one labeling.
    _refuse_batch(batch_shape(rows, w if rows.y.dtype == bool and count > 2 else None))
    if d > 2:
        raise ValueError(
            f"the regions of {count} planes can be drawn in one or two features, but x has {d}; "
            "fit two, or pick one plane, as in (plane.w[k], plane.b[k]) and y == k"
        )
    w, b = as_float64(plane[0]), np.broadcast_to(as_float64(plane[1]), count)
    if not (np.isfinite(w).all() and np.isfinite(b.max())):  # A class may have b = −inf.
        raise ValueError(_NOT_FINITE)
    x, y = _kept(x, rows)
    if (strays := np.setdiff1d(y, np.arange(count))).size:
        raise ValueError(
            f"with {count} planes y must hold integers from 0 to {count - 1}, but holds "
            f"{strays[0]:.8g}; np.unique(y, return_inverse=True) numbers any labels"
        )
    scale = np.abs(w).max() or 1.0
    return Contest(w / scale, b / scale, x, y.astype(int))


def as_float64(numbers: Any) -> np.ndarray:
    """Return the numbers as given, so that data far from the origin keeps its digits."""
    return np.asarray(as_numbers("x", numbers), np.float64)


def boundary_label(missed: np.ndarray, name: str = "boundary") -> str:
    """Return the legend's entry for a boundary that misses the flagged points."""
    count = np.count_nonzero(missed)
    return f"{name}, misses {count:,} of {len(missed):,}" if count else name


def _checked(plane: Any, x: Any, y: Any, where: Any) -> tuple[Any, Rows]:
    """Return w and the rows, whose shapes agree with x."""
    if hasattr(plane, "coef_"):
        raise TypeError(
            f"plane is a {type(plane).__name__}; pass (model.coef_[k], model.intercept_[k]) and "
            "the labels y == model.classes_[k], or for two classes k = 0 and y == model.classes_[1]"
        )
    refuse_sparse(x, "a plot")
    checked, _, rows = as_labelled(plane, x, y, where=where)
    return checked.w, rows


def _refuse_batch(batch: tuple[int, ...]) -> None:
    if math.prod(batch) != 1:
        raise ValueError(
            f"a plot shows one plane and one labeling, but plane, y and where make a batch "
            f"of shape {batch}; pick one, as in (plane.w[k], plane.b[k]) and y[k]"
        )


def _kept(x: Any, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and the labels to draw."""
    x = as_float64(x)
    kept = np.ones(len(x), bool) if rows.where is None else np.asarray(rows.where).ravel()
    if not kept.any():
        raise ValueError("where masks every row, so there is nothing to draw")
    broken = np.flatnonzero(kept & ~np.isfinite(x).all(axis=1))
    if broken.size:
        raise ValueError(f"row {broken[0]} of x holds NaN or inf; mend it or mask it with where")
    return x[kept], as_float64(rows.y).ravel()[kept]
