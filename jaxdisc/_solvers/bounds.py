"""The certificate of the largest margin: a plane's own margin below it, and a witness's above."""

from typing import NamedTuple

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, least, matmul, positive_or_one
from jaxdisc._solvers import rounding
from jaxdisc._solvers.certificate import (
    Anchor,
    Assessment,
    Candidate,
    anchored,
    excused,
    length,
    upper_length,
    with_scores_of,
)
from jaxdisc._solvers.design import Sums
from jaxdisc._solvers.problem import Binary, margins
from jaxdisc._solvers.rounding import Goal, Rounded
from jaxdisc._solvers.witness import Dual, as_witness


class Primal(NamedTuple):
    """A plane as it is returned, its margin, and whether it separates by more than rounding."""

    w: Array
    b: Array
    lower: Array
    separates: Array


class Bounds(NamedTuple):
    primal: Primal
    dual: Dual
    anchor: Anchor | None


def blank(problem: Binary, goal: Goal, dual: Dual) -> Bounds:
    """Return a witness with no plane, which any plane beats."""
    w, no = xp.zeros_like(goal.centre), xp.bool_(False)
    anchor = Anchor(xp.zeros_like(problem.cost), no) if goal.wants_e else None
    return Bounds(Primal(w, w[0], w[0] - xp.inf, no), dual, anchor)


def of_plane(problem: Binary, goal: Goal, theta: Array) -> Primal:
    """Round a plane and measure it, in one pass over x."""
    plane = rounding.rounded(problem, goal, theta)
    sums = problem.design.sums(plane.theta, xp.zeros_like(problem.cost), sized=True)
    return _measured(problem, goal, plane, sums)


def certify(problem: Binary, goal: Goal, candidate: Candidate) -> Assessment:
    """Return the bounds that a solution of the hinge gives, if none of its rows is on its bound."""
    (e, alpha, _), exact = candidate.point, candidate.exact
    lowest = 1 + least(e, problem.cost > 0)
    if candidate.near is not None:  # An exact e is 0 on the support points, whatever the rounding.
        rows = candidate.near[0]
        measured = least(margins(rows, candidate.theta), rows.cost > 0)
        lowest = xp.where(exact, measured, lowest)
    lowest = positive_or_one(lowest)
    theta, classes = xp.divide(candidate.theta, lowest), 1 + problem.fit_intercept
    plane = _rounded(problem, goal, theta, candidate.near)
    witness = as_witness(alpha, problem.sign, problem.fit_intercept)
    sums = problem.design.sums(plane.theta, problem.sign * witness / classes, sized=True)
    primal = _measured(problem, goal, plane, sums)

    # At the optimum Σ witness · y z is w / ‖w‖², and it may miss that by its own rounding.
    normal = theta / positive_or_one(length(theta[:-1]))
    missed = excused(sums.total - normal / positive_or_one(length(theta[:-1])), sums)
    upper = upper_length((sums.total - missed)[:-1]) + xp.sum(xp.abs(missed * normal))
    dual = Dual(witness, xp.where(upper >= 0, upper, xp.inf), xp.bool_(False))

    met = primal.separates & (primal.lower >= (1 - goal.rtol + 2 * goal.eps) * dual.upper)
    own = with_scores_of(problem, candidate.theta, plane._replace(scale=plane.scale / lowest), sums)
    anchor = None
    if goal.wants_e:
        exact = exact & (candidate.distance(own) < xp.inf)
        anchor = anchored(goal, e, problem.excess(sums.scores), exact)
    return Assessment(Bounds(primal, dual, anchor), met, own)


def wider(first: Primal, second: Primal) -> Primal:
    """Return the better plane. One that separates beats a greater margin."""
    same = first.separates == second.separates
    return xp.select(xp.where(same, second.lower >= first.lower, second.separates), second, first)


def _rounded(
    problem: Binary, goal: Goal, theta: Array, near: tuple[Binary, Array] | None
) -> Rounded:
    if near is None:
        return rounding.rounded(problem, goal, theta)
    rows = near[0]

    def harm(rounded: Array) -> Array:
        lowest = least(margins(rows, rounded), rows.cost > 0)
        kept = xp.divide(lowest * upper_length(theta[:-1]), upper_length(rounded[:-1]))
        return (1 - kept) / (goal.rtol / 2)

    def midway(theta: Array) -> Array:
        m = margins(rows, theta)
        shift = (least(m, rows.sign < 0) - least(m, rows.sign > 0)) / 2
        return xp.concatenate([theta[:-1], theta[-1:] + shift])

    return rounding.best_rounded(
        problem, goal, theta, 1.0, harm, midway if problem.fit_intercept else None
    )


def _measured(problem: Binary, goal: Goal, plane: Rounded, sums: Sums) -> Primal:
    m, kept, d = problem.signed(sums.scores), problem.cost > 0, len(plane.w)
    offset = matmul(xp.abs(plane.w), xp.abs(goal.centre))
    # `located` takes the offset in two words if the result has all the digits that we have.
    error = dot_rounding(m, d) * (sums.abs_scores + (m.dtype != goal.dtype) * offset)
    lower = xp.divide(least(m - error, kept), length(plane.w))
    lower = xp.where(xp.isfinite(lower), lower - 2 * goal.eps * xp.abs(lower), -xp.inf)
    # This is what rounding x, or the user's own product in the result's dtype, could take away.
    terms = sums.abs_scores + offset + xp.abs(plane.b)
    if goal.fold is not None:  # That bound is loose for rows that are nearer to 0 than the centre.
        given = xp.concatenate([plane.w, plane.b])
        terms = goal.fold.x.sums(given, xp.zeros_like(m), sized=True).abs_scores
    own = dot_rounding(xp.zeros((), goal.dtype), d) * terms
    return Primal(plane.w, plane.b[0], lower, (least(m - own, kept) > 0) & (lower > 0))
