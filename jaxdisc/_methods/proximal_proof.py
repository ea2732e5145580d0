"""The certificate of an iterate under an elastic net, for one plane or for a softmax.

With v = Σαyx over centred rows and f̄ the score at their mean, P − D is the Fenchel–Young gap of the
loss, plus that of the penalty, less f̄ Σαy. Without an L2 part, α must be scaled until ‖v‖∞ ≤ 1.

With one, P is strongly convex, so `‖w − w*‖ ≤ ‖r‖ / (1 − ρ)` for any subgradient r at w. Where
features are large, rounding alone keeps that bound too wide. The part of r that is only rounding is
then left to an estimate, as all of r is at ρ = 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.compensated import Sums, exact_sums, plane_scores
from jaxdisc._linalg.double_word import exact_sum
from jaxdisc._methods import nonlinear_cg, softmax_proof
from jaxdisc._methods.proximal_newton import ProximalIterate, with_margins
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate, balanced, fenchel_young, relative_error
from jaxdisc._model.elastic_net import ElasticNet, soft_threshold
from jaxdisc._model.pursuit import pursue
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, positive_or_one

# Sums of many terms are right to this many eps, and a score under this many moves no multiplier.
_ROUNDING, _NEGLIGIBLE = 4, 32
# Independent roundings add up to at most about this many times their root mean square.
_DEVIATIONS = 2
# Each round keeps v this many times farther from the L1 weight.
_WIDER = 2.0


class Proof(NamedTuple):
    """A certificate, and what may improve on it.

    Attributes:
        it: The iterate, with its sums and margins made exact.
        remainder: The part of `‖w − w*‖` that must be added to an estimate of the rest.
        noise: How far rounding α is likely to move each entry of v.
    """

    certificate: Certificate
    it: ProximalIterate
    remainder: Array
    noise: Array


def aimed(task: Task, noise: Array, round_: Array) -> ElasticNet:
    """Return the penalty for the steps to aim at.

    Rounding α must not carry v past the L1 weight, so large features get a lower one. Their
    coefficients are small, so that costs the gap next to nothing.
    """
    penalty = ElasticNet.of(task.l1_ratio)
    margin = noise * _WIDER ** round_.astype(noise.dtype) * int(task.rounded_dual)
    return penalty._replace(l1=penalty.l1 - xp.clip(margin - _clearance(task), 0, penalty.l1 / 2))


def strays(
    penalty: ElasticNet, it: ProximalIterate, rtol: Array, allowance: Array | float = 0.0
) -> Array:
    """Count the coefficients that are not 0, though their |v| is clearly below the L1 weight."""
    low = xp.abs(it.v) + allowance < penalty.l1 * (1 - xp.sqrt(rtol))
    return xp.sum(low & (it.u != 0), dtype=xp.int32)


def prove(task: Task, it: ProximalIterate, noise: Array, round_: Array) -> Proof:
    """Return the proof of an iterate, from one pass of exact sums over the caller's rows."""
    problem, penalty, eps = task.original, ElasticNet.of(task.l1_ratio), epsilon(it.u)
    (dc, alpha), aim = _balanced(task, it), aimed(task, noise, round_)
    v, c = it.v + problem.sums(alpha - it.alpha)[0], it.c + dc
    v = v + xp.clip(aim.residual(it.u, v), -2 * noise, 2 * noise)
    alpha = alpha * penalty.dual_scale(it.u, v, _clearance(task), xp.sum(xp.abs(alpha)))
    w, alpha = xp.barrier((it.u, alpha))
    sums = _each_plane(
        lambda common, w, r: exact_sums(common[0], w, r, common[1]),
        (problem.design, round_ > 0),
        w,
        problem.signed(alpha),
    )
    sums = sums._replace(total=sums.total * int(task.fit_intercept))

    e = _margins(task, sums.scores + c[..., None]) - problem.kink
    exact = it._replace(c=c, alpha=alpha, v=problem.centred(sums.rows), imbalance=sums.total)
    exact = with_margins(problem, exact._replace(drift=xp.zeros_like(it.drift)), e)
    rounding = _Rounding.of(task, exact, sums)
    level = xp.all(_kept(task, sums.sizes) <= _NEGLIGIBLE * eps * (1 + xp.max(xp.abs(c))))
    stationary = _residual(penalty, 0 * w, exact.v, rounding.unbalanced) <= rounding.worst
    zero = level & xp.all(stationary & xp.isfinite(rounding.worst))
    if problem.is_rounded_hinge and task.loss.dual_limit < xp.inf:
        c = c + hinges.midpoint_shift(problem, alpha, e, task.loss.softness)
    plane = problem.plane(*xp.barrier((xp.where(zero, 0, w), c)))
    found = _certify(task, plane, alpha, sums, aim, rounding.worst)

    def over_l2(a: Array, otherwise: float) -> Array:
        return xp.where(penalty.l2 > 0, a / penalty.l2, otherwise)

    r = _residual(penalty, w, exact.v, rounding.unbalanced + rounding.worst)
    distance = xp.where(zero, 0, over_l2(norm(r.ravel()), xp.inf))
    found = found._replace(
        error=relative_error(plane.w, distance, over_l2(found.gap, xp.inf)),
        violations=xp.where(zero, 0, strays(penalty, exact, task.rtol, 2 * rounding.worst)),
    )
    # That residual holds the rounding of v, the allowance for it, and as much again from the steps.
    remainder = over_l2(norm(soft_threshold(r, 3 * rounding.worst).ravel()), 0)
    return Proof(found, exact, remainder, rounding.likely)


