"""Check a result with an offset and penalty factors, by Newton's method on an active set.

The unpenalised columns are judged as in `unpenalised`. An L1 part needs an L2 part beside it.
"""

import numpy as np

from jaxdisc import Status

from oracles.claims import SHORT, require
from oracles.exact import LONG, Uncertified
from oracles.exact_newton import LOSSES, Binary, Model, newton
from oracles.smooth import ALLOWANCE, Claims
from oracles.unpenalised import directions, is_unbounded, may_be_unbounded

_TURNS = 100
# A coefficient that is 0 must enter if |v| exceeds its threshold by this share.
_VIOLATED = 1e-9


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
        sign = np.sign(w)
        for _ in range(_TURNS):
            # With the signs fixed, the L1 term only moves the centre of the L2 term.
            active = (sign != 0) | (l1 == 0)
            shift, count = (l1 * sign / l2)[active], active.sum()
            data = np.c_[z[:, active], white], np.r_[l2[active], 0 * a]
            first = np.r_[w[active] + shift, a][None]
            found, settled = newton(self.term, *data, first, -z[:, active] @ shift)
            if not settled:
                break
            new, a = np.zeros_like(w), found[0, count:]
            new[active] = found[0, :count] - shift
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

    alone = Model(model.x[:, model.free], term, True, 0.0)
    found, recedes = directions(alone, claims.x_eps), loss_name in ("logistic", "exponential")
    if status == Status.UNBOUNDED:
        raised = recedes and may_be_unbounded(alone, found.possible, claims.x_eps)
        require(raised, "UNBOUNDED with no direction of recession")
        return False
    if recedes and is_unbounded(alone, found.real):
        require(status in SHORT, "CONVERGED with no optimum")
        return True
    if found.real.shape != found.possible.shape:
        raise Uncertified("the rank of the unpenalised columns is open")

    free = np.append(model.free, True)
    best = model.optimum_along(found.real, claims.theta)
    best[:, free] -= best[:, free][:, :-1] @ found.null[:-1] @ found.null.T
    claims.check_gap(best)
    # Where a hinge is flat, the free coefficients may have many optima.
    root = term.root(best @ model.z.T)[0, 0, :, None] * (alone.z @ found.real)
    spread = np.linalg.svdvals(root.astype(float))
    unique = recedes or term.loss is LOSSES["squared"] or spread[-1] > 1e-6 * spread[0]
    if status in SHORT:
        return claims.is_reachable(best)
    if unique and found.doubt <= 0.1 * claims.rtol**0.5:
        claims.check_w(best)
    return False
