import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer

import jaxdisc as jd
from jaxdisc import Status, Verdict

from helpers import (
    KINDS,
    all_nan,
    assert_close,
    assert_same,
    coins,
    compilations,
    f32,
    f64,
    highs_separates,
    largest_margin,
    margin64,
    normal,
    on_cpu,
    overlapping,
    padded,
    pick,
    scores64,
    separable,
    signs,
    small_problems,
    spec,
    table,
    working_memory,
)

pytestmark = pytest.mark.usefixtures("way")


@pytest.fixture(params=["max_margin", "separability"])
def f(request, way):
    return getattr(jd, request.param)


CANCER_MARGIN = 4.13713684254e-05
# Of x rounded to float32, which is what bounds in float32 are about.
ROUNDED_CANCER_MARGIN = 4.137086973e-05


def run(f, x, y, **options):
    """Call `f` at the common shape, and return the result without its padding."""
    n, d = table(x).shape
    x, y, where = padded(x, y)
    result = jax.device_get(f(x, y, where=where, **options))
    w, b = result.plane
    assert not result.witness[n:].any() and not w[d:].any()
    return result._replace(plane=jd.Hyperplane(w[:d], b), witness=result.witness[:n])


def check_proof(result, x, y, fit_intercept=True):
    """Check both bounds and the verdict in float64."""
    x, y, witness = table(x), signs(y), f64(result.witness)
    eps = np.finfo(result.witness.dtype).eps
    assert witness.min() >= 0
    for member in [y > 0, y < 0] if fit_intercept else [y != 0]:
        assert_close(witness[member].sum(), 1, 8 * eps)
    centred = x - fit_intercept * (witness @ x) / 2
    difference, spread = (witness * y) @ centred, witness @ np.abs(centred)
    # Under x64 this check rounds as much as the solver does.
    noise = 8 * np.finfo(float).eps * np.linalg.norm(x, axis=1).max()
    upper = np.linalg.norm(difference) / (1 + fit_intercept)
    if result.verdict == Verdict.NOT_SEPARABLE:
        # Both bounds are then mere rounding, and the largest margin is at most 0.
        assert np.all(np.abs(difference) <= 32 * eps * spread + noise)
        assert result.lower <= 0 <= result.upper <= 32 * eps * np.linalg.norm(spread) + noise
        return
    # `upper` is that of the witness before it was rounded.
    assert_close(result.upper, upper, 1e-5, noise + eps * np.linalg.norm(spread))
    margin = margin64(result.plane, x, y)
    assert float(result.lower) <= margin + noise
    if result.verdict == Verdict.SEPARABLE:
        assert margin > 0 and result.lower > 0
        size = np.abs(x) @ np.abs(f64(result.plane.w)) + abs(result.plane.b)
        # `lower` allows for the rounding of the scores, which a thin margin feels.
        assert_close(result.lower, margin, 1e-4, eps * size.max() / np.linalg.norm(result.plane.w))
        m = y * scores64(result.plane, x)
        assert_close(m.min(), 1, 1e-3, 4 * eps * size[m.argmin()])


def check_verdict(result, x, y, separates, fit_intercept=True):
    assert result.status == Status.CONVERGED
    assert result.verdict == (Verdict.SEPARABLE if separates else Verdict.NOT_SEPARABLE)
    check_proof(result, x, y, fit_intercept)


def check_margin(result, x, y, margin, rtol=1e-4, fit_intercept=True):
    check_verdict(result, x, y, True, fit_intercept)
    lower, upper = float(result.lower), float(result.upper)
    # The reference margins are good to about 1e-9.
    assert lower <= margin * (1 + 2e-9) and margin * (1 - 2e-9) <= upper
    assert upper - lower <= rtol * upper


@pytest.mark.parametrize(
    ("x", "y", "w", "b"),
    [
        ([0, 0, 0.001], [-1, -1, 1], [2000], -1),
        (3 * [[1, 1]] + 3 * [[-1, -1]], [1, 1, 1, -1, -1, -1], [0.5, 0.5], 0),
        ([0, 1, 1e8], [-1, 1, 1], [2], -1),
        ([99, 101], [-1, 1], [1], -100),
    ],
    ids=["tiny margin", "repeated points", "sentinel", "free b"],
)
def test_known_margins(x, y, w, b, rtol):
    result = run(jd.max_margin, x, y)
    check_margin(
        result, x, y, np.linalg.norm(table(x)[np.argmax(y)] - table(x)[np.argmin(y)]) / 2, rtol
    )
    assert_close(tuple(result.plane), (w, b), 2 * rtol, 2 * rtol)


