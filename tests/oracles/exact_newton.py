"""Reference optima of every smooth model, in long double, which share no code with jaxdisc.

A model is a loss term of `[K, n]` scores, with K = 1 for two classes. Its planes are held as
θ = (w, c), a row for each, where c is the score at a central point, so an offset costs no digits.
"""

import contextlib

import numpy as np
import scipy.linalg

from oracles import exact
from oracles.exact import ACCURACY, LONG, NOISE, Uncertified

LOSSES = exact.LOSSES | {
    "squared": exact.LOSSES["squared_hinge"]._replace(
        value=lambda m: (1 - m) ** 2, slope=lambda m: 2 * (1 - m), curvature=lambda m: 2 + 0 * m
    )
}

_STEPS = 300
# Newton's decrement, as a share of the objective, at which the objective is settled. A far row on
# the loss's tail hides a slope of this times its distance, so it must be this small.
_DECREMENT = 1e-16
# Gives an unpenalised direction a finite step where no row has curvature, as a share of the cost.
_LEAST_CURVATURE = 1e-60
# With more features than this and than rows, the span of the rows is the cheaper place to work.
_WIDE = 64


class Binary:
    """The loss term of one plane, as a function of its `[1, n]` scores."""

    def __init__(self, loss, y, cost):
        self.loss, self.sign, self.cost = loss, np.where(y > 0, 1.0, -1.0), cost
        #: The way in which each score must move to raise its row's margin.
        self.toward = self.sign[None]
        #: Orthonormal columns that span the scores which a row can have at the optimum.
        self.contrasts = np.ones((1, 1), LONG)

    def value(self, f):
        return self.cost @ self.loss.value(self.sign * f[0])

    def pull(self, f):
        """Return minus the gradient."""
        return self.cost * self.sign * self.loss.slope(self.sign * f)

    def root(self, f):
        """Return `[K, K, n]` factors R of each row's Hessian RᵀR."""
        return np.sqrt(self.cost * self.loss.curvature(self.sign * f))[None]

    def best_constant(self):
        """Return the `[K]` intercepts that are best for w = 0."""
        p, q = (self.cost[self.sign == s].sum(dtype=LONG) for s in (1, -1))
        if self.loss.ridge is None:
            return np.log([p / q]) / (1 if self.loss is LOSSES["logistic"] else 2)
        return np.array([(p - q) / (max(p, q) if self.loss.limit == 1 else p + q)])

    def leads(self, z):
        """Return the matrix that takes a flat θ to the margins."""
        return self.sign[:, None] * z


class Multinomial:
    """The same for a softmax, whose scores are `[K, n]`."""

    def __init__(self, classes, y, cost):
        self.truth, self.cost = np.arange(classes)[:, None] == y, cost
        self.toward = np.where(self.truth, 1.0, -1.0)
        k, j = np.arange(classes)[:, None], np.arange(1, classes, dtype=LONG)
        self.contrasts = ((k < j) - j * (k == j)) / np.sqrt(j * (j + 1))

    def _rivals(self, f):
        q = np.exp(f - f.max(axis=0))
        return q / q.sum(axis=0), np.where(self.truth, 0, q) / q.sum(axis=0)

    def value(self, f):
        behind = np.where(self.truth, -np.inf, f - np.sum(f * self.truth, axis=0))
        return self.cost @ np.logaddexp(0, np.logaddexp.reduce(behind))

    def pull(self, f):
        rivals = self._rivals(f)[1]
        return self.cost * (self.truth * rivals.sum(axis=0) - rivals)

    def root(self, f):
        q, same = self._rivals(f)[0], np.eye(len(f))[..., None]
        return np.sqrt(self.cost * q)[:, None] * np.where(same, (1 - same[..., 0]) @ q, -q)

    def best_constant(self):
        logs = np.log(self.truth @ self.cost.astype(LONG))
        return logs - logs.mean()

    def leads(self, z):
        rival, row = np.nonzero(~self.truth)
        pairs = self.truth.T[row] - np.eye(len(self.truth))[rival]
        return (pairs[:, :, None] * z[row][:, None]).reshape(len(row), -1)


