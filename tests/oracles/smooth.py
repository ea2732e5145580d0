"""Check a result of a smooth loss or the softmax under the L2 penalty, against the optimum.

A check raises `FalseClaim`, or `Uncertified` if it can't tell. Otherwise it returns whether the
result ended short needlessly: the optimum meets the tolerance when it is rounded to the dtype.
"""

import numpy as np

from jaxdisc import Status

from oracles.claims import RTOL, SHORT, dtype_of, require
from oracles.exact import ACCURACY, LONG, NOISE, Uncertified
from oracles.exact_newton import LOSSES, Binary, Model, Multinomial, length

EPS64, EPS32 = (float(np.finfo(dtype).eps) for dtype in (np.float64, np.float32))
#: The share of Σ|α||x − centre| by which the solver lets Σαyx miss, and the same on a TPU.
ALLOWANCE, TPU_ALLOWANCE = 64 * EPS64, 4 * EPS32

# What "to rounding" allows, in eps of the result's dtype.
_BALANCE = 8  # Σαy against Σ|α|
_TOTAL = 16  # the objective, and a sum of probabilities or of intercepts
_LAST_PLACE = 2  # one number that was rounded, with the product that made it
# A score of x as given, in float64's eps of its terms.
_SCORE = 4
# Σαyx counts as 0 within this many of x's eps of its terms.
_LEVEL = 32


class Claims:
    """One result beside its problem, without the removed rows and the absent classes."""

    def __init__(self, x, y, cost, loss_name, fit_intercept, result, allowance, penalty=1.0):
        self.dtype, self.status = dtype_of(result), Status(int(result.status))
        self.rtol, self.eps = RTOL[self.dtype], float(np.finfo(self.dtype).eps)
        self.x_eps, self.allowance = EPS32 if x.dtype == np.float32 else EPS64, allowance
        self.objective, self.gap = float(result.objective), float(result.gap)
        endings = Status.CONVERGED, *SHORT, *([] if penalty else [Status.UNBOUNDED])
        require(self.status in endings, f"good input ended {self.status.name}")

        cost = np.asarray(cost, float)
        kept, softmax = cost > 0, loss_name == "softmax"
        w, b, dual = (np.asarray(a, float) for a in (*result.plane, result.dual))
        y, cost = np.asarray(y)[kept], cost[kept]
        if softmax:
            present = np.isin(np.arange(len(w)), y) | (not fit_intercept)
            absent = (b[~present] == -np.inf).all() and not w[~present].any()
            require(absent, "an absent class has a plane")
            w, b, dual = w[present], b[present], dual[present]
            term = Multinomial(len(w), (np.cumsum(present) - 1)[y.astype(int)], cost)
        else:
            require(not dual[~kept].any(), "dual not 0 on a removed row")
            term = Binary(LOSSES[loss_name], y, cost)
        require(np.isfinite(w).all() and np.isfinite(b).all(), "plane not finite")
        require(fit_intercept or not b.any(), "b not 0 without an intercept")
        centred = not softmax or abs(b.sum()) <= _TOTAL * self.eps * np.abs(b).sum()
        require(centred, "intercepts don't sum to 0")

        self.model = Model(np.asarray(x)[kept], term, fit_intercept, penalty)
        self.dual, self.theta = dual[..., kept].astype(LONG), self.model.theta(w, b)
        self.w, self.scores = self.theta[:, :-1], self.theta @ self.model.z.T
        self.measure(b)
        # With no penalty, a fit that is perfect but for the rounding of its plane reports 0.
        self.rounding += (not penalty) * (_TOTAL * self.eps) ** 2 * cost.sum()

    def measure(self, b):
        """Work out the model's objective at the plane, and its rounding."""
        self.primal, self.spread = self.model.objective(self.theta), _spread(self.model)
        self.rounding = self._rounding(np.atleast_1d(np.asarray(b, float)))

    def _rounding(self, b):
        """Return how far the solver's own rounding may move the objective."""
        term, f, w = self.model.term, self.scores, np.abs(self.w).astype(float)
        noise = _SCORE * EPS64 * (w @ np.abs(self.model.x).T + np.abs(b)[:, None])
        noise = noise + self.allowance * (w @ self.spread.T + np.abs(f))
        pull = term.pull(f)
        worse = f - noise * np.where(pull == 0, term.toward, np.sign(pull))
        return term.value(worse) - term.value(f) + _TOTAL * self.eps * self.primal

    def slack(self, r):
        """Return by how much the solver lets each entry of v = Σ r x miss."""
        return self.allowance * (np.abs(r).astype(float) @ self.spread)

    def check_objective(self):
        """Check what needs no optimum, for every ending."""
        claimed, true = self.objective, self.primal
        right = np.isfinite(claimed) and abs(claimed - true) <= self.rounding
        require(right, "objective wrong", claimed=claimed, true=true)
        zero = self.model.objective(self.model.zero())
        better = claimed <= zero * (1 + _TOTAL * self.eps + self.allowance)
        require(better, "worse than w = 0", objective=claimed, zero=zero)
        require(self.gap >= 0, "gap understated", claimed=self.gap)
        if self.status == Status.CONVERGED:
            closed = self.gap <= self.rtol * claimed * (1 + _LAST_PLACE * self.eps)
            require(closed, "CONVERGED with an open gap", gap=self.gap, objective=claimed)

    def check_dual(self):
        """Check that the dual is feasible, and that some dual that rounds to it proves the gap."""
        model = self.model
        rows = _softmax_rows if isinstance(model.term, Multinomial) else _binary_rows
        # A multiplier too small for the dtype may be flushed to 0.
        share, tiny = _LAST_PLACE * self.eps, float(np.finfo(self.dtype).tiny)
        r, loose, fenchel = rows(model.term, self.scores, self.dual, share, tiny)
        imbalance = model.fit_intercept * np.abs(r.sum(axis=1)).max()
        allowed = (_BALANCE * self.eps + self.allowance) * np.abs(r).sum() + loose.sum()
        require(imbalance <= allowed, "dual unbalanced", imbalance=imbalance, allowed=allowed)

        x = model.z[:, :-1]
        miss = np.abs(self.w - r @ x) - loose @ np.abs(x) - self.slack(r)
        gap = fenchel + np.sum(np.maximum(miss, 0) ** 2) / 2
        require(gap <= self._greatest_gap(), "dual misses the gap", claimed=self.gap, dual=gap)

    def _greatest_gap(self):
        return self.gap * (1 + _TOTAL * self.eps) + self.rounding

    def check_gap(self, best):
        """Check the gap against the true excess over the planes `best`."""
        excess = self.primal - self.model.objective(best)
        term = self.model.term
        r = np.maximum(np.abs(term.pull(self.scores)), np.abs(term.pull(best @ self.model.z.T)))
        forgiven = np.sum(self.slack(r) * np.abs(self.w - best[:, :-1]))
        holds = excess <= self._greatest_gap() + forgiven
        require(holds, "gap understated", claimed=self.gap, true=excess)

    def may_be_zero(self):
        """Say whether the optimal w is 0 to the rounding of x as given."""
        return self.model.is_level(self.model.x, _LEVEL * self.x_eps)

    def check_w(self, best):
        """Check what CONVERGED says of w."""
        if not self.w.any() and self.may_be_zero():
            return
        error, size = length(self.w - best[:, :-1]), length(best[:, :-1])
        require(size > 0 or error == 0, "w not 0 where the optimum is", norm=error)
        near = error <= (self.rtol**0.5 + ACCURACY) * size
        require(near, "w off", relative=error / (size or 1), norm=length(self.w), optimum=size)

    def is_reachable(self, best):
        """Say whether the optimum still meets the tolerance in the result's dtype."""
        model, least = self.model, self.model.objective(best)
        held = model.rounded(best, self.dtype)
        near = length((held - best)[:, :-1]) <= self.rtol**0.5 * length(best[:, :-1])
        return bool(near and model.objective(held) <= least * (1 + self.rtol))


