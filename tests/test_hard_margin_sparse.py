"""`max_margin` and `separability` on sparse x, and on dense x that is too large to factor."""

import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from scipy import sparse
from test_max_margin import check_margin, check_proof, check_verdict

import jaxdisc as jd
from jaxdisc import Verdict
from jaxdisc._runtime import convert, costs

from helpers import (
    EPS,
    KINDS,
    coins,
    f32,
    highs_separates,
    largest_margin,
    pick,
    separable,
    small_problems,
    spec,
)


@pytest.fixture(autouse=True, scope="module")
def keep_sparse():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "SMALL_MATRIX", 0)
        yield


def check_overlap(result, x, y, fit_intercept=True):
    """Sparse sums are centred afterwards, so `upper` also allows for eps² of the rows' size."""
    allowance = 8 * EPS**2 * np.linalg.norm(x, axis=1).max()
    assert result.upper >= 0
    check_verdict(
        result._replace(upper=max(result.upper - allowance, 0)), x, y, False, fit_intercept
    )


def text(n, d, seed=0, dtype=np.float32):
    """Return TF-IDF rows of words with Zipf's frequencies, and labels from a plane."""
    rng, frequency = np.random.default_rng(seed), 1 / np.arange(1, d + 1)
    words = rng.choice(d, 10 * n, p=frequency / frequency.sum())
    counts = sparse.csr_array((np.ones(10 * n), (np.arange(10 * n) // 10, words)), (n, d))
    x = counts * np.log((1 + n) / (1 + (counts > 0).sum(axis=0)))
    x = (x / np.sqrt((x * x).sum(axis=1))[:, None]).tocsr()
    return x.astype(dtype), x @ rng.normal(size=d) > 0


def one_hot(n, levels, noise, seed=0):
    rng = np.random.default_rng(seed)
    x = sparse.hstack([sparse.eye_array(k).tocsr()[rng.integers(k, size=n)] for k in levels])
    score = x @ rng.normal(size=sum(levels)) + noise * rng.normal(size=n)
    return x.tocsr().astype(np.float32), score > np.median(score)


def repeated(x, y, count):
    """Return the data with its first rows again, under the other label."""
    return sparse.vstack([x, x[:count]]).tocsr(), np.r_[y, ~y[:count]]


@pytest.mark.parametrize(
    ("n", "levels"), [(300, (20, 9, 5)), (3000, (6, 5, 4)), (60, (70, 9, 5))], ids=str
)
@pytest.mark.parametrize("noise", [0, 3])
def test_one_hot_tables(n, levels, noise):
    x, y = one_hot(n, levels, noise)
    result, dense = jax.device_get(jd.max_margin(x, y)), x.toarray()
    if highs_separates(dense, y):
        check_margin(result, dense, y, largest_margin(dense, y))
    else:
        check_overlap(result, dense, y)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_margin_of_text(fit_intercept):
    x, y = text(80, 500)
    result, dense = jax.device_get(jd.max_margin(x, y, fit_intercept=fit_intercept)), x.toarray()
    check_margin(result, dense, y, largest_margin(dense, y, fit_intercept), 1e-4, fit_intercept)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_text_is_separable_unless_a_document_has_both_labels(count, fit_intercept, dtype):
    x, y = repeated(*text(500, 2000, dtype=dtype), count)
    result = jax.device_get(jd.separability(x, y, fit_intercept=fit_intercept))
    if count:
        check_overlap(result, x.toarray(), y, fit_intercept)
    else:
        check_verdict(result, x.toarray(), y, True, fit_intercept)


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
def test_rounding_sparse_x_makes_no_verdict():
    x, y = repeated(*text(50, 200, dtype=float), 1)
    x.data[-1] *= 1 + 1e-9
    assert jd.separability(x.astype(np.float32), y).verdict == Verdict.NOT_SEPARABLE
    assert jd.separability(x, y).verdict == Verdict.UNDECIDED


def test_empty_documents_overlap():
    x, y = text(50, 200, dtype=float)
    x, y = sparse.vstack([x, sparse.csr_array((2, 200))]).tocsr(), np.r_[y, True, False]
    check_verdict(jax.device_get(jd.separability(x, y)), x.toarray(), y, False)


def test_a_full_column_may_have_any_offset_and_unit():
    x, y = one_hot(300, (20, 9), 3)
    x = sparse.hstack([x, f32(1e-6 * (1e4 + y))[:, None]]).tocsr()
    check_verdict(jax.device_get(jd.separability(x, y)), x.toarray(), y, True)


@pytest.mark.parametrize("compiled", [False, True], ids=["numpy", "compiled"])
def test_a_batch_with_masks_and_a_row_of_nan(compiled):
    x, y = repeated(*text(60, 300), 1)
    x.data[x.indptr[5]] = np.nan
    labels, where = np.stack([y, np.r_[y[:-1], y[0]]]), coins(0, 61, p=0.9)
    where[[0, 5, 60]] = True, False, True
    if compiled:
        result = jax.jit(jd.separability)(BCOO.from_scipy_sparse(x), labels, where=where)
    else:
        result = jd.max_margin(x, labels, where=where)
    dense, labels = x.toarray()[where], labels[:, where]
    result = result._replace(witness=np.asarray(result.witness)[:, where])
    check_overlap(pick(result, 0), dense, labels[0])
    check_verdict(pick(result, 1), dense, labels[1], True)


def test_memory_follows_the_nonzeros():
    x, y = repeated(*text(20_000, 40_000), 1)
    tracemalloc.start()
    try:
        result = jd.separability(x, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.verdict == Verdict.NOT_SEPARABLE
    assert peak <= 20 * (x.data.nbytes + x.indices.nbytes)


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
@settings(max_examples=30)
@given(data=st.data())
def test_matrix_free_verdicts_agree_with_highs(data):
    x, y = data.draw(small_problems(data.draw(st.sampled_from(KINDS))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "LARGEST_SQUARE", 0)
        result = jax.device_get(jd.max_margin(x, y, max_steps=300))
    check_proof(result, x, y)
    assert result.verdict == (Verdict.SEPARABLE if highs_separates(x, y) else Verdict.NOT_SEPARABLE)
    assert not result.separable or result.lower <= largest_margin(x, y) * (1 + 2e-9)


@pytest.mark.parametrize("shape", [(200, 40), (40, 200)], ids=str)
def test_dense_x_with_no_room_for_a_hessian(shape, monkeypatch):
    monkeypatch.setattr(costs, "LARGEST_SQUARE", 16)
    x, y = separable(*shape)
    check_margin(jax.device_get(jd.max_margin(x, y)), x, y, largest_margin(x, y))
    x[1], y[1] = x[0], 1 - y[0]
    check_verdict(jax.device_get(jd.separability(x, y)), x, y, False)


def test_no_size_is_refused_and_no_large_square_is_built():
    program = str(jax.make_jaxpr(jd.max_margin)(spec(16_385, 20_000), spec(16_385)))
    assert "[20000,20000]" not in program and "[16385,16385]" not in program
