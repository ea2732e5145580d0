import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import xlog1py, xlogy
from sklearn.datasets import load_breast_cancer

import jaxdisc as jd
from jaxdisc import Status

from helpers import (
    KINDS,
    LOSSES,
    ROWS,
    all_nan,
    assert_close,
    assert_same,
    coins,
    compilations,
    f32,
    f64,
    hinge_optimum,
    largest_margin,
    logistic_optimum,
    normal,
    objective64,
    overlapping,
    padded,
    pick,
    separable,
    signs,
    small_problems,
    spec,
    table,
    unscaled,
    working,
)

pytestmark = pytest.mark.usefixtures("way")

#: ψ(u) = −φ*(−u) for each loss, and the largest u at which it is finite.
DUALS = {
    "hinge": (lambda u: u, 1),
    "squared_hinge": (lambda u: u - u**2 / 4, np.inf),
    "smooth_hinge": (lambda u: u - u**2 / 2, 1),
    "logistic": (lambda u: -xlogy(u, u) - xlog1py(1 - u, -u), 1),
    "exponential": (lambda u: u - xlogy(u, u), np.inf),
}
CS = [1e-4, 1e-2, 1.0, 1e2, 1e4]
#: Each setting compiles anew, so every loss runs under x64 either with an intercept or without.
X64_WITH_INTERCEPT = ["hinge", "logistic"]


def precisions(losses):
    """Run a test with an intercept for these losses, and pass it the default `rtol`."""
    cases = [(loss, False) for loss in losses]
    cases += [(loss, True) for loss in losses if loss in X64_WITH_INTERCEPT]
    ids = [f"{loss}-{'x64' if wide else 'float32'}" for loss, wide in cases]
    return pytest.mark.parametrize(("loss", "rtol"), cases, indirect=["rtol"], ids=ids)


def solve(x, y, loss, C=1.0, weight=1.0, **options):
    """Solve at the common shape, and return the result without its padding."""
    n, d = table(x).shape
    weight = working(np.pad(weight * np.ones(n), (0, ROWS - n), constant_values=1))
    x, y, where = padded(x, y)
    loss = getattr(jd.losses, loss)
    result = jd.solve(x, y, loss=loss, C=float(C), sample_weight=weight, where=where, **options)
    result = jax.device_get(result)
    w, b = result.plane
    assert not result.dual[n:].any() and not w[d:].any()
    return result._replace(plane=jd.Hyperplane(w[:d], b), dual=result.dual[:n])


def check_proof(result, x, y, loss, C=1.0, weight=1.0, fit_intercept=True):
    """Recompute the objective and the gap in float64. Return both.

    The gap is that of the multipliers before they are rounded.
    """
    eps, (psi, limit) = np.finfo(result.dual.dtype).eps, DUALS[loss]
    cost = f64(working(C) * working(weight * np.ones(len(x))))
    kept = cost > 0
    assert not np.asarray(result.dual)[~kept].any()
    x, y, alpha, cost = table(x)[kept], signs(y)[kept], f64(result.dual)[kept], cost[kept]
    assert np.all((alpha >= 0) & (alpha <= cost * limit))
    if fit_intercept:
        assert abs(alpha @ y) <= 8 * eps * alpha.sum()
    z = x - fit_intercept * x.mean(axis=0)
    # The solver's centre is a median, which the rounding of Σαy tells from the mean.
    sizes = np.abs(z) + fit_intercept * np.abs(np.median(z, axis=0))
    v, lost = (alpha * y) @ z, 2 * eps * alpha @ sizes
    miss = v - f64(result.plane.w)
    primal = objective64(result.plane, x, y, loss, weight=cost)
    gap = primal - (cost @ psi(alpha / cost) - v @ v / 2)
    gap -= np.sum(miss**2 - np.maximum(np.abs(miss) - lost, 0) ** 2) / 2
    if fit_intercept:  # What rounding leaves of Σαy acts on the mean's score.
        gap += (alpha @ y) * (x.mean(axis=0) @ f64(result.plane.w) + f64(result.plane.b))
    # Under x64 this check rounds as much as the solver does, over up to a thousand rows.
    rounding = max(16 * eps, 1e-12) * primal
    assert gap <= float(result.gap) + rounding
    assert abs(float(result.objective) - primal) <= rounding + float(result.gap) - max(gap, 0)
    return primal, gap


