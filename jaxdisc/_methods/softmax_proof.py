"""The certificate of an iterate of a softmax.

The multipliers are exactly those of scores within η of the plane's, at costs that are right to
rounding. With Σᵢ αₖᵢ = 0 the gap is then ½‖w − v‖² + Σ costᵢ KL(qᵢ ‖ softmax(fᵢ)), and it bounds
½‖w − w*‖². As in `distance`, a bound on the gradient serves better under a strong penalty.
"""

from jax import Array

from jaxdisc._linalg.compensated import Sums, exact_sums, plane_scores
from jaxdisc._linalg.double_word import exact_sum
from jaxdisc._linalg.factor import inverse_root
from jaxdisc._methods.nonlinear_cg import Iterate
from jaxdisc._methods.task import Task
from jaxdisc._model.curve import SLOPE_ROUNDING
from jaxdisc._model.distance import LEVEL, Sensitivity
from jaxdisc._model.duality_gap import Certificate, relative_error, vanishes
from jaxdisc._model.softmax import Softmax
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, positive_or_one, two_sum, weighted_mean

# A score or a sum is off by mere rounding if it is off by under this many eps of its terms.
_ROUNDING = 32


def prove(
    task: Task, it: Iterate, sensitivity: Sensitivity, round_: Array
) -> tuple[Certificate, Iterate]:
    """Return the certificate, and the iterate with its sums and scores made exact."""
    data, original, problem, eps = task.data, task.original, task.problem, epsilon(it.u)
    dc, alpha, low = balanced(problem, it)
    w, alpha = xp.barrier((data.lift(it.u), alpha))
    sums = xp.per_class(
        lambda common, w, r: exact_sums(common[0], w, r, common[1]),
        (data.original, round_ > 0),
        w,
        alpha,
    )
    v = sums.rows + xp.per_class(lambda design, r: design.rmatvec(r), data.original, low)
    total = (sums.total + xp.sum(low, axis=1)) * int(task.fit_intercept)

    # The carried scores give the intercepts to more digits than c holds.
    c, kept = it.c, (task.cost > 0)[None]
    if task.fit_intercept:
        drift, weight = it.e - (sums.scores + c[:, None]), problem.curvature(it.e)
        c = c + xp.per_class(lambda _, *a: weighted_mean(*a), None, drift, weight)
    exact, e = xp.where(kept, sums.scores + c[:, None], 0), it.e + dc[:, None]
    miss = _miss(problem, alpha, e)
    eta = miss + xp.abs(exact - it.e) + sums.errors + eps * xp.abs(c)[:, None]

    mass = positive_or_one(xp.sum(xp.abs(alpha)))
    unbalanced = xp.sum(xp.abs(total)) / mass
    residual = norm((xp.abs(w - v) + sums.rows_error + 2 * unbalanced * sums.spread).ravel())
    mismatch, pull = _mismatch(problem, e, eta)
    rounded = xp.all(
        ~kept | (eta <= _ROUNDING * eps * (xp.max(sums.sizes + xp.abs(e), 0) + 1)[None])
    )
    by_gap = xp.sqrt(2 * xp.sum(mismatch)) * xp.where(rounded, sensitivity.response, 1)
    distance = residual + xp.fmin(by_gap, 4 * problem.total(pull * sums.lengths[0]))

    zero = _is_zero(original, alpha, sums)
    mean_scores = xp.per_class(lambda cost, f: weighted_mean(f, cost), task.cost, sums.scores)
    at_centre = c + dc + xp.where(zero & task.fit_intercept, mean_scores, 0)
    plane = original.plane(*xp.barrier((xp.where(zero, 0, w), at_centre)))
    scores, errors = xp.per_class(
        lambda centre, *a: plane_scores(a[0], centre, a[1]), data.original.offset, plane, sums
    )
    # The intercepts were shifted together, which no probability sees.
    scores = xp.where(kept, scores, 0)
    shift = xp.sum(xp.where(problem.present[:, None], scores - e, 0), 0) / xp.sum(
        problem.present.astype(e.dtype)
    )
    eta = miss + xp.abs(scores - shift[None] - e) + errors
    objective = exact_sum((plane.w * plane.w).ravel()) / 2 + exact_sum(
        xp.where(kept[0], task.cost * problem.losses(scores), 0)
    )
    rounding = problem.total(xp.abs(alpha) * errors) + 4 * SLOPE_ROUNDING * eps * objective
    residual = residual + xp.where(zero, norm(w.ravel()), 0)
    gap = residual * residual / 2 + xp.sum(_mismatch(problem, e, eta)[0]) + rounding
    gap = gap + unbalanced * problem.total(xp.abs(alpha * scores))
    sound = (unbalanced <= _ROUNDING * eps) & xp.all(problem.is_feasible(alpha)) & (gap >= 0)
    gap, distance = (xp.where(sound, a, xp.inf) for a in (gap, xp.where(zero, 0, distance)))
    error = relative_error(plane.w, distance, gap)
    return Certificate(plane, alpha, objective, rounding, gap, error, xp.int32(0)), it._replace(
        c=c + dc,
        e=exact + dc[:, None],
        alpha=alpha,
        low=low,
        v=data.project_near(v, it.u),
        imbalance=total,
        drift=xp.zeros_like(it.drift),
    )


