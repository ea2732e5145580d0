"""One-hot columns add up to 1. With many rows, a plain sum's bias would hide that."""

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxdisc as jd
from jaxdisc._linalg.double_word import exact_mean
from jaxdisc._linalg.factor import rank_revealing_factor
from jaxdisc._runtime import convert

import closed_forms64
from closed_forms64 import assert_near, midplane64
from helpers import f32, f64, logistic_optimum, normal


def table(n):
    """Return four Gaussian columns and three one-hot ones, sorted by category, and labels."""
    category = np.sort(np.random.default_rng(0).integers(0, 3, n))
    x = f32(np.c_[normal(1, n, 4), np.eye(3)[category]])
    return x, x[:, 0] + category + normal(2, n) > 1


def fisher64(x, y, a):
    """Solve on the columns' range, which is all but the sum of the last three."""
    basis = np.linalg.svd(f64([[0, 0, 0, 0, 1, 1, 1]]))[2][1:]
    z = f64(x) - np.where(y[:, None], f64(x)[y].mean(0), f64(x)[~y].mean(0))
    covariance = z.T @ z / len(z)
    shrunk = (1 - a) * covariance + a * np.trace(covariance) / 7 * np.eye(7)
    return np.linalg.solve(basis @ shrunk @ basis.T, basis @ midplane64(x, y)[0]) @ basis


@pytest.mark.parametrize("n", [1000, 100_000])
def test_closed_forms(n, rtol):
    x, y = table(n)
    x = x.astype(jax.numpy.result_type(float))
    for a in (0, 1e-12, 1e-6, 0.1):
        assert_near(jd.fisher(x, y, shrinkage=a).w, fisher64(x, y, a), rtol)
    assert_near(jd.fisher(x, y).w, closed_forms64.fisher64(x, y, "auto")[0], 1e-4)
    result = jd.solve(jd.erase(jd.eraser(x, y), x), y)
    assert result.status == jd.Status.CONVERGED and not result.plane.w.any()


def test_a_real_difference_along_a_null_direction_is_kept():
    x, y = table(1000)
    x[:, 6] += 0.01 * y
    z = f64(x) - np.where(y[:, None], f64(x)[y].mean(0), f64(x)[~y].mean(0))
    ridge = 1e-4 * np.sum(z * z) / z.size
    assert_near(np.sum(jd.fisher(x, y, shrinkage=1e-4).w[4:]), 0.01 / ridge, 1e-3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_mean_difference(form, monkeypatch):
    monkeypatch.setattr(convert, "SMALL_MATRIX", 0)
    x, y = table(100_000)
    x = np.pad(x, [(0, 0), (0, 12)])
    assert_near(jd.mean_difference(form(x), y).w, midplane64(x, y)[0], 1e-6)


@pytest.mark.parametrize("n", [1000, 20_000])
def test_no_penalty_gives_the_least_w(n):
    x, y = table(n)
    w, _ = logistic_optimum(x[:, :-1], y)
    result = jd.solve(x, y, C=np.inf)
    assert result.status == jd.Status.CONVERGED
    assert_near(result.plane.w, np.r_[w[:4], np.r_[w[4:], 0] - w[4:].sum() / 3], 1e-2)


def test_compiled_sums_and_factors_of_a_million_rows():
    x, _ = table(1_000_000)
    share, mean = np.full(len(x), 1e-6, np.float32), f32(f64(x).mean(0))
    assert_near(jax.jit(exact_mean)(x, share), f64(x).mean(0), 2e-7)
    sizes = np.linalg.svd(f64(jax.jit(rank_revealing_factor)(x, share, mean)))[1]
    assert sizes[-1] < 5e-7 and sizes[-2] > 0.5


@pytest.mark.parametrize("classes", [2, 4])
def test_a_solver_converges_to_zero_on_erased_rows(classes, rtol):
    y = np.arange(1000) % classes
    x = f64(normal(0, 1000, 50)) + f64(normal(1, classes, 50))[y]
    erased = jd.erase(jd.eraser(x, y == np.arange(classes)[:, None]), x)
    kept = (jd.solve if classes == 2 else jd.solve_softmax)(erased, y)
    assert kept.status == jd.Status.CONVERGED and not kept.plane.w.any()
    assert np.abs(kept.plane.b).max() < 1e-5


@pytest.mark.parametrize("loss", [jd.losses.logistic, jd.losses.squared_hinge])
def test_a_constant_column_keeps_no_solve_from_zero(loss):
    # Each labeling has the same share of positives in both categories.
    x = f32(np.c_[np.eye(2)[np.arange(140) % 2], np.full(140, 0.7)])
    y = np.arange(140) // 2 < np.arange(1, 70)[:, None]
    result = jd.solve(x, y, loss=loss, sample_weight=0.3 * np.ones(140))
    assert np.all(result.status == jd.Status.CONVERGED) and not result.plane.w.any()
