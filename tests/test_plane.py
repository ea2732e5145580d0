"""What `CONVERGED` promises of w and of the hinge's multipliers, against exact solvers."""

import warnings

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.svm import SVC

import jaxdisc as jd
from jaxdisc import Status

from helpers import (
    assert_close,
    coins,
    column,
    f32,
    f64,
    margin64,
    normal,
    objective64,
    overlapping,
    pick,
    signs,
    unscaled,
    working,
)
from oracles import exact
from oracles.families import Problem
from oracles.hinge import check_solution
from oracles.margins import check_bounds

pytestmark = pytest.mark.usefixtures("way")

ROWS, COLUMNS = 2000, 10
CS = 10.0 ** np.arange(-10, 5, 2)
SMOOTH = [loss for loss in exact.LOSSES if loss != "hinge"]
POSITIVES = [1000, 100, 20, 2]


def shifted(seed, positives, shift=1.0):
    """Return Gaussian rows whose positives lie to one side in the first feature."""
    y = np.random.default_rng(seed).permutation(ROWS) < positives
    return f32(normal(seed, ROWS, COLUMNS) + shift * np.outer(y, np.arange(COLUMNS) == 0)), y


def solver(loss):
    return lambda x, y, C: jd.solve(x, y, loss=getattr(jd.losses, loss), C=C)


def assert_right(result, x, y, loss, C, rtol=1e-4, kept=True):
    """Hold w to the exact optimum, which the result only helps to find."""
    assert result.status == Status.CONVERGED
    data = f64(x), signs(y), f64(working(C)) * kept
    start = *map(f64, result.plane), f64(result.dual)
    if loss == "hinge":
        best = exact.hinge_optimum(*data, True, start)
    else:
        best = exact.smooth_optimum(*data, loss, True, start)
    assert exact.norm(f64(result.plane.w) - best.w) <= rtol**0.5 * exact.norm(best.w)
    return best


@pytest.mark.parametrize("positives", POSITIVES)
@pytest.mark.parametrize("loss", exact.LOSSES)
def test_w_is_right_for_any_C_and_any_share_of_positives(loss, positives):
    for seed, C in enumerate(CS):
        x, y = shifted(seed, positives, shift=1 + 3 * (seed % 2))
        assert_right(solver(loss)(x, y, f32(C)), x, y, loss, C)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_w_is_right_in_a_batch(loss, rtol):
    x, positives = working(normal(0, 600, 5)), np.array([300, 30, 6, 1])
    y = np.argsort(np.argsort(-x[:, 0] - normal(1, 600)))[None] < positives[:, None]
    result = jax.device_get(jd.solve(x, y, loss=getattr(jd.losses, loss), C=working(CS)[:, None]))
    for i, j in np.ndindex(result.status.shape):
        assert_right(pick(result, (i, j)), x, y[j], loss, CS[i], rtol)


def test_the_intercept_alone_does_not_end_a_solve():
    x, y = column([1] + [1, 0] * 9 + [1]), np.arange(20) == 0
    assert_close(jd.solve(x, y, C=1e-6).plane.w, [4.5e-7], 1e-2)


@pytest.mark.parametrize("loss", exact.LOSSES)
@pytest.mark.parametrize("unit", [1e-4, 1e-8])
def test_small_features_give_the_right_direction(loss, unit):
    for seed in range(3):
        x, y = shifted(seed, 100, shift=3)
        assert_right(solver(loss)(f32(unit * x), y, f32(1)), f32(unit * x), y, loss, 1)


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
@pytest.mark.parametrize("loss", exact.LOSSES)
def test_scores_that_underflow_prove_no_wrong_plane(loss):
    x, y = shifted(0, 100, shift=3)
    # With features this small, w is in proportion to them.
    expected = f64(solver(loss)(f32(1e-8 * x), y, f32(1)).plane.w) / 1e-8
    for unit in (1e-16, 1e-18, 1e-20, 1e-25):
        result = solver(loss)(f32(unit * x), y, f32(1))
        error = exact.norm(f64(result.plane.w) / unit - expected) / exact.norm(expected)
        assert result.status != Status.CONVERGED or error <= 0.02


