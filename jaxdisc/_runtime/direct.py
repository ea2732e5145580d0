"""Run a method at once in NumPy, where nothing asks for a compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

# `xp` would import its backend on first use, which a first call must not wait for.
from jaxdisc._runtime import numpy_backend, target  # noqa: F401
from jaxdisc._runtime.backend import in_numpy
from jaxdisc._runtime.convert import is_traced
from jaxdisc._runtime.target import on_one_cpu

_PROBE = np.zeros((), np.float32)


def is_direct(arrays: Any) -> bool:
    """Return whether a call is under no transformation, and all its arrays lie on one CPU."""
    # `jit` traces a call even if it closes over all the arguments, and then traces this too.
    return on_one_cpu(arrays) and on_one_cpu(jax.device_put(_PROBE))


def can_widen(arrays: Any) -> bool:
    """Return whether a call that must compile may turn x64 on: it is not traced, nor on a TPU."""
    leaves = jax.tree.leaves(arrays)
    traced = any(map(is_traced, leaves)) or is_traced(jax.device_put(_PROBE))
    return not traced and target.of(leaves).plan.float64


def on_host(run: Callable[..., Any], *arrays: Any) -> Any:
    """Return `run(*arrays)`, with NumPy as `xp` and with arguments and results in NumPy."""
    _keep_freed_memory()
    with in_numpy():
        return jax.tree.map(np.asarray, run(*jax.tree.map(lambda a: np.asarray(a)[()], arrays)))


def run_directly(run: Callable[..., Any], *arrays: Any) -> Any:
    """Return `on_host(run, *arrays)` as JAX arrays, beside any argument that has a fixed device."""
    fixed = (a for a in jax.tree.leaves(arrays) if isinstance(a, jax.Array) and a.committed)
    return jax.device_put(on_host(run, *arrays), next((min(a.devices()) for a in fixed), None))


# glibc 2.36 hands large temporaries back to the system, which takes longer than computing
# them, until it has seen one large array freed. This one is never touched, so it costs nothing.
@functools.cache
def _keep_freed_memory() -> None:
    np.empty(2**25 - 2**16, np.uint8)
