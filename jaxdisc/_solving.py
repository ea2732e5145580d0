"""From checked arrays to a solver's result.

NumPy runs a solver as it is. A compiled program runs it in the float64 scope, under a rule for its
derivatives.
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

from jaxdisc._inputs import masks
from jaxdisc._inputs.batch import as_batch, batch_axes, sound_rows
from jaxdisc._inputs.data import as_exact_floats, finite_rows, rounded_unless_lost
from jaxdisc._inputs.narrowing import refuse_lost_integers
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime import plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.control_flow import varying_alike
from jaxdisc._runtime.direct import can_widen, is_direct, run_directly
from jaxdisc._runtime.numerics import given_rounding
from jaxdisc._runtime.scope import in_float64
from jaxdisc._runtime.sparse import Sparse, kept_rows
from jaxdisc._solvers import derivatives, stages
from jaxdisc._solvers.certificate import Anchor
from jaxdisc._solvers.derivatives import Data, Inputs, Optimum
from jaxdisc._solvers.design import COPIED, centred
from jaxdisc._solvers.driver import Outcome, minimise_all
from jaxdisc._solvers.job import Batch, Job
from jaxdisc._solvers.margin import Bracket, bracket_all
from jaxdisc._solvers.row_space import Span
from jaxdisc._status import Status, Verdict, is_bad_input

Shape = tuple[int, ...]
# Short of the largest margin, a row is taken to support it from this share of the greatest weight.
_SUPPORTING = 1e-3


class Problems(NamedTuple):
    """The arguments besides x. `separability` has no `rtol`."""

    rows: Rows
    C: Array
    rtol: Array | None
    max_steps: Array
    init: Hyperplane | None
    l1_ratio: Array | None = None
    factor: Array | None = None


class _Known(NamedTuple):
    """An optimum to differentiate. `bad` and `unsure` are as in `Inputs`."""

    optimum: Optimum
    bad: Array
    unsure: Array


def job_for(loss: Any, fit_intercept: bool, x: Any, dtype: Any) -> Job:
    """Return the job of x as it was given, with results in this dtype."""
    return Job(loss, fit_intercept, True, np.dtype(dtype), given_rounding(x))


def dispatch(
    run: Any,
    program: Any,
    options: Any,
    x: Any,
    arrays: Any,
    numpy: bool = True,
    classes: Any = None,
) -> Any:
    """Return `run(options, x, *arrays)` in NumPy where that may be, or else from its `program`.

    Both read x as it was given, unless the call is traced or on a TPU. The arrays start with
    the rows.
    """
    direct = is_direct((x, arrays))
    if not (direct or can_widen((x, arrays))):
        x = rounded_unless_lost(x, arrays[0], classes)
    refuse_lost_integers(x, arrays[0])
    if direct and numpy:
        return run_directly(functools.partial(run, options), x, *arrays)
    with jax.enable_x64(jnp.result_type(float).itemsize == 8 or x.dtype.itemsize == 8):
        return program(options, x, *arrays)


def minimise(job: Job, x: Any, problems: Problems) -> Outcome:
    """Solve a batch with the current backend. The status is unchecked."""
    return _run(minimise_all, job, x, problems)


def bracket(job: Job, x: Any, problems: Problems) -> Bracket:
    """Bracket the margins of a batch likewise. The job is a hinge, and C is 1."""
    return _run(bracket_all, job, x, problems)


def _run(solver: Any, job: Job, x: Any, problems: Problems) -> Any:
    """Give each argument the batch's axes, or 1 where it is shared, and run the solver."""
    rows, C, rtol, max_steps, init, ratio, factor = problems
    shape = batch_axes(job.loss, rows, init, C)
    shape = shape if ratio is None else np.broadcast_shapes(shape, ratio.shape)

    def ranked(a: Any, own: int = 0) -> Any:
        return a if a is None else xp.broadcast_to_rank(a, len(shape) + own)

    if init is not None:
        w = ranked(init.w, 1 + (job.size(x).classes > 1))
        init = Hyperplane(w, xp.broadcast_to(init.b, w.shape[:-1]))
    rows = Rows._make(ranked(a, 1) for a in rows)
    scalars = ranked(C), ranked(rtol), ranked(max_steps)
    problems = Problems(rows, *scalars, init, ranked(ratio), ranked(factor, 1))
    if xp.has_derivatives:
        return _traced(solver, job, shape, *varying_alike((x, problems)))
    # With no penalty, fewer rows could leave no room for a Hessian.
    if not job.penalised or (index := masks.few_kept(x, rows)) is None:
        return _solve(solver, job, shape, 1, x, problems)
    few, kept = masks.gathered_rows(x, rows, index)
    found = _solve(solver, job, shape, 1, few, problems._replace(rows=kept))
    field, classes = "dual" if solver is minimise_all else "witness", job.size(x).classes
    # A softmax gives a removed row the probabilities that pull on nothing.
    filler = (
        np.arange(classes)[:, None] == rows.y[..., None, :] if classes > 1 else np.zeros(len(x))
    )
    return found._replace(**{field: masks.scattered(getattr(found, field), index, filler)})


