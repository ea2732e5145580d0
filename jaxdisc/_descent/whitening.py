"""The coordinates that an optimizer moves in, and the size of a gradient there.

Rows are weighted by the slope of their loss, so a far outlier doesn't set the coordinates. Only
coordinates fitted to the current point can call it converged. So `fit` goes in rounds, each of
which whitens and starts the optimizer afresh. The default optimizer's rounds double in length, and
a user's is restarted only once it has converged in the old coordinates.

Where the terms of w·x cancel, as on far rows, `fit` scores each plane on x itself before it counts
as the best. If only the rounding of far rows hides a separation, the default optimizer goes on to
give them margins in proportion to their size.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc._linalg.coordinates import Columns, Coordinates
from jaxdisc._linalg.factor import inverse_root
from jaxdisc._linalg.gram import weighted_gram
from jaxdisc._measure.scores import scores
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.jax_sparse import row_sum
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one
from jaxdisc._runtime.sparse import Sparse

# Rows with no slope keep this share of the weight. It caps how far a direction is stretched.
_FLOOR = 1e-4
# The logistic loss at zero has half as much curvature as slope, so the penalty counts double.
_PENALTY_WEIGHT = 2
# A feature's gradient carries rounding of its offset. Spreads below this many eps of the
# offset count as that many, so that rounding alone can't keep a fit from converging.
_OFFSET_ROUNDING = 1e5
# Whitening stretches the rounding of the rows along with their spread. A gradient is measured in
# a unit that keeps this rounding under the default `rtol`. The cap stays well below the gradient
# of data that can be separated, which is about 0.1 or more.
_USUAL_RTOL, _MOST_ROUNDING = 1e-4, 1e-2


class Plain(NamedTuple):
    """The caller's own coordinates: the parameters are the plane."""

    x: Any
    columns: Columns

    def locate(self, params: Hyperplane) -> tuple[Hyperplane, Array]:
        """Return the plane and its scores."""
        return params, scores(params, self.x)

    def gradient_size(self, grad: Hyperplane, l2: Array | float) -> Array:
        """Return the gradient's length, or its length per unit of spread if that is greater.

        Small or offset features would otherwise pass for converged before the first step.
        """
        centre, _, peak = self.columns
        spread = peak + _OFFSET_ROUNDING * epsilon(peak) * jnp.abs(centre) + jnp.sqrt(l2)
        standard = (grad.w - centre * grad.b) / positive_or_one(spread)
        squares = jnp.sum(jnp.square(jnp.stack([grad.w, standard])), axis=1)
        return jnp.sqrt(jnp.max(squares) + grad.b * grad.b)


class Whitened(NamedTuple):
    """Parameters that move a plane from `start`, along directions of unit weighted variance.

    Scores are those at the start plus a change. Near the optimum the change is small, so the
    loss stays smooth there even where the terms of `w·x` cancel. `root` is a matrix or a diagonal.
    """

    coordinates: Coordinates
    start: Hyperplane
    start_scores: Array
    mean: Array
    root: Array
    gain: Array
    gradient_unit: Array

    def locate(self, params: Hyperplane) -> tuple[Hyperplane, Array]:
        """Return the plane and its scores."""
        u = self.gain * (
            self.root * params.w if self.root.ndim == 1 else matmul(self.root, params.w)
        )
        c = self.gain * params.b - matmul(self.mean, u)
        w, b = self.coordinates.plane(u, c)
        change = scores(Hyperplane(u, c), self.coordinates.z)
        return Hyperplane(self.start.w + w, self.start.b + b), self.start_scores + change

    def gradient_size(self, grad: Hyperplane, l2: Array | float) -> Array:
        """Return the gradient's length in coordinates of unit variance."""
        return jnp.sqrt(jnp.sum(jnp.square(jnp.append(*grad) / (self.gain * self.gradient_unit))))


def gradient_unit(coordinates: Coordinates, root: Array, weight: Array, rtol: Array) -> Array:
    """Return 1, or more where the rounding of the rows alone would give a gradient above `rtol`.

    When only two copies with opposite labels still have a slope, their difference is all that is
    left of the gradient. Following it would separate them by their rounding.

    Args:
        coordinates: The rows.
        root: The whitening matrix.
        weight: Each row's share of the mean |φ′|.
        rtol: The tolerance.
    """
    if coordinates.rounding is None:
        return jnp.ones_like(rtol)
    rounding = jnp.linalg.norm(weight) * jnp.linalg.norm(coordinates.rounding[:, None] * root)
    return jnp.maximum(jnp.minimum(rounding, _MOST_ROUNDING) / jnp.maximum(rtol, _USUAL_RTOL), 1)


def decorrelate(
    coordinates: Coordinates, share: Array, slope: Array, l2: Array | None, centred: bool
) -> tuple[Array, Array]:
    """Return the mean of the rows, and the inverse root of their covariance plus the penalty.

    Rows count by their slope, so that those which no longer pull on the plane don't shape its
    coordinates. An outlier's weight falls with the square of its slope: its gradient then stays
    large for as long as it dominates the covariance, and can't pass for convergence. Of sparse
    rows, only the diagonal of the covariance is taken.

    Args:
        coordinates: The rows.
        share: The sample weights, which sum to 1.
        slope: Each row's |φ′| relative to the mean.
        l2: The penalty relative to the mean |φ′|, if there is one.
        centred: Whether there is an intercept.
    """
    weight = share * (
        slope * jnp.clip(slope, coordinates.robust_weight, 1) + _FLOOR * coordinates.robust_weight
    )
    weight = weight / positive_or_one(jnp.sum(weight))
    penalty = (
        0.0 if l2 is None else _PENALTY_WEIGHT * l2 * coordinates.stretch * coordinates.stretch
    )
    if isinstance(coordinates.z, Sparse):
        return _standardise(coordinates.z, weight, penalty, centred)
    z, projector = coordinates.z, coordinates.range_projector
    mean = xp.row_sum(weight, z) if centred else jnp.zeros_like(z[0])
    root = inverse_root(xp.plus_diagonal(weighted_gram(z, weight, mean), penalty))
    return mean, root if projector is None else matmul(projector, root)


def _standardise(
    z: Sparse, weight: Array, penalty: Array | float, centred: bool
) -> tuple[Array, Array]:
    """Return each column's mean, and the inverse root of its variance plus the penalty, or 0."""
    mean = row_sum(weight, z) if centred else jnp.zeros(z.width, z.dtype)
    variance = row_sum(weight, z.with_values(z.values * z.values)) - mean * mean
    # Where that difference cancels, so does the gradient. The floor keeps its rounding small.
    diagonal = jnp.maximum(variance, jnp.sqrt(epsilon(mean)) * mean * mean) + penalty
    return mean, jnp.where(diagonal > 0, 1 / jnp.sqrt(positive_or_one(diagonal)), 0)
