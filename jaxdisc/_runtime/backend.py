"""One method, two ways to run it: `xp` is JAX, or NumPy within `in_numpy`.

A method is written for one problem, against `xp`. Both backends give it the array functions under
NumPy's names, the loops, and the few operations in which they differ, and both can run it on a
batch of problems. `numpy_backend` lists them all.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

_imported = functools.cache(importlib.import_module)


class _Backend(threading.local):
    module = "jaxdisc._runtime.jax_backend"

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(_imported(self.module), name)
        return value


xp: Any = _Backend()
# What earlier calls have looked up in NumPy's backend.
_numpy = {"module": "jaxdisc._runtime.numpy_backend"}


@contextlib.contextmanager
def in_numpy() -> Iterator[None]:
    """Make `xp` NumPy in this thread. As in JAX, NaN and inf are then values and not warnings."""
    before = dict(vars(xp))
    vars(xp).clear()
    vars(xp).update(_numpy)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _numpy.update(vars(xp))
        vars(xp).clear()
        vars(xp).update(before)