def _solve(solver: Any, job: Job, shape: Shape, copies: int, x: Any, problems: Problems) -> Any:
    dtype = xp.widest_float()
    x = as_exact_floats(x)
    finite = finite_rows(x)
    batch, used = _as_batch(job, problems, finite, dtype)
    # With no mask, a row that is not finite makes every problem bad, and only the rank of x is
    # worked out regardless. A GPU's factorisations may never return from a NaN.
    used = finite if used is None and not job.penalised else used
    return solver(
        job, x if used is None else masks.without_harm(x, used), used, batch, shape, copies
    )


def _as_batch(
    job: Job, problems: Problems, finite: Array, dtype: Any
) -> tuple[Batch, Array | None]:
    rows, C, rtol, max_steps, init, ratio, factor = problems
    needs_both = job.fit_intercept and rtol is not None
    labels, weight, C, status, used = as_batch(job.loss, needs_both, rows, C, finite, dtype)
    numbers = rtol, init, ratio, factor, rows.offset
    rtol, init, ratio, factor, offset = jax.tree.map(lambda a: a.astype(dtype), numbers)
    if ratio is not None:
        valid = (ratio >= 0) & (ratio <= 1)
        status = xp.where((status == 0) & ~valid, int(Status.BAD_C), status)
        ratio = xp.where(valid, ratio, 1)
    if factor is not None:
        valid = xp.all((factor >= 0) & (factor < xp.inf), axis=-1)
        valid = valid & (xp.sum(factor == 0, axis=-1) <= job.free)
        status = xp.where((status == 0) & ~valid, int(Status.BAD_C), status)
        factor = xp.where(valid[..., None], factor, 1)
    offset = None if offset is None else xp.where(xp.isfinite(offset), offset, 0)
    limits = rtol, max_steps.astype(xp.int32)
    return Batch(labels, weight, C, status, *limits, init, ratio, factor, offset), used


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _traced(solver: Any, job: Job, shape: Shape, x: Any, problems: Problems) -> Any:
    (n, d), size = x.shape, job.size(x)
    planes = (size.classes,) * (size.classes > 1)

    def like(*own: int, dtype: Any = job.dtype) -> Any:
        return ShapeDtypeStruct((*shape, *own), dtype)

    count, rows = like(dtype=jnp.int32), like(*planes, n)
    plane = Hyperplane(like(*planes, d), like(*planes))
    anchor = Anchor(rows, like(dtype=bool)) if job.polished else None
    results: Any = Outcome(plane, rows, like(), like(), count, count, anchor)
    if solver is bracket_all:
        results = Bracket(plane, like(), like(), rows, count, count, count, anchor)

    def run(mapped: Shape, x: Any, problems: Problems) -> Any:
        lanes = plan.short_queue if solver is bracket_all else plan.lanes
        return _for_each_x(
            functools.partial(_solve, solver, job), lanes(size), size, mapped, shape, x, problems
        )

    return in_float64(run, results, x, problems)


@functools.partial(_traced.defjvp, symbolic_zeros=True)
def _implicit_rule(solver: Any, job: Job, shape: Shape, primals: Any, tangents: Any) -> Any:
    (x, problems), size = primals, job.size(primals[0])
    found = _traced(solver, job._replace(polished=True), shape, x, problems)
    own = tangents[1]
    moving = tangents[0], own.C, own.rows.weight, own.l1_ratio, own.factor, own.rows.offset
    dx, *changes = (t if _is_moving(t) else None for t in moving)

    def changed(known: _Known) -> Optimum:
        def run(mapped: Shape, x: Any, own: Any) -> Optimum:
            return _for_each_x(
                functools.partial(_tangents, job), plan.lanes(size), size, mapped, shape, x, own
            )

        return in_float64(
            run, known.optimum, (x, dx), (problems._replace(init=None), changes, known)
        )

    zero = zero_from_primal(found, symbolic_zeros=True)
    if any(t is not None for t in (dx, *changes)):
        unsure = ~found.anchor.exact & (found.status == Status.CONVERGED) & (not job.loss.smooth)
        unsure = unsure | (not (job.loss.smooth or stages.has_room(size)))
        rule = _bracket_tangent if solver is bracket_all else _outcome_tangent
        zero = rule(job, found, zero, unsure, changed)
    return (
        (found, zero) if job.polished else (found._replace(anchor=None), zero._replace(anchor=None))
    )


