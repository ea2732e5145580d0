"""Tables as users hold them, with a date, an id, a timestamp, a price or a sentinel among them."""

import functools
import warnings

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

import jaxdisc as jd
from benchmarks import soak
from jaxdisc import Status
from jaxdisc.sklearn import MarginClassifier

from helpers import assert_close, f32, f64, logistic_optimum, objective64, signs
from oracles.families import Problem

N = 500
COLUMNS = {
    "ms": lambda g: 1.7e12 + 3e10 * g.random(N),
    "ns": lambda g: 1.7e18 + 3e16 * g.random(N),
    "dates": lambda g: 20240100 + 100 * g.integers(3, size=N) + g.integers(1, 29, N),
    "ids": lambda g: g.integers(10**8, 10**9) + np.arange(N),
    "an hour": lambda g: 1_700_000_000 + g.integers(3600, size=N),
}
SMOOTH = ["logistic", "squared_hinge", "smooth_hinge", "exponential", "squared"]
# A Gaussian table takes up to six steps.
USUAL_STEPS = 15


def table(column, seed, weight=0.0):
    """Return five Gaussian columns and one more, which has this `weight` in the labels."""
    g = np.random.default_rng(seed)
    x, extra = g.normal(size=(N, 5)), COLUMNS[column](g)
    score = x @ g.normal(size=5) + weight * (extra - extra.mean()) / extra.std()
    return np.c_[x, extra], score + g.logistic(size=N) > 0


def optimum(x, y, C=1.0):
    """Return the logistic optimum, which Newton's method finds for the centred rows."""
    centre = f64(x).mean(axis=0)
    w, c = logistic_optimum(x - centre, y, C=C)
    return w, c - w @ centre


def checked(job, x, y, C=1.0):
    """Return the result of one of the soak's jobs, once its oracle has confirmed every claim."""
    problem = Problem(x, f32(signs(y)), np.ones(len(y), bool), np.ones(len(y), np.float32), f32(C))
    result = jax.device_get(soak.call(job, True, problem))
    assert not soak.check(job, True, problem, result), "a needless short ending"
    return result


def assert_near(w, best, rtol=1e-2):
    assert np.linalg.norm(f64(w) - best) <= rtol * np.linalg.norm(best)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("column", COLUMNS)
def test_an_awkward_column_takes_the_usual_steps(column, seed):
    x, y = table(column, seed)
    results = [jd.solve(x, y, loss=getattr(jd.losses, loss)) for loss in SMOOTH]
    results += [jd.solve(x, y, C=np.inf), jd.solve_softmax(x, y + 1 * (x[:, 1] > 0.5))]
    assert all(r.status == Status.CONVERGED and r.steps <= USUAL_STEPS for r in results)
    best = optimum(x, y)
    assert_near(results[0].plane.w, best[0])
    assert objective64(results[0].plane, x, y) <= (1 + 1e-4) * objective64(best, x, y)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize(
    "job", ["hinge", "l1_logistic", "net_logistic", "max_margin", "separability"]
)
def test_an_awkward_column_stalls_no_other_model(job, column, seed):
    result = checked(job, *table(column, seed))
    assert result.status == Status.CONVERGED and result.steps <= 3 * USUAL_STEPS


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("column", ["ms", "ns"])
def test_a_timestamp_does_not_drift_in_an_l1_softmax(column, seed):
    x, y = table(column, seed)
    y = y * (1 + (x[:, 0] > x[:, 1]))
    result = jd.solve_softmax(x, y, l1_ratio=0.5)
    assert result.status == Status.CONVERGED and result.steps <= USUAL_STEPS
    # The penalty on the timestamp's coefficients is nothing, so their gradient must vanish.
    w, z = f64(result.plane.w), np.c_[x[:, :5], (x[:, 5] - x[:, 5].mean()) / x[:, 5].std()]
    v = ((y[:, None] == np.arange(3)) - softmax(x @ w.T + f64(result.plane.b), axis=1)).T @ z
    slope = np.where(w != 0, (w + np.sign(w)) / 2, np.clip(v, -0.5, 0.5))
    assert_close(v, slope * (np.arange(6) < 5)[None], 0, 0.02)
    assert np.abs(w[:, 5]).max() * x[:, 5].std() < 1


@pytest.mark.parametrize("kind", ["ten years in ns", "huge units", "one huge cell"])
def test_a_tall_hinge_survives_squares_that_float32_cannot_hold(kind):
    g = np.random.default_rng(0)
    x = g.normal(size=(6000, 2))
    y = x[:, 0] + g.normal(size=6000) > 0
    if kind == "one huge cell":
        x[1, 1] = 1e22
    else:
        x *= [1, 1e17] if kind == "ten years in ns" else 1e18
    assert checked("hinge", x, y).status == Status.CONVERGED


