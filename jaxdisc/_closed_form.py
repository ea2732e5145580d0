"""What the closed forms share: the way they run, and what becomes of bad input."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxdisc._inputs.arguments import batch_shape, refuse_bad_input, refuse_sparse
from jaxdisc._inputs.data import (
    as_data,
    batch_rows,
    cleaned,
    input_status,
    kept_weights,
    refuse_large_square,
    with_shape,
)
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.direct import is_direct, run_directly
from jaxdisc._runtime.mesh import on_mesh
from jaxdisc._runtime.numerics import float_dtype, poison
from jaxdisc._runtime.programs import bounded_jit
from jaxdisc._runtime.tangents import kinked
from jaxdisc._status import ADVICE, Status

_ADVICE = ADVICE | {
    Status.NOT_FINITE: (
        "x holds NaN or inf, or values whose squares overflow; mend the rows or mask them with "
        "where="
    ),
    Status.BAD_C: "shrinkage must lie in [0, 1]",
    Status.ONE_CLASS: (
        "y holds only one class among the kept rows, so there are no two means to compare; "
        "add the other class"
    ),
}


def direct_or_compiled(
    layout: Callable[..., Any], maps: int
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function of arrays run in NumPy in a direct call, and as one program otherwise."""

    def decorate(run: Callable[..., Any]) -> Callable[..., Any]:
        compiled = bounded_jit(maps=maps)(on_mesh(layout)(run))
        return lambda *arrays: (
            run_directly(run, *arrays) if is_direct(arrays) else compiled(*arrays)
        )

    return decorate


def as_data_to_factor(
    name: str, x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike, where: ArrayLike
) -> tuple[Array, Rows]:
    """Return checked data for a function that factors its covariance."""
    refuse_sparse(x, name)
    x = with_shape(x)
    refuse_large_square(x, "use fewer features, or mean_difference", "a covariance")
    return as_data(x, y, sample_weight, where)


def prepared(x: Array, rows: Rows, rank: int) -> tuple[Array, Array, Array, Array]:
    """Return x as `cleaned`, and for a batch of this rank the positive rows, weights and statuses.

    Removed rows have weight 0, and an axis that an array shares has length 1.
    """
    dtype = float_dtype(x)
    rows = batch_rows(rows, rank, dtype)
    x, finite, _ = cleaned(x, rows)
    check = xp.broadcast_map(lambda rows: input_status(rows, finite, None, True), batch_shape(rows))
    weight = kept_weights(rows, xp.broadcast_to_rank(finite, rank + 1), dtype)
    return x, rows.signs(dtype) > 0, weight, check(rows)


def unless_bad(vectors: Array, status: Array) -> tuple[Array, Array]:
    """Return `[*B, d]` results, or NaN for bad input, and the status with any overflow noted.

    Such a NaN spoils only the gradients that use it.
    """
    overflowed = ~xp.all(xp.isfinite(vectors), axis=-1)
    status = xp.where((status == 0) & overflowed, int(Status.NOT_FINITE), status)
    bad = (status != 0)[..., None]
    value = poison(vectors, bad)
    if xp.has_derivatives:
        value = xp.straight_through(value, kinked(vectors, bad))
    return value, status


def refuse(status: Array, x: Array, rows: Rows) -> None:
    """In a direct call, raise for bad input."""
    refuse_bad_input(status, rows, x, _ADVICE)
