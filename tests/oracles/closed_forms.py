"""The closed forms in 200-digit arithmetic, and the checks of a result against them."""

import decimal
from typing import Any, NamedTuple

import numpy as np

from oracles.claims import RTOL, FalseClaim, require
from oracles.exact import Uncertified

_DIGITS = decimal.Context(prec=200, Emin=-9999, Emax=9999)
# A ridge of this share of the trace stands for the limit that defines a pseudo-inverse.
_VANISHING = decimal.Decimal("1e-90")
# Between so many roundings of x, a direction's spread may count as rounding or as data.
_SURELY_ROUNDING, _SURELY_REAL = 0.5, 64
#: The values that shrinkage="auto" chooses from.
GRID = np.append(1, 1 / (1 + 10.0 ** (np.arange(-16, 56) / 4)))


class Outcome(NamedTuple):
    """A closed form's result, with the fields that the soak reads of a solver's."""

    value: Any
    status: Any
    steps: Any = 0


def exact(a):
    return np.vectorize(decimal.Decimal, otypes=[object])(np.asarray(a, float))


def rounded(a):
    return np.asarray(a, float)


def solve(matrix, sides):
    """Solve a positive definite system by elimination."""
    a, size = np.c_[matrix, sides], len(matrix)
    for k in range(size):
        a[k, k:] = a[k, k:] / a[k, k]
        a[k + 1 :, k:] -= np.outer(a[k + 1 :, k], a[k, k:])
    for k in reversed(range(size)):
        a[:k, size:] -= np.outer(a[:k, k], a[k, size:])
    return a[:, size:]


def ridge_solve(z, share, ridge, sides):
    """Return `(zᵀ diag(share) z + ridge · I)⁺ sides`, from a square of the short side."""
    weighted, (n, d) = share[:, None] * z, z.shape
    trace = np.sum(weighted * z)
    if not trace:
        return sides / ridge if ridge else 0 * sides
    square = z.T @ weighted if d <= n else weighted @ z.T
    shift = ridge or _VANISHING * trace
    square = square + shift * np.eye(len(square), dtype=int).astype(object)

    def inverse(v):
        return solve(square, v) if d <= n else (v - z.T @ solve(square, weighted @ v)) / shift

    if ridge:
        return inverse(sides)
    return inverse(z.T @ (weighted @ inverse(z.T @ (weighted @ inverse(sides)))))


class Table(NamedTuple):
    """The kept rows, and their shares of the weight."""

    x: np.ndarray
    y: np.ndarray
    share: np.ndarray

    def centred(self, groups):
        """Return the rows less the mean of their group, and those means."""
        means = [self.share[g] @ self.x[g] / self.share[g].sum() for g in groups]
        z = self.x - sum(np.outer(g.astype(int), m) for g, m in zip(groups, means, strict=True))
        first = [np.flatnonzero(g)[0] for g in groups]
        constant = np.all(
            [np.all(self.x[g] == self.x[i], 0) for g, i in zip(groups, first, strict=True)], 0
        )
        return np.where(constant, decimal.Decimal(0), z), means

    def overall(self):
        return self.centred([np.ones(len(self.x), bool)])

    @property
    def spread(self):
        return np.sqrt(rounded(self.share @ self.overall()[0] ** 2))


def discriminant(table, shrinkage, eps):
    """Return Fisher's plane, or with no shrinkage the mean difference. `eps` floors a diagonal.

    A shrinkage is a number, or ("auto", a).
    """
    (z, (low, high)), share = table.centred([~table.y, table.y]), table.share
    w, odds = high - low, 0
    if shrinkage is not None:
        variances, odds = share @ z**2, (share[table.y].sum() / share[~table.y].sum()).ln()
        if isinstance(shrinkage, tuple):
            overall = share @ table.overall()[0] ** 2
            diagonal = np.maximum(variances, exact(eps) * overall)
            gain, a = np.array([v and 1 / v.sqrt() for v in diagonal]), exact(shrinkage[1])[()]
            ridge = a
        else:
            gain, a = 1, exact(shrinkage)[()]
            ridge = a * variances.sum() / len(w)
        w = gain * ridge_solve(z * gain, (1 - a) * share, ridge, (gain * w)[:, None])[:, 0]
    return w, odds - w @ (high + low) / 2


