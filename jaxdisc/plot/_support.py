"""The support points of a solver's result, if it is an SVM's or a largest margin."""

from typing import Any, NamedTuple

import numpy as np

import jaxdisc as jd
from jaxdisc.plot._scene import Scene, as_float64

# A result meets its optimality conditions to this share.
_NEAR = 0.02


class Support(NamedTuple):
    """Which of a scene's rows support its plane, and the distance at which f = ±1."""

    rows: np.ndarray
    distance: float


def support_of(result: Any, scene: Scene) -> Support | None:
    """Return the support, or None for another model, or for rows that it was not fitted to.

    A `Solution` doesn't name its loss, but only the hinge's has P + ½‖w‖² = Σα.
    """
    if not isinstance(result, jd.Solution | jd.MarginBounds):
        return None
    length = float(np.linalg.norm(as_float64(result.plane.w)))
    if isinstance(result, jd.MarginBounds):
        weight, sides = as_float64(result.witness), (result.lower, result.upper)
    else:
        weight = as_float64(result.dual)
        sides = as_float64(result.objective) + length**2 / 2, weight.sum()
    if weight.size != len(scene.kept) or not np.allclose(*sides, rtol=_NEAR, atol=0):
        return None
    rows = weight.ravel()[scene.kept] > 0
    within = rows.any() and scene.margins[rows].max() * length <= 1 + _NEAR
    return Support(rows, 1 / length) if within else None
