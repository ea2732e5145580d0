"""Warm starts of `solve` change the steps, and never the answer."""

import jax
import numpy as np
import pytest
import scipy.sparse
from test_forms import assert_proved, solve, words

import jaxdisc as jd

from helpers import f32, normal, overlapping, pick, unscaled

SMOOTH = ["logistic", "squared_hinge", "smooth_hinge", "exponential"]


def tall():
    x, y = overlapping(3000, 40)
    return unscaled(x), (x[:, 0] > 0.5) ^ (y * (np.arange(3000) % 30 == 0) > 0)


@pytest.mark.parametrize("loss", SMOOTH)
@pytest.mark.parametrize("form", ["tall", "wide", "sparse"])
def test_a_near_start_halves_the_steps(loss, form):
    x, y = {
        "tall": tall,
        "wide": lambda: words(150, 300),
        "sparse": lambda: words(900, 2000, 0, 0.01),
    }[form]()
    x = scipy.sparse.csr_array(x) if form == "sparse" else x
    cold = solve(x, y, loss, C=10)
    assert solve(x, y, loss, C=10.1, init=cold).steps <= int(cold.steps) // 2


STARTS = {
    "far": lambda w: (1e6 * w, 3e7),
    "huge": lambda w: (3e38 * np.sign(w), 0),
    "reversed": lambda w: (-w, 1),
    "small": lambda w: (1e-3 * w, 0.1),
    "nan": lambda w: (np.nan * w, 0),
    "inf": lambda w: (w, np.inf),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("loss", ["logistic", "exponential", "hinge"])
@pytest.mark.parametrize("shape", [(100, 6), (20, 50)])
def test_any_start_gives_the_optimum(start, loss, shape):
    x, y = overlapping(*shape)
    init = STARTS[start](np.asarray(solve(x, y, loss).plane.w))
    for fit_intercept in True, False:
        result = solve(x, y, loss, init=init, fit_intercept=fit_intercept)
        assert_proved(result, x, y, loss, fit_intercept=fit_intercept)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_start_leaves_no_trace_where_the_optimum_is_zero(loss):
    result = solve([[-1], [1], [-1], [1], [0]], [0, 0, 1, 1, 1], loss, init=([1e-3], 0.3))
    assert result.status == jd.Status.CONVERGED and result.plane.w == 0


def test_starts_make_a_batch():
    x, y = overlapping(100, 6)
    result = jd.solve(x, y, C=f32([[0.1], [1]]), init=(0.1 * normal(0, 9, 6), 0.0))
    assert result.steps.shape == (2, 9)
    assert_proved(pick(result, (0, 4)), x, y, C=0.1)


def test_a_plane_is_tracked_through_a_scan():
    x, y = overlapping(200, 10)
    drifting = x + 0.003 * np.cumsum(normal(1, 5, 200, 10), axis=0)

    def track(plane, x):
        result = jd.solve(x, y, C=10, init=plane)
        return result.plane, result

    results = jax.lax.scan(track, jd.Hyperplane(np.zeros(10, "f"), np.float32(0)), drifting)[1]
    assert np.all(results.steps[1:] <= int(results.steps[0]) // 2)
    assert_proved(pick(results, 4), drifting[4], y, C=10)


def test_a_start_of_the_wrong_shape_is_refused():
    x, y = overlapping(100, 6)
    with pytest.raises(ValueError, match=r"init has w of shape \(5,\), but x has shape \(100, 6\)"):
        jd.solve(x, y, init=(np.zeros(5), 0))
    with pytest.raises(ValueError, match="don't broadcast"):
        jd.solve(x, y, C=[1, 2, 3], init=(np.zeros((2, 6)), 0))
