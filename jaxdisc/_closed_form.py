"""What the closed forms share: they decide in float64, round once, and mark bad input alike."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdisc._inputs.arguments import (
    batch_shape,
    refuse_bad_input,
    refuse_sparse,
)
from jaxdisc._inputs.data import (
    as_exact_floats,
    batch_rows,
    finite_rows,
    input_status,
    kept_weights,
    refuse_large_square,
    with_shape,
)
from jaxdisc._inputs.masks import without_harm
from jaxdisc._inputs.narrowing import refuse_lost_result
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import is_traced
from jaxdisc._runtime.mesh import on_mesh
from jaxdisc._runtime.numerics import float_dtype, given_rounding, matmul, poison
from jaxdisc._runtime.plan import group_size
from jaxdisc._runtime.programs import HEAVY, bounded_jit
from jaxdisc._runtime.scope import in_float64
from jaxdisc._runtime.tangents import kinked
from jaxdisc._solvers.rounding import Goal, nudged
from jaxdisc._solving import dispatch
from jaxdisc._status import ADVICE, Status, gathered, name_problem

#: A problem's centred rows, their factorisation and their derivatives hold about this many x.
COPIES = 8
# Rounding a result has spoiled it if most scores move by this share of their spread.
_SPOILED = 1e-2
# A coefficient moves by at most this many ulps, so that b rounds well.
_NUDGE = 255
_ADVICE = ADVICE | {
    Status.NOT_FINITE: (
        "x or the plane holds NaN or inf, or values so large that the result overflows; mend the "
        "rows or mask them with where="
    ),
    Status.BAD_C: "shrinkage must lie in [0, 1]",
    Status.ONE_CLASS: (
        "y holds only one class among the kept rows, so there are no two means to compare; "
        "add the other class"
    ),
}


class Job(NamedTuple):
    """The dtype of the results, and the rounding of x as it was given."""

    dtype: Any
    x_eps: float

    def narrows(self, x: Any) -> bool:
        """Return whether the results have fewer digits than x, so that rounding may spoil them."""
        return bool(x.dtype == np.float64 and self.dtype != np.float64)


@dataclasses.dataclass(frozen=True)
class Form:
    """A closed form.

    Attributes:
        run: `run(job, x, rows, *operands)` returns a vector and a status for each problem. The
            status is `STALLED` if rounding has spoiled the vector.
        shapes: `shapes(x, rows, *operands)` returns those of the vectors and the statuses. An
            eraser is one vector, with a status for each concept.
        record: `record(vectors, d)` is the user's result.
        layout: As in `on_mesh`, for the arguments of `shapes`.
        for_classes: How to do its job with more than two classes.
    """

    run: Callable[..., tuple[Array, Array]]
    shapes: Callable[..., tuple[tuple[int, ...], ...]]
    record: Callable[[Array, int], Any]
    layout: Callable[..., Any]
    for_classes: str


def factorable(name: str, x: ArrayLike) -> Any:
    """Return x, unless the function of this name can't factor its covariance."""
    refuse_sparse(x, name)
    x = with_shape(x)
    refuse_large_square(x, "use fewer features, or mean_difference", "a covariance")
    return x


def computed(form: Form, x: Any, rows: Rows, *operands: Any) -> Any:
    """Return a closed form of checked arguments. In a direct call, raise if there is none."""
    dtype = jax.dtypes.canonicalize_dtype(float_dtype(x))
    found = dispatch(result_of, _compiled, (form, dtype), x, (rows, *operands))
    return checked(form, dtype, x, rows, *found)


def checked(form: Form, dtype: Any, x: Any, rows: Rows, result: Any, status: Array) -> Any:
    """Return a form's result, unless its status can be seen to be a failure."""
    if not is_traced(status) and (codes := gathered(status)).any():
        refuse_bad_input(codes, rows, x, _ADVICE, form.for_classes)
        if (unsettled := codes == Status.MAX_STEPS).any():  # Only standard errors take steps.
            raise ValueError(
                f"{name_problem(unsettled)}Newton's steps reached no optimum from the plane; pass "
                "that of solve with C=inf, and check that any offset is in log odds"
            )
        refuse_lost_result(x, rows, dtype, name_problem(codes != 0))
    return result


