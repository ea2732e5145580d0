"""Check what one result claims, in long double, on the data as the solver received it.

A check raises `FalseClaim`, or `exact.Uncertified` if it can't tell. The hinge's and the margins'
are here, and the smooth models' in `soak_smooth`.
"""

import math

import exact
import exact_dual
import numpy as np
from exact import LONG, NOISE, norm
from soak_claims import RTOL, SHORT, FalseClaim, dtype_of, require
from soak_smooth import check_smooth

from jaxdisc import Status, Verdict

__all__ = ["FalseClaim", "check_bounds", "check_solution"]

# What "to rounding" allows, in eps of the result's dtype. The unit tests allow the same.
_BALANCE = 8  # Σαy against Σα, and a witness's total against 1
_OBJECTIVE = 16  # the objective and the gap, against the objective
_AGREEMENT = 32  # a weighted sum of rows that counts as 0, against their spread
_SCORE = 4  # a score, against the sizes of its terms
_LAST_PLACE = 2  # a comparison that the solver made in its own precision
# How near 1 the least functional margin of a separating plane must be.
_UNIT_MARGIN = 1e-3


class Rows:
    """The kept rows, and their coordinates from a centre at which an offset costs no digits."""

    def __init__(self, problem, kept, fit_intercept, dtype):
        self.x, self.sign = problem.x[kept].astype(float), problem.y[kept].astype(float)
        self.fit_intercept, self.eps = fit_intercept, float(np.finfo(dtype).eps)
        self.rtol = RTOL[dtype]
        self.centre = exact.centre_of(self.x, fit_intercept)
        self.centred = self.x.astype(LONG) - self.centre

    def margins(self, w, b):
        """Return the functional margins, and a bound on this computation's own rounding."""
        middle = exact_dual.score(w, b, self.centre)
        noise = NOISE * (np.abs(self.centred) @ np.abs(w) + abs(middle))
        return self.sign * (self.centred @ w + middle), noise

    def score_rounding(self, w, b):
        """Return how far rounding the plane to the result's dtype can move each score."""
        return _SCORE * self.eps * (np.abs(self.x) @ np.abs(w) + abs(b))

    def sums_to_zero(self, alpha):
        tolerance = _AGREEMENT * self.eps
        return exact.sums_to_zero(self.x, self.sign, alpha, self.fit_intercept, tolerance)


def _ending(result):
    status = Status(int(result.status))
    require(status == Status.CONVERGED or status in SHORT, f"good input ended {status.name}")
    return status


def _plane(result, fit_intercept):
    w, b = np.asarray(result.plane.w, float), float(result.plane.b)
    require(np.isfinite(w).all() and np.isfinite(b), "plane not finite")
    require(fit_intercept or b == 0, "b not 0 without an intercept", b=b)
    return w, b


def check_solution(problem, result, loss_name, fit_intercept):
    """Check a result of `solve` at its default tolerance.

    With a smooth loss, return whether it ended short needlessly.
    """
    if loss_name == "hinge":
        return _check_hinge(problem, result, fit_intercept)
    cost = np.where(problem.where, float(problem.C) * problem.weight.astype(float), 0)
    return check_smooth(problem.x, problem.y, cost, loss_name, fit_intercept, result)


def _check_hinge(problem, result, fit_intercept):
    status, loss = _ending(result), exact.LOSSES["hinge"]
    cost = np.where(problem.where, problem.C * problem.weight, 0).astype(float)
    kept, dual = cost > 0, np.asarray(result.dual, float)
    require(not dual[~kept].any(), "dual not 0 on a removed row")
    rows = Rows(problem, kept, fit_intercept, dtype_of(result))
    cost, alpha = cost[kept], dual[kept].astype(LONG)
    w, b = _plane(result, fit_intercept)
    inside = np.isfinite(alpha) & (alpha >= 0) & (alpha <= loss.limit * cost)
    require(inside.all(), "dual outside its box")
    imbalance = fit_intercept * abs(alpha @ rows.sign)
    allowed = _BALANCE * rows.eps * alpha.sum()
    require(imbalance <= allowed, "dual unbalanced", imbalance=imbalance, allowed=allowed)

    with np.errstate(over="ignore", under="ignore"):
        primal, gap, noise = _duality_gap(rows, cost, loss, w, b, alpha)
    objective, claimed = float(result.objective), float(result.gap)
    rounding = _OBJECTIVE * rows.eps * primal + noise
    require(max(gap - rounding, 0) <= claimed, "gap understated", claimed=claimed, true=gap)
    # What the gap has to spare may stand for the objective's own error.
    right = abs(objective - primal) <= rounding + claimed - max(gap, 0)
    require(right, "objective wrong", claimed=objective, true=primal)
    if status == Status.CONVERGED:
        closed = claimed <= rows.rtol * objective * (1 + _LAST_PLACE * rows.eps)
        require(closed, "CONVERGED with an open gap", gap=claimed, objective=objective)
        with np.errstate(under="ignore"):
            _check_optimum(rows, cost, w, b, alpha)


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
    classes = cost[rows.sign > 0].sum(), cost[rows.sign < 0].sum()
    best = 2 * min(classes) if rows.fit_intercept else cost.sum()
    return alpha.sum() >= (1 - _AGREEMENT * rows.eps) * best and rows.sums_to_zero(alpha)


