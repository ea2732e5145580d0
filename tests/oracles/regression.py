"""Check a result with an offset and penalty factors, by Newton's method on an active set.

The unpenalised columns are judged as in `unpenalised`.
"""

import numpy as np

from jaxdisc import Status

from oracles.claims import SHORT, require
from oracles.exact import LONG, Uncertified
from oracles.exact_newton import Binary, Model, newton
from oracles.smooth import ALLOWANCE, Claims
from oracles.unpenalised import directions, is_unbounded, may_be_unbounded

_TURNS = 100
# A coefficient that is 0 must enter if |v| exceeds its threshold by this share.
_VIOLATED = 1e-9
# A proximal term of this share of the cost keeps the steps finite where a hinge is flat.
_PROX = 1e-18
# A row pulls if its multiplier is at least this share of the greatest.
_PULLING = 1e-12


class Shifted(Binary):
    """A loss term whose scores have an offset."""

    def __init__(self, term, offset):
        vars(self).update(vars(term), term=term, offset=offset.astype(LONG))

    def value(self, f):
        return self.term.value(f + self.offset)

    def pull(self, f):
        return self.term.pull(f + self.offset)

    def root(self, f):
        return self.term.root(f + self.offset)

    def best_constant(self):
        ones = np.ones((len(self.cost), 1), LONG)
        return newton(self, ones, np.zeros(1), -self.offset.mean(keepdims=True)[None])[0][0]


class Regression(Model):
    """A model with an L2 and an L1 weight for each feature."""

    def __init__(self, x, term, fit_intercept, factor, ratio):
        super().__init__(x, term, fit_intercept)
        self.l2, self.l1, self.free = (1 - ratio) * factor, ratio * factor, factor == 0

    def objective(self, theta):
        w = theta[0, :-1]
        return self.l2 @ w**2 / 2 + self.l1 @ np.abs(w) + self.term.value(theta @ self.z.T)

    def optimum_along(self, basis, start):
        """Return the best θ whose free part, with the intercept, lies in the span of a basis."""
        free, held = np.append(self.free, True), np.append(~self.free, False)
        l2, l1, z = self.l2[held[:-1]], self.l1[held[:-1]], self.z[:, held]
        white = self.z[:, free] @ basis
        a = np.linalg.lstsq(white.astype(float), (self.z[:, free] @ start[0, free]).astype(float))[
            0
        ]
        w = start[0, held]
        sign, prox = np.sign(w), (self.term.loss.ridge is not None) * _PROX * self.term.cost.sum()
        for _ in range(_TURNS):
            # With the signs fixed, the L1 term is linear.
            active = (sign != 0) | (l1 == 0)
            linear, count = np.r_[(l1 * sign)[active], 0 * a], active.sum()
            data = np.c_[z[:, active], white], np.r_[l2[active], np.full(len(a), prox)]
            first = np.r_[w[active], 0 * a][None]
            found, settled = newton(self.term, *data, first, white @ a, linear=linear)
            if not settled:
                break
            new, a = np.zeros_like(w), a + found[0, count:]
            new[active] = found[0, :count]
            if (crossed := (new * sign < 0) & (l1 > 0)).any():
                reach = np.where(crossed, w / np.where(crossed, w - new, 1), np.inf)
                w = w + reach.min() * (new - w)
                w[reach.argmin()] = sign[reach.argmin()] = 0
                continue
            w, v = new, self.term.pull((z @ new + white @ a)[None])[0] @ z
            excess = np.where(active, 0, np.abs(v) / np.where(l1 > 0, l1, 1) - 1)
            if excess.max(initial=0) <= _VIOLATED:
                theta = np.zeros_like(start)
                theta[0, held], theta[0, free] = w, basis @ a
                return theta
            sign[excess.argmax()] = np.sign(v[excess.argmax()])
        raise Uncertified("Newton's method did not settle")


@np.errstate(all="ignore")
def check_regression(x, y, cost, offset, factor, loss_name, ratio, result, allowance=ALLOWANCE):
    """Raise `FalseClaim` or `Uncertified`, or say whether the result ended short needlessly."""
    factor = np.ones(x.shape[1]) if factor is None else np.asarray(factor, float)
    claims = Claims(x, y, cost, loss_name, True, result, allowance, penalty=float(factor.min()))
    term, status = Shifted(claims.model.term, np.asarray(offset)[cost > 0]), claims.status
    model = claims.model = Regression(claims.model.x, term, True, factor, ratio or 0.0)
    claims.measure(result.plane.b)
    claims.check_objective()

    x = model.x[:, model.free]
    # A column whose own spread is only rounding is constant, and must not lean on the others.
    x = np.where(x.std(axis=0) <= claims.x_eps * np.abs(x.mean(axis=0)), x[0], x)
    alone = Model(x, term, True, 0.0)
    found, recedes = directions(alone, claims.x_eps), loss_name in ("logistic", "exponential")
    if status == Status.UNBOUNDED:
        raised = recedes and may_be_unbounded(alone, found.possible, claims.x_eps)
        require(raised, "UNBOUNDED with no direction of recession")
        return False
    if recedes and is_unbounded(alone, found.real):
        require(status in SHORT, "CONVERGED with no optimum")
        return True
    if not claims.primal:  # No plane does better, and a flat hinge has many that do as well.
        return status in SHORT

    # The least w has no part along a null direction.
    basis = found.real - found.null @ (found.null[:-1].T @ found.real[:-1])
    best = model.optimum_along(basis, claims.theta)
    open_rank = found.real.shape != found.possible.shape
    if (
        open_rank
        and claims.x_eps * np.median(np.abs(alone.x) @ np.abs(best[0, :-1][model.free])) > 1
    ):
        raise Uncertified("the optimum rests on the rounding of x")
    claims.check_gap(best)
    if open_rank:
        return False
    # Only rows that pull and bend fix the free coefficients. A hinge may leave them many optima.
    f = best @ model.z.T
    pull, root = np.abs(term.pull(f)[0]), term.root(f)[0, 0]
    rows = (root * (pull >= _PULLING * pull.max()))[:, None] * (alone.z @ basis)
    spread = np.linalg.svdvals(rows.astype(float))
    fixed = spread[-1] > _PULLING**0.5 * spread[0]
    if status in SHORT:  # Float64 can't resolve an optimum that only the tails of a loss fix.
        return claims.is_reachable(best) and (fixed or not recedes)
    if (fixed or recedes) and found.doubt <= 0.1 * claims.rtol**0.5:
        claims.check_w(best)
    return False
