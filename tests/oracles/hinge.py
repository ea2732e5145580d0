"""Check what a result of the hinge claims, in long double, on the data as the solver received it.

A check raises `FalseClaim`, or `exact.Uncertified` if it can't tell. Otherwise it returns whether
the result ended short needlessly.
"""

import functools
import math

import numpy as np

from jaxdisc import Status

from oracles import exact, exact_dual
from oracles.claims import RTOL, SHORT, dtype_of, require
from oracles.exact import LONG, NOISE, norm
from oracles.smooth import ALLOWANCE, EPS64, check_smooth

# What "to rounding" allows, in eps of the result's dtype. The unit tests allow the same.
BALANCE = 8  # Σαy against Σα, and a witness's total against 1
_OBJECTIVE = 16  # the objective and the gap, against the objective
_AGREEMENT = 32  # a weighted sum of rows that counts as 0, against their spread
_SCORE = 4  # a score, against the sizes of its terms
LAST_PLACE = 2  # a comparison that the solver made in its own precision
# The reference would take minutes if more rows than this were free.
_MOST_TIES = 1000
# The optimum may be scaled by 1 plus these shares of the tolerance before it is rounded.
_SCALES = 0, 1 / 8, 1 / 4, 1 / 3


class Rows:
    """The kept rows, and their coordinates from a centre at which an offset costs no digits."""

    def __init__(self, problem, kept, fit_intercept, dtype, allowance):
        self.x, self.sign = problem.x[kept].astype(float), problem.y[kept].astype(float)
        self.fit_intercept, self.eps = fit_intercept, float(np.finfo(dtype).eps)
        self.dtype, self.rtol, self.tiny = dtype, RTOL[dtype], float(np.finfo(dtype).tiny)
        self.x_eps = float(np.finfo(np.float32 if problem.x.dtype == np.float32 else float).eps)
        self.allowance = allowance
        self.centre = exact.centre_of(self.x, fit_intercept)
        self.centred = self.x.astype(LONG) - self.centre

    def margins(self, w, b):
        """Return the functional margins, and a bound on this computation's own rounding."""
        middle = exact_dual.score(w, b, self.centre)
        noise = NOISE * (np.abs(self.centred) @ np.abs(w) + abs(middle))
        return self.sign * (self.centred @ w + middle), noise

    def sizes(self, w, b):
        """Return the size of each score's terms, measured from any central point."""
        return (self.distances + self.distances.mean(axis=0)) @ np.abs(w) + abs(
            exact_dual.score(w, b, self.centre)
        )

    @functools.cached_property
    def distances(self):
        return np.abs(self.centred).astype(float)

    def slack(self, alpha):
        """Return by how much the solver lets each entry of Σαyx miss."""
        spread = self.distances + self.fit_intercept * np.quantile(self.distances, 0.75, axis=0)
        return self.allowance * (alpha.astype(float) @ spread)

    def roundings(self, w):
        return [((1 + share * self.rtol) * w).astype(self.dtype).astype(float) for share in _SCALES]

    def rounded_b(self, w, c):
        """Return the nearest b in the result's dtype to that which scores c at the centre."""
        return float(
            self.dtype.type(self.fit_intercept * exact_dual.score(-w, float(c), self.centre))
        )

    def score_rounding(self, w, b):
        """Return how far rounding the plane to the result's dtype can move each score."""
        return _SCORE * self.eps * (np.abs(self.x) @ np.abs(w) + abs(b))

    def sums_to_zero(self, alpha):
        tolerance = _AGREEMENT * max(self.eps, self.x_eps)
        return exact.sums_to_zero(self.x, self.sign, alpha, self.fit_intercept, tolerance)


def ending_of(result):
    status = Status(int(result.status))
    require(status == Status.CONVERGED or status in SHORT, f"good input ended {status.name}")
    return status


def plane_of(result, fit_intercept):
    w, b = np.asarray(result.plane.w, float), float(result.plane.b)
    require(np.isfinite(w).all() and np.isfinite(b), "plane not finite")
    require(fit_intercept or b == 0, "b not 0 without an intercept", b=b)
    return w, b


def check_solution(problem, result, loss_name, fit_intercept, allowance=ALLOWANCE):
    """Check a result of `solve` at its default tolerance."""
    if loss_name == "hinge":
        return _check_hinge(problem, result, fit_intercept, allowance)
    cost = np.where(problem.where, float(problem.C) * problem.weight.astype(float), 0)
    return check_smooth(problem.x, problem.y, cost, loss_name, fit_intercept, result, allowance)


