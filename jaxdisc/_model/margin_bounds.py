"""What a plane and a witness prove about the largest margin, on the caller's own rows."""

import functools
from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.compensated import Sums, exact_sums, plane_scores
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
    norm,
    positive_or_one,
    ranked,
)
from jaxdisc._runtime.shards import greatest, put, take
from jaxdisc._runtime.sparse import Sparse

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

    def at(self, places: Array) -> "Classes":
        """Return the problem of some rows, which are dense."""
        x, sign, kept = (take(places, a) for a in self[:3])
        return Classes(x, sign, kept, self.fit_intercept)

    def margins(self, plane: Hyperplane) -> Array:
        """Return the functional margins in plain arithmetic: inf if removed, and -inf for NaN."""
        return ranked(self.sign * (xp.products(plane.w, self.x) + plane.b), self.kept)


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


class Support(NamedTuple):
    """The optimum's multipliers, and whether they mark its support points to rounding."""

    alpha: Array
    exact: Array


class Finding(NamedTuple):
    """The best plane and witness so far, the steps taken, and the support once that is sought."""

    primal: Primal
    dual: Dual
    steps: Array
    support: Support | None = None

    @classmethod
    def blank(cls, classes: Classes, steps: Array) -> "Finding":
        """Return a finding that any other beats."""
        w, no = xp.zeros(classes.x.shape[1], classes.x.dtype), xp.array(False)
        primal = Primal(Hyperplane(w, w[0]), w[0] - xp.inf, no)
        return cls(primal, Dual(xp.zeros_like(classes.sign), w[0] + xp.inf, no, w), steps)

    def unsupported(self) -> "Finding":
        """Return the finding with a support that marks no row."""
        return self._replace(support=Support(xp.zeros_like(self.dual.witness), xp.array(False)))

    @property
    def decided(self) -> Array:
        return self.primal.separates | self.dual.overlaps


def as_witness(classes: Classes, alpha: Array) -> Array:
    """Scale weights to sum to 1 in each class, or in all if there is no intercept."""

    def normalised(member: Array) -> Array:
        weight = xp.where(member, alpha, 0)
        total = xp.sum(weight)
        weight = xp.where((total > 0) & xp.isfinite(total), weight, member.astype(alpha.dtype))
        return xp.divide(weight, positive_or_one(xp.sum(weight)))

    if not classes.fit_intercept:
        return normalised(classes.kept)
    positive = classes.sign > 0
    return normalised(classes.kept & positive) + normalised(classes.kept & ~positive)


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
    lower = _exact_margin(classes, plane, centre, sums)
    # A witness that weights an outlier has its centre far from the other rows.
    plain = _least_of(_sure_margins(classes, plane), plane)
    lower, separates = xp.fmax(lower, plain), plain > 0
    if rtol is not None:
        # At the optimum the class means differ along w alone.
        target = xp.divide(plane.w, norm(plane.w)) * lower * (1 + int(fit_intercept))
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


def examine_nearest(classes: Classes, plane: Hyperplane, size: int) -> tuple[Primal, Array]:
    """Return the bound that a plane gives, and the least that each functional margin can be.

    Only the `size` nearest rows of each shard get exact sums, unless rounding leaves more in doubt.
    """
    plane = xp.barrier(plane)
    sure = _sure_margins(classes, plane)
    places = greatest(-sure, size)
    near, nearest = classes.at(places), at_greatest(-take(places, sure))
    centre = xp.row_sum(nearest.astype(sure.dtype) * int(classes.fit_intercept), near.x)

    def exact(classes: Classes) -> Array:
        sums = exact_sums(Design(classes.x, centre), plane.w, xp.zeros_like(classes.sign))
        return _exact_margin(classes, plane, centre, sums)

    lower = exact(near)
    others = _least_of(put(places, sure, xp.full(places.size, xp.inf, sure.dtype)), plane)
    lower = xp.when(~(others >= lower), lambda: exact(classes), lower)
    lower = xp.fmax(lower, _least_of(sure, plane))
    unit = xp.divide(norm(plane.w), rescaled(plane)[1])
    return Primal(plane, lower, xp.min(sure) > 0), sure * unit


def _centre(x: Array, witness: Array) -> Array:
    """Return the witness's mean. In a feature where its rows all but agree, return their value.

    A mean that is one digit off would give such a feature a spread that the rows don't have.
    """
    mean = xp.row_sum(xp.divide(witness, positive_or_one(xp.sum(witness))), x)
    heaviest = xp.row_sum(at_greatest(witness).astype(x.dtype), x)
    return xp.where(
        xp.abs(mean - heaviest) <= dot_rounding(x, len(x)) * xp.abs(mean), heaviest, mean
    )


def with_unit_margin(classes: Classes, plane: Hyperplane, rtol: Array | float) -> Hyperplane:
    """Return the plane with a least functional margin of 1 on x, if it separates."""
    return divided(plane, positive_or_one(xp.min(classes.margins(plane))), rtol)


def divided(plane: Hyperplane, lowest: Array, rtol: Array | float) -> Hyperplane:
    """Return the plane divided by its least functional margin, unless that is as good as 1."""
    rounding = 2 * epsilon(lowest) * xp.abs(plane.b)
    # Scaling rounds the plane anew, which far from the origin costs more than it mends.
    lowest = xp.where((rounding > rtol / 8) & (xp.abs(lowest - 1) < rounding + rtol / 2), 1, lowest)
    return Hyperplane(xp.divide(plane.w, lowest), xp.divide(plane.b, lowest))


def _exact_margin(classes: Classes, plane: Hyperplane, centre: Array, sums: Sums) -> Array:
    """Return a plane's margin, rounded down, from its exact sums about a centre."""
    scores, errors = plane_scores(plane, centre, sums)
    lower = xp.divide(least(classes.sign * scores - errors, classes.kept), norm(plane.w))
    return xp.where(xp.isnan(lower), -xp.inf, _rounded_down(lower))


def _rounded_down(a: Array) -> Array:
    return a * (1 - _ROUNDING * epsilon(a) * xp.sign(a))


def _sure_margins(classes: Classes, plane: Hyperplane) -> Array:
    """Return the margins less what rounding x, or a user's own product, could take from them.

    They are those of the `rescaled` plane, which keeps them in range.
    """
    plane = rescaled(plane)[0]

    def step(_: None, x: Array, sign: Array) -> tuple[None, Array]:
        return None, sign * (xp.products(plane.w, x) + plane.b) - score_rounding(plane, x)

    sweep = step if isinstance(classes.x, Sparse) else functools.partial(xp.sweep_rows, step)
    return ranked(sweep(None, classes.x, classes.sign)[1], classes.kept)


def _least_of(sure: Array, plane: Hyperplane) -> Array:
    """Return the least of a plane's `_sure_margins` as a distance, rounded down."""
    return _rounded_down(xp.divide(xp.min(sure), rescaled(plane)[1]))


def tightest(first: tuple[Primal, Dual], second: tuple[Primal, Dual]) -> tuple[Primal, Dual]:
    """Return the better plane and the better witness. A proof beats a tighter bound."""
    (p, d), (q, e) = first, second
    wider = xp.where(p.separates == q.separates, q.lower >= p.lower, q.separates)
    nearer = xp.where(d.overlaps == e.overlaps, e.upper <= d.upper, e.overlaps)
    return xp.select(wider, q, p), xp.select(nearer, e, d)
