"""The dual of the hinge and its two smoothings, by an active-set method in decimal arithmetic.

With zᵢ = yᵢxᵢ and rᵢ = ridge / costᵢ, it maximises Σαᵢ − ½Σrᵢαᵢ² − ½‖Σαᵢzᵢ‖² over a box, with
Σαᵢyᵢ = 0 if there is an intercept. The derivative in αᵢ is the row's shortfall, 1 − mᵢ − rᵢαᵢ.
Free rows have shortfall 0 and a regular KKT matrix. Any other row keeps its α until it is chosen,
so dependent rows need no special case. The duality gap of the answer bounds its error.
"""

import decimal
from decimal import Decimal

import numpy as np

# Updating the inverse of a Gram matrix of these tables can lose 90 digits, and the gap bounds w
# only by its root.
_DIGITS = 220
# Between the rounding at that many digits and anything that float64 data can mean.
_NEGLIGIBLE = Decimal("1e-110")
#: A w this small is 0: it lies above the root of the gap's rounding, and below any cost times x.
ZERO = 1e-35
# A shortfall computed in float64 has the right sign if it exceeds this share of its terms' sizes.
_PRICING_NOISE = 1e-13
# A warm start's multiplier this near a bound, as a share of the cost, was meant to be on it.
_SNAP = 1e-5
# A cold start moves each row a few times. Many more moves mean that the method is cycling.
_MOVES_PER_ROW = 50

_decimals = np.frompyfunc(Decimal, 1, 1)


def score(w, b, point):
    """Return w·point + b in long double, free of cancellation."""
    with decimal.localcontext(prec=_DIGITS):
        return np.longdouble(str(_decimals(w) @ _decimals(point) + Decimal(b)))


def maximise(x, centre, sign, cost, loss, fit_intercept, guess):
    """Return w, b, α and a bound on the error of w, starting from the multipliers `guess`."""
    with decimal.localcontext(prec=_DIGITS):
        centre = _decimals(centre)
        dual = _ActiveSet(_decimals(x) - centre, sign, cost, loss, fit_intercept, guess)
        inside = np.flatnonzero(dual.can_rise & dual.can_fall)
        for row in inside[np.argsort(-np.minimum(guess, loss.limit * cost - guess)[inside])]:
            dual.optimise(row)
        for _ in range(_MOVES_PER_ROW * len(x)):
            row = dual.worst_row()
            if row is None:
                break
            dual.optimise(row)
        w, b, gap = dual.certificate()
        error = float((2 * abs(gap)).sqrt())
        return w.astype(float), float(b - w @ centre), dual.alpha.astype(float), error


