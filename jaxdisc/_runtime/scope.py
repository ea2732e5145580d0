"""Run a function in float64 inside a program that was traced without x64.

`jax.enable_x64` inside `jit` breaks when `vmap` or `grad` later revisits the traced program. This
primitive keeps the function untraced until the program is lowered, and enters the scope there. Its
rules only wrap the function. So a solver is traced once, for a platform that is known, with every
`vmap` around it in view, and after the checks of `shard_map` and of strict promotion are over.

This is the only file that leans on `jax.interpreters`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jaxdisc._runtime import target
from jaxdisc._runtime.control_flow import varying_alike

Shape = tuple[int, ...]
#: Takes the sizes of the enclosing `vmap`s, and then arrays.
Function = Callable[..., Any]

scope_p = Primitive("jaxdisc_float64")
scope_p.multiple_results = True


def in_float64(function: Function, results: Any, *arguments: Any) -> Any:
    """Return `function(mapped, *arguments)`, rounded to the shapes and dtypes of `results`.

    `mapped` holds the size of each `vmap` around the call. Every argument gains a leading axis for
    each, of length 1 if it is not mapped there, and the results must lead with them too. The
    function closes over no array. On a TPU without x64 it runs with x64 off.
    """
    arrays, structure = jax.tree.flatten(arguments)
    types, layout = jax.tree.flatten(results)

    def flat(mapped: Shape, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(function(mapped, *jax.tree.unflatten(structure, arrays)))

    setting = target.current(), jnp.result_type(float) == jnp.float64
    return jax.tree.unflatten(layout, _bind(flat, types, arrays, mapped=(), setting=setting))


def mapped_shape(a: Any) -> Shape:
    """Return the shape of an array, with the axes that `vmap`s outside any `jit` hide."""
    while isinstance(a, jax.core.Tracer) and (hasattr(a, "val") or hasattr(a, "primal")):
        a = a.val if hasattr(a, "val") else a.primal
    return getattr(a, "shape", ())


def _bind(function: Function, types: Any, arrays: Sequence[Any], **context: Any) -> list[Array]:
    results = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types)

    def rounded(mapped: Shape, *arrays: Array) -> list[Array]:
        pairs = zip(function(mapped, *arrays), results, strict=True)
        return [a.astype(result.dtype) for a, result in pairs]

    return scope_p.bind(*varying_alike(list(arrays)), function=rounded, results=results, **context)


@scope_p.def_impl
def _without_jit(*arrays: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(scope_p.bind, **parameters))(*arrays)


@scope_p.def_abstract_eval
def _types(*arrays: Any, results: Any, **_: Any) -> list[Any]:
    whole = arrays[0].sharding.update(spec=jax.P())
    return [arrays[0].update(r.shape, r.dtype, False, sharding=whole) for r in results]


def _lowered(
    platform: str, ctx: Any, *arrays: Any, function: Function, mapped: Shape, setting: Any, **_: Any
) -> Any:
    chosen, x64 = setting
    wide = x64 or (chosen.plan.float64 and platform != "tpu")
    # An export passes symbolic sizes and the platform's index as default integers.
    integer = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64 if wide else 32))
    ctx = ctx.replace(
        dim_var_values=[stablehlo.convert(integer, v) for v in ctx.dim_var_values],
        avals_in=[jax.core.ShapedArray(a.shape, a.dtype) for a in ctx.avals_in],
    )
    with (
        target.using(chosen._replace(platform=platform)),
        jax.enable_x64(wide),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        return mlir.lower_fun(functools.partial(function, mapped))(ctx, *arrays)


def _batched(
    batch: Any, arrays: Any, axes: Any, *, function: Function, results: Any, **context: Any
) -> tuple[list[Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return _bind(function, results, arrays, **context), [None] * len(results)
    pairs = zip(arrays, axes, strict=True)
    arrays = [
        jnp.expand_dims(a, 0) if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs
    ]
    results = [jax.ShapeDtypeStruct((batch.size, *r.shape), r.dtype) for r in results]
    context["mapped"] = (batch.size, *context["mapped"])
    return _bind(function, results, arrays, **context), [0] * len(results)


def _of_some(function: Function, mapped: Shape, fixed: dict[int, Any], places: Any) -> Function:
    """Return `function` as one of the arguments at `places`. `fixed` holds the others by place."""

    def run(*moving: Array) -> Any:
        arguments = fixed | dict(zip(places, moving, strict=True))
        return function(mapped, *(arguments[i] for i in sorted(arguments)))

    return run


def _jvp(
    arrays: Any, tangents: Any, *, function: Function, results: Any, **context: Any
) -> tuple[list[Array], list[Array]]:
    moving, count = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero], len(arrays)

    def pushed(mapped: Shape, *given: Array) -> Any:
        partial = _of_some(function, mapped, dict(enumerate(given[:count])), moving)
        # A `vmap` may map an argument and not its tangent, or the reverse.
        pairs = [jnp.broadcast_arrays(given[i], given[count + k]) for k, i in enumerate(moving)]
        primals, changes = zip(*pairs, strict=True)
        return jax.jvp(partial, primals, changes)[1]

    changes = _bind(pushed, results, [*arrays, *(tangents[i] for i in moving)], **context)
    return _bind(function, results, arrays, **context), changes


def _transposed(
    cotangents: Any, *arrays: Any, function: Function, results: Any, **context: Any
) -> list[Any]:
    types = {i: a.aval for i, a in enumerate(arrays) if ad.is_undefined_primal(a)}
    known, rank = [i for i in range(len(arrays)) if i not in types], len(context["mapped"])
    used = [i for i, a in enumerate(cotangents) if type(a) is not ad.Zero]

    def of_used(*arguments: Any) -> list[Array]:
        found = function(*arguments)
        return [found[i] for i in used]

    def pulled(mapped: Shape, *given: Array) -> Any:
        partial = _of_some(of_used, mapped, dict(zip(known, given, strict=False)), list(types))
        # Each lane of a `vmap` that came after this rule has cotangents of its own.
        later = mapped[: len(mapped) - rank]
        out, pull = jax.vjp(partial, *(jnp.zeros(later + t.shape, t.dtype) for t in types.values()))
        pairs = zip(given[len(known) :], out, strict=True)
        return pull([jnp.broadcast_to(a, like.shape) for a, like in pairs])

    given = [*(arrays[i] for i in known), *(cotangents[i] for i in used)]
    found = dict(zip(types, _bind(pulled, types.values(), given, **context), strict=True))
    return [found.get(i) for i in range(len(arrays))]


# An export for several platforms asks for each one's rule by name.
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(scope_p, functools.partial(_lowered, _platform), _platform)
mlir.register_lowering(scope_p, functools.partial(_lowered, "other"))
batching.fancy_primitive_batchers[scope_p] = _batched
ad.primitive_jvps[scope_p] = _jvp
ad.primitive_transposes[scope_p] = _transposed
