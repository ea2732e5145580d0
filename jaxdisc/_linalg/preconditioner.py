"""One Hessian for a whole batch of problems that share z, whatever their labels and costs.

A problem's Hessian is I + mass · Σ, where mass is the sum of its rows' curvatures and Σ is their
covariance under those weights. Taking the plain covariance for Σ leaves one number to each problem.
In a basis that makes both I and Σ diagonal, a step of the batch is then only matrix products.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdisc._linalg.factor import eigen, gram, inverse_root, plus_diagonal
from jaxdisc._methods import nonlinear_cg
from jaxdisc._methods.nonlinear_cg import Iterate, Metric, Model
from jaxdisc._runtime.numerics import epsilon, matmul, positive_or_one
from jaxdisc._runtime.products import row_sum


class Spectrum(NamedTuple):
    """A `basis` in which I is `diag(share)`, and `rows` · Σ is `diag(1 − share)`."""

    basis: Array
    share: Array
    rows: Array


def spectrum_of(z: Array, kept: Array, fit_intercept: bool) -> Spectrum:
    """Return the spectrum of the kept rows."""
    weight, mean = kept.astype(z.dtype), jnp.zeros_like(z[0])
    count = positive_or_one(jnp.sum(weight))
    if fit_intercept:
        mean = row_sum(weight / count, z)
    # Whitening first keeps the small directions of unscaled data, which `eigen` would lose.
    root = inverse_root(plus_diagonal(gram(z, weight, mean), 1))
    share, turn = eigen(matmul(root.T, root))
    return Spectrum(matmul(root, turn), jnp.clip(share, epsilon(z), 1), count)


def metric_at(model: Model, it: Iterate, spectrum: Spectrum) -> Metric:
    """Return the batch's inverse Hessian, fitted to this iterate's curvature."""
    weight = nonlinear_cg.curvatures(model, it)
    mass, mean = positive_or_one(jnp.sum(weight)), jnp.zeros_like(model.offset)
    if model.fit_intercept:
        mean = row_sum(weight, model.z) / mass - model.offset
    diagonal = spectrum.share + mass / spectrum.rows * (1 - spectrum.share)
    return Metric(mean, spectrum.basis, mass, lax.rsqrt(diagonal))