def test_the_hinge_gives_exactly_no_plane_where_that_is_best():
    for seed in range(10):
        x, y = shifted(seed, 100)
        result = solver("hinge")(x, y, f32(1))
        assert not assert_right(result, x, y, "hinge", 1).w.any()
        assert result.plane.b == -1 and result.objective == 200


@pytest.mark.parametrize("loss", exact.LOSSES)
def test_classes_that_are_copies_of_each_other_give_exactly_no_plane(loss):
    x, y = np.tile(unscaled(normal(0, ROWS // 4, COLUMNS)), (4, 1)), np.arange(ROWS) < ROWS // 4
    for C in (1e-8, 1.0):
        result = solver(loss)(x, y, f32(C))
        assert result.status == Status.CONVERGED and not result.plane.w.any()


@pytest.mark.parametrize("loss", SMOOTH)
def test_columns_without_curvature_do_not_hide_that_w_is_right(loss):
    for seed in range(3):
        x, y = shifted(seed, ROWS // 2, shift=0.05)
        x[:, -1], x[:, 5:8] = 3, np.eye(3)[np.arange(ROWS) % 3]
        assert_right(solver(loss)(x, y, f32(1e3)), x, y, loss, 1e3)


def test_the_hinge_is_exact_on_unscaled_features():
    for seed in range(5):
        x, y = overlapping(ROWS, COLUMNS, seed=seed)
        x, y = unscaled(x, seed=seed), y > 0
        result = solver("hinge")(x, y, f32(1))
        best = assert_right(result, x, y, "hinge", 1, rtol=1e-7)
        np.testing.assert_array_equal(result.dual > 0, best.alpha > 0)


def test_the_multipliers_mark_the_support_points_of_a_kernel_machine():
    points = f64(normal(0, 300, 6))
    y = np.sum(points[:, :3] ** 2, axis=1) + normal(1, 300) / 2 > 2.4
    kernel = np.exp(-cdist(points, points, "sqeuclidean") / 6)
    result = jd.solve(f32(np.linalg.cholesky(kernel)), y, loss=jd.losses.hinge, C=10)
    theirs = SVC(kernel="precomputed", C=10, tol=1e-9).fit(kernel, y)
    np.testing.assert_array_equal(np.flatnonzero(result.dual), np.sort(theirs.support_))


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
def test_proofs_count_the_rounding_of_large_offsets():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(40, 24, 100))
    x = f32(z + 8e5 * rng.choice([-1, 0, 1], (40, 1, 100)))
    y = z[..., 0] > np.median(z[..., 0], axis=1, keepdims=True)

    for k in range(len(x)):
        solution, bounds = jd.solve(x[k], y[k], loss=jd.losses.hinge), jd.max_margin(x[k], y[k])
        centred = f64(x[k]) - f64(x[k]).mean(axis=0)
        svc = SVC(kernel="linear", tol=1e-9).fit(centred, y[k])
        least = objective64((svc.coef_[0], svc.intercept_[0]), centred, y[k], "hinge")
        assert objective64(solution.plane, x[k], y[k], "hinge") - least <= solution.gap
        assert bounds.lower <= margin64(bounds.plane, x[k], y[k])
        problem = Problem(x[k], f32(signs(y[k])), np.ones(24, bool), f32(np.ones(24)), f32(1))
        check_solution(problem, solution, "hinge", True)
        check_bounds(problem, bounds, True, True)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_far_row_that_a_neighbour_keeps_stalls_no_other_problem(loss):
    for seed in range(4):
        (x, y), where = overlapping(600, 40, seed=seed), coins(seed, 12, 600, p=0.8)
        x[:, ::4] *= 3e4
        x[seed], where[:, seed] = 1e9, np.arange(12) == 0
        with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
            result = jax.device_get(
                jd.solve(x, y, loss=getattr(jd.losses, loss), where=where, max_steps=200)
            )
        assert np.all(result.status[1:] == Status.CONVERGED)
        assert_right(pick(result, 1), x, y, loss, 1, kept=where[1])
