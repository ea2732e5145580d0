"""Data that loses digits on its way to float32, and the refusal of fits that the loss would spoil.

These checks run on the host before a fit, and know neither its loss nor its C.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxdisc._inputs.columns import column
from jaxdisc._measure.rows import Rows
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._runtime.numerics import float_dtype, needs_float64
from jaxdisc._runtime.sparse import Sparse, to_scipy
from jaxdisc._status import Verdict

_EPS, _TINY = float(np.finfo(np.float32).eps), float(np.finfo(np.float32).tiny)
# A column whose range spans fewer steps of a float than this is not resolved by it.
_FEWEST_LEVELS = 256
# One that float32 holds exactly only has to stand clear of what whitening drops as rounding.
_FEWEST_EXACT_LEVELS = 16
# The penalty keeps w moderate, so an error in x that is this small beside 1, and beside the spread
# of another column, moves the margins by less than the solvers' default tolerance.
_NEGLIGIBLE = 1e-4
# The likelihood-ratio statistic of a correlation that is six standard deviations from chance.
_SIGNIFICANT = 36
# A perfect correlation counts as this r², since among fewer than eight rows it can be chance.
_HIGHEST_R2 = 0.99
# A column can spoil a float32 intercept only if its range is under this share of its size.
_FAR = 1e-4
# The bits of a 64-bit integer that float64 may have no room for.
_LOW_BITS = 2**11 - 1
# So many rows of sparse x are searched for a column that they all store.
_PROBES = 32


def narrowed(given: Any, table: Any, rows: Rows) -> Any:
    """Return x as given if it is wider than the working precision, and can be looked at.

    It is then a NumPy array, or `Sparse` of them. Otherwise return None.
    """
    wider = needs_float64(given) and float_dtype(table) == jnp.float32
    if wider and not any(map(is_hidden, (given, *rows))):
        return jax.tree.map(np.asarray, given)
    return None


def difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a − b in float64, with no digit of a 64-bit integer lost before subtracting."""
    if a.dtype.kind == "f" or a.dtype.itemsize < 8:
        return np.subtract(a, b, dtype=float)
    low_a, low_b = a & _LOW_BITS, b & _LOW_BITS
    return np.subtract(a - low_a, b - low_b, dtype=float) + np.subtract(low_a, low_b, dtype=float)


@np.errstate(all="ignore")  # NaN and inf get their own error, from the problem's status.
def rounding_error(x: np.ndarray) -> np.ndarray:
    """Return what each entry loses in float32."""
    high = x if x.dtype.kind == "f" else x - (x & _LOW_BITS)
    return np.subtract(high, x.astype(np.float32), dtype=float) + (x - high)


@np.errstate(all="ignore")
def refuse_lost_spread(x: np.ndarray | Sparse, rows: Rows) -> None:
    """Refuse a column that float32 can't resolve, unless what it loses can't matter."""
    for kept, positive in _problems_by_mask(rows):
        if isinstance(x, Sparse) and _is_plainly_resolved(x, kept):
            continue
        own = _kept(_matrix(x), kept)
        low, high = _ranges(own)
        spread, size = difference(high, low), _size(low, high)
        noise = _FEWEST_LEVELS * np.finfo(float).eps * size if x.dtype.kind == "f" else 0
        varies = spread > noise
        coarse = varies & (spread < _FEWEST_LEVELS * _EPS * size)
        error = np.zeros_like(spread)
        error[coarse] = np.ptp(rounding_error(_dense(own[:, coarse])), axis=0)
        coarse &= (error > 0) | (spread < _FEWEST_EXACT_LEVELS * _EPS * size)

        resolved = varies & ~coarse & (size >= _TINY)
        negligible = _NEGLIGIBLE * min(1, spread.max(where=resolved, initial=0))
        lost = coarse & (np.where(error > 0, error, spread) >= negligible)
        # Without a penalty a column's unit means nothing, so a faint one may hold the answer.
        faint = coarse & ~lost & (error > 0)
        if faint.any():
            lost[faint] = _predicts(difference(_dense(own[:, faint]), low[faint]), positive)
        if not resolved.any():
            lost = varies
        if lost.any():
            j = int(np.argmax(lost))
            _refuse(f"{column(j)} runs from {low[j].item()} to {high[j].item()}, a spread")


@np.errstate(all="ignore")
def refuse_lost_gap(x: np.ndarray | Sparse, rows: Rows) -> None:
    """Refuse a column in which the ranges of the classes part, or meet, within one rounding."""
    columns = _large_rounded_columns(x)
    if not len(columns):
        return
    large = _matrix(x)[:, columns]
    for kept, positive in _problems_by_mask(rows):
        own = _kept(large, kept)
        for labels in positive[positive.any(axis=1) & ~positive.all(axis=1)]:
            lows, highs = zip(_ranges(own[labels]), _ranges(own[~labels]), strict=True)
            ends = np.array([np.maximum(*lows), np.minimum(*highs)])
            gap = np.abs(difference(*ends))
            lost = (gap > _NEGLIGIBLE) & (gap < _EPS * _size(*ends))
            if (lost := lost & rounding_error(ends).any(axis=0)).any():
                j = int(np.argmax(lost))
                low, high = sorted(ends[:, j].tolist())
                _refuse(
                    f"in {column(int(columns[j]))} the classes meet from {low} to {high}, a gap"
                )


