"""From checked arrays to a solution, for the smooth losses and the softmax.

NumPy runs `minimise` as it is. A compiled program runs it in the float64 scope, under a rule for
its derivatives.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxdisc._inputs.batch import as_batch, batch_axes, sound_rows
from jaxdisc._inputs.data import finite_rows
from jaxdisc._model.rows import Rows
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.control_flow import varying_alike
from jaxdisc._runtime.scope import in_float64
from jaxdisc._runtime.sparse import Sparse, kept_rows
from jaxdisc._solvers import derivatives, stages
from jaxdisc._solvers.derivatives import Inputs, Optimum
from jaxdisc._solvers.design import COPIED, centred
from jaxdisc._solvers.driver import Batch, Job, Outcome, minimise_all
from jaxdisc._status import Status, is_bad_input

Shape = tuple[int, ...]


class Problems(NamedTuple):
    """The arguments besides x. Each leads with the batch's axes, or with 1 where it is shared."""

    rows: Rows
    C: Array
    rtol: Array
    max_steps: Array
    init: Hyperplane | None


def minimise(job: Job, x: Any, rows: Rows, C: Any, rtol: Any, max_steps: Any, init: Any) -> Outcome:
    """Solve a batch with the current backend. The status is unchecked."""
    shape, planes = batch_axes(job.loss, rows, init, C), (job.size(x).classes > 1)

    def ranked(a: Array, own: int) -> Array:
        return xp.broadcast_to_rank(a, len(shape) + own)

    rows = Rows._make(a if a is None else ranked(a, 1) for a in rows)
    if init is not None:
        w = ranked(init.w, 1 + planes)
        init = Hyperplane(w, xp.broadcast_to(init.b, w.shape[:-1]))
    problems = Problems(rows, ranked(C, 0), ranked(rtol, 0), ranked(max_steps, 0), init)
    if xp.has_derivatives:
        return _traced(job, shape, *varying_alike((x, problems)))
    return _minimise(job, shape, 1, x, problems)


def _minimise(job: Job, shape: Shape, copies: int, x: Any, problems: Problems) -> Outcome:
    dtype, (rows, C, rtol, max_steps, init) = xp.widest_float(), problems
    x = _as_exact_floats(x, dtype)
    finite = finite_rows(x)
    labels, weight, C, status, used = as_batch(job.loss, job.fit_intercept, rows, C, finite, dtype)
    init = init and Hyperplane(init.w.astype(dtype), init.b.astype(dtype))
    batch = Batch(labels, weight, C, status, rtol.astype(dtype), max_steps.astype(xp.int32), init)
    # With no mask, a row that is not finite makes every problem bad, and only the rank of x is
    # worked out regardless. A GPU's factorisations may never return from a NaN.
    used = finite if used is None and not job.penalised else used
    return minimise_all(job, x if used is None else kept_rows(x, used), used, batch, shape, copies)


def _as_exact_floats(x: Any, widest: Any) -> Any:
    """Return x in the narrower float that holds it, without copying it if it has that."""
    dtype = np.float32 if x.dtype.itemsize < 4 or x.dtype == np.float32 else widest
    return x if x.dtype == dtype else x.astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _traced(job: Job, shape: Shape, x: Any, problems: Problems) -> Outcome:
    (n, d), size = x.shape, job.size(x)
    planes = (size.classes,) * (size.classes > 1)

    def like(*own: int, dtype: Any = job.dtype) -> Any:
        return ShapeDtypeStruct((*shape, *own), dtype)

    count, rows = like(dtype=jnp.int32), like(*planes, n)
    plane, e = Hyperplane(like(*planes, d), like(*planes)), rows if job.polished else None

    def run(mapped: Shape, x: Any, problems: Problems) -> Outcome:
        return _for_each_x(functools.partial(_minimise, job), size, mapped, shape, x, problems)

    return in_float64(run, Outcome(plane, rows, like(), like(), count, count, e), x, problems)


@functools.partial(_traced.defjvp, symbolic_zeros=True)
def _implicit_rule(job: Job, shape: Shape, primals: Any, tangents: Any) -> tuple[Outcome, Outcome]:
    (x, problems), size = primals, job.size(primals[0])
    found = _traced(job._replace(polished=True), shape, x, problems)
    moving = tangents[0], tangents[1].C, tangents[1].rows.weight
    dx, dC, dweight = (t if _is_moving(t) else None for t in moving)
    optimum, zero = Optimum(*found[:3], found.e), zero_from_primal(found, symbolic_zeros=True)
    if not (dx is None and dC is None and dweight is None):

        def run(mapped: Shape, x: Any, own: Any) -> Optimum:
            return _for_each_x(functools.partial(_tangents, job), size, mapped, shape, x, own)

        own = problems.rows, problems.C, dC, dweight, found.status, optimum
        zero = zero._replace(**in_float64(run, optimum, (x, dx), own)._asdict())
    return (found, zero) if job.polished else (found._replace(e=None), zero._replace(e=None))


def _is_moving(tangent: Any) -> bool:
    constant = tangent is None or isinstance(tangent, SymbolicZero | Sparse)
    return not constant and tangent.dtype != jax.dtypes.float0


def _tangents(job: Job, shape: Shape, copies: int, given: Any, own: Any) -> Optimum:
    (x, dx), (rows, C, dC, dweight, status, optimum), dtype = given, own, xp.widest_float()
    x = _as_exact_floats(x, dtype)
    finite = finite_rows(jax.lax.stop_gradient(x))
    labels, weight, C, _, used = as_batch(job.loss, job.fit_intercept, rows, C, finite, dtype)
    # A bad problem gets harmless inputs, so that it adds 0 to a gradient that doesn't use it.
    design, centre = centred(kept_rows(x, finite), used, job.fit_intercept, dtype)
    if dx is not None:
        dx = kept_rows(dx.astype(x.dtype), finite if used is None else used)
    size, bad = job.size(x), is_bad_input(status) | (status == Status.UNBOUNDED)
    sound = sound_rows(rows, finite, size.classes)
    dweight = None if dweight is None else jnp.where(sound, dweight, 0)

    @jax.checkpoint  # Otherwise a gradient would keep the Hessians of every group.
    def one(operands: Any) -> Optimum:
        return derivatives.tangent(job, size, design, centre, dx, *operands)

    operands = Inputs(labels, C, weight, dC, dweight, sound, bad), optimum
    lanes = stages.final_stage(size, job.penalised).lanes
    return xp.map_axes(one, operands, shape, range(len(shape)), lanes)


def _for_each_x(
    run: Callable[..., Any], size: Any, mapped: Shape, shape: Shape, x: Any, own: Any
) -> Any:
    """Return `run(batch, copies, x, own)` under some `vmap`s, in groups of bounded size.

    A `vmap` that shares x becomes one more axis of the batch, and shares what a batch would.
    """
    axes = plan.varying_axes(x, len(mapped))
    sharing = tuple(length for axis, length in enumerate(mapped) if axis not in axes)
    copies, count = math.prod(mapped[axis] for axis in axes), math.prod(sharing + shape)

    def one(operands: Any) -> Any:
        x = jax.tree.map(lambda a: a.reshape(a.shape[len(sharing) :]), operands[0])
        return run(sharing + shape, copies, x, operands[1])

    most = min(plan.lanes(size) // count, plan.group_size(6 * min(size.stored, COPIED)))
    return xp.map_axes(one, (x, own), mapped, axes, max(most, 1))
