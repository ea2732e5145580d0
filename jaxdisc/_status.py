"""How a run ended, and what to do about it."""

import enum
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


class Status(enum.IntEnum):
    """How one problem ended. Results hold it as an integer array, and print it by name.

    `Status(result.status)` names one code. For a batch, compare: `result.status == CONVERGED`.
    Those from `BAD_LABELS` on, as listed here, are bad input. A direct call raises a `ValueError`
    for them, and compiled code gives that problem a NaN plane.

    Attributes:
        CONVERGED: The tolerance is met, or the verdict is `NOT_SEPARABLE`. For `separability`,
            either verdict is proved.
        SEPARATED: `fit` reached its target margin.
        MAX_STEPS: The steps ran out. Raise `max_steps`.
        STALLED: Progress stopped short of the goal, usually because of rounding. Accept the gap or
            the bounds, which still hold, or centre the data, or enable x64.
        UNBOUNDED: With `C=inf`, or a `penalty_factor` of 0, there is no optimum. Penalise those
            features, or use `max_margin`.
        BAD_LABELS: A kept label is not bool, {0, 1} or {-1, +1}, or not a class of the softmax.
            For one class against the rest, pass `y == k`.
        NOT_FINITE: A kept row, its `offset`, or `fit`'s `init`, holds NaN or inf. Mend the row, or
            mask it.
        BAD_WEIGHTS: A weight is negative or not finite.
        NO_ROWS: Every row is masked or has weight 0.
        BAD_C: C is not positive, or is a traced inf, or `l1_ratio` is outside [0, 1]. Or a traced
            `penalty_factor` is negative or not finite, or has over 64 zeros. For a hard margin
            use `max_margin`.
        ONE_CLASS: The kept rows hold one class, so b has no best value. Add the other class, or
            pass `fit_intercept=False`.
    """

    CONVERGED = 0
    SEPARATED = 1
    MAX_STEPS = 2
    STALLED = 3
    BAD_LABELS = 4
    NOT_FINITE = 5
    BAD_WEIGHTS = 6
    NO_ROWS = 7
    BAD_C = 8
    ONE_CLASS = 9
    UNBOUNDED = 10


class Verdict(enum.IntEnum):
    """Whether a plane separates the classes. Results hold it as an integer array.

    Attributes:
        NOT_SEPARABLE: The witness's class means agree to rounding in every feature, so the classes
            overlap, or rounding x could make them. The plane means nothing.
        SEPARABLE: The plane separates by more than rounding.
        UNDECIDED: Neither proof was found, or the input was bad. The status says which.
    """

    NOT_SEPARABLE = 0
    SEPARABLE = 1
    UNDECIDED = 2


#: The status of a problem inside a loop. No result holds it.
RUNNING = -1


class ConvergenceWarning(UserWarning):
    """A direct call ended short of its tolerance and returned its best plane."""


ADVICE = {
    Status.MAX_STEPS: "the steps ran out; raise max_steps",
    Status.STALLED: (
        "progress stopped short of the goal; if float32 is the limit, centre the data or "
        "enable x64 with jax.config.update('jax_enable_x64', True)"
    ),
    Status.BAD_LABELS: "labels must be bool, {0, 1} or {-1, +1}",
    Status.NOT_FINITE: (
        "x, offset or fit's init holds NaN or inf; mend the rows or mask them with where="
    ),
    Status.BAD_WEIGHTS: "sample_weight must be finite and not negative",
    Status.NO_ROWS: "every row is masked or has weight 0, so there are no rows to fit",
    Status.BAD_C: (
        "C must be positive, and finite unless it is a constant given to solve or solve_softmax; "
        "l1_ratio must lie in [0, 1]; a traced penalty_factor must be finite and not negative, "
        "with at most 64 zeros"
    ),
    Status.UNBOUNDED: (
        "some direction raises a margin and lowers none, so with no penalty there is no optimum; "
        "penalise every feature (penalty_factor > 0) and pass a finite C, or use max_margin"
    ),
    Status.ONE_CLASS: (
        "y holds only one class among the kept rows, so the intercept has no best value; "
        "add the other class or pass fit_intercept=False"
    ),
}


def is_bad_input(status: Any) -> Any:
    """Return which statuses are those of bad input."""
    return (status >= int(Status.BAD_LABELS)) & (status <= int(Status.ONE_CLASS))


def gathered(status: Any) -> np.ndarray:
    """Return concrete statuses in NumPy. If other processes hold some, all must call this."""
    if isinstance(status, jax.Array) and not status.is_fully_addressable:
        status = multihost_utils.process_allgather(status, tiled=True)
    return np.asarray(status)


def first_true(flags: np.ndarray) -> tuple[int, ...]:
    """Return the index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))


def name_problem(flags: np.ndarray) -> str:
    """Return a message prefix that names the first flagged problem of a batch."""
    if flags.ndim == 0:
        return ""
    index = first_true(flags)
    shown = index[0] if len(index) == 1 else index
    return f"problem {shown} (the first of {flags.sum()} among {flags.size}): "


def describe_failure(status: Any) -> str | None:
    """Return the first failure among concrete statuses with its advice, if there is one."""
    status = gathered(status)
    failed = status > Status.SEPARATED
    if not failed.any():
        return None
    first = Status(status[first_true(failed)])
    return f"{name_problem(failed)}{first.name}: {ADVICE[first]}"


def raise_for_status(result: Any) -> None:
    """Raise a `RuntimeError` with advice unless every problem is `CONVERGED` or `SEPARATED`.

    Call it outside `jit`, on a result that compiled code returned.

    >>> jd.raise_for_status(jd.fit([[-1.0], [1.0]], [0, 1]))
    """
    if failure := describe_failure(result.status):
        raise RuntimeError(failure)


def show_result(result: Any, **enums: type[enum.IntEnum]) -> str:
    """Return a result record as text, a field a line, with names in place of codes."""
    lines = []
    for field, value in result._asdict().items():
        if value is not None:
            text = _show(value, enums.get(field)).replace("\n", "\n" + " " * (len(field) + 3))
            lines.append(f"  {field}={text},")
    return "\n".join([f"{type(result).__name__}(", *lines, ")"])


def _show(value: Any, codes: type[enum.IntEnum] | None) -> str:
    if hasattr(value, "_asdict"):
        return show_result(value)
    # Tracers, shapes and axis numbers stand in records too, and have no values to show.
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array | np.ndarray):
        return repr(value)
    if isinstance(value, jax.Array) and not (
        value.is_fully_addressable or value.is_fully_replicated
    ):
        return repr(value)
    names = {int(code): code.name for code in codes or ()}
    formatter: Any = {"int": lambda code: names.get(code, str(code))}
    return np.array2string(
        np.asarray(value), precision=6, threshold=12, separator=", ", formatter=formatter
    )
