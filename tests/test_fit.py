"""`fit` with its default optimizer. Tests share a few shapes, because each one compiles."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer

import jaxdisc as jd
from jaxdisc import Status

from helpers import (
    all_nan,
    assert_close,
    assert_same,
    coins,
    column,
    compilations,
    f32,
    f64,
    logistic_optimum,
    margin64,
    margin_loss64,
    normal,
    objective64,
    overlapping,
    separable,
    signs,
    spec,
    unscaled,
)

CANCER = load_breast_cancer(return_X_y=True)
N, D = CANCER[0].shape
THIN, MIXED = separable(N, D, gap=1e-3), overlapping(N, D)
X, Y = overlapping(40, 3)


def assert_separated(result, x, y, where=True):
    assert np.all(result.status == np.int32(Status.SEPARATED))
    assert np.all(margin64(result.plane, x, y, where) > 0)
    assert np.all(result.margin > 0)


def assert_optimal(result, x, y, rtol=1e-5, **problem):
    best = logistic_optimum(x, y, **problem)
    weight = problem.get("weight", np.ones(len(x)))
    if "C" in problem:
        C = problem["C"]
        value, least = (
            objective64(p, x, y, C=C, weight=weight) / (C * f64(weight).sum())
            for p in (result.plane, best)
        )
    else:
        value, least = (margin_loss64(p, x, y, weight=weight) for p in (result.plane, best))
    assert int(result.status) == Status.CONVERGED
    assert_close(value, least, rtol=rtol)
    assert_close(result.loss, value, rtol=rtol)


def problem_of(result, index):
    return jax.tree.map(lambda a: np.asarray(a)[index], result)


@pytest.mark.parametrize(
    "x", [[10_000, 10_001], [-1, 1], [-1e6, -1e6 + 2], [1e-25, 3e-25], [1e25, 3e25], [0, 1e-3]]
)
def test_two_points_are_separated_at_any_place_and_scale(x):
    result = jd.fit(column(x), [-1, 1])
    assert_separated(result, column(x), [-1, 1])
    assert np.isfinite(np.append(*result.plane)).all()


def test_xor_converges_without_separating():
    x, y = [[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1]
    result = jd.fit(x, y)
    assert int(result.status) == Status.CONVERGED
    assert_close(result.loss, np.log(2))
    assert not jd.separates(result.plane, x, y)


@pytest.mark.parametrize(
    "data", [CANCER, THIN, (unscaled(THIN[0]), THIN[1])], ids=["cancer", "thin", "unscaled"]
)
def test_thin_margins_are_separated(data):
    result = jd.fit(*data)
    assert_separated(result, *data)
    assert result.steps < 500
    assert result.history is None


def test_the_result_describes_its_plane():
    result = jd.fit(*THIN)
    assert_close(result.margin, margin64(result.plane, *THIN), atol=1e-6)
    assert_close(result.loss, margin_loss64(result.plane, *THIN))


@pytest.mark.parametrize("depth", [1e3, 1e6])
@pytest.mark.parametrize("row", [0, 100])
def test_an_outlier_does_not_spoil_the_whitening(depth, row):
    x, y = THIN[0].copy(), THIN[1]
    w = f64(jd.fit(x, y).plane.w)
    x[row] += depth * signs(y)[row] * w / np.linalg.norm(w)
    assert_separated(jd.fit(x, y), x, y)


@pytest.mark.parametrize("x", [MIXED[0], unscaled(MIXED[0])], ids=["scaled", "unscaled"])
def test_overlapping_classes_converge_to_the_optimum(x):
    assert_optimal(jd.fit(x, MIXED[1]), x, MIXED[1])


def test_constant_and_repeated_features_change_no_optimum():
    x, y = MIXED[0].copy(), MIXED[1]
    x[:, -3], x[:, -2], x[:, -1] = 0, 1234.5, x[:, 0]
    result = jd.fit(x, y)
    assert int(result.status) == Status.CONVERGED
    least = margin_loss64(logistic_optimum(x[:, :-3], y), x[:, :-3], y)
    assert_close(margin_loss64(result.plane, x, y), least)


@pytest.mark.parametrize(("shift", "offset"), [(1, 0), (100, 0), (1, 100)])
def test_whitening_does_not_amplify_rounding(shift, offset):
    y = MIXED[1]
    x = f32(normal(7, N, D) + shift * np.outer(signs(y), normal(8, D)) + offset)
    means = f64([x[y == k].mean(axis=0, dtype=float) for k in (0, 1)])
    w = means[1] - means[0]
    erased = np.asarray(jd.project((w, -w @ means.mean(axis=0)), x))
    result = jd.fit(erased, y)
    # The class means now agree, so the best plane is flat and scores the entropy of the labels.
    p = y.mean(dtype=float)
    assert_close(result.loss, -p * np.log(p) - (1 - p) * np.log(1 - p), rtol=1e-4)
    assert jd.accuracy(result.plane, erased, y) <= max(p, 1 - p) + 0.01


def test_the_same_call_gives_the_same_bits_in_any_container():
    x, y = CANCER
    first = jd.fit(x, y)
    for again in ((x, y), (x.tolist(), 2 * y - 1), (pd.DataFrame(x), pd.DataFrame(y))):
        assert_same(jd.fit(*again), first)


def test_a_second_call_compiles_nothing():
    jd.fit(*THIN)
    jd.fit(*MIXED, C=1.0)
    with compilations() as events:
        jd.fit(*MIXED, rtol=1e-3)
        jd.fit(*THIN, C=3)
    assert not events


@pytest.mark.parametrize("C", [1e-4, 1.0, 100.0])
@pytest.mark.parametrize("data", [CANCER, MIXED, THIN], ids=["cancer", "mixed", "thin"])
def test_with_c_it_minimises_the_objective(data, C):
    assert_optimal(jd.fit(*data, C=C), *data, C=C)


def test_x64_reaches_a_tight_tolerance_and_keeps_a_narrow_spread(x64):
    result = jd.fit(f64(X), Y, rtol=1e-7)
    assert result.plane.w.dtype == np.float64
    assert_close(result.plane, logistic_optimum(X, Y), rtol=0, atol=1e-6)
    x = np.c_[1e9 + f64(Y), X[:, 1:]]
    assert_separated(jd.fit(x, Y), x, Y)


def test_through_the_origin_one_class_is_a_problem_like_any_other():
    result = jd.fit(X + 1, Y, fit_intercept=False)
    assert result.plane.b == 0
    assert_optimal(result, X + 1, Y, fit_intercept=False)
    ones = np.ones_like(Y)
    assert_separated(jd.fit(X + 5, ones, fit_intercept=False), X + 5, ones)


def test_geometric_loss_reaches_a_stationary_plane():
    def loss(v):
        return margin_loss64((v[:-1], v[-1]), X, Y, geometric=True)

    result = jd.fit(X, Y, geometric=True)
    assert int(result.status) == Status.CONVERGED
    v = np.append(*map(f64, result.plane)) / np.linalg.norm(result.plane.w)
    assert_close(result.loss, loss(v))
    assert all(loss(v + 0.01 * move) > loss(v) - 1e-6 for move in normal(0, 100, 4))


def test_init_history_and_targets():
    x, y = separable(40, 3, gap=0.5)
    init = normal(9, 3), f32(0.3)

    def run(init, target):
        return jd.fit(x, y, init=init, target_margin=target, history=True, max_steps=300)

    result = run(init, 0.4)
    steps, (losses, margins) = int(result.steps), map(np.asarray, result.history)
    assert int(result.status) == Status.SEPARATED
    assert margin64(result.plane, x, y) > 0.4
    assert losses.shape == margins.shape == (301,)
    assert_close((losses[0], margins[0]), (margin_loss64(init, x, y), margin64(init, x, y)))
    assert_close((losses[steps], margins[steps]), (result.loss, result.margin))
    assert (margins[:steps] <= 0.4).all()
    assert all_nan((losses[steps + 1 :], margins[steps + 1 :]))

    again = run(tuple(map(np.asarray, result.plane)), 0.4)
    assert again.steps == 0
    assert_same(again.plane, result.plane)

    with pytest.warns(jd.ConvergenceWarning, match="target_margin was not reached"):
        missed = run(init, 100.0)
    assert int(missed.status) in (Status.STALLED, Status.MAX_STEPS)
    assert_close(missed.margin, margin64(missed.plane, x, y))
    assert missed.margin > 0


def test_held_out_rows_of_wide_data_do_not_leak():
    x, y = normal(0, 62, 2000), f32(coins(1, 62, p=0.35))
    train = np.arange(62) % 5 != np.arange(5)[:, None]
    fit = jax.jit(jd.fit)
    result = fit(x, y, where=train)
    assert_separated(result, x, y, train)
    for fold, filler in enumerate([0.0, 1e6, -3.0, np.nan, np.inf]):
        changed = fit(np.where(train[fold, :, None], x, f32(filler)), y, where=train)
        assert_same(problem_of(changed, fold), problem_of(result, fold))
        assert np.max(changed.steps) < 100


FIT_EACH = jax.jit(jax.vmap(lambda x, y, weight: jd.fit(x, y, sample_weight=weight)))
WIDE, TALL = (40, 50), (60, 50)


def gaussians(n, d):
    """Return six seeds' x, labels that the first feature separates, and weights of 1."""
    x = np.stack([normal(seed, n, d) for seed in range(6)])
    return x, x[..., 0] > 0, np.ones((6, n), np.float32)