@pytest.mark.parametrize("solver", [jd.solve, jd.max_margin, jd.separability])
def test_a_fold_is_not_spoilt_by_the_far_rows_of_another(solver):
    x, y = np.r_[0, 1, 1e7 + 1e5 * np.arange(4)][:, None], [0, 1, 0, 0, 1, 1]
    near = np.arange(6) < 2
    both, alone = solver(x, y, where=np.stack([near, ~near])), solver(x[:2], y[:2])
    assert both.status.tolist() == [Status.CONVERGED] * 2
    assert_close((both.plane.w[0], both.plane.b[0]), tuple(alone.plane), 1e-3)


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge", "squared"])
def test_an_l1_ratio_of_0_finds_an_optimum_of_0(loss):
    result = jd.solve([[0.1], [0.2], [0.3]], [1, 0, 1], loss=getattr(jd.losses, loss), l1_ratio=0.0)
    assert result.status == Status.CONVERGED and not result.plane.w.any()


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_hinge_that_is_cut_short_is_no_worse_than_its_start(steps):
    x, y = table("ms", 0)
    best = jd.solve(x, y, loss=jd.losses.hinge)
    again = jd.solve(x, y, loss=jd.losses.hinge, init=best, max_steps=steps)
    assert again.objective <= (1 + 1e-4) * best.objective


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("column", ["ms", "ns", "sentinels"])
def test_the_bounds_of_a_separable_table_close(column, seed):
    x, _ = table("ms" if column == "sentinels" else column, seed)
    if column == "sentinels":
        x[:, -1] = np.where(np.arange(N) % 50 == 0, 99999999, x[::-1, 0])
    score = x[:, :5].sum(axis=1)
    x, y = x[np.abs(score) > 0.2], score[np.abs(score) > 0.2] > 0
    result = checked("max_margin", x, y)
    assert result.status == Status.CONVERGED and result.separable
    assert result.upper - result.lower <= 1e-4 * result.upper


@pytest.mark.parametrize("column", ["ms", "ns"])
def test_timestamps_converge_under_jit(column):
    x, y = table(column, 0, weight=1)
    result = jax.jit(jd.solve)(f32(x), y)
    assert result.status == Status.CONVERGED and result.steps <= USUAL_STEPS
    best, _ = optimum(f64(f32(x)), y)
    assert_near(result.plane.w, best)
    assert_close(result.plane.w[-1], best[-1], 1e-2)


@pytest.mark.parametrize("column", COLUMNS)
def test_an_estimator_converges_where_the_column_predicts_the_label(column):
    x, y = table(column, 0, weight=2)
    assert_close(MarginClassifier().fit(x, y).coef_[0], optimum(x, y)[0], 1e-4)


@pytest.mark.parametrize("column", COLUMNS)
def test_an_estimator_reaches_seven_digits(column):
    x, y = table(column, 1)
    for rows, tol in (x[:, :5], 1e-14), (x, 1e-12):
        assert_near(MarginClassifier(tol=tol).fit(rows, y).coef_[0], optimum(rows, y)[0], tol**0.5)


def test_the_users_own_loss_reads_x_as_it_was_given():
    x, y = table("ids", 0)
    logistic = jd.losses.logistic
    own = jd.losses.Loss(
        "own",
        logistic.value,
        convex=True,
        smooth=True,
        conjugate=logistic.conjugate,
        dual_limit=1.0,
    )
    result = jd.solve(x, y, loss=own)
    assert result.status == Status.CONVERGED and result.plane.w.dtype == np.float32
    assert_near(result.plane.w, optimum(x, y)[0])


@pytest.mark.parametrize("solve", [jd.solve, jd.solve_softmax])
def test_a_plane_that_float32_cannot_hold_names_the_column(solve):
    x, y = table("ids", 0)
    x[:, -1] = 1e12 + y
    with pytest.warns(jd.ConvergenceWarning, match="STALLED.*x64.*column 5 of x.*centre it"):
        result = solve(x, y)
    share = y.mean()
    assert result.objective <= -N * (share * np.log(share) + (1 - share) * np.log1p(-share)) + 1e-3
    x[:, -1] -= 1e12
    assert solve(x, y).status == Status.CONVERGED


def test_a_stall_with_no_intercept_blames_no_column():
    x, y = table("an hour", 0)
    with pytest.warns(jd.ConvergenceWarning, match="STALLED") as caught:
        jd.solve(x, y, rtol=0, fit_intercept=False)
    assert "column" not in str(caught[0].message)


