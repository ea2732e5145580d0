"""Run the solvers quietly on NumPy data, in a precision that the process need not have enabled."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdisc import Hyperplane, Status, _max_margin, _solve
from jaxdisc._inputs.data import as_rtol
from jaxdisc._model.curve import is_built_in
from jaxdisc._model.rows import Rows
from jaxdisc._runtime.convert import as_matrix
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.direct import on_host
from jaxdisc.losses import Loss
from jaxdisc.sklearn._data import Sample
from jaxdisc.sklearn._parameters import Options

# Float32 seldom proves a smaller gap than this.
_FINEST_SINGLE_TOL = 1e-5
# Up to this many entries, float32 would save no time that anyone notices.
_SMALL = 2**19

#: The w and b to start from, whose leading axes broadcast to `[Cs, folds, planes]`.
Start = tuple[np.ndarray, np.ndarray]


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
    sample: Sample,
    weights: np.ndarray,
    Cs: np.ndarray,
    loss: Loss,
    options: Options,
    start: Start | None = None,
) -> Planes:
    """Solve for every C, every row of `weights` and every plane of the sample, as one batch.

    Where the weights leave a plane only one class, the status is `ONE_CLASS`.
    """
    kept, positive = weights > 0, sample.positive
    two_sided = (kept @ positive.T) & (kept @ ~positive.T)
    given = as_matrix(sample.x)
    static = _solve.Options(loss, options.fit_intercept, rounded_dual=False)
    for dtype in _precisions(given, options.tol):
        # A value too large for float32 becomes inf, which the solver reports.
        with np.errstate(over="ignore"):
            init = start and Hyperplane._make(np.asarray(a, dtype) for a in start)
            x, weight, C = (
                _as_floats(given, dtype),
                weights[:, None].astype(dtype),
                Cs.astype(dtype),
            )
        limits = as_rtol(options.tol, x), options.max_iter
        arrays = Rows(positive, weight), C[:, None, None], *limits, init
        device = sample.device if dtype == np.float32 else None
        if device is None and is_built_in(loss):
            result = on_host(functools.partial(_solve.minimise, static), x, *arrays)
        else:
            result = _compiled(static, device or _host_device(), x, *arrays)
        if (result.status[:, two_sided] == Status.CONVERGED).all():
            break
    w, b, objective, gap = (a.astype(float) for a in (*result.plane, result.objective, result.gap))
    if not np.isfinite(objective[:, two_sided]).all():
        raise ValueError(
            "the objective is beyond the range of float64; bring C, the weights and X nearer to 1"
        )
    status = np.where(two_sided, result.status, Status.ONE_CLASS)
    return Planes(w, b, objective, gap, result.steps, status, result.dual > 0)


def solve_path(
    sample: Sample, weights: np.ndarray, Cs: np.ndarray, loss: Loss, options: Options
) -> Planes:
    """Return what `solve` does. Where it is faster, each C starts from the planes of the one below.

    That saves a smooth loss a quarter of its steps or more. One batch saves more if it can share a
    Hessian, and spreads the overhead of small problems.
    """
    if not loss.smooth or Size.of(as_matrix(sample.x)).factored:
        return solve(sample, weights, Cs, loss, options)
    path, start = {}, None
    for i in np.argsort(Cs):
        path[i] = solve(sample, weights, Cs[[i]], loss, options, start)
        start = path[i].w, path[i].b
    return Planes._make(map(np.concatenate, zip(*(path[i] for i in sorted(path)), strict=True)))


def max_margin(sample: Sample, options: Options) -> Any:
    """Bracket the margin of every plane of the sample, as one batch of `MarginBounds`.

    It always takes float64, because classes that float32 can't tell apart need not overlap.
    """
    x, rows = _as_floats(as_matrix(sample.x), float), Rows(sample.positive, None, sample.weight > 0)
    run = functools.partial(_max_margin.bracket, options.fit_intercept)
    return on_host(run, x, rows, as_rtol(options.tol, x), options.max_iter)


def _as_floats(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _compiled(options: _solve.Options, device: Any, x: Any, *arrays: Any) -> Any:
    """Return the result of `solve` on a device, in NumPy arrays."""
    with jax.enable_x64(x.dtype == np.float64):  # This holds for one thread only.
        return jax.tree.map(np.array, _solve.compiled(options, jax.device_put(x, device), *arrays))


def _host_device() -> Any:
    """Return the CPU, or the default device if JAX was told to leave the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def _precisions(x: Any, tol: float | None) -> list[Any]:
    """Return the dtypes to try in turn: float32 only where it loses no digit and saves time."""
    narrow = x.dtype in (np.float16, np.float32)
    if narrow and x.size > _SMALL and (tol is None or tol >= _FINEST_SINGLE_TOL):
        return [np.float32, np.float64]
    return [np.float64]
