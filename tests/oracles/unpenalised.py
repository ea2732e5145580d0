"""Check a result at C = inf with an intercept, by linear programming and Newton's method.

Rank is judged at the rounding of x as given. A direction between clearly real and clearly rounding
may be kept or dropped, so it leaves the least w open, and no short ending is then needless.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

from jaxdisc import Status

from oracles.claims import SHORT, require
from oracles.exact import LONG, Uncertified
from oracles.exact_newton import newton
from oracles.smooth import ALLOWANCE, EPS64, Claims

# A direction is real if its spread is above this many eps of the entries, and rounding below one.
_REAL = 1000
# The SVD's own error, in float64's eps.
_SVD = 4
# A direction of recession may lower a margin by this many eps, if it raises one by the second.
_LOWERED, _RAISED = 1000, 1e-3
# The linear program's direction holds a margin still if it raises it by less than this.
_HELD = 1e-9
# The least w is judged if rounding leaves it in doubt by under this share of its tolerance.
_DOUBT = 0.1


class Directions(NamedTuple):
    """Columns in the space of θ: the clearly real, whitened, and those not clearly rounding.

    `null` is an orthonormal basis of the changes of w that are clearly rounding, with the change of
    c that goes with each in its last row. `doubt` is how far rounding could turn it.
    """

    real: np.ndarray
    possible: np.ndarray
    null: np.ndarray
    doubt: float


def _levelled(x):
    """Return (x, 1) scaled so that every entry's rounding is at most about eps, and the units."""
    x = np.c_[x, np.ones(len(x))]
    size = np.abs(x)
    # A rare dummy's unit must not be that of a sentinel.
    unit = np.array([np.quantile(c, 0.9) or np.median(c[c > 0]) for c in size.T])
    return x / unit / (size / unit).max(axis=1, keepdims=True), unit


def directions(model, eps):
    varies = np.append(np.ptp(model.x, axis=0) > 0, True)
    level, unit = _levelled(model.x[:, varies[:-1]])
    _, spread, axes = np.linalg.svd(level / len(level) ** 0.5, full_matrices=False)
    real, possible = spread > _REAL * eps, spread > max(eps, _SVD * EPS64)
    planes = np.zeros((len(axes), len(varies)))
    planes[:, varies] = axes / unit
    thetas = model.theta(planes[:, :-1], planes[:, -1]).T

    null, doubt = thetas[:, ~possible].astype(float), 0.0
    if null.size:
        _, sizes, turn = np.linalg.svd(null[:-1], full_matrices=False)
        angle = (spread[~possible].max() + _SVD * EPS64) / spread[possible].min()
        null, doubt = null @ turn.T / sizes, angle * np.linalg.norm(1 / unit[:-1]) / sizes.min()
    null = np.c_[null, np.eye(len(varies))[:, ~varies]]
    return Directions(*(thetas[:, kept] / spread[kept] for kept in (real, possible)), null, doubt)


def _recession(model, basis, lowered):
    """Return the margins' unit rows, and the direction that raises them most in all."""
    leads = model.term.leads((model.z @ basis).astype(float))
    leads /= np.linalg.norm(leads, axis=1, keepdims=True)
    best = linprog(-leads.sum(axis=0), -leads, np.full(len(leads), lowered), bounds=(-1, 1))
    if best.x is None:
        raise Uncertified("the linear program failed")
    return leads, best.x


def may_be_unbounded(model, basis, eps):
    """Say whether a direction raises a margin, and lowers none by more than x's rounding."""
    leads, direction = _recession(model, basis, _LOWERED * eps)
    return (leads @ direction).max() > _RAISED


def is_unbounded(model, basis):
    """Say whether a direction raises a margin, and lowers none by more than float64's rounding."""
    leads, direction = _recession(model, basis, 0)
    # The linear program holds its constraints only to a tolerance, which this takes out.
    held = leads[leads @ direction < _HELD]
    direction = direction - np.linalg.lstsq(held, held @ direction, _LOWERED * EPS64)[0]
    change = leads @ direction
    return change.max() > _RAISED and change.min() >= -_LOWERED * EPS64


def _optimum_through(model, theta, basis):
    """Return the best planes that differ from θ only along the basis."""
    # Measuring from the least w makes Newton's tolerance a share of the whole of w.
    along = np.linalg.lstsq(basis[:-1].astype(float), theta[:, :-1].T.astype(float))[0].T
    rest = theta - along @ basis.T
    data = model.term, model.z @ basis, np.zeros(basis.shape[1])
    found, settled = newton(*data, along.astype(LONG), rest @ model.z.T, basis[:-1])
    if not settled:
        raise Uncertified("Newton's method did not settle")
    return rest + found @ basis.T


def _optimum(claims, basis):
    model = claims.model
    if model.is_level(model.z[:, :-1], _SVD * EPS64):
        return model.zero()
    try:
        return _optimum_through(model, claims.theta, basis)
    except Uncertified:
        return _optimum_through(model, model.zero(), basis)


@np.errstate(all="ignore")
def check_unpenalised(x, y, weight, result, loss_name="logistic", allowance=ALLOWANCE):
    """Raise `FalseClaim` or `Uncertified`, or say whether the result ended short needlessly."""
    claims = Claims(x, y, weight, loss_name, True, result, allowance, penalty=0.0)
    model, status = claims.model, claims.status
    claims.check_objective()
    found = directions(model, claims.x_eps)
    if status == Status.UNBOUNDED:
        raised = loss_name != "squared" and may_be_unbounded(model, found.possible, claims.x_eps)
        require(raised, "UNBOUNDED with no direction of recession")
        return False
    if loss_name != "squared" and is_unbounded(model, found.real):
        require(status in SHORT, "CONVERGED with no optimum")
        return True

    best = _optimum(claims, found.real)
    open_rank = found.real.shape != found.possible.shape
    # The real directions may lean into a doubtful one, and a far row lets a plane follow it there.
    if open_rank and claims.x_eps * np.median(np.abs(model.x) @ np.abs(best[:, :-1]).T) > 1:
        raise Uncertified("the optimum rests on the rounding of x")
    claims.check_gap(best)
    if open_rank:
        return False
    least = best - best[:, :-1] @ found.null[:-1] @ found.null.T
    if status in SHORT:
        return claims.is_reachable(least)
    if found.doubt <= _DOUBT * claims.rtol**0.5:
        claims.check_w(least)
    return False
