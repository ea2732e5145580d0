"""`max_margin` and `separability` on data that is tall enough for a working set."""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_max_margin import check_margin, check_proof, check_verdict

import jaxdisc as jd
from jaxdisc import Status, Verdict
from jaxdisc._runtime import backend, costs
from jaxdisc._runtime.costs import Size
from jaxdisc._solvers import support

from helpers import (
    assert_close,
    coins,
    f32,
    highs_separates,
    largest_margin,
    margin64,
    normal,
    overlapping,
    pick,
    separable,
    signs,
)

N, D = 2400, 5


def test_these_shapes_get_a_working_set_and_small_ones_do_not():
    assert costs.generated_rows(Size(N, D, None, True))
    assert not costs.generated_rows(Size(1000, 30, None, True))


def tall(kind, seed):
    """Return x of eighths, whose ties are exact, and labels from a plane."""
    rng = np.random.default_rng(seed)
    x = np.round(8 * rng.normal(size=(N, D))) / 8
    if kind == "copies":  # A few rows fill the table, and the others occur once.
        x[40:] = x[rng.integers(6, size=N - 40)]
    if kind == "ties":
        x = np.sign(x)
    score = x @ (np.eye(D)[0] if kind == "ties" else rng.normal(size=D))
    y = score > (np.sort(score)[-3] if kind == "rare" else 0)
    return f32(x), y


