"""Evaluation, `search` and `fit` in `shard_map`, without `jit`, and at any number of rows."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import jaxdisc as jd
from jaxdisc._runtime import plan

from helpers import (
    assert_close,
    distances64,
    f64,
    finite_differences,
    logistic_optimum,
    margin64,
    margin_loss64,
    normal,
    overlapping,
    scores64,
    signs,
    spec,
)

X, Y = overlapping(203, 3)
PLANES = normal(0, 2, 3), normal(1, 2)
SPLIT, WHOLE = PartitionSpec("shards"), PartitionSpec()


def sharded(f, *specs):
    """The checks of `shard_map` are on types, so they are the same on any number of devices."""
    mesh = Mesh(np.array(jax.devices()[:2]), ("shards",))
    return jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=SPLIT)


def loss_gradient(planes):
    df = -signs(Y) * expit(-signs(Y) * scores64(planes, X)) / len(X)
    return df @ X, df.sum(-1)


def evaluate(planes, x):
    gradient = jax.grad(lambda p: jd.margin_loss(p, x, Y).sum())(planes)
    return jd.margin(planes, x, Y), gradient


def test_shards_of_planes_in_blocks_of_rows(monkeypatch):
    monkeypatch.setattr(plan, "CPU", plan.CPU._replace(block=256))
    actual = jax.jit(sharded(evaluate, SPLIT, WHOLE))(PLANES, X)
    assert_close(actual, (margin64(PLANES, X, Y), loss_gradient(PLANES)), atol=1e-6)


def ranks(planes, x, y):
    return jd.nearest(planes, x, 2)[0], jd.auc(planes, x, y), jd.classify(planes, x)[None]


def test_ranks_in_shards_without_jit_and_for_any_number_of_rows(monkeypatch):
    monkeypatch.setattr(plan, "CPU", plan.CPU._replace(block=1024))
    f, (n,) = scores64(PLANES, X), jax.export.symbolic_shape("n")
    nearest = np.sort(np.abs(distances64(PLANES, X)))[:, :2]
    expected = nearest, [roc_auc_score(Y, row) for row in f], f.argmax(0)[None]
    serve = jax.jit(lambda x: (jd.nearest(PLANES, x, 2)[0], jd.classify(PLANES, x)[None]))
    assert_close(jax.export.export(serve)(spec(n, 3)).call(X), expected[::2], atol=1e-6)
    assert_close(jax.jit(sharded(ranks, SPLIT, WHOLE, WHOLE))(PLANES, X, Y), expected, atol=1e-6)
    with jax.disable_jit():
        assert_close(ranks(PLANES, X, Y), expected, atol=1e-6)


def test_the_nearest_distance_has_a_gradient_in_shards():
    gradient = jax.grad(lambda planes: jd.nearest(planes, X, 1)[0].sum())
    expected = finite_differences(
        lambda *planes: np.abs(distances64(planes, X)).min(-1).sum(), *map(f64, PLANES)
    )
    assert_close(jax.jit(sharded(gradient, SPLIT))(PLANES), expected, atol=1e-5)


def test_each_shard_fits_its_own_x():
    xs = np.stack([X, X[::-1]])
    planes = jax.jit(sharded(jax.vmap(lambda x: jd.fit(x, Y, C=1.0).plane), SPLIT))(xs)
    for x, w, b in zip(xs, *planes, strict=True):
        assert_close((w, b), logistic_optimum(x, Y, C=1.0), atol=1e-3)


def test_a_line_search_in_shards():
    s = jd.search(optax.lbfgs())
    step = sharded(lambda planes: s.step(s.init(planes), X, Y)[0].plane, SPLIT)
    assert np.all(margin_loss64(jax.jit(step)(PLANES), X, Y) < margin_loss64(PLANES, X, Y))


def test_without_jit():
    plane, options = (PLANES[0][0], PLANES[1][0]), {"rtol": 0, "max_steps": 1}
    with jax.disable_jit():
        assert_close(jd.decision(plane, X), scores64(plane, X), atol=1e-6)
        result = jd.fit(X, Y, optimizer=optax.sgd(1.0), init=plane, **options)
    moved = tuple(a - slope for a, slope in zip(plane, loss_gradient(plane), strict=True))
    assert_close((result.plane, result.margin), (moved, margin64(moved, X, Y)))


@pytest.mark.parametrize("planes", [(PLANES[0][0], PLANES[1][0]), PLANES], ids=["one", "two"])
def test_an_export_serves_any_number_of_rows(planes):
    def serve(x, y):
        return jd.signed_distance(planes, x), jd.margin(planes, x, y), jd.margin_loss(planes, x, y)

    (n,) = jax.export.symbolic_shape("n")
    exported = jax.export.export(jax.jit(serve))(spec(n, 3), spec(n))
    for x, y in [(X, Y), (X[:1], Y[:1])]:
        expected = distances64(planes, x), margin64(planes, x, y), margin_loss64(planes, x, y)
        assert_close(exported.call(x, y), expected, atol=1e-6)