def test_an_objective_beyond_float32_does_not_converge():
    with pytest.warns(jd.ConvergenceWarning, match="STALLED"):
        jd.solve(*table("dates", 0), C=1e37)


@pytest.mark.parametrize("fit", [jd.solve, MarginClassifier().fit])
def test_integers_that_not_even_float64_resolves_are_refused(fit):
    with pytest.raises(ValueError, match="column 1 .*lost in float64; centre"):
        fit(np.array([[0, 2**62], [0, 2**62 + 1]]), [0, 1])


@pytest.mark.parametrize("loss", [jd.losses.logistic, jd.losses.squared])
@pytest.mark.parametrize("steps", [0, 1])
def test_with_no_penalty_a_run_cut_short_keeps_a_true_gap(loss, steps):
    x = table("ms", 0)[0][:, :2]
    y = table("ms", 1)[1]
    with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
        short = jd.solve(x, y, loss=loss, C=np.inf, max_steps=steps)
    least = jd.solve(x, y, loss=loss, C=np.inf).objective
    assert short.objective - short.gap <= (1 + 1e-6) * least


@pytest.mark.parametrize("kind", ["a huge unit", "prices"])
def test_a_softmax_takes_few_steps_beside_a_large_column(kind):
    g = np.random.default_rng(0)
    x = g.normal(size=(1000, 3))
    y = (x + g.gumbel(size=(1000, 3))).argmax(axis=1)
    if kind == "prices":
        x = np.c_[np.exp(12.5 + x[:, 0] / 2), x[:, 1:], np.eye(4)[g.integers(4, size=1000)]]
    else:
        x[:, 0] *= 1e7
    result = jd.solve_softmax(x, y)
    assert result.status == Status.CONVERGED and result.steps <= 25
    # Beside its loss, the penalty on the large column's coefficient is nothing in either unit.
    shrunk = x * np.r_[100 / x[:, 0].std(), np.ones(x.shape[1] - 1)]
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(shrunk, y)
    scores = x @ f64(result.plane.w).T + f64(result.plane.b)
    assert_close(softmax(scores, axis=1), peer.predict_proba(shrunk), 0, 1e-3)


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("loss", SMOOTH)
def test_a_row_of_sentinels_leaves_a_plane_near_the_optimum(loss, seed):
    x, y = (a[:200] for a in table("ids", seed))
    x, solve = x[:, :5].copy(), functools.partial(jd.solve, loss=getattr(jd.losses, loss))
    x[7] = 99999999
    with jax.enable_x64(True):
        wide = solve(x, y, rtol=1e-5)
    assert wide.status == Status.CONVERGED
    result = solve(x, y)
    # Rounding w moves that row's score by up to this much, which a hinge or a square must pay for.
    moved = 99999999 * np.finfo(np.float32).eps / 2 * np.abs(f64(result.plane.w)).sum()
    assert result.objective <= solve(0 * x, y).objective
    assert result.objective <= 1.001 * float(wide.objective) + moved**2
    assert result.status == Status.CONVERGED or loss not in ("logistic", "exponential")


def wide_with_sentinels(seed):
    g = np.random.default_rng(seed)
    y = g.random(50) < 0.5
    x = g.normal(size=(50, 200)) + 0.3 * y[:, None]
    x[g.random(x.shape) < 0.004] = 99999999
    return x, y


@pytest.mark.parametrize("seed", range(3))
def test_sentinels_in_wide_rows(seed):
    x, y = wide_with_sentinels(seed)
    result = jd.solve(x, y)
    assert result.status == Status.CONVERGED
    assert_close(result.objective, objective64(result.plane, x, y), 1e-5)
    assert result.objective < 0.1 * 50 * np.log(2)


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("job", ["hinge", "l1_logistic"])
@pytest.mark.parametrize("kind", ["a row", "cells of wide rows"])
def test_sentinels_leave_the_hinge_and_l1_well_under_no_plane(kind, job, seed):
    if kind == "a row":
        x, y = (a[:200] for a in table("ids", seed))
        x = x[:, :5].copy()
        x[7] = 99999999
    else:
        x, y = wide_with_sentinels(seed)
    assert checked(job, x, y).objective <= 0.9 * checked(job, 0 * x, y).objective


