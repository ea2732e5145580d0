"""`standard_errors`, against statsmodels and closed forms."""

import jax
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdisc as jd

from helpers import all_nan, assert_close, coins, compilations, f32, f64, normal, pick

X = normal(0, 300, 4)
Y, OFFSET = X[:, 0] - X[:, 1] + 2 * normal(1, 300) > 0, normal(2, 300)


def reference(x, y, fit_intercept=True, **options):
    """Return statsmodels' errors. It gets standardised columns, whose units are then put back."""
    x = f64(x)
    mean, unit = fit_intercept * x.mean(axis=0), x.std(axis=0)
    z = np.c_[(x - mean) / unit, np.ones((len(x), int(fit_intercept)))]
    covariance = sm.GLM(f64(y), z, sm.families.Binomial(), **options).fit(tol=1e-12).cov_params()
    back = np.r_[
        np.eye(len(unit), z.shape[1]) / unit[:, None], [np.r_[-mean / unit, 1][: len(z.T)]]
    ]
    errors = np.sqrt(np.diag(back @ covariance @ back.T))
    return errors[:-1], errors[-1]


def fitted(x, y, **options):
    return jd.standard_errors(jd.solve(x, y, C=np.inf, **options).plane, x, y, **options)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_it_matches_statsmodels(fit_intercept):
    counts = np.arange(300) % 4
    found = fitted(X, Y, offset=OFFSET, sample_weight=counts, fit_intercept=fit_intercept)
    assert_close(found, reference(X, Y, fit_intercept, offset=f64(OFFSET), freq_weights=counts))


@pytest.mark.parametrize(("centre", "spread"), [(2.02e7, 1e4), (1.7e9, 1e6), (1.7e18, 1e13)])
def test_raw_units(centre, spread):
    x = f64(X) * [spread, 1e-6, 1, 1e5] + [centre, 0, 0, 3e5]
    assert_close(fitted(x, Y), reference(x, Y))
    assert_close(jax.jit(fitted)(f32(x), Y), reference(f32(x), Y))


@settings(max_examples=15)
@given(st.integers(0, 99), st.floats(0, 100))
def test_any_plane_is_refined_to_the_optimum(seed, size):
    assert_close(jd.standard_errors((size * normal(seed, 4), size), X, Y), reference(X, Y))


def test_a_two_by_two_table_has_woolfs_formula():
    counts = f64([10, 20, 30, 7])
    errors = fitted([[0], [0], [1], [1]], [0, 1, 0, 1], sample_weight=counts)
    assert_close(errors, (np.sqrt([np.sum(1 / counts)]), np.sqrt(np.sum(1 / counts[:2]))))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_batch_of_labelings_and_masks(compiled):
    y, kept = Y ^ coins(3, 3, 1, 300, p=0.2), coins(4, 2, 300, p=0.8)
    x = f32(np.where(kept.any(axis=0)[:, None], X, np.nan))
    with compilations() as events:
        found = (jax.jit(fitted) if compiled else fitted)(x, y, where=kept)
    assert bool(events) == compiled
    for i, j in np.ndindex(3, 2):
        assert_close(pick(found, (i, j)), reference(X[kept[j]], y[i, 0, kept[j]]))


def test_large_and_sparse_rows():
    x = normal(0, 20_000, 60) * coins(1, 20_000, 60, p=0.05)
    y = x[:, 0] + normal(2, 20_000) > 0
    for form in x, scipy.sparse.csr_array(x):
        assert_close(fitted(form, y), reference(x, y))


def test_dependent_columns_are_not_identified():
    (w, b), found = reference(X, Y), fitted(np.c_[X, X[:, 0] + X[:, 1]], Y)
    assert_close(found, (np.r_[np.inf, np.inf, w[2:], np.inf], b), 1e-4)
    found = fitted(f32(np.c_[X, np.full(300, 7)]), Y)
    assert_close(found, (np.r_[w, np.inf], np.inf))


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_column_that_isolates_a_class_is_not_identified(compiled):
    run, isolated = jax.jit(fitted) if compiled else fitted, Y & (X[:, 2] > 1)
    w, b = reference(X[~isolated], Y[~isolated])
    assert_close(run(f32(np.c_[X, isolated]), Y), (np.r_[w, np.inf], b), 1e-4)
    assert_close(run(f32(np.c_[X, Y]), Y), (np.full(5, np.inf), np.inf))


def test_derivatives_in_x(x64):
    def total(x):
        errors = jd.standard_errors((np.zeros(4), 0.0), x, Y, where=np.arange(300) > 9)
        return errors.w.sum() + errors.b

    x, way = f64(X), f64(normal(5, 300, 4))
    values = [sum(map(np.sum, reference((x + t * way)[10:], Y[10:]))) for t in (-1e-3, 0, 1e-3)]

    def slope(t):
        return jax.grad(lambda t: total(x + t * way))(t)

    first, second = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
    assert_close(first, (values[2] - values[0]) / 2e-3, 1e-3)
    assert_close(second, np.diff(values, 2)[0] / 1e-6, 1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plane": (np.full(4, np.nan), 0)}, "plane holds NaN"),
        ({"offset": np.nan * OFFSET}, "row 0 has offset nan"),
        ({"sample_weight": -np.ones(300)}, "has weight -1"),
        ({"y": np.arange(300) % 3}, "3 distinct labels"),
        ({"x": X[:3], "y": Y[:3]}, "no more features than rows"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        jd.standard_errors(**{"plane": (np.zeros(4), 0), "x": X, "y": Y, **change})


def test_a_bad_problem_is_nan_under_jit():
    found = jax.jit(fitted)(X, np.stack([Y, Y | True]))
    assert all_nan(pick(found, 1)) and np.isfinite(found.w[0]).all()
