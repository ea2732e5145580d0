"""One way to call every optax optimizer, and to tell which of its planes is the answer.

Most optimizers have one plane. Three take gradients at a training iterate, and evaluate another:

- `lookahead` evaluates its slow parameters, and trains the fast ones.
- `sam` evaluates the parameters of its last outer step, and trains at an adversarial point.
- `schedule_free` evaluates an average x, and trains at y = b₁x + (1 − b₁)z.

An optimizer is an opaque pair of functions, so each is known by the records in its state. That
also finds it inside `chain`, `MultiSteps` and other wrappers.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.batching import select

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


# Users' pickles of a `SearchState` name this record, so it keeps its module and fields.
class WithIterate(NamedTuple):
    """An optimizer's state, beside a training iterate that can't be recovered from it."""

    iterate: Hyperplane
    inner_state: Any


def as_optimizer(optimizer: Any) -> optax.GradientTransformation:
    """Return `optimizer` as a gradient transformation, if it is an optimizer."""
    if isinstance(optimizer, optax.MultiSteps):
        # Its own `gradient_transformation()` drops the arguments of a line search.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be an optax optimizer such as optax.adam(1e-2), but is {optimizer!r}"
        )
    return optimizer


def held(plane: Hyperplane, fit_intercept: bool) -> Hyperplane:
    """Return the plane, through the origin if there is no intercept."""
    return plane if fit_intercept else Hyperplane(plane.w, jnp.zeros_like(plane.b))


def initial_state(optimizer: optax.GradientTransformation, plane: Hyperplane) -> Any:
    """Return the optimizer's state at one plane, with the dtypes of every later state."""
    layout = _state_layout(optimizer, plane)
    state = optimizer.init(_parameters(layout, plane, plane))
    _refuse_unsupported(state)
    state = jax.tree.map(lambda a: _cast_like(a, jnp.asarray(a)), state)
    return WithIterate(plane, state) if _find(state, optax.LookaheadState) or _sam(state) else state


def has_line_search(state: Any) -> bool:
    """Return whether the optimizer with this state searches along its steps."""
    return bool(_find(state, _LINE_SEARCHES))


def training_iterate(plane: Hyperplane, state: Any) -> Hyperplane:
    """Return where the optimizer wants its gradient. For most, that is the object `plane`."""
    if isinstance(state, WithIterate):
        return state.iterate
    if found := _find(state, contrib.ScheduleFreeState):
        b1, z = found[0].b1, _like(found[0].z, plane)
        return jax.tree.map(lambda x, z: x + (1 - b1) * (z - x), plane, z)
    return plane


def update(
    optimizer: optax.GradientTransformation,
    plane: Hyperplane,
    state: Any,
    value_fn: Callable[[Hyperplane], Array],
    value: Array,
    grad: Hyperplane,
    fit_intercept: bool,
) -> tuple[Hyperplane, Any, Array]:
    """Take one step, given `value_fn`'s value and gradient at the training iterate.

    Returns:
        The plane to evaluate, the new state, and whether the optimizer chose to wait.
    """
    iterate = training_iterate(plane, state)
    inner = state.inner_state if isinstance(state, WithIterate) else state
    params, grad = _parameters(inner, iterate, plane), _shaped(inner, grad)
    extra = _extra_arguments(inner, lambda p: value_fn(_like(p, plane)), value, grad)
    # optax mixes its own counters and scalars with the plane, whatever the caller's settings.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        try:
            updates, inner = optax.with_extra_args_support(optimizer).update(
                grad, inner, params, **extra
            )
        except (TypeError, ValueError) as error:
            if _find(inner, optax.LookaheadState):
                raise ValueError(
                    "optimizer has a lookahead that optax can't run. Its parameters are a pair, "
                    "and it passes on no loss, so it must be outermost and hold no line search"
                ) from error
            raise
        params = optax.apply_updates(params, updates)
        if isinstance(params, optax.LookaheadParams):
            iterate, evaluated, updates = params.fast, params.slow, updates.slow
        else:
            iterate, evaluated = params, _evaluated(inner, params)
    iterate, evaluated = (held(_like(p, plane), fit_intercept) for p in (iterate, evaluated))
    moved = WithIterate(iterate, inner) if isinstance(state, WithIterate) else inner
    return evaluated, jax.tree.map(_cast_like, moved, state), _waited(inner, updates)