def erasure(table):
    """Return what LEACE subtracts from each row. The table's y holds the concepts."""
    z, labels = table.overall()[0], table.y.astype(int).astype(object)
    cross = z.T @ ((labels - (labels @ table.share)[:, None]) * table.share).T
    scores = z @ ridge_solve(z, table.share, 0, cross)
    # Each column of z loses its regression on the scores, unless they are only rounding.
    if np.abs(rounded(scores)).max() < 1e-14:
        return 0 * z
    return scores @ ridge_solve(scores, table.share, 0, scores.T @ (table.share[:, None] * z))


def readings(table, groups, x_eps):
    """Yield the table, and then it without the directions whose spread may be rounding.

    Raises:
        Uncertified: At the end, if the rank is in doubt.
    """
    yield table
    blurred = table.spread <= x_eps * np.abs(rounded(table.x)).max(axis=0)
    if np.any(blurred & (table.spread > 0)):
        table = table._replace(x=np.where(blurred, table.share @ table.x, table.x))
        yield table
    # Far rows that are copies cancel, and leave less than their own rounding.
    sizes = np.abs(rounded(table.x) - np.median(rounded(table.x), axis=0))
    far = rounded(table.x)[np.median(sizes, axis=1) > 1e4 * max(np.median(sizes), 1)]
    doubt = len(np.unique(far, axis=0)) < len(far)
    for own in [[np.ones(len(table.x), bool)], groups][: len(groups)]:
        z = table._replace(share=exact(np.ones(len(table.x)))).centred(own)[0]
        x, plain = rounded(table.x), rounded(z)
        noise = x_eps * np.linalg.norm(x, axis=0)
        noise += max(x_eps, np.sqrt(len(x)) * 2.0**-53) * np.linalg.norm(plain, axis=0)
        noise = np.where(noise > 0, noise, 1)
        left, sizes, right = np.linalg.svd(plain / noise, full_matrices=False)
        # A far row or a sentinel makes this noise far too great, so it excuses nothing there.
        doubt |= np.any((sizes > _SURELY_ROUNDING) & (sizes < _SURELY_REAL)) and _is_even(plain)
        if _is_even(plain) or sizes[sizes < _SURELY_REAL].sum() < _SURELY_ROUNDING:
            real = sizes > np.sqrt(_SURELY_ROUNDING * _SURELY_REAL)
            factor = table._replace(x=exact(left[:, real] * sizes[real])).centred(own)[0]
            means = np.array(table.centred(own)[1])
            between = np.array(own, int).T.astype(object) @ means
            table = table._replace(x=between + factor @ exact(right[real] * noise))
            yield table
    if doubt:
        raise Uncertified("the rank is in doubt")


def _is_even(z):
    """Return whether no entry is far larger than the usual distance between its column's."""
    sizes = np.abs(z - np.median(z, axis=0))
    return all(c.max() < 1e4 * np.median(c[c > 0]) for c in sizes.T if c.any())


def _passes_any(checks):
    """Run checks until one passes. Otherwise raise the first one's fault."""
    faults = []
    for check in checks:
        try:
            return check()
        except FalseClaim as fault:
            faults.append(fault)
    raise faults[0]


def _table(x, y, weight):
    kept = weight > 0
    share = exact(weight[kept])
    return Table(exact(x[kept]), y[..., kept], share / share.sum())


def _scores(table, w, b):
    return rounded(table.x @ w + b)


def _slack(table, w, dtype, given):
    """Return how far rounding w may move each score, and rounding b if x was rounded as much."""
    x = rounded(table.x)
    origin = 0 if given == dtype else np.median(x, axis=0)
    sizes = np.abs(x - origin) + np.median(np.abs(x - origin), axis=0)
    if given != dtype:  # One coefficient may move by 255 ulps, so that b rounds well.
        sizes[:, np.argmax(np.abs(origin * w))] *= 64
    return 4 * np.finfo(dtype).eps * sizes @ np.abs(w) + 64 * 2.0**-52 * (table.spread @ np.abs(w))


def _require_plane(table, reading, plane, best, given):
    dtype, share = plane.w.dtype, rounded(table.share)
    tolerance, w, spread = np.sqrt(RTOL[dtype]), rounded(best[0]), table.spread
    expected = _scores(reading, *best)
    error = np.abs(_scores(table, exact(plane.w), exact(plane.b)[()]) - expected)
    # Where the means coincide, w and the scores are only what rounding leaves.
    z, (low, high) = table.centred([~table.y, table.y])
    if np.all(np.abs(rounded(high - low)) <= 1e-13 * spread):
        return require(error.max() < 1e-6 * max(1, spread.max() ** 2), "scores of a null plane")
    scale = share @ np.abs(expected - np.median(expected)) + 1e-4 * np.abs(expected)
    allowed = 2 * tolerance * scale + _slack(table, w, dtype, given)
    require(np.all(error <= allowed), "scores", worst=np.max(error / allowed))
    # Without the rounded directions, only the scores are sure to be well conditioned.
    for name, unit in [("w", 1), ("w in deviations", spread)] * (reading is table):
        miss, size = np.linalg.norm((plane.w - w) * unit), np.linalg.norm(w * unit)
        require(miss <= tolerance * size, name, miss=miss, size=size)


