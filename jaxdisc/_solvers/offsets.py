"""An offset in each row's score. It moves that row's kink, and the best intercept for w = 0."""

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, weighted_mean
from jaxdisc._solvers.line_search import line_search
from jaxdisc._solvers.problem import BALANCED, Binary

# The best intercept takes at most so many line searches.
_SEARCHES = 20


def offset_by(problem: Binary, offset: Array) -> Binary:
    """Return the problem with that offset, and with the best intercept as its `base`."""
    problem = problem._replace(kink=problem.kink - problem.sign * offset)
    if not problem.fit_intercept:
        return problem
    cost, sign, kink = xp.stop_gradient((problem.cost, problem.sign, problem.kink))
    fixed = problem._replace(cost=cost, sign=sign, kink=kink)
    first = fixed.best_intercept() - weighted_mean(xp.stop_gradient(offset), fixed.cost)

    def search(state: tuple[Array, Array]) -> tuple[Array, Array]:
        c, left = state
        point = fixed.at(fixed.excess(c))
        net, total = xp.vdot(point.alpha, fixed.sign), xp.sum(xp.abs(point.alpha))
        way = xp.where(abs(net) > BALANCED * epsilon(net) * total, xp.sign(net), 0)
        found = line_search(fixed, point, way * fixed.sign, -way * net, 0 * c, total, way == 0)
        new = c + way * found.t
        return new, xp.where(new == c, 0, left - 1)

    base = xp.while_loop(lambda state: state[1] > 0, search, (first, xp.int32(_SEARCHES)))[0]
    base = xp.where(xp.isfinite(base), base, 0)
    return problem._replace(kink=problem.kink - problem.sign * base, base=base)
