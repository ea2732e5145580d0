"""Compile like `jax.jit`, but keep only the programs that were used most recently.

Each compiled program holds memory maps, and a Linux process aborts when it needs more than 65,530.
"""

import dataclasses
import functools
import gc
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxdisc._runtime import target
from jaxdisc._runtime.control_flow import varying_alike
from jaxdisc._runtime.scope import mapped_shape

Function = TypeVar("Function", bound=Callable[..., Any])

# About the most maps that one program holds: an evaluation, a step of an optimizer, a whole solver.
LIGHT, MEDIUM, HEAVY = 100, 500, 2000
# Room for ten solvers and forty evaluations. Over half of Linux's limit is left to the user.
BUDGET = 10 * HEAVY + 40 * LIGHT
# Programs go only once they are this far over the budget, so one garbage collection frees many.
SLACK = 20 * LIGHT


@dataclasses.dataclass
class _Program:
    run: Callable[..., Any]
    maps: int
    last_used: int


_programs: dict[Hashable, _Program] = {}
_clock = itertools.count()
_lock = threading.Lock()  # Held to add or drop. A lookup is atomic, and needs none.


def bounded_jit(*static_argnames: str, maps: int = LIGHT) -> Callable[[Function], Function]:
    """Return a decorator that stands in for `jax.jit`, for calls with positional arguments.

    It chooses the call's target. Each combination of that, static arguments, shapes and dtypes
    takes `maps` of one shared budget.
    Traced calls count too, because `grad` and `vmap` compile when they run outside `jit`.
    """

    def decorate(function: Function) -> Function:
        names = list(inspect.signature(function).parameters)
        static = [names.index(name) for name in static_argnames]

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            leaves, signature = _signature(arguments, static)
            chosen = target.of(leaves)
            key = function, signature, chosen
            program = _programs.get(key) or _add(key, _own_jit(function, static), maps)
            program.last_used = next(_clock)
            with target.using(chosen):
                return program.run(*arguments)

        return cast(Function, run)

    return decorate


def _signature(arguments: tuple[Any, ...], static: list[int]) -> tuple[list[Any], Hashable]:
    """Return the arrays, and a key of the static arguments and the others' shapes and dtypes."""
    dynamic, key = list(arguments), []
    for i in static:
        key.append(dynamic[i])
        dynamic[i] = None
    leaves, structure = jax.tree_util.tree_flatten(dynamic)
    for a in leaves:
        key += getattr(a, "shape", ()), mapped_shape(a), getattr(a, "dtype", type(a))
    return leaves, (structure, *key)


def _own_jit(function: Callable[..., Any], static: list[int]) -> Callable[..., Any]:
    """Return a `jit` that takes its programs with it when it is dropped.

    JAX keeps them for as long as the Python function lives, so each `jit` gets a new one.
    """

    @functools.wraps(function)
    def copy(*arguments: Any) -> Any:
        # Under `disable_jit` nothing else turns the host's arrays into JAX's.
        arrays = {i: a for i, a in enumerate(arguments) if i not in static}
        arrays = varying_alike(jax.tree.map(jnp.asarray, arrays))
        return function(*(arrays.get(i, a) for i, a in enumerate(arguments)))

    return jax.jit(copy, static_argnums=static)


def _add(key: Hashable, run: Callable[..., Any], maps: int) -> _Program:
    """Keep a program, and drop the oldest that don't fit. A call that is running holds its own."""
    with _lock:
        program = _programs.setdefault(key, _Program(run, maps, next(_clock)))
        held = sum(kept.maps for kept in _programs.values())
        if held <= BUDGET + SLACK:
            return program
        while held > BUDGET:
            oldest = min(_programs.items(), key=lambda item: item[1].last_used)[0]
            held -= _programs.pop(oldest).maps
    gc.collect()  # Some traces hold reference cycles, which keep their programs alive.
    return program