def _likely_shrinkages(table, w):
    """Return the grid, in order of how well each value fits `S w = δ` in float64."""
    z, (low, high) = table.centred([~table.y, table.y])
    z, share, spread = rounded(z), rounded(table.share), table.spread
    unit = np.sqrt(np.maximum(share @ z**2, np.finfo(w.dtype).eps * spread**2))
    gain = np.divide(1, unit, out=np.zeros_like(unit), where=spread > 0)
    values, vectors = np.linalg.eigh((z * gain).T * share @ (z * gain))
    spectra = np.outer(1 - GRID, np.maximum(values, 0)) + GRID[:, None]
    planes = rounded(high - low) * gain @ vectors / spectra
    return GRID[np.argsort(np.linalg.norm(planes - w * unit @ vectors, axis=1), kind="stable")]


def check_plane(x, y, weight, shrinkage, plane):
    """Check `fisher`, or for a shrinkage of None `mean_difference`.

    Returns:
        Whether the plane is NaN though its dtype could hold the exact one.
    """
    with decimal.localcontext(_DIGITS):
        table, dtype = _table(x, y > 0, weight), plane.w.dtype
        eps, automatic = np.finfo(dtype).eps, isinstance(shrinkage, str)
        if np.isnan(plane.b):
            w, b = discriminant(table, ("auto", 1) if automatic else shrinkage, eps)
            scores = _scores(table, w, b)
            scale = rounded(table.share) @ np.abs(scores - np.median(scores))
            return bool(_slack(table, rounded(w), dtype, dtype).max() < 1e-3 * scale)
        choices = [shrinkage]
        if automatic:
            choices = [("auto", a) for a in _likely_shrinkages(table, plane.w)]

        def checks():
            for reading in readings(table, [~table.y, table.y], np.finfo(x.dtype).eps):
                for a in choices:
                    best = discriminant(reading, a, eps)
                    yield lambda r=reading, b=best: _require_plane(table, r, plane, b, x.dtype)

        _passes_any(checks())
    return False


def check_eraser(x, concepts, where, eraser):
    """Check that the class means coincide, and that the change is LEACE's.

    Returns:
        Whether the eraser is NaN though x has no more digits than it.
    """
    dtype = eraser.mean.dtype
    if np.isnan(eraser.mean).any():
        return x.dtype == dtype
    with decimal.localcontext(_DIGITS):
        table = _table(x, concepts, where.astype(float))
        mean, probes, directions = map(exact, eraser)
        change = (table.x - mean) @ probes.T @ directions
        tolerance, spread = np.sqrt(RTOL[dtype]), table.spread
        slack = np.array([_slack(table, probe, dtype, x.dtype) for probe in rounded(eraser.probes)])
        slack = slack.T @ np.abs(rounded(eraser.directions))
        slack += 4 * np.finfo(x.dtype).eps * np.abs(rounded(table.x))
        for concept in table.y[table.y.any(axis=1) & ~table.y.all(axis=1)]:
            low, high = table._replace(x=table.x - change).centred([~concept, concept])[1]
            allowed = tolerance * spread + slack[concept].mean(0) + slack[~concept].mean(0)
            require(np.all(np.abs(rounded(high - low)) <= allowed), "class means")

        # Rounding the mean shifts every score alike.
        shifts = np.finfo(dtype).eps * np.abs(rounded(probes)) @ np.abs(rounded(mean))
        shifts = np.minimum(shifts, 0.1) if x.dtype != dtype else shifts
        slack += shifts @ np.abs(rounded(directions))

        def require_least(reading):
            error = np.abs(rounded(change - erasure(reading)))
            require(np.all(error <= 2 * tolerance * spread + slack), "least change")

        whole = [np.ones(len(table.x), bool)]
        found = readings(table, whole, np.finfo(x.dtype).eps)
        _passes_any(lambda reading=reading: require_least(reading) for reading in found)
    return False