class _Rounding(NamedTuple):
    """How far each entry of v may be from that of the exact multipliers at the best intercept.

    Attributes:
        worst: If the roundings of w and of α all add up.
        likely: If those of α are independent.
        unbalanced: Through the intercept, which would change α by its imbalance in all.
    """

    worst: Array
    likely: Array
    unbalanced: Array

    @classmethod
    def of(cls, task: Task, it: ProximalIterate, sums: Sums) -> "_Rounding":
        problem, eps = task.original, epsilon(it.u)
        feature = sums.spread / positive_or_one(xp.sum(xp.abs(it.alpha), axis=-1))[..., None]
        own = _kept(task, problem.sensitivity(it.e, it.alpha))
        moved = own + _kept(task, problem.curvature(it.e) * (sums.sizes + xp.abs(it.c)[..., None]))
        worst, likely = _ROUNDING * eps * xp.sum(moved, axis=-1), _DEVIATIONS * eps * norm(own)
        return cls(*(a[..., None] * feature for a in (worst, likely, 2 * xp.abs(it.imbalance))))


def _residual(penalty: ElasticNet, w: Array, v: Array, error: Array) -> Array:
    """Bound each entry of the shortest subgradient, if v may be off by the `error`."""
    return xp.maximum(*(xp.abs(penalty.residual(w, v + a)) for a in (error, -error)))


def _balanced(task: Task, it: ProximalIterate) -> tuple[Array, Array]:
    """Return a Newton step in the intercept, and the feasible multipliers that it leads to."""
    problem = task.original
    if task.size.classes > 1:
        carried = nonlinear_cg.iterate_at(problem, it.u, it.c, it.e, low=True)
        dc, alpha, _ = softmax_proof.balanced(problem, carried)
        return dc, problem.from_rivals(xp.maximum(-alpha, 0))
    curvature, imbalance = problem.curvature(it.e), exact_sum(task.sign * it.alpha)
    dc = xp.where((xp.sum(curvature) > 0) & task.fit_intercept, imbalance / xp.sum(curvature), 0)
    return dc, balanced(problem, it.alpha - curvature * task.sign * dc)