def _outcome_tangent(
    job: Job, found: Outcome, zero: Any, unsure: Array, changed: Callable[[_Known], Optimum]
) -> Outcome:
    assert found.anchor is not None
    bad = is_bad_input(found.status) | (found.status == Status.UNBOUNDED)
    plane, dual, objective, e = changed(_Known(Optimum(*found[:3], found.anchor.e), bad, unsure))
    anchor = zero.anchor._replace(e=e)
    return zero._replace(plane=plane, dual=dual, objective=objective, anchor=anchor)


def _bracket_tangent(
    job: Job, found: Bracket, zero: Any, unsure: Array, changed: Callable[[_Known], Optimum]
) -> Bracket:
    """The margin is (2P)^-½ for a hinge whose C no multiplier reaches, and its α sums to 2P."""
    assert found.anchor is not None
    bad = found.verdict != int(Verdict.SEPARABLE)
    lower = jnp.where(bad, 1, found.lower)[..., None]
    mass, witness = lower**-2 / (1 + job.fit_intercept), jnp.where(bad[..., None], 0, found.witness)
    least = jnp.where(found.anchor.exact, 0, _SUPPORTING * jnp.max(witness, axis=-1))
    # Of e, a hinge's derivative reads only where it is 0.
    e = (witness <= least[..., None]).astype(witness.dtype)
    optimum = Optimum(found.plane, mass * witness, lower[..., 0] ** -2 / 2, e)
    plane, dalpha, dobjective, _ = changed(_Known(optimum, bad, unsure))
    growth = 2 * lower**2 * dobjective[..., None]
    margin = -(lower * growth)[..., 0] / 2
    return zero._replace(
        plane=plane, lower=margin, upper=margin, witness=dalpha / mass - witness * growth
    )


def _is_moving(tangent: Any) -> bool:
    constant = tangent is None or isinstance(tangent, SymbolicZero | Sparse)
    return not constant and tangent.dtype != jax.dtypes.float0


def _tangents(job: Job, shape: Shape, copies: int, given: Any, own: Any) -> Optimum:
    (x, dx), (problems, changes, known), dtype = given, own, xp.widest_float()
    dC, dweight, dratio, dfactor, doffset = changes
    x = as_exact_floats(x)
    finite, size = finite_rows(jax.lax.stop_gradient(x)), job.size(x)
    batch, used = _as_batch(job, problems, finite, dtype)
    # A bad problem gets harmless inputs, so that it adds 0 to a gradient that doesn't use it.
    x, span = kept_rows(x, finite), None
    design, centre = centred(x, used, job.fit_intercept, dtype)
    if not job.loss.smooth and stages.solves_in_span(size):
        span = Span.of(jax.lax.stop_gradient(x), centre, float(job.fit_intercept), used)
    if dx is not None:
        dx = kept_rows(dx.astype(x.dtype), finite if used is None else used)
    sound = sound_rows(problems.rows, finite, size.classes)
    dweight = None if dweight is None else jnp.where(sound, dweight, 0)
    doffset = None if doffset is None else jnp.where(batch.weight > 0, doffset, 0)
    data = Data(job, size, design, centre, span, dx)

    @jax.checkpoint  # Otherwise a gradient would keep the Hessians of every group.
    def one(operands: Any) -> Optimum:
        return derivatives.tangent(data, *operands)

    values = batch.labels, batch.C, batch.weight, batch.l1_ratio, batch.factor, batch.offset
    inputs = Inputs(*values, dC, dweight, dratio, dfactor, doffset, sound, known.bad, known.unsure)
    lanes = stages.final_stage(size, job.penalised).lanes if job.loss.smooth else plan.lanes(size)
    return xp.map_axes(one, (inputs, known.optimum), shape, range(len(shape)), lanes)


def _for_each_x(
    run: Callable[..., Any], lanes: int, size: Any, mapped: Shape, shape: Shape, x: Any, own: Any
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

    most = min(lanes // count, plan.group_size(6 * min(size.stored, COPIED)))
    return xp.map_axes(one, (x, own), mapped, axes, max(most, 1))
