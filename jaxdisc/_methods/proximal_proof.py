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

from jaxdisc._linalg.compensated import Sums, exact_sum, exact_sums, plane_scores
from jaxdisc._methods import nonlinear_cg, softmax_proof
from jaxdisc._methods.proximal_newton import Iterate, with_margins
from jaxdisc._methods.task import Task
from jaxdisc._model import hinges
from jaxdisc._model.duality_gap import Certificate, balanced, fenchel_young, relative_error
from jaxdisc._model.elastic_net import ElasticNet, soft_threshold
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, matmul, norm, positive_or_one

# Sums of many terms are right to this many eps, and a score under this many moves no multiplier.
_ROUNDING, _NEGLIGIBLE = 4, 32


class Proof(NamedTuple):
    """A certificate, and what may improve on it.

    Attributes:
        it: The iterate, with its sums and margins made exact.
        remainder: The part of `‖w − w*‖` that must be added to an estimate of the rest.
        noise: How far rounding α usually moves each entry of v.
    """

    certificate: Certificate
    it: Iterate
    remainder: Array
    noise: Array


def clearance(penalty: ElasticNet, rtol: Array) -> Array:
    """Return how far below the L1 weight to keep |v|, so that rounding α leaves it feasible."""
    return 2 * hinges.clearance(rtol) * penalty.l1


def strays(penalty: ElasticNet, it: Iterate, rtol: Array, allowance: Array | float = 0.0) -> Array:
    """Count the coefficients that are not 0, though their |v| is clearly below the L1 weight."""
    low = xp.abs(it.v) + allowance < penalty.l1 * (1 - xp.sqrt(rtol))
    return xp.sum(low & (it.u != 0), dtype=xp.int32)


def prove(task: Task, it: Iterate, round_: Array) -> Proof:
    """Return the proof of an iterate, from one pass of exact sums over the caller's rows."""
    problem, penalty, eps = task.original, ElasticNet.of(task.l1_ratio), epsilon(it.u)
    dc, alpha = _balanced(task, it)
    v, c = it.v + problem.sums(alpha - it.alpha)[0], it.c + dc
    alpha = alpha * penalty.dual_scale(
        it.u, v, clearance(penalty, task.rtol), xp.sum(xp.abs(alpha))
    )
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
    mass = positive_or_one(xp.sum(xp.abs(alpha), axis=-1))[..., None]
    noisy = problem.sensitivity(e, alpha)
    moved = noisy + problem.curvature(e) * (sums.sizes + xp.abs(c)[..., None])
    allowance = (
        _ROUNDING * eps * xp.sum(_kept(task, moved), axis=-1)[..., None] / mass * sums.spread
    )
    # The best intercept would change α by its imbalance, in all.
    doubt = 2 * xp.abs(exact.imbalance)[..., None] / mass * sums.spread

    def residual(w: Array, error: Array) -> Array:
        shifted = (penalty.residual(w, exact.v + a) for a in (error, -error))
        return xp.maximum(*map(xp.abs, shifted))

    level = xp.all(_kept(task, sums.sizes) <= _NEGLIGIBLE * eps * (1 + xp.max(xp.abs(c))))
    zero = level & xp.all(residual(0 * w, doubt) <= allowance) & xp.isfinite(xp.sum(allowance))
    if problem.is_rounded_hinge and task.loss.dual_limit < xp.inf:
        c = c + hinges.midpoint_shift(problem, alpha, e, task.loss.softness)
    plane = problem.plane(*xp.barrier((xp.where(zero, 0, w), c)))
    certificate = _certify(task, plane, alpha, sums, allowance)

    per_l2 = 1 / penalty.l2
    proved = norm(residual(w, doubt + allowance).ravel()) * per_l2
    distance = xp.where(zero, 0, xp.where(penalty.l2 > 0, proved, xp.inf))
    remainder = norm(soft_threshold(residual(w, doubt), 2 * allowance).ravel()) * per_l2
    by_gap = xp.where(penalty.l2 > 0, certificate.gap * per_l2, xp.inf)
    certificate = certificate._replace(
        error=relative_error(plane.w, distance, by_gap),
        violations=xp.where(zero, 0, strays(penalty, exact, task.rtol, 2 * allowance)),
    )
    noise = eps * norm(_kept(task, noisy))[..., None] / mass * sums.spread
    return Proof(certificate, exact, xp.where(penalty.l2 > 0, remainder, 0), noise)