def _beyond_margin(rows, w, b):
    """Mark the rows that clear the margin by more than the plane's tolerance and its rounding."""
    return rows.margins(w, b)[0] > 1 + np.sqrt(rows.rtol) + rows.score_rounding(w, b)


def _check_optimum(rows, cost, w, b, alpha):
    """Check what CONVERGED says of the hinge's w and multipliers."""
    stray = (alpha > 0) & _beyond_margin(rows, w, b)
    if w.any():
        proved = _gap_proves_w(rows, cost, exact.LOSSES["hinge"], w, b, alpha)
    else:
        proved = _hinge_proves_zero(rows, cost, alpha)
    if proved and not stray.any():
        return

    best = exact.hinge_optimum(rows.x, rows.sign, cost, rows.fit_intercept, (w, b, alpha))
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


def check_bounds(problem, result, maximised, fit_intercept):
    """Check a result of `max_margin` if `maximised`, or else of `separability`."""
    status, verdict = _ending(result), Verdict(int(result.verdict))
    rows = Rows(problem, problem.where, fit_intercept, problem.x.dtype)
    witness = np.asarray(result.witness, float)
    lower, upper = float(result.lower), float(result.upper)
    require(not witness[~problem.where].any(), "witness not 0 on a masked row")
    witness = witness[problem.where].astype(LONG)
    _check_upper(rows, witness, upper)
    if verdict == Verdict.NOT_SEPARABLE:
        require(rows.sums_to_zero(witness), "NOT_SEPARABLE with class means that differ")
        require(lower <= 0, "NOT_SEPARABLE with lower above 0", lower=lower)
    elif verdict == Verdict.SEPARABLE or lower != -np.inf:
        _check_lower(rows, *_plane(result, fit_intercept), lower, verdict == Verdict.SEPARABLE)

    if maximised and verdict == Verdict.SEPARABLE:
        closed = lower >= (1 - rows.rtol - _LAST_PLACE * rows.eps) * upper
        require(closed or status in SHORT, "CONVERGED with open bounds", lower=lower, upper=upper)
    else:
        agree = (status == Status.CONVERGED) == (verdict != Verdict.UNDECIDED)
        require(agree, f"{status.name} with {verdict.name}")


def _check_upper(rows, witness, upper):
    require(np.all(witness >= 0), "witness negative or NaN")
    classes = [rows.sign > 0, rows.sign < 0] if rows.fit_intercept else [rows.sign != 0]
    for total in (witness[member].sum() for member in classes):
        require(abs(total - 1) <= _BALANCE * rows.eps, "witness does not sum to 1", total=total)
    x = rows.centred - rows.fit_intercept * (witness @ rows.centred) / 2
    bound = norm((witness * rows.sign) @ x) / len(classes)
    noise = NOISE * norm(witness @ np.abs(rows.centred))
    holds = bound <= upper * (1 + rows.eps) + noise
    require(holds, "upper below the witness's bound", upper=upper, bound=bound)


def _check_lower(rows, w, b, lower, separable):
    if not w.any():
        require(not separable and lower <= 0, "a margin claimed for w = 0", lower=lower)
        return
    (m, noise), length = rows.margins(w, b), norm(w.astype(LONG))
    margin = m.min() / length
    holds = lower <= (m + noise).min() / length
    require(holds, "lower above the plane's margin", lower=lower, margin=margin)
    if separable:
        require(margin > 0 and lower > 0, "SEPARABLE without a separating plane", margin=margin)
        rounding = rows.score_rounding(w, b)
        tight = lower >= (1 - rows.rtol) * (m - rounding).min() / length
        require(tight, "lower short of the plane's margin", lower=lower, margin=margin)
        unit = (m - rounding).min() <= 1 + _UNIT_MARGIN and (m + rounding).min() >= 1 - _UNIT_MARGIN
        require(unit, "least functional margin not 1", least=m.min())
