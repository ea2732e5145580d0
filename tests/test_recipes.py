"""Each recipe of the manual, run as printed and compared with an independent reference."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import Perceptron
from sklearn.svm import SVC

import jaxdisc as jd

from helpers import assert_close, f64, largest_margin, logistic_optimum, signs

PAGE = Path(__file__).parents[1] / "docs/recipes.md"
TEXT = PAGE.read_text("utf-8")
#: The code under each heading, after enough blank lines that a traceback points into the page.
CODE = {
    found[1]: compile("\n" * TEXT.count("\n", 0, found.start(2)) + found[2], PAGE, "exec")
    for found in re.finditer(r"(?ms)^#+ (.*?)$.*?^```python\n(.*?)^```", TEXT)
}


@pytest.fixture(autouse=True)
def default_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@functools.cache
def recipe(heading):
    """Run one recipe after the page's first block alone, and return its variables."""
    if "torch" in CODE[heading].co_names:
        pytest.importorskip("torch")
    names = {}
    exec(CODE["Recipes"], names)
    exec(CODE[heading], names)
    return SimpleNamespace(**names)


def augmented(x):
    return np.c_[x, np.ones(len(x))]


def optimum(x, y, **options):
    return np.append(*logistic_optimum(x, y, **options))


def hessian(x, w_hat):
    """Return the Hessian of the summed logistic loss in (w, b)."""
    p = expit(augmented(x) @ w_hat)
    return augmented(x).T * (p * (1 - p)) @ augmented(x)


def assert_near(actual, expected, share):
    assert np.linalg.norm(f64(actual) - expected) <= share * np.linalg.norm(expected)


def test_no_block_is_left_out():
    assert len(CODE) == TEXT.count("```python")


@pytest.mark.parametrize("heading", list(CODE)[1:])
def test_assertions_hold(heading):
    recipe(heading)


def test_influence_is_the_closed_form():
    r = recipe("Influence and leave-one-out")
    w_hat = optimum(r.x, r.y, C=1.0)
    pull = (r.y - expit(augmented(r.x) @ w_hat))[:, None] * augmented(r.x)
    curvature = hessian(r.x, w_hat) + np.diag([1, 1, 1, 1, 0])
    assert_near(r.influence, pull @ np.linalg.solve(curvature, augmented(r.new)[0]), 1e-3)


def test_leave_one_out_is_a_refit_without_each_row():
    r = recipe("Influence and leave-one-out")
    refits = np.array([optimum(r.x, r.y, C=1.0, weight=kept) for kept in 1 - np.eye(len(r.x))])
    assert_close(r.change, (optimum(r.x, r.y, C=1.0) - refits) @ augmented(r.new)[0], 0, 1e-5)


def test_the_kernel_machine_scores_new_points_as_libsvm_does():
    r = recipe("Kernels")
    svc = SVC(C=10.0, gamma="auto", tol=1e-8).fit(r.x, r.outside)
    assert_near(jd.decision(r.svm.plane, r.features), svc.decision_function(r.new), 1e-2)


def test_columns_of_zeros_and_masked_rows_change_no_optimum():
    r, sizes = recipe("Recipes"), np.array([(200, 4), (120, 2), (50, 3)])
    rows, columns = np.arange(200) < sizes[:, :1], np.arange(4) < sizes[:, 1:]
    padded = np.where(columns[:, None], r.x, 0)
    planes = jax.vmap(lambda x, kept: jd.solve(x, r.y, where=kept).plane)(padded, rows)
    assert not planes.w[~columns].any()
    for (n, d), w, b in zip(sizes, *map(f64, planes), strict=True):
        assert_near(np.append(w[:d], b), optimum(r.x[:n, :d], r.y[:n], C=1.0), 1e-2)


def test_no_planes_have_a_wider_lead():
    r = recipe("The largest margin of K classes")
    points, unit = augmented(r.wine), np.eye(r.K)
    leads = [
        np.kron(unit[own] - unit[other], point)
        for point, own in zip(points, r.label, strict=True)
        for other in range(r.K)
        if other != own
    ]
    largest = largest_margin(np.array(leads), np.ones(len(leads)), fit_intercept=False)
    W, own = f64(jd.to_augmented(r.planes)), unit[r.label] == 1
    scores = points @ W.T
    lead = scores[own] - np.where(own, -np.inf, scores).max(axis=1)
    assert_close(lead.min() / np.linalg.norm(W), largest, rtol=2e-4)
    assert_close(r.widest.lower, largest, rtol=2e-4)


def test_the_perceptron_is_rosenblatts():
    r = recipe("The perceptron and its mistake bound")
    w_hat, mistakes = np.zeros(5), 0
    for row in (signs(r.side)[:, None] * augmented(r.x))[r.stream[:, 0]]:
        if row @ w_hat <= 0:
            w_hat, mistakes = w_hat + row, mistakes + 1
    theirs = Perceptron(shuffle=False, tol=None, max_iter=50).fit(r.x, r.side)
    assert r.mistakes == mistakes
    assert_near(jd.to_augmented(r.end.plane), w_hat, 1e-5)
    assert_near(jd.to_augmented(r.end.plane), np.append(theirs.coef_, theirs.intercept_), 1e-5)
    assert_close(r.gamma, largest_margin(augmented(r.x), r.side, False), rtol=1e-3)


def test_the_torch_hook_projects_keeps_gradients_and_comes_off():
    r = recipe("Steering a PyTorch model")
    h = f64(r.model[:2](r.inputs).detach().numpy())
    positive, negative = h[r.y].mean(axis=0), h[~r.y].mean(axis=0)
    w = (positive - negative) / np.linalg.norm(positive - negative)
    expected = h + np.outer(2 - (h - (positive + negative) / 2) @ w, w)
    assert not np.allclose(h, expected, atol=0.1)
    assert_close(r.steered.detach().numpy(), expected, atol=1e-5)
    assert_close(jd.project(r.plane, h, offset=2.0), expected, atol=1e-5)
    r.steered.sum().backward()
    assert r.model[0].weight.grad.any()
