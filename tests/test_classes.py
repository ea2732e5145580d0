"""The scores of K competing planes, and weights in `accuracy` and `auc`."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from sklearn.metrics import accuracy_score, roc_auc_score

import jaxdisc as jd

from helpers import (
    assert_close,
    coins,
    f32,
    f64,
    finite_differences,
    normal,
    peak_memory,
    scores64,
    spec,
    working_memory,
)

X, Y = normal(0, 50, 3), np.arange(50) % 4
PLANES = normal(1, 2, 1, 4, 3), normal(2, 2, 1, 4)
ONE = PLANES[0][0, 0], PLANES[1][0, 0]
KEPT, COUNTS = coins(3, 3, 50, p=0.7), np.random.default_rng(0).poisson(size=(3, 50))
MEASURES = [jd.class_accuracy, jd.softmax_loss, jd.class_margin]


def expected(measure, planes, x, y, weight=1.0):
    f = np.moveaxis(scores64(planes, x), -2, -1)
    own = np.arange(f.shape[-1]) == np.asarray(y)[:, None]
    weight = weight + np.zeros(f.shape[:-1])
    if measure is jd.class_margin:
        leads = f.sum(-1, where=own) - f.max(-1, where=~own, initial=-np.inf)
        return np.where(weight > 0, leads, np.inf).min(-1) / np.linalg.norm(
            planes[0], axis=(-2, -1)
        )
    terms = (
        f.argmax(-1) == y
        if measure is jd.class_accuracy
        else -log_softmax(f, -1).sum(-1, where=own)
    )
    return np.sum(weight * terms, -1) / weight.sum(-1)


@pytest.mark.parametrize("x", [X, X[0], X.reshape(5, 10, 3)], ids=lambda x: str(x.shape))
def test_probabilities(x, measured):
    f = np.moveaxis(scores64(PLANES, x.reshape(-1, 3)), 2, -1).reshape(2, 1, *x.shape[:-1], 4)
    assert_close(jd.probabilities(PLANES, x), softmax(f, axis=-1))


@pytest.mark.parametrize("measure", MEASURES)
def test_folds_whose_removed_rows_hold_anything(measure, measured):
    used = KEPT.any(axis=0)
    x, y = f32(np.where(used[:, None], X, np.nan)), np.where(KEPT, Y, -7)
    assert_close(measure(PLANES, x, y, where=KEPT), expected(measure, PLANES, X, Y, KEPT))
    assert_close(measure(ONE, X, Y), expected(measure, ONE, X, Y))
    assert np.isnan(measure(ONE, x, Y)) and np.isnan(measure(ONE, X, Y, where=Y < 0))


@pytest.mark.parametrize("measure", MEASURES[:2])
def test_weights(measure, measured):
    found = measure(PLANES, X, Y, sample_weight=COUNTS, where=KEPT[0])
    assert_close(found, expected(measure, PLANES, X, Y, COUNTS * KEPT[0]))


@pytest.mark.parametrize("measure", MEASURES)
def test_many_blocks_of_dense_and_sparse_rows(measure, measured):
    x = normal(0, 30_001, 80) * coins(1, 30_001, 80, p=0.05)
    planes, y, kept = (
        (normal(2, 2, 50, 80), normal(3, 2, 50)),
        np.arange(len(x)) % 50,
        coins(4, len(x)),
    )
    for form in x, scipy.sparse.csr_array(x):
        assert_close(
            measure(planes, form, y, where=kept), expected(measure, planes, x, y, kept), 1e-4
        )
        if measure is jd.class_margin:
            chances = softmax(scores64(planes, x), axis=1).swapaxes(1, 2)
            assert_close(jd.probabilities(planes, form), chances, 1e-4, 1e-9)


def test_an_absent_class(measured):
    planes = ONE[0], np.where(np.arange(4) == 3, -np.inf, ONE[1])
    three = ONE[0][:3], ONE[1][:3]
    assert_close(jd.probabilities(planes, X), np.c_[jd.probabilities(three, X), np.zeros(50)])
    assert_close(jd.softmax_loss(planes, X, Y % 3), expected(jd.softmax_loss, three, X, Y % 3))
    assert (jd.softmax_loss(planes, X, Y), jd.class_margin(planes, X, Y)) == (np.inf, -np.inf)
    assert_close(jd.class_accuracy(planes, X, Y), np.mean(scores64(three, X).argmax(0) == Y))
    assert jd.class_margin((np.ones((2, 3)), [0, -np.inf]), X, 0 * Y) == np.inf
    gradient = jax.grad(jd.softmax_loss)(jax.tree.map(f32, planes), X, Y, where=Y < 3)
    assert np.isfinite(gradient[0]).all() and gradient[1][3] == 0


def test_a_small_loss_keeps_its_digits(measured):
    assert_close(jd.softmax_loss(([[0.0], [1.0], [0.0]], 0.0), [[40.0]], [1]), 2 * np.exp(-40.0))


@settings(max_examples=20)
@given(st.integers(0, 99), st.sampled_from([1e-25, 1.0, 1e20]))
def test_two_classes_are_one_plane(seed, scale):
    w, b, y = normal(seed, 3), normal(seed + 1), Y % 2
    planes = f32([-w, w]) / 2, f32([-b, b]) / 2
    assert_close(jd.softmax_loss(planes, X, y), jd.margin_loss((w, b), X, y))
    planes = jax.tree.map(lambda a: f32(scale * a), planes)
    assert_close(jd.class_accuracy(planes, X, y), jd.accuracy((w, b), X, y))
    assert_close(jd.class_margin(planes, X, y), 2**0.5 * jd.margin((w, b), X, y))


@pytest.mark.parametrize("measure", MEASURES[1:])
def test_gradients_ignore_a_masked_nan(measure, x64):
    w, b, x = f64(ONE[0]), f64(ONE[1]), np.where(KEPT[0][:, None], f64(X), np.nan)
    found = jax.jit(jax.grad(lambda w, b, x: measure((w, b), x, Y, where=KEPT[0]), (0, 1, 2)))(
        w, b, x
    )
    slopes = finite_differences(
        lambda w, b, x: expected(measure, (w, b), x, Y, KEPT[0]), w, b, f64(X)
    )
    assert_close(found, tuple(slopes), 1e-5, 1e-8)


@pytest.mark.parametrize("measure", MEASURES)
def test_vmap_and_bad_traced_labels(measure):
    labels = f32([Y, Y + 1, Y - 0.5])
    found = jax.jit(jax.vmap(measure, (None, None, 0)))(ONE, X, labels)
    assert_close(found, [expected(measure, ONE, X, Y), np.nan, np.nan])


@pytest.mark.parametrize("measure", MEASURES)
def test_no_table_of_scores_is_held(measure):
    planes, n = (spec(10, 100, 16), spec(10, 100)), 1_000_000
    run = measure if measure is jd.class_accuracy else jax.grad(lambda *a: measure(*a).sum())
    assert working_memory(run, planes, spec(n, 16), spec(n, dtype=np.int32)) < 0.1 * 4000 * n
    x, y = normal(0, 100_000, 16), np.arange(100_000) % 100
    assert peak_memory(measure, (normal(1, 10, 100, 16), 0.0), x, y) < 0.25 * 4000 * len(x)


@pytest.mark.parametrize("measure", MEASURES)
def test_input_as_users_hold_it(measure):
    assert_close(measure(ONE, pd.DataFrame(X), pd.Series(Y, dtype="uint8")), measure(ONE, X, Y))
    for arguments, message in [
        ((ONE, X, Y + 1), "integers from 0 to 3, but holds 4"),
        (((X[0], 0.0), X, Y), "a plane for each class"),
        ((PLANES, X, np.tile(Y, (3, 1, 1))), "don't broadcast"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure(*arguments)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: jd.accuracy(ONE, X, Y), "class_accuracy"),
        (lambda: jd.margin_loss(ONE, X, Y), "softmax_loss"),
        (lambda: jd.margin(ONE, X, Y), "class_margin"),
        (lambda: jd.fisher(X, Y), "lda"),
    ],
)
def test_many_labels_get_the_name_of_their_function(call, name):
    with pytest.raises(ValueError, match=f"4 distinct labels.* use {name}"):
        call()


def test_cross_validation_is_two_calls():
    Cs = f32([0.1, 10])[:, None]
    planes = jd.solve_softmax(X, Y, C=Cs, where=KEPT).plane
    found = jd.softmax_loss(planes, X, Y, where=~KEPT)
    assert_close(found, expected(jd.softmax_loss, planes, X, Y, ~KEPT))


def test_a_bootstrap_is_one_call(measured):
    x, y, plane = np.round(2 * X), Y % 2, (f32([1, -1, 0]), 0.0)  # Many scores tie.
    f = scores64(plane, x)
    for ours, theirs, guess in (jd.accuracy, accuracy_score, f > 0), (jd.auc, roc_auc_score, f):
        found = ours(plane, x, y, sample_weight=COUNTS, where=KEPT[0])
        assert_close(found, [theirs(y, guess, sample_weight=c * KEPT[0]) for c in COUNTS])
        spoilt = np.where(COUNTS[0][:, None] > 0, x, np.nan)
        found = ours(plane, spoilt, y, sample_weight=COUNTS[0])
        assert_close(found, theirs(y, guess, sample_weight=COUNTS[0]))
        with pytest.raises(ValueError, match="has weight -1"):
            ours(plane, x, y, sample_weight=COUNTS[0] - 1)
    assert np.isnan(jd.auc(plane, x, y, sample_weight=y))
    slopes = jax.grad(lambda s: jd.auc(plane, x, y, sample_weight=s))(f32(COUNTS[0]))
    assert np.isnan(slopes).all()
