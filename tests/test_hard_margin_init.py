"""`init` of `max_margin` and `separability`: it changes the steps, and nothing else."""

import jax
import numpy as np
import pytest
from test_max_margin import check_margin, check_verdict

import jaxdisc as jd

from helpers import f32, largest_margin, normal, overlapping, pick, separable

SHAPES = {"small": (200, 6), "wide": (20, 50), "working set": (2400, 5)}
EACH_SHAPE = pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))


@EACH_SHAPE
def test_a_plane_that_separates_leaves_the_verdict_no_step(shape):
    x, y = separable(*shape, gap=0.01)
    cold = jd.separability(x, y)
    for init in (cold, cold.plane, (1e-12 * cold.plane.w, 1e-12 * cold.plane.b)):
        warm = jax.device_get(jd.separability(x, y, init=init))
        check_verdict(warm, x, y, True)
        assert warm.steps == 0 < cold.steps


@EACH_SHAPE
def test_a_start_at_the_optimum_saves_steps(shape):
    x, y = separable(*shape, gap=0.01)
    cold = jd.max_margin(x, y)
    warm = jax.device_get(jd.max_margin(x, y, init=cold))
    check_margin(warm, x, y, largest_margin(x, y))
    assert warm.steps < cold.steps


@EACH_SHAPE
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_bad_starts_broadcast_and_change_no_answer(shape, fit_intercept):
    x, y = separable(*shape, gap=0.3)
    best = np.asarray(jd.max_margin(x, y, fit_intercept=fit_intercept).plane.w)
    noise = normal(5, shape[1])
    w = f32([0 * noise, np.nan * noise, np.inf * noise, 1e30 * noise, 1e-30 * noise, -best, best])
    init = w, f32([0, 0, 0, 1, 1e30, 0, 1e6])
    result = jd.max_margin(x, y, init=init, fit_intercept=fit_intercept)
    margin = largest_margin(x, y, fit_intercept)
    for k in range(len(w)):
        check_margin(pick(result, k), x, y, margin, fit_intercept=fit_intercept)

    x[1], y[1] = x[0], 1 - y[0]
    result = jd.separability(
        x, np.stack([y, 1 - y])[:, None], init=init, fit_intercept=fit_intercept
    )
    assert result.verdict.shape == (2, len(w))
    for k in range(len(w)):
        check_verdict(pick(result, (0, k)), x, y, False, fit_intercept)


def test_a_scan_tracks_a_plane_through_moving_data():
    x, y = separable(200, 6)
    frames = np.stack([x, x, x + normal(2, 200, 6) / 20, overlapping(200, 6, seed=7)[0], x])

    def step(plane, x):
        result = jd.separability(x, y, init=plane)
        return result.plane, result

    _, results = jax.lax.scan(step, jd.Hyperplane(np.zeros(6, np.float32), f32(0)), frames)
    for k, frame in enumerate(frames):
        check_verdict(pick(results, k), frame, y, k != 3)
    assert results.steps[1] == 0 < results.steps[0]


@pytest.mark.parametrize("f", [jd.max_margin, jd.separability])
@pytest.mark.parametrize(("w", "message"), [((5,), "init has w of shape"), ((3, 6), "broadcast")])
def test_a_start_of_the_wrong_shape_is_refused(f, w, message):
    x, y = separable(20, 6)
    with pytest.raises(ValueError, match=message):
        f(x, np.stack([y, y]), init=(np.ones(w), 0.0))
