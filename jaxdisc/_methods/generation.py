"""Constraint generation: solve on a few rows, add rows that the plane violates, and repeat.

About d + 1 rows fix the plane of largest margin, and d + 2 prove an overlap. A witness on some rows
is one for all, so only the plane has to meet the others, in one product with x a round.

Each round keeps half of the set, and draws the rest from the rows that the plane violates. Only
the nearest rows get exact sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.sampling import lots
from jaxdisc._methods.stall import Stall
from jaxdisc._model.margin_bounds import (
    Classes,
    Finding,
    Primal,
    divided,
    examine_nearest,
    tightest,
)
from jaxdisc._model.scores import score_rounding
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import at_greatest, epsilon, least, positive_or_one, weighted_mean
from jaxdisc._runtime.shards import greatest, put, shards, take

# A working set has this many rows a column, or so many. Fewer would take more rounds.
_ROWS_PER_COLUMN, _FEWEST = 12, 256
# It pays once x holds this many such sets, and a product with x costs this part of a Hessian.
_FEWEST_SETS, _HESSIAN_PART = 8, 24
# The method has stalled after this many rounds without progress. One that ends with a proof has
# met rounding, and counts as several.
_IDLE_ROUNDS, _PROOF_ROUNDS = 8, 4
# A round gains if it cuts the number of violators by this share, or `upper` by so many eps.
_COUNT_GAIN, _UPPER_GAIN = 0.05, 16
# The other rows may take this share of the tolerance from the working set's margin.
_SLACK = 0.25

#: Solves on some rows, given a plane to start from, the steps so far and whether it is active.
Solver = Callable[[Classes, Hyperplane, Array, Array], Finding]


class _Round(NamedTuple):
    """The best finding on all rows, the last plane, and each row's claim to the working set."""

    found: Finding
    plane: Hyperplane
    priority: Array
    stall: Stall
    going: Array


