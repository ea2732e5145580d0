"""One optax step on a margin loss."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxdisc import losses
from jaxdisc._inputs.arguments import (
    as_labelled,
    as_loss,
    as_plane,
    as_scalar,
    batch_shape,
    float_plane,
    refuse_bad_input,
)
from jaxdisc._measure.reductions import least_distance, rows_status
from jaxdisc._measure.rows import Rows
from jaxdisc._objective import LossLike, mean_loss
from jaxdisc._optimizers import (
    as_optimizer,
    has_line_search,
    held,
    initial_state,
    training_iterate,
    update,
)
from jaxdisc._plane import ArrayLike, Hyperplane, PlaneLike
from jaxdisc._runtime.batching import broadcast_map, select
from jaxdisc._runtime.convert import for_compiling
from jaxdisc._runtime.foreign import on_each_shard
from jaxdisc._runtime.mesh import joined, leading, on_mesh
from jaxdisc._runtime.numerics import poison
from jaxdisc._runtime.programs import MEDIUM, bounded_jit


class SearchState(NamedTuple):
    """The state of a `search`. It is a pytree, and can be pickled.

    Attributes:
        plane: The current plane. Where an optimizer trains one plane and evaluates another, as
            `lookahead` and `schedule_free` do, this is the one to evaluate.
        optimizer_state: What the optimizer carries between steps, for each plane of a batch.
    """

    plane: Hyperplane
    optimizer_state: Any


class SearchInfo(NamedTuple):
    """How `state.plane` did on a step's rows, before the step.

    Attributes:
        loss: Its `margin_loss + ½ l2 ‖w‖²`.
        margin: Its margin on the kept rows.
    """

    loss: Array
    margin: Array


class Search(NamedTuple):
    """The two functions that `search` returns.

    Attributes:
        init: `init(plane)` gives a `SearchState`.
        step: `step(state, x, y, *, sample_weight=None, where=None)` gives the next `SearchState`
            and a `SearchInfo`.
    """

    init: Callable[[PlaneLike], SearchState]
    step: Callable[..., tuple[SearchState, SearchInfo]]


def search(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    *,
    loss: LossLike | str = losses.logistic,
    l2: ArrayLike = 0.0,
    geometric: bool = False,
    fit_intercept: bool = True,
) -> Search:
    """Return `init` and `step` that minimise `margin_loss + ½ l2 ‖w‖²` in your own loop.

    The optimizer runs exactly as given, on one plane or separately on each of a batch. A step
    with every row masked reports NaN and leaves the state as it was.

    The optimizer gets whatever it asks for: the loss for a line search, the gradient function for
    `sam`, the objective for `sophia`. Three optimizers train one plane and evaluate another. Here
    and in `fit`, every result describes the one to evaluate, so don't convert it again:

    - For `lookahead` it is the slow parameters.
    - For `schedule_free` and its aliases it is that of `schedule_free_eval_params`.
    - For `sam` it is that of the last outer step, and never the adversarial point.

    These raise a `ValueError` that names the cause:

    - `dpsgd`, which needs a gradient for each row.
    - One of those three inside another, or `schedule_free` or `sam` on only part of the plane.
    - A `lookahead` that optax can't run: inside `MultiSteps`, or around a line search.

    Args:
        optimizer: Any optax optimizer.
        loss: A loss of `jaxdisc.losses` or its name, or any elementwise function of the margin.
        l2: The weight of the penalty. To match a given C, take `1 / (C Σs)` over all rows.
        geometric: Apply the loss to geometric margins.
        fit_intercept: If false, the plane goes through the origin.

    Returns:
        A record of two functions. `init(plane)` gives a state, whose plane is `state.plane`.
        `step(state, x, y, *, sample_weight=None, where=None)` gives the next state and `info`,
        where `info.loss` and `info.margin` describe the plane before the step.

    >>> s = jd.search(optax.sgd(1.0))
    >>> state, info = s.step(s.init(([0.0], 0.0)), [[-1.0], [1.0]], [0, 1])
    >>> state.plane.w
    Array([0.5], dtype=float32)
    """
    optimizer, loss = as_optimizer(optimizer), as_loss(loss, to_minimise=True)
    l2 = as_scalar("l2", l2, "finite and not negative", lambda v: 0 <= v < jnp.inf)

    def init(plane: PlaneLike) -> SearchState:
        return _init(as_plane(plane), optimizer, fit_intercept)

    def step(
        state: SearchState,
        x: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike = None,
        where: ArrayLike = None,
    ) -> tuple[SearchState, SearchInfo]:
        if not isinstance(state, SearchState):
            raise TypeError(f"state must come from init(plane), but is {type(state).__name__}")
        plane, x, rows = as_labelled(state.plane, x, y, sample_weight, where)
        if (shape := batch_shape(rows, plane.w)) != plane.w.shape[:-1]:
            raise ValueError(
                f"y, sample_weight and where make a batch of shape {shape}, but w has shape "
                f"{plane.w.shape}; pass init one plane for each problem"
            )
        state, info, status = _step(
            state, for_compiling(x), rows, l2, optimizer, loss, geometric, fit_intercept
        )
        refuse_bad_input(status, rows)
        return state, info

    return Search(init, step)


@bounded_jit("optimizer", "fit_intercept")
@on_mesh(lambda plane, *_: joined(leading(plane.w)))
def _init(
    plane: Hyperplane, optimizer: optax.GradientTransformation, fit_intercept: bool
) -> SearchState:
    plane = held(float_plane(plane), fit_intercept)
    begin = functools.partial(initial_state, optimizer)
    return SearchState(plane, broadcast_map(begin, plane.b.shape)(plane))


@bounded_jit("optimizer", "loss", "geometric", "fit_intercept", maps=MEDIUM)
@on_mesh(lambda state, *_: joined(leading(state.plane.w)))
def _step(
    state: SearchState,
    x: Array,
    rows: Rows,
    l2: Array,
    optimizer: optax.GradientTransformation,
    loss: LossLike,
    geometric: bool,
    fit_intercept: bool,
) -> tuple[SearchState, SearchInfo, Array]:
    def one(
        state: SearchState, rows: Rows, x: Array, l2: Array
    ) -> tuple[SearchState, SearchInfo, Array]:
        status = rows_status(rows)
        bad = (status != 0) | ~(l2 >= 0)

        def value_fn(plane: Hyperplane) -> Array:
            plane = held(plane, fit_intercept)
            penalty = l2.astype(plane.w.dtype) * plane.w * plane.w / 2
            return poison(mean_loss(plane, x, rows, loss, geometric) + jnp.sum(penalty), bad)

        iterate = training_iterate(*state)
        value, grad = jax.value_and_grad(value_fn)(iterate)
        moved = SearchState(*update(optimizer, *state, value_fn, value, grad, fit_intercept)[:2])
        value = value if iterate is state.plane else value_fn(state.plane)
        if rows.kept is not None:
            moved = select(jnp.any(rows.kept), moved, state)
        return moved, SearchInfo(value, poison(least_distance(state.plane, x, rows), bad)), status

    # Each plane has its own optimizer. One over all would couple them by clipping or line search.
    def each(state: SearchState, rows: Rows, x: Array, l2: Array) -> Any:
        return broadcast_map(functools.partial(one, x=x, l2=l2), state.plane.b.shape)(state, rows)

    rows = jax.tree.map(lambda a: lax.broadcast_to_rank(a, state.plane.w.ndim), rows)
    arrays = state, rows, x, l2
    return on_each_shard(each, *arrays) if has_line_search(state) else each(*arrays)