def check_optimum(result, x, y, loss, C=1.0, weight=1.0, fit_intercept=True, rtol=1e-4):
    assert result.status == Status.CONVERGED
    primal, gap = check_proof(result, x, y, loss, C, weight, fit_intercept)
    assert float(result.gap) <= rtol * float(result.objective) and gap <= rtol * primal


def check_known(result, objective, rtol):
    assert result.status == Status.CONVERGED
    assert_close(result.objective, objective, rtol)
    assert float(result.objective) - objective <= float(result.gap) + 1e-2 * rtol * objective


@pytest.mark.parametrize(
    ("loss", "x", "y", "C", "weight", "w", "b"),
    [
        ("hinge", [99, 101], [-1, 1], 1, 1, [1], -100),
        ("logistic", [0, 0, 0, 0], [1, 1, 1, -1], 1e-3, 1, [0], np.log(3)),
        ("hinge", [[1e3, -1], [2e3, -1], [1e3, 1], [2e3, 1]], [-1, -1, 1, 1], 1, 1, [0, 1], 0),
        ("hinge", [-1, 1], [-1, 1], 0.1, 1, [0.2], 0),
        ("logistic", [-1, 1], [-1, 1], 1, 1, [0.6748316], 0),
        ("hinge", [-1, 1], [-1, 1], 0.1, 2, [0.4], 0),
        ("hinge", [-1, -1, 1, 1], [-1, -1, 1, 1], 0.1, 1, [0.4], 0),
    ],
    ids=["free b", "only b", "large feature", "all at bound", "logistic", "weights", "repeats"],
)
def test_known_optima(loss, x, y, C, weight, w, b, rtol):
    result = solve(x, y, loss, C, weight)
    optimum = objective64((w, b), table(x), y, loss, C, weight)
    check_known(result, optimum, rtol)
    assert np.linalg.norm(result.plane.w - f64(w)) <= np.sqrt(2 * result.gap) + 1e-7
    assert_close(result.plane.b, b, 2 * rtol**0.5, 2 * rtol**0.5)


@precisions(["hinge", "squared_hinge", "logistic"])
def test_unscaled_breast_cancer(loss, rtol):
    optima = {"hinge": 48.8757257145, "squared_hinge": 55.3645991669, "logistic": 53.7946112305}
    check_known(solve(*load_breast_cancer(return_X_y=True), loss), optima[loss], rtol)


@pytest.mark.parametrize("C", CS)
@precisions(DUALS)
def test_weighted_optimum_is_proved(loss, C, rtol):
    x, y = overlapping(200, 6)
    x, weight = unscaled(x), np.exp(normal(5, 200)) * coins(6, 200, p=0.9)
    check_optimum(solve(x, y, loss, C, weight), x, y, loss, C, weight, rtol=rtol)


@pytest.mark.parametrize("C", CS)
@pytest.mark.parametrize(
    ("loss", "rtol"), [(loss, loss not in X64_WITH_INTERCEPT) for loss in DUALS], indirect=["rtol"]
)
def test_optimum_through_the_origin_is_proved(loss, C, rtol):
    x, y = overlapping(200, 6)
    x, weight = x + 1, np.exp(normal(5, 200))
    result = solve(x, y, loss, C, weight, fit_intercept=False)
    assert result.plane.b == 0
    check_optimum(result, x, y, loss, C, weight, fit_intercept=False, rtol=rtol)


def test_one_class_is_fine_without_an_intercept():
    check_known(solve([2, 4], [1, 1], "hinge", fit_intercept=False), 0.125, 1e-4)


