"""Direct calls of the functions that measure planes: no program, and the data's own digits."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import roc_auc_score

import jaxdisc as jd
from jaxdisc._runtime import convert, door

from helpers import assert_close, coins, compilations, f32, f64, normal, on_cpu

CALLS = {
    "decision": lambda p, x, y: jd.decision(p, x),
    "side": lambda p, x, y: jd.side(p, x, atol=0.25),
    "predict": lambda p, x, y: jd.predict(p, x),
    "signed_distance": lambda p, x, y: jd.signed_distance(p, x, ord=1),
    "distance": lambda p, x, y: jd.distance(p, x),
    "nearest": lambda p, x, y: jd.nearest(p, x, 3, where=y),
    "classify": lambda p, x, y: jd.classify(p, x),
    "functional_margins": jd.functional_margins,
    "geometric_margins": jd.geometric_margins,
    "margin": jd.margin,
    "clearance": lambda p, x, y: jd.clearance(p, x),
    "separates": jd.separates,
    "accuracy": jd.accuracy,
    "robust accuracy": lambda p, x, y: jd.accuracy(p, x, y, radius=[[0.25], [3.25]]),
    "auc": jd.auc,
    "smooth_margin": lambda p, x, y: jd.smooth_margin(p, x, y, temperature=0.5),
    "margin_loss": lambda p, x, y: jd.margin_loss(
        p, x, y, sample_weight=np.arange(len(y)), geometric=True
    ),
    "objective": lambda p, x, y: jd.objective(p, x, y, loss="hinge", C=2, l1_ratio=0.5),
}
OTHERS = {
    "project": lambda p, x, y: jd.project(p, x, offset=0.5),
    "reflect": lambda p, x, y: jd.reflect(p, x),
    "normalize": lambda p, x, y: jd.normalize(p),
    "closest_to_origin": lambda p, x, y: jd.closest_to_origin(p),
    "basis": lambda p, x, y: jd.basis(p),
    "augment": lambda p, x, y: jd.augment(x),
    "augmented planes": lambda p, x, y: jd.from_augmented(jd.to_augmented(p)),
    "losses": lambda p, x, y: [loss(x) for loss in jd.losses.BY_NAME.values()],
}
ALL = CALLS | OTHERS
PLANES, X, Y = (normal(0, 3, 4), normal(1, 3)), normal(2, 30, 4), coins(3, 30)


@on_cpu
@pytest.mark.parametrize("name", ALL)
def test_nothing_compiles_and_no_argument_changes(name):
    arguments = jax.tree.map(np.copy, (PLANES, X, Y))
    for array in jax.tree.leaves(arguments):
        array.flags.writeable = False
    with compilations() as events:
        results = ALL[name](*arguments), ALL[name](*jax.device_put(arguments[:2]), Y)
    assert events == [] and all(isinstance(a, jax.Array) for a in jax.tree.leaves(results))
    assert_close(results[0], jax.jit(ALL[name])(*arguments), atol=1e-5)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("dtype", [bool, np.int32, np.int64, jnp.bfloat16, np.float32, np.float64])
def test_both_ways_give_the_same_shapes_and_dtypes(name, dtype, rtol):
    arguments = PLANES, X.astype(dtype), Y
    direct, traced = ALL[name](*arguments), jax.eval_shape(ALL[name], *arguments)
    described = [[(a.shape, a.dtype) for a in jax.tree.leaves(r)] for r in (direct, traced)]
    assert described[0] == described[1]


def moved(offset, dtype):
    """Return two planes that split 60 points in the middle, the points, and their labels."""
    w = f64([[1], [-2]])
    return (w, -w[:, 0] * (offset + 29.5)), (offset + np.arange(60)[:, None]).astype(dtype)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32, np.uint32])
def test_the_origin_changes_no_score(name, dtype):
    y = np.arange(60) >= 30
    expected = CALLS[name](*moved(0, np.float32), y)
    assert_close(CALLS[name](*moved(1_700_000_000, dtype), y), expected)


@pytest.mark.parametrize("form", ["list", "sparse", "compiled"])
def test_timestamps_split_in_the_middle(form, monkeypatch):
    x, y, plane = moved(1.7e9, float)[1], np.arange(60) >= 30, ([1.0], -(1.7e9 + 29.5))
    x = {"list": x.tolist(), "sparse": sparse.csr_array(np.c_[x, np.zeros((60, 9))])}.get(form, x)
    if form == "sparse":
        monkeypatch.setattr(convert, "SMALL_MATRIX", 0)
        plane = np.eye(10)[0], plane[1]
    if form == "compiled":  # As on an accelerator.
        monkeypatch.setattr(door, "is_direct", lambda _: False)
    found = [f(plane, x, y) for f in (jd.accuracy, jd.auc, jd.margin)]
    assert found == [1, 1, 0.5] and all(a.dtype == np.float32 for a in found)


def test_a_loss_of_ones_own_sees_the_digits_too():
    planes, x = moved(1.7e9, float)
    loss = jd.margin_loss(planes, x, np.arange(60) >= 30, loss=lambda m: jnp.abs(m))
    assert loss.dtype == np.float32 and loss.tolist() == [15, 30]


@pytest.mark.parametrize("auc", [jd.auc, jax.jit(jd.auc)], ids=["numpy", "compiled"])
@pytest.mark.parametrize("planes", [(), (40,)], ids=["one", "many"])
def test_equal_rows_tie(auc, planes, rtol):
    dtype = jnp.result_type(float)
    for seed in range(20):
        x, w = np.tile(normal(seed, 37), (7, 1)) / 3, normal(seed + 20, *planes, 37) / 3
        assert np.all(auc((w.astype(dtype), 0.0), x.astype(dtype), np.arange(7) >= 4) == 0.5)


@pytest.mark.parametrize("auc", [jd.auc, jax.jit(jd.auc)], ids=["numpy", "compiled"])
def test_a_one_hot_table_ranks_as_its_exact_scores(auc):
    codes = np.random.default_rng(0).integers(3, size=(2003, 5))
    # The last column tells the rows apart, but has no weight.
    x, y = f32(np.c_[np.eye(3)[codes].reshape(2003, 15), normal(1, 2003)]), coins(2, 2003)
    w = f32(np.c_[normal(3, 6, 15), np.zeros(6)])
    expected = [roc_auc_score(y, np.sum(f64(x) * plane, axis=1)) for plane in w]
    assert_close(auc((w, 0.0), x, y), expected, atol=2e-7, rtol=0)


def test_equal_sparse_rows_tie_however_they_are_stored(monkeypatch):
    monkeypatch.setattr(convert, "SMALL_MATRIX", 0)
    columns = np.random.default_rng(0).permuted(np.tile(np.arange(37), (50, 1)), axis=1).ravel()
    x = sparse.csr_array((normal(1, 37)[columns], columns, 37 * np.arange(51)), (50, 200))
    assert np.all(jd.auc((normal(2, 5, 200), 0.0), x, coins(3, 50)) == 0.5)


@given(st.integers(0, 1000), st.integers(1, 70), st.integers(2, 40), st.sampled_from("CF"))
def test_a_table_and_its_copy_with_the_other_labels_are_at_chance(seed, d, n, order):
    x = np.asarray(np.tile(normal(seed, n, d), (2, 1)), order=order)
    assert jd.auc((normal(seed + 1, d), 0.0), x, np.arange(2 * n) < n) == 0.5


@on_cpu
@pytest.mark.parametrize("name", ["margin", "accuracy", "margin_loss", "nearest", "classify"])
def test_a_large_job_holds_only_blocks(name):
    planes, y = (normal(0, 512, 8), normal(1, 512)), coins(2, 200_000)
    x = normal(3, 200_000, 8).astype(jnp.bfloat16)
    tracemalloc.start()
    try:
        CALLS[name](planes, x, y)
        assert tracemalloc.get_traced_memory()[1] < 4 * 512 * len(x) / 4
    finally:
        tracemalloc.stop()


def test_float32_sparse_rows_are_measured_as_their_dense_form():
    x = sparse.csr_array((f32([0.1]), ([0], [0])), shape=(3000, 2000))
    assert not jd.decision((f32(np.eye(2000)[0]), -0.1), x)[0]


@pytest.mark.parametrize("name", CALLS)
def test_sparse_rows_in_several_blocks(name):
    x, y = normal(0, 5000, 300) * coins(1, 5000, 300, p=0.02), coins(2, 5000)
    planes = normal(3, 512, 300), normal(4, 512)
    assert_close(CALLS[name](planes, sparse.csr_array(x), y), CALLS[name](planes, x, y), atol=1e-4)


def test_a_plane_shares_no_memory_with_its_source():
    sources = [np.ones(21, np.float32) for _ in range(20)]
    planes = jax.block_until_ready([jd.from_augmented(a) for a in sources])
    for a in sources:
        a[:] = 7
    assert np.all(np.array([plane.w for plane in planes]) == 1)


def test_no_planes_give_no_scores():
    planes = np.zeros((0, 4)), 0.0
    assert jd.decision(planes, X).shape == (0, 30) and jd.project(planes, X).shape == (0, 30, 4)


def test_an_unknown_precision_is_refused():
    assert_close(jd.decision(PLANES, X, precision="default"), jd.decision(PLANES, X), 1e-2, 1e-2)
    with pytest.raises(ValueError, match="bogus"):
        jd.decision(PLANES, X, precision="bogus")
