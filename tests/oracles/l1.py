"""An elastic net's reference optimum, which shares no code with jaxdisc, and a result's check.

Both take θ = (w, c) as a matrix with a row for each plane, where c is the score at a central point.
"""

import numpy as np

from jaxdisc import Status

from oracles import exact, exact_newton
from oracles.claims import RTOL, SHORT, dtype_of, require
from oracles.exact import ACCURACY, LONG, NOISE, Uncertified
from oracles.exact_newton import LOSSES
from oracles.smooth import ALLOWANCE, EPS64

_STEPS = 300
# The reference is done with a support once a step moves w and α by this share.
_SETTLED = 1e-8
# A direction is flat if its singular value is under this share of the greatest.
_FLAT = 1e-11
# What "to rounding" allows, in eps of the result's dtype.
_ROUNDING = 32


class Binary(exact_newton.Binary):
    def dual(self, alpha, eps):
        """Return the rows' weights r, how far rounding can move them, and Σ c ψ(α / c)."""
        low = -np.inf if self.loss.slope(np.array(2.0)) < 0 else 0
        top = self.loss.limit * self.cost
        require(np.all((low <= alpha) & (alpha <= top * (1 + 2 * eps))), "dual outside its box")
        alpha = np.minimum(alpha, top)
        return (
            self.sign * alpha[None],
            2 * eps * np.abs(alpha[None]),
            self.cost @ self.loss.psi(alpha / self.cost),
        )


class Multinomial(exact_newton.Multinomial):
    def dual(self, q, eps):
        require((q >= 0).all() and np.abs(q.sum(axis=0) - 1).max() <= 16 * eps, "not probabilities")
        rivals = np.where(self.truth, 0, q)
        wrong = np.minimum(rivals.sum(axis=0), 1)
        entropy = -np.sum(rivals * np.log(np.where(rivals > 0, rivals, 1)), axis=0)
        entropy -= (1 - wrong) * np.log1p(-np.where(wrong < 1, wrong, 0))
        r = self.cost * (self.truth * wrong - rivals)
        return r, 2 * eps * np.abs(r), self.cost @ entropy


def _penalty(w, ratio):
    return np.sum(ratio * np.abs(w) + (1 - ratio) / 2 * w * w)


def _augmented(x, fit_intercept):
    centre = exact.centre_of(x, fit_intercept)
    return np.c_[x.astype(LONG) - centre, np.full(len(x), float(fit_intercept))], centre


def l1_optimum(x, term, ratio, fit_intercept, start, tie=1e-15):
    """Return the w and b of an optimum. Of many, it is one near the `start`.

    This is Newton's method on the support, which gains or loses one coefficient at a time.
    Coefficients count as tied if changing their L1 weights by the share `tie` could make them so.
    """
    z, centre = _augmented(x, fit_intercept)
    w, b = (np.asarray(a, LONG) for a in start)
    theta = np.c_[w, b + w @ centre]
    penalised = np.broadcast_to(np.arange(z.shape[1]) < x.shape[1], theta.shape)
    l1, l2 = ratio * penalised, (1 - ratio) * penalised

    def objective(theta):
        return _penalty(theta[:, :-1], ratio) + term.value(theta @ z.T)

    for _ in range(_STEPS):
        f = theta @ z.T
        r, root = term.pull(f), term.root(f)
        g, sign, free = l2 * theta - r @ z, np.sign(theta), (theta != 0) | (l1 == 0)
        terms = np.abs(r) + np.sum(root**2, axis=0) * (np.abs(theta) @ np.abs(z.T))
        noise = 100 * NOISE * terms @ np.abs(z) + tie * l1
        step = _newton(z, root, l2, free, g + l1 * sign, noise)
        level = np.abs(step @ z.T) * np.sum(root**2, axis=0) <= _SETTLED * terms.max()
        if level.all() and np.sum(step[:, :-1] ** 2) <= _SETTLED**2 * np.sum(theta[:, :-1] ** 2):
            excess = np.where(free, 0, np.abs(g) - l1 - 16 * noise)
            if excess.max() <= 0:
                theta = theta + step
                w = theta[:, :-1]
                return w.astype(float), (theta[:, -1] - w @ centre).astype(float)
            worst = np.unravel_index(excess.argmax(), excess.shape)
            free[worst], sign[worst] = True, -np.sign(g[worst])
            step = _newton(z, root, l2, free, g + l1 * sign, noise)
        crossing = (l1 > 0) & (sign * step < 0)
        reach = np.where(crossing, -theta / np.where(crossing, step, 1), np.inf)
        t, value = min(1, reach.min()), objective(theta)
        while not objective(new := np.where(reach <= t, 0, theta + t * step)) <= value * (
            1 + 1e-15
        ):
            t /= 2
            if t == 0:
                raise Uncertified("no step along the support gains")
        theta = new
    raise Uncertified("the support did not settle")


def _newton(z, root, l2, free, g, noise):
    """Return Newton's step in the free entries. It ignores a slope that is only `noise`."""
    step, (k, j) = np.zeros_like(g), np.nonzero(free)
    if not len(k):
        return step
    rows = (root[:, k] * z.T[j]).transpose(0, 2, 1).reshape(-1, len(k))
    rows = np.r_[rows, np.diag(np.sqrt(l2[free]))]
    unit = np.sqrt(np.sum(rows**2, axis=0))
    unit = np.where(unit > 0, unit, 1)
    _, spread, axes = np.linalg.svd((rows / unit).astype(float), full_matrices=False)
    along = axes @ (g[free] / unit)
    heard = np.abs(along) > np.abs(axes) @ (noise[free] / unit)
    step[free] = -(np.where(heard, along, 0) / np.maximum(spread, _FLAT) ** 2) @ axes / unit
    return step