def _is_zero(problem: Softmax, alpha: Array, sums: Sums) -> Array:
    """Return whether w* is 0 to rounding: whether the sums vanish at that plane's multipliers."""
    level = (xp.abs(sums.scores) <= epsilon(alpha) ** LEVEL) | (problem.cost == 0)[None]

    def at_zero() -> Array:
        mass = xp.where(problem.truth, problem.cost[None], 0)
        mass = xp.add(*xp.compensated_sum(mass.T, xp.zeros_like(mass.T)))
        mass = mass if problem.fit_intercept else xp.ones_like(mass)
        prior = xp.divide(mass, xp.sum(mass))
        change = problem.from_rivals(prior[:, None] * problem.cost[None]) - alpha
        return vanishes(sums._replace(rows=sums.rows + problem.sums(change)[0]))

    return xp.when(xp.all(level), at_zero, xp.array(False))


def balanced(problem: Softmax, it: Iterate) -> tuple[Array, Array, Array]:
    """Return a Newton step in the intercepts, and the multipliers it leads to, in two parts.

    They sum to 0 over the rows by that step, and over the classes by construction.
    """
    assert it.low is not None
    alpha, low = problem.conserved(it.alpha, it.low)
    if not problem.fit_intercept:
        return xp.zeros_like(it.c), alpha, low
    q = problem.probabilities(it.e)
    diagonal, others = xp.sum(problem.curvature(it.e), axis=1), ~xp.eye(len(q), dtype=bool)
    hessian = xp.where(others, -matmul(q * problem.cost[None], q.T), diagonal[None])
    # A shift of all the intercepts has no curvature, so it is given some.
    share = diagonal / positive_or_one(xp.sum(diagonal))
    root = inverse_root(hessian + diagonal[:, None] * share[None])
    total = xp.add(*xp.compensated_sum(alpha.T, low.T))
    dc = problem.centred(matmul(root, matmul(total, root)))
    change = problem.tangent(it.e)(xp.broadcast_to(dc[:, None], it.e.shape))
    return dc, *problem.conserved(*two_sum(alpha, low - change))


def _miss(problem: Softmax, alpha: Array, e: Array) -> Array:
    """Return how far each score must move for α to be its multiplier."""
    eps = 2 * SLOPE_ROUNDING * epsilon(e)
    miss = xp.abs(alpha - problem.multipliers(e)) - eps * xp.abs(alpha)
    weight = problem.probabilities(e) * problem.cost[None]
    tiny = xp.finfo(e.dtype).tiny * xp.maximum(problem.cost, 1)[None] / epsilon(e)
    return eps + epsilon(e) * xp.abs(e) + xp.where(miss > tiny, 2 * miss / weight, 0)


def _mismatch(problem: Softmax, e: Array, eta: Array) -> tuple[Array, Array]:
    """Bound each row's cost·KL, and the change in its multipliers, if its scores move by η."""
    # The KL is half a variance of the moves, which is at most their square against the top class.
    e, kept = problem.shifted(e), problem.cost > 0
    eta = xp.where(problem.present[:, None], eta, 0)
    top = (e == 0) & (xp.sum((e == 0).astype(e.dtype), axis=0) == 1)[None]
    move = xp.where(top, 0, eta + xp.sum(xp.where(top, eta, 0), axis=0)[None])
    q = xp.minimum(
        xp.divide(xp.exp(e + move), xp.maximum(xp.sum(xp.exp(e - move), axis=0), 1)[None]), 1
    )
    pull = xp.where(q > 0, q * move, 0)
    bounds = xp.sum(xp.where(q > 0, pull * move, 0), axis=0) / 2, xp.sum(pull, axis=0)
    mismatch, pull = (xp.where(kept, problem.cost * a, 0) for a in bounds)
    return mismatch, pull