class Model:
    """P = ½·penalty·‖w‖² + term(f) on rows of positive cost, where `penalty` is 1 or 0."""

    def __init__(self, x, term, fit_intercept, penalty=1.0):
        self.x, self.term = np.asarray(x, float), term
        self.fit_intercept, self.penalty = fit_intercept, penalty
        self.centre = exact.centre_of(self.x, fit_intercept).astype(LONG)
        self.z = np.c_[self.x - self.centre, np.full(len(x), float(fit_intercept))]

    def theta(self, w, b):
        w = np.atleast_2d(np.asarray(w, LONG))
        return np.c_[w, np.asarray(b, LONG) + w @ self.centre]

    def plane(self, theta):
        return theta[:, :-1], theta[:, -1] - theta[:, :-1] @ self.centre

    def objective(self, theta):
        return self.penalty * np.sum(theta[:, :-1] ** 2) / 2 + self.term.value(theta @ self.z.T)

    def zero(self):
        """Return the best planes with w = 0."""
        theta = np.zeros((len(self.term.toward), self.z.shape[1]), LONG)
        theta[:, -1] = self.term.best_constant() if self.fit_intercept else 0
        return theta

    def is_level(self, x, tolerance):
        """Say whether the multipliers of `zero` sum each column of x to 0, against its terms."""
        r = self.term.pull(self.zero() @ self.z.T)
        return bool(np.all(np.abs(r @ x) <= tolerance * (np.abs(r) @ np.abs(x))))

    def rounded(self, theta, dtype):
        """Round w to the dtype, refit b, and round that."""
        theta = np.c_[theta[:, :-1].astype(dtype), theta[:, -1]]
        if self.fit_intercept:
            ones, scores = self.z[:, -1:], theta[:, :-1] @ self.z[:, :-1].T
            theta[:, -1:], _ = newton(self.term, ones, np.zeros(1), theta[:, -1:], scores)
        w, b = self.plane(theta)
        return self.theta(w, (b - b.mean() * (len(b) > 1)).astype(dtype))

    def optimum(self, start=None):
        """Return θ with w right to `ACCURACY`, or raise `Uncertified`. It must be unique."""
        zero = self.zero()
        if self.is_level(self.z[:, :-1], NOISE):
            return zero
        n, d = self.x.shape
        if d > max(n, _WIDE):
            return self._optimum_in_span(zero if start is None else start)
        if start is not None:
            with contextlib.suppress(Uncertified):
                return self._optimum_from(start)
        return self._optimum_from(zero)

    def _optimum_in_span(self, start):
        # With the largest columns of x first, and pivots, QR keeps each column's own digits.
        x = self.z[:, :-1]
        order = np.argsort(-np.abs(x).max(axis=0))
        q = scipy.linalg.qr(x.T[order].astype(float), mode="economic", pivoting=True)[0]
        basis = np.asfortranarray(q[np.argsort(order)], LONG)
        small = Model(np.dot(x, basis), self.term, self.fit_intercept, self.penalty)
        u, c = small.plane(small.optimum(small.theta(start[:, :-1] @ basis, start[:, -1])))
        return np.c_[u @ basis.T, c]

    def _optimum_from(self, start):
        term, d = self.term, self.x.shape[1]
        if self.penalty and isinstance(term, Binary) and term.loss is not LOSSES["squared"]:
            # A kink in the curvature needs the care that `exact` takes.
            guess = *(a[0] for a in self.plane(start)), np.abs(term.pull(start @ self.z.T)[0])
            try:
                data = self.x, term.sign, term.cost, term.loss, self.fit_intercept
                return self.theta(*exact.long_optimum(*data, guess)[:2])
            except Uncertified:
                if term.loss.ridge is not None:
                    raise
        free = np.eye(d + 1)[:, : d + self.fit_intercept]
        ridge = self.penalty * (np.arange(free.shape[1]) < d)
        z = self.z[:, : free.shape[1]]
        found, certified = newton(term, z, ridge, start @ free, watched=free[:d])
        if not certified:
            raise Uncertified("Newton's method did not settle")
        return found @ free.T


def newton(term, z, ridge, theta, offset=0, watched=None, linear=0):
    """Minimise ½ Σ ridge·θ² + linear·θ + term(offset + θzᵀ). Return θ, and whether it settled.

    `watched` takes a row of θ to the w that must be right to `ACCURACY`.
    """
    contrasts, size, settled = term.contrasts, np.abs(z), 0
    theta = contrasts @ (contrasts.T @ theta)
    for _ in range(_STEPS):
        f = offset + theta @ z.T
        gradient = contrasts.T @ (ridge * theta + linear - term.pull(f) @ z)
        if not np.isfinite(gradient.astype(float)).all():
            break
        root = term.root(f)
        inverse = _inverse_root(term, z, ridge, root)
        half = gradient.ravel() @ inverse
        step = -contrasts @ (inverse @ half).reshape(gradient.shape)
        floor = np.sum(root**2 * (NOISE * (np.abs(offset) + np.abs(theta) @ size.T)) ** 2)
        flat = half @ half <= _DECREMENT * (np.sum(ridge * theta**2) / 2 + term.value(f)) + floor
        near = watched is None or length(step @ watched.T) <= ACCURACY * length(theta @ watched.T)
        # A second quiet step shows that the first did not just change the curvature.
        settled = settled + 1 if flat and near else 0
        if settled == 2:
            return theta, True
        theta = theta + _step_length(term, ridge, theta, step, f, step @ z.T, linear) * step
    return theta, False


def length(w):
    return np.sqrt(np.sum(np.square(w, dtype=LONG)))


def _inverse_root(term, z, ridge, root):
    """Return S with SSᵀ = H⁻¹ on the contrasts. QR meets only the root of H's condition."""
    mixed = np.einsum("akn,kj->anj", root, term.contrasts).astype(float)
    rows = (mixed[..., None] * z.astype(float)[:, None]).reshape(len(root) * len(z), -1)
    diagonal = np.where(ridge > 0, ridge, _LEAST_CURVATURE * term.cost.sum())
    rows = np.r_[rows, np.diag(np.sqrt(np.tile(diagonal, mixed.shape[-1])))]
    scale = np.linalg.norm(rows, axis=0)
    factor = np.linalg.qr(rows / scale, mode="r")
    if not np.all(np.abs(np.diag(factor)) > 0):
        raise Uncertified("the Hessian is singular")
    return np.linalg.inv(factor) / scale[:, None]


def _step_length(term, ridge, theta, step, f, move, linear):
    def slope(t):
        return np.sum(step * (ridge * (theta + t * step) + linear)) - np.sum(
            term.pull(f + t * move) * move
        )

    return exact.line_search(slope)
