"""Programs for TPU and CUDA, which are lowered here and not run, and saving."""

import functools
import inspect
import io
import re

import jax
import numpy as np
import optax
import pytest

import jaxdisc as jd

from helpers import assert_close, assert_same, margin64, normal, separable, spec

PLANE, X, Y = jd.Hyperplane(spec(5), spec()), spec(300, 5), spec(300)
SEARCH = jd.search(optax.adam(0.1))


def svm_gradient(x, y):
    return jax.grad(lambda x: jd.solve(x, y, loss=jd.losses.hinge).plane.b)(x)


def logistic_gradient(x, y):
    return jax.grad(lambda x: jd.solve(x, y).plane.b)(x)


def each(names, *arguments):
    return {name: (getattr(jd, name), *arguments) for name in names.split()}


CALLS = {
    **each("normalize basis closest_to_origin to_augmented", PLANE),
    **each("decision side predict signed_distance distance project reflect clearance", PLANE, X),
    **each("functional_margins geometric_margins margin separates accuracy auc", PLANE, X, Y),
    **each("margin_loss objective", PLANE, X, Y),
    **each("augment from_augmented", X),
    **each("fit solve max_margin separability", X, Y),
    **each("mean_difference fisher eraser", X, Y),
    **each("erase", jd.Eraser(spec(5), spec(2, 5), spec(2, 5)), X),
    "classify": (jd.classify, jd.Hyperplane(spec(3, 5), spec(3)), X),
    **each("probabilities", jd.Hyperplane(spec(3, 5), spec(3)), X),
    **each("class_accuracy softmax_loss class_margin", jd.Hyperplane(spec(3, 5), spec(3)), X, Y),
    **each("standard_errors", PLANE, X, Y),
    "lda": (functools.partial(jd.lda, n_classes=3), X, Y),
    "weighted auc": (lambda plane, x, y: jd.auc(plane, x, y, sample_weight=y), PLANE, X, Y),
    "regression": (lambda x, y: jd.solve(x, y, offset=y, penalty_factor=x[0]), X, Y),
    "nearest": (functools.partial(jd.nearest, k=3), PLANE, X),
    "smooth_margin": (functools.partial(jd.smooth_margin, temperature=0.1), PLANE, X, Y),
    "random_plane": (lambda seed: jd.random_plane(jax.random.key(seed), 5), spec(dtype=np.int32)),
    "search": (lambda plane, x, y: SEARCH.step(SEARCH.init(plane), x, y)[1], PLANE, X, Y),
    "losses": (
        lambda m: [f(m) for f in vars(jd.losses).values() if isinstance(f, jd.losses.Loss)],
        Y,
    ),
    "solve_softmax": (functools.partial(jd.solve_softmax, n_classes=3), X, Y),
    "L1": (functools.partial(jd.solve, l1_ratio=1.0), X, Y),
    "gradient of a wide hinge": (svm_gradient, spec(20, 300), spec(20)),
    "gradient of logistic": (logistic_gradient, X, Y),
}


@functools.cache
def lowered(name, platform="tpu"):
    function, *arguments = CALLS[name]
    with jd.plan_for(platform):
        return jax.export.export(jax.jit(function), platforms=[platform])(*arguments)


def test_every_public_array_function_is_listed():
    functions = {name for name in jd.__all__ if inspect.isfunction(getattr(jd, name))}
    assert functions - set(CALLS) == {"plan_for", "raise_for_status"}


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("name", CALLS)
def test_accelerators_get_no_callback_and_no_rounded_product_and_a_tpu_no_float64(name, platform):
    text = lowered(name, platform).mlir_module()
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)", text)
    assert platform != "tpu" or not re.search(r"[<x]f64>", text)
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
    assert products or name not in ("decision", "fit", "solve", "max_margin")


def test_a_gpu_gets_its_own_factorisation_and_float64_sums():
    text = lowered("solve", "cuda").mlir_module()
    assert re.search(r"stablehlo\.cholesky|potrf", text)
    assert re.search(r"stablehlo\.dot_general.*xf64>", text)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_an_export_is_the_same_from_any_host(platform, monkeypatch):
    def program(host, devices):
        monkeypatch.setattr(jax, "default_backend", lambda: host)
        monkeypatch.setattr(jax, "device_count", lambda: devices)
        monkeypatch.setattr("jaxdisc._runtime.programs._programs", {})
        with jd.plan_for(platform):
            traced = jax.jit(lambda x, y: jd.solve(x, y)).trace(spec(2**14, 256), spec(2**14))
            return traced.lower(lowering_platforms=(platform,)).as_text()

    assert program("cpu", 1) == program("gpu", 8)


@pytest.mark.parametrize(
    "name", ["fit", "solve", "max_margin", "search", "normalize", "eraser", "lda"]
)
def test_result_records_survive_serialising(name):
    assert jax.export.deserialize(lowered(name).serialize()).out_tree == lowered(name).out_tree


def test_a_loaded_evaluator_gives_the_margin():
    plane, (x, y) = jd.Hyperplane(normal(0, 5), normal(1)), separable(300, 5)
    saved = jax.export.export(jax.jit(jd.margin))(PLANE, X, Y).serialize()
    assert_close(jax.export.deserialize(saved).call(plane, x, y), margin64(plane, x, y))


def test_planes_round_trip_through_savez():
    planes, file = jd.random_plane(jax.random.key(0), 5, shape=3), io.BytesIO()
    np.savez(file, **planes._asdict())
    file.seek(0)
    with np.load(file) as saved:
        assert_same(jd.Hyperplane(**saved), planes)