def _balanced(task: Task, it: Iterate) -> tuple[Array, Array]:
    """Return a Newton step in the intercept, and the feasible multipliers that it leads to."""
    problem = task.original
    if task.size.classes > 1:
        carried = nonlinear_cg.iterate_at(problem, it.u, it.c, it.e, low=True)
        dc, alpha, _ = softmax_proof._balanced(problem, carried)
        return dc, problem.from_rivals(xp.maximum(-alpha, 0))
    curvature, imbalance = problem.curvature(it.e), exact_sum(task.sign * it.alpha)
    dc = xp.where((xp.sum(curvature) > 0) & task.fit_intercept, imbalance / xp.sum(curvature), 0)
    return dc, balanced(problem, it.alpha - curvature * task.sign * dc)


def _certify(task: Task, plane: Hyperplane, alpha: Array, sums: Sums, slack: Array) -> Certificate:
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
    losses = xp.where(task.cost > 0, task.cost * problem.losses(e), 0)
    objective = exact_sum(penalty.terms(w).ravel()) + exact_sum(losses)
    # A convex loss rises over the margins' errors by no more than its slope at either end.
    slope = xp.maximum(*(xp.abs(problem.multipliers(e + a)) for a in (errors, -errors)))
    rounding = problem.total(slope * errors) + _ROUNDING * eps * objective

    share = kept / positive_or_one(xp.sum(kept))
    mean = design.rmatvec(share) if task.fit_intercept else xp.zeros_like(design.offset)
    mean = xp.broadcast_to_rank(mean, w.ndim)
    v, shift = sums.rows - sums.total[..., None] * mean, xp.abs(sums.total[..., None] * mean)
    spread = sums.spread + xp.sum(xp.abs(alpha), axis=-1)[..., None] * xp.abs(mean)
    if not task.rounded_dual:
        v = v + xp.clip(penalty.residual(w, v), -slack, slack)
    error = (sums.rows_error + _ROUNDING * eps * shift) * int(task.rounded_dual) + eps * xp.abs(v)
    others = xp.sum(xp.abs(sums.total * matmul(_kept(task, scores), share)))
    others = others + rounding + problem.total(xp.abs(alpha) * errors)

    def with_gap(alpha: Array, v: Array, error: Array) -> tuple[Array, Array]:
        worst = xp.maximum(*(penalty.fenchel_young(w, v + a) for a in (error, -error)))
        gap = fenchel_young(problem, m, alpha) + exact_sum(worst.ravel()) + others
        return alpha, xp.where(gap >= 0, gap, xp.inf)

    def scaled() -> tuple[Array, Array]:
        # Scaling rounds α anew, which at worst moves v by half an eps of its terms.
        wider = error + eps / 2 * spread * int(task.rounded_dual)
        room = wider + _ROUNDING * eps * xp.abs(v)
        scale = penalty.dual_scale(w, v, room, xp.sum(xp.abs(alpha)))
        new = with_gap(scale * alpha, scale * v, scale * wider)
        return xp.select(new[1] < plain[1], new, plain)

    is_balanced = xp.sum(xp.abs(sums.total)) <= _NEGLIGIBLE * eps * xp.sum(xp.abs(alpha))
    plain = with_gap(alpha, v, error)
    alpha, gap = xp.when(plain[1] > task.rtol * objective, scaled, plain)
    gap = xp.where(is_balanced, gap, xp.inf)
    return Certificate(plane, alpha, objective, rounding, gap, gap + xp.inf, xp.int32(0))


def _each_plane(run: Callable[..., Any], shared: Any, w: Array, *own: Any) -> Any:
    return run(shared, w, *own) if w.ndim == 1 else xp.per_class(run, shared, w, *own)


def _kept(task: Task, a: Array) -> Array:
    return xp.where(xp.broadcast_to_rank(task.cost > 0, a.ndim), a, 0)


def _margins(task: Task, scores: Array) -> Array:
    return _kept(task, task.original.signed(scores))