def _evaluated(state: Any, iterate: Hyperplane) -> Hyperplane:
    if found := _find(state, contrib.ScheduleFreeState):
        return contrib.schedule_free_eval_params(found[0], iterate)
    if found := _sam(state):
        return select(found[0].steps_since_sync == 0, iterate, found[0].cache)
    return iterate


def _waited(state: Any, updates: Hyperplane) -> Array:
    """Return whether the step was none by choice, and not because a line search failed."""
    waited = jnp.all(updates.w == 0) & jnp.all(updates.b == 0)
    for line_search in _find(state, _LINE_SEARCHES):
        waited &= line_search.learning_rate != 0
    for sam in _sam(state):
        waited |= sam.steps_since_sync != 0
    return waited


def _extra_arguments(
    state: Any, value_fn: Callable[[Hyperplane], Array], value: Array, grad: Hyperplane
) -> dict[str, Any]:
    if _find(state, contrib.SAMState):  # It accepts no other.
        return {"grad_fn": lambda params, _: jax.grad(value_fn)(params)}
    hessian = {"obj_fn": value_fn} if _find(state, contrib.SophiaState) else {}
    return {"value": value, "grad": grad, "value_fn": value_fn, **hessian}


def _state_layout(optimizer: optax.GradientTransformation, plane: Hyperplane) -> Any:
    """Return the records of the optimizer's state, without its arrays."""
    # `lookahead` logs a warning unless it gets a pair. One that rejects a pair is no `lookahead`.
    with contextlib.suppress(Exception):
        return jax.eval_shape(optimizer.init, optax.LookaheadParams.init_synced(plane))
    return jax.eval_shape(optimizer.init, plane)


def _parameters(state: Any, iterate: Hyperplane, evaluated: Hyperplane) -> Any:
    """Return the parameters in the form that the optimizer takes."""
    if _find(state, optax.LookaheadState):
        return optax.LookaheadParams(_shaped(state, iterate), _shaped(state, evaluated))
    return _shaped(state, iterate)


def _shaped(state: Any, plane: Hyperplane) -> Hyperplane:
    """Give b an axis for `sm3`, which keeps its moments by axis and so has none for a scalar."""
    return Hyperplane(plane.w, plane.b[None]) if _find(state, optax.ScaleBySM3State) else plane


def _refuse_unsupported(state: Any) -> None:
    if _find(state, contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "optimizer is differentially private, so it needs a gradient for each row, but fit "
            "and search give it their mean; write the step with jax.vmap of jax.grad of margin_loss"
        )
    planes = [s.z for s in _find(state, contrib.ScheduleFreeState)] + [s.cache for s in _sam(state)]
    whole = all(isinstance(p, Hyperplane) and not _find(p, optax.MaskedNode) for p in planes)
    if len(planes) + len(_find(state, optax.LookaheadState)) > 1 or not whole:
        raise ValueError(
            "optimizer nests, masks or flattens lookahead, schedule_free or sam, so it has no one "
            "plane to evaluate; use only one of them, on the whole plane"
        )


def _sam(state: Any) -> list[Any]:
    """Return the states of `sam` whose adversarial steps are visible, as they are by default."""
    return [sam for sam in _find(state, contrib.SAMState) if sam.cache is not None]


def _find(tree: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Return the records of a kind, at any depth."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    found: list[Any] = [node for node in nodes if isinstance(node, kind)]
    return found + [inner for node in found for inner in _find(list(node), kind)]


def _like(params: Hyperplane, plane: Hyperplane) -> Hyperplane:
    return jax.tree.map(lambda new, old: _cast_like(new, old).reshape(old.shape), params, plane)


def _cast_like(new: Any, old: Array) -> Array:
    is_key = jax.dtypes.issubdtype(old.dtype, jax.dtypes.prng_key)
    return new if is_key else jnp.asarray(new).astype(old.dtype)
