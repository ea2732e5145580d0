"""`lda` and `FisherClassifier`, against scikit-learn and float64 NumPy."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxdisc as jd
from jaxdisc.sklearn import FisherClassifier

from closed_forms64 import assert_near, ridge_solve64
from helpers import all_nan, assert_close, coins, compilations, f32, f64, normal, pick, scores64

Y = np.arange(60) % 5 % 4
TALL, WIDE = (normal(0, 60, d) + normal(1, 4, d)[Y] for d in (6, 90))
DEPENDENT = np.c_[TALL, TALL[:, 0] + TALL[:, 1], np.ones(60, np.float32)]
SHAPES = {"tall": TALL, "wide": WIDE, "dependent": DEPENDENT, "narrow": TALL[:, :2]}
each_shape = pytest.mark.parametrize("x", SHAPES.values(), ids=SHAPES)


def lda64(x, y, a):
    x, (classes, y) = f64(x), np.unique(y, return_inverse=True)
    means, priors = (
        f64([x[y == k].mean(axis=0) for k in range(len(classes))]),
        np.bincount(y) / len(y),
    )
    z, shifts = (x - means[y]) / len(x) ** 0.5, means - x.mean(axis=0)
    w = ridge_solve64(np.sqrt(1 - a) * z, shifts, a * np.sum(z * z) / x.shape[1])
    return w, np.log(priors) - np.sum(w * (means + x.mean(axis=0)), axis=1) / 2


@each_shape
@pytest.mark.parametrize("a", [0, 0.2])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_planes(x, a, compiled):
    run = functools.partial(jd.lda, n_classes=4)
    with compilations() as events:
        plane = (jax.jit(run) if compiled else run)(x, Y, shrinkage=a).plane
    assert bool(events) == compiled
    for found, expected in zip(plane, lda64(x, Y, a), strict=True):
        assert_near(found, expected, 1e-4)


@each_shape
def test_the_axes(x):
    axes, explained = jd.lda(x, Y, shrinkage=0.2)[1:]
    means = f64([f64(x)[k == Y].mean(axis=0) for k in range(4)])
    within, count = np.cov((x - means[Y]).T, bias=True), min(3, x.shape[1])
    within = 0.8 * within + 0.2 * np.trace(within) / len(within) * np.eye(len(within))
    values, vectors = scipy.linalg.eigh(np.cov(means[Y].T, bias=True), within)
    v = vectors[:, ::-1].T[:count]
    v = v * -np.sign(v @ (means[0] - x.mean(axis=0)))[:, None]
    assert_close(axes, (v, -v @ x.mean(axis=0)), 1e-4, 1e-5)
    assert_close(explained, values[::-1][:count] / values.sum(), 1e-4)


def test_means_on_a_line_have_one_axis():
    x = TALL - f32([TALL[k == Y].mean(axis=0) for k in range(4)])[Y] + f32(Y)[:, None]
    result = jd.lda(x, Y)
    assert_close(result.explained, [1, 0, 0])
    assert not result.axes.w[1:].any()


@settings(max_examples=20)
@given(st.sampled_from(list(SHAPES)), st.sampled_from(["auto", 0, 0.3]), st.integers(0, 99))
def test_fisher_is_the_case_of_two_classes(shape, a, seed):
    x, y = SHAPES[shape], coins(seed, 60)
    w, b = map(f64, jd.lda(x, y, shrinkage=a).plane)
    assert_close(jd.fisher(x, y, shrinkage=a), (w[1] - w[0], b[1] - b[0]), 1e-4, 1e-6)


@each_shape
@pytest.mark.parametrize("a", ["auto", 0, 0.2])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_fold_that_lacks_a_class(x, a, compiled):
    run = functools.partial(jd.lda, y=Y, shrinkage=a)
    kept = np.stack([Y != 0, Y != 3])
    results = (jax.jit(run) if compiled else run)(x, where=kept)
    for fold, absent in enumerate([0, 3]):
        (w, b), axes, explained = pick(results, fold)
        alone = jd.lda(x[kept[fold]], Y[kept[fold]] - (absent == 0), shrinkage=a)
        assert b[absent] == -np.inf and not w[absent].any()
        assert_close((np.delete(w, absent, 0), np.delete(b, absent)), alone.plane, 1e-3, 1e-4)
        assert_close((axes.w[:2], explained[:2]), (alone.axes.w, alone.explained), 1e-3, 1e-4)


@each_shape
def test_weights_are_repeats(x):
    counts = np.arange(60) % 3
    repeated = jd.lda(x.repeat(counts, 0), Y.repeat(counts))
    assert_close(jd.lda(x, Y, sample_weight=counts), repeated, 1e-3, 1e-4)


def test_auto_gives_the_same_posteriors_in_raw_units():
    x = f64(TALL) * [1e6, 1e-5, 1, 1, 30, 1] + [1.7e9, 0, 0, 0, 2000, 0]
    raw, plain = (jd.probabilities(jd.lda(a, Y).plane, a) for a in (x, TALL))
    assert_close(raw, plain, atol=1e-3)


@pytest.mark.parametrize(("load", "n"), [(load_wine, 20), (load_digits, 50), (load_digits, 500)])
@pytest.mark.filterwarnings("ignore:Only one sample")
def test_auto_is_within_two_points_of_scikit_learns(load, n):
    (x, y), ours, theirs = load(return_X_y=True), [], []
    for train in coins(0, 10, len(x), p=n / len(x)):
        peer = LinearDiscriminantAnalysis("lsqr", "auto").fit(x[train], y[train])
        theirs.append(peer.score(x[~train], y[~train]))
        ours.append(
            np.mean(scores64(jd.lda(x, y, where=train).plane, x).argmax(0) == y, where=~train)
        )
    assert np.mean(ours) > np.mean(theirs) - 0.02


@pytest.mark.parametrize("shape", ["tall", "wide", "narrow"])
def test_derivatives_of_every_field(shape, x64):
    def total(x):
        (w, b), axes, explained = jd.lda(x, Y, shrinkage=0.2, where=Y != 1)
        return (w**2).sum() + b[0] + axes.w.sum() + axes.b.sum() + explained[0]

    x = f64(SHAPES[shape])
    way = f64(normal(5, *x.shape))
    expected = (total(x + 1e-5 * way) - total(x - 1e-5 * way)) / 2e-5
    assert_close(np.sum(jax.jit(jax.grad(total))(x) * way), expected, 1e-5)


def test_bad_labels():
    with pytest.raises(ValueError, match="integers from 0 up, but holds -1"):
        jd.lda(TALL, Y - 1)
    with pytest.raises(ValueError, match="only one class"):
        jd.lda(TALL, 0 * Y + 2)
    with pytest.raises(ValueError, match="at most 16384 classes"):
        jd.lda(TALL, 10**6 * Y)
    results = jax.jit(jax.vmap(lambda y: jd.lda(TALL, y, n_classes=4)))(np.stack([Y, Y + 1]))
    assert all_nan(pick(results, 1)) and np.isfinite(results.plane.b[0]).all()


@parametrize_with_checks([FisherClassifier()])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("a", [0, 0.3])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_estimator_matches_scikit_learn(a, classes):
    x, y = load_wine(return_X_y=True)
    y = np.array(list("abc"))[y % classes]
    ours, theirs = FisherClassifier(a).fit(x, y), LinearDiscriminantAnalysis("lsqr", a).fit(x, y)
    assert_close(ours.predict_proba(x), theirs.predict_proba(x), 0, 1e-8)
    assert ours.predict(x).tolist() == theirs.predict(x).tolist()


def test_transform_matches_scikit_learn_up_to_signs():
    x, y = load_iris(return_X_y=True, as_frame=True)
    ours = FisherClassifier(0, n_components=1).set_output(transform="pandas").fit(x, y)
    theirs = LinearDiscriminantAnalysis("eigen").fit(x, y)
    z = theirs.transform(x)[:, :1]
    assert isinstance(ours.transform(x), pd.DataFrame)
    assert_close(np.abs(ours.transform(x).to_numpy()), np.abs(z - z.mean()), 1e-8)
    assert_close(ours.explained_variance_ratio_, theirs.explained_variance_ratio_[:1])


def test_priors_move_only_the_intercepts():
    plain, moved = (FisherClassifier(priors=p).fit(TALL, Y) for p in (None, [1, 2, 3, 4]))
    assert_close((moved.coef_, moved.components_), (plain.coef_, plain.components_), 0)
    assert_close(moved.intercept_ - plain.intercept_, np.log([0.25, 1, 1.5, 2]), atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"priors": [1, 1]},
        {"priors": [1, 1, 0, 1]},
        {"n_components": 4},
        {"shrinkage": 2},
        {"shrinkage": [0.1]},
    ],
)
def test_a_bad_parameter_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        FisherClassifier(**options).fit(TALL, Y)
