"""What a plane and a witness prove about the largest margin, on the caller's own rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdisc._inputs.arguments import Rows
from jaxdisc._linalg.compensated import exact_sums, plane_scores
from jaxdisc._model.pursuit import pursue
from jaxdisc._model.reductions import sure_margin
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.numerics import (
    barrier,
    dot_rounding,
    epsilon,
    least,
    norm,
    positive_or_one,
    select,
)
from jaxdisc._runtime.products import row_sum

# Class means agree to rounding if they differ by this many eps of the weighted rows' spread.
_AGREEMENT = 16
# Each bound gives way by this many eps, for the rounding of its last few operations.
_ROUNDING = 4


class Classes(NamedTuple):
    """One problem: finite rows, their labels as ±1, and which of them count."""

    x: Array
    sign: Array
    kept: Array
    fit_intercept: bool


class Primal(NamedTuple):
    """A plane, its margin, and whether it separates by more than rounding."""

    plane: Hyperplane
    lower: Array
    separates: Array


class Dual(NamedTuple):
    """A witness, its bound, and whether its class means agree to rounding.

    `excess` is the difference of those means, in the features where it is more than noise.
    """

    witness: Array
    upper: Array
    overlaps: Array
    excess: Array


def as_witness(classes: Classes, alpha: Array) -> Array:
    """Scale weights to sum to 1 in each class, or in all if there is no intercept."""

    def normalised(member: Array) -> Array:
        weight = jnp.where(member, alpha, 0)
        total = jnp.sum(weight)
        weight = jnp.where((total > 0) & jnp.isfinite(total), weight, member.astype(alpha.dtype))
        return weight / positive_or_one(jnp.sum(weight))

    if not classes.fit_intercept:
        return normalised(classes.kept)
    return normalised(classes.kept & (classes.sign > 0)) + normalised(
        classes.kept & (classes.sign < 0)
    )


def examine(
    classes: Classes, plane: Hyperplane, alpha: Array, rtol: Array | None = None
) -> tuple[Primal, Dual]:
    """Return the bounds that a plane and any weights α ≥ 0 give.

    With an `rtol` both are taken to be optimal, and the witness's last digits are chosen to meet it.
    """
    x, sign, kept, fit_intercept = classes
    (plane, witness), eps = barrier((plane, as_witness(classes, alpha))), epsilon(x)
    centre = jnp.zeros_like(plane.w)
    if fit_intercept:
        centre = row_sum(witness / positive_or_one(jnp.sum(witness)), x)
    sums = exact_sums(plane.w, x, sign * witness, centre)
    scores, errors = plane_scores(plane, centre, sums)

    lower = least(sign * scores - errors, kept) / norm(plane.w)
    lower = jnp.where(jnp.isnan(lower), -jnp.inf, lower * (1 - _ROUNDING * eps * jnp.sign(lower)))
    # A witness that weights an outlier has its centre far from the other rows.
    plain = sure_margin(plane, x, Rows(sign, None, kept))
    lower, separates = jnp.fmax(lower, plain - _ROUNDING * eps * jnp.abs(plain)), plain > 0
    if rtol is not None:
        # At the optimum the class means differ along w alone.
        target = plane.w / norm(plane.w) * lower * (1 + fit_intercept)
        limits = jnp.zeros_like(witness), kept.astype(x.dtype)
        enough = jnp.where(separates, jnp.sqrt(rtol / 2) * norm(target), jnp.inf)
        witness, sums = pursue(x, centre, sign, witness, limits, sums, 0 * centre, target, enough)

    # Measured from the witness's own mean, neither a unit nor an unweighted outlier can help.
    spread = sums.spread
    both = jnp.any(kept & (sign > 0)) & jnp.any(kept & (sign < 0)) | (not fit_intercept)
    overlaps = both & jnp.all(
        (jnp.abs(sums.rows) <= _AGREEMENT * eps * spread) & jnp.isfinite(spread)
    )
    # The weights balance only to rounding, so the rounding of their centre counts too.
    off_centre = fit_intercept * dot_rounding(x, len(x)) * (jnp.abs(centre) + spread)
    error = sums.rows_error + jnp.abs(sums.total) * off_centre
    upper = norm(jnp.abs(sums.rows) + error) * (1 + _ROUNDING * eps)
    upper = upper / 2 if fit_intercept else upper
    excess = jnp.where(jnp.abs(sums.rows) > eps * spread, sums.rows, 0)
    dual = Dual(witness, jnp.where(both & (upper >= 0), upper, jnp.inf), overlaps, excess)
    return Primal(plane, lower, separates), dual


def tightest(first: tuple[Primal, Dual], second: tuple[Primal, Dual]) -> tuple[Primal, Dual]:
    """Return the better plane and the better witness. A proof beats a tighter bound."""
    (p, d), (q, e) = first, second
    primal = select(jnp.where(p.separates == q.separates, q.lower >= p.lower, q.separates), q, p)
    return primal, select(jnp.where(d.overlaps == e.overlaps, e.upper <= d.upper, e.overlaps), e, d)
