"""What weights on the rows prove: a bound on the margin, and perhaps that the classes overlap."""

import functools
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import at_greatest, epsilon, positive_or_one
from jaxdisc._runtime.sparse import Sparse, kept_rows
from jaxdisc._solvers.certificate import length
from jaxdisc._solvers.design import about, centred

# Class means agree to rounding if they differ by this many of x's eps of the weighted rows' spread.
_AGREEMENT = 16
# They are far apart if they differ by this share of it.
_APART = 0.1
# The difference of the means is itself right to this many eps of its terms.
_ULPS = 4


class Dual(NamedTuple):
    """A witness, the bound that it gives, and whether its class means agree to rounding."""

    witness: Array
    upper: Array
    overlaps: Array


def as_witness(alpha: Array, sign: Array, fit_intercept: bool) -> Array:
    """Scale weights to sum to 1 in each class, or in all. A class that has none gets equal ones."""
    members = xp.stack([sign > 0, sign < 0] if fit_intercept else [sign != 0])
    weight = xp.where(members, alpha, 0)
    total = xp.sum(weight, axis=1)[:, None]
    weight = xp.where((total > 0) & (total < xp.inf), weight, members.astype(alpha.dtype))
    return xp.sum(xp.divide(weight, positive_or_one(xp.sum(weight, axis=1))[:, None]), axis=0)


def weighed(
    x: Any, sign: Array, alpha: Array, fit_intercept: bool, x_eps: float
) -> tuple[Dual, Array, Array]:
    """Return what any weights α ≥ 0 prove, the difference of their class means, and distances.

    A row's distance is Σ |xⱼ − meanⱼ| / spreadⱼ over the features whose means are far apart.

    Each feature is measured against the spread of the weighted rows about their own mean, so that
    neither a unit nor an unweighted outlier can fake an overlap.
    """
    witness, classes = as_witness(alpha, sign, fit_intercept), 1 + fit_intercept
    sums = _sparse_sums if isinstance(x, Sparse) else _dense_sums
    difference, terms, spread, sizes = sums(x, sign, witness, fit_intercept)
    whole = xp.sum(witness) > classes - 0.5
    overlaps = whole & xp.all(
        (xp.abs(difference) <= _AGREEMENT * x_eps * spread) & (spread < xp.inf)
    )
    upper = length(xp.abs(difference) + _ULPS * epsilon(terms) * terms) / classes
    dual = Dual(witness, xp.where(whole & (upper >= 0), upper, xp.inf), overlaps)
    return dual, difference, sizes(xp.where(xp.abs(difference) > _APART * spread, 1 / spread, 0))


def _dense_sums(x: Array, sign: Array, witness: Array, fit_intercept: bool) -> tuple[Any, ...]:
    """Return the means' difference, its terms' size, the spread, and w ↦ |x − mean| w."""
    mean = xp.zeros(x.shape[1], witness.dtype)
    if fit_intercept:
        # Measured from one of the rows, a feature in which they all agree has exactly no spread.
        row = about(x, mean, 0.0).rmatvec(at_greatest(witness).astype(mean.dtype))[:-1]
        mean = row + about(x, row, 0.0).rmatvec(witness / 2)[:-1]
    design, zero = about(x, mean, 0.0), xp.zeros(len(mean) + 1, mean.dtype)
    sums = design.sums(zero, sign * witness, sized=True)

    def sizes(w: Array) -> Array:
        return design.sums(xp.concatenate([w, zero[-1:]]), witness, sized=True).abs_scores

    return sums.total[:-1], sums.abs_total[:-1], sums.abs_total[:-1], sizes


def _sparse_sums(x: Sparse, sign: Array, witness: Array, fit_intercept: bool) -> tuple[Any, ...]:
    """Return the same. Only the columns that every weighted row stores can be centred first."""
    z = centred(kept_rows(x, witness > 0), witness > 0, fit_intercept, witness.dtype)[0].x
    difference, terms = xp.row_sum(sign * witness, z), xp.row_sum(witness, abs(z))
    sizes = functools.partial(xp.products, x=abs(z))
    if not fit_intercept:
        return difference, terms, terms, sizes
    mean, stored = xp.row_sum(witness / 2, z), (z.values != 0).astype(z.dtype)
    deviations = z.with_values(stored * xp.abs(z.values - xp.take(mean, z.columns)))
    absent = xp.maximum(2 - xp.row_sum(witness, z.with_values(stored)), 0)
    return difference, terms, xp.row_sum(witness, deviations) + absent * xp.abs(mean), sizes
