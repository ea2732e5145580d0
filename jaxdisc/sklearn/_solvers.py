"""Run the solvers quietly on NumPy data, in a precision that the process need not have enabled."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdisc import Hyperplane, Status, _max_margin, _solve, losses
from jaxdisc._inputs.batch import drops_penalty
from jaxdisc._inputs.columns import column_names
from jaxdisc._inputs.narrowing import refuse_lost_integers, refuse_lost_overlap
from jaxdisc._inputs.regression import as_penalty_factor
from jaxdisc._measure.rows import Rows
from jaxdisc._runtime.convert import as_matrix
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.direct import on_host
from jaxdisc._solvers.curves import CrossEntropy
from jaxdisc.sklearn._data import TrainingSet
from jaxdisc.sklearn._parameters import Objective, Parameters

# Float32 seldom proves a smaller gap than this.
_FINEST_SINGLE_TOL = 1e-5
# Up to this many entries, float32 would save no time that anyone notices.
_SMALL = 2**19
# The default tolerance is looser where float32 steps suffice, and where there is no Hessian to
# factor. There each further digit costs as many steps as the last.
_TOL, _LOOSE_TOL = 1e-8, 1e-4
# Those steps also grow with C, unless the loss flattens as the logistic does. On TF-IDF rows the
# hinges take a hundred at C = 10, and thousands at 1000.
_HIGHEST_C, _HIGHEST_MATRIX_FREE_C = 1e4, 10.0

#: The w and b to start from, whose leading axes broadcast to `[Cs, folds, planes]`.
Start = tuple[np.ndarray, np.ndarray]


class Planes(NamedTuple):
    """The results of `jd.solve` that estimators keep. Each leads with `[Cs, folds, planes]`.

    A softmax is one problem, so its objective, gap, steps and status have 1 in place of `planes`.
    `support` marks the rows whose multiplier is not 0.
    """

    w: Any
    b: Any
    objective: Any
    gap: Any
    steps: Any
    status: Any
    support: Any

    @property
    def relative_gap(self) -> np.ndarray:
        """The gap as a share of the objective, which is 0 for a perfect fit with no penalty."""
        return self.gap / np.where(self.objective > 0, self.objective, 1)

    def pick(self, *index: Any) -> "Planes":
        """Return a part of the batch."""
        return Planes._make(field[index].copy() for field in self)


def solve(
    sample: TrainingSet,
    weights: np.ndarray,
    Cs: np.ndarray,
    objective: Objective,
    options: Parameters,
    start: Start | None = None,
) -> Planes:
    """Solve for every C, every row of `weights` and every plane of the sample, as one batch.

    The Cs are all finite or all inf. Where the weights leave a problem only one class, the status
    is `ONE_CLASS`. A class that they take out of a softmax with an intercept has b = −inf.
    """
    given, softmax = as_matrix(sample.x), objective.is_softmax(sample.classes)
    kept, labels = weights > 0, sample.positive
    loss: Any = objective.loss
    if softmax:
        two_sided = (kept @ labels.T).sum(axis=1) > 1
        loss, labels, Cs = CrossEntropy(len(labels)), labels.argmax(axis=0), Cs[:, None]
    else:
        two_sided = (kept @ labels.T) & (kept @ ~labels.T)
        weights, Cs = weights[:, None], Cs[:, None, None]
    unpenalised = _unpenalised(loss, given, Cs)
    l1_ratio = None if unpenalised else objective.l1_ratio
    with column_names(sample.names):
        factor, free = _penalty_factor(objective, given, softmax)
        refuse_lost_integers(given, Rows(where=kept))

    for dtype, device, tol in _attempts(given, options.tol, sample.device):
        static = _solve.Options(loss, options.fit_intercept, dtype, unpenalised, free)
        # A value too large for float32 becomes inf, which the solver reports.
        with np.errstate(over="ignore"):
            init = start and Hyperplane._make(np.asarray(a, dtype) for a in start)
            weight, C = weights.astype(dtype), Cs.astype(dtype)
        # Weights of 1 would cost a mask and its checks.
        rows = Rows(labels, None if weight.size == len(given) and (weight == 1).all() else weight)
        arrays = rows, C, tol, options.max_iter, init, l1_ratio, factor
        if device is None and losses.is_built_in(objective.loss):
            result = on_host(functools.partial(_solve.minimise, static), given, *arrays)
        else:
            result = _compiled(static, device or _host_device(), given, *arrays)
        if (result.status[:, two_sided] == Status.CONVERGED).all():
            break

    w, b, value, gap = (a.astype(float) for a in (*result.plane, result.objective, result.gap))
    if not np.isfinite(value[:, two_sided]).all():
        raise ValueError(
            "the objective is beyond the range of float64; bring C, the weights and X nearer to 1"
        )
    ending = value, gap, result.steps, np.where(two_sided, result.status, Status.ONE_CLASS)
    return Planes._make([w, b, *map(np.atleast_3d, ending), result.dual > 0])


def solve_path(
    sample: TrainingSet,
    weights: np.ndarray,
    Cs: np.ndarray,
    objective: Objective,
    options: Parameters,
) -> Planes:
    """Return what `solve` does, for any Cs. Where it is faster, each starts from the one below.

    That saves a smooth loss a quarter of its steps or more. One batch saves more if it can share a
    Hessian, and spreads the overhead of small problems.
    """
    x, infinite = as_matrix(sample.x), np.isinf(Cs)
    _unpenalised(objective.loss, x, Cs)  # A refusal should not wait for the finite Cs.
    shares = Size.of(x).factored and not (
        objective.l1_ratio or objective.is_softmax(sample.classes)
    )
    if shares or not objective.loss.smooth:
        groups = [np.flatnonzero(flags) for flags in (~infinite, infinite) if flags.any()]
    else:
        groups = list(np.argsort(Cs)[:, None])
    parts, start = [], None
    for group in groups:
        parts.append(solve(sample, weights, Cs[group], objective, options, start))
        start = parts[-1].w[-1], parts[-1].b[-1]
    joined = Planes._make(map(np.concatenate, zip(*parts, strict=True)))
    return joined.pick(np.argsort(np.concatenate(groups)))


def highest_C(sample: TrainingSet, objective: Objective) -> float:
    """Return where a grid of Cs ends: as in `LogisticRegressionCV`, if the steps allow."""
    easy = objective.loss == losses.logistic or Size.of(as_matrix(sample.x)).factored
    return _HIGHEST_C if easy else _HIGHEST_MATRIX_FREE_C


def max_margin(sample: TrainingSet, options: Parameters) -> Any:
    """Bracket the margin of every plane of the sample, as one batch of `MarginBounds`.

    It takes x for exact, because classes that rounding could make overlap need not do so.
    """
    x, rows = as_matrix(sample.x), Rows(sample.positive, None, sample.weight > 0)
    wide = x if x.dtype == np.float64 else x.astype(np.float64)
    static = _solve.Options(losses.hinge, options.fit_intercept, wide.dtype)
    run = functools.partial(_max_margin.bracket, static)
    with column_names(sample.names):
        refuse_lost_integers(x, rows)
        result = on_host(run, wide, rows, _tolerance(options.tol, x), options.max_iter)
        refuse_lost_overlap(x, result)
    return result


def _tolerance(tol: float | None, x: Any, loose: bool = False) -> float:
    """Return `tol`, or the default that suits the method."""
    if tol is not None:
        return tol
    return _LOOSE_TOL if loose or not Size.of(x).factored else _TOL


def _penalty_factor(objective: Objective, x: Any, softmax: bool) -> tuple[Any, int]:
    if objective.factor is None:
        return None, 0
    if softmax:
        raise ValueError(
            "penalty_factor needs two classes with the logistic loss, since more make a softmax; "
            "use OneVsRestClassifier, or another smooth loss"
        )
    return as_penalty_factor(objective.factor, x, objective.loss)


def _unpenalised(loss: Any, x: Any, Cs: np.ndarray) -> str | None:
    """Return what `drops_penalty` does, with advice that suits the user of an estimator."""
    try:
        return drops_penalty(loss, x, Cs)
    except ValueError as error:
        advice = str(error).replace("max_margin", "MaxMarginClassifier")
        raise ValueError(advice.replace("use fit", "use jaxdisc.fit")) from None


def _compiled(options: _solve.Options, device: Any, x: Any, *arrays: Any) -> Any:
    """Return the result of `solve` on a device, in NumPy arrays."""
    with jax.enable_x64(options.dtype == np.float64):  # This holds for one thread only.
        return jax.tree.map(np.array, _solve.compiled(options, jax.device_put(x, device), *arrays))


def _host_device() -> Any:
    """Return the CPU, or the default device if JAX was told to leave the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def _attempts(x: Any, tol: float | None, device: Any) -> list[tuple[Any, Any, float]]:
    """Return the result's dtype, the device and the tolerance of each solve to try in turn.

    A TPU has no float64, so the host solves again whatever it leaves short.
    """
    wide = np.float64, None, _tolerance(tol, x)
    narrow = x.dtype in (np.float16, np.float32)
    if not (narrow and x.size > _SMALL and (tol is None or tol >= _FINEST_SINGLE_TOL)):
        return [wide]
    loose = _tolerance(tol, x, loose=True)
    if device is None or device.platform != "tpu":
        return [(np.float64, device, loose)]
    return [(np.float32, device, loose), wide]
