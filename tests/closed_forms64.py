"""The closed forms in float64 NumPy, and data that is hard for them in float32."""

import numpy as np
from scipy.stats import logistic

from helpers import coins, f32, f64, normal, scores64, unscaled
from oracles.closed_forms import GRID


def midplane64(x, y):
    low, high = (f64(x)[(f64(y) > 0) == side].mean(axis=0) for side in (False, True))
    return high - low, (low - high) @ (high + low) / 2


def ridge_solve64(z, v, ridge=0.0):
    """Return `(zᵀz + ridge·I)⁺v`, and take what float32 leaves of a dependence for exact."""
    lengths = np.linalg.norm(z, axis=0)
    rank = np.sum(np.linalg.svdvals(z / np.where(lengths > 0, lengths, 1)) > 1e-5)
    sizes, axes = (a[:rank] for a in np.linalg.svd(z, full_matrices=False)[1:])
    rest = v - v @ axes.T @ axes
    outside = (rest - rest @ axes.T @ axes) / ridge if ridge else 0
    return v @ axes.T / (sizes**2 + ridge) @ axes + outside


def posterior64(z, difference, priors, a):
    """Return what "auto" maximises, from the rows of a correlation matrix."""
    sizes, axes = np.linalg.svd(z, full_matrices=False)[1:]
    sizes, axes = sizes[sizes > 1e-5], axes[sizes > 1e-5]
    fits_exactly = np.linalg.norm(difference - difference @ axes.T @ axes) > 1e-5
    freedom = len(sizes) if fits_exactly else len(z) - 2
    w, trace = ridge_solve64(np.sqrt(1 - a) * z, difference, a), np.sum(1 / (1 - a + a / sizes**2))
    left_out = 1 / (1 - (1 - a) * trace / freedom)
    distance = w @ difference - left_out * trace / (freedom * priors.prod())
    separation = distance / (left_out * np.linalg.norm(sizes * (axes @ w)))
    residual = np.r_[a / (a + (1 - a) * sizes**2), np.ones(freedom - len(sizes))]
    rows = residual.sum() ** 2 / (residual @ residual)
    prior = logistic.logpdf(np.log(a / (1 - a)), np.log(min(np.sum(sizes**2) / len(z), 1)))
    return np.sign(separation) * rows / 2 * np.log1p(priors.prod() * separation**2) + prior


def automatic64(z, difference, priors):
    deviations = np.linalg.norm(z, axis=0)
    gain = np.divide(
        1, deviations, out=np.zeros_like(deviations), where=deviations > 1e-14 * z.max()
    )
    z, difference, grid = z * gain, difference * gain, GRID[1:]
    a = max(grid, key=lambda a: posterior64(z, difference, priors, a))
    return gain * ridge_solve64(np.sqrt(1 - a) * z, difference, a)


def fisher64(x, y, a):
    x, y = f64(x), f64(y) > 0
    low, high = x[~y].mean(axis=0), x[y].mean(axis=0)
    z = (x - np.where(y[:, None], high, low)) / np.sqrt(len(x))
    if isinstance(a, str):
        w = automatic64(z, high - low, np.array([np.mean(~y), np.mean(y)]))
    else:
        w = ridge_solve64(np.sqrt(1 - f64(a)) * z, high - low, a * np.sum(z * z) / x.shape[1])
    return w, np.log(y.sum() / (~y).sum()) - w @ (high + low) / 2


def leace64(x, y, points):
    """Return the points, erased as in the paper: whiten, project, and undo the whitening."""
    mean, y = f64(x).mean(axis=0), np.atleast_2d(f64(y))
    z = f64(x) - mean
    cross = (y - y.mean(axis=1, keepdims=True)) @ z
    probes = ridge_solve64(z, cross)
    explained = np.linalg.pinv(probes @ cross.T, 1e-9)
    return f64(points) - (f64(points) - mean) @ probes.T @ explained @ cross


def one_hot(y):
    """Return four classes, of which the first is y."""
    return np.where(y, 0, 1 + np.arange(len(y)) % 3) == np.arange(4)[:, None]


def assert_near(actual, expected, rtol):
    assert np.shape(actual) == np.shape(expected)
    assert np.linalg.norm(f64(actual) - f64(expected)) <= rtol * np.linalg.norm(f64(expected))


def assert_plane(plane, expected, x):
    """Compare w, and the scores too, which show an error in a large feature's small weight."""
    assert_near(plane[0], expected[0], 1e-4)
    scores, terms = scores64(expected, x), np.abs(f64(x)) @ np.abs(f64(expected[0]))
    error = np.linalg.norm(scores64(plane, x) - scores)
    assert error <= 1e-4 * np.linalg.norm(scores) + 2e-7 * np.linalg.norm(terms)


def _kinds():
    y = coins(0, 200, p=0.4)
    x = normal(1, 200, 120) + f32(0.4 * y[:, None])
    turn = np.linalg.qr(normal(2, 120, 120))[0]
    # As in a language model: a spectrum that falls, and a few huge features.
    activations = x / np.arange(1, 121) ** 0.5 @ turn * np.where(np.arange(120) < 3, 1000, 1)
    activations += 3000 * (np.arange(120) == 1)
    tall = {
        "correlated": x[:, :12] @ normal(3, 12, 12),
        "unscaled": unscaled(x[:, :12]),
        "offset": x[:, :12] + 1e4,
        "decades": x[:, :12] * np.logspace(-4, 4, 12),
        "constant and repeated columns": np.c_[unscaled(x[:, :6])[:, [*range(6), 1, 5]], 7 + 0 * y],
        "low rank": x[:, :4] @ normal(4, 4, 12),
        "activations": activations,
        "huge": x[:, :12] * 1e20,
        "tiny": x[:, :12] * 1e-25,
    }
    wide = {
        "square": x[:40, :40],
        "wide": x[:40],
        "wide offset": x[:40] + 1e4,
        "wide decades": x[:40] * np.logspace(-4, 4, 120),
        "wide repeated rows": x[np.arange(40) % 30],
        "wide low rank": x[:40, :4] @ normal(4, 4, 120),
        "wide with a sentinel": x[:40] + 1e8 * np.outer(np.arange(40) == 3, np.arange(120) == 2),
        "rare flags": np.c_[x[:40, :30] > 2, np.zeros((40, 5))][np.arange(40) % 20],
        "wide activations": activations[:40],
    }
    return {name: (f32(a), y[: len(a)]) for name, a in (tall | wide).items()}


KINDS = _kinds()
