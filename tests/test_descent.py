"""`fit` with a user's optimizer, and the ways that a run ends."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit

import jaxdisc as jd
from jaxdisc import Status

from helpers import (
    assert_close,
    column,
    f32,
    f64,
    logistic_optimum,
    margin64,
    margin_loss64,
    overlapping,
    scores64,
    separable,
    signs,
    unscaled,
)

APART, MIXED = separable(40, 3), overlapping(40, 3)
OPTIMIZERS = {
    "momentum": optax.sgd(0.5, momentum=0.9),
    "adam": optax.adam(0.05),
    "adamw on a schedule": optax.adamw(optax.cosine_decay_schedule(0.1, 2000), weight_decay=1e-6),
    "lbfgs": optax.lbfgs(),
    "clipped sgd": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0)),
}
SGD = optax.sgd(1.0)


def descent64(x, y, rate, steps):
    """Return the iterates of gradient descent from zero, as a batch of planes."""
    a, path = np.c_[f64(x), np.ones(len(x))], [np.zeros(x.shape[1] + 1)]
    for _ in range(steps):
        path.append(path[-1] + rate * (signs(y) * expit(-signs(y) * (a @ path[-1]))) @ a / len(x))
    return np.array(path)[:, :-1], np.array(path)[:, -1]


def twenty_steps(x, y, **options):
    return jd.fit(x, y, optimizer=SGD, max_steps=20, history=True, **options)


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_any_optimizer_separates_or_converges(optimizer):
    result = jd.fit(*APART, optimizer=optimizer)
    assert int(result.status) == Status.SEPARATED
    assert margin64(result.plane, *APART) > 0
    result = jd.fit(*MIXED, optimizer=optimizer)
    assert int(result.status) == Status.CONVERGED
    assert_close(result.plane, logistic_optimum(*MIXED), rtol=0, atol=2e-3)


def fit_seeds(optimizer, **options):
    """Return four overlapping problems, and a result for each."""
    x, y = map(np.stack, zip(*(overlapping(40, 3, seed=3 * k) for k in range(4)), strict=True))
    result = jax.jit(jax.vmap(lambda x, y: jd.fit(x, y, optimizer=optimizer, **options)))(x, y)
    return [(x[k], y[k], jax.tree.map(lambda a, k=k: np.asarray(a)[k], result)) for k in range(4)]


WAITING = {
    "MultiSteps": optax.MultiSteps(optax.sgd(3.0), 128),
    "MultiSteps of lbfgs": optax.MultiSteps(optax.lbfgs(), 128),
    "warm-up": optax.sgd(lambda step: (step >= 300) * 1.0),
    "pause": optax.sgd(lambda step: ((step < 3) | (step >= 300)) * 1.0),
    "lookahead": optax.lookahead(SGD, 150, 0.5),
}


@pytest.mark.parametrize(("name", "whiten"), [*((n, False) for n in WAITING), ("warm-up", True)])
def test_an_optimizer_that_waits_has_not_stalled(name, whiten):
    for x, y, result in fit_seeds(WAITING[name], whiten=whiten):
        assert result.status == Status.CONVERGED
        assert_close(result.plane, logistic_optimum(x, y), rtol=0, atol=2e-3)


def test_a_line_search_that_is_stuck_has_stalled():
    for _, _, result in fit_seeds(OPTIMIZERS["lbfgs"], loss=jd.losses.hinge):
        assert result.status == Status.STALLED
        assert result.steps < 1000


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(SGD, 3, 0.5),
        optax.contrib.schedule_free_sgd(1.0),
        optax.contrib.sam(SGD, optax.sgd(0.1), sync_period=3),
        optax.sm3(0.3),
    ],
    ids=["lookahead", "schedule_free", "sam", "sm3"],
)
def test_fit_follows_the_plane_that_search_evaluates(optimizer):
    s = jd.search(optimizer)
    for x, y, result in fit_seeds(optimizer, max_steps=7, rtol=0, history=True):
        state, losses = s.init((np.zeros(3), 0.0)), [np.log(2)]
        for _ in range(7):
            state = s.step(state, x, y)[0]
            losses.append(margin_loss64(state.plane, x, y))
        assert_close(result.plane, state.plane, atol=1e-6)
        assert_close(result.history.loss, f64(losses))


def test_whitening_rescues_an_optimizer_on_unscaled_data():
    x, y = unscaled(APART[0]), APART[1]
    with pytest.warns(jd.ConvergenceWarning, match="whiten=True may help") as caught:
        twenty_steps(x, y)
    assert caught[0].filename == __file__
    result = jd.fit(x, y, optimizer=SGD, whiten=True)
    assert int(result.status) == Status.SEPARATED
    assert margin64(result.plane, x, y) > 0


def test_small_features_do_not_pass_for_converged():
    y = f32(np.arange(40) % 2)
    with pytest.warns(jd.ConvergenceWarning, match="MAX_STEPS"):
        twenty_steps(f32(1e-6 * (MIXED[0] + y[:, None])), y)


def test_it_stops_at_the_first_plane_that_separates():
    x, y = separable(40, 3, gap=0.15)
    w, b = descent64(x, y, 1.0, 20)
    first = 1 + np.argmax(margin64((w[1:], b[1:]), x, y) > 0)
    result = twenty_steps(x, y)
    assert (int(result.status), int(result.steps)) == (Status.SEPARATED, first)
    assert_close(result.plane, (w[first], b[first]))


def test_out_of_steps_it_returns_the_least_loss():
    x, y = 8 * MIXED[0], MIXED[1]
    with pytest.warns(jd.ConvergenceWarning, match="MAX_STEPS"):
        result = twenty_steps(x, y)
    losses = np.asarray(result.history.loss)
    assert (int(result.status), int(result.steps)) == (Status.MAX_STEPS, 20)
    # The start has w = 0, so it doesn't count.
    assert losses[1:].min() < losses[-1]
    assert_close(margin_loss64(result.plane, x, y), losses[1:].min())


def test_over_learning_rates_each_run_is_plain_gradient_descent():
    def run(rate):
        options = {"target_margin": np.inf, "rtol": 0, "max_steps": 150, "history": True}
        return jd.fit(*APART, optimizer=optax.sgd(rate), **options)

    rates = f32([0.01, 0.3, 2.0])
    result = jax.tree.map(np.asarray, jax.vmap(run)(rates))
    assert result.status.tolist() == [Status.MAX_STEPS] * 3
    assert result.steps.tolist() == [150] * 3
    for k, rate in enumerate(rates):
        w, b = descent64(*APART, rate, 150)
        assert_close((result.plane.w[k], result.plane.b[k]), (w[-1], b[-1]))
        assert_close(result.history.loss[k], margin_loss64((w, b), *APART))
        margins = np.append(np.nan, margin64((w[1:], b[1:]), *APART))
        assert_close(result.history.margin[k], margins, atol=1e-6)


def test_rtol_zero_returns_the_last_plane_in_silence():
    x, y = 8 * MIXED[0], MIXED[1]
    result = twenty_steps(x, y, rtol=0)
    assert int(result.status) == Status.MAX_STEPS
    assert_close(margin_loss64(result.plane, x, y), result.history.loss[-1])


def test_the_perceptron_starts_from_zero_and_a_kink_stalls_with_advice():
    result = jd.fit(*APART, loss=jd.losses.perceptron, optimizer=SGD)
    assert int(result.status) == Status.SEPARATED
    assert margin64(result.plane, *APART) > 0
    with pytest.warns(jd.ConvergenceWarning, match="STALLED.*kink.*solve"):
        jd.fit(*MIXED, loss=jd.losses.perceptron, optimizer=SGD)


def test_a_margin_within_rounding_is_not_claimed():
    x, y = column([2**24 - 2, 2**24]), [0, 1]
    init = f32([1]), f32(1 - 2**24)
    assert (signs(y) * scores64(init, x) == 1).all()
    with pytest.warns(jd.ConvergenceWarning):
        result = jd.fit(x, y, optimizer=SGD, init=init, max_steps=0)
    assert (int(result.status), int(result.steps), result.margin) == (Status.MAX_STEPS, 0, 1)


def test_geometric_search_starts_between_the_class_means():
    x, y = MIXED
    result = jd.fit(x, y, optimizer=SGD, geometric=True, max_steps=0, rtol=0)
    means = f64([x[y == k].mean(axis=0) for k in (0, 1)])
    w = (means[1] - means[0]) / np.linalg.norm(means[1] - means[0])
    assert_close(result.plane, (w, -w @ means.mean(axis=0)), atol=1e-6)


def test_a_batch_shows_one_bar_and_the_next_call_another(capsys):
    x, y = MIXED
    for _ in range(2):
        jd.fit(x, np.stack([y, 1 - y]), optimizer=SGD, max_steps=7, rtol=0, progress=True)
        jax.effects_barrier()
        shown = capsys.readouterr().err
        assert "7/7" in shown
        assert shown.count("\n") == 1
