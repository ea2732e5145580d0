"""Run the solvers quietly on NumPy data, in a precision that the process need not have enabled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdisc import Status, _max_margin, _solve
from jaxdisc._inputs.data import as_rtol
from jaxdisc._model.curve import is_built_in
from jaxdisc._model.rows import Rows
from jaxdisc._runtime.direct import on_host
from jaxdisc.losses import Loss
from jaxdisc.sklearn._data import Sample
from jaxdisc.sklearn._parameters import Options

# Float32 seldom proves a smaller gap than this.
_FINEST_SINGLE_TOL = 1e-5
# Up to this many entries, float32 would save no time that anyone notices.
_SMALL = 2**19


class Planes(NamedTuple):
    """The results of `jd.solve` that estimators keep. Each leads with `[Cs, folds, planes]`.

    `support` marks the rows whose multiplier is not 0.
    """

    w: Any
    b: Any
    objective: Any
    gap: Any
    steps: Any
    status: Any
    support: Any

    def pick(self, *index: Any) -> "Planes":
        """Return a part of the batch."""
        return Planes._make(field[index].copy() for field in self)


def solve(
    sample: Sample, weights: np.ndarray, Cs: np.ndarray, loss: Loss, options: Options
) -> Planes:
    """Solve for every C, every row of `weights` and every plane of the sample, as one batch.

    Where the weights leave a plane only one class, the status is `ONE_CLASS`.
    """
    kept, positive = weights > 0, sample.positive
    two_sided = (kept @ positive.T) & (kept @ ~positive.T)
    compiled = sample.device is not None or not is_built_in(loss)
    solver = _solve.compiled if compiled else _solve.minimise
    run = functools.partial(solver, _solve.Options(loss, options.fit_intercept, rounded_dual=False))
    for dtype in _precisions(sample.x, options.tol):
        # A value too large for float32 becomes inf, which the solver reports.
        with np.errstate(over="ignore"):
            x, weight, C = (np.asarray(a, dtype) for a in (sample.x, weights[:, None], Cs))
        arrays = x, Rows(positive, weight), C[:, None, None], as_rtol(options.tol, x)
        result = _run(run, compiled, sample.device, *arrays, options.max_iter)
        if (result.status[:, two_sided] == Status.CONVERGED).all():
            break
    w, b, objective, gap = (a.astype(float) for a in (*result.plane, result.objective, result.gap))
    if not np.isfinite(objective[:, two_sided]).all():
        raise ValueError(
            "the objective is beyond the range of float64; bring C, the weights and X nearer to 1"
        )
    status = np.where(two_sided, result.status, Status.ONE_CLASS)
    return Planes(w, b, objective, gap, result.steps, status, result.dual > 0)


def max_margin(sample: Sample, options: Options) -> Any:
    """Bracket the margin of every plane of the sample, as one batch of `MarginBounds`.

    It always takes float64, because classes that float32 can't tell apart need not overlap.
    """
    x, rows = np.asarray(sample.x, float), Rows(sample.positive, None, sample.weight > 0)
    compiled = sample.device is not None
    solver = _max_margin.compiled if compiled else _max_margin.bracket
    run = functools.partial(solver, options.fit_intercept)
    return _run(run, compiled, sample.device, x, rows, as_rtol(options.tol, x), options.max_iter)


def _run(run: Callable[..., Any], compiled: bool, device: Any, x: np.ndarray, *arrays: Any) -> Any:
    """Return a solver's result in NumPy arrays."""
    if not compiled:
        return on_host(run, x, *arrays)
    with jax.enable_x64(x.dtype == np.float64):  # This holds for one thread only.
        return jax.tree.map(np.array, run(jax.device_put(x, device), *arrays))


def _precisions(x: np.ndarray, tol: float | None) -> list[Any]:
    """Return the dtypes to try in turn: float32 only where it loses no digit and saves time."""
    narrow = x.dtype in (np.float16, np.float32)
    if narrow and x.size > _SMALL and (tol is None or tol >= _FINEST_SINGLE_TOL):
        return [np.float32, np.float64]
    return [np.float64]
