"""Check what a result of `max_margin` or `separability` claims, as `hinge` does for its own."""

import functools

import numpy as np

from jaxdisc import Status, Verdict

from oracles import exact
from oracles.claims import SHORT, dtype_of, require
from oracles.exact import LONG, NOISE, norm
from oracles.hinge import BALANCE, LAST_PLACE, Rows, ending_of, plane_of
from oracles.smooth import ALLOWANCE

# How near 1 the least functional margin of a separating plane must be.
_UNIT_MARGIN = 1e-3
# A hinge of this C has the plane of largest margin, if that margin is above 1e-19.
_HARD = 1e40


def check_bounds(problem, result, maximised, fit_intercept, allowance=ALLOWANCE):
    """Check a result of `max_margin` if `maximised`, or else of `separability`."""
    status, verdict = ending_of(result), Verdict(int(result.verdict))
    rows = Rows(problem, problem.where, fit_intercept, dtype_of(result), allowance)
    witness = np.asarray(result.witness, float)
    lower, upper = float(result.lower), float(result.upper)
    require(not witness[~problem.where].any(), "witness not 0 on a masked row")
    witness = witness[problem.where].astype(LONG)

    @functools.cache
    def optimum():
        """Return the w of largest margin, or None if no plane separates."""
        guess = witness * (0.5 if fit_intercept else 1) / max(upper, _HARD**-0.5) ** 2
        guess = np.where(witness > 1e-6 * witness.max(), guess, 0).astype(float)
        best = exact.hinge_optimum(rows.x, rows.sign, _HARD, fit_intercept, (None, None, guess))
        return best.w if best.alpha.max() < _HARD / 2 else None

    _check_upper(rows, witness, upper, optimum if verdict == Verdict.SEPARABLE else None)
    if verdict == Verdict.NOT_SEPARABLE:
        require(rows.sums_to_zero(witness), "NOT_SEPARABLE with class means that differ")
        require(lower <= 0, "NOT_SEPARABLE with lower above 0", lower=lower)
    elif verdict == Verdict.SEPARABLE or lower != -np.inf:
        _check_lower(rows, *plane_of(result, fit_intercept), lower, verdict == Verdict.SEPARABLE)

    if maximised and verdict == Verdict.SEPARABLE:
        closed = lower >= (1 - rows.rtol - LAST_PLACE * rows.eps) * upper
        require(closed or status in SHORT, "CONVERGED with open bounds", lower=lower, upper=upper)
    else:
        agree = (status == Status.CONVERGED) == (verdict != Verdict.UNDECIDED)
        require(agree, f"{status.name} with {verdict.name}")
    return status in SHORT and _is_reachable(rows, optimum(), maximised)


def _is_reachable(rows, best, maximised):
    """Say whether the classes overlap, or the optimum would do once it is scaled and rounded."""
    if best is None:
        return True
    for w in rows.roundings(best):
        scores = rows.centred @ w
        middle = (
            scores[rows.sign > 0].min() + scores[rows.sign < 0].max() if rows.fit_intercept else 0
        )
        b = rows.rounded_b(w, -middle / 2)
        m = rows.margins(w, b)[0]
        # A verdict needs more than the rounding of a product with d terms, which is allowed twice.
        clear = np.all(m > (1 + np.sqrt(len(w)) / 2) / 2 * rows.score_rounding(w, b))
        if clear and (not maximised or m.min() / norm(w) >= (1 - rows.rtol) / norm(best)):
            return True
    return False


def _check_upper(rows, witness, upper, optimum):
    require(np.all(witness >= 0), "witness negative or NaN")
    classes = [rows.sign > 0, rows.sign < 0] if rows.fit_intercept else [rows.sign != 0]
    for total in (witness[member].sum() for member in classes):
        require(abs(total - 1) <= BALANCE * rows.eps, "witness does not sum to 1", total=total)
    x = rows.centred - rows.fit_intercept * (witness @ rows.centred) / 2
    bound = norm((witness * rows.sign) @ x) / len(classes)
    noise = NOISE * norm(witness @ np.abs(rows.centred))
    if bound <= upper * (1 + rows.eps) + noise:
        return
    # The bound is that of the witness before it was rounded.
    slack = rows.slack(witness)
    loose = LAST_PLACE * rows.eps * (witness @ np.abs(x)) + slack
    bound = norm(np.maximum(np.abs((witness * rows.sign) @ x) - loose, 0)) / len(classes)
    require(
        bound <= upper * (1 + rows.eps), "upper below the witness's bound", upper=upper, bound=bound
    )
    if optimum is not None:
        margin, forgiven = 1 / norm(optimum()), slack @ np.abs(optimum()) / norm(optimum())
        holds = margin <= upper * (1 + LAST_PLACE * rows.eps) + forgiven
        require(holds, "upper below the largest margin", upper=upper, margin=margin)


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
        rounding = rows.score_rounding(w, b) + rows.allowance * rows.sizes(w, b)
        tight = lower >= (1 - rows.rtol) * (m - rounding).min() / length
        require(tight, "lower short of the plane's margin", lower=lower, margin=margin)
        unit = (m - rounding).min() <= 1 + _UNIT_MARGIN and (m + rounding).min() >= 1 - _UNIT_MARGIN
        require(unit, "least functional margin not 1", least=m.min())