def rows_per_shard(size: Size) -> int | None:
    """Return how many rows each shard gives the working set, or None if it would save nothing.

    One shard may hold all the rows that matter, so each gives a whole set.
    """
    count = shards(size.n)
    rows = count * -(-max(_ROWS_PER_COLUMN * size.d, _FEWEST) // count)
    total = count * rows
    pays = size.n >= _FEWEST_SETS * total and _HESSIAN_PART * size.stored >= rows * size.d**2
    return rows if pays and size.factored else None


def generate(
    classes: Classes,
    solve: Solver,
    found: Finding,
    start: Hyperplane,
    rtol: Array | None,
    max_steps: Array,
    active: Array,
) -> Finding:
    """Improve a finding until it has a verdict, or with an `rtol` until no row is violated.

    The first working set holds the rows of least margin for the plane `start`, or any if w is 0.
    """
    size, n = rows_per_shard(Size.of(classes.x)), len(classes.x)
    assert size is not None
    # Copies of a few rows could fill every place, so the violators draw lots.
    luck, eps = 1 / lots(n, xp.int32(0), start.w.dtype), epsilon(start.w)

    def next_round(loop: _Round) -> _Round:
        found, plane, priority, stall, going = loop
        places = greatest(priority, size)
        few = _without_copies(classes.at(places), len(places))
        inner = _dealt(solve, 1 if rtol is None else len(places), few, plane, found.steps, going)
        plane, witness = inner.primal.plane, inner.dual.witness

        margins = classes.margins(plane)
        inside = take(places, margins)
        level, lowest = least(inside, few.kept), xp.min(margins)
        rounding = weighted_mean(score_rounding(plane, few.x), witness)
        violators = xp.sum(
            (margins < level - (0 if rtol is None else rounding)).astype(level.dtype)
        )
        now = xp.stack([violators, inner.dual.upper])
        improved = stall.improves(now, xp.array([_COUNT_GAIN, _UPPER_GAIN * eps], now.dtype))

        hopeful = (violators == 0) | inner.dual.overlaps | ((lowest > 0) & (rtol is None))
        stall = stall.after(now, improved, xp.where(hopeful, _PROOF_ROUNDS, xp.int32(1)))
        spent = (inner.steps >= max_steps) | (stall.idle >= _IDLE_ROUNDS)

        def prove() -> tuple[Primal, Array]:
            unit = xp.where(lowest < level, positive_or_one(lowest), 1)
            return examine_nearest(classes, divided(plane, unit, eps**0.5), size)

        primal, margins = xp.when(going & (hopeful | spent), prove, (found.primal, margins))
        if rtol is None:
            settled = xp.where(inner.primal.separates, primal.separates, hopeful)
        else:
            slack = xp.minimum(rounding, _SLACK * rtol)
            settled = hopeful & (primal.lower >= (1 - slack) * inner.primal.lower)

        zeros = xp.zeros_like(margins)
        dual = inner.dual._replace(witness=put(places, zeros, witness))
        support = inner.support and inner.support._replace(
            alpha=put(places, zeros, inner.support.alpha), exact=inner.support.exact & settled
        )
        found = Finding(*tightest(found[:2], (primal, dual)), inner.steps, support)

        # Half of the rows stay: those of the witness, and then the nearest.
        order = xp.where(few.kept, inside - witness, xp.inf).reshape(places.shape)
        staying = xp.argsort(order, axis=1)[:, : size // 2]
        stays = few.kept & put(staying, xp.zeros_like(few.kept), xp.ones(staying.size, bool))
        priority = xp.maximum((level - margins) * luck, level - margins)
        priority = put(places, priority, xp.where(stays, xp.inf, take(places, priority)))
        return _Round(found, plane, priority, stall, going & ~(settled | spent | dual.overlaps))

    stall = Stall.fresh(xp.zeros(2, start.w.dtype))
    first = _Round(found, start, _first_priority(classes, start, luck), stall, active)
    return xp.while_loop(lambda loop: loop.going, next_round, first).found


def _first_priority(classes: Classes, plane: Hyperplane, luck: Array) -> Array:
    """Favour the rows of least margin, or draw as many of each class. Neither is left out."""
    members = [classes.kept & (classes.sign > 0), classes.kept & (classes.sign < 0)]
    counts = [positive_or_one(xp.sum(member.astype(luck.dtype))) for member in members]
    drawn = luck * sum(
        member.astype(luck.dtype) / count for member, count in zip(members, counts, strict=True)
    )
    priority = xp.when(xp.any(plane.w != 0), lambda: -classes.margins(plane), drawn)
    first = [at_greatest(xp.where(member, priority, -xp.inf)) for member in members]
    return xp.where(classes.kept, xp.where(first[0] | first[1], xp.inf, priority), -xp.inf)


def _dealt(solve: Solver, count: int, few: Classes, *state: Any) -> Finding:
    """Solve with the rows dealt out among the shards, on each of which the hinge draws equally."""

    def dealt(a: Array, way: int = 1) -> Array:
        # The compiler would gather the shards for a transpose, but passes each part on for a roll.
        parts = a.reshape(count, -1, count, *a.shape[1:])
        moved = [xp.roll(parts[:, :, k], way * k, axis=0) for k in range(count)]
        return xp.stack(moved, axis=2).reshape(a.shape)

    x, sign, kept = (dealt(a) for a in few[:3])
    found = solve(Classes(x, sign, kept, few.fit_intercept), *state)
    support = found.support and found.support._replace(alpha=dealt(found.support.alpha, -1))
    dual = found.dual._replace(witness=dealt(found.dual.witness, -1))
    return found._replace(dual=dual, support=support)


def _without_copies(classes: Classes, count: int) -> Classes:
    """Remove each row that repeats another of its shard, label and all."""
    x, sign, kept, _ = classes
    mixture = lots(x.shape[1], xp.int32(0), x.dtype)

    def copies(x: Array, sign: Array, kept: Array) -> Array:
        order = xp.argsort(xp.where(kept, sign * xp.sum(x * mixture[None], axis=1), xp.inf))
        x, sign, kept = (xp.take(a, order) for a in (x, sign, kept))
        same = xp.all(x[1:] == x[:-1], axis=1) & (sign[1:] == sign[:-1]) & kept[:-1]
        return xp.put(xp.zeros_like(kept), order[1:], same)

    repeats = xp.vmap(copies)(*(a.reshape(count, -1, *a.shape[1:]) for a in (x, sign, kept)))
    return classes._replace(kept=kept & ~repeats.ravel())