def losses64(result, x, y, weight):
    planes = [problem_of(result.plane, k) for k in range(len(x))]
    return f64([margin_loss64(*a, weight=s) for *a, s in zip(planes, x, y, weight, strict=True)])


def tied_loss(positive, negative):
    """Return the least total logistic loss of one point that has both labels, by their weights."""
    total = f64(positive) + f64(negative)
    return positive * np.log(total / positive) + negative * np.log(total / negative)


@pytest.mark.parametrize("shape", [WIDE, TALL, (100, 768)], ids=str)
@pytest.mark.parametrize("kind", ["exact", "near", "several", "low rank", "unscaled", "weighted"])
def test_copies_with_opposite_labels_are_not_separated(shape, kind):
    x, y, weight = gaussians(*shape)
    if kind == "low rank":
        x = x[..., :30] @ normal(9, 30, shape[1])
    if kind == "unscaled":
        x = np.stack([unscaled(a) for a in x])
    if kind == "weighted":
        weight = (0.5 + np.abs(normal(9, *weight.shape))) * (np.arange(shape[0]) % 7 != 6)
        x[weight == 0] = np.nan
    x[:, 1], y[:, 1] = x[:, 0], ~y[:, 0]
    least = tied_loss(weight[:, 0], weight[:, 1])
    if kind == "near":
        x[:, 1] = np.nextafter(x[:, 1], normal(9, 6, shape[1]))
    if kind == "several":
        x[:, 3:5], y[:, 2:5] = x[:, 2:3], [True, True, False]
        least += tied_loss(2, 1)
    result = FIT_EACH(x, y, weight)
    assert result.status.tolist() == [Status.CONVERGED] * 6
    assert np.max(result.steps) < 100
    least = least / weight.sum(axis=1)
    assert_close(losses64(result, np.nan_to_num(x), y, weight), least, rtol=1e-4)
    assert_close(result.loss, least, rtol=1e-4)


