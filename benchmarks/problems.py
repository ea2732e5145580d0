"""A batch of problems, and the float64 objective and dual that score every solver."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

# Solvers are equally accurate if their objectives are within this share of the optimum.
ACCURACY = 1e-4
LOSSES = {
    "logistic": lambda m: np.logaddexp(0, -m),
    "squared_hinge": lambda m: np.maximum(1 - m, 0) ** 2,
    "hinge": lambda m: np.maximum(1 - m, 0),
}
# Each loss's term in the dual as a function of u = α / C, and the largest feasible u.
DUALS = {
    "logistic": (lambda u: entr(u) + entr(1 - u), 1),
    "squared_hinge": (lambda u: u - u * u / 4, np.inf),
    "hinge": (lambda u: u, 1),
}


class Problems(NamedTuple):
    """P problems with a free intercept. `x` is `[n, d]` or `[P, n, d]`, and `C` is `[P]`.

    `sign` is `[P, n]`: the labels as ±1, and 0 in the rows that a problem leaves out.
    """

    loss: str
    x: np.ndarray
    sign: np.ndarray
    C: np.ndarray

    @classmethod
    def pose(cls, loss, x, y, C=1.0, where=True):
        """Flatten the batch that `solve` makes of these arguments."""
        sign, C = np.broadcast_arrays(np.where(y, 1.0, -1.0) * where, np.asarray(C)[..., None])
        return cls(loss, x, sign.reshape(-1, sign.shape[-1]), C[..., 0].flatten())

    def first(self, count):
        x = self.x if self.x.ndim == 2 else self.x[:count]
        return Problems(self.loss, x, self.sign[:count], self.C[:count])

    def objective(self, planes):
        """Return P at `[P, d + 1]` planes, whose last entries are the intercepts."""
        planes, x = np.asarray(planes, float), self.x.astype(float)
        w, b = planes[:, :-1], planes[:, -1:]
        scores = b + (w @ x.T if x.ndim == 2 else np.einsum("pd,pnd->pn", w, x))
        losses = LOSSES[self.loss](self.sign * scores) * (self.sign != 0)
        return (w * w).sum(1) / 2 + self.C * losses.sum(1)

    def lower_bound(self, alpha):
        """Return D at `[P, n]` multipliers, made feasible first, so that it bounds the optimum."""
        term, largest = DUALS[self.loss]
        u = np.clip(np.asarray(alpha, float) / self.C[:, None], 0, largest) * (self.sign != 0)
        positive, negative = ((u * (self.sign == s)).sum(1, keepdims=True) for s in (1, -1))
        own = np.where(self.sign > 0, positive, negative)
        u *= np.minimum(positive, negative) / np.where(own > 0, own, 1)
        pull, x = self.C[:, None] * u * self.sign, self.x.astype(float)
        w = pull @ x if x.ndim == 2 else np.einsum("pn,pnd->pd", pull, x)
        return self.C * term(u).sum(1) - (w * w).sum(1) / 2
