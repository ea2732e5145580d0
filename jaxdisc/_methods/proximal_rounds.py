"""Minimise P = R(w) + Σ costᵢ φ(mᵢ), for an elastic net R, until a certificate shows it is done.

A round takes cycles of proximal Newton steps until its estimates meet the aim, and ends with a
certificate. If that proves the gap but not w, one more Newton step, from the exact sums, estimates
how far w has yet to go.

In a direct call, each value of C along a path starts from the last one's plane.
"""

import functools
from typing import NamedTuple

from jax import Array

from jaxdisc._methods import proximal_newton, proximal_proof
from jaxdisc._methods.outcome import Outcome, conclude
from jaxdisc._methods.proximal_newton import Descent, Limits, ProximalIterate
from jaxdisc._methods.proximal_proof import Proof, strays
from jaxdisc._methods.screening import screened
from jaxdisc._methods.stall import Stall
from jaxdisc._methods.task import Task
from jaxdisc._model.duality_gap import relative_error
from jaxdisc._model.elastic_net import ElasticNet
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import epsilon, norm, positive_or_one
from jaxdisc._status import RUNNING

# A round ends when its own estimates are this share of the tolerance. Each further round aims
# lower by a factor.
_AIM, _TIGHTER = 0.5, 0.25
# A step cuts its subproblem's subgradient to the first share, or to the second for an estimate.
_FORCING, _CLOSE_FORCING = 0.1, 1e-3
# With a sampled Hessian, the distance to the optimum can be this many Newton steps.
_SAFETY = 2
# After so many steps, or a failed certificate, a Gram matrix may be what holds a solve back.
_USUAL_STEPS = 60
# A cycle gains if it cuts the objective by this share of the tolerance, or an error by this share.
_OBJECTIVE_GAIN, _ERROR_GAIN = 1 / 64, 0.2
# Margins and sums are right to about this many eps.
_ROUNDING = 4
# A round has stalled after this many cycles without a gain.
_IDLE_CYCLES = 2


class _State(NamedTuple):
    """The state between cycles.

    Attributes:
        due: Whether the round is over, so that a certificate comes next.
        noise: How far rounding α moves each entry of v. It is 0 until a certificate has told.
    """

    descent: Descent
    due: Array
    stall: Stall
    rounds: Array
    noise: Array
    outcome: Outcome


def start_at(task: Task, plane: Hyperplane | None) -> ProximalIterate:
    """Return the iterate at any plane, or at the zero plane if that has the lower objective."""
    problem = task.original
    u, c = problem.zero()
    start = u, c, xp.full((*c.shape, len(task.cost)), -problem.kink, c.dtype)
    if plane is not None:
        w, c = problem.locate(plane)
        e = problem.margins(w, c) - problem.kink
        better = _objective(task, w, e) <= problem.loss(start[2])
        start = xp.select(better, (w, c, e), start)
    return proximal_newton.iterate_at(problem, *start)


def minimise(task: Task, start: ProximalIterate, status: Array, lanes: int) -> Outcome:
    """Solve the problem, unless `status` is already that of bad input."""
    descent, inf = Descent.at(start), xp.full_like(start.drift, xp.inf)
    outcome = Outcome.blank(task, start.e, none := xp.int32(0), status)
    stall, noise = Stall.fresh(xp.zeros(3, inf.dtype)), xp.zeros_like(start.u)
    state = _State(descent, xp.array(False), stall, none, noise, outcome)
    return xp.queued(_is_running, _turn, task, state, lanes).outcome


def _is_running(task: Task, state: _State) -> Array:
    return state.outcome.status == RUNNING


