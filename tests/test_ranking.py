"""`classify`, `nearest` and `auc`. Scores are small integers, so that they are exact and tie."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import roc_auc_score

import jaxdisc as jd
from jaxdisc._runtime import convert, plan

from helpers import (
    assert_close,
    coins,
    column,
    distances64,
    f32,
    f64,
    finite_differences,
    normal,
    on_cpu,
    scores64,
    spec,
    working_memory,
)

pytestmark = pytest.mark.usefixtures("measured")

N, MB = 3001, 2**20
PLANES = np.round(4 * normal(0, 2, 20, 4)), np.round(normal(1, 2, 20))
X, Y = np.round(3 * normal(2, N, 4)), coins(3, N)
KEPT = coins(4, 2, 1, N, p=0.7) & (np.arange(N) % 10 > 0)
SPOILED = np.where(KEPT.any((0, 1))[:, None], X, np.nan)
LINE = [1.0], 0.0


@pytest.fixture(params=["dense", "sparse"])
def form(request, monkeypatch):
    """Cut the rows into many blocks and the planes into several groups, and give x a form."""
    for name in ("CPU", "NUMPY"):
        monkeypatch.setattr(plan, name, getattr(plan, name)._replace(block=2**13))
    monkeypatch.setattr(convert, "SMALL_MATRIX", 0)
    if request.param == "dense":
        return lambda planes, x: (planes, x)
    zeros = [(0, 0), (0, 0), (0, 12)]
    return lambda planes, x: (
        (np.pad(planes[0], zeros), planes[1]),
        sparse.csr_array(np.pad(x, zeros[1:])),
    )


def stacked(f):
    return f


def mapped(f):
    return lambda planes, *rest: jax.vmap(lambda planes: f(planes, *rest))(planes)


both_ways = pytest.mark.parametrize("over", [stacked, mapped])


@both_ways
def test_classify_gives_the_first_highest_plane(form, over):
    classes = over(jd.classify)(*form(PLANES, SPOILED))
    assert classes.dtype == np.int32
    expected = np.where(np.isnan(SPOILED[:, 0]), -1, scores64(PLANES, X).argmax(1))
    np.testing.assert_array_equal(classes, expected)


def test_classify_takes_points_of_any_shape():
    planes = PLANES[0][0], PLANES[1][0]
    for x in (X[0], X[:6].reshape(2, 3, 4), X[:0]):
        expected = np.argmax(x @ planes[0].T + planes[1], -1)
        np.testing.assert_array_equal(jd.classify(planes, x), expected)


def test_classify_takes_an_empty_batch():
    assert jd.classify((np.zeros((0, 2, 4)), 0.0), X).shape == (0, N)


def test_classify_skips_an_absent_class_and_refuses_a_failed_one():
    w, x = [[0.0], [-1.0], [1.0]], column([-1, 1])
    assert jd.classify((w, [-np.inf, 0, 0]), x).tolist() == [1, 2]
    assert jd.classify((w, [np.inf, 0, np.nan]), x).tolist() == [-1, -1]


@pytest.mark.parametrize(("over", "k"), [(stacked, 1), (mapped, 7), (stacked, 2500)])
def test_nearest_gives_the_first_rows_of_a_stable_sort(form, over, k):
    planes, x = form(PLANES, SPOILED)
    distances, rows = over(lambda both: jd.nearest(both[0], x, k, where=both[1]))((planes, KEPT))
    whole = np.where(KEPT, np.abs(distances64(PLANES, X)), np.inf)
    order = np.argsort(np.where(KEPT, np.abs(scores64(PLANES, X)), np.inf), stable=True)[..., :k]
    expected = np.take_along_axis(whole, order, -1)
    assert_close(distances, expected)
    np.testing.assert_array_equal(rows, np.where(np.isinf(expected), -1, order))


def test_nearest_pads_past_the_rows():
    distances, rows = jd.nearest(LINE, column([3, -1]), 3, where=[[True, True], [False, False]])
    np.testing.assert_array_equal(distances, [[1, 3, np.inf], [np.inf] * 3])
    np.testing.assert_array_equal(rows, [[1, 0, -1], [-1] * 3])


@pytest.mark.parametrize(("w", "last"), [(0, 1), (np.nan, 1), (1, np.nan)])
def test_nearest_is_undefined_if_any_distance_is(w, last):
    distances, rows = jd.nearest((f32([w]), 1.0), column([*range(9999), last]), 2)
    assert np.isnan(distances).all() and rows.tolist() == [-1, -1]


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_the_scale_of_a_plane_changes_nothing(scale):
    plane, x = (f32([3 * scale, 4 * scale]), 0.0), f32([[3, 4], [-6, -8]]) * 1e19
    assert_close(jd.nearest(plane, x, 1)[0], [5e19])
    assert jd.auc(plane, x, [1, 0]) == 1
    assert jd.classify((f32([[scale], [2 * scale]]), 0.0), f32([[scale], [-scale]])).tolist() == [
        1,
        0,
    ]


def test_the_nearest_distances_move_with_their_rows(x64):
    w, b, x, kept = f64(normal(0, 2, 3)), f64(normal(1, 2)), f64(normal(2, 5, 3)), np.arange(5) > 1

    def ours(w, b, x):
        distances = jd.nearest((w, b), x, 4, where=kept)[0]
        return distances[0, :3] @ f64([1, 2, 3]) + distances[1, 0]

    def plain(w, b, x):
        distances = np.sort(np.abs(distances64((w, b), x))[:, kept])
        return distances[0] @ [1, 2, 3] + distances[1, 0]

    actual = jax.jit(jax.grad(ours, (0, 1, 2)))(w, b, np.where(kept[:, None], x, np.nan))
    assert_close(actual, finite_differences(plain, w, b, x), atol=1e-8)


@pytest.mark.parametrize("over", [stacked, mapped])
def test_auc_matches_scikit_learn(form, over):
    planes, x = form(PLANES, SPOILED)
    y = np.where(np.isnan(SPOILED[:, 0]), 7, Y)
    areas = over(lambda both: jd.auc(both[0], x, y, where=both[1]))((planes, KEPT))
    expected = [
        [roc_auc_score(Y[kept], f[kept]) for f in scores]
        for scores, (kept,) in zip(scores64(PLANES, X), KEPT, strict=True)
    ]
    assert_close(areas, expected, 1e-6)


compiled_auc = jax.jit(jd.auc)
both_backends = pytest.mark.parametrize("auc", [jd.auc, compiled_auc], ids=["numpy", "compiled"])
SCORES = st.sampled_from([-np.inf, -1e38, -1, -1e-30, -0.0, 0.0, 1e-30, 1, 1 + 2**-23, np.inf])


@both_backends
@given(st.lists(st.tuples(SCORES, st.booleans()), min_size=4, max_size=4))
def test_auc_is_the_share_of_pairs_in_order(auc, rows):
    f, y = map(np.array, zip(*rows, strict=True))
    pairs = [(a > b) + (a == b) / 2 for a in f[y] for b in f[~y]]
    assert_close(auc(LINE, column(f), y), np.mean(pairs) if pairs else np.nan)


@both_backends
def test_auc_needs_only_the_order_of_scores(auc):
    x, y = column([1, 2, 3, 4]), np.array([0, 1, 0, 1], bool)
    assert auc(([1.0], 1e30), x, y) == 0.75
    assert auc(([0.0], 1.0), x, y) == 0.5
    for plane in [([np.nan], 0.0), ([1.0], np.nan)]:
        assert np.isnan(auc(plane, x, y))
    assert np.isnan(auc(LINE, column([1, 2, 3, np.nan]), y))


@both_backends
def test_auc_counts_past_32_bits(auc, rtol):
    n = 200_000
    area = auc(LINE, np.arange(n, dtype=float)[:, None], np.arange(n) % 2)
    assert_close(area, (1 + 2 / n) / 2, rtol / 100)


@on_cpu
def test_a_direct_auc_takes_data_as_users_hold_it():
    frame = pd.DataFrame({"a": [1, 2, 3, 4], "b": [True, False, True, True]})
    area = jd.auc(([1, 0], 0), frame, pd.Series([-1, 1, -1, 1]))
    assert (area.dtype, area) == (np.float32, 0.75)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int32, np.uint8])
def test_a_direct_auc_keeps_the_dtype_of_the_plane(dtype, x64):
    area = jd.auc((f32([1]), 0.0), column([1, 2, 3, 4]).astype(dtype), [0, 1, 0, 1])
    assert (area.dtype, area) == (np.float32, 0.75)


def test_bad_labels_raise_or_spoil_their_own_problem():
    x, y = column([1, 2, 3]), np.array([[0, 1, 1], [0, 1, 2]])
    with pytest.raises(ValueError, match=r"problem 1 .*\(0, 1, 2\)"):
        jd.auc(LINE, x, y)
    assert_close(compiled_auc(LINE, x, y), [1, np.nan])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"\[..., K, d\].*predict"):
        jd.classify(LINE, [[1.0]])
    with pytest.raises(ValueError, match="k must be at least 1"):
        jd.nearest(LINE, [[1.0]], 0)
    with pytest.raises(TypeError, match="k must be a Python integer"):
        jd.nearest(LINE, [[1.0]], 1.5)


def job(planes, dtype=np.float32):
    return (spec(*planes, 64), spec(*planes)), spec(1_000_000, 64, dtype=dtype)


@both_ways
@pytest.mark.parametrize("f", [jd.classify, lambda planes, x: jd.nearest(planes, x, 10)])
@on_cpu
def test_a_million_rows_take_little_memory(over, f):
    assert working_memory(over(f), *job((32, 32), jnp.bfloat16)) <= 64 * MB


@both_ways
@on_cpu
def test_the_memory_of_auc_does_not_grow_with_the_planes(over):
    def held_out(planes, x, y, folds):
        return over(lambda planes: jd.auc(planes, x, y, where=folds))(planes)

    labels = spec(1_000_000), spec(4, 1_000_000, dtype=bool)
    few, many = (working_memory(held_out, *job((count, 4)), *labels) for count in (4, 256))
    assert many <= few + MB