@np.errstate(over="ignore", under="ignore")
def _check_hinge(problem, result, fit_intercept, allowance):
    status, loss = ending_of(result), exact.LOSSES["hinge"]
    cost = np.where(problem.where, float(problem.C) * problem.weight.astype(float), 0)
    kept, dual = cost > 0, np.asarray(result.dual, float)
    require(not dual[~kept].any(), "dual not 0 on a removed row")
    rows = Rows(problem, kept, fit_intercept, dtype_of(result), allowance)
    cost, alpha = cost[kept], dual[kept].astype(LONG)
    w, b = plane_of(result, fit_intercept)
    inside = np.isfinite(alpha) & (alpha >= 0) & (alpha <= cost * (1 + LAST_PLACE * rows.eps))
    require(inside.all(), "dual outside its box")
    imbalance = fit_intercept * abs(alpha @ rows.sign)
    allowed = (BALANCE * rows.eps + allowance) * alpha.sum()
    require(imbalance <= allowed, "dual unbalanced", imbalance=imbalance, allowed=allowed)

    alpha = np.minimum(alpha, cost)
    primal, gap, noise = _duality_gap(rows, cost, loss, w, b, alpha)
    objective, claimed = float(result.objective), float(result.gap)
    m, moved = rows.margins(w, b)[0], allowance * rows.sizes(w, b)
    moved = moved + EPS64 / rows.eps * rows.score_rounding(w, b) * (rows.eps > EPS64)
    rounding = (
        _OBJECTIVE * rows.eps * primal + noise + cost @ (loss.value(m - moved) - loss.value(m))
    )
    require(abs(objective - primal) <= rounding, "objective wrong", claimed=objective, true=primal)
    zero = _zero_objective(rows, cost)
    better = objective <= zero * (1 + _OBJECTIVE * rows.eps)
    require(better, "worse than w = 0", objective=objective, zero=zero)
    require(claimed >= 0, "gap understated", claimed=claimed)

    @functools.cache
    def optimum():
        if np.sum((alpha > 0) & (alpha < (1 - 1e-5) * cost)) > _MOST_TIES:
            raise exact.Uncertified("too many rows tie on the margin")
        return exact.hinge_optimum(rows.x, rows.sign, cost, fit_intercept, (w, b, alpha))

    if gap - rounding > claimed:
        # The gap is that of the multipliers before they were rounded.
        least = _least_gap(rows, cost, w, m, alpha)
        require(least - rounding <= claimed, "dual misses the gap", claimed=claimed, dual=least)
    if gap - rounding > claimed and (w.any() or not _hinge_proves_zero(rows, cost, alpha)):
        excess = primal - _least_objective(optimum())
        forgiven = rows.slack(alpha) @ np.abs(w - optimum().w)
        require(
            excess - rounding - forgiven <= claimed, "gap understated", claimed=claimed, true=excess
        )
    if status in SHORT:
        return _is_reachable(rows, cost, optimum())
    closed = claimed <= rows.rtol * objective * (1 + LAST_PLACE * rows.eps)
    require(closed, "CONVERGED with an open gap", gap=claimed, objective=objective)
    _check_optimum(rows, cost, w, b, alpha, optimum)
    return False


def _zero_objective(rows, cost):
    """Return the least objective with w = 0."""
    classes = cost[rows.sign > 0].sum(), cost[rows.sign < 0].sum()
    return 2 * min(classes) if rows.fit_intercept else cost.sum()


def _least_objective(best):
    return best.alpha.astype(LONG).sum() - norm(best.w.astype(LONG)) ** 2 / 2


def _least_gap(rows, cost, w, m, alpha):
    """Return a bound under the gap of any multipliers that round to these."""
    loose = LAST_PLACE * rows.eps * alpha + rows.tiny
    near = np.clip(np.where(m < 1, alpha + loose, alpha - loose), 0, cost)
    miss = np.abs(w - (alpha * rows.sign) @ rows.centred) - loose @ np.abs(rows.centred)
    miss = np.maximum(miss - rows.slack(alpha), 0)
    return np.where(m < 1, near - cost, near) @ (m - 1) + miss @ miss / 2


