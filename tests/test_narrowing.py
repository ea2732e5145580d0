"""Data wider than float32, in a direct call. Tests share a few shapes, because each compiles."""

import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxdisc as jd
from jaxdisc import Status, Verdict

from helpers import assert_close, f32, f64, highs_separates, logistic_optimum, margin64

N, D = 1000, 4
NOON = 1_700_000_000


def padded(x, y):
    """Return the arguments at the common shape, in the dtype of x."""
    x = np.asarray(x).reshape(len(x), -1)
    n, d = x.shape
    x = np.pad(x, [(0, N - n), (0, D - d)])
    return {"x": x, "y": np.pad(np.asarray(y, bool), (0, N - n)), "where": np.arange(N) < n}


def noisy(seed, n=N):
    """Return float64 features and labels that overlap, and their generator."""
    g = np.random.default_rng(seed)
    x = g.normal(size=(n, D - 1))
    return x, g.random(n) < expit(x[:, 0]), g


def times(seed):
    """Return Unix times of one day, split at noon, where two rows round to the same float32."""
    x = np.r_[NOON - 1, NOON + 1, NOON + np.random.default_rng(seed).integers(-43200, 43200, N - 2)]
    return x, x > NOON


def diagonal(seed):
    """Return classes on either side of x₁ = x₀, nearer to it than float32 can tell."""
    x, y, _ = noisy(seed, 200)
    return np.c_[x[:, 0], x[:, 0] + 1e-9 * (2 * y - 1)], y


LOST_GAPS = [
    *((np.array([0, 10**9, 10**9 + 1], t), [0, 0, 1]) for t in ("f8", "i8", "i4", "u4", "u8")),
    times(0),
    (f64(times(1)[0]), times(1)[1]),
]


def assert_witness(result, x, y):
    """Check that the class means agree on the given rows, to the rounding of the weights."""
    weight, x = f64(result.witness), x - x[np.argmax(result.witness)]
    one, other = (np.average(x[side], axis=0, weights=weight[side]) for side in (y, ~y))
    assert weight.min() >= 0 and int(result.status) == Status.CONVERGED
    assert np.all(np.abs(one - other) <= 2e-7 * (weight @ np.abs(x - one)))


@pytest.mark.parametrize("f", [jd.separability, jd.max_margin])
@pytest.mark.parametrize(
    ("x", "y"), [*LOST_GAPS, (np.array([0, 1, 1 + 1e-9]), [0, 0, 1]), diagonal(0), diagonal(1)]
)
def test_an_overlap_that_rounding_made_is_no_verdict(f, x, y):
    given = padded(x, y)
    assert int(f(**{**given, "x": f32(given["x"])}).verdict) == Verdict.NOT_SEPARABLE
    with pytest.warns(jd.ConvergenceWarning, match="STALLED.*x64"):
        result = f(**given)
    assert int(result.verdict) == Verdict.UNDECIDED and int(result.status) == Status.STALLED
    assert result.upper > 0 and isinstance(result.witness, jax.Array)
    with jax.enable_x64(True):
        assert jd.separability(**given).separable


def test_the_bounds_hold_for_the_given_rows():
    # Rounded, the last two rows are 1 apart. As given, they are √401 apart.
    x, y = np.array([[0, -1e3], [1e9, 0], [1e9 + 20, 1]]), np.array([0, 0, 1])
    assert jd.max_margin(**padded(f32(x), y)).upper < 1
    with pytest.warns(jd.ConvergenceWarning, match="STALLED"):
        result = jd.max_margin(**padded(x, y))
    w, b = result.plane
    assert result.separable and result.lower <= margin64((w[:2], b), x, y)
    assert result.upper >= np.sqrt(401) / 2


@pytest.mark.parametrize("f", [jd.separability, jd.max_margin])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "extra",
    [
        lambda x, g: g.uniform(1990, 2020, len(x)),
        lambda x, g: np.round(g.normal(3e5, 1e4, len(x)), 2),
        lambda x, g: NOON + 86400 * g.random(len(x)),
        lambda x, g: 1 + 1e-9 * g.normal(size=len(x)),
        lambda x, g: x[:, 0] + x[:, 1] + 100,
        lambda x, g: 0.1 * (np.arange(len(x)) == 7),
    ],
    ids=["years", "prices", "times", "jitter", "dependent", "rare"],
)
def test_a_real_overlap_keeps_its_verdict(f, seed, extra):
    x, y, g = noisy(seed)
    x = np.c_[x, extra(x, g)]
    result = f(**padded(x, y))
    assert int(result.verdict) == Verdict.NOT_SEPARABLE
    assert_witness(result, x, y)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_each_problem_of_a_batch_gets_the_verdict_of_the_given_rows(fit_intercept):
    g = np.random.default_rng(0)
    x, y = g.normal(size=(12, D)), g.random((60, 12)) < 0.5
    x[:2] = 1 + np.outer([0, 1e-9], np.arange(D))
    y[:, :2], where = [False, True], np.broadcast_to(np.arange(12) >= 2, y.shape).copy()
    where[7] = np.arange(12) < 3
    with pytest.warns(jd.ConvergenceWarning, match=r"problem 7 \(the first of 1 "):
        result = jd.separability(x, y, where=where, fit_intercept=fit_intercept)
    expected = np.int32([highs_separates(x[2:], labels[2:], fit_intercept) for labels in y])
    expected[7] = Verdict.UNDECIDED
    assert len(set(expected)) == 3 and result.verdict.tolist() == expected.tolist()