def clusters(kind, noise, seed):
    """Return separable rows that lie in tight clusters of very unequal sizes."""
    rng, n = np.random.default_rng(seed), 20_000

    def draw(centres):
        return centres[rng.choice(len(centres), n, p=rng.dirichlet(np.full(len(centres), 0.4)))]

    if kind == "categories":
        x = np.hstack([draw(np.eye(4)) for _ in range(6)])
    else:
        x = draw(rng.normal(size=(100, 50)))
    score = x @ rng.normal(size=x.shape[1])
    levels = np.unique(score.round(6))
    widest = np.argmax(np.diff(levels)[len(levels) // 3 : -len(levels) // 3]) + len(levels) // 3
    return f32(x + noise * rng.normal(size=x.shape)), score > levels[widest : widest + 2].mean()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["categories", "centres"])
def test_tight_clusters_get_a_verdict(kind, compiled):
    decide = jax.jit(jd.separability) if compiled else jd.separability
    for noise, seed in itertools.product([0, 1e-4], range(6)):
        x, y = clusters(kind, noise, seed)
        result = decide(x, y)
        assert result.verdict == Verdict.SEPARABLE
        assert margin64(result.plane, x, y) > 0


@pytest.mark.parametrize("seed", range(16))
def test_copies_of_support_points_leave_room_for_the_others(seed):
    rng = np.random.default_rng(seed)
    levels = [rng.choice(4, 50_000, p=rng.dirichlet(np.full(4, 2.0))) for _ in range(6)]
    x = f32(np.hstack(np.eye(4)[levels]))
    score = x @ rng.integers(1000, size=x.shape[1])
    y = score > np.median(score)
    distinct, first = np.unique(x, axis=0, return_index=True)
    result = jd.max_margin(x, y, max_steps=300)
    assert result.status == Status.CONVERGED
    assert_close(result.lower, largest_margin(distinct, y[first], True), rtol=1e-4)


def test_a_working_set_that_cannot_balance_the_classes_still_reaches_the_optimum(monkeypatch):
    x, y = overlapping(40_000, 5)
    expected = jd.solve(x, y, loss="hinge")
    start = support.SupportPoints.start

    def lopsided(self, task, progress):
        """Start with every positive row on its bound, and no negative row in use."""
        return start(self, task, progress._replace(share=1.0 * (task.problem.sign > 0)))

    monkeypatch.setattr(support.SupportPoints, "start", lopsided)
    result = jd.solve(x, y, loss="hinge")
    assert result.status == expected.status == Status.CONVERGED
    assert_close(result.plane.w, expected.plane.w, rtol=1e-3)


@pytest.mark.parametrize("kind", ["plain", "copies", "ties", "rare"])
@settings(max_examples=4)
@given(seed=st.integers(0, 2**16), flip=st.booleans(), fit_intercept=st.booleans())
def test_agrees_with_highs_and_clarabel(kind, seed, flip, fit_intercept):
    x, y = tall(kind, seed)
    y[seed % N] ^= flip
    with jax.enable_x64(True):
        result = jax.device_get(jd.max_margin(x.astype(float), y, fit_intercept=fit_intercept))
        if highs_separates(x, y, fit_intercept):
            check_margin(result, x, y, largest_margin(x, y, fit_intercept), 1e-8, fit_intercept)
        else:
            check_verdict(result, x, y, False, fit_intercept)


def test_a_thin_margin_is_bracketed_in_few_steps_and_passes(monkeypatch):
    x, y = separable(60_000, 40, gap=0)
    products, priced = [], support.priced
    monkeypatch.setattr(support, "priced", lambda *a: products.append(1) or priced(*a))
    with pytest.warns(jd.ConvergenceWarning, match="STALLED"):
        result = jax.device_get(jd.max_margin(x, y, rtol=1e-7))
    check_proof(result, x, y)
    assert result.separable and result.upper <= 1.01 * result.lower
    assert result.steps <= 150 and sum(products) <= 12


@pytest.mark.parametrize("f", [jd.max_margin, jd.separability])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_run_cut_short_has_bounds_for_all_rows(f, steps):
    x, y = separable(N, D, gap=1e-3)
    with pytest.warns(jd.ConvergenceWarning, match="MAX_STEPS"):
        result = jax.device_get(f(x, y, max_steps=steps))
    assert result.steps == steps and result.lower <= largest_margin(x, y) <= result.upper
    check_proof(result, x, y)
    assert_close(result.lower, margin64(result.plane, x, y), 1e-4)


def test_one_class_is_separable():
    x, y = normal(0, N, D), np.ones(N)
    result = jd.separability(x, y)
    assert result.separable and result.upper == np.inf and margin64(result.plane, x, y) > 0


def test_a_far_row_must_clear_its_own_rounding():
    x, y = separable(N, D)
    x[7] *= 1e7
    check_margin(jax.device_get(jd.max_margin(x, y)), x, y, largest_margin(x[8:], y[8:]))


def batch():
    """Return x with rows of NaN, and labels and masks: three separable, one not, one bad."""
    x, y = separable(N, D, gap=0.02)
    labels = np.stack([y, y, 1 - y, overlapping(N, D)[1], 2 * y])
    where = coins(3, 5, N, p=0.7) & (np.arange(N) >= 10)
    where[1, 100:] = False
    x[:10] = np.nan
    return x, labels, where


def check_batch(result, x, labels, where):
    for k, kept in enumerate(where[:4]):
        one, rows = pick(result, k), (x[kept], labels[k, kept])
        assert not one.witness[~kept].any()
        one = one._replace(witness=one.witness[kept])
        check_margin(one, *rows, largest_margin(*rows)) if k < 3 else check_verdict(
            one, *rows, False
        )


def test_a_direct_batch_with_masks():
    x, labels, where = batch()
    check_batch(jd.max_margin(x, labels[:4], where=where[:4]), x, labels, where)


def test_a_compiled_batch_with_masks_starts_and_derivatives():
    x, labels, where = batch()
    w = normal(4, 5, D) * f32([1, 0, np.nan, 1e20, 1])[:, None]

    def margin(x):
        result = jax.vmap(lambda y, where, w: jd.max_margin(x, y, where=where, init=(w, 0.5)))(
            labels, where, w
        )
        return result.lower[0], result

    gradient, result = jax.device_get(jax.jit(jax.grad(margin, has_aux=True))(x))
    check_batch(result, x, labels, where)
    assert (result.status[4], result.verdict[4]) == (Status.BAD_LABELS, Verdict.UNDECIDED)
    # The margin is half the distance between the witness's means, which lie along w.
    direction = result.plane.w[0] / np.linalg.norm(result.plane.w[0])
    expected = np.outer(signs(labels[0]) * result.witness[0], direction) / 2
    assert_close(gradient, expected, 0, 1e-4)


@pytest.mark.parametrize(("devices", "n"), [(2, 20_001), (8, 20_001), (8, 20_004)])
def test_the_devices_need_not_divide_the_rows(monkeypatch, devices, n):
    x = normal(0, n, 10)
    y = x @ normal(1, 10) > 0
    solvers = jd.max_margin, functools.partial(jd.solve, loss="hinge", C=1e4)
    expected = [solver(x, y).plane.w for solver in solvers]
    monkeypatch.setitem(backend._numpy, "device_count", lambda: devices)
    assert jd.separability(x, y).verdict == Verdict.SEPARABLE
    for solver, w in zip(solvers, expected, strict=True):
        result = solver(x, y)
        assert result.status == Status.CONVERGED
        assert_close(result.plane.w, w, 0, 1e-2 * np.linalg.norm(w))


def test_one_shard_may_hold_all_the_rows_that_matter(monkeypatch):
    monkeypatch.setitem(backend._numpy, "device_count", lambda: 8)
    x, y = separable(32_000, 40, gap=0.02)
    assert costs.generated_rows(Size.of(x))
    result = jax.device_get(jd.max_margin(x, y, where=np.arange(len(x)) < 2000))
    result, x, y = result._replace(witness=result.witness[:2000]), x[:2000], y[:2000]
    check_margin(result, x, y, largest_margin(x, y))
