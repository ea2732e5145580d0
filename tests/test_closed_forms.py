"""`mean_difference`, `fisher` and `eraser` in direct calls, against float64 and scikit-learn."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import Array
from jax import numpy as jnp
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxdisc as jd

from closed_forms64 import KINDS, assert_near, assert_plane, fisher64, leace64, midplane64, one_hot
from helpers import (
    assert_close,
    assert_same,
    coins,
    compilations,
    f32,
    f64,
    normal,
    overlapping,
    pick,
    scores64,
    small_problems,
)

X, Y = overlapping(60, 5)
WIDE = normal(3, 60, 90)
PLANES = [jd.mean_difference, jd.fisher]
FITS = [*PLANES, jd.eraser]
each_shape = pytest.mark.parametrize("x", [X, WIDE], ids=["tall", "wide"])


def accuracy64(plane, x, y):
    return np.mean((scores64(plane, x) > 0) == y)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "huge"])  # Its b overflows.
def test_the_mean_difference(kind):
    x, y = KINDS[kind]
    w, b = jd.mean_difference(x, y)
    assert_near(w, midplane64(x, y)[0], 1e-5)
    assert_near(b, f32(midplane64(x, y)[1]), 1e-4)


@pytest.mark.parametrize("a", [0, 0.01, 0.5, 1])
@each_shape
def test_fisher_matches_scikit_learn(x, a):
    peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=a).fit(f64(x), Y)
    # On a singular S, scikit-learn's cutoff of one eps can let rounding through.
    singular = a == 0 and x is WIDE
    expected = fisher64(x, Y, 0) if singular else (peer.coef_[0], peer.intercept_[0])
    assert_plane(jd.fisher(x, Y, shrinkage=a), expected, x)


@pytest.mark.parametrize("a", [0, 0.1])
@pytest.mark.parametrize("kind", KINDS)
def test_fisher_is_accurate_in_float32(kind, a):
    x, y = KINDS[kind]
    assert_plane(jd.fisher(x, y, shrinkage=a), fisher64(x, y, a), x)


@pytest.mark.parametrize("kind", KINDS)
def test_auto_is_the_plane_of_one_shrinkage(kind):
    x, y = KINDS[kind]
    assert_plane(jd.fisher(x, y), fisher64(x, y, "auto"), x)


def test_x64_keeps_its_digits(x64):
    for x in f64(X), f64(WIDE):
        plane = jd.fisher(x, Y)
        assert plane.w.dtype == np.float64
        assert_near(plane.w, fisher64(x, Y, "auto")[0], 1e-10)
        assert_near(jd.erase(jd.eraser(x, Y), x), leace64(x, Y, x), 1e-12)


@pytest.mark.parametrize("name", ["cancer", "wine", "digits", "decades"])
def test_auto_is_as_good_as_scikit_learns_on_unscaled_tables(name):
    loaders = {"cancer": load_breast_cancer, "wine": load_wine, "digits": load_digits}
    if name == "decades":  # Only the smallest features tell the classes apart.
        y = coins(0, 1000)
        x = (normal(1, 1000, 12) + np.outer(y, np.arange(12) < 3)) * np.logspace(-3, 3, 12)
    else:
        x, y = loaders[name](return_X_y=True)
    y, ours, theirs = y % 2 == 1, [], []
    for train in coins(2, 5, len(x), p=0.7):
        peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(x[train], y[train])
        theirs.append(peer.score(x[~train], y[~train]))
        ours.append(accuracy64(jd.fisher(x, y, where=train), x[~train], y[~train]))
    assert np.mean(ours) > np.mean(theirs) - 0.02


def test_auto_copes_with_as_many_rows_as_features():
    x, y = load_breast_cancer(return_X_y=True)
    train = coins(0, 10, len(x), p=30 / len(x))
    planes = jd.fisher(x, y, where=train)
    assert np.mean((scores64(planes, x) > 0) == y, where=~train) > 0.85  # Unshrunk, it is 0.7.


@pytest.mark.parametrize("d", [1, 3, 50])
@pytest.mark.parametrize(
    "y", [[0, 1], [0, 1, 1], [0, 0, 1, 1], [0] * 40 + [1]], ids=lambda y: f"{len(y)} rows"
)
@pytest.mark.parametrize("spread", [0, 0.01])
def test_auto_separates_few_points_and_classes_without_spread(d, y, spread):
    x = normal(0, 2, d)[y] + spread * normal(1, len(y), d)
    assert accuracy64(jd.fisher(x, y), x, y) == 1


def test_auto_uses_a_feature_that_is_constant_within_the_classes():
    x = np.c_[X, 0.3 + Y]
    assert accuracy64(jd.fisher(x, Y), x, Y) == 1


def test_identical_rows_give_the_prior():
    assert_close(jd.fisher(np.ones((4, 2)), [0, 1, 1, 1]), (np.zeros(2), np.log(3)))


@pytest.mark.parametrize("concepts", ["one", "one-hot"])
@pytest.mark.parametrize("kind", KINDS)
def test_erasure_is_leace_on_kept_and_other_rows(kind, concepts):
    x, y = KINDS[kind]
    y = y if concepts == "one" else one_hot(y)
    others = f32(f64(x).mean(axis=0) + f64(x).std(axis=0) * normal(9, 10, x.shape[1]))
    eraser = jd.eraser(x, y)
    assert np.any(eraser.probes, axis=1).sum() == (1 if concepts == "one" else 3)
    for points, rtol in (x, 1e-4), (others, 1e-3):
        change = leace64(x, y, points) - points
        # The erased points are rounded to float32.
        allowed = rtol * np.linalg.norm(change) + 2e-7 * np.linalg.norm(f64(points))
        assert np.linalg.norm(f64(jd.erase(eraser, points)) - points - change) < allowed


@each_shape
def test_nothing_is_left_to_find_or_to_erase(x):
    kept, y = coins(0, 60, p=0.8), one_hot(Y)
    eraser = jd.eraser(x, y, where=kept)
    erased = jd.erase(eraser, x)
    assert_close(jd.mean_difference(erased, y, where=kept).w, np.zeros((4, x.shape[1])), atol=2e-6)
    assert np.abs(jd.solve(erased, Y, where=kept, rtol=1).plane.w).max() < 1e-5
    assert_close(jd.erase(eraser, erased), erased, atol=1e-5)
    assert_same(jd.erase(jd.eraser(erased, y, where=kept), erased), erased)


def test_no_other_erasure_changes_x_less():
    x, y = KINDS["correlated"]
    z, change = f64(x) - f64(x).mean(axis=0), np.linalg.norm(jd.erase(jd.eraser(x, y), x) - x)
    difference = midplane64(x, y)[0]
    for probe in difference, *(fisher64(x, y, a)[0] for a in (0.01, 0.1)), *normal(0, 20, 12):
        assert change < np.linalg.norm(np.outer(z @ probe, difference) / (probe @ difference))


def test_the_fields_of_an_eraser():
    mean, probes, directions = map(f64, jd.eraser(X, one_hot(Y)))
    scores = (X - mean) @ probes.T
    assert_close(mean, f64(X).mean(axis=0), atol=1e-6)
    assert_close(scores.T @ scores / 60, np.diag([1, 1, 1, 0]), atol=1e-5)
    assert_close(scores.T @ X / 60, directions, atol=1e-5)


def test_more_concepts_than_features_leave_the_mean():
    erased = jd.erase(jd.eraser(X, coins(1, 9, 60)), X)
    assert_close(erased, np.tile(f64(X).mean(axis=0), (60, 1)), atol=1e-5)


def test_a_constant_concept_is_redundant():
    assert_close(jd.erase(jd.eraser(X, [0 * Y, Y]), X), leace64(X, Y, X), atol=1e-5)


def test_erase_takes_any_leading_shape_and_narrow_floats():
    eraser, expected = jd.eraser(X, Y), leace64(X, Y, X)
    assert_close(jd.erase(eraser, X.reshape(3, 20, 5)), expected.reshape(3, 20, 5), atol=1e-5)
    assert_close(jd.erase(eraser, X[0]), expected[0], atol=1e-5)
    assert jd.erase(eraser, X[:0]).shape == (0, 5)
    for narrow in X.astype(np.float16), X.astype(jnp.bfloat16):
        erased = jd.erase(jd.eraser(narrow, Y), narrow)
        assert erased.dtype == np.float32
        assert_close(erased, leace64(narrow, Y, narrow), atol=1e-5)


@pytest.mark.parametrize("kind", ["two rows", "one column", "repeated rows", "low rank"])
@settings(max_examples=15)
@given(data=st.data())
def test_small_degenerate_problems(kind, data):
    x, y = data.draw(small_problems(kind))
    for a in 0, 0.3:
        assert_close(jd.fisher(x, y, shrinkage=a).w, fisher64(x, y, a)[0], 1e-3, 1e-3)
    assert np.isfinite(jd.fisher(x, y).w).all()
    assert_close(jd.erase(jd.eraser(x, y), x), leace64(x, y, x), atol=1e-4)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("filler", [np.nan, 3e38])
@each_shape
def test_a_removed_row_has_no_effect(fit, filler, x):
    kept = coins(4, 60, p=0.7)
    spoilt = f32(np.where(kept[:, None], x, filler)), np.where(kept, Y, 9)
    assert_same(fit(*spoilt, where=kept), fit(x, Y, where=kept))
    assert_close(fit(*spoilt, where=kept), fit(x[kept], Y[kept]), 1e-4, 1e-5)
    if fit in PLANES:
        assert_same(fit(*spoilt, sample_weight=kept), fit(x, Y, where=kept))


@pytest.mark.parametrize("fit", PLANES)
@each_shape
def test_weights_are_repeats(fit, x):
    counts = np.arange(60) % 4
    assert_plane(fit(x, Y, sample_weight=counts), fit(x.repeat(counts, 0), Y.repeat(counts)), x)
    assert_plane(fit(x, Y, sample_weight=np.full(60, 1 / 60)), fit(x, Y), x)


@each_shape
def test_each_problem_of_a_batch_is_as_if_alone(x):
    x = f32(np.r_[x[:-1], 1e12 * x[-1:]])  # A row that only one mask keeps.
    y, where, a = coins(0, 3, 1, 60), coins(1, 2, 60, p=0.8), f32([0, 0.2])
    where[:, -1] = False, True
    fishers = jd.fisher(x, y, where=where, shrinkage=a[:, None, None])
    autos, means = (fit(x, y, where=where) for fit in (jd.fisher, jd.mean_difference))
    assert fishers.w.shape == (2, 3, 2, x.shape[1]) and fishers.b.shape == (2, 3, 2)
    for i in range(3):
        own = x[where[0]], y[i, 0, where[0]]
        assert_plane(pick(means, (i, 0)), midplane64(*own), own[0])
        assert_plane(pick(autos, (i, 0)), fisher64(*own, "auto"), own[0])
        for j in range(2):
            assert_plane(pick(fishers, (j, i, 0)), fisher64(*own, a[j]), own[0])


def sparse_table():
    x = normal(0, 1500, 1000) * coins(1, 1500, 1000, p=0.01)
    x[:, 7] = 1e4 + normal(2, 1500)
    return x, coins(3, 2, 1500)


def test_the_mean_difference_of_sparse_rows():
    x, y = sparse_table()
    planes = jd.mean_difference(scipy.sparse.csr_array(x), y)
    assert_close(planes.w, [midplane64(x, labels)[0] for labels in y], atol=1e-6)
    assert_close(planes.b, [midplane64(x, labels)[1] for labels in y], 1e-4)


def test_the_others_refuse_sparse_rows():
    x, eraser = scipy.sparse.csr_array(X), jd.eraser(X, Y)
    for call in lambda: jd.fisher(x, Y), lambda: jd.eraser(x, Y), lambda: jd.erase(eraser, x):
        with pytest.raises(TypeError, match="x is sparse, but (fisher|eraser?) works with dense"):
            call()


@pytest.mark.parametrize("fit", FITS)
def test_lists_frames_integers_and_bools(fit):
    x = np.round(4 * X)
    for form in x.tolist(), pd.DataFrame(x), x.astype(np.int64), x.astype(np.int8):
        assert_close(fit(form, pd.Series(2 * Y - 1)), fit(x, Y), atol=1e-6)
    assert_same(fit(x > 0, Y[:, None] > 0), fit(f32(x > 0), Y))


def test_a_direct_call_compiles_nothing():
    with compilations() as events:
        results = [fit(x, Y, where=Y < 2) for fit in FITS for x in (X, WIDE)]
        results.append([jd.erase(results[-1], WIDE)])
    assert events == []
    assert all(isinstance(a, Array) and a.dtype == np.float32 for r in results for a in r)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.arange(60) % 3}, r"3 distinct labels \(0, 1, 2\)"),
        ({"y": [Y, 2 * Y]}, "problem 1 .* 2 distinct labels"),
        ({"y": np.ones(60)}, "only one class.* add the other class$"),
        ({"y": Y[1:]}, r"y has shape \(59,\)"),
        ({"x": np.where(np.arange(60)[:, None] == 7, np.nan, X)}, r"x\[7, 0\] is not finite"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": 1e9 + f64(Y)[:, None]}, "lost in float32"),
        ({"where": Y > 1}, "no rows"),
    ],
)
def test_bad_data_is_refused(fit, change, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"x": X, "y": Y, **change})


@pytest.mark.parametrize("fit", FITS)
def test_a_result_beyond_the_range_of_float32_is_refused(fit):
    with pytest.raises(ValueError, match="lost in float32; scale the columns"):
        fit(f64(X) * [1, 1, 1e200, 1, 1], Y)
    with pytest.raises(ValueError, match="the result overflows"):
        jd.mean_difference(*KINDS["huge"])


HUGE = np.broadcast_to(np.float32(0), (20_000, 20_000))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.fisher(X, Y, sample_weight=Y - 0.5), "has weight -0.5"),
        (lambda: jd.mean_difference(X, Y, sample_weight=Y - 0.5), "has weight -0.5"),
        (lambda: jd.fisher(X, Y, shrinkage="oas"), r"\"auto\" or lie in \[0, 1\], but is 'oas'"),
        (lambda: jd.fisher(X, Y, shrinkage=None), "but is None"),
        (lambda: jd.fisher(X, Y, shrinkage=np.nan), "but is nan"),
        (lambda: jd.fisher(X, Y, shrinkage=[0, 1.5]), "but holds 1.5"),
        (lambda: jd.fisher(X, [Y, Y], shrinkage=[0, 0, 0]), r"shrinkage has shape \(3,\)"),
        (lambda: jd.fisher(HUGE, Y), "factoring a covariance needs at most 16384"),
        (lambda: jd.eraser(HUGE, Y), "factoring a covariance needs at most 16384"),
        (lambda: jd.eraser(X, [[Y]]), r"y has shape \(1, 1, 60\).*vmap"),
        (lambda: jd.eraser(X, Y, where=[Y < 2]), r"where has shape \(1, 60\).*vmap"),
        (lambda: jd.erase(jd.eraser(X, Y), WIDE), r"x has shape \(60, 90\).*\(5,\)"),
        (lambda: jd.erase(jd.Eraser(X, X, X), X), "fields have shapes"),
    ],
)
def test_bad_options_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_erase_wants_its_eraser_first():
    with pytest.raises(TypeError, match="eraser must be the result of jd.eraser, not ndarray"):
        jd.erase(X, jd.eraser(X, Y))


def table_with(column, seed=0):
    """Return 500 float64 rows with logistic labels, and one more column that is irrelevant."""
    x, y = overlapping(500, 5, seed=seed)
    return np.c_[f64(x), column], y > 0


DAYS = np.random.default_rng(0).integers(90, size=500)
RAW = {
    "dates": 20240101 + 100 * (DAYS // 30) + DAYS % 30,
    "ids": 123_456_789 + np.arange(500),
    "an hour": 1.7e9 + 40.0 * DAYS,
    "ns": 1.7e18 + 3e14 * DAYS,
}


@pytest.mark.parametrize("column", RAW)
def test_an_irrelevant_raw_column_is_no_obstacle(column):
    x, y = table_with(RAW[column])
    near = x - x[0]
    for fit in *PLANES, functools.partial(jd.fisher, shrinkage=0):
        assert_near(scores64(fit(x, y), x), scores64(fit(near, y), near), 1e-2)
    near[:, 5] /= near[:, 5].std()
    expected = leace64(near, y, near)[:, :5] + x[0, :5]
    assert_close(jd.erase(jd.eraser(x, y), x)[:, :5], expected, atol=2e-3)


@pytest.mark.parametrize("fit", FITS)
def test_a_column_that_float32_planes_cannot_hold_is_named(fit):
    x, y = table_with(1e12 + f64(normal(9, 500)))
    x[:, 5] += 3 * y
    with pytest.raises(ValueError, match="column 5 of x .*centre the data.*x64"):
        fit(x, y)
    with jax.enable_x64(True):
        assert np.isfinite(fit(x, y)[1]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "compiled"])
def test_sentinels_in_wide_x(run, dtype):
    y = np.arange(50) % 2 == 1
    x = np.where(coins(1, 50, 200, p=0.004), 99999999, f64(normal(0, 50, 200)) + y[:, None])
    x = x.astype(dtype)
    assert accuracy64(run(jd.fisher)(x, y), x, y) == 1
    erased = f64(jd.erase(run(jd.eraser)(x, y), x))
    assert np.all(np.abs(erased[y].mean(0) - erased[~y].mean(0)) < 0.02 * x.std(0))
    with jax.enable_x64(True):
        expected = jd.fisher(f64(f32(x)), y, shrinkage=0).w
    assert_near(run(functools.partial(jd.fisher, shrinkage=0))(f32(x), y).w, expected, 1e-5)


@pytest.mark.parametrize("size", [1e4, 1e9])
@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "compiled"])
def test_repeated_columns_of_unequal_size_share_their_weight(run, size):
    y = coins(0, 200)
    x = f32((normal(1, 200, 6) + 0.7 * y[:, None]) * [size, 1 / size, 1, 1, 1, 1])
    repeated, units = np.c_[x, x[:, :2]], f64(x).std(axis=0)
    w = fisher64(x / units, y, 0)[0] / units / [2, 2, 1, 1, 1, 1]
    assert_close(
        run(functools.partial(jd.fisher, shrinkage=0))(repeated, y).w, np.r_[w, w[:2]], atol=0
    )
    erased = f64(jd.erase(run(jd.eraser)(repeated, y), repeated))[:, :6]
    assert_close(erased / units, leace64(x / units, y, x / units), atol=1e-5)


def test_rows_too_far_out_for_float64_are_refused():
    x = f64(X) * np.where(np.arange(60) == 3, 1e25, 1)[:, None]
    for fit in jd.eraser, functools.partial(jd.fisher, shrinkage=0):
        with pytest.raises(ValueError, match="mask the far rows"):
            fit(f32(x), Y)


@each_shape
@settings(max_examples=10)
@given(seed=st.integers(0, 1000))
def test_auto_gives_the_same_scores_in_any_units(x, seed):
    moved = (f64(x) + normal(seed, x.shape[1])) * 10.0 ** (3 * normal(seed + 1, x.shape[1]))
    assert_near(scores64(jd.fisher(moved, Y), moved), scores64(jd.fisher(x, Y), x), 1e-4)


def test_auto_gives_a_constant_column_no_weight():
    assert jd.fisher(np.c_[X, np.full(60, 0.1)], Y).w[-1] == 0


def held_out(x, y, n, splits):
    """Return the mean accuracy of "auto" after n rows, and that of the better of its peers."""
    peers = LinearDiscriminantAnalysis(), LinearDiscriminantAnalysis("lsqr", shrinkage="auto")
    rng, found = np.random.default_rng(0), []
    while len(found) < splits:
        train, test = np.split(rng.permutation(len(x)), [n])
        if 2 <= y[train].sum() <= n - 2:
            ours = accuracy64(jd.fisher(x[train], y[train]), x[test], y[test])
            found.append(
                [ours, *(p.fit(x[train], y[train]).score(x[test], y[test]) for p in peers)]
            )
    ours, *theirs = np.mean(found, axis=0)
    return ours, max(theirs)


def kind_of_data(kind):
    y = coins(0, 2000)
    if kind == "unequal units":
        return (f64(normal(1, 2000, 300)) + 0.2 * y[:, None]) * np.tile([40, 1, 1], 100), y
    if kind == "mixed channels":
        x = (f64(normal(1, 2000, 32)) + 0.7 * y[:, None]) @ normal(2, 32, 32)
        return x - x.mean(axis=1, keepdims=True), y
    x, y = (load_digits if kind == "pixels" else load_breast_cancer)(return_X_y=True)
    return x, y % 2 == 1


@pytest.mark.filterwarnings("ignore:Variables are collinear")
@pytest.mark.parametrize(
    ("kind", "n", "splits"),
    [
        ("unequal units", 200, 3),
        ("mixed channels", 600, 3),
        ("pixels", 100, 10),
        ("cancer", 10, 30),
        ("cancer", 30, 20),
    ],
)
def test_auto_is_within_two_points_of_the_better_peer(kind, n, splits):
    ours, theirs = held_out(*kind_of_data(kind), n, splits)
    assert ours > theirs - 0.02


def test_auto_is_not_misled_by_the_repeats_of_a_bootstrap():
    x, y = kind_of_data("unequal units")
    counts = np.random.default_rng(0).poisson(size=200)
    margins = scores64(jd.fisher(x[:200], y[:200], sample_weight=counts), x[200:]) * (
        2 * y[200:] - 1
    )
    assert np.mean(np.logaddexp(0, -margins)) < np.log(2)
