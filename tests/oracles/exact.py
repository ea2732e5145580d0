"""Reference optima of P = ½‖w‖² + Σ costᵢ φ(mᵢ), which share no code with jaxdisc.

`smooth_optimum` and `hinge_optimum` return w to within `ACCURACY` of its norm, and exactly 0 where
the optimum is, or else raise `Uncertified`. A row of cost 0 is ignored, whatever it holds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oracles import exact_dual

LONG = np.longdouble
#: A sum of products in long double is taken to be right to this share of its terms' sizes.
NOISE = 8 * np.finfo(LONG).eps
#: A hundredth of what the solvers promise of w in float64.
ACCURACY = 1e-6

# Newton's method goes on to this relative step if rounding lets it.
_GOAL = 1e-9
# From a cold start, separable data gains about one unit of margin a step, and needs under 100.
_NEWTON_STEPS = 200
# Steps that may pass at the rounding floor before it is accepted as the floor.
_FLOOR_STEPS = 4
# A step that moves no margin further than this leaves the logistic's curvature as it was.
_SMALL_MOVE = 1e-3
# Past this margin e⁻ᵐ is under 1e-100, so a row has no say however far it moves.
_FAR_MARGIN = 230
# Halvings that take a step length to the rounding of float64.
_BISECTIONS = 60
# The line search ends once the slope has fallen to this share of its first value.
_FLAT_SLOPE = 0.01
# Gives b a finite Newton step when every row lies on a linear piece of the loss.
_LEAST_CURVATURE = 1e-30


class Uncertified(ArithmeticError):
    """The reference solver could not show that its own answer is accurate."""


class Optimum(NamedTuple):
    w: np.ndarray
    b: float
    alpha: np.ndarray


class Loss(NamedTuple):
    """φ, −φ′, φ″ and ψ(u) = −φ*(−u), which is finite for 0 ≤ u ≤ `limit`.

    Where ψ(u) = u − ½·ridge·u², the dual is a quadratic program. Otherwise `ridge` is None.
    """

    value: Callable
    slope: Callable
    curvature: Callable
    psi: Callable
    limit: float
    ridge: float | None


def _x_log_x(u):
    return u * np.log(np.where(u > 0, u, 1))


def _entropy(u):
    return -_x_log_x(u) - (1 - u) * np.log1p(-np.where(u < 1, u, 0))


def _sigmoid(m):
    small = np.exp(-np.abs(m))
    return np.where(m > 0, 1, small) / (1 + small)


def _hinge(m):
    return np.maximum(1 - m, 0)


def _decay(m):
    return np.exp(-m)


LOSSES = {
    "hinge": Loss(_hinge, lambda m: 1.0 * (m < 1), np.zeros_like, lambda u: u, 1, 0.0),
    "squared_hinge": Loss(
        lambda m: _hinge(m) ** 2,
        lambda m: 2 * _hinge(m),
        lambda m: 2.0 * (m < 1),
        lambda u: u - u**2 / 4,
        np.inf,
        0.5,
    ),
    "smooth_hinge": Loss(
        lambda m: np.where(m < 0, 0.5 - m, _hinge(m) ** 2 / 2),
        lambda m: np.clip(1 - m, 0, 1),
        lambda m: 1.0 * ((m >= 0) & (m < 1)),
        lambda u: u - u**2 / 2,
        1,
        1.0,
    ),
    "logistic": Loss(
        lambda m: np.logaddexp(0, -m),
        lambda m: _sigmoid(-m),
        lambda m: _sigmoid(m) * _sigmoid(-m),
        _entropy,
        1,
        None,
    ),
    "exponential": Loss(_decay, _decay, _decay, lambda u: u - _x_log_x(u), np.inf, None),
}


def norm(v):
    return np.sqrt(v @ v)


def centre_of(x, fit_intercept):
    """Return a median of each column. It is one of the column's values, and no outlier moves it."""
    return np.sort(x, axis=0)[len(x) // 2] if fit_intercept else np.zeros(x.shape[1])


def sums_to_zero(x, sign, alpha, fit_intercept, tolerance):
    """Say whether Σαyx is within `tolerance` of the weighted rows' spread in every feature."""
    x, alpha = x.astype(LONG), alpha.astype(LONG)
    if fit_intercept and alpha.any():
        x = x - x[alpha.argmax()]
        x = x - alpha @ x / alpha.sum()
    return bool(np.all(np.abs((alpha * sign) @ x) <= tolerance * (alpha @ np.abs(x))))


def class_shares(sign, cost, fit_intercept):
    """Return a smooth loss's multipliers at the best plane with w = 0, up to a common factor."""
    cost = cost.astype(LONG)
    if not fit_intercept:
        return cost
    return cost / np.where(sign > 0, cost[sign > 0].sum(), cost[sign < 0].sum())


def hinge_optimum(x, sign, cost, fit_intercept, start=None):
    """Return the hinge's w, b and α. Where an interval of b is optimal, b is its midpoint.

    `start` is a guess `(w, b, alpha)`, of which α suggests the active set.
    """
    x, sign, cost, kept = _kept_rows(x, sign, cost)
    guess = np.zeros(len(x)) if start is None else np.asarray(start[2], float)[kept]
    return _on_all_rows(_by_active_set(x, sign, cost, LOSSES["hinge"], fit_intercept, guess), kept)


def smooth_optimum(x, sign, cost, loss_name, fit_intercept, start=None):
    """Return a smooth loss's w, b and α. `start` is a guess `(w, b)` or `(w, b, alpha)`."""
    x, sign, cost, kept = _kept_rows(x, sign, cost)
    if start is not None and len(start) > 2:
        start = *start[:2], np.asarray(start[2])[kept]
    return _on_all_rows(long_optimum(x, sign, cost, LOSSES[loss_name], fit_intercept, start), kept)


def long_optimum(x, sign, cost, loss, fit_intercept, start):
    """Return `smooth_optimum` before it is rounded to float64, for rows of positive cost."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        found, certified = _by_newton(x, sign, cost, loss, fit_intercept, start)
    if certified:
        return found
    if loss.ridge is None:
        raise Uncertified("Newton's method did not reach its tolerance")
    # Near a hard margin, 1 − m is lost in the rounding of m, but few rows are active.
    guess = found.alpha if start is None or len(start) < 3 else start[2]
    return _by_active_set(x, sign, cost, loss, fit_intercept, guess.astype(float))


def _kept_rows(x, sign, cost):
    x, sign = np.asarray(x, float), np.asarray(sign, float)
    cost = np.broadcast_to(np.asarray(cost, float), sign.shape)
    kept = cost > 0
    if not np.all(np.abs(sign[kept]) == 1):
        raise ValueError("sign must be -1 or +1 on every row of positive cost")
    return x[kept], sign[kept], cost[kept], kept


def _on_all_rows(found, kept):
    alpha = np.zeros(len(kept))
    alpha[kept] = found.alpha
    return Optimum(found.w.astype(float), float(found.b), alpha)


def _by_active_set(x, sign, cost, loss, fit_intercept, guess):
    centre = centre_of(x, fit_intercept)
    w, b, alpha, error = exact_dual.maximise(x, centre, sign, cost, loss, fit_intercept, guess)
    if norm(w) <= exact_dual.ZERO and error <= exact_dual.ZERO:
        return Optimum(np.zeros_like(w), b, alpha)
    if not error <= ACCURACY * norm(w):
        raise Uncertified(f"the duality gap bounds w only to {error:.1e}, of {norm(w):.1e}")
    return Optimum(w, b, alpha)


def _by_newton(x, sign, cost, loss, fit_intercept, start):
    """Run damped Newton on θ = (w, score at the centre). Return the optimum, and if it is sure."""
    d, centre = x.shape[1], centre_of(x, fit_intercept).astype(LONG)
    theta = np.zeros(d + 1, LONG)
    if start is not None:
        theta[:d] = np.asarray(start[0])
        theta[d] = fit_intercept * (float(start[1]) + centre @ theta[:d])
    zero = sums_to_zero(x, sign, class_shares(sign, cost, fit_intercept), fit_intercept, NOISE)
    moving = np.append(np.full(d, not zero), fit_intercept)
    theta[~moving] = 0
    z = (sign[:, None] * np.column_stack([x - centre, np.ones(len(x))]))[:, moving]
    penalised = (np.arange(d + 1) < d)[moving]

    certified = True
    if moving.any():
        theta[moving], certified = _newton(z, cost, loss, penalised, theta[moving])
    alpha = cost * loss.slope(z @ theta[moving])
    return Optimum(theta[:d], theta[d] - centre @ theta[:d], alpha), certified


def _newton(z, cost, loss, penalised, theta):
    """Minimise ½‖θ[penalised]‖² + Σ cost φ(zθ), with gradients in long double.

    Where the curvature is the same at both ends of a Newton step, the step is the error of θ, but
    for what the gradient's rounding adds to it.
    """
    size, at_floor = np.abs(z), 0
    for _ in range(_NEWTON_STEPS):
        m = z @ theta
        alpha, curvature = cost * loss.slope(m), loss.curvature(m)
        gradient = penalised * theta - alpha @ z
        if not np.all(np.isfinite(gradient.astype(float))):
            return theta, False
        root = _inverse_root(z, cost * curvature, penalised, _LEAST_CURVATURE * cost.sum())
        step = -root @ (gradient @ root)
        move = z @ step
        if _same_curvature(loss, m, move, NOISE * (size @ np.abs(theta))):
            theta = theta + step
            noise = np.abs(root @ root.T) @ (NOISE * (alpha @ size))
            error, scale = norm((np.abs(step) + noise)[penalised]), norm(theta[penalised])
            settled = np.abs(step[~penalised]).sum() <= ACCURACY
            at_floor += 1
            if settled and (error <= _GOAL * scale or at_floor > _FLOOR_STEPS):
                return theta, bool(error <= ACCURACY * scale)
        else:

            def slope(t, theta=theta, step=step, m=m, move=move):
                pull = (cost * loss.slope(m + t * move)) @ move
                return (penalised * step) @ (theta + t * step) - pull

            theta = theta + line_search(slope) * step
    return theta, False


def _same_curvature(loss, m, move, rounding):
    if loss.ridge is None:
        return np.all((np.abs(move) <= _SMALL_MOVE) | (np.minimum(m, m + move) > _FAR_MARGIN))
    here = loss.curvature(m)
    return all(np.array_equal(here, loss.curvature(m + move + e)) for e in (rounding, -rounding))


def _inverse_root(z, curvature, penalised, least):
    """Return S with SSᵀ = H⁻¹. QR with scaled columns meets only the root of H's condition."""
    diagonal = np.diag(np.where(penalised, 1, np.sqrt(least)))
    rows = np.vstack([(np.sqrt(curvature)[:, None] * z)[curvature > 0].astype(float), diagonal])
    scale = np.linalg.norm(rows, axis=0)
    return np.linalg.inv(np.linalg.qr(rows / scale, mode="r")) / scale[:, None]


def line_search(slope):
    """Return a length in (0, 1] near the least point. Slopes stay exact where values cancel."""
    if slope(1) <= 0:
        return 1
    high, flat = LONG(1), _FLAT_SLOPE * slope(0)
    if not flat < 0:
        return 0
    while not slope(high / 16) <= 0:
        high /= 16
    low = high / 16
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        value = slope(middle)
        if flat <= value <= 0:
            return middle
        low, high = (middle, high) if value <= 0 else (low, middle)
    return high
