"""The way into a function of planes and points: in NumPy if it can be, and otherwise compiled."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdisc._runtime.convert import for_compiling
from jaxdisc._runtime.direct import can_widen, is_direct, run_directly
from jaxdisc._runtime.mesh import on_mesh
from jaxdisc._runtime.numerics import HIGHEST, float_dtype, needs_float64
from jaxdisc._runtime.programs import bounded_jit

Function = Callable[..., Any]


def direct_or_compiled(layout: Function) -> Callable[[Function], Function]:
    """Return a decorator for `function(model, x, *arrays, **options)`, written against `xp`.

    The model is a plane or another record of numbers, and x is optional. The function works in
    the dtype that it gets the model in. That is float64 where float32 would round x, or in NumPy
    the model, unless the call is traced or on a TPU. Its results are then rounded to the dtype that
    JAX would give. Options are static, and `compiled=True` rules NumPy out.

    Args:
        layout: As in `on_mesh`. It takes the function's arguments.
    """

    def decorate(function: Function) -> Function:
        def cast(dtypes: Any, options: Any, model: Any, *arrays: Any) -> Any:
            working, result = dtypes
            model = jax.tree.map(lambda a: a.astype(working), model)  # No result may be a view.
            found = function(model, *arrays, **dict(options))
            return jax.tree.map(lambda a: a.astype(result) if _is_wider(a, result) else a, found)

        cast.__name__ = function.__name__
        sharded = on_mesh(lambda _, options, *arrays: layout(*arrays, **dict(options)))(cast)
        program = bounded_jit("dtypes", "options")(sharded)

        def run(*arrays: Any, compiled: bool = False, **options: Any) -> Any:
            given, static = [*jax.tree.leaves(arrays[0]), *arrays[1:2]], tuple(options.items())
            result, wide = jax.dtypes.canonicalize_dtype(float_dtype(*given)), np.dtype(np.float64)
            if not compiled and is_direct(arrays):
                _check_precision(options.get("precision"))
                working = wide if any(map(needs_float64, given)) else result
                return run_directly(functools.partial(cast, (working, result), static), *arrays)
            # An accelerator may be far slower in float64, so only x can ask for it.
            if any(map(needs_float64, arrays[1:2])) and can_widen(arrays):
                with jax.enable_x64(True):
                    return program((wide, result), static, *for_compiling(arrays))
            return program((result, result), static, *for_compiling(arrays))

        return run

    return decorate


def _check_precision(precision: Any) -> None:
    """Let JAX refuse a precision that it doesn't know, though NumPy has only one."""
    if precision not in (None, HIGHEST):
        jax.eval_shape(functools.partial(jnp.dot, precision=precision), np.ones(1), np.ones(1))


def _is_wider(a: Any, dtype: np.dtype) -> bool:
    return a.dtype == jnp.float64 and dtype != jnp.float64