def result_of(options: tuple[Form, Any], x: Any, *arrays: Any) -> tuple[Any, Array]:
    """Return the record and the unchecked status of a form, in a dtype, by the current backend."""
    form, job = options[0], Job(options[1], given_rounding(x))
    if xp.has_derivatives:
        vectors, status = _in_scope(form, job, x, arrays)
    else:
        vectors, status = form.run(job, x, *arrays)
    vectors = vectors.astype(job.dtype)
    overflowed = ~xp.all(xp.isfinite(vectors), axis=-1)
    sound = xp.all(status.reshape(*overflowed.shape, -1) == 0, axis=-1)
    status = xp.where(sound & overflowed, int(Status.NOT_FINITE), status)
    # The NaN of a bad problem spoils only the gradients that use it.
    bad = (~sound | overflowed)[..., None]
    value = poison(vectors, bad)
    if xp.has_derivatives:
        value = xp.straight_through(value, kinked(vectors, bad))
    return form.record(value, x.shape[1]), status


_compiled = bounded_jit("options", maps=HEAVY)(
    on_mesh(lambda options, *arrays: options[0].layout(*arrays))(result_of)
)


def _in_scope(form: Form, job: Job, x: Any, arrays: Any) -> tuple[Array, Array]:
    """Run a form in the float64 scope, and any `vmap` of it in groups of bounded size."""
    shapes = form.shapes(x, *arrays)
    most = group_size(COPIES * x.size * math.prod(shapes[0][:-1]))

    def run(mapped: tuple[int, ...], *operands: Any) -> tuple[Array, Array]:
        vectors, status = xp.map_axes(
            lambda own: form.run(job, *own), operands, mapped, range(len(mapped)), most
        )
        return vectors, status.astype(vectors.dtype)  # Only floats may be differentiated.

    results = [jax.ShapeDtypeStruct(shape, job.dtype) for shape in shapes]
    vectors, status = in_float64(run, results, x, *arrays)
    return vectors, xp.stop_gradient(status).astype(xp.int32)


def prepared(
    x: Array, rows: Rows, rank: int, needs_both: bool = True
) -> tuple[Array, Array, Array, Array]:
    """Return x as finite floats, and for a batch of this rank its labels, weights and statuses.

    Removed rows have weight 0, and an axis that an array shares has length 1.
    """
    x, dtype = as_exact_floats(x), xp.widest_float()
    rows, finite = batch_rows(rows, rank, dtype), finite_rows(xp.stop_gradient(x))
    # A row of weight 0 stays, since it has a derivative in that weight.
    used = finite if rows.where is None else finite & xp.any(rows.where, axis=tuple(range(rank)))
    check = xp.broadcast_map(
        lambda rows: input_status(rows, finite, None, needs_both), batch_shape(rows)
    )
    weight = kept_weights(rows, xp.broadcast_to_rank(finite, rank + 1), dtype)
    return without_harm(x, used), rows.y.astype(dtype) > 0, weight, check(rows)


def keeps_scores(
    x: Any, share: Array, centre: Array, w: Array, error: Array, shift: Array
) -> Array:
    """Return whether most rows keep their scores, given errors in K planes' w and centre's scores.

    A few far rows may not. Their terms cancel beyond the digits of any plane.
    """
    both = xp.concatenate([w, error])
    scores, errors = (xp.products(both, x) - matmul(both, centre)[:, None]).reshape(2, len(w), -1)
    allowed = _SPOILED * xp.max(matmul(xp.abs(scores), share))
    return xp.sum(xp.where(xp.all(xp.abs(errors + shift) <= allowed, axis=0), 0, share)) <= 0.5


def rounded_planes(
    job: Job, x: Array, share: Array, centre: Array, w: Array, score: Array
) -> tuple[Array, Array]:
    """Return `[K, d + 1]` planes, given the centre's scores, and whether the result holds them."""
    exact = xp.concatenate([w, (score - matmul(w, centre))[:, None]], axis=1)
    if not job.narrows(x):
        return exact, xp.ones((), bool)
    x, share, centre, w, score = xp.stop_gradient((x, share, centre, w, score[:, None]))
    goal = Goal(centre, xp.zeros((), w.dtype), job.dtype, job.x_eps, wants_e=False)
    new = goal.rounded(w)
    new, b = nudged(goal, new, score - matmul(new, centre)[:, None], _NUDGE)
    # The score itself can be held no closer than its own rounding.
    shift = goal.rounded(b) - b
    shift = xp.where(xp.abs(shift) > goal.eps * xp.abs(score), shift, 0)
    held = keeps_scores(x, share, centre, w, new - w, shift) | ~xp.all(xp.isfinite(shift))
    return xp.straight_through(xp.concatenate([new, b], axis=1), exact), held
