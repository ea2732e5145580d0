"""Families of hard problems. Each maps a generator and a shape to features and boolean labels."""

from typing import NamedTuple

import numpy as np

# Shares of the problems that get each twist.
_TINY_C, _FEW_COLUMNS, _PADDED, _MILD_WEIGHTS = 0.15, 0.15, 0.7, 0.15
# The share of raw tables whose label follows an awkward column.
_PREDICTS = 0.25


class Problem(NamedTuple):
    """The arguments of one call. In a batch that shares x, the others lead with the batch."""

    x: np.ndarray
    y: np.ndarray
    where: np.ndarray
    weight: np.ndarray
    C: np.ndarray


def decades(rng, low, high, size=None):
    return 10.0 ** rng.uniform(low, high, size)


def labels(rng, x, share=None):
    """Cut a random score of the standardised columns. Two times in five it has no noise."""
    spread = x.std(axis=0)
    score = (x - x.mean(axis=0)) / np.where(spread > 0, spread, 1) @ rng.normal(size=x.shape[1])
    score += rng.choice([0, 0, 0.2, 1, 10]) * score.std() * rng.normal(size=len(x))
    return score > np.quantile(score, 1 - (share or rng.uniform(0.15, 0.85)))


def gaussian(rng, n, d):
    x = rng.normal(size=(n, d))
    return x, labels(rng, x)


def scales(rng, n, d):
    """Columns in units of 1e-6 to 1e6: each its own, or one for all."""
    x, y = gaussian(rng, n, d)
    return x * decades(rng, -6, 6, d if rng.random() < 0.7 else None), y


def offsets(rng, n, d):
    x, y = gaussian(rng, n, d)
    return x + decades(rng, 1, 6) * rng.choice([-1, 0, 1], d) * rng.uniform(0.5, 1, d), y


def heavy_tails(rng, n, d):
    if rng.random() < 0.5:
        x = rng.standard_t(rng.uniform(1, 3), (n, d))
    else:
        x = rng.lognormal(0, rng.uniform(1, 3), (n, d))
    return x, labels(rng, x if rng.random() < 0.5 else np.arcsinh(x))


def outliers(rng, n, d):
    """A few far rows, or a few cells that hold a sentinel value."""
    x, y = gaussian(rng, n, d)
    rows, far = rng.choice(n, rng.integers(1, 4)), decades(rng, 2, 8)
    if rng.random() < 0.5:
        x[rows] *= far
    else:
        x[rows, rng.integers(d)] = far
    return x, y


def collinear(rng, n, d):
    """Low rank up to rounding or a little noise, or columns that repeat exactly."""
    factors, y = gaussian(rng, n, rng.integers(1, max(2, min(n, d))))
    if rng.random() < 0.3:
        return factors[:, rng.integers(factors.shape[1], size=d)], y
    noise = rng.choice([0, decades(rng, -7, -2)]) * rng.normal(size=(n, d))
    return factors @ rng.normal(size=(factors.shape[1], d)) + noise, y


def _categories(rng, n, d):
    """Return d columns that code a few variables with uneven levels, no level left out."""
    blocks = [np.zeros((n, 0))]
    while d > 0:
        levels = min(d, rng.integers(2, 13))
        blocks.append(np.eye(levels)[rng.choice(levels, n, p=rng.dirichlet(np.ones(levels)))])
        d -= levels
    return np.hstack(blocks)


def one_hot(rng, n, d):
    x = _categories(rng, n, d)
    return x, labels(rng, x)


def ties(rng, n, d):
    """Small integers, so that many rows repeat or share a margin."""
    x = rng.integers(0, rng.integers(2, 5), (n, d)).astype(float)
    if rng.random() < 0.5:
        return x, labels(rng, x)
    score = x @ rng.integers(-1, 2, d)
    return x, score + rng.choice([0, 0.5]) * rng.normal(size=n) > np.median(score)


