"""The checks of `offset` and `penalty_factor`."""

from typing import Any

import numpy as np

from jaxdisc._inputs.arguments import as_unrounded, batch_shape, per_row, unless_column
from jaxdisc._inputs.columns import column
from jaxdisc._inputs.l1_ratio import refuse_kink
from jaxdisc._measure.rows import Rows
from jaxdisc._plane import ArrayLike
from jaxdisc._runtime.convert import is_hidden
from jaxdisc._runtime.costs import LARGEST_SQUARE

#: A program has room for this many unpenalised features, if it can't see which they are.
TRACED_FREE = 64


def with_offset(rows: Rows, offset: ArrayLike, x: Any, loss: Any) -> Rows:
    """Return the rows with a checked offset, which may be None."""
    if offset is None:
        return rows
    refuse_kink("offset", loss)
    offset = unless_column(as_unrounded("offset", offset), x)
    batch_shape(rows := rows._replace(offset=per_row("offset", offset, x)))
    return rows


def as_penalty_factor(factor: ArrayLike, x: Any, loss: Any) -> tuple[Any, int]:
    """Return the factors, and how many unpenalised features to make room for."""
    refuse_kink("penalty_factor", loss)
    factor, (n, d) = as_unrounded("penalty_factor", factor), x.shape
    if factor.shape != (d,):
        raise ValueError(
            f"penalty_factor has shape {factor.shape}, but x has shape {x.shape}: it needs one "
            "entry per feature, and for many such vectors jax.vmap"
        )
    if is_hidden(factor):
        return factor, min(n, d, TRACED_FREE)
    values = np.asarray(factor, float)
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        raise ValueError(
            f"penalty_factor must be finite and not negative, but is {values[bad][0]:.8g} for "
            f"{column(int(bad.argmax()))}"
        )
    if (free := int(np.sum(values == 0))) > (most := min(n, LARGEST_SQUARE // 2)):
        raise ValueError(
            f"penalty_factor leaves {free} features unpenalised, but x has shape {x.shape}, which "
            f"allows {most}; give them a small positive factor"
        )
    return factor, free
