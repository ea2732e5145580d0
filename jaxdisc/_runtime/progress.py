"""A progress bar for a compiled loop, and a count of the steps of a direct solve."""

import contextlib
import contextvars
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

from jaxdisc._runtime.batching import batch_max

# The open bar for each total. Compiled programs are reused, so they can't own one.
_bars: dict[int, Any] = {}
_counter: contextvars.ContextVar[Any] = contextvars.ContextVar("counter", default=None)


def require_tqdm() -> None:
    """Fail before compiling if the bar can't be drawn."""
    if importlib.util.find_spec("tqdm") is None:
        raise ImportError("progress=True needs tqdm: install jaxdisc with the extra 'progress'")


def show_progress(steps: Array, total: int, *, last: bool = False) -> None:
    """Move the bar to the steps of the slowest problem, and close it if this is the `last` call."""
    jax.debug.callback(functools.partial(_draw, total, last), batch_max(steps))


@contextlib.contextmanager
def counting_steps() -> Iterator[None]:
    """Show each `count_step`. A solve doesn't know how many it will need, so there is no total."""
    require_tqdm()
    from tqdm.auto import tqdm

    with tqdm(desc="solve", unit="step") as counter:
        token = _counter.set(counter)
        try:
            yield
        finally:
            _counter.reset(token)


def count_step() -> None:
    """Note a step of one problem, or of a group of them."""
    if (counter := _counter.get()) is not None:
        counter.update()


def _draw(total: int, last: bool, steps: Array) -> None:
    from tqdm.auto import tqdm

    if total not in _bars:
        _bars[total] = tqdm(total=total, desc="fit", unit="step")
    _bars[total].update(max(int(steps) - _bars[total].n, 0))
    if last:
        _bars.pop(total).close()
