"""The checks of `l1_ratio`."""

from typing import Any

import numpy as np

from jaxdisc._inputs.arguments import as_parameter
from jaxdisc._plane import ArrayLike
from jaxdisc._runtime.convert import is_traced


def as_l1_ratio(l1_ratio: ArrayLike, batch: tuple[int, ...]) -> Any:
    """Return ratios that broadcast with a batch, and lie in [0, 1] unless they are traced."""
    ratio = as_parameter("l1_ratio", l1_ratio)
    try:
        fits = 0 not in np.broadcast_shapes(np.shape(ratio), batch)
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(
            f"l1_ratio has shape {np.shape(ratio)}, which doesn't broadcast to one batch with the "
            f"other arguments, whose batch has shape {batch}"
        )
    if not is_traced(ratio) and not np.all((np.asarray(ratio) >= 0) & (np.asarray(ratio) <= 1)):
        raise ValueError(f"l1_ratio must lie in [0, 1], but is {ratio}")
    return ratio


def refuse_kink(name: str, loss: Any) -> None:
    """Refuse a loss that is not smooth, on behalf of the argument of this name."""
    if not loss.smooth:
        raise ValueError(
            f"{name} needs a smooth loss, not {loss!r}; use losses.squared_hinge or "
            "losses.smooth_hinge"
        )


def refuse_l1(loss: Any, C: Any) -> None:
    """Refuse a loss or a C that a solver can't give an L1 penalty."""
    refuse_kink("l1_ratio", loss)
    if not is_traced(C) and np.any(np.asarray(C) == np.inf):
        raise ValueError("C=inf drops the penalty, so leave l1_ratio at None or pass a finite C")