@pytest.mark.parametrize("C", [1.0, 1e2, 1e4])
@pytest.mark.parametrize("loss", DUALS)
def test_gap_holds_where_plain_float32_sums_lie(loss, C):
    """With sorted labels the partial sums of Σαyx grow far beyond their total."""
    x, y = overlapping(ROWS, 20)
    x, y = f32(np.exp(1.5 * x) * np.logspace(-1, 2, 20))[np.argsort(y)], np.sort(y)
    with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
        result = solve(x, y, loss, C)
    primal, gap = check_proof(result, x, y, loss, C)
    assert float(result.gap) <= 2 * gap + 1e-5 * primal
    if C == 1 or result.status != Status.STALLED:
        check_optimum(result, x, y, loss, C)


@pytest.mark.parametrize("C", [1e4, 1e6, 1e8])
@precisions(["hinge", "squared_hinge", "smooth_hinge"])
def test_huge_C_on_separable_data_gives_the_hard_margin(loss, C, rtol):
    x, y = separable(200, 10)
    x = 100 * x
    result = solve(x, y, loss, C)
    check_optimum(result, x, y, loss, C, rtol=rtol)
    assert_close(result.objective, largest_margin(x, y) ** -2 / 2, 1e-4)


def test_b_is_the_midpoint_of_its_interval(rtol):
    # Every row is at its bound, so w = C Σyx. Then b is free while no margin passes 1.
    result = solve([-3, 0, 1, 8], [-1, -1, 1, 1], "hinge", C=0.01)
    w = float(result.plane.w[0])
    assert abs(w - 0.12) <= np.sqrt(2 * result.gap)
    assert_close(result.plane.b, ((-1 + 3 * w) + (1 - 8 * w)) / 2, rtol)


@pytest.mark.parametrize("loss", DUALS)
def test_the_returned_dual_reproduces_the_gap_of_ordinary_data(loss):
    x, y = overlapping(200, 6)
    result = solve(x, y, loss, C=10)
    alpha, v = f64(result.dual), (f64(result.dual) * signs(y)) @ (f64(x) - f64(x).mean(axis=0))
    primal = objective64(result.plane, x, y, loss, C=10)
    gap = primal - (10 * DUALS[loss][0](alpha / 10).sum() - v @ v / 2)
    assert gap <= result.gap + 1e-6 * primal


def test_a_tolerance_out_of_reach_stalls_and_keeps_the_gap():
    x, y = overlapping(200, 6)
    with pytest.warns(jd.ConvergenceWarning, match="STALLED.*x64"):
        result = solve(x, y, "logistic", rtol=1e-20)
    assert result.status == Status.STALLED and result.steps < 200
    primal, gap = check_proof(result, x, y, "logistic")
    assert gap <= 1e-5 * primal
    with jax.enable_x64(True):
        check_optimum(solve(x, y, "logistic", rtol=1e-12), x, y, "logistic", rtol=1e-12)


@pytest.mark.parametrize("loss", DUALS)
@pytest.mark.parametrize("C", [1e-8, 1e8])
@pytest.mark.parametrize("hazard", ["far from the origin", "outlier", "huge unit"])
def test_the_gap_holds_beyond_the_reach_of_float32(hazard, C, loss):
    x, y = overlapping(100, 4)
    x = {
        "far from the origin": x + 1e5,
        "outlier": np.r_[1e7 * x[:1], x[1:]],
        "huge unit": x * f32([[1, 1, 1, 1e7]]),
    }[hazard]
    with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
        result = solve(x, y, loss, C)
    primal, gap = check_proof(result, x, y, loss, C)
    assert result.status != Status.CONVERGED or gap <= 1e-4 * primal


@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("loss", DUALS)
def test_a_run_cut_short_keeps_a_true_bound(loss, steps):
    x, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(jd.ConvergenceWarning, match="MAX_STEPS.*raise max_steps"):
        result = solve(x, y, loss, max_steps=steps)
    assert (result.status, result.steps) == (Status.MAX_STEPS, steps)
    check_proof(result, x, y, loss)
    with pytest.raises(RuntimeError, match="MAX_STEPS"):
        jd.raise_for_status(result)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(data=st.data(), C=st.sampled_from(CS))
