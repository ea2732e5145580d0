"""The solvers without `jit`, and under `shard_map`, whose checks hold on a mesh of any size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, PartitionSpec

import jaxdisc as jd
from jaxdisc._runtime.backend import xp

from helpers import assert_close, coins, f32, logistic_optimum, normal, overlapping, scores64, spec

MESH = Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("i", "j"), axis_types=(AxisType.Auto,) * 2)


def over_i(function):
    """Share the first argument, and spread the second over one axis of the mesh."""
    own = PartitionSpec("i")
    return jax.jit(
        jax.shard_map(function, mesh=MESH, in_specs=(PartitionSpec(), own), out_specs=own)
    )


def gradient(solver):
    return lambda x, y: jax.grad(lambda x: solver(x, y).plane.b.sum())(x * y[0, 0])


LOOPS = {
    "while": lambda add: xp.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, add(s[1])), (0, 1.0)
    )[1],
    "scan": lambda add: xp.scan(lambda s, _: (add(s), None), 1.0, jnp.arange(3))[0],
    "fori": lambda add: xp.fori_loop(0, 3, lambda _, s: add(s), 1.0),
    "when": lambda add: xp.when(jnp.array(True), lambda: add(add(add(1.0))), jnp.float32(0)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_constant_start_may_meet_values_that_vary(name):
    run = over_i(lambda _, y: LOOPS[name](lambda s: s + y[0])[None])
    assert run(0.0, f32([2])) == 7


@pytest.mark.parametrize(
    ("solver", "n", "d", "batch"),
    [
        (functools.partial(jd.solve, loss=jd.losses.hinge), 100_000, 100, 100),
        (jd.max_margin, 20, 400, 1),
        (lambda x, y: jax.vmap(lambda y: jd.separability(x, y))(y), 300, 5, 3000),
        (functools.partial(jd.solve, l1_ratio=1.0), 300, 5, 2),
    ],
    ids=["tall batch", "wide", "vmap", "L1"],
)
def test_solvers_pass_the_checks_of_shard_map(solver, n, d, batch):
    assert jax.eval_shape(over_i(solver), spec(n, d), spec(batch, n)).plane.w.shape == (batch, d)


@pytest.mark.parametrize(
    ("solver", "n", "d"),
    [
        (jd.solve, 20, 400),
        (jd.max_margin, 400, 5),
        (functools.partial(jd.solve_softmax, n_classes=3, C=np.inf), 400, 5),
    ],
)
def test_gradients_pass_the_checks_of_shard_map(solver, n, d):
    assert jax.eval_shape(over_i(gradient(solver)), spec(n, d), spec(1, n)).shape == (n, d)


def test_a_solve_under_shard_map_finds_the_optimum():
    x, y = overlapping(200, 10)
    result = over_i(lambda x, y: jd.solve(x, y))(x, y[None])
    assert result.status == jd.Status.CONVERGED
    assert_close(result.plane.w[0], logistic_optimum(x, y, C=1.0)[0], 0, 1e-2)


def test_the_hosts_arrays_are_taken_without_jit():
    plane, x = (normal(0, 3), 1.0), normal(1, 5, 3)
    with jax.disable_jit():
        assert_close(jd.decision(plane, x), scores64(plane, x))


def test_a_mapped_solve_runs_without_jit():
    x, y = normal(0, 6, 2), np.stack([np.arange(6) % 2 == 0, coins(0, 6)])
    with jax.disable_jit():
        result = jax.vmap(lambda y: jd.separability(x, y))(y)
    assert_close(result.verdict, jd.separability(x, y).verdict, 0)
    assert np.all(result.status == jd.Status.CONVERGED)
