"""`max_margin` and `separability`: check the input, bracket the margin, and build the result."""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jaxdisc import _solving, losses
from jaxdisc._inputs.arguments import as_count, as_rows, as_table, batch_shape
from jaxdisc._inputs.columns import names_columns
from jaxdisc._inputs.data import as_init, as_rtol, report
from jaxdisc._inputs.narrowing import refuse_lost_overlap
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.mesh import joined, leading, on_mesh
from jaxdisc._runtime.numerics import float_dtype
from jaxdisc._runtime.programs import HEAVY, bounded_jit
from jaxdisc._runtime.sparse import Sparse
from jaxdisc._runtime.tangents import opaque
from jaxdisc._solve import Options
from jaxdisc._status import Status, Verdict, show_result


class MarginBounds(NamedTuple):
    """The result of `max_margin` and `separability`. In a batch every field leads with its axes.

    Attributes:
        plane: If it separates, its least functional margin is 1, to within `rtol`. Otherwise it
            means nothing.
        lower: The margin of `plane`, so no more than the largest margin.
        upper: No less than the largest margin: half the distance between the witness's class
            means, or without an intercept `‖Σ witnessᵢ yᵢ xᵢ‖`.
        witness: `[n]` weights ≥ 0 that sum to 1 in each class, or without an intercept in all.
        verdict: A `Verdict`, as an integer.
        steps: The number of steps taken.
        status: A `Status`, as an integer.
    """

    plane: Hyperplane
    lower: Array
    upper: Array
    witness: Array
    verdict: Array
    steps: Array
    status: Array

    @property
    def separable(self) -> Array:
        """Whether the verdict is `SEPARABLE`. It is false for `UNDECIDED` too.

        >>> jd.separability([[0.0], [1.0], [2.0]], [0, 1, 1]).separable
        Array(True, dtype=bool)
        """
        return self.verdict == int(Verdict.SEPARABLE)

    def __repr__(self) -> str:
        return show_result(self, verdict=Verdict, status=Status)


_ADVICE = "The bounds still hold. A verdict of UNDECIDED says nothing about the data."


@names_columns
def max_margin(
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    init: Any = None,
    rtol: ArrayLike = None,
    max_steps: int = 2000,
) -> MarginBounds:
    """Find the plane of largest margin, with bounds that prove it, or prove that none separates.

    Leading axes of `y`, `where` and `init` make a batch of problems that share `x`. If the verdict
    is `SEPARABLE`, the plane and `lower` are differentiable in `x`. Otherwise gradients are NaN.

    Args:
        x: `[n, d]` features, dense or sparse.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: If false, only planes through the origin count.
        init: An earlier result or a plane to start from. It changes the steps taken, and the
            answer only within its tolerance.
        rtol: `CONVERGED` means `upper − lower ≤ rtol · upper`, or `NOT_SEPARABLE`. The default
            is 1e-4 in float32 and 1e-8 in float64.
        max_steps: The most steps to take.

    >>> result = jd.max_margin([[0.0], [1.0], [5.0]], [0, 1, 1])
    >>> round(float(result.lower), 3), round(float(result.upper), 3)
    (0.5, 0.5)
    """
    options, x, rows, start = _arguments(x, y, where, fit_intercept, init)
    limits = as_rtol(rtol, np.empty(0, options.dtype)), as_count("max_steps", max_steps)
    result = _solving.dispatch(bracket, compiled, options, x, (rows, *limits, start))
    refuse_lost_overlap(x, result)
    report(result, x, rows, _ADVICE)
    return result


@names_columns
def separability(
    x: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    init: Any = None,
    max_steps: int = 2000,
) -> MarginBounds:
    """Prove that a plane separates the classes, or that none does.

    It takes the arguments of `max_margin`, and stops as soon as the verdict is known, so its
    bounds may be far apart. One class alone is `SEPARABLE` if there is an intercept, with `upper`
    infinite. An `init` that still separates settles the verdict in no steps.

    >>> result = jd.separability([[0.0], [1.0], [2.0]], [1, 0, 1])
    >>> jd.Verdict(result.verdict).name, result.witness.round(3)
    ('NOT_SEPARABLE', Array([0.5, 1. , 0.5], dtype=float32))
    """
    options, x, rows, start = _arguments(x, y, where, fit_intercept, init)
    arrays = rows, None, as_count("max_steps", max_steps), start
    result = _solving.dispatch(bracket, compiled, options, x, arrays)
    refuse_lost_overlap(x, result)
    report(result, x, rows, _ADVICE)
    return result


def _arguments(
    x: ArrayLike, y: ArrayLike, where: ArrayLike, fit_intercept: bool, init: Any
) -> tuple[Options, Any, Rows, Hyperplane | None]:
    x = as_table(x)
    rows, start = as_rows(x, y, None, where), as_init(init, x)
    batch_shape(rows, start and start.w)
    dtype = jax.dtypes.canonicalize_dtype(float_dtype(x))
    return Options(losses.hinge, bool(fit_intercept), dtype), x, rows, start


def bracket(
    options: Options, x: Any, rows: Rows, rtol: Any, max_steps: Any, init: Any = None
) -> MarginBounds:
    """Settle the verdict with the current backend, and with an `rtol` maximise the margin."""
    if rtol is None and xp.has_derivatives:
        x = opaque("separability has no derivative, since any plane will do; use max_margin", x)
    job = _solving.job_for(options.loss, options.fit_intercept, x, options.dtype)
    problems = _solving.Problems(rows, xp.ones((), options.dtype), rtol, max_steps, init)
    return MarginBounds(*_solving.bracket(job, x, problems)[:7])


def _layout(_: Options, x: Array, rows: Rows, rtol: Any, max_steps: Any, init: Any = None) -> Any:
    batch = leading(rows, init and init.w)
    return MarginBounds._make([joined(batch)] * 7)._replace(
        witness=cast(Any, joined(batch, () if isinstance(x, Sparse) else leading(x)))
    )


compiled = bounded_jit("options", maps=HEAVY)(on_mesh(_layout)(bracket))