def test_hinge_agrees_with_clarabel(kind, data, C):
    x, y = data.draw(small_problems(kind))
    optimum = hinge_optimum(x, y, C)
    for wide, rtol in [(False, 1e-4), (True, 1e-8)]:
        with jax.enable_x64(wide):
            result = solve(x, y, "hinge", C)
            check_optimum(result, x, y, "hinge", C, rtol=rtol)
        assert_close(result.objective, optimum, rtol, atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(data=st.data(), C=st.sampled_from(CS), loss=st.sampled_from(list(DUALS)[1:]))
def test_smooth_losses_prove_degenerate_optima(kind, data, C, loss):
    x, y = data.draw(small_problems(kind))
    check_optimum(solve(x, y, loss, C), x, y, loss, C)


@pytest.mark.parametrize("C", CS)
def test_wide_data(C):
    x, y = unscaled(normal(0, 40, 500)) / 100, coins(1, 40)
    x[1], x[3], y[1], y[3] = x[0], x[2], y[0], y[2]
    result = jd.solve(x, y, loss=jd.losses.hinge, C=C)
    check_optimum(result, x, y, "hinge", C)
    assert_close(result.objective, hinge_optimum(x, y, C), 1e-4)


@pytest.mark.parametrize("C", [1e-2, 1.0, 1e4])
def test_a_sampled_hessian_copes_with_rare_features(C):
    x, y = overlapping(4000, 100)
    x[:, 50:] = coins(3, 4000, 50, p=1e-3)
    result = jd.solve(x, y, C=C)
    check_optimum(result, x, y, "logistic", C)
    assert_close(result.objective, objective64(logistic_optimum(x, y, C=C), x, y, C=C), 1e-4)


def test_many_labelings_with_bad_ones_among_them():
    x, y = unscaled(normal(0, 120, 5)), f32(coins(1, 10, 120))
    y[0] = x[:, 2] > np.median(x[:, 2])
    run = jax.jit(lambda y: jd.solve(x, y, loss=jd.losses.hinge))
    clean = run(y)
    for k in range(10):
        check_optimum(pick(clean, k), x, y[k], "hinge")
    y[3], y[7, 0] = 1, 2
    result, good = run(y), [0, 1, 2, 4, 5, 6, 8, 9]
    assert pick(result, [3, 7]).status.tolist() == [Status.ONE_CLASS, Status.BAD_LABELS]
    assert all_nan(pick(result, [3, 7])[:4])
    assert_same(pick(result, good), pick(clean, good))


def test_folds_by_values_of_C():
    x, y = overlapping(90, 4)
    train, Cs = np.arange(90) % 3 != np.arange(3)[:, None], f32(CS)
    result = jd.solve(x, y, C=Cs[:, None], where=train)
    assert result.plane.w.shape == (5, 3, 4) and result.dual.shape == (5, 3, 90)
    for i, fold in np.ndindex(5, 3):
        check_optimum(pick(result, (i, fold)), x, y, "logistic", Cs[i], train[fold])
    x[~train[0]] = 100 * normal(9, 30, 4) + 1000
    with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
        result = jd.solve(x, y, C=Cs[:, None], where=train)
    for i in range(5):
        check_optimum(pick(result, (i, 0)), x, y, "logistic", Cs[i], train[0])


@jax.jit
@jax.vmap
def solve_each(x, y, where, weight, C):
    return jd.solve(x, y, where=where, sample_weight=weight, C=C)


def ragged():
    """Return three problems of different sizes, and the arguments of `solve_each`."""
    problems = [overlapping(n, 3, seed=n) for n in (10, 25, 40)]
    arrays = map(np.stack, zip(*(padded(x, y, (40, 3)) for x, y in problems), strict=True))
    return problems, [*arrays, np.ones((3, 40), np.float32), np.ones(3, np.float32)]


def test_a_far_row_that_one_fold_keeps_holds_up_no_other():
    """It spoils the Hessian that the batch shares, whose steps are very cheap on square data."""
    x, y = overlapping(150, 150)
    x, train = np.array(x), np.arange(150) % 8 != np.arange(8)[:, None]
    x[0], train[:, 0] = 99999, np.arange(8) == 0
    result = jax.jit(lambda x: jd.solve(x, y, where=train, max_steps=100))(x)
    for fold in range(1, 8):
        check_optimum(pick(result, fold), x, y, "logistic", weight=train[fold])


def test_vmap_over_different_x_with_nan_padding():
    problems, arguments = ragged()
    result = solve_each(*arguments)
    for k, (x, y) in enumerate(problems):
        check_known(pick(result, k), objective64(logistic_optimum(x, y, C=1), x, y), 1e-4)


@pytest.mark.parametrize(
    ("argument", "index", "value", "status", "message"),
    [
        (0, (1, 2, 0), np.nan, Status.NOT_FINITE, "NaN"),
        (0, (1, 2, 0), np.inf, Status.NOT_FINITE, "inf"),
        (1, (1, 2), 2, Status.BAD_LABELS, "labels"),
        (1, 1, 1, Status.ONE_CLASS, "one class"),
        (2, 1, False, Status.NO_ROWS, "no rows"),
        (3, 1, 0, Status.NO_ROWS, "no rows"),
        (3, (1, 2), -1, Status.BAD_WEIGHTS, "sample_weight"),
        (4, 1, 0, Status.BAD_C, "C must be positive"),
        (4, 1, np.nan, Status.BAD_C, "C must be positive"),
        (4, 1, -np.inf, Status.BAD_C, "C must be positive"),
    ],
)
def test_bad_input_raises_directly_and_is_a_status_under_jit(
    argument, index, value, status, message
):
    _, arguments = ragged()
    clean = jax.device_get(solve_each(*arguments))
    arguments[argument][index] = value
    result = solve_each(*arguments)
    assert result.status[1] == status and all_nan(pick(result, 1)[:4])
    assert_same(pick(result, [0, 2]), pick(clean, [0, 2]))
    x, y, where, weight, C = (a[1] for a in arguments)
    x, y, _ = padded(x, y)
    where, weight = np.pad(where, (0, ROWS - 40)), np.pad(weight, (0, ROWS - 40))
    with pytest.raises(ValueError, match=message):
        jd.solve(x, y, where=where, sample_weight=weight, C=float(C))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(
            ({"loss": getattr(jd.losses, n)}, ValueError, "use fit")
            for n in LOSSES
            if n not in DUALS
        ),
        ({"loss": lambda m: m**2}, ValueError, "use fit"),
        ({"loss": 1}, TypeError, "jd.losses"),
        ({"max_steps": -1}, ValueError, "max_steps"),
        ({"y": [0, 1, 1]}, ValueError, r"\(3,\)"),
        ({"y": [[0, 1]] * 3, "C": [1.0, 2.0]}, ValueError, "C"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        jd.solve(**{"x": [[0.0], [1.0]], "y": [0, 1], **options})


def test_a_negative_tolerance_is_refused():
    with pytest.raises(ValueError, match="rtol"):
        jax.jit(lambda x: jd.solve(x, [0, 1], rtol=-1.0))(f32([[0], [1]]))


def test_no_size_is_refused():
    assert jax.eval_shape(jd.solve, spec(40_000, 40_000), spec(40_000)).dual.shape == (40_000,)


def test_a_second_call_compiles_nothing_and_gives_the_same_bits():
    x, y = overlapping(50, 3)
    first = solve(x, y, "logistic", rtol=1e-4)
    with compilations() as events:
        solve(2 * x, 1 - y, "logistic", C=3, rtol=1e-3)
        assert_same(solve(x, y, "logistic", rtol=1e-4), first)
    assert events == []
    assert "status=CONVERGED" in repr(first)


def test_a_huge_filler_row_of_weight_zero_has_no_effect():
    x = np.float32([[-1], [1], [np.finfo(np.float32).max]])
    result = jd.solve(x, [0, 1, 1], sample_weight=[1, 1, 0])
    assert result.status == jd.Status.CONVERGED
    np.testing.assert_allclose(result.plane.w, [0.6748316], rtol=1e-2)
