"""A progress bar for a compiled loop."""

import functools
import importlib.util
from typing import Any

import jax
from jax import Array

from jaxdisc._runtime.batching import batch_max

# The open bar for each total. Compiled programs are reused, so they can't own one.
_bars: dict[int, Any] = {}


def require_tqdm() -> None:
    """Fail before compiling if the bar can't be drawn."""
    if importlib.util.find_spec("tqdm") is None:
        raise ImportError("progress=True needs tqdm: install jaxdisc with the extra 'progress'")


def show_progress(steps: Array, total: int, *, last: bool = False) -> None:
    """Move the bar to the steps of the slowest problem, and close it if this is the `last` call."""
    jax.debug.callback(functools.partial(_draw, total, last), batch_max(steps))


def _draw(total: int, last: bool, steps: Array) -> None:
    from tqdm.auto import tqdm

    if total not in _bars:
        _bars[total] = tqdm(total=total, desc="fit", unit="step")
    _bars[total].update(max(int(steps) - _bars[total].n, 0))
    if last:
        _bars.pop(total).close()
