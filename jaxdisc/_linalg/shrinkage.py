"""How far to shrink a correlation matrix towards the identity, for Fisher's discriminant.

The criterion is the separation that the plane will have on new rows: the distance between the
classes' mean scores over their deviation. Generalised cross-validation estimates both from the
spectrum, in closed form (Zollanvari and Dougherty, 2015). With H = S⁻¹, N degrees of freedom, and
γ = 1 / (1 − tr((1 − a) ΣH) / N) for leaving a row out,

    distance ≈ δᵀHδ − γ tr(ΣH) / (N π₊ π₋),    deviation ∝ γ √(δᵀHΣHδ).

Near an exact fit the rows that are left out err together, so the greatest estimate is mostly luck.
The choice is therefore the mode of a posterior. The likelihood is that of a regression with this
separation, on as many rows as the residuals have degrees of freedom. The prior of the odds
a / (1 − a) is log-logistic about d / n, the best ridge for a signal of unit strength. For wide
data it is about 1, which makes it uniform in a.

With K classes, π₊ π₋ δδᵀ becomes the scatter of the means, and each of its K − 1 directions counts
as a regression with their mean squared separation.
"""

import numpy as np
from jax import Array

from jaxdisc._linalg.pseudo_inverse import Reduced
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, matmul, positive_or_one

# The odds that are tried, four to a decade, down to so many eps.
_MOST_ODDS, _STEP, _LEAST_ODDS = 1e4, 10**-0.25, 64
# An eigenvalue under this power of eps is 0.
_NULL = 2 / 3


def best_shrinkage(rows: Reduced, means: Array, priors: Array, count: Array) -> Array:
    """Return the a that should best separate new rows. It has no derivative, being one of a grid.

    Args:
        rows: The correlations within the classes.
        means: `[K, d]`: those of the classes less the overall one, in deviations.
        priors: The classes' shares π.
        count: The number of rows.
    """
    means, priors, count = xp.stop_gradient((means, priors, count))
    contrasts = xp.maximum(xp.sum((priors > 0).astype(priors.dtype)) - 1, 1)
    balance = positive_or_one(xp.sum(priors[1:] * xp.cumsum(priors)[:-1]) / contrasts)
    values, squares = _spectrum(rows, means * xp.sqrt(priors / (balance * contrasts))[:, None])
    # If some direction fits the labels exactly, the rows beyond the rank are only repeats.
    null = values <= epsilon(values) ** _NULL
    exact = xp.sum(xp.where(null, squares, 0)) > epsilon(values) ** _NULL
    values = xp.where(null & exact, 0, xp.maximum(values, 0))[None]
    rank = xp.sum((values > 0).astype(values.dtype))
    freedom = positive_or_one(xp.where(exact, rank, count - contrasts - 1))

    steps = np.log(_LEAST_ODDS * epsilon(values) / _MOST_ODDS) / np.log(_STEP)
    odds = xp.asarray((_MOST_ODDS * _STEP ** np.arange(int(steps) + 1)).astype(values.dtype))
    a = odds / (1 + odds)
    h = 1 / ((1 - a[:, None]) * values + a[:, None])
    # The share of each direction that the fit leaves in the residuals. Their mean is 1 / γ.
    left, spare = xp.where(values > 0, a[:, None] * h, 0), xp.maximum(freedom - rank, 0)
    unspent = spare + xp.sum(left, axis=1)
    residuals = xp.square(unspent) / positive_or_one(spare + xp.sum(left * left, axis=1))

    distance = unspent * matmul(h, squares) - xp.sum(values * h, axis=1) / balance
    separation = distance / (freedom * xp.sqrt(positive_or_one(matmul(values * h * h, squares))))
    likelihood = xp.sign(separation) * residuals / 2 * xp.log1p(balance * xp.square(separation))
    ratio = odds * xp.maximum(count / positive_or_one(xp.sum(values)), 1)
    posterior = contrasts * likelihood + xp.log(ratio) - 2 * xp.log1p(ratio)
    return xp.where(rank > 0, matmul(at_greatest(posterior).astype(a.dtype), a), 1)


def row_count(share: Array, total: Array) -> Array:
    """Return the sum of the weights, or Kish's effective number if they were scaled below that."""
    return xp.maximum(total, 1 / positive_or_one(xp.sum(xp.square(share))))


def _spectrum(rows: Reduced, v: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of Σ, and the squares along each of the rows of v, summed."""
    values, vectors = xp.eigh(rows.matrix)
    if rows.span is None:
        return values, xp.sum(xp.square(matmul(v, vectors)), axis=0)
    inside = rows.span.project(v)
    outside = xp.sum(xp.square(v - rows.span.lift(inside)))[None]
    squares = xp.concatenate([xp.sum(xp.square(matmul(inside, vectors)), axis=0), outside])
    return xp.concatenate([values, xp.zeros_like(outside)]), squares
