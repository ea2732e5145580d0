"""The primitive that runs a function in float64, under each of JAX's transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdisc as jd
from jaxdisc._runtime import target
from jaxdisc._runtime.scope import in_float64

from helpers import assert_close, f32, f64, normal, overlapping, spec

LARGE = 2.0**30
A, B = normal(0, 3), normal(1, 3)


def product(a, b):
    """Return a · b², by a detour on which float32 would lose all of a."""

    def run(mapped, a, b):
        kept = jax.lax.optimization_barrier(a.astype(float) + LARGE) - LARGE
        return jnp.broadcast_to(kept * b.astype(float) ** 2, (*mapped, 3))

    return in_float64(run, spec(3), a, b)


def close(actual, expected):
    assert actual.dtype == np.float32
    assert_close(actual, expected, 1e-5, 1e-6)


def test_float64_holds_inside_and_ends_outside():
    for run in product, jax.jit(product), jax.disable_jit()(product):
        close(run(A, B), A * B**2)
    assert not jax.config.jax_enable_x64


def test_a_tpu_plan_keeps_to_float32():
    with jd.plan_for("tpu"):
        assert not jax.jit(lambda a, b: product(a, b))(A, B).any()


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (1, 0)])
def test_two_vmaps_outside_a_jit(axes):
    a, b = normal(2, 3, 3), normal(3, 3, 3)
    given = [whole[0] if axis is None else whole for whole, axis in zip((a, b), axes, strict=True)]

    def twice(f):
        inner = jax.vmap(f, axes)
        return jax.vmap(lambda scale: inner(scale * given[0], given[1]))(f32([1, 2]))

    close(twice(jax.jit(product)), twice(lambda a, b: a * b**2))


def test_derivatives_of_each_order_and_mode():
    for mode in jax.jacfwd, jax.jacrev:
        close(mode(product)(A, B), np.diag(B**2))
        close(jax.jit(mode(product, 1))(A, B), np.diag(2 * A * B))
    close(jax.hessian(lambda b: product(A, b).sum())(B), np.diag(2 * A))


def test_a_gradient_through_a_scan():
    def total(a):
        return jax.lax.scan(lambda a, _: (product(a, B), None), a, length=2)[0].sum()

    close(jax.jit(jax.grad(total))(A), f64(B) ** 4)


def test_an_export_traces_the_function_for_each_platform():
    seen = []

    def run(mapped, a):
        seen.append((target.current().platform, jnp.result_type(float).name))
        return 2 * a

    function = jax.jit(functools.partial(in_float64, run, spec(3)))
    exported = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])(A)
    assert set(seen) == {("cpu", "float64"), ("cuda", "float64"), ("tpu", "float32")}
    close(jax.export.deserialize(exported.serialize()).call(A), 2 * A)


def test_a_small_program_holds_only_the_small_method():
    def factorisations(n, d):
        lowered = jax.jit(jd.solve).trace(spec(n, d), spec(n)).lower(lowering_platforms=("cpu",))
        assert "stablehlo.cholesky" not in lowered.as_text()  # That is another platform's.
        return set(re.findall(r"lapack_(.)potrf", lowered.as_text()))

    assert factorisations(333, 12) == {"d"} and factorisations(60_000, 400) == {"s", "d"}


@pytest.mark.parametrize("shape", [(300, 8), (3000, 60), (30, 200)])
@pytest.mark.parametrize(
    "solve",
    [jd.solve, functools.partial(jd.solve_softmax, n_classes=2)],
    ids=["logistic", "softmax"],
)
def test_a_tpu_plan_holds_no_float64_and_finds_the_same_plane(solve, shape):
    x, y = overlapping(*shape)

    def with_gradient(x):
        return jax.grad(
            lambda x: ((r := solve(x, y)).objective + r.plane.w[0].sum(), r), has_aux=True
        )(x)

    with jd.plan_for("tpu"):
        lowered = jax.jit(lambda x: with_gradient(x)).lower(x)
    assert "f64" not in lowered.as_text()
    (slope, result), (expected, wide) = lowered.compile()(x), jax.jit(with_gradient)(x)
    assert result.status == jd.Status.CONVERGED
    assert np.linalg.norm(result.plane.w - wide.plane.w) <= 1e-2 * np.linalg.norm(wide.plane.w)
    assert np.linalg.norm(slope - expected) <= 1e-2 * np.linalg.norm(expected)
