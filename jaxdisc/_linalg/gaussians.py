"""K Gaussians with one covariance: their discriminants, and the axes that separate them best."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc._linalg.coordinates import centre_for_means
from jaxdisc._linalg.covariance import Covariance, pooled_covariance
from jaxdisc._linalg.least_norm_solve import least_norm_solve
from jaxdisc._linalg.moments import class_means
from jaxdisc._linalg.pseudo_inverse import Reduced, Shrunk, reduced
from jaxdisc._linalg.shrinkage import best_shrinkage, row_count
from jaxdisc._linalg.spectral import eigenpairs, ties
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, matmul, positive_or_one
from jaxdisc._runtime.tangents import kinked


class Gaussians(NamedTuple):
    """The classes of some rows, with all the work that is the same for every shrinkage.

    Attributes:
        mean: That of all the rows, less the `centre`.
        leads: `[K, d]`: each class's mean less the heaviest one's, in the covariance's units.
        priors: The classes' shares. One that is absent has 0, and its lead is 0.
        n: The number of rows.
    """

    covariance: Covariance
    factored: Reduced
    centre: Array
    mean: Array
    leads: Array
    priors: Array
    n: Array

    @classmethod
    def of(
        cls,
        x: Array,
        x_eps: float,
        dtype: Any,
        members: Array,
        share: Array,
        total: Array,
        automatic: bool,
    ) -> "Gaussians":
        """Fit `[K, n]` flagged classes, whose weights are a `share` of their `total`."""
        centre = centre_for_means(x, share > 0).astype(share.dtype)
        shifts, priors = class_means(x, centre, share, members)
        covariance = pooled_covariance(x, x_eps, share, centre, shifts, members)
        heaviest = matmul(at_greatest(priors).astype(priors.dtype), shifts)
        leads = xp.where(priors[:, None] > 0, shifts - heaviest, 0) * covariance.gain
        overall = covariance.variances + matmul(priors, xp.square(_centred(leads, priors)))
        varies = overall > xp.square(covariance.rounding)
        leads = xp.straight_through(xp.where(varies, leads, 0), leads)
        if automatic:  # In deviations, the diagonal of Σ is I.
            diagonal = xp.maximum(covariance.variances, float(np.finfo(dtype).eps) * overall)
            gain = xp.where(varies, xp.rsqrt(positive_or_one(diagonal)), 0)
            covariance, leads = covariance.scaled(gain), leads * gain
        mean, count = matmul(priors, shifts), row_count(share, total)
        return cls(covariance, reduced(covariance), centre, mean, leads, priors, count)

    @property
    def means(self) -> Array:
        """`[K, d]`: μₖ − μ, in the covariance's units."""
        return _centred(self.leads, self.priors)

    def planes(self, a: Array | None, dtype: Any) -> tuple[Array, Array, Array]:
        """Return wₖ = S⁺(μₖ − μ), the centre's scores, and whether the arithmetic resolved them."""
        covariance, priors = self.covariance, self.priors
        if a is None:
            a = ridge = best_shrinkage(self.factored, self.means, priors, self.n)
        else:
            ridge = a * covariance.mean_variance
        shrunk = Shrunk(covariance, 1 - a, ridge)
        w, resolved = least_norm_solve(shrunk, self.factored, self.leads, dtype)
        w = _centred(w, priors)
        score = xp.log(positive_or_one(priors)) - xp.sum(w * self.means, axis=1) / 2
        w = w * covariance.gain
        return w, score - matmul(w, self.mean), resolved

    def axes(self, w: Array) -> tuple[Array, Array]:
        """Return the directions of greatest variance between the classes over vᵀSv, and its shares.

        They are combinations of the planes' w, by the eigenvectors of a K × K matrix.
        """
        root = xp.where(self.priors > 0, xp.sqrt(positive_or_one(self.priors)), 0)[:, None]
        w, gain = root * w, positive_or_one(self.covariance.gain)
        between = matmul(root * self.means / gain, w.T)
        values, vectors = eigenpairs((between + between.T) / 2)
        real = (values > 0) & ~ties(values, values)
        first = matmul(at_greatest(self.priors > 0).astype(w.dtype), vectors)
        scale = xp.where(real, xp.rsqrt(xp.where(real, values, 1)), 0)
        axes = xp.where(first > 0, -scale, scale)[:, None] * matmul(vectors.T, w)
        if xp.has_derivatives:
            tied = real & (xp.sum(ties(values[:, None] - values, values), axis=1) > 1)
            axes = kinked(axes, tied[:, None])
        values, count = xp.where(real, values, 0), min(len(w) - 1, w.shape[1])
        return axes[:count], values[:count] / positive_or_one(xp.sum(values))


def _centred(rows: Array, priors: Array) -> Array:
    return xp.where(priors[:, None] > 0, rows - matmul(priors, rows), 0)