class _ActiveSet:
    """Feasible multipliers, their plane, the free rows, and the inverse of those rows' KKT matrix.

    With an intercept the matrix is [[0, yᵀ], [y, zzᵀ + diag(r)]], and b is its first unknown.
    """

    def __init__(self, x, sign, cost, loss, fit_intercept, guess):
        self.sign, self.y, self.cost = sign, _decimals(sign), _decimals(cost)
        self.z = self.y[:, None] * x
        self.rounded_z = self.z.astype(float)
        self.ridge, self.top = Decimal(loss.ridge) / self.cost, Decimal(loss.limit) * self.cost
        self.border = int(fit_intercept)
        guess = np.where(guess >= (1 - _SNAP) * loss.limit * cost, loss.limit * cost, guess)
        self.alpha = _decimals(np.where((guess > 0) & np.isfinite(guess), guess, 0))
        if fit_intercept:
            self._balance()
        self.can_rise, self.can_fall = np.ones((2, len(x)), bool)
        self._note_bounds(np.arange(len(x)))
        self.w, self.b = self._weighted_sum(), Decimal(0)
        self.free, self.inverse = [], np.zeros((0, 0), object)

    def _weighted_sum(self):
        used = self.alpha != 0
        return self.alpha[used] @ self.z[used] + Decimal(0)

    def _balance(self):
        """Take the excess of Σαy from the heavier class, and first from rows inside the box."""
        excess = self.alpha @ self.y
        heavier = np.flatnonzero(self.sign == (1 if excess > 0 else -1))
        excess = abs(excess)
        for row in sorted(heavier, key=lambda i: (self.alpha[i] == self.top[i], -self.alpha[i])):
            taken = min(excess, self.alpha[row])
            self.alpha[row] -= taken
            excess -= taken

    def _note_bounds(self, rows):
        alpha, slack = self.alpha[rows], _NEGLIGIBLE * self.cost[rows]
        self.can_rise[rows], self.can_fall[rows] = self.top[rows] - alpha > slack, alpha > slack

    def _shortfall(self, rows):
        margin = self.z[rows] @ self.w + self.y[rows] * self.b
        return 1 - margin - self.ridge[rows] * self.alpha[rows]

    def worst_row(self):
        """Return the row that most violates the KKT conditions, or None at the optimum."""
        # For a tiny C the scores are ±1 to within C, so 1 − yb is formed before rounding.
        rest = np.where(self.sign > 0, float(1 - self.b), float(1 + self.b))
        w = self.w.astype(float)
        own = (self.ridge * self.alpha).astype(float) if self.ridge[0] else 0
        shortfall = rest - self.rounded_z @ w - own
        noise = _PRICING_NOISE * (np.abs(rest) + np.abs(self.rounded_z) @ np.abs(w) + own)
        violation = self._violation(shortfall) - noise
        if violation.max() <= float(_NEGLIGIBLE):
            doubtful = np.setdiff1d(np.flatnonzero(np.abs(shortfall) <= noise), self.free)
            shortfall[doubtful] = self._shortfall(doubtful).astype(float)
            violation = self._violation(shortfall)
        return int(violation.argmax()) if violation.max() > float(_NEGLIGIBLE) else None

    def _violation(self, shortfall):
        violation = np.abs(shortfall) * np.where(shortfall > 0, self.can_rise, self.can_fall)
        violation[self.free] = 0
        return violation

    def optimise(self, row):
        """Move one multiplier, and the free ones with it, until it is free or on a bound."""
        while abs(shortfall := self._shortfall(row)) > _NEGLIGIBLE:
            if self.border and not self.free:
                y = self.y[row]
                self.b += y * shortfall
                corner = self.z[row] @ self.z[row] + self.ridge[row]
                self.free, self.inverse = [row], np.array([[-corner, y], [y, Decimal(0)]])
                return
            if not self._step(row, shortfall):
                return

    def _step(self, row, shortfall):
        """Take one step of `optimise`. Return True if a free row met a bound and cut it short."""
        free, z = self.free, self.z[self.free]
        column = np.concatenate([self.y[row : row + self.border], z @ self.z[row]])
        response = -(self.inverse @ column)
        rows, change = np.array([*free, row]), np.append(response[self.border :], Decimal(1))
        turn = change @ self.z[rows]
        curvature = turn @ turn + self.ridge[rows] @ (change * change)

        direction = Decimal(1).copy_sign(shortfall)
        length, blocker = abs(shortfall) / curvature if curvature else Decimal("inf"), None
        for place, (i, rate) in enumerate(zip(rows, direction * change, strict=True)):
            if abs(rate) > _NEGLIGIBLE:
                room = ((self.top[i] if rate > 0 else 0) - self.alpha[i]) / rate
                if room <= length:
                    length, blocker = room, place

        length *= direction
        self.alpha[rows] += length * change
        self.w = self.w + length * turn
        self.b += length * response[0] if self.border else 0
        self._note_bounds(rows)
        if blocker is None:
            self._add(row, response, curvature)
        elif blocker < len(free):
            self._drop(blocker)
            return True
        return False

    def _add(self, row, response, curvature):
        edge = np.append(response, Decimal(1))
        inverse = np.outer(edge, edge / curvature)
        inverse[:-1, :-1] += self.inverse
        self.free, self.inverse = [*self.free, row], inverse

    def _drop(self, place):
        self.free = self.free[:place] + self.free[place + 1 :]
        if self.free or not self.border:
            place += self.border
            others = np.arange(len(self.inverse)) != place
            edge, pivot = self.inverse[place, others], self.inverse[place, place]
            self.inverse = self.inverse[np.ix_(others, others)] - np.outer(edge, edge / pivot)

    def certificate(self):
        """Return w, b and their duality gap, computed afresh from the multipliers."""
        self.alpha = np.where(self.can_rise, self.alpha, self.top)
        self.alpha = np.where(self.can_fall, self.alpha, Decimal(0))
        w, b = self._weighted_sum(), Decimal(0)
        rest = 1 - self.z @ w
        if self.border:
            # A row has shortfall 0 at this b, and bounds b on each side to which its α can move.
            level, positive = self.y * (rest - self.ridge * self.alpha), self.sign > 0
            low = level[np.where(positive, self.can_rise, self.can_fall)]
            high = level[np.where(positive, self.can_fall, self.can_rise)]
            b = (low.max() + high.min()) / 2 if len(low) and len(high) else self.b
        rest = rest - self.y * b
        # cost·φ(m) is the most that a(1 − m) − ½ra² reaches in the box.
        if self.ridge[0]:
            best = np.minimum(np.maximum(rest / self.ridge, Decimal(0)), self.top)
        else:
            best = np.where(rest > 0, self.top, Decimal(0))
        slack = (best - self.alpha) * (rest - self.ridge * (best + self.alpha) / 2)
        return w, b, slack.sum() + abs(b * (self.alpha @ self.y))
