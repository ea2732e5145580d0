"""A reference optimum of the softmax, which shares no code with jaxdisc, and a result's check."""

import numpy as np
from exact import Uncertified
from scipy.special import softmax
from soak_checks import RTOL, SHORT, require

from jaxdisc import Status

_STEPS = 300
# Newton's method ends at a step of this share of w, a hundredth of what float64 results promise.
_ACCURACY = 1e-6


def _objective(z, y, cost, theta, penalty):
    f = theta @ z.T
    f = f - f[y, np.arange(len(y))]
    f[y, np.arange(len(y))] = -np.inf
    return np.sum(penalty * theta**2) / 2 + cost @ np.logaddexp(0, np.logaddexp.reduce(f))


def softmax_optimum(x, y, cost, classes, fit_intercept, start=None, penalty=1.0):
    """Return w, b and the objective, by Newton's method on all the unknowns at once."""
    centre = np.median(x, axis=0) * fit_intercept
    z = np.c_[x - centre, np.full(len(x), float(fit_intercept))]
    truth, size = y == np.arange(classes)[:, None], z.shape[1]
    penalty = np.r_[np.full(size - 1, penalty), float(not fit_intercept)]
    theta = (
        np.zeros((classes, size))
        if start is None
        else np.c_[start[0], start[1] + start[0] @ centre]
    )
    for _ in range(_STEPS):
        q = softmax(theta @ z.T, axis=0)
        rivals = np.where(truth, 0, q)
        gradient = penalty * theta - (cost * (truth * rivals.sum(axis=0) - rivals)) @ z
        pairs = -cost * q[:, None] * q[None] * (1 - np.eye(classes))[..., None]
        pairs -= np.eye(classes)[..., None] * pairs.sum(axis=1, keepdims=True)
        hessian = ((z.T * pairs[:, :, None]) @ z).transpose(0, 2, 1, 3).reshape(theta.size, -1)
        hessian += np.diag(np.tile(penalty, classes))
        # A change that all classes share moves no probability, and is 0 at the optimum.
        shared = np.diag(hessian).reshape(classes, size).mean(axis=0)
        hessian += np.kron(np.ones((classes, classes)), np.diag(shared))
        unit = np.sqrt(np.diag(hessian)) + np.finfo(float).tiny ** 0.5
        gradient -= gradient.mean(axis=0)
        step = np.linalg.lstsq(hessian / unit / unit[:, None], gradient.ravel() / unit)[0] / unit
        step = step.reshape(theta.shape)
        step, theta = step - step.mean(axis=0), theta - theta.mean(axis=0)
        small = np.linalg.norm(step[:, :-1]) <= _ACCURACY * np.linalg.norm(theta[:, :-1])
        value = _objective(z, y, cost, theta, penalty)
        while not _objective(z, y, cost, theta - step, penalty) <= value * (1 + 1e-13):
            step /= 2
        theta = theta - step
        if small:
            w, b = theta[:, :-1], theta[:, -1] - theta[:, :-1] @ centre
            return w, b, _objective(z, y, cost, theta, penalty)
    raise Uncertified("Newton's method did not settle")


def check_softmax(x, y, cost, fit_intercept, result):
    """Raise `FalseClaim` or `Uncertified` unless all that the result says is true."""
    status, rtol, eps = Status(int(result.status)), RTOL[x.dtype], np.finfo(x.dtype).eps
    require(status == Status.CONVERGED or status in SHORT, f"good input ended {status.name}")
    kept, (w, b) = cost > 0, (np.asarray(a, float) for a in result.plane)
    present = np.isin(np.arange(len(w)), y[kept]) | (not fit_intercept)
    require((b[~present] == -np.inf).all() and not w[~present].any(), "an absent class has a plane")
    x, cost, w, b = x[kept].astype(float), cost[kept].astype(float), w[present], b[present]
    y = (np.cumsum(present) - 1)[y[kept].astype(int)]
    q = np.asarray(result.dual, float)[present][:, kept]
    require(
        (q >= 0).all() and np.abs(q.sum(axis=0) - 1).max() <= 16 * eps, "dual not probabilities"
    )
    imbalance = np.abs(((y == np.arange(len(w))[:, None]) - q) @ cost).max() * fit_intercept
    require(imbalance <= 16 * eps * cost.sum(), "dual unbalanced", imbalance=imbalance)
    require(abs(b.sum()) <= 16 * eps * np.abs(b).sum(), "intercepts don't sum to 0")

    centre = np.median(x, axis=0) * fit_intercept
    z, theta = np.c_[x - centre, np.ones(len(x))], np.c_[w, b + w.astype(np.longdouble) @ centre]
    primal = float(_objective(z, y, cost, theta, np.r_[np.ones(x.shape[1]), 0]))
    claimed, objective = float(result.gap), float(result.objective)
    rounding = max(16 * eps, 1e-12) * primal
    require(
        abs(objective - primal) <= rounding + claimed,
        "objective wrong",
        claimed=objective,
        true=primal,
    )
    if status != Status.CONVERGED:
        return
    require(claimed <= rtol * objective * (1 + 2 * eps), "CONVERGED with an open gap", gap=claimed)
    if not w.any():
        shares = (
            cost @ (y[:, None] == np.arange(len(w))) / cost.sum() if fit_intercept else 1 / len(w)
        )
        r = cost * ((y[:, None] == np.arange(len(w))) - shares).T
        level = np.abs(r @ z[:, :-1]) <= 32 * eps * np.abs(r) @ np.abs(z[:, :-1])
        require(level.all(), "w is 0 where the optimum is not")
        return
    best, _, least = softmax_optimum(x, y, cost, len(w), fit_intercept, (w, b))
    require(
        primal - least <= claimed + rounding,
        "gap understated",
        claimed=claimed,
        true=primal - least,
    )
    error = np.linalg.norm(w - best) / np.linalg.norm(best)
    require(error <= rtol**0.5 + _ACCURACY, "w off", relative=error)
