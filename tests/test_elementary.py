"""A TPU's own programs, run on a CPU with the worst errors that JAX's docs allow a TPU."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax.extend import mlir
from scipy.special import entr

import jaxdisc as jd
from jaxdisc._runtime import elementary
from jaxdisc._runtime.backend import xp

from helpers import (
    assert_close,
    f32,
    f64,
    largest_margin,
    logistic_optimum,
    margin64,
    normal,
    objective64,
    on_cpu,
    overlapping,
    separable,
    signs,
    spec,
    unscaled,
)

pytestmark = on_cpu

EPS = float(np.finfo(np.float32).eps)
#: From the float32 table of https://docs.jax.dev/en/latest/accuracy.html, for TPU v2 to v5e.
ULPS = {"divide": 198, "exponential": 116, "log": 4031, "log_plus_one": 4034, "logistic": 243}
OPERATION = re.compile(r" *(%\w+) = stablehlo\.(\w+) (.*) : (?:.* -> )?(tensor<\w*?f32>)")


def with_errors(text):
    """Multiply results by 1 + δ cos(k), for the low bits k. So a power of two gets all of δ."""
    lines, constants = [], set()
    for line in text.splitlines():
        if "func.func" in line:
            constants = set()
        if not (found := OPERATION.match(line)):
            lines.append(line)
            continue
        name, operation, operands, shape = found.groups()
        constants.discard(name)
        last = re.findall(r"%[\w#]+", operands)[-1:]
        if operation == "constant" or (
            operation in ("convert", "broadcast_in_dim") and last[0] in constants
        ):
            constants.add(name)
        # The compiler divides by a constant through its exact reciprocal.
        if operation not in ULPS or last[0] in constants or "HIGHEST" in operands:
            lines.append(line)
            continue
        t, bits = f"%t{name[1:]}_", shape.replace("f32", "i32")
        lines += [
            line.replace(name, f"{t}0", 1),
            f"{t}1 = stablehlo.bitcast_convert {t}0 : ({shape}) -> {bits}",
            f"{t}2 = stablehlo.constant dense<65535> : {bits}",
            f"{t}3 = stablehlo.and {t}1, {t}2 : {bits}",
            f"{t}4 = stablehlo.convert {t}3 : ({bits}) -> {shape}",
            f"{t}5 = stablehlo.cosine {t}4 : {shape}",
            f"{t}6 = stablehlo.constant dense<{ULPS[operation] * EPS:e}> : {shape}",
            f"{t}7 = stablehlo.multiply {t}5, {t}6 : {shape}",
            f"{t}8 = stablehlo.constant dense<1.0> : {shape}",
            f"{t}9 = stablehlo.add {t}7, {t}8 : {shape}",
            f"{name} = stablehlo.multiply {t}0, {t}9 : {shape}",
        ]
    return "\n".join(lines)


def as_on_a_tpu(function, *arguments):
    """Return `function`, compiled from its export for a TPU with those errors written in."""
    with jd.plan_for("tpu"):
        exported = jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments)
    text = with_errors(exported.mlir_module())
    module = mlir.serialize_portable_artifact(text, "1.10.0")
    return jax.jit(
        dataclasses.replace(exported, mlir_module_serialized=module, platforms=("cpu",)).call
    )


POSITIVE = f32(np.r_[np.geomspace(1e-37, 1e37, 2000), np.linspace(0.5, 2, 2001)])
NEAR_ZERO = f32(np.r_[POSITIVE, -np.geomspace(1e-30, 0.999, 2000)])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("exp", [f32(np.linspace(-80, 80, 4001))]),
        ("log", [POSITIVE]),
        ("log1p", [NEAR_ZERO]),
        ("divide", [1 + np.abs(normal(0, len(POSITIVE))), POSITIVE]),
    ],
)
def test_the_backends_functions_keep_their_digits_where_the_plain_ones_do_not(name, arguments):
    def both(*arguments):
        return getattr(xp, name)(*arguments), getattr(jax.numpy, name)(*arguments)

    ours, plain = as_on_a_tpu(both, *arguments)(*arguments)
    expected = getattr(np, name)(*map(f64, arguments))
    assert_close(ours, expected, 2 * EPS)
    assert not np.allclose(plain, expected, 50 * EPS, 0)


def test_the_edges_are_those_of_the_plain_functions():
    def functions(module, a):
        return module.log(a), module.log1p(a - 1), module.divide(1, a), module.divide(0, a)

    edges = f32([0, -1, np.inf, np.nan, 1])
    actual = as_on_a_tpu(functools.partial(functions, xp), edges)(edges)
    with np.errstate(all="ignore"):
        assert_close(actual, functions(np, edges), 0)


def test_dividing_by_a_power_of_two_is_exact():
    a, powers = normal(0, 201), f32(2.0 ** np.arange(-100, 101))
    assert_close(as_on_a_tpu(xp.divide, a, powers)(a, powers), a / powers, 0)


def test_derivatives_are_the_usual_ones():
    def f(a):
        return xp.divide(xp.log(a), xp.exp(a)) + xp.log1p(a)

    assert_close(jax.grad(f)(f32(2)), (0.5 - np.log(2)) / np.exp(2) + 1 / 3)


def test_a_tpu_finds_powers_of_two_in_float64_without_a_bitcast(x64):
    powers = 2.0 ** np.arange(-1021, 1023)
    a = np.r_[powers, np.nextafter(powers, 0), 1.7 * powers]
    assert_close(elementary._by_bisection(a), np.r_[powers, powers / 2, powers], 0)
    data = spec(20, 3, dtype=np.float64), spec(20)
    text = jax.export.export(jax.jit(jd.separability), platforms=["tpu"])(*data).mlir_module()
    assert "f64" in text and not re.search(r"bitcast_convert.*f64", text)


@pytest.fixture(scope="module")
def logistic():
    return as_on_a_tpu(lambda x, y, C: jd.solve(x, y, C=C), spec(200, 10), spec(200), spec())


@pytest.mark.parametrize("C", [1e-4, 1.0, 100.0])
@pytest.mark.parametrize("scaled", [True, False])
def test_a_logistic_solve_converges_and_its_gap_holds(logistic, C, scaled):
    x, y = overlapping(200, 10)
    x = x if scaled else unscaled(x)
    result = logistic(x, f32(y), f32(C))
    assert result.status == jd.Status.CONVERGED
    alpha, z = f64(result.dual), f64(x) - f64(x).mean(0)
    u, v = alpha / C, (alpha * signs(y)) @ z
    # The gap is that of the multipliers before they are rounded, which moves v by eps of its terms.
    v -= np.clip(v - result.plane.w, -EPS * alpha @ np.abs(z), EPS * alpha @ np.abs(z))
    primal = objective64(result.plane, x, y, C=C)
    dual = C * np.sum(entr(u) + entr(1 - u)) - v @ v / 2
    assert_close(result.objective, primal, 4 * EPS)
    assert primal - dual <= result.gap <= 1e-4 * primal
    best, b = logistic_optimum(x, y, C=C)
    assert primal - objective64((best, b), x, y, C=C) <= result.gap
    assert np.linalg.norm(result.plane.w - best) <= 1e-2 * np.linalg.norm(best)


def test_the_largest_margin_is_bracketed():
    run = as_on_a_tpu(jd.max_margin, spec(200, 10), spec(200))
    for seed in range(6):
        x, y = separable(200, 10, seed=seed)
        result = run(x, f32(y))
        assert (result.status, result.verdict) == (jd.Status.CONVERGED, jd.Verdict.SEPARABLE)
        assert result.lower <= margin64(result.plane, x, y)
        assert largest_margin(x, y) <= result.upper <= result.lower * (1 + 1.01e-4)
        x, y = overlapping(200, 10, seed=seed)
        assert run(x, f32(y)).verdict == jd.Verdict.NOT_SEPARABLE