def test_one_point_in_both_classes_still_overlaps():
    result = jd.separability(**padded([0.1, 1e9 + 1, 1e9 + 1], [0, 0, 1]))
    assert int(result.verdict) == Verdict.NOT_SEPARABLE
    assert_close(result.witness[:3], [0, 1, 1], atol=1e-12)


def test_a_far_column_stalls_a_verdict_only_if_that_needs_it():
    x, y, _ = noisy(0)
    assert jd.separability(**padded(np.c_[x, 1e9 + y], x[:, 0] > 0.3)).separable
    with pytest.warns(jd.ConvergenceWarning, match="STALLED.*column 3 .*centre it"):
        assert jd.separability(**padded(np.c_[x, 1e9 + y], y)).verdict == Verdict.UNDECIDED


@pytest.mark.parametrize(("x", "y"), [*LOST_GAPS, (np.array([0, 2**62, 2**62 + 1]), [0, 0, 1])])
def test_a_fit_across_a_lost_gap_is_refused(x, y):
    with pytest.raises(ValueError, match="column 0 .*classes meet.*centre the data.*x64"):
        jd.fit(**padded(x, y))


@pytest.mark.parametrize(
    "lost",
    [
        lambda y, g: 1e9 + y,
        lambda y, g: 1e9 + y + g.normal(size=N),
        lambda y, g: 1e7 + y,
        lambda y, g: 1 + 1e-9 * y,
        lambda y, g: 1 + 1e-9 * (y + g.normal(size=N)),
    ],
)
def test_a_lost_column_that_holds_the_answer_is_refused(lost):
    x, y, g = noisy(0)
    with pytest.raises(ValueError, match="column 3 .*centre the data"):
        jd.fit(np.c_[1e6 * x, lost(y, g)], y)


@pytest.mark.parametrize("x", [np.array([2**62, 2**62 + 1]), [1e-50, 2e-50], [1, 1 + 1e-9]])
def test_a_lost_column_alone_is_refused(x):
    with pytest.raises(ValueError, match="column 0 .*centre the data"):
        jd.fit(**padded(x, [0, 1]))


@pytest.mark.parametrize("f", [jd.separability, jd.max_margin])
def test_a_gap_that_not_even_float64_resolves_makes_no_verdict(f):
    with pytest.raises(ValueError, match="column 0 .*lost in float64; centre"):
        f(**padded(np.array([0, 2**62, 2**62 + 1]), [0, 0, 1]))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "harmless",
    [
        lambda g: 1 - 2.0**-24 * g.integers(2, size=N),
        lambda g: 1 + 1e-9 * g.normal(size=N),
        lambda g: 100 + 1e-6 * g.normal(size=N),
        lambda g: f64(f32(g.dirichlet(np.ones(9), N)).sum(axis=1)),
    ],
)
def test_a_harmless_column_is_fitted(seed, harmless):
    x, y, g = noisy(seed)
    x = np.c_[x, harmless(g)]
    best, _ = logistic_optimum(x - x.mean(axis=0), y, C=1.0)
    for result in jd.solve(**padded(x, y)), jd.fit(**padded(x, y), C=1.0):
        assert np.linalg.norm(f64(result.plane.w) - best) <= 1e-2 * np.linalg.norm(best)


@pytest.mark.parametrize("step", [2.0**-24, 1e-9])
@pytest.mark.parametrize("y", [[0, 1, 1], [0, 0, 1]])
def test_a_harmless_column_beside_three_separable_rows(step, y):
    x = np.c_[[0, 1, 2], [1, 1 - step, 1]]
    assert_close(jd.max_margin(**padded(x, y)).lower, 0.5, 1e-3)
    assert int(jd.solve(**padded(x, y)).status) == Status.CONVERGED
    w, b = jd.fit(**padded(x, y)).plane
    assert margin64((w[:2], b), x, y) > 0


def test_a_narrow_column_that_float32_holds_exactly_is_used():
    _, y, g = noisy(0)
    x = 10**6 + g.integers(8, size=N) + 12 * y
    w, b = jd.fit(**padded(x, y)).plane
    assert margin64((w[:1], b), x[:, None], y) > 0
