"""What is known of each row besides x, and which rows are at fault."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import float_dtype
from jaxdisc._status import Status


class Rows(NamedTuple):
    """What is known of each row besides x. Each field is `[..., n]` or None.

    Only a regression has an `offset`, which is added to each row's score.
    """

    y: Any = None
    weight: Any = None
    where: Any = None
    offset: Any = None

    @property
    def kept(self) -> Any:
        """Which rows count, or None if all do."""
        if self.weight is None:
            return self.where
        weighted = self.weight != 0
        return weighted if self.where is None else weighted & self.where

    def signs(self, dtype: jnp.dtype) -> Array:
        """Return the labels as ±1. Filler labels get a sign too, never a NaN."""
        return 2 * (self.y.astype(dtype) > 0).astype(dtype) - 1


def row_flags(rows: Rows) -> list[Array]:
    """Flag rows with a label outside {0, 1}, with one outside {-1, 1}, and with a bad weight."""
    y = rows.y.astype(float_dtype(rows.y))
    flags = [(y != 1) & (y != 0), (y != 1) & (y != -1)]
    if rows.weight is None:
        return flags
    weight = rows.weight.astype(float_dtype(rows.weight))
    return [*flags, ~xp.isfinite(weight) | (weight < 0)]


def row_faults(rows: Rows) -> Array:
    """Return which of the `row_flags` some kept row has, along a last axis."""
    kept = True if rows.kept is None else rows.kept
    found = [xp.any(flags & kept, axis=-1) for flags in row_flags(rows)]
    shape = np.broadcast_shapes(*(a.shape for a in found))
    return xp.stack([xp.broadcast_to(a, shape) for a in found], axis=-1)


def fault_status(faults: Array) -> Array:
    """Return the status given which `row_flags` some kept row has. It is 0 for good rows."""
    status = xp.where(xp.any(faults[..., 2:], axis=-1), int(Status.BAD_WEIGHTS), xp.int32(0))
    return xp.where(faults[..., 0] & faults[..., 1], int(Status.BAD_LABELS), status)