@pytest.mark.parametrize(
    ("x", "y", "witness"),
    [
        ([0, 1, 2], [1, -1, 1], [0.5, 1, 0.5]),
        ([0, 0, 1], [-1, 1, 1], [1, 1, 0]),
        ([[0, 0], [1, 1], [0, 1], [1, 0]], [-1, -1, 1, 1], [0.5] * 4),
    ],
    ids=["between", "one point in both classes", "xor"],
)
def test_known_witnesses(x, y, witness, rtol):
    for f in [jd.max_margin] if jax.config.jax_enable_x64 else [jd.max_margin, jd.separability]:
        result = run(f, x, y)
        check_verdict(result, x, y, False)
        assert_close(result.witness, witness, 0, rtol / 10)


@pytest.mark.parametrize("far", [1e4, 1e8, 1e12])
def test_a_far_outlier_fakes_no_verdict(far):
    for y, separates in [([-1, 1, 1], True), ([1, -1, 1], False)]:
        check_verdict(run(jd.separability, [0, 1, far], y), [0, 1, far], y, separates)


def test_breast_cancer_margin_under_x64(x64):
    x, y = load_breast_cancer(return_X_y=True)
    check_margin(run(jd.max_margin, x, y), x, y, CANCER_MARGIN, 1e-8)


def test_a_tolerance_that_float32_cannot_hold_stalls_with_bounds_that_do():
    x, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(jd.ConvergenceWarning, match="STALLED.*x64"):
        result = run(jd.max_margin, x, y, rtol=1e-7)
    assert (result.verdict, result.status) == (Verdict.SEPARABLE, Status.STALLED)
    assert 0.9 * CANCER_MARGIN < result.lower <= ROUNDED_CANCER_MARGIN <= result.upper
    check_proof(result, x, y)
    check_verdict(run(jd.separability, x, y), x, y, True)


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_run_cut_short_gives_true_bounds_and_no_verdict(f, steps):
    x, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(jd.ConvergenceWarning, match="MAX_STEPS"):
        result = run(f, x, y, max_steps=steps)
    assert (result.verdict, result.status) == (Verdict.UNDECIDED, Status.MAX_STEPS)
    assert result.steps == steps and result.lower <= CANCER_MARGIN <= result.upper
    check_proof(result, x, y)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: np.c_[x[:, :1] * 1e-6, x[:, 1:]],
        lambda x: np.c_[x[:, :1] * 1e6, x[:, 1:]],
        lambda x: x * np.logspace(-6, 6, 8),
        lambda x: np.c_[x, x],
        lambda x: np.c_[x, np.full(len(x), 1e6 / 3)],
    ],
    ids=["small", "large", "all scaled", "repeated", "constant"],
)
@pytest.mark.parametrize("make", [separable, overlapping])
def test_columns_change_no_verdict(make, change):
    x, y = make(300, 8)
    check_verdict(run(jd.separability, change(x), y), change(x), y, make is separable)


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_is_separable_but_has_no_largest_margin(label):
    x, y = normal(0, 5, 2), np.full(5, label)
    result = run(jd.separability, x, y)
    assert (result.verdict, result.status) == (Verdict.SEPARABLE, Status.CONVERGED)
    assert result.upper == np.inf and margin64(result.plane, x, y) > 0
    with pytest.raises(ValueError, match="one class"):
        run(jd.max_margin, x, y)


def test_planes_through_the_origin():
    for x, y, margin in [([2, 3], [1, 1], 2), ([-1, 3], [0, 1], 1)]:
        result = run(jd.max_margin, x, y, fit_intercept=False)
        check_margin(result, x, y, margin, fit_intercept=False)
        assert result.plane.b == 0
    for x, y in [([1, 3], [0, 1]), ([0, 1], [1, 1])]:
        check_verdict(run(jd.max_margin, x, y, fit_intercept=False), x, y, False, False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("wide", "fit_intercept"),
    [(False, True), (True, True), (False, False)],
    ids=["float32", "x64", "origin"],
)
@settings(max_examples=15)
@given(data=st.data())
def test_agrees_with_highs_and_clarabel(kind, wide, fit_intercept, data):
    x, y = data.draw(small_problems(kind))
    with jax.enable_x64(wide):
        result = run(jd.max_margin, x, y, fit_intercept=fit_intercept)
        if highs_separates(x, y, fit_intercept):
            margin = largest_margin(x, y, fit_intercept)
            check_margin(result, x, y, margin, 1e-8 if wide else 1e-4, fit_intercept)
        else:
            check_verdict(result, x, y, False, fit_intercept)


