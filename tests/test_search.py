import pickle

import jax
import numpy as np
import optax
import pytest
from optax import contrib
from scipy.special import expit

import jaxdisc as jd

from helpers import (
    all_nan,
    assert_close,
    assert_same,
    compilations,
    f32,
    f64,
    finite_differences,
    logistic_optimum,
    margin64,
    margin_loss64,
    normal,
    overlapping,
    scores64,
    signs,
)

X, Y = overlapping(40, 3)
START, WEIGHT, ALL = (normal(5, 3), f32(0.4)), np.abs(normal(6, 40)), np.ones(40, bool)
SGD, ADAM = optax.sgd(0.5), optax.adam(0.1)


def descend64(plane, x, rate, steps, l2=0.0, weight=WEIGHT):
    w, b = map(f64, plane)
    for _ in range(steps):
        df = -signs(Y) * expit(-signs(Y) * scores64((w, b), x)) * weight / f64(weight).sum()
        w, b = w - rate * (df @ x + l2 * w), b - rate * df.sum()
    return w, b


def scan(s, x, steps, **rows):
    return jax.lax.scan(lambda state, _: s.step(state, x, Y, **rows), s.init(START), length=steps)


def test_sgd_is_gradient_descent_and_reports_the_plane_before_the_step():
    s = jd.search(SGD, l2=0.1)
    state = s.init(START)
    for steps in range(5):
        state, info = s.step(state, X, Y, sample_weight=WEIGHT)
        before = descend64(START, X, 0.5, steps, l2=0.1)
        loss = margin_loss64(before, X, Y, weight=WEIGHT) + 0.05 * before[0] @ before[0]
        assert_close(info, (loss, margin64(before, X, Y)))
    assert_close(state.plane, descend64(START, X, 0.5, 5, l2=0.1))


def test_a_scan_is_differentiable_in_the_rate_the_penalty_and_the_data(x64):
    def final(rate, l2, x):
        state, _ = scan(jd.search(optax.sgd(rate), l2=l2), x, 5, sample_weight=WEIGHT)
        return jd.margin_loss(state.plane, x, Y)

    def reference(rate, l2, x):
        return margin_loss64(descend64(START, x, rate, 5, l2), x, Y)

    args = f64(0.5), f64(0.1), f64(X)
    grads = jax.jit(jax.grad(final, (0, 1, 2)))(*args)
    # The plane keeps the float32 of its start.
    assert_close(grads, finite_differences(reference, *args), rtol=1e-4, atol=1e-7)


def test_lbfgs_in_a_scan_reaches_the_optimum_of_c():
    state, _ = scan(jd.search(optax.lbfgs(), l2=1 / (2.0 * len(X))), X, 30)
    assert_close(state.plane, logistic_optimum(X, Y, C=2.0), atol=1e-3)


def test_each_plane_of_a_batch_has_its_own_optimizer():
    s = jd.search(optax.chain(optax.clip_by_global_norm(0.01), SGD))
    planes, y = (normal(7, 2, 3, 3), normal(8, 2, 3)), np.stack([Y, 1 - Y, Y])
    state, info = s.step(s.init(planes), X, y)
    df = -signs(y) * expit(-signs(y) * scores64(planes, X))
    grad = df @ np.c_[X, np.ones(40)]
    move = 0.5 * 0.01 * grad / np.linalg.norm(grad, axis=-1, keepdims=True)
    assert_close(state.plane, (planes[0] - move[..., :3], planes[1] - move[..., 3]))
    assert_close(info.margin, margin64(planes, X, y))


def test_a_geometric_step_through_the_origin():
    s = jd.search(SGD, loss=jd.losses.squared_hinge, geometric=True, fit_intercept=False)
    state, _ = s.step(s.init(START), X, Y)
    (grad,) = finite_differences(
        lambda w: margin_loss64((w, 0), X, Y, "squared_hinge", geometric=True), START[0]
    )
    assert_close(state.plane, (START[0] - 0.5 * grad, 0))


def test_padding_has_no_effect_and_an_empty_batch_changes_nothing():
    s, kept = jd.search(ADAM), np.arange(40) < 30
    state, _ = s.step(s.init(START), X, Y, where=ALL)
    padded = s.step(state, np.where(kept[:, None], X, np.nan), np.where(kept, Y, 9), where=kept)
    assert_same(padded, s.step(state, X, Y, where=kept))
    assert_close(padded[1].loss, margin_loss64(state.plane, X[:30], Y[:30]))
    after, info = s.step(state, X, Y, where=~ALL)
    assert_same(after, state)
    assert all_nan(info)


def test_bad_labels_raise_directly_and_give_nan_under_jit():
    s = jd.search(SGD)
    with pytest.raises(ValueError, match=r"\(0, 2\)"):
        s.step(s.init(START), X, 2 * Y, sample_weight=WEIGHT)
    assert all_nan(jax.jit(s.step)(s.init(START), X, 2 * Y))