def _spread(model):
    """Return the greatest |x − centre| over the centres that a solver may take."""
    x, cost = model.z[:, :-1].astype(float), model.term.cost
    if not model.fit_intercept:
        return np.abs(x)
    centres = np.stack([0 * x[0], x.mean(axis=0), cost @ x / cost.sum()])
    return np.maximum(x - centres.min(axis=0), centres.max(axis=0) - x)


def _binary_rows(term, f, alpha, share, tiny):
    """Return r = αy, how far rounding moved it, and the least Σ c (φ + um − ψ) within that."""
    loss, cost, m = term.loss, term.cost, term.sign * f[0]
    low = -np.inf if loss is LOSSES["squared"] else 0
    inside = np.isfinite(alpha) & (low <= alpha) & (alpha <= loss.limit * cost * (1 + share))
    require(inside.all(), "dual outside its box")
    loose = share * np.abs(alpha) + tiny
    u = np.clip(loss.slope(m), (alpha - loose) / cost, (alpha + loose) / cost)
    u = np.clip(u, low, loss.limit)
    terms = np.stack([loss.value(m), u * m, -loss.psi(u)])
    fenchel = cost @ (terms.sum(axis=0) - NOISE * np.abs(terms).sum(axis=0))
    return term.sign * alpha[None], loose[None], fenchel


def _softmax_rows(term, f, q, share, tiny):
    """The same for probabilities q, whose rows' terms are c · KL(q ‖ softmax f)."""
    total = np.abs(q.sum(axis=0) - 1).max() <= _TOTAL / _LAST_PLACE * share
    require((q >= 0).all() and total, "dual not probabilities")
    # The rivals' probabilities keep the digits that the own class's loses near 1.
    rivals = np.where(term.truth, 0, q)
    r = term.cost * (term.truth * rivals.sum(axis=0) - rivals)
    f = f - f.max(axis=0)
    log_p = f - np.logaddexp.reduce(f)
    p = np.exp(log_p)
    near = np.clip(p, q * (1 - share) - tiny, q * (1 + share) + tiny)
    terms = near * (np.log(np.where(near > 0, near, 1)) - log_p) - near + p
    fenchel = term.cost @ np.where(near == p, 0, terms - NOISE * (near + p)).sum(axis=0)
    return r, share * np.abs(r) + len(q) * tiny * term.cost, fenchel


@np.errstate(all="ignore")
def check_smooth(x, y, cost, loss_name, fit_intercept, result, allowance=ALLOWANCE):
    """Check a result at its default tolerance. `loss_name` may be "softmax"."""
    claims = Claims(x, y, cost, loss_name, fit_intercept, result, allowance)
    claims.check_objective()
    claims.check_dual()
    try:
        best = claims.model.optimum(claims.theta)
    except Uncertified:
        # An optimum made of float64's rounding has no digits to certify.
        if not claims.model.is_level(claims.model.z[:, :-1], _LEVEL * EPS64):
            raise
        if claims.w.any() and claims.status == Status.CONVERGED:
            raise
        best = claims.model.zero()
    claims.check_gap(best)
    if claims.status in SHORT:
        return claims.is_reachable(best)
    claims.check_w(best)
    return False
