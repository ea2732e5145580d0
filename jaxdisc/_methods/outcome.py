"""The best certificate of a solve's rounds, and the status that it earns."""

from typing import NamedTuple

from jax import Array

from jaxdisc._methods.task import Task
from jaxdisc._model.duality_gap import Certificate
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._status import RUNNING, Status

# A round gains if it cuts the gap or the error in w to this share.
_ROUND_GAIN = 0.7
# A solve has stalled after this many rounds that don't.
_IDLE_ROUNDS = 2


class Outcome(NamedTuple):
    """The best certificate, the steps taken, the status, and the rounds since the last gain."""

    best: Certificate
    steps: Array
    status: Array
    idle: Array

    @classmethod
    def blank(cls, task: Task, e: Array, steps: Array, status: Array) -> "Outcome":
        """Return the outcome before any round, given the margins' shape and the input's status."""
        plane, inf = Hyperplane(*task.original.zero()), xp.full_like(task.cost[0], xp.inf)
        best = Certificate(plane, xp.zeros_like(e), inf, inf, inf, inf, xp.int32(2**31 - 1))
        return cls(best, steps, xp.where(status == 0, RUNNING, status), xp.int32(0))


def conclude(task: Task, outcome: Outcome, new: Certificate) -> Outcome:
    """Keep the better certificate, and set the status."""
    best, proves = outcome.best, new.shortfall() <= task.rtol
    lower = new.objective < best.objective * (1 - task.rtol)
    gained = lower | (new.violations < best.violations)
    gained |= (new.gap < _ROUND_GAIN * best.gap) | (new.error < _ROUND_GAIN * best.error)
    # While w is unknown, the gap counts. Among proofs, support points that hold count.
    nearer = (new.error < 1) | (new.gap <= best.gap)
    nearer = xp.where(best.error < 1, new.shortfall() <= best.shortfall(), nearer)
    surer = proves & (new.violations <= best.violations)
    better = xp.where(best.shortfall() <= task.rtol, surer, lower | nearer | proves)
    best, idle = xp.select(better, new, best), xp.where(gained & better, 0, outcome.idle + 1)
    status = xp.where(idle >= _IDLE_ROUNDS, int(Status.STALLED), xp.int32(RUNNING))
    status = xp.where(outcome.steps >= task.max_steps, int(Status.MAX_STEPS), status)
    proved = (best.shortfall() <= task.rtol) & ((best.violations == 0) | (status != RUNNING))
    return Outcome(best, outcome.steps, xp.where(proved, int(Status.CONVERGED), status), idle)
