"""Hold what `max_margin` and `separability` proved in float32 to the wider data they were given.

A plane that separates does so by more than the rounding of x, so `SEPARABLE` needs no second look.
A witness has no such room: rounding can merge rows that a plane parts. It stands only if its
weights can be corrected until the class means of the given rows agree in float64.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdisc._inputs.narrowing import difference, refuse_lost_spread, rounding_error
from jaxdisc._model.rows import Rows
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._status import Status, Verdict

# Class means agree if they differ by this share of the weighted rows' spread, which leaves room
# for the rounding of long float64 sums.
_AGREEMENT = 1e-12
# A correction that leaves a row less than this share of its weight has removed the row.
_REMOVED = 1e-8
# The first correction moves this many rows for each feature, so that it costs little beside the
# solve. Each further one moves `_GROWTH` times as many.
_ROWS_PER_FEATURE, _GROWTH = 4, 4
# One correction is usual. More are needed only where rows have to leave the witness.
_CORRECTIONS = 16
# Bounds are left as they are unless rounding x moved them by this share, the accuracy to which the
# default tolerance promises a plane.
_MOVED = 1e-2
# x is searched for a rounded entry this many entries at a time, and the first block usually tells.
_BLOCK = 2**16

CAUSE = (
    "Rounding x to float32 lost digits that the answer depends on, so what was proved of the "
    "rounded data is not true of x as given."
)


class _Problem(NamedTuple):
    x: np.ndarray
    sign: np.ndarray
    fit_intercept: bool


def recheck(
    result: Any, x: np.ndarray | None, rows: Rows, fit_intercept: bool, *, maximised: bool
) -> tuple[Any, bool]:
    """Return `MarginBounds` that hold for x as given, and whether any problem lost its proof."""
    if x is None or is_hidden(result.status):
        return result, False
    found = jax.tree.map(np.array, result)
    if (found.status >= Status.BAD_LABELS).any() or not _is_rounded(x):
        return result, False
    y, kept = (
        np.broadcast_to(a, found.witness.shape)
        for a in (rows.y, True if rows.where is None else rows.where)
    )
    lower, upper = found.lower, found.upper
    spoiled = np.zeros(found.status.shape, bool)
    for i in np.ndindex(spoiled.shape):
        problem = _Problem(x, np.where(y[i] > 0, 1.0, -1.0), fit_intercept)
        if found.verdict[i] == Verdict.NOT_SEPARABLE:
            witness = _corrected(problem, found.witness[i])
            if witness is None:
                spoiled[i], found.verdict[i] = True, Verdict.UNDECIDED
            else:
                found.witness[i] = witness
            upper[i] = _upper(problem, found.witness[i])
        elif np.isfinite(upper[i]):
            least = _lower(problem, kept[i], found.plane.w[i], found.plane.b[i])
            most = _upper(problem, found.witness[i])
            if least < lower[i] - _MOVED * abs(lower[i]) or most > (1 + _MOVED) * upper[i]:
                lower[i], upper[i] = np.fmin(least, lower[i]), max(most, upper[i])
                spoiled[i] = maximised and found.status[i] == Status.CONVERGED
    if spoiled.any():
        refuse_lost_spread(x, Rows(y[spoiled], None, kept[spoiled]))
    found.status[spoiled] = Status.STALLED
    return jax.tree.map(_placed_like, found, result), bool(spoiled.any())


def _is_rounded(x: np.ndarray) -> bool:
    blocks = np.array_split(x, 1 + x.size // _BLOCK)
    return any(np.any(np.abs(rounding_error(block)) > 0) for block in blocks)


def _placed_like(value: np.ndarray, old: jax.Array) -> jax.Array:
    return jax.device_put(value, old.sharding if old.committed else None)


def _signed_rows(problem: _Problem, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that have weight, and yᵢxᵢ there, centred if there is an intercept."""
    rows = np.flatnonzero(weight)
    x = problem.x[rows]
    if problem.fit_intercept:
        x = difference(x, x[np.argmax(weight[rows])])
        x -= weight[rows] @ x / weight.sum()
    x = x.astype(float, copy=False)
    x *= problem.sign[rows, None]
    return rows, x


def _lower(problem: _Problem, kept: np.ndarray, w: np.ndarray, b: float) -> np.float32:
    """Return the margin of a plane, rounded down."""
    w = w.astype(float)
    with np.errstate(all="ignore"):  # Masked rows may hold anything, and w may be 0.
        margins = problem.sign * (problem.x @ w + b) / np.linalg.norm(w)
        return np.nextafter(np.float32(margins[kept].min()), -np.float32(np.inf))


def _upper(problem: _Problem, witness: np.ndarray) -> np.float32:
    """Return the bound that a witness gives, rounded up."""
    weight = _normalised(problem, witness.astype(float))
    rows, signed = _signed_rows(problem, weight)
    bound = np.linalg.norm(weight[rows] @ signed) / weight.sum()
    return np.nextafter(np.float32(bound), np.float32(np.inf)) if bound else np.float32(0)


def _normalised(problem: _Problem, weight: np.ndarray) -> np.ndarray:
    if not problem.fit_intercept:
        return weight / weight.sum()
    positive = problem.sign > 0
    return weight / np.where(positive, weight[positive].sum(), weight[~positive].sum())


def _corrected(problem: _Problem, witness: np.ndarray) -> np.ndarray | None:
    """Return a witness near this one whose class means agree in float64, if one is found.

    With aᵢ = yᵢ(xᵢ, 1), each step is the least change Σ δᵢ²/αᵢ that gives Σ (αᵢ − δᵢ) aᵢ = 0.
    Rows whose weight it would make negative leave the witness.
    """
    weight = witness.astype(float)
    for step in range(_CORRECTIONS):
        if len(np.unique(problem.sign[weight > 0])) < 1 + problem.fit_intercept:
            return None
        weight = _normalised(problem, weight)
        rows, a = _signed_rows(problem, weight)
        alpha = weight[rows]
        residual, spread = alpha @ a, alpha @ np.abs(a)
        if np.all(np.abs(residual) <= _AGREEMENT * spread):
            return weight
        count = _ROWS_PER_FEATURE * (a.shape[1] + 1) * _GROWTH**step
        moved = np.argsort(-alpha, kind="stable")[:count]
        unit = np.where(spread > 0, spread, 1)
        a, residual, root = a[moved] / unit, residual / unit, np.sqrt(alpha[moved])
        if problem.fit_intercept:
            a, residual = np.c_[a, problem.sign[rows[moved]]], np.r_[residual, 0]
        left = alpha[moved] - root * np.linalg.lstsq(a.T * root, residual, _AGREEMENT)[0]
        left = np.where(left > _REMOVED * alpha[moved], left, 0)
        # A correction too large for these rows may suit more of them.
        if left.all() or len(moved) == len(rows):
            weight[rows[moved]] = left
    return None
