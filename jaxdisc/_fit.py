"""`fit`: check the input, run an optimizer on each problem, and build the result."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxdisc import losses
from jaxdisc._descent import History
from jaxdisc._descent.loop import SPOILED, FitProblem, Settings, descend, loss_of, margin_of
from jaxdisc._descent.whitening import Plain
from jaxdisc._inputs.arguments import (
    as_count,
    as_loss,
    as_parameter,
    as_scalar,
    batch_shape,
)
from jaxdisc._inputs.columns import names_columns
from jaxdisc._inputs.data import (
    as_data,
    as_init,
    batch_plane,
    batch_rows,
    can_factor,
    finite_rows,
    input_status,
    kept_weights,
    refuse_large_square,
    report,
    shares,
    with_shape,
)
from jaxdisc._linalg.coordinates import (
    Columns,
    Coordinates,
    affine_coordinates,
    describe_columns,
    metric_coordinates,
    projected,
)
from jaxdisc._linalg.gram import ROWS_PER_COLUMN
from jaxdisc._linalg.sampling import spread_rows
from jaxdisc._linalg.sparse_coordinates import centred_columns, column_peaks, sparse_coordinates
from jaxdisc._measure.rows import Rows
from jaxdisc._measure.scores import scores
from jaxdisc._objective import LossLike
from jaxdisc._optimizers import as_optimizer, held
from jaxdisc._plane import ArrayLike, Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.batching import grouped, map_axes
from jaxdisc._runtime.convert import as_matrix, is_traced
from jaxdisc._runtime.foreign import on_each_shard
from jaxdisc._runtime.mesh import joined, leading, on_mesh
from jaxdisc._runtime.numerics import float_dtype, matmul, norm, poison, positive_or_one
from jaxdisc._runtime.plan import group_size, varying_axes
from jaxdisc._runtime.products import row_sum
from jaxdisc._runtime.programs import HEAVY, bounded_jit
from jaxdisc._runtime.progress import require_tqdm
from jaxdisc._runtime.sparse import Sparse, bucketed, is_sparse, kept_rows
from jaxdisc._runtime.tangents import opaque
from jaxdisc._status import Status, show_result


class Fit(NamedTuple):
    """The result of `fit`. In a batch every field leads with the batch's axes.

    Attributes:
        plane: The plane found, or NaN for bad input.
        margin: Its margin on the kept rows.
        loss: Its `margin_loss`, or with `C` its `objective` divided by `C Σs`.
        steps: The number of optimizer steps taken.
        status: A `Status`, as an integer.
        history: `history.loss` and `history.margin` at each step, or None unless asked for.
    """

    plane: Hyperplane
    margin: Array
    loss: Array
    steps: Array
    status: Array
    history: History | None

    def __repr__(self) -> str:
        return show_result(self, status=Status)


class _Operands(NamedTuple):
    """What may differ between the problems of a batch."""

    rows: Rows
    C: Any
    init: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return batch_shape(self.rows, None if self.init is None else self.init.w, self.C)


@names_columns
def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    loss: LossLike | str = losses.logistic,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    C: ArrayLike = None,
    geometric: bool = False,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    init: Any = None,
    whiten: bool | None = None,
    target_margin: ArrayLike = None,
    rtol: ArrayLike = 1e-4,
    max_steps: int = 10_000,
    history: bool = False,
    progress: bool = False,
) -> Fit:
    """Search for a plane with positive margin by minimising a margin loss with optax.

    Without `C` it ends `SEPARATED` at the first such plane, and doesn't maximise the margin. If
    the loss settles first it ends `CONVERGED`, which doesn't prove that no plane separates.
    Leading axes of `y`, `sample_weight`, `where`, `C` and `init` make a batch of problems that
    share `x`. Each has its own optimizer state. A large batch runs in groups that fit in memory,
    and so does a `vmap`, with the default optimizer and a built-in loss.

    It can't be differentiated. `search` says which plane is returned for optimizers that keep two,
    and which optimizers are refused.

    Args:
        x: `[n, d]` features, scaled or not, dense or sparse.
        y: `[*B, n]` labels: bool, {0, 1} or {-1, +1}.
        loss: A loss of `jaxdisc.losses` or its name, or any elementwise function of the margin.
        optimizer: Any optax optimizer. The default is L-BFGS.
        C: If given, minimise `objective / (C Σs)` in place of `margin_loss`.
        geometric: Apply the loss to geometric margins. Not with `C`, which leaves no minimiser.
        sample_weight: `[*B, n]` weights. A weight of 0 removes the row.
        where: `[*B, n]` mask of the rows to use.
        fit_intercept: If false, the plane goes through the origin.
        init: The first plane, or an earlier result. The default is 0, or with `geometric` the
            plane between the class means.
        whiten: Let the optimizer move in decorrelated coordinates. Left at None, only the
            default optimizer does, and only if x is not too large to factor. Sparse columns are
            centred and scaled, but not decorrelated.
        target_margin: End `SEPARATED` once the margin exceeds this by more than rounding.
            Left at None, it is 0 without `C`, and there is no target with `C`.
        rtol: End `CONVERGED` once the gradient is under `rtol` times the mean `|φ′|`. With 0,
            only the target and `max_steps` end the run, the last plane is returned, and nothing
            warns.
        max_steps: The most optimizer steps to take, counting those in which it waits, as
            `MultiSteps` or a schedule at rate 0 does. Those don't count towards `STALLED`, so a
            schedule that stays at 0 ends at `MAX_STEPS`.
        history: Record the loss and the margin, in `max_steps + 1` entries: the start, each step,
            then NaN.
        progress: Show a progress bar. Needs the extra `progress`.

    >>> result = jd.fit([[10_000.0], [10_001.0]], [0, 1])
    >>> jd.Status(result.status).name, bool(result.margin > 0)
    ('SEPARATED', True)
    """
    if geometric and C is not None:
        raise ValueError(
            "geometric=True with C has no minimiser, since shrinking w lowers the penalty and "
            "changes no geometric margin; pass only one of them"
        )
    if progress:
        require_tqdm()
    x = as_matrix(x) if is_sparse(x) else with_shape(x)
    if whiten and not is_sparse(x):
        refuse_large_square(x)
    x, rows = as_data(x, y, sample_weight, where)
    rtol = as_scalar("rtol", rtol, "at least 0", lambda v: v >= 0)
    settings = Settings(
        as_loss(loss, to_minimise=True),
        None if optimizer is None else as_optimizer(optimizer),
        bool(geometric),
        bool(fit_intercept),
        optimizer is None and _can_whiten(x) if whiten is None else bool(whiten),
        is_traced(rtol) or bool(np.asarray(rtol) > 0),
        target_margin is not None,
        as_count("max_steps", max_steps),
        bool(history),
        bool(progress),
    )
    C = None if C is None else as_parameter("C", C)
    init = as_init(init, x)
    if init and geometric and not is_traced(init.w) and not np.asarray(init.w).any(axis=-1).all():
        raise ValueError("init has w = 0, where geometric margins are undefined")
    batch_shape(rows, init and init.w, C)
    target = 0.0 if C is None else None
    if target_margin is not None:
        target = as_scalar("target_margin", target_margin, "a number", lambda v: v == v)
        # With no test of progress either, nothing would read the margin.
        if not (settings.settles or is_traced(target)) and np.asarray(target) == np.inf:
            target = None

    result = _fit(settings, bucketed(x), _Operands(rows, C, init), target, rtol)
    report(result, x, rows, _advice(settings, x) if settings.settles else None)
    return result


def _can_whiten(x: Array) -> bool:
    return is_sparse(x) or can_factor(x)


def _advice(settings: Settings, x: Array) -> str:
    hints = ["fit returned its best plane, which doesn't show that none is better."]
    if not settings.whiten and _can_whiten(x):
        hints.append(
            "On unscaled or correlated features whiten=True may help, unless the optimizer has "
            "constraints or weight decay, which would then act on other coordinates."
        )
    if not getattr(settings.loss, "smooth", True):
        hints.append("A loss with a kink can stall an optimizer; solve minimises hinge exactly.")
    if settings.needs_target:
        hints.append("target_margin was not reached; max_margin finds the largest margin.")
    return " ".join([*hints, "separability proves whether a plane separates."])


_opaque = functools.partial(
    opaque,
    "fit can't be differentiated; use solve for derivatives of the optimum, or search in a scan "
    "for derivatives of the steps, or pass fit's arguments through stop_gradient",
)


def _layout(_: Settings, x: Array, operands: _Operands, *limits: Any) -> Any:
    rows, C, init = operands
    return joined(leading(rows, None if init is None else init.w, scalars=C))


@bounded_jit("settings", maps=HEAVY)
@on_mesh(_layout)
def _fit(settings: Settings, x: Array, operands: _Operands, target: Any, rtol: Array) -> Fit:
    x, (rows, C, init), target, rtol = _opaque((x, operands, target, rtol))
    dtype = float_dtype(x)
    rank = len(_Operands(rows, C, init).shape)
    rows = batch_rows(rows, rank, dtype)
    C = None if C is None else lax.broadcast_to_rank(C.astype(dtype), rank)
    init = batch_plane(init, rank, dtype)

    def lanes(operands: _Operands) -> int:
        return group_size(math.prod(operands.shape) * sum(_values_held(settings, x)))

    def run(common: tuple[Array, Any, Array], operands: _Operands) -> Fit:
        return _fit_all(settings, *common, operands)

    # A user's optimizer or loss may close over a mapped value, which `grouped` couldn't see.
    ours = settings.optimizer is None and losses.is_built_in(settings.loss)
    run_all = grouped(run, lanes, batches=True) if ours else run
    return _opaque(on_each_shard(run_all, (x, target, rtol), _Operands(rows, C, init)))


def _values_held(settings: Settings, x: Array) -> tuple[int, int]:
    """Return how many values one set of coordinates holds, and how many each problem does."""
    n, d = x.shape
    # L-BFGS remembers twenty vectors, and a loop holds its state twice.
    own = 24 * n + 64 * d + 4 * settings.max_steps * settings.history
    if isinstance(x, Sparse):
        return 6 * x.size + 128 * d, own + x.size
    if not settings.whiten:
        return 2 * min(n * d, xp.current_plan().sweep), own
    k = min(n, d)
    block = min(n * k, max(xp.current_plan().sweep, ROWS_PER_COLUMN * k * k))
    return 3 * n * d, own + 12 * k * k + 2 * block


def _fit_all(settings: Settings, x: Array, target: Any, rtol: Array, operands: _Operands) -> Fit:
    """Fit a batch, whose operands all lead with as many axes."""
    (rows, C, init), shape = operands, operands.shape
    dtype, finite = float_dtype(x), finite_rows(x)
    clean = None if settings.whiten else kept_rows(x.astype(dtype), finite)
    metric = settings.geometric or C is not None
    # The penalty must be able to shrink the part of init that no row sees.
    in_row_space = settings.whiten and not is_sparse(x) and x.shape[1] > len(x)
    spans_init = in_row_space and metric and init is not None

    # Problems share coordinates only if they keep the same rows, so no held-out row can leak.
    outer = varying_axes((rows.weight, rows.where, init if spans_init else None), len(shape))
    inner = tuple(size for axis, size in enumerate(shape) if axis not in outer)
    per_space, per_problem = _values_held(settings, x)

    def with_same_rows(operands: _Operands) -> Fit:
        first = jax.tree.map(lambda a: a[(0,) * len(inner)], operands)
        kept = kept_weights(first.rows, finite, dtype) > 0
        sample = spread_rows(len(x), None if rows.kept is None else kept)
        arguments = x, kept, settings.fit_intercept, dtype, sample
        space: Coordinates | Plain
        if clean is not None:
            space = Plain(clean, _columns(*arguments))
        else:
            space = _coordinates(*arguments, metric, first.init.w if spans_init else None)
        peak = _peaks(kept_rows(x.astype(dtype), kept))
        one = functools.partial(_fit_one, settings, x, peak, finite, space, target, rtol)
        return map_axes(one, operands, inner, range(len(inner)), group_size(per_problem))

    most = group_size(per_space + math.prod(inner) * per_problem)
    return map_axes(with_same_rows, operands, shape, outer, most)


def _peaks(x: Array | Sparse) -> Array:
    return column_peaks(x) if isinstance(x, Sparse) else jnp.max(jnp.abs(x), axis=0)


def _columns(
    x: Array | Sparse, kept: Array, centred: bool, dtype: jnp.dtype, sample: Any
) -> Columns:
    if isinstance(x, Sparse):
        return centred_columns(x, kept, centred, dtype)[1]
    return describe_columns(x, kept, centred, dtype, sample)


def _coordinates(
    x: Array | Sparse,
    kept: Array,
    centred: bool,
    dtype: jnp.dtype,
    sample: Any,
    metric: bool,
    extra: Array | None,
) -> Coordinates:
    if isinstance(x, Sparse):
        return sparse_coordinates(x, kept, centred, dtype, metric)
    if metric:
        return projected(metric_coordinates(x, kept, centred, dtype, sample, extra), x, kept)
    return projected(affine_coordinates(x, kept, centred, dtype, sample), x, kept)


def _fit_one(
    settings: Settings,
    x: Array,
    peak: Array,
    finite: Array,
    space: Coordinates | Plain,
    target: Array | None,
    rtol: Array,
    operands: _Operands,
) -> Fit:
    rows, C, init = operands
    dtype = float_dtype(x)
    if init is not None:
        finite = finite & jnp.all(jnp.isfinite(init.w)) & jnp.isfinite(init.b)
    status = input_status(rows, finite, C, settings.fit_intercept)
    if rows.kept is None:  # Then a row that is not finite makes the problem bad anyway.
        share, total = jnp.full(len(x), 1 / len(x), dtype), jnp.array(len(x), dtype)
    else:
        share, total = shares(kept_weights(rows, finite, dtype))
    l2 = None if C is None else 1 / (C * total)
    target = None if target is None else target.astype(dtype)
    problem = FitProblem(x, peak, rows.signs(dtype), share, l2, target, rtol.astype(dtype))
    if init is None:
        zero = Hyperplane(jnp.zeros(x.shape[1], dtype), jnp.zeros((), dtype))
        init = (
            _between_means(problem, finite, settings.fit_intercept) if settings.geometric else zero
        )
    run = descend(settings, problem, space, held(init, settings.fit_intercept), status)

    plane, loss, margin = jax.tree.map(lambda a: poison(a, status != 0), run.best)
    if settings.is_measured:
        return Fit(plane, margin, loss, run.steps, run.status, run.history)
    f, length = scores(plane, x), norm(plane.w)
    loss = poison(loss_of(settings, problem, plane, f), jnp.isnan(length))
    # Far from the origin, the rounding of b can undo what was reached in centred coordinates.
    spoiled = loss - run.point.value > jnp.maximum(10 * problem.rtol, SPOILED) * jnp.abs(loss)
    spoiled &= run.status == int(Status.CONVERGED)
    status = jnp.where(spoiled, int(Status.STALLED), run.status)
    return Fit(plane, margin_of(problem, f, length), loss, run.steps, status, run.history)


def _between_means(problem: FitProblem, finite: Array, fit_intercept: bool) -> Hyperplane:
    """Return the unit plane midway between the class means, or any such plane if they meet."""
    classes = jnp.where(jnp.stack([problem.sign > 0, problem.sign < 0]), problem.share[None], 0)
    classes = classes / positive_or_one(jnp.sum(classes, axis=1, keepdims=True))
    x = kept_rows(problem.x.astype(classes.dtype), finite)
    positive, negative = jax.vmap(row_sum, (0, None))(classes, x)
    w = jnp.where(jnp.any(positive != negative), positive - negative, 1)
    w = w / norm(w)
    return held(Hyperplane(w, -matmul(w, positive + negative) / 2), fit_intercept)
