"""What every method is given and must do, and the rounds in which any of them is run.

    while no certificate has settled it:
        take a cycle: build a preconditioner or a working set, and step with it
        if the aim seems met or the steps have stalled: certify, and aim lower

This is written for one problem. The driver runs it on a batch.
"""

from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._solvers.certificate import Assessment
from jaxdisc._status import RUNNING, Status

#: The steps aim at this share of the tolerance.
AIM = 0.85
# After each certificate that falls short they aim lower by this factor.
_TIGHTER = 1e-3
# A solve has stalled once so many certificates have followed steps that gain nothing.
_STALLS = 2


class Task(NamedTuple):
    """All that a method reads.

    Attributes:
        goal: None in the driver's float32 stages, which are not certified themselves.
        shared: What it needs besides the design, such as an `Eigenbasis`, `Views` or `Units`.
    """

    problem: Any
    goal: Any
    aim: Array
    max_steps: Array
    shared: Any = None


class Progress(NamedTuple):
    """What passes between methods: a plane to start from, or None, and the outcome so far.

    A hinge may also pass on the `share` of its cost that each multiplier has reached.
    """

    theta: Array | None
    found: Any
    steps: Array
    status: Array
    share: Array | None = None


class Method(Protocol):
    """A way to solve one problem. Its state holds `theta`, `steps`, `met` and `stalled`."""

    @property
    def lanes(self) -> int:
        """How many problems may take it at once."""

    def start(self, task: Task, progress: Progress) -> tuple[Task, Any]:
        """Return the task as the other functions want it, and the first state."""

    def cycle(self, task: Task, state: Any, aim: Array) -> tuple[Any, Any]:
        """Return the state after a cycle, and what that built."""

    def assess(self, task: Task, state: Any, built: Any) -> tuple[Assessment, Any]:
        """Certify the state. Also return the status if it falls short, which may be `RUNNING`."""

    def resumed(self, task: Task, state: Any, evidence: Any) -> Any:
        """Return the state to go on from, after an assessment with this evidence."""


class _Rounds(NamedTuple):
    state: Any
    found: Any
    aim: Array
    stalls: Array
    status: Array


def is_going(state: Any, max_steps: Array) -> Array:
    return ~(state.met | state.stalled) & (state.steps < max_steps)


def run(method: Method, task: Task, start: Progress) -> Progress:
    """Take a method until a certificate meets the tolerance, or none will."""
    task, state = method.start(task, start)

    def certified(rounds: _Rounds, built: Any) -> _Rounds:
        state = rounds.state
        (found, met, evidence), ending = method.assess(task, state, built)
        stalls = rounds.stalls + state.stalled.astype(xp.int32)
        status = xp.where(stalls >= _STALLS, int(Status.STALLED), xp.int32(RUNNING))
        status = xp.where(ending == RUNNING, status, ending)
        spent = (state.steps >= task.max_steps) & (ending != int(Status.UNBOUNDED))
        status = xp.where(
            met, int(Status.CONVERGED), xp.where(spent, int(Status.MAX_STEPS), status)
        )
        again = xp.only_if(
            status == RUNNING, lambda: method.resumed(task, state, evidence), lambda: state
        )
        return _Rounds(again, found, _TIGHTER * rounds.aim, stalls, status)

    def advance(rounds: _Rounds) -> _Rounds:
        state, built = method.cycle(task, rounds.state, rounds.aim)
        rounds, due = rounds._replace(state=state), ~is_going(state, task.max_steps)
        return xp.when(due, lambda: certified(rounds, built), rounds)

    first = _Rounds(state, start.found, task.aim, xp.int32(0), start.status)
    end = xp.while_loop(lambda rounds: rounds.status == RUNNING, advance, first)
    return start._replace(found=end.found, steps=end.state.steps, status=end.status)


def run_queued(method: Method, task: Task, start: Progress) -> Progress:
    """Return `run`, for a batch's unfinished problems a group at a time."""

    def run_one(task: Task, start: Progress) -> Progress:
        return run(method, task, start)

    def finished() -> Progress:
        return xp.queued(lambda _, a: a.status == RUNNING, run_one, task, start, method.lanes)

    return xp.when(start.status == RUNNING, finished, start)
