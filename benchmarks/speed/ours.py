"""Time jaxdisc's solvers, and find the optimum that every solver is scored against."""

import collections

import jax
import numpy as np

import jaxdisc as jd
from benchmarks.timing import least_time, once


def solve(loss, x, y, **options):
    """Call the solver of the loss of this name, which another process can be sent."""
    if loss == "softmax":
        return jd.solve_softmax(x, y, **options)
    if loss == "l1_logistic":
        return jd.solve(x, y, l1_ratio=1.0, **options)
    return jd.solve(x, y, loss=getattr(jd.losses, loss), **options)


def first_and_warm(run):
    """Return the time of a first call with nothing compiled, the best warm time, and the result."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.clear_caches()
    first, result = once(run)
    return first, least_time(once(run)[0], lambda: once(run)[0]), result


def tally(codes, kind=jd.Status):
    """Return a count of statuses or verdicts, as text."""
    counts = collections.Counter(kind(code).name for code in np.ravel(codes).tolist())
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def planes(result):
    """Return a result's planes as `[P, d + 1]`."""
    w, b = map(np.asarray, result.plane)
    return np.column_stack([w.reshape(b.size, -1), b.ravel()])


def optimum(problems, arguments):
    """Return the objectives of a tight `solve`, and their worst relative gap, both from NumPy.

    These objectives are no less than the optima, so what gap remains favours the peers.
    The calls are direct, so that on a CPU nothing is compiled for them.
    """

    def bracket(x, y, **options):
        each = zip(x, y, strict=True) if x.ndim == 3 else [(x, y)]
        results = [solve(problems.loss, *problem, **options) for problem in each]
        upper = problems.objective(np.concatenate([planes(result) for result in results]))
        duals = np.reshape([result.dual for result in results], (-1, problems.sign.shape[1]))
        return upper, float(np.max(1 - problems.lower_bound(duals) / upper))

    upper, gap = bracket(**arguments, rtol=3e-6)
    if not gap <= 1e-5:
        with jax.enable_x64():
            upper, gap = bracket(**arguments | {"x": problems.x.astype(float)}, rtol=1e-7)
    if not gap <= 1e-5:
        raise RuntimeError(f"the optimum is known only to {gap:.1e}, too loosely to score against")
    return upper, gap