def test_copies_with_c_reach_the_optimum():
    x, y, _ = gaussians(*WIDE)
    x[:, 1], y[:, 1] = x[:, 0], ~y[:, 0]
    for C in (1.0, 1e4):
        for problem in zip(x, y, strict=True):
            assert_optimal(jd.fit(*problem, C=C), *problem, C=C)


@pytest.mark.parametrize("shape", [WIDE, TALL], ids=str)
def test_rows_that_differ_by_more_than_rounding_are_separated(shape):
    x, y, weight = gaussians(*shape)
    x[:, 1], y[:, 1] = x[:, 0] + 1e-4 * x[:, 1], ~y[:, 0]
    result = FIT_EACH(x, y, weight)
    for k in range(6):
        assert_separated(problem_of(result, k), x[k], y[k])


def far_quarter(n):
    """Return six masks of a quarter of the rows. The first would carry a median of medians."""
    far = np.stack([np.random.default_rng(seed).permutation(n) < n // 4 for seed in range(6)])
    places = np.array([0, 1, 3, 4, 9, 10, 12, 13])
    far[0] = np.isin(np.arange(n), ((places + 0.5) / 27 * n).astype(int))
    return far


@pytest.mark.parametrize("shape", [WIDE, TALL, (100, 768)], ids=str)
@pytest.mark.parametrize("kind", ["filled", "shifted", "scaled"])
def test_far_rows_do_not_hide_a_separation(shape, kind):
    (x, y, weight), far = gaussians(*shape), far_quarter(shape[0])
    x[far] = {"filled": 1e6, "shifted": x[far] + 1e6, "scaled": x[far] * 1e6}[kind]
    y |= far & (kind != "scaled")
    result = FIT_EACH(x, y, weight)
    for k in range(6):
        assert_separated(problem_of(result, k), x[k], y[k])
    assert np.max(result.steps) < 300


@pytest.mark.parametrize("shape", [WIDE, (100, 768)], ids=str)
def test_far_rows_of_both_classes_end_soon_near_the_least_loss(shape):
    (x, y, weight), far = gaussians(*shape), far_quarter(shape[0])
    x[far] = 1e6
    result = FIT_EACH(x, y, weight)
    assert np.max(result.steps) < 100
    assert np.isin(result.status, [Status.CONVERGED, Status.STALLED]).all()
    # The far rows are one point, and the rest can be separated. Rounding w moves that point's
    # score by about 1, and the loss's curvature is at most 1/4.
    positive, negative = (far & y).sum(axis=1), (far & ~y).sum(axis=1)
    limit = (tied_loss(positive, negative) + 2**2 / 8 * far.sum(axis=1)) / shape[0]
    assert (losses64(result, x, y, weight) < limit).all()


def test_wide_data_with_c_from_any_start():
    x, y = normal(0, 12, 50) + 2, f32(np.arange(12) % 2)
    assert_optimal(jd.fit(x, y, C=1.0, init=(normal(1, 50), 1.0)), x, y, C=1.0)


def test_one_bad_problem_leaves_the_others_as_if_alone():
    x, y = THIN
    result = jax.jit(jd.fit)(x, np.stack([y, np.ones_like(y), MIXED[1]]))
    assert result.status.tolist() == [Status.SEPARATED, Status.ONE_CLASS, Status.CONVERGED]
    assert all_nan(problem_of(result, 1)[:3])
    assert_separated(problem_of(result, 0), x, y)
    assert_optimal(problem_of(result, 2), x, MIXED[1])
    with pytest.raises(RuntimeError, match="problem 1 .*ONE_CLASS"):
        jd.raise_for_status(result)


FAULTS = [
    ("y", (1, 5), 2, Status.BAD_LABELS, r"y has 3 distinct labels \(0, 1, 2\)"),
    ("y", (1, 5), -1, Status.BAD_LABELS, r"y has 3 distinct labels \(-1, 0, 1\)"),
    ("y", 1, 1, Status.ONE_CLASS, "only one class"),
    ("where", (1, 0), True, Status.NOT_FINITE, r"x\[0, 1\] is not finite"),
    ("where", (1, 1), True, Status.NOT_FINITE, r"x\[1, 2\] is not finite"),
    ("where", 1, False, Status.NO_ROWS, "every row is masked"),
    ("sample_weight", 1, 0, Status.NO_ROWS, "every row is masked"),
    ("sample_weight", (1, 5), -1, Status.BAD_WEIGHTS, "row 5 has weight -1"),
    ("sample_weight", (1, 5), np.nan, Status.BAD_WEIGHTS, "row 5 has weight nan"),
    ("sample_weight", 1, Y, Status.ONE_CLASS, "only one class"),
    *(("C", (0, 1), C, Status.BAD_C, "C must be positive") for C in (0, -1, np.nan, np.inf)),
]


def batch():
    """Return 2 × 3 problems, whose masks hide two broken rows."""
    x = X.copy()
    x[0, 1], x[1, 2] = np.nan, np.inf
    return {
        "x": x,
        "y": np.stack([Y, 1 - Y, Y]),
        "sample_weight": np.abs(normal(3, 3, 40)),
        "where": coins(4, 3, 40, p=0.8) & (np.arange(40) > 1),
        "C": f32([[0.1] * 3, [10] * 3]),
    }


def test_leading_axes_broadcast_to_a_batch():
    given = batch()
    result = jd.fit(**given)
    assert result.plane.w.shape == (2, 3, 3)
    for i, j in np.ndindex(2, 3):
        weight = given["sample_weight"][j] * given["where"][j]
        C = float(given["C"][i, j])
        assert_optimal(problem_of(result, (i, j)), X, given["y"][j], C=C, weight=weight)


@pytest.mark.parametrize(("name", "index", "value", "status", "message"), FAULTS)
def test_bad_input_raises_directly_and_is_a_status_under_jit(name, index, value, status, message):
    given = batch()
    clean = jax.jit(jd.fit)(**given)
    given[name][index] = value
    with pytest.raises(ValueError, match=r"problem \(0, 1\) .*" + message):
        jd.fit(**given)
    result = jax.jit(jd.fit)(**given)
    assert int(result.status[0, 1]) == status
    assert all_nan(problem_of(result, (0, 1))[:3])
    others = np.s_[:, ::2]
    assert_same(problem_of(result, others), problem_of(clean, others))


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_a_spread_lost_in_float32_is_refused(dtype):
    with pytest.raises(ValueError, match="centre the data.*x64"):
        jd.fit(np.array([[10**9], [10**9 + 1]], dtype), [0, 1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"geometric": True, "C": 1.0}, ValueError, "no minimiser"),
        ({"geometric": True, "init": ([0, 0, 0], 0)}, ValueError, "init has w = 0"),
        ({"loss": jd.losses.zero_one}, ValueError, "zero_one is flat"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"init": ([1, 2], 0)}, ValueError, r"init has w of shape \(2,\), but x has shape"),
        ({"C": [1, 2], "where": np.ones((3, 40), bool)}, ValueError, r"C has shape \(2,\)"),
        ({"max_steps": 1e3}, TypeError, "max_steps must be"),
        ({"max_steps": -1}, ValueError, "max_steps must be"),
        ({"rtol": -1}, ValueError, "rtol must be"),
        ({"target_margin": np.nan}, ValueError, "target_margin must be"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jd.fit(X, Y, **options)


def test_differentiating_points_to_what_can_be():
    with pytest.raises(TypeError, match="fit can't be differentiated; use solve"):
        jax.grad(lambda x: jd.fit(x, THIN[1]).loss)(THIN[0])


@pytest.mark.parametrize(("n", "d"), [(N, D), (32, 100_000)])
def test_the_program_has_full_precision_no_callback_and_no_large_square(n, d):
    program = jax.jit(jd.fit).lower(spec(n, d), spec(n)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "callback" not in program
    assert f"<{n}x{d}x" in program
    assert f"{max(n, d)}x{max(n, d)}x" not in program


def test_data_too_large_to_whiten_is_fitted_as_it_is():
    x, y = spec(16_385, 16_385), spec(16_385)
    program = jax.jit(jd.fit).lower(x, y).as_text()
    assert program.count("dot_general") > 0 and "lapack" not in program
    with pytest.raises(ValueError, match="16384.*whiten=False"):
        jax.eval_shape(lambda x, y: jd.fit(x, y, whiten=True), x, y)


def test_constant_features_still_fit_the_intercept():
    result = jd.fit(np.zeros((4, 1), np.float32), [1, 1, 1, 0])
    assert result.status == jd.Status.CONVERGED
    np.testing.assert_allclose(result.plane.b, np.log(3), rtol=1e-3)


def test_spread_lost_in_one_problem_of_a_batch_is_refused():
    x, where = np.array([[0], [1], [1e9], [1e9 + 1]]), np.array([[1, 1, 0, 0], [0, 0, 1, 1]]) > 0
    with pytest.raises(ValueError, match="centre the data"):
        jd.fit(x, [0, 1, 0, 1], where=where)