@np.errstate(over="ignore", under="ignore", invalid="ignore")
def check_l1(x, y, cost, loss_name, ratio, fit_intercept, result, allowance=ALLOWANCE):
    """Raise `FalseClaim` or `Uncertified`, or say whether the result ended short needlessly."""
    dtype = dtype_of(result)
    status, rtol, eps = Status(int(result.status)), RTOL[dtype], np.finfo(dtype).eps
    require(status == Status.CONVERGED or status in SHORT, f"good input ended {status.name}")
    kept, ratio = cost > 0, float(dtype.type(ratio))
    w, b = np.atleast_2d(np.asarray(result.plane.w, float)), np.atleast_1d(result.plane.b)
    x, y, cost, dual = x[kept].astype(float), y[kept], cost[kept].astype(float), result.dual
    if loss_name == "softmax":
        present = np.isin(np.arange(len(w)), y) | (not fit_intercept)
        require(
            not w[~present].any() and (b[~present] == -np.inf).all(), "an absent class has a plane"
        )
        w, b, dual = w[present], b[present], np.asarray(dual)[present]
        term = Multinomial(len(w), (np.cumsum(present) - 1)[y.astype(int)], cost)
    else:
        require(not np.asarray(dual)[~kept].any(), "dual not 0 on a removed row")
        term = Binary(LOSSES[loss_name], y, cost)
    require(np.isfinite(w).all() and np.isfinite(b).all(), "plane not finite")
    require(fit_intercept or not b.any(), "b not 0 without an intercept")

    (z, centre), (r, loose, conjugate) = (
        _augmented(x, fit_intercept),
        term.dual(np.asarray(dual, LONG)[..., kept], eps),
    )
    imbalance = fit_intercept * np.abs(r.sum(axis=1)).max()
    require(imbalance <= _ROUNDING * eps * np.abs(r).sum(), "dual unbalanced", imbalance=imbalance)
    centred = z[:, :-1] - fit_intercept * z[:, :-1].mean(axis=0)
    # The gap is that of the multipliers before they were rounded.
    v = r @ centred
    v_noise = ((NOISE + allowance) * np.abs(r) + loose) @ (np.abs(centred) + np.abs(z[:, :-1]))
    beyond = np.maximum(np.abs(v) - v_noise - ratio, 0)
    require(ratio < 1 or not beyond.any(), "dual infeasible", excess=beyond.max())
    model = exact_newton.Model(x, term, fit_intercept, 0.0)

    def objective_of(theta):
        return _penalty(theta[:, :-1], ratio) + model.objective(theta)

    theta = model.theta(w, b)
    primal, f = objective_of(theta), theta @ z.T
    f_noise = 4 * EPS64 * np.abs(w) @ np.abs(centre)[:, None] + allowance * np.abs(theta) @ np.abs(
        z.T
    )
    rounding = _ROUNDING * eps * primal + np.sum(np.abs(term.pull(f)) * f_noise)
    gap = primal - conjugate + (np.sum(beyond**2) / (2 * (1 - ratio)) if ratio < 1 else 0)
    objective, claimed = float(result.objective), float(result.gap)
    lost = np.sum(loose * np.abs(f))
    require(gap - rounding - lost <= claimed, "gap understated", claimed=claimed, true=gap)
    require(abs(objective - primal) <= rounding, "objective wrong", claimed=objective, true=primal)
    zero = model.objective(model.zero())
    require(primal <= zero * (1 + _ROUNDING * eps), "worse than w = 0", objective=primal, zero=zero)

    best = model.theta(*l1_optimum(x, term, ratio, fit_intercept, (w, b), _ROUNDING * eps))
    least, r, best_w = objective_of(best), term.pull(best @ z.T), best[:, :-1]
    forgiven = np.sum(v_noise * np.abs(w - best_w)) * allowance / eps
    holds = primal - least - rounding - forgiven <= claimed
    require(holds, "gap understated", claimed=claimed, true=primal - least)
    if status in SHORT:
        return bool(objective_of(model.rounded(best, dtype)) <= (1 + rtol) * least)
    require(claimed <= rtol * objective * (1 + 2 * eps), "CONVERGED with an open gap", gap=claimed)
    v, slack = r @ z[:, :-1], _ROUNDING * eps * np.abs(r) @ np.abs(z[:, :-1])
    # A far row multiplies the reference's own rounding in v, so its support has a say too.
    stray = (w != 0) & (best_w == 0) & (np.abs(v) + slack < 0.9 * ratio)
    require(not stray.any(), "w not 0 where v is below the L1 weight", count=stray.sum())
    if not w.any() and np.max(np.abs(best_w) @ np.abs(z[:, :-1].T)) <= 4 * _ROUNDING * eps:
        return False  # The optimum is 0 to rounding.
    error, size = np.linalg.norm(w - best_w), np.linalg.norm(best_w)
    near = error <= (rtol**0.5 + ACCURACY) * size
    require(near, "w off", relative=error / (size or 1), optimum=size)
    return False
