"""What a plane and a witness prove about the largest margin, on the caller's own rows."""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.compensated import exact_sums, plane_scores
from jaxdisc._linalg.design import Design
from jaxdisc._model.pursuit import pursue
from jaxdisc._model.scores import rescaled, score_rounding
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import (
    at_greatest,
    dot_rounding,
    epsilon,
    least,
    matmul,
    norm,
    positive_or_one,
)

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
        weight = xp.where(member, alpha, 0)
        total = xp.sum(weight)
        weight = xp.where((total > 0) & xp.isfinite(total), weight, member.astype(alpha.dtype))
        return weight / positive_or_one(xp.sum(weight))

    if not classes.fit_intercept:
        return normalised(classes.kept)
    return normalised(classes.kept & (classes.sign > 0)) + normalised(
        classes.kept & (classes.sign < 0)
    )


def examine(
    classes: Classes, plane: Hyperplane, alpha: Array, rtol: Array | None = None
) -> tuple[Primal, Dual]:
    """Return the bounds that a plane and any weights α ≥ 0 give.

    With an `rtol` both are taken for optimal, and the witness's last digits are chosen to meet it.
    """
    x, sign, kept, fit_intercept = classes
    (plane, witness), eps = xp.barrier((plane, as_witness(classes, alpha))), epsilon(x)
    centre = xp.zeros_like(plane.w)
    if fit_intercept:
        centre = _centre(x, witness)
    sums = exact_sums(design := Design(x, centre), plane.w, sign * witness)
    scores, errors = plane_scores(plane, centre, sums)

    lower = least(sign * scores - errors, kept) / norm(plane.w)
    lower = xp.where(xp.isnan(lower), -xp.inf, lower * (1 - _ROUNDING * eps * xp.sign(lower)))
    # A witness that weights an outlier has its centre far from the other rows.
    plain = _plain_margin(classes, plane)
    lower, separates = xp.fmax(lower, plain - _ROUNDING * eps * xp.abs(plain)), plain > 0
    if rtol is not None:
        # At the optimum the class means differ along w alone.
        target = plane.w / norm(plane.w) * lower * (1 + int(fit_intercept))
        limits = xp.zeros_like(witness), kept.astype(x.dtype)
        enough = xp.where(separates, xp.sqrt(rtol / 2) * norm(target), xp.inf)
        witness, sums = pursue(design, sign, witness, limits, sums, 0 * centre, target, enough)

    # Measured from the witness's own mean, neither a unit nor an unweighted outlier can help.
    spread = sums.spread
    both = xp.any(kept & (sign > 0)) & xp.any(kept & (sign < 0)) | (not fit_intercept)
    overlaps = both & xp.all((xp.abs(sums.rows) <= _AGREEMENT * eps * spread) & xp.isfinite(spread))
    # The weights balance only to rounding, so the rounding of their centre counts too.
    off_centre = 2 * int(fit_intercept) * dot_rounding(x, len(x)) * (xp.abs(centre) + spread)
    error = sums.rows_error + xp.abs(sums.total) * off_centre
    upper = norm(xp.abs(sums.rows) + error) * (1 + _ROUNDING * eps)
    upper = upper / 2 if fit_intercept else upper
    excess = xp.where(xp.abs(sums.rows) > eps * spread, sums.rows, 0)
    dual = Dual(witness, xp.where(both & (upper >= 0), upper, xp.inf), overlaps, excess)
    return Primal(plane, lower, separates), dual


def _centre(x: Array, witness: Array) -> Array:
    """Return the witness's mean. In a feature where its rows all but agree, return their value.

    A mean that is one digit off would give such a feature a spread that the rows don't have.
    """
    mean = xp.row_sum(witness / positive_or_one(xp.sum(witness)), x)
    heaviest = xp.row_sum(at_greatest(witness).astype(x.dtype), x)
    return xp.where(
        xp.abs(mean - heaviest) <= dot_rounding(x, len(x)) * xp.abs(mean), heaviest, mean
    )


def with_unit_margin(classes: Classes, plane: Hyperplane, rtol: Array | float) -> Hyperplane:
    """Return the plane with a least functional margin of 1 on x, if it separates."""
    m = classes.sign * (xp.products(plane.w, classes.x) + plane.b)
    lowest, rounding = positive_or_one(least(m, classes.kept)), 2 * epsilon(m) * xp.abs(plane.b)
    # Scaling rounds the plane anew, which far from the origin costs more than it mends.
    lowest = xp.where((rounding > rtol / 8) & (xp.abs(lowest - 1) < rounding + rtol / 2), 1, lowest)
    return Hyperplane(plane.w / lowest, plane.b / lowest)


def _plain_margin(classes: Classes, plane: Hyperplane) -> Array:
    """Return the margin less what rounding x, or a user's own product, could take from it."""
    plane, length = rescaled(plane)

    def step(lowest: Array, x: Array, sign: Array) -> tuple[Array, None]:
        m = sign * (matmul(x, plane.w) + plane.b)
        return xp.minimum(lowest, least(m - score_rounding(plane, x), sign != 0)), None

    sign = xp.where(classes.kept, classes.sign, 0)
    return xp.min(xp.sweep_rows(step, xp.full_like(length, xp.inf), classes.x, sign)[0]) / length


def tightest(first: tuple[Primal, Dual], second: tuple[Primal, Dual]) -> tuple[Primal, Dual]:
    """Return the better plane and the better witness. A proof beats a tighter bound."""
    (p, d), (q, e) = first, second
    primal = xp.select(xp.where(p.separates == q.separates, q.lower >= p.lower, q.separates), q, p)
    return primal, xp.select(
        xp.where(d.overlaps == e.overlaps, e.upper <= d.upper, e.overlaps), e, d
    )