def copies(rng, n, d):
    """Rows that come again with the other label: one, some, or all of them."""
    x, y = gaussian(rng, n, d)
    k = rng.choice([1, rng.integers(1, n // 2 + 1), n // 2])
    x[n - k :], y[n - k :] = x[:k], ~y[:k]
    return x, y


def rare_positives(rng, n, d):
    x = rng.normal(size=(n, d))
    y = np.arange(n) < max(1, round(n * decades(rng, -3, -1)))
    x[y, 0] += rng.choice([0, 1, 3, 6])
    return x * rng.choice([1, decades(rng, -4, 2)]), y


def thin_margins(rng, n, d):
    """Separable, with several rows at 1e-6 to 1e-1 of the spread from the plane."""
    x, normal = rng.normal(size=(n, d)), rng.normal(size=d)
    normal /= np.linalg.norm(normal)
    height = x @ normal
    wanted = np.where(np.arange(n) < rng.integers(2, 4 * d + 2), 0, np.abs(height))
    wanted = np.sign(height) * (wanted + decades(rng, -6, -1))
    return x + np.outer(wanted - height, normal), height > 0


def census(rng, n, d):
    """Age, a sampling weight, schooling, mostly zero gains and losses, hours, and categories."""
    numbers = np.column_stack(
        [
            rng.integers(17, 91, n),
            rng.lognormal(12, 0.6, n),
            rng.integers(1, 17, n),
            (rng.random(n) < 0.1) * np.minimum(rng.lognormal(8.5, 1.2, n), 99999),
            (rng.random(n) < 0.05) * rng.normal(1900, 350, n),
            np.where(rng.random(n) < 0.5, 40, rng.integers(1, 100, n)),
        ]
    ).round()[:, : (d + 1) // 2]
    x = np.hstack([numbers, _categories(rng, n, d - numbers.shape[1])])
    return x, labels(rng, x, share=0.25)


def mixed(rng, n, d):
    """Another family's table, with each column in its own unit and from its own origin."""
    family = rng.choice([heavy_tails, collinear, one_hot, ties, copies, rare_positives])
    x, y = family(rng, n, d)
    return (x + (rng.random(d) < 0.3) * decades(rng, 0, 4, d)) * decades(rng, -3, 3, d), y


def _dates(rng, n):
    """YYYYMMDD, over a quarter or over years."""
    start = np.datetime64("2015-01-01") + rng.integers(3000)
    days = start + rng.integers(rng.choice([91, 730, 3650]), size=n)
    months, years = days.astype("M8[M]"), days.astype("M8[Y]")
    month, day = (months - years).astype(int) + 1, (days - months).astype(int) + 1
    return 10_000 * (1970 + years.astype(int)) + 100 * month + day


def _ids(rng, n):
    return rng.integers(10**8, 9 * 10**8) + np.arange(n)


def _times(rng, n):
    """Unix time in s, ms, µs or ns, over an hour to a year."""
    seconds = 1.7e9 + decades(rng, np.log10(3600), np.log10(365 * 86400)) * rng.random(n)
    return np.round(seconds * rng.choice([1, 1e3, 1e6, 1e9]))


def _prices(rng, n):
    return np.round(decades(rng, 1, 6) * rng.lognormal(0, rng.uniform(0.3, 1.5), n), 2)


def _with_sentinels(rng, x):
    """Mark missing values in a whole row, in some cells of a column, or in cells anywhere."""
    (n, d), sentinel, kind = x.shape, rng.choice([99999999, -9999]), rng.integers(3)
    if kind == 0:
        x[rng.integers(n)] = sentinel
    else:
        count = max(1, round(n * decades(rng, -2.5, -0.7)))
        x[rng.integers(n, size=count), rng.integers(d, size=count if kind == 1 else 1)] = sentinel


def raw(rng, n, d):
    """A table as users hold it: plain columns, with one to three awkward things among them."""
    x = rng.normal(size=(n, d)) if rng.random() < 0.7 else _categories(rng, n, d)
    kinds = rng.choice([_dates, _ids, _times, _prices, _with_sentinels], rng.integers(1, 4))
    columns = [kind for kind in kinds if kind is not _with_sentinels][:d]
    places = rng.choice(d, len(columns), replace=False)
    for place, column in zip(places, columns, strict=True):
        x[:, place] = column(rng, n)
    plain = np.delete(x, places, axis=1)
    if columns and rng.random() < _PREDICTS:
        y = labels(rng, np.c_[x[:, places[0]], plain[:, : rng.integers(3)]])
    else:
        y = labels(rng, plain if plain.size else rng.normal(size=(n, 1)))
    for _ in range(np.sum(kinds == _with_sentinels)):
        _with_sentinels(rng, x)
    return x, y


#: Each family's table, and how many decades its weights span.
FAMILIES = {
    "gaussian": (gaussian, 0),
    "scales": (scales, 0),
    "offsets": (offsets, 0),
    "heavy_tails": (heavy_tails, 0),
    "outliers": (outliers, 0),
    "collinear": (collinear, 0),
    "one_hot": (one_hot, 0),
    "ties": (ties, 0),
    "copies": (copies, 0),
    "rare_positives": (rare_positives, 0),
    "weights": (gaussian, 8),
    "thin_margins": (thin_margins, 0),
    "census": (census, 0),
    "weighted_census": (census, 4),
    "mixed": (mixed, 0),
    "raw": (raw, 0),
}


def _weights(rng, y, span):
    if span == 0:
        mild = rng.random() < _MILD_WEIGHTS
        return rng.integers(0, 4, len(y)).astype(float) if mild else np.ones(len(y))
    if rng.random() < 0.2:
        return np.where(y, *decades(rng, -span / 2, span / 2, 2))
    return decades(rng, -span / 2, span / 2, len(y))


def _posed(rng, y, where, span):
    """Return labels, a mask, weights and C that keep a row of each class."""
    y, where, real = y.copy(), where.copy(), np.flatnonzero(where)
    if y[real].all() or not y[real].any():
        y[rng.choice(real)] ^= True
    weight = _weights(rng, y, span)
    for member in (where & y, where & ~y):
        if not weight[member].any():
            weight[member] = 1
    C = decades(rng, -10, -4) if rng.random() < _TINY_C else decades(rng, -4, 4)
    return np.where(y, 1, -1), where, weight, C


def draw(rng, family, n, d, dtype, lanes=None, unrounded=False):
    """Return a problem padded to n × d with masked NaN rows, or `lanes` problems that share x.

    If `unrounded`, x stays float64 whatever the dtype of the rest.
    """
    table, span = FAMILIES[family]
    rows = rng.integers((n + 1) // 2, n + 1) if rng.random() < _PADDED else n
    columns = rng.integers(1, d + 1) if rng.random() < _FEW_COLUMNS else d
    place = rng.permutation(n)[:rows]
    x, y, real = np.full((n, d), np.nan), np.zeros(n, bool), np.zeros(n, bool)
    x[place], real[place] = 0, True
    x[place, :columns], y[place] = table(rng, rows, columns)

    def lane():
        fold, own = real & (rng.random(n) < 0.8), y.copy()
        fold[place[:2]] = True
        if rng.random() < 0.5:
            own[place] = labels(rng, x[place])
        return _posed(rng, own, fold, span)

    if lanes is None:
        y, where, weight, C = _posed(rng, y, real, span)
    else:
        y, where, weight, C = map(np.stack, zip(*(lane() for _ in range(lanes)), strict=True))
    x = x if unrounded else x.astype(dtype)
    return Problem(x, y.astype(dtype), where, weight.astype(dtype), dtype(C))
