"""Run the solvers on padded NumPy data, in a precision that the process need not have enabled.

`jax.enable_x64` holds for one thread only, so a fit disturbs no other.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

import jaxdisc as jd
from jaxdisc._solve import solve_quietly
from jaxdisc.sklearn._padding import is_small, padded, padded_shape
from jaxdisc.sklearn._parameters import Options

# Float32 seldom proves a smaller gap than this, so trying would only cost a compilation.
_FINEST_SINGLE_TOL = 1e-5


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
    x: np.ndarray,
    positive: np.ndarray,
    weights: np.ndarray,
    Cs: np.ndarray,
    loss: jd.losses.Loss,
    options: Options,
) -> Planes:
    """Solve for every C, every row of `weights` and every row of `positive`, as one batch.

    Where the weights leave a plane only one class, the status is `ONE_CLASS`.
    """
    shape = padded_shape(*x.shape)
    kept = weights > 0
    two_sided = (kept @ positive.T) & (kept @ ~positive.T)
    batch = len(Cs), len(weights), len(positive)
    # Axes of length 1 are dropped, so that one problem gets the program made for one problem.
    unit = tuple(axis for axis, size in enumerate(batch) if size == 1)
    for dtype in _precisions(x, shape, options.tol):
        with jax.enable_x64(dtype is np.float64):
            result = solve_quietly(
                x=jax.device_put(padded(x, shape, dtype)),
                y=padded(positive, shape[:1], bool)[None, None].squeeze(unit),
                sample_weight=padded(weights, shape[:1], dtype)[None, :, None].squeeze(unit),
                C=padded(Cs, Cs.shape, dtype)[:, None, None].squeeze(unit),
                loss=loss,
                fit_intercept=options.fit_intercept,
                rtol=options.tol,
                max_steps=options.max_iter,
            )
        fields = *result.plane, result.objective, result.gap, result.steps, result.status
        w, b, objective, gap, steps, status = (_on_host(field, unit) for field in fields)
        if (status[:, two_sided] == jd.Status.CONVERGED).all():
            break
    if not np.isfinite(objective[:, two_sided]).all():
        raise ValueError(
            "the objective is beyond the range of float64; bring C, the weights and X nearer to 1"
        )
    status = np.where(two_sided, status, jd.Status.ONE_CLASS)
    support = np.expand_dims(np.asarray(result.dual)[..., : len(x)] > 0, unit)
    return Planes(w[..., : x.shape[1]], b, objective, gap, steps, status, support)


def max_margin(
    x: np.ndarray, positive: np.ndarray, kept: np.ndarray, options: Options
) -> jd.MarginBounds:
    """Bracket the margin of every row of `positive`, as one batch.

    It always takes float64, because classes that float32 can't tell apart need not overlap.
    """
    (n, d), shape = x.shape, padded_shape(*x.shape)
    unit = (0,) if len(positive) == 1 else ()
    with jax.enable_x64(True):
        result = _quietly(
            jd.max_margin,
            options,
            x=jax.device_put(padded(x, shape, np.float64)),
            y=padded(positive, shape[:1], bool).squeeze(unit),
            where=padded(kept, shape[:1], bool),
        )
    result = jax.tree.map(lambda field: _on_host(field, unit), result)
    w, b = result.plane
    return result._replace(plane=jd.Hyperplane(w[:, :d].copy(), b), witness=result.witness[:, :n])


def _precisions(x: np.ndarray, shape: tuple[int, int], tol: float | None) -> list[type]:
    """Return the dtypes to try in turn: float32 only where it loses no digit and saves time."""
    narrow = x.dtype in (np.float16, np.float32)
    if narrow and not is_small(shape) and (tol is None or tol >= _FINEST_SINGLE_TOL):
        return [np.float32, np.float64]
    return [np.float64]


def _quietly(solver: Callable[..., Any], options: Options, **arrays: Any) -> Any:
    """Call a solver that neither warns nor raises, so that the caller can word its status.

    A solver is quiet while it is traced. `jit` would then compile again for each `max_steps`,
    which must be a Python integer, but evaluating the trace runs the solver's own cached program.
    """
    fit_intercept, tol, max_iter = options
    call = functools.partial(solver, fit_intercept=fit_intercept, rtol=tol, max_steps=max_iter)
    trace, layout = jax.make_jaxpr(call, return_shape=True)(**arrays)
    results = jaxpr_as_fun(trace)(*jax.tree.leaves(arrays))
    return jax.tree.unflatten(jax.tree.structure(layout), results)


def _on_host(array: jax.Array, unit: tuple[int, ...]) -> np.ndarray:
    """Return a NumPy copy, in float64 if it holds floats, with its axes of length 1 restored."""
    return np.expand_dims(np.array(array, np.float64 if array.dtype.kind == "f" else None), unit)