@np.errstate(all="ignore")
def far_column(x: Any, rows: Rows, share: float) -> str | None:
    """Describe the column that lies most spreads from 0, if its spread is under that `share`."""
    x, kept = jax.tree.map(np.asarray, x), np.asarray(True if rows.kept is None else rows.kept)
    used = np.zeros(len(x), bool) | kept.any(axis=tuple(range(kept.ndim - 1)))
    if x.dtype == bool or not used.any():
        return None
    low, high = _ranges(_kept(_matrix(x), used))
    spread = difference(high, low)
    shares = np.where(spread > 0, spread / _size(low, high), np.inf)
    j = int(np.argmin(np.nan_to_num(shares, nan=np.inf)))
    found = f"{column(j)} runs from {low[j].item()} to {high[j].item()}"
    return found if shares[j] < share else None


def refuse_lost_result(x: Any, rows: Rows, dtype: Any, problem: str) -> NoReturn:
    """Refuse a closed form whose scores rounding has spoiled, and name a far column if one can."""
    visible = needs_float64(x) and dtype == np.float32 and not any(map(is_hidden, (x, *rows)))
    if visible and (found := far_column(x, rows, _FAR)):
        _refuse(f"{problem}{found}, a spread")
    advice = "scale the columns, drop those that nearly repeat others, or mask the far rows"
    raise ValueError(
        f"{problem}the terms of the scores cancel or underflow, so that they are lost in {dtype}; "
        + advice
        + ", or enable x64" * (dtype == np.float32)
    )


def refuse_lost_integers(x: Any, rows: Rows) -> None:
    """Refuse a column of 64-bit integers that not even float64 resolves."""
    if x.dtype not in (np.int64, np.uint64) or any(map(is_hidden, (x, *rows))):
        return
    if found := far_column(x, rows, _FEWEST_LEVELS * np.finfo(float).eps):
        raise ValueError(f"{found}, a spread that is lost in float64; centre the data")


def refuse_lost_overlap(x: Any, result: Any) -> None:
    """Refuse a proof of overlap if float64 can't resolve the 64-bit integers of its own rows."""
    if x.dtype in (np.int64, np.uint64) and not any(map(is_hidden, (x, result.witness))):
        for witness in np.asarray(result.witness)[
            np.asarray(result.verdict) == Verdict.NOT_SEPARABLE
        ]:
            refuse_lost_integers(x, Rows(where=witness > 0))


def _is_plainly_resolved(x: Sparse, kept: np.ndarray) -> bool:
    """Return whether a few rows show that every column holds a 0, and that not all underflow.

    The range of such a column is at least its size.
    """
    rows = np.flatnonzero(kept)
    rows = rows[:: -(-len(rows) // _PROBES)]
    places = np.concatenate([np.arange(*x.starts[i : i + 2].tolist()) for i in rows])
    counts = np.unique(x.columns[places], return_counts=True)[1]
    return counts.max(initial=0) < len(rows) and bool(np.any(np.abs(x.values[places]) >= _TINY))


def _large_rounded_columns(x: np.ndarray | Sparse) -> np.ndarray:
    """Return the columns that float32 rounds, and where one of its steps is not negligible."""
    if not isinstance(x, Sparse):
        columns = np.flatnonzero(_EPS * _size(*_ranges(x)) > _NEGLIGIBLE)
        return columns[rounding_error(x[:, columns]).any(axis=0)]
    limit = _NEGLIGIBLE / _EPS
    large = np.flatnonzero((x.values > limit) | (x.values < -limit))
    return np.unique(x.columns[large[rounding_error(np.asarray(x.values[large])) != 0]])


def _matrix(x: np.ndarray | Sparse) -> Any:
    """Return x as NumPy's or SciPy's, which index alike."""
    return to_scipy(x) if isinstance(x, Sparse) else x


def _kept(x: Any, kept: np.ndarray) -> Any:
    return x if kept.all() else x[kept]


def _dense(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.toarray()


def _ranges(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest number in each column."""
    if isinstance(x, np.ndarray):
        return np.fmin.reduce(x), np.fmax.reduce(x)
    x = x.tocsc()
    return x.nanmin(axis=0).toarray().ravel(), x.nanmax(axis=0).toarray().ravel()


def _problems_by_mask(rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each distinct mask that keeps a row, and its problems' labels on the kept rows."""
    rows = jax.device_get(rows)
    positive, kept = np.broadcast_arrays(rows.y > 0, True if rows.kept is None else rows.kept)
    groups: dict[bytes, list[np.ndarray]] = {}
    for index in np.ndindex(kept.shape[:-1]):
        groups.setdefault(kept[index].tobytes(), []).append(positive[index])
    for key, labels in groups.items():
        if (mask := np.frombuffer(key, bool)).any():
            yield mask, np.array(labels)[:, mask]


def _size(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(low.astype(float)), np.abs(high.astype(float)))


def _predicts(x: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Return which columns are correlated beyond chance with the labels of any problem."""
    x, y = x - x.mean(axis=0), positive - positive.mean(axis=1, keepdims=True)
    r2 = (y @ x) ** 2 / np.outer(np.sum(y * y, axis=1), np.sum(x * x, axis=0))
    return np.any(-len(x) * np.log1p(-np.minimum(r2, _HIGHEST_R2)) > _SIGNIFICANT, axis=0)


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"{what} that is lost in float32; centre the data and scale it, or enable x64 with "
        "jax.config.update('jax_enable_x64', True)"
    )