def _certify(
    task: Task, plane: Hyperplane, alpha: Array, sums: Sums, aim: ElasticNet, slack: Array
) -> Certificate:
    """Return the objective and the gap. Unrounded multipliers could move v by the `slack`."""
    problem, penalty, eps = task.original, ElasticNet.of(task.l1_ratio), epsilon(alpha)
    design, w, kept = problem.design, plane.w, (task.cost > 0).astype(alpha.dtype)
    scores, errors = _each_plane(
        lambda centre, w, b, sums: plane_scores(Hyperplane(w, b), centre, sums),
        design.offset,
        *plane,
        sums,
    )
    m, errors = _margins(task, scores), _kept(task, errors)
    e = m - problem.kink
    losses = _kept(task, task.cost * problem.losses(e))
    objective = exact_sum(penalty.terms(w).ravel()) + exact_sum(losses)
    # A convex loss rises over the margins' errors by no more than its slope at either end.
    slope = xp.maximum(*(xp.abs(problem.multipliers(e + a)) for a in (errors, -errors)))
    rounding = problem.total(slope * errors) + _ROUNDING * eps * objective
    share = xp.divide(kept, positive_or_one(xp.sum(kept)))
    mean = design.rmatvec(share) if task.fit_intercept else xp.zeros_like(design.offset)
    mean, mean_score = xp.broadcast_to_rank(mean, w.ndim), matmul(_kept(task, scores), share)

    def with_gap(alpha: Array, sums: Sums) -> tuple[Array, Array]:
        v, shift = sums.rows - sums.total[..., None] * mean, xp.abs(sums.total[..., None] * mean)
        error, mass = sums.rows_error + _ROUNDING * eps * shift, xp.sum(xp.abs(alpha), axis=-1)
        # Scaling rounds α anew, which at worst moves v by half an eps of its terms.
        anew = eps / 2 * (sums.spread + mass[..., None] * xp.abs(mean))
        if not task.rounded_dual:
            v, error, anew = v + xp.clip(penalty.residual(w, v), -slack, slack), 0 * v, 0 * v
        error, imbalance = error + eps * xp.abs(v), xp.sum(xp.abs(sums.total))
        others = xp.sum(xp.abs(sums.total * mean_score)) + problem.total(xp.abs(alpha) * errors)
        others = xp.where(imbalance <= _NEGLIGIBLE * eps * xp.sum(mass), others + rounding, xp.inf)

        def at(scale: Array | float, error: Array) -> tuple[Array, Array]:
            ends = (penalty.fenchel_young(w, scale * (v + a)) for a in (error, -error))
            gap = fenchel_young(problem, m, scale * alpha) + exact_sum(xp.maximum(*ends).ravel())
            return scale * alpha, xp.where(gap + others >= 0, gap + others, xp.inf)

        def scaled() -> tuple[Array, Array]:
            room = error + anew + _ROUNDING * eps * xp.abs(v)
            return at(penalty.dual_scale(w, v, room, xp.sum(mass)), error + anew)

        return or_else(at(1.0, error), scaled)

    def or_else(found: Any, other: Callable[[], Any]) -> Any:
        new = xp.when(found[1] > task.rtol * objective, other, found)
        return xp.select(new[1] < found[1], new, found)

    def pursued() -> tuple[Array, Array]:
        v, room = sums.rows - sums.total * mean, xp.minimum(xp.abs(alpha), limit - alpha) / 2
        target = v + aim._replace(l1=aim.l1 - _clearance(task)).residual(w, v)
        limits = alpha - room, alpha + room
        new, moved = pursue(design, task.sign, alpha, limits, sums, mean, target, 0 * objective)
        return with_gap(new, moved._replace(total=moved.total * int(task.fit_intercept)))

    found = with_gap(alpha, sums)
    if task.size.classes == 1 and task.rounded_dual:
        limit = problem.curve.limit(task.cost)
        found = or_else(found, pursued)
    return Certificate(
        plane, found[0], objective, rounding, found[1], xp.inf + rounding, xp.int32(0)
    )


def _clearance(task: Task) -> Array:
    """Return how far below the L1 weight to scale |v|, so that rounding α leaves it feasible."""
    return 2 * hinges.clearance(task.rtol) * task.l1_ratio


def _each_plane(run: Callable[..., Any], shared: Any, w: Array, *own: Any) -> Any:
    return run(shared, w, *own) if w.ndim == 1 else xp.per_class(run, shared, w, *own)


def _kept(task: Task, a: Array) -> Array:
    return xp.where(xp.broadcast_to_rank(task.cost > 0, a.ndim), a, 0)


def _margins(task: Task, scores: Array) -> Array:
    return _kept(task, task.original.signed(scores))