@pytest.mark.parametrize("digit", [1, 3, 8])
def test_erased_digits_leave_the_hinge_nothing_to_fit(digit):
    x, digits = load_digits(return_X_y=True)
    x, y = f32(x), digits == digit
    result = jd.solve(jd.erase(jd.eraser(x, y), x), y, loss=jd.losses.hinge)
    assert result.status == Status.CONVERGED and not result.plane.w.any()
    assert_close((result.plane.b, result.objective), (-1, 2 * y.sum()))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    "model", [{}, {"loss": jd.losses.hinge}, {"l1_ratio": 0.5}], ids=["logistic", "hinge", "L1"]
)
def test_erased_rows_leave_nothing_to_fit(model, seed):
    x, y = table("ms", seed)
    x = f32(x[:, :5] * np.logspace(-1, 2, 5) + seed)
    result = jd.solve(jd.erase(jd.eraser(x, y), x), y, **model)
    assert result.status == Status.CONVERGED and not result.plane.w.any()


def unpenalised_planes(x, y):
    model, result = MarginClassifier(C=np.inf).fit(x, y), jd.solve(x, y, C=np.inf)
    return (model.coef_[0], model.intercept_[0]), jax.tree.map(f64, tuple(result.plane))


@pytest.mark.parametrize("ulps", [1, 2, 3, 3.5])
def test_with_no_penalty_a_column_of_rounding_displaces_no_other(ulps):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(200, 3))
    y = z[:, 0] + z[:, 1] + rng.logistic(size=200) > 0
    x = f32(np.c_[z[:, 0], 2e7 + 3e4 * z[:, 1], 1.7e18 * (1 + ulps * 2.0**-23 * z[:, 2])])
    spread = f64([1, 3e4, 1e12])
    best = np.r_[logistic_optimum((f64(x[:, :2]) - [0, 2e7]) / spread[:2], y)[0], 0]
    for w, _ in unpenalised_planes(x, y):
        assert_near(w * spread, best)


@pytest.mark.parametrize("kind", ["a sum", "layer norm"])
def test_with_no_penalty_rounding_is_not_taken_for_data(kind):
    x, y = table("ms", 0)
    z = x[:, :5]
    if kind == "a sum":
        x, null = np.c_[z, z[:, 0] + z[:, 1]], f64([1, 1, 0, 0, 0, -1])
    else:
        x, null = (z - z.mean(axis=1, keepdims=True)) / z.std(axis=1, keepdims=True), np.ones(5)
    best = np.r_[logistic_optimum(x[:, :-1], y)[0], 0]
    for w, _ in unpenalised_planes(f32(x), y):
        assert_near(w, best - (best @ null) / (null @ null) * null)


@pytest.mark.parametrize("seed", range(5))
def test_with_no_penalty_a_constant_column_gets_nothing_beside_dependent_ones(seed):
    g = np.random.default_rng(seed)
    level = g.integers(4, size=200)
    x = np.eye(4)[level] * [1e-2, 1, 1e-3, 1e3] + [0, 0, 0, 2e5]
    x, y = f32(np.c_[x[:, :1], np.zeros(200), x[:, 1:]]), g.random(200) < 0.2 + level / 6
    for solve in jd.solve, jax.jit(jd.solve, static_argnames="C"):
        w = solve(x, y, C=np.inf).plane.w
        assert abs(w[1]) <= 1e-6 * np.linalg.norm(w)


def test_with_no_penalty_an_erased_concept_stays_erased():
    g = np.random.default_rng(0)
    y = g.random(6000) < 0.5
    x = f32(g.normal(size=(6000, 8)) + y[:, None])
    x = np.asarray(jd.erase(jd.eraser(x[:2000], y[:2000]), x))
    for w, b in unpenalised_planes(x[:2000], y[:2000]):
        assert np.abs(w).max() < 1e-4
        assert abs(np.mean((x[2000:] @ w + b > 0) == y[2000:]) - 0.5) < 0.04


@pytest.mark.parametrize("n", [2000, 30_000])
def test_one_hot_levels_get_their_own_shares_at_any_size(n):
    g = np.random.default_rng(0)
    level = g.integers(50, size=(n, 1))
    y = g.random(n) < np.linspace(0.3, 0.7, 50)[level[:, 0]]
    encoder = OneHotEncoder().fit(level)
    model = MarginClassifier(C=np.inf).fit(encoder.transform(level), y)
    shares = np.bincount(level[:, 0], y) / np.bincount(level[:, 0])
    each = encoder.transform(np.arange(50)[:, None])
    assert_close(model.predict_proba(each)[:, 1], shares, 1e-4)
    assert abs(model.coef_.sum()) < 1e-6


def test_no_optimum_gets_no_advice_about_a_gap():
    with pytest.warns(jd.ConvergenceWarning, match="UNBOUNDED.*max_margin$"):
        jd.solve([[0], [1]], [0, 1], C=np.inf)
