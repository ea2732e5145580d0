"""The names of a frame's columns, kept for the messages of the call that was given it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from jaxdisc._runtime.convert import is_frame

Function = TypeVar("Function", bound=Callable[..., Any])

_names: contextvars.ContextVar[Any] = contextvars.ContextVar("column names", default=None)


@contextlib.contextmanager
def column_names(names: Any) -> Iterator[None]:
    """Let messages call the columns by these names, or with None by their numbers."""
    token = _names.set(names)
    try:
        yield
    finally:
        _names.reset(token)


def names_columns(function: Function) -> Function:
    """Let the messages of `function(x, ...)` name the columns of x, if it is a frame."""

    @functools.wraps(function)
    def run(x: Any, *arguments: Any, **options: Any) -> Any:
        with column_names(x.columns if is_frame(x) else None):
            return function(x, *arguments, **options)

    return cast(Function, run)


def column(j: int) -> str:
    """Return what to call column j in a message."""
    names = _names.get()
    return f"column {j if names is None else list(names)[j]!r} of x"
