"""What every check of the soak shares."""

import numpy as np

from jaxdisc import Status

#: The solvers' default tolerance in each precision.
RTOL = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-8}
SHORT = (Status.STALLED, Status.MAX_STEPS)


class FalseClaim(AssertionError):
    """A result says something untrue. The message is the kind of claim, a colon, and figures."""


def require(holds, claim, **figures):
    if not holds:
        shown = ", ".join(f"{name} {float(value):.9g}" for name, value in figures.items())
        raise FalseClaim(f"{claim}: {shown}" if figures else claim)


def dtype_of(result):
    """Return the result's dtype, which sets its tolerance whatever x's is."""
    return np.asarray(result.plane.w).dtype
