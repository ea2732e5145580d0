"""A batch of problems, and the float64 objective and dual that score every solver."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr, log_softmax

# Solvers are equally accurate if their objectives are within this share of the optimum.
ACCURACY = 1e-4
LOSSES = {
    "logistic": lambda m: np.logaddexp(0, -m),
    "squared_hinge": lambda m: np.maximum(1 - m, 0) ** 2,
    "hinge": lambda m: np.maximum(1 - m, 0),
}
LOSSES["l1_logistic"] = LOSSES["logistic"]
# Each loss's term in the dual as a function of u = α / C, and the largest feasible u.
DUALS = {
    "logistic": (lambda u: entr(u) + entr(1 - u), 1),
    "squared_hinge": (lambda u: u - u * u / 4, np.inf),
    "hinge": (lambda u: u, 1),
}
DUALS["l1_logistic"] = DUALS["logistic"]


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
        if loss == "softmax":
            return Multinomial(loss, x, y[None].astype(int) + 1, np.array([C]))
        sign, C = np.broadcast_arrays(np.where(y, 1.0, -1.0) * where, np.asarray(C)[..., None])
        return cls(loss, x, sign.reshape(-1, sign.shape[-1]), C[..., 0].flatten())

    def first(self, count):
        x = self.x if self.x.ndim == 2 else self.x[:count]
        return self._replace(x=x, sign=self.sign[:count], C=self.C[:count])

    def objective(self, planes):
        """Return P at `[P, d + 1]` planes, whose last entries are the intercepts."""
        planes, x = np.asarray(planes, float), self.x.astype(float)
        w, b = planes[:, :-1], planes[:, -1:]
        scores = b + (w @ x.T if x.ndim == 2 else np.einsum("pd,pnd->pn", w, x))
        losses = LOSSES[self.loss](self.sign * scores) * (self.sign != 0)
        penalty = np.abs(w) if self.loss == "l1_logistic" else w * w / 2
        return penalty.sum(1) + self.C * losses.sum(1)

    def lower_bound(self, alpha):
        """Return D at `[P, n]` multipliers, made feasible first, so that it bounds the optimum."""
        term, largest = DUALS[self.loss]
        u = np.clip(np.asarray(alpha, float) / self.C[:, None], 0, largest) * (self.sign != 0)
        positive, negative = ((u * (self.sign == s)).sum(1, keepdims=True) for s in (1, -1))
        own = np.where(self.sign > 0, positive, negative)
        u *= np.minimum(positive, negative) / np.where(own > 0, own, 1)
        pull, x = self.C[:, None] * u * self.sign, self.x.astype(float)
        w = pull @ x if x.ndim == 2 else np.einsum("pn,pnd->pd", pull, x)
        if self.loss == "l1_logistic":
            return self.C * term(u / np.maximum(np.abs(w).max(1, keepdims=True), 1)).sum(1)
        return self.C * term(u).sum(1) - (w * w).sum(1) / 2


class Multinomial(Problems):
    """One softmax problem, whose `sign` numbers the classes from 1."""

    def objective(self, planes):
        """Return P at `[K, d + 1]` planes, flat or not."""
        planes, (y,) = np.asarray(planes, float).reshape(-1, self.x.shape[1] + 1), self.sign - 1
        w, b = planes[:, :-1], planes[:, -1:]
        logs = log_softmax(w @ self.x.astype(float).T + b, axis=0)[y, np.arange(len(y))]
        return (w * w).sum() / 2 - self.C * logs.sum()

    def lower_bound(self, q):
        """Return D at `[K, n]` probabilities, which are taken to be feasible."""
        q, x = np.asarray(q, float).reshape(-1, self.sign.size), self.x.astype(float)
        r = self.C * ((self.sign == np.arange(1, len(q) + 1)[:, None]) - q)
        w = (r - r.mean(axis=1, keepdims=True)) @ x
        return self.C * entr(q).sum() - (w * w).sum() / 2