def test_random_labels_at_capacity_agree_with_highs():
    x, y = normal(0, 64, 31), coins(1, 400, 64)
    with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
        result = jax.device_get(jd.separability(x, y))
    decided = np.flatnonzero(result.verdict != Verdict.UNDECIDED)
    assert len(decided) >= 398 and 160 < np.sum(result.verdict == Verdict.SEPARABLE) < 240
    for k in decided:
        check_verdict(pick(result, k), x, y[k], highs_separates(x, y[k]))


@jax.jit
@jax.vmap
def margin_of_each(x, y, where):
    return jd.max_margin(x, y, where=where)


def wide_problems():
    """Return 300 problems of 8 to 24 rows in 60 dimensions, padded with NaN."""
    where = np.arange(24) < 8 + np.arange(300)[:, None] % 17
    y = f32(coins(1, 300, 24))
    y[:, :2] = 0, 1
    return [np.where(where[..., None], normal(0, 300, 24, 60), np.nan), y, where]


def test_many_small_fits_print_nothing(capfd):
    _, y, where = wide_problems()
    where &= np.arange(24)[None] < 2
    for k in np.arange(1, 1201).reshape(4, 300):
        x = np.zeros((300, 24, 60), np.float32)
        x[:, 0, 0], x[:, 1, 0] = -k, k
        result = jax.device_get(margin_of_each(x, y, where))
        assert np.all(result.status == Status.CONVERGED)
        assert_close(result.plane.w[:, 0], 1 / k, 1e-4)
    assert capfd.readouterr() == ("", "")


def test_hundreds_of_wide_problems_under_vmap():
    x, y, where = wide_problems()
    x[0, 1] = x[0, 0]
    result = jax.device_get(margin_of_each(x, y, where))
    assert np.all(result.status == Status.CONVERGED)
    for k, kept in enumerate(where):
        one = pick(result, k)
        one, rows = one._replace(witness=one.witness[kept]), (x[k, kept], y[k, kept])
        check_verdict(one, *rows, k > 0)
        if k % 30 == 1:
            check_margin(one, *rows, largest_margin(*rows))


FAULTS = [
    (0, (2, 0), np.nan, Status.NOT_FINITE, "NaN"),
    (1, 2, 2, Status.BAD_LABELS, "labels"),
    (2, ..., False, Status.NO_ROWS, "no rows"),
]


def test_bad_problems_under_jit_get_a_status_and_change_no_other():
    arguments = wide_problems()
    clean = jax.device_get(margin_of_each(*arguments))
    faults = [*FAULTS, (1, ..., 1, Status.ONE_CLASS, "")]
    for k, (argument, index, value, _, _) in enumerate(faults):
        arguments[argument][k][index] = value
    result = margin_of_each(*arguments)
    bad = pick(result, slice(4))
    assert bad.status.tolist() == [fault[3] for fault in faults]
    assert np.all(bad.verdict == Verdict.UNDECIDED) and all_nan(bad[:4])
    assert_same(pick(result, slice(4, None)), pick(clean, slice(4, None)))


@pytest.mark.parametrize(("argument", "index", "value", "status", "message"), FAULTS)
def test_bad_input_raises_in_a_direct_call(f, argument, index, value, status, message):
    x, y, where = arguments = padded(*separable(20, 2))
    arguments[argument][index] = value
    with pytest.raises(ValueError, match=message):
        f(x, y, where=where)


@pytest.mark.parametrize(("n", "d"), [(1_000_000, 100), (100, 100_000)])
def test_peak_memory_is_about_three_times_the_data(n, d):
    """`max_margin` runs the methods of `separability` and `solve`, so this covers all three."""
    assert working_memory(jd.max_margin, spec(n, d), spec(n)) <= 2.5 * (4 * n * d)


@on_cpu
def test_a_batch_holds_no_copy_of_x_for_each_problem():
    count, n, d = 1024, 1000, 100
    assert working_memory(jd.max_margin, spec(n, d), spec(count, n)) <= count * (4 * n * d) / 4


def test_a_second_call_compiles_nothing_and_gives_the_same_bits(f):
    x, y = separable(50, 3)
    first = run(f, x, y)
    with compilations() as events:
        run(f, 2 * x, 1 - y)
        assert_same(run(f, x, y), first)
    assert events == []
    assert "verdict=SEPARABLE" in repr(first)
