"""Hold what `max_margin` and `separability` proved in float32 to the wider data they were given.

A plane that separates does so by more than the rounding of x, so `SEPARABLE` needs no second look.
A witness has no such room: rounding can merge rows that a plane parts. It stands only if its
weights can be corrected until the class means of the given rows agree in float64.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxdisc._inputs.narrowing import difference, refuse_lost_spread, rounding_error
from jaxdisc._model.rows import Rows
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._runtime.costs import LARGEST_SQUARE
from jaxdisc._runtime.sparse import Sparse, to_scipy
from jaxdisc._status import Status, Verdict, is_bad_input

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
# A correction that can't be factored is found to this accuracy, or for so many steps.
_ACCURACY, _MOST_STEPS = 1e-8, 2000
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
    """x as given, in a NumPy array or in SciPy's compressed rows."""

    x: Any
    sign: np.ndarray
    fit_intercept: bool


def recheck(
    result: Any, x: np.ndarray | Sparse | None, rows: Rows, fit_intercept: bool, *, maximised: bool
) -> tuple[Any, bool]:
    """Return `MarginBounds` that hold for x as given, and whether any problem lost its proof."""
    if x is None or is_hidden(result.status):
        return result, False
    found = jax.tree.map(np.array, result)
    if is_bad_input(found.status).any() or not _is_rounded(x):
        return result, False
    y, kept = (
        np.broadcast_to(a, found.witness.shape)
        for a in (rows.y, True if rows.where is None else rows.where)
    )
    lower, upper, matrix = found.lower, found.upper, to_scipy(x) if isinstance(x, Sparse) else x
    spoiled = np.zeros(found.status.shape, bool)
    for i in np.ndindex(spoiled.shape):
        problem = _Problem(matrix, np.where(y[i] > 0, 1.0, -1.0), fit_intercept)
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


def _is_rounded(x: Any) -> bool:
    blocks = np.array_split(x.values if isinstance(x, Sparse) else x, 1 + x.size // _BLOCK)
    return any(np.any(np.abs(rounding_error(block)) > 0) for block in blocks)


def _placed_like(value: np.ndarray, old: jax.Array) -> jax.Array:
    return jax.device_put(value, old.sharding if old.committed else None)


def _signed_rows(problem: _Problem, weight: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray]:
    """Return the rows that have weight, yᵢxᵢ there, and their weighted spread in each feature.

    With an intercept, x is centred.
    """
    rows = np.flatnonzero(weight)
    x = problem.x[rows]
    if scipy.sparse.issparse(x):
        x, spread = _centred_if_full(x, weight[rows], problem.fit_intercept)
        return rows, x.multiply(problem.sign[rows, None]).tocsr(), spread
    if problem.fit_intercept:
        x = difference(x, x[np.argmax(weight[rows])])
        x -= weight[rows] @ x / weight.sum()
    x = x.astype(float, copy=False)
    x *= problem.sign[rows, None]
    return rows, x, weight[rows] @ np.abs(x)


def _centred_if_full(x: Any, weight: np.ndarray, centred: bool) -> tuple[Any, np.ndarray]:
    """Return the columns that sparse rows store, with the full ones centred, and their spread.

    The spread of the others is about their mean too, and no offset changes a balanced sum.
    """
    x = x[:, np.unique(x.indices)]
    if not centred:
        return (x := x.astype(float)), weight @ abs(x)
    columns, own = x.indices, np.repeat(weight, np.diff(x.indptr))
    full = np.bincount(columns) == x.shape[0]
    values = difference(x.data, (x[[np.argmax(weight)]].toarray()[0] * full)[columns])
    mean = np.bincount(columns, own * values) / weight.sum()
    absent = np.where(full, 0, np.maximum(weight.sum() - np.bincount(columns, own), 0))
    spread = np.bincount(columns, own * np.abs(values - mean[columns])) + absent * np.abs(mean)
    values -= (mean * full)[columns]
    return scipy.sparse.csr_array((values, columns, x.indptr), x.shape), spread


def _lower(problem: _Problem, kept: np.ndarray, w: np.ndarray, b: float) -> np.float32:
    """Return the margin of a plane, rounded down."""
    w = w.astype(float)
    with np.errstate(all="ignore"):  # Masked rows may hold anything, and w may be 0.
        margins = problem.sign * (problem.x @ w + b) / np.linalg.norm(w)
        return np.nextafter(np.float32(margins[kept].min()), -np.float32(np.inf))


def _upper(problem: _Problem, witness: np.ndarray) -> np.float32:
    """Return the bound that a witness gives, rounded up."""
    weight = _normalised(problem, witness.astype(float))
    rows, signed, _ = _signed_rows(problem, weight)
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
        rows, a, spread = _signed_rows(problem, weight)
        alpha = weight[rows]
        residual = alpha @ a
        if np.all(np.abs(residual) <= _AGREEMENT * spread):
            return weight
        count = _ROWS_PER_FEATURE * (a.shape[1] + 1) * _GROWTH**step
        moved = np.argsort(-alpha, kind="stable")[:count]
        unit = np.where(spread > 0, spread, 1)
        sign = problem.sign[rows[moved]] * problem.fit_intercept
        left = alpha[moved] - _least_change(
            a[moved] * (1 / unit), sign, alpha[moved], residual / unit
        )
        left = np.where(left > _REMOVED * alpha[moved], left, 0)
        # A correction too large for these rows may suit more of them.
        if left.all() or len(moved) == len(rows):
            weight[rows[moved]] = left
    return None


def _least_change(a: Any, sign: np.ndarray, alpha: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Return the δ of least Σ δᵢ²/αᵢ with Σ δᵢaᵢ = residual and Σ δᵢ·signᵢ = 0, or the nearest."""
    root, right, is_dense = np.sqrt(alpha), np.r_[residual, 0], isinstance(a, np.ndarray)
    system = (np.hstack if is_dense else scipy.sparse.hstack)([a, sign[:, None]]).T * root
    if is_dense and min(a.shape) <= LARGEST_SQUARE:
        return root * np.linalg.lstsq(system, right, _AGREEMENT)[0]
    # Importing it would slow every import of jaxdisc.
    from scipy.sparse.linalg import lsmr

    # Equations of equal length are the usual preconditioner.
    length = np.sqrt((system * system).sum(axis=1))
    scale = 1 / np.where(length > 0, length, 1)
    limits = {"atol": _ACCURACY, "btol": _ACCURACY, "maxiter": _MOST_STEPS}
    return root * lsmr(system * scale[:, None], right * scale, **limits)[0]