def _turn(task: Task, state: _State) -> _State:
    """Take a certificate if one is due, and then a cycle if that can still help."""
    running, it = _is_running(task, state), state.descent.it
    due = state.due & running
    proof = Proof(state.outcome.best, it, xp.zeros_like(it.drift), state.noise)
    proof = xp.when(due, lambda: _prove(task, state), proof)
    found, descent = proof.certificate, Descent.at(proof.it, state.descent.steps)

    def error_after(length: Array | float) -> Array:
        distance = proof.remainder + _SAFETY * length
        return xp.fmin(found.error, relative_error(found.plane.w, distance, found.gap + xp.inf))

    hopeful = found._replace(error=error_after(0.0)).shortfall() <= task.rtol
    estimating = due & hopeful & (found.shortfall() > task.rtol)
    limits = Limits(
        forcing=xp.where(estimating, _CLOSE_FORCING, xp.full_like(it.drift, _FORCING)),
        exact=(state.rounds > 0) | (descent.steps >= _USUAL_STEPS),
        noise=proof.noise,
        end=xp.where(estimating, xp.minimum(descent.steps + 1, task.max_steps), task.max_steps),
        is_done=lambda new: _is_rounding(new) | _meets_aim(task, state.rounds, new),
    )
    noise = xp.where(estimating, 0, state.noise)
    aimed = proximal_proof.aimed(task, noise, state.rounds)
    cycle = functools.partial(proximal_newton.cycle, task.original, aimed, descent, limits)
    descent = xp.when(running & (estimating | ~due), cycle, descent)

    found = found._replace(error=error_after(descent.length))
    outcome = conclude(task, state.outcome._replace(steps=descent.steps), found)
    fresh, rounds = Stall.fresh(state.stall.best), state.rounds + 1
    concluded = _State(descent, xp.array(False), fresh, rounds, proof.noise, outcome)
    return xp.select(due, concluded, _after_cycle(task, state._replace(descent=descent)))


def _prove(task: Task, state: _State) -> Proof:
    """Return a proof. After the first, the next rounds need exact sums of every feature."""
    it = state.descent.it

    def first(task: Task, it: ProximalIterate) -> Proof:
        return proximal_proof.prove(task, it, xp.zeros_like(it.u), state.rounds)

    return xp.only_if(
        state.rounds > 0,
        lambda: proximal_proof.prove(task, it, state.noise, state.rounds),
        lambda: screened(first, task, it),
    )


def _after_cycle(task: Task, state: _State) -> _State:
    """Decide whether the round is over."""
    descent, it = state.descent, state.descent.it
    now = xp.stack([_objective(task, it.u, it.e), _gap(task, it), -descent.slope])
    gain = xp.maximum(_OBJECTIVE_GAIN * task.rtol, _ROUNDING * epsilon(now))
    gains = xp.stack([gain, *[xp.full_like(gain, _ERROR_GAIN)] * 2])
    counted = (xp.arange(3) == 0) | ~_is_rounding(descent)
    stall = state.stall.after(now, state.stall.improves(now, gains) & counted)
    spent = (stall.idle >= _IDLE_CYCLES) | (descent.steps >= task.max_steps)
    return state._replace(due=spent | _meets_aim(task, state.rounds, descent), stall=stall)


def _is_rounding(descent: Descent) -> Array:
    """Return whether the last step moved the margins by no more than rounding does."""
    alpha = descent.it.alpha
    return -descent.slope <= (_ROUNDING * epsilon(alpha)) ** 2 * xp.sum(xp.abs(alpha))


def _objective(task: Task, u: Array, e: Array) -> Array:
    return xp.sum(ElasticNet.of(task.l1_ratio).terms(u)) + task.original.loss(e)


def _gap(task: Task, it: ProximalIterate) -> Array:
    """Estimate the gap from what the steps carry along."""
    penalty, mass = ElasticNet.of(task.l1_ratio), xp.sum(xp.abs(it.alpha))
    scale = penalty.dual_scale(it.u, it.v, _ROUNDING * epsilon(it.v) * penalty.l1, mass)
    curvature = positive_or_one(xp.sum(task.original.curvature(it.e), axis=-1))
    balancing = xp.sum(it.imbalance * (it.imbalance / curvature))
    return xp.sum(penalty.fenchel_young(it.u, scale * it.v)) + (1 - scale) ** 2 * mass + balancing


def _meets_aim(task: Task, rounds: Array, descent: Descent) -> Array:
    """Return whether a certificate is likely to succeed. The iterate may be a working set's."""
    it, penalty = descent.it, ElasticNet.of(task.l1_ratio)
    aim = _AIM * task.rtol * _TIGHTER ** rounds.astype(it.u.dtype)
    allowed = xp.sqrt(aim) * norm(it.u.ravel())
    proved = (penalty.l2 == 0) | (
        norm(penalty.residual(it.u, it.v).ravel()) <= penalty.l2 * allowed
    )
    near = proved & (descent.length <= allowed) & (strays(penalty, it, task.rtol) == 0)
    return xp.when(near, lambda: _gap(task, it) <= aim * _objective(task, it.u, it.e), near)
