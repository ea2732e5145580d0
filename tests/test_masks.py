"""Masks of large x: what they cost in a direct call, and that they give what slicing does."""

import functools

import numpy as np
import pytest
from scipy import sparse

import jaxdisc as jd

from helpers import assert_close, coins, f64, normal, peak_memory

N, D = 20_000, 40
X = normal(0, N, D)
SCORE = X @ normal(1, D)
Y, APART = SCORE + 3 * normal(2, N) > 0, np.abs(SCORE) > 1
JOBS = {
    "logistic": (jd.solve, Y),
    "hinge": (functools.partial(jd.solve, loss=jd.losses.hinge), Y),
    "l1": (functools.partial(jd.solve, l1_ratio=1.0, C=0.1), Y),
    "unpenalised": (functools.partial(jd.solve, C=np.inf), Y),
    "softmax": (jd.solve_softmax, Y * (1 + (X[:, 0] > normal(3, N)))),
    "max_margin": (jd.max_margin, SCORE > 0),
}


def assert_same_w(result, expected):
    assert np.all(result.status == jd.Status.CONVERGED)
    w, best = f64(result.plane.w), f64(expected.plane.w)
    assert np.linalg.norm(w - best) <= 2e-2 * np.linalg.norm(best)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("share", [0.05, 0.8])
@pytest.mark.parametrize("filler", [None, 500.0, 1e30, np.nan])
def test_a_mask_gives_what_a_slice_does(job, share, filler):
    (solver, y), kept = JOBS[job], coins(4, N, p=share) & APART
    x = X if filler is None else np.where(kept[:, None], X, np.float32(filler))
    result, expected = solver(x, y, where=kept), solver(X[kept], y[kept])
    assert_same_w(result, expected)
    weights, own = (f64(r.witness if job == "max_margin" else r.dual) for r in (result, expected))
    assert weights.shape[-1] == N
    assert_close(weights[..., kept].sum(axis=-1), own.sum(axis=-1), 1e-2)
    removed = np.arange(3)[:, None] == y[~kept] if job == "softmax" else 0
    assert np.all(weights[..., ~kept] == removed)


def test_folds_of_few_sparse_rows_keep_their_own():
    folds = coins(5, 2, N, p=0.1)
    result = jd.solve(sparse.csr_array(X), Y, sample_weight=2.0 * folds)
    for i, kept in enumerate(folds):
        expected = jd.solve(X[kept], Y[kept], C=2.0)
        assert_close(result.objective[i], expected.objective, 1e-4)
        assert np.all(f64(result.dual[i])[~kept] == 0)


def test_a_bad_row_among_few_is_named_by_its_place_in_x():
    x, kept = X.copy(), np.arange(N) % 10 == 0
    x[1230, 3] = np.nan
    with pytest.raises(ValueError, match="1230"):
        jd.solve(x, Y, where=kept)


@pytest.mark.parametrize("share", [0.05, 0.9])
def test_a_mask_copies_no_more_than_the_few_rows_that_it_keeps(share):
    x, kept = normal(6, 100_000, 200), coins(7, 100_000, p=share)
    y = x[:, 0] + normal(8, len(x)) > 0
    unmasked, masked = (peak_memory(jd.solve, x, y, where=where) for where in (None, kept))
    assert masked < share * unmasked + x.nbytes / 4