def _is_reachable(rows, cost, best):
    """Say whether the optimum meets the tolerance once it is scaled and rounded, and b refitted."""
    for w in rows.roundings(best.w):
        scores = rows.centred @ w
        # P is least in b at a weighted median of the places where a row meets the margin.
        order = np.argsort(rows.sign - scores)
        slope = np.cumsum(cost[order]) - cost[rows.sign > 0].sum()
        b = rows.rounded_b(w, (rows.sign - scores)[order][np.argmax(slope >= 0)])
        value = norm(w.astype(LONG)) ** 2 / 2 + cost @ np.maximum(1 - rows.margins(w, b)[0], 0)
        near = norm(w - best.w) <= np.sqrt(rows.rtol) * norm(best.w)
        if near and value <= (1 + rows.rtol) * _least_objective(best):
            return True
    return False


def _exact_sum(values):
    """Add long doubles with one rounding. Σαy needs that, as an outlier's score multiplies it."""
    leading = values.astype(float)
    return math.fsum([*leading.tolist(), *(values - leading).astype(float).tolist()])


def _duality_gap(rows, cost, loss, w, b, alpha):
    """Return P, P − D with x centred at its mean, and a bound on their rounding here."""
    # P − D = Σ c (φ(m) + um − ψ(u)) + ½‖w − v‖² − f̄ Σαy, where u = α/c and f̄ is the mean score.
    (m, m_noise), u = rows.margins(w, b), alpha / cost
    x = rows.centred - rows.fit_intercept * rows.centred.mean(axis=0)
    residual, v_noise = norm(w - (alpha * rows.sign) @ x), NOISE * norm(alpha @ np.abs(x))
    value = loss.value(m)
    gap = cost @ (value + u * m - loss.psi(u)) + residual**2 / 2
    gap -= rows.fit_intercept * (rows.sign * m).mean() * _exact_sum(alpha * rows.sign)
    primal = norm(w.astype(LONG)) ** 2 / 2 + cost @ value
    noise = (alpha + cost * loss.slope(m - m_noise)) @ m_noise + v_noise * (residual + v_noise)
    return primal, gap, noise + NOISE * primal


def _gap_proves_w(rows, cost, loss, w, b, alpha):
    """Say whether ‖w − w*‖ ≤ √(2 gap) is enough. That needs Σαy = 0, so one class shrinks."""
    if rows.fit_intercept and alpha.any():
        totals = np.where(rows.sign > 0, alpha[rows.sign > 0].sum(), alpha[rows.sign < 0].sum())
        alpha = alpha * (totals.min() / totals)
    _, gap, noise = _duality_gap(rows, cost, loss, w, b, alpha)
    error = np.sqrt(2 * (max(gap, 0) + noise))
    return error <= np.sqrt(rows.rtol) * (norm(w) - error)


def _hinge_proves_zero(rows, cost, alpha):
    """Say whether α is optimal for w = 0, and sums the rows to 0, both to rounding."""
    if alpha.sum() < (1 - _AGREEMENT * rows.eps) * _zero_objective(rows, cost):
        return False
    # The contract measures the terms from the origin, where x is rounded.
    rounding = _AGREEMENT * rows.x_eps * (alpha @ np.abs(rows.x))
    return rows.sums_to_zero(alpha) or np.all(
        np.abs((alpha * rows.sign) @ rows.centred) <= rounding
    )


def _beyond_margin(rows, w, b):
    """Mark the rows that clear the margin by more than the plane's tolerance and its rounding."""
    return rows.margins(w, b)[0] > 1 + np.sqrt(rows.rtol) + rows.score_rounding(w, b)


def _check_optimum(rows, cost, w, b, alpha, optimum):
    """Check what CONVERGED says of the hinge's w and multipliers."""
    stray = (alpha > 0) & _beyond_margin(rows, w, b)
    if w.any():
        proved = _gap_proves_w(rows, cost, exact.LOSSES["hinge"], w, b, alpha)
    else:
        proved = _hinge_proves_zero(rows, cost, alpha)
    if proved and not stray.any():
        return

    best = optimum()
    proved = proved or (not w.any() and _hinge_proves_zero(rows, cost, best.alpha))
    if not proved:
        error, size, allowed = norm(w - best.w), norm(best.w), np.sqrt(rows.rtol)
        require(size > 0 or error == 0, "w not 0 where the optimum is", norm=error)
        near = error <= (allowed + exact.ACCURACY) * size
        require(near, "w off", relative=error / (size or 1), norm=norm(w), optimum=size)
        if error > (allowed - exact.ACCURACY) * size:
            raise exact.Uncertified("the error of w is too near its tolerance to call")
    # A row that supports the optimum may keep its multiplier, wherever the returned plane puts it.
    stray &= _beyond_margin(rows, best.w, best.b)
    require(not stray.any(), "dual not 0 beyond the margin", rows=stray.sum())
