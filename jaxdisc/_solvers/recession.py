"""Directions of recession, along which some margin rises and none falls.

A guess becomes one if the margins that fall along it are held at 0, by projecting it on their null
space, until no other falls. The design is white under the rows' weights, so a direction and its
weighted margins are about equally long.
"""

from typing import NamedTuple

from jax import Array

from jaxdisc._linalg.conjugate_gradients import conjugate_gradients
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, positive_or_one
from jaxdisc._solvers.certificate import length, upper_length
from jaxdisc._solvers.problem import Problem, margins, pull

# A margin is 0 if it is under this power of eps of its terms.
_ZERO = 0.75
# A guess is projected at most this often, each time in at most so many steps.
_PROJECTIONS, _STEPS = 16, 200
# It has vanished once it is down to this share.
_VANISHED = 1e-3


class _Margins(NamedTuple):
    """The map from a flat direction to its margins, each times the `root` of its row's weight."""

    problem: Problem
    root: Array

    def of(self, v: Array) -> Array:
        theta = v.reshape(*self.problem.planes, -1)
        return self.root * self.problem.leads(margins(self.problem, theta))

    def adjoint(self, lead: Array) -> Array:
        return pull(self.problem, self.problem.from_rivals(self.root * lead)).ravel()

    def holding(self, held: Array, v: Array) -> Array:
        """Return the nearest direction to v along which the `held` margins are 0."""

        def normal(v: Array) -> Array:
            return self.adjoint(held * self.of(v))

        return v - conjugate_gradients(
            normal, lambda r: (r, xp.vdot(r, r)), normal(v), _STEPS, checked=False
        )


class _Search(NamedTuple):
    direction: Array
    held: Array
    found: Array
    turns: Array


def examine(
    problem: Problem, weight: Array, theta: Array, step: Array, settled: Array
) -> tuple[Array, Array]:
    """Return whether no recession can leave the `settled` margins at 0, and whether one is found.

    Three guesses are tried: θ, for complete separation; the Newton step, for quasi-complete; and
    the sum of the unsettled rows, for a far row whose multiplier has underflowed.
    """
    rows = _Margins(problem, xp.sqrt(weight))
    has_rival = problem.leads(problem.from_rivals(xp.ones(settled.shape, weight.dtype))) > 0
    # Along a unit recession the margins sum to at least 1, so this would be at least that long.
    loose = rows.holding(settled, rows.adjoint(has_rival & ~settled))
    guesses = xp.stack([theta.ravel(), step.ravel(), loose])

    def tried(k: Array, found: Array) -> Array:
        return _recedes(rows, xp.take(guesses, k[None])[0], settled & (k > 0), found)

    found = xp.fori_loop(xp.int32(0), xp.int32(len(guesses)), tried, xp.bool_(False))
    return upper_length(loose) < 0.5, found


def _recedes(rows: _Margins, guess: Array, held: Array, found: Array) -> Array:
    """Return whether a guess leads to a recession, or one was already `found`."""

    def projected(search: _Search) -> _Search:
        held = search.held | (rows.of(search.direction) < 0)
        direction = rows.holding(held, search.direction)
        lead = rows.of(direction)
        # The direction's own length would count what moves all the scores of a softmax alike.
        size = length(lead)
        found = (size > _VANISHED) & xp.all(lead >= -(epsilon(size) ** _ZERO) * size)
        return _Search(direction, held, found, search.turns + 1)

    def going(search: _Search) -> Array:
        left = length(search.direction) > _VANISHED
        return ~search.found & left & (search.turns < _PROJECTIONS)

    first = _Search(guess / positive_or_one(length(guess)), held, found, xp.int32(0))
    return xp.while_loop(going, projected, first).found
