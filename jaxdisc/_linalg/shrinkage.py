"""How far to shrink a covariance towards a multiple of the identity.

Ledoit and Wolf's rule and OAS minimise an error that the largest features dominate, so on an
unscaled table their ridge drowns all the others. Here OAS judges the correlations, and the ridge is
the one that shrinks the average feature by that much.
"""

from jax import Array

from jaxdisc._linalg.covariance import Covariance
from jaxdisc._linalg.pseudo_inverse import Shrunk
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import kept_sum, positive_or_one

# A feature that is constant within the classes counts with this share of the squared distance
# between its means for a variance, which makes the odds certain without making them infinite.
_LEAST_VARIANCE = 1e-4
# OAS judges Σ and not its inverse, which blows up when there are about as many rows as features.
# So the intensity is at least this, with half of it left at so many rows a feature. Both were
# chosen by held-out accuracy on tables of 15 to 150 rows.
_FLOOR, _FLOOR_ROWS = 0.4, 1.5
# It stays inside (0, 1), where its ridge is finite.
_LEAST, _MOST = 1e-12, 0.99
# Two counts of the rows tie within this share, so that weights of 1 have a derivative as repeats.
_TIE = 1e-3
_BISECTIONS = 16
# Beyond this the square of an exponential, which its derivative needs, would overflow.
_FAR = 40


def automatically_shrunk(covariance: Covariance, difference: Array, total: Array) -> Shrunk:
    """Return S for the shrinkage that the data suggest.

    Args:
        covariance: Σ, within the classes.
        difference: `[d]`: μ₊ − μ₋.
        total: The sum of the rows' weights.
    """
    # Weights that were scaled down, say to a sum of 1, still count as Kish's effective number.
    kish = 1 / positive_or_one(xp.sum(xp.square(covariance.share)))
    count = xp.where(total < (1 - _TIE) * kish, kish, total)
    least = _LEAST_VARIANCE * xp.square(difference)
    ridge, target = _ridge(covariance, least, count), covariance.mean_variance
    # a = λ / (λ + tr Σ / d) makes S a multiple of Σ + λI. If Σ is 0, so is S for every a.
    keep = target / (target + ridge)
    varies = xp.any(covariance.varies)
    return Shrunk(covariance, keep, xp.where(varies, keep * ridge, xp.sum(least)))


def _ridge(covariance: Covariance, least: Array, count: Array) -> Array:
    """Return λ for `Σ + λI`, given each feature's least variance and the number of rows.

    A ridge takes the share λ / (Σⱼⱼ + λ) of feature j. Their mean is set to OAS's intensity
    (Chen and others, 2010), which is the variance of the estimate over its distance from the
    target: here that of the correlations from I, and of the log variances from their mean.
    """
    varies, counts = covariance.varies, covariance.varies | (least > 0)
    variances = xp.where(varies, covariance.variances, positive_or_one(least))
    features = positive_or_one(xp.sum(counts.astype(variances.dtype)))
    squares = covariance.squared_norm(xp.where(varies, xp.rsqrt(variances), 0))
    correlations = squares - xp.sum(varies.astype(variances.dtype))
    logs = xp.log(variances)
    unevenness = kept_sum(xp.square(logs - kept_sum(logs, counts) / features), counts)
    error = (correlations + features + features * features) / xp.maximum(count - 1, 1)
    scarcity = xp.square(xp.square(_FLOOR_ROWS * features / count))
    floor = _LEAST + _FLOOR * scarcity / (1 + scarcity)
    intensity = xp.clip(error / xp.maximum(correlations + unevenness, error), floor, _MOST)
    return xp.exp(_log_ridge(logs, counts, intensity))


def _log_ridge(logs: Array, counts: Array, intensity: Array) -> Array:
    """Solve `mean σ(log λ − logsⱼ) = intensity` over the features that count."""

    def excess(at: Array, logs: Array, intensity: Array) -> tuple[Array, Array]:
        share = 1 / (1 + xp.exp(xp.minimum(logs - at, _FAR)))
        return kept_sum(share - intensity, counts), kept_sum(share * (1 - share), counts)

    fixed = xp.stop_gradient((logs, intensity))

    def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        above = excess(middle, *fixed)[0] > 0
        return xp.where(above, ends[0], middle), xp.where(above, middle, ends[1])

    odds = xp.log(fixed[1] / (1 - fixed[1]))
    ends = xp.min(fixed[0]) + odds, xp.max(fixed[0]) + odds
    at = xp.fori_loop(0, _BISECTIONS, bisect, ends)[0]
    for _ in range(2):  # Newton's steps add the last digits, and carry the derivatives.
        value, slope = excess(at, logs, intensity)
        at = at - xp.clip(value / positive_or_one(slope), -1, 1)
    return at
