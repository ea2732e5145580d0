"""The loop of `fit`, the wrappers of optax's optimizers, and the coordinates they move in."""

from typing import NamedTuple

from jax import Array


# Pickles of a `Fit` name this record by this module.
class History(NamedTuple):
    """The loss and the margin at the start and after each step, then NaN: `[max_steps + 1]`."""

    loss: Array
    margin: Array