def test_a_new_search_with_the_same_optimizer_compiles_nothing():
    def run(l2, x):
        s = jd.search(SGD, l2=l2)
        return s.step(s.step(s.init(START), x, Y)[0], x, Y)

    with compilations() as first:
        run(0.1, X)
    with compilations() as second:
        run(0.2, 2 * X)
    assert 1 <= len(first) <= 2
    assert not second


def gradient64(v):
    df = -signs(Y) * expit(-signs(Y) * scores64((v[:-1], v[-1]), X))
    return df @ np.c_[X, np.ones(len(X))] / len(X)


def lookahead64(v):
    while True:
        fast = v
        for _ in range(3):
            yield v
            fast = fast - 0.5 * gradient64(fast)
        v = (v + fast) / 2


def schedule_free64(v):
    z = v
    for t in range(1, 100):
        yield v
        z = z - 0.5 * gradient64(0.9 * v + 0.1 * z)
        v = v + (z - v) / t


def sam64(v, calls=2):
    while True:
        yield from [v] * calls
        v = v - 0.5 * gradient64(v + 0.1 * gradient64(v))


def sm3_64(v):
    """On vectors, SM3 is AdaGrad with momentum."""
    squares = momentum = 0
    while True:
        yield v
        squares = squares + gradient64(v) ** 2
        momentum = 0.9 * momentum + 0.1 * gradient64(v) / np.sqrt(squares + 1e-8)
        v = v - 0.5 * momentum


def multi_steps64(v):
    while True:
        yield from [v] * 3
        v = v - 0.5 * gradient64(v)


LOOKAHEAD, FREE = optax.lookahead(SGD, 3, 0.5), contrib.schedule_free(SGD, 0.5)
REFERENCES = {
    "lookahead": (LOOKAHEAD, lookahead64),
    "schedule_free": (FREE, schedule_free64),
    "chained schedule_free": (optax.chain(optax.clip(100.0), FREE), schedule_free64),
    "sam": (contrib.sam(SGD, optax.sgd(0.1)), sam64),
    "opaque sam": (contrib.sam(SGD, optax.sgd(0.1), opaque_mode=True), lambda v: sam64(v, 1)),
    "sm3": (optax.sm3(0.5), sm3_64),
    "MultiSteps": (optax.MultiSteps(SGD, 3), multi_steps64),
}


@pytest.mark.parametrize(("optimizer", "reference"), REFERENCES.values(), ids=REFERENCES)
def test_the_plane_is_the_one_to_evaluate(optimizer, reference, caplog):
    s, starts = jd.search(optimizer), normal(0, 4, 4)
    state, paths = s.init((starts[:, :3], starts[:, 3])), [reference(v) for v in f64(starts)]
    for _ in range(8):
        v = np.stack([next(path) for path in paths])
        assert_close(state.plane, (v[:, :3], v[:, 3]), atol=1e-5)
        state, info = s.step(pickle.loads(pickle.dumps(state)), X, Y)
        assert_close(info.loss, margin_loss64((v[:, :3], v[:, 3]), X, Y))
    assert not caplog.records


@pytest.mark.parametrize(
    "optimizer", [contrib.sophia(0.05), optax.noisy_sgd(0.5, key=0)], ids=["sophia", "noisy_sgd"]
)
def test_optimizers_with_a_key_or_a_hessian_descend(optimizer):
    state, _ = scan(jd.search(optimizer), X, 1000, where=ALL)
    least = margin_loss64(logistic_optimum(X, Y), X, Y)
    assert_close(margin_loss64(state.plane, X, Y), least, rtol=1e-2)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (contrib.dpsgd(0.1, 1.0, 0.1, 0), "a gradient for each row"),
        (optax.lookahead(FREE, 3, 0.5), "no one plane to evaluate"),
        (optax.masked(FREE, jd.Hyperplane(True, False)), "no one plane to evaluate"),
        (optax.flatten(FREE), "no one plane to evaluate"),
        (optax.MultiSteps(LOOKAHEAD, 2), "must be outermost"),
        (optax.lookahead(optax.lbfgs(), 3, 0.5), "no line search"),
    ],
)
def test_an_optimizer_that_cannot_run_is_named(optimizer, message):
    with pytest.raises(ValueError, match=message):
        scan(jd.search(optimizer), X, 1)
    with pytest.raises(ValueError, match=message):
        jd.fit(X, Y, optimizer=optimizer)


def test_mistakes_are_named():
    s = jd.search(SGD)
    with pytest.raises(TypeError, match="optimizer must be an optax optimizer"):
        jd.search(optax.sgd)
    with pytest.raises(ValueError, match="zero_one is flat"):
        jd.search(SGD, loss=jd.losses.zero_one)
    with pytest.raises(ValueError, match="l2 must be"):
        jd.search(SGD, l2=-1.0)
    with pytest.raises(TypeError, match="state must come from init"):
        s.step(START, X, Y)
    with pytest.raises(ValueError, match="one plane for each problem"):
        s.step(s.init(START), X, np.stack([Y, Y]))
