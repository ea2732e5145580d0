"""Direct calls, which NumPy runs, and the backend that runs them."""

import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdisc as jd
from jaxdisc._runtime import backend, numpy_loops
from jaxdisc._runtime.backend import in_numpy, xp
from jaxdisc._runtime.direct import is_direct, on_host
from jaxdisc._solvers.curves import Curve, curve_of

from helpers import (
    assert_close,
    assert_same,
    coins,
    compilations,
    f32,
    f64,
    logistic_optimum,
    normal,
    on_cpu,
    overlapping,
    separable,
    working,
)

SMOOTH = [
    getattr(jd.losses, n) for n in ("logistic", "exponential", "squared_hinge", "smooth_hinge")
]
SOLVERS = {
    **{loss.name: lambda *a, loss=loss, **k: jd.solve(*a, loss=loss, **k) for loss in SMOOTH},
    "hinge": lambda *a, **k: jd.solve(*a, loss=jd.losses.hinge, **k),
    "max_margin": jd.max_margin,
    "separability": jd.separability,
}


@pytest.fixture
def steady_dtypes(monkeypatch):
    """Fail if a loop changes a dtype, as NumPy's promotion silently would and JAX's can't."""

    def while_loop(going, advance, state):
        def checked(old):
            new = advance(old)
            assert jax.tree.map(lambda a: a.dtype, new) == jax.tree.map(lambda a: a.dtype, old)
            return new

        return numpy_loops.while_loop(going, checked, state)

    monkeypatch.setitem(backend._numpy, "while_loop", while_loop)


@on_cpu
@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("shape", [(1500, 70), (12, 150)], ids=["tall", "wide"])
def test_nothing_compiles_and_no_argument_changes(name, shape, rtol, steady_dtypes):
    (x, y), masks = map(working, separable(*shape, gap=0.5)), coins(0, 8, shape[0], p=0.9)
    for array in (x, y, masks):
        array.flags.writeable = False
    with compilations() as events:
        results = SOLVERS[name](x, y), SOLVERS[name](jax.device_put(x), y, where=masks)
    assert events == []
    for result, batch in zip(results, [(), (8,)], strict=True):
        assert all(isinstance(a, jax.Array) for a in jax.tree.leaves(result))
        assert result.plane.w.shape == (*batch, shape[1]) and result.plane.w.dtype == x.dtype
        assert np.all(np.asarray(result.status) == jd.Status.CONVERGED)


@pytest.mark.parametrize("name", ["logistic", "hinge", "max_margin", "separability"])
def test_both_ways_give_the_same_shapes_and_dtypes(name):
    x, y = separable(30, 3)
    y = np.stack([y, y])[:, None]
    direct, traced = SOLVERS[name](x, y), jax.eval_shape(SOLVERS[name], x, y)
    assert_same(*(jax.tree.map(lambda a: f"{a.shape} {a.dtype}", r) for r in (direct, traced)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int8, bool])
def test_narrow_data_is_solved_in_float32(dtype):
    x, y = coins(0, 50, 3), coins(1, 50)
    result = jd.solve(x.astype(dtype), y.astype(dtype))
    assert result.plane.w.dtype == np.float32
    assert_close(result.plane, logistic_optimum(x, y, C=1), 1e-2, 1e-3)


@on_cpu
def test_a_call_inside_a_transformation_is_not_direct():
    x, seen = jax.device_put(normal(0, 3)), []
    jax.eval_shape(jax.jit(lambda: seen.append(is_direct(x))))
    jax.vmap(lambda a: seen.append(is_direct((x, a))))(x)
    assert is_direct((x, 1.0, None)) and seen == [False, False]


def test_threads_may_run_either_way_at_once():
    x, y = overlapping(300, 5)

    def run(k):
        return jax.eval_shape(jd.solve, x[k:], y[k:]) if k % 4 == 3 else jd.solve(x, y, C=k + 1)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(8)))
    for k, result in enumerate(results):
        if k % 4 == 3:
            assert result.dual.shape == (300 - k,)
        else:
            assert_same(result, run(k))


@on_cpu
def test_an_interrupt_ends_a_solve_at_its_next_step(monkeypatch):
    steps = []

    def interrupt(*_):
        steps.append(signal.raise_signal(signal.SIGINT))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("jaxdisc._solvers.newton.line_search", interrupt)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            jd.solve(*overlapping(300, 5))
        finally:
            signal.signal(signal.SIGINT, previous)
    assert steps == [] and xp.has_derivatives


def test_what_is_too_large_to_whiten_is_refused_before_it_is_copied():
    x, y = np.broadcast_to(1.0, (20_000, 20_000)), coins(0, 20_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="16384"):
            jd.fit(x, y, whiten=True)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("loss", SMOOTH, ids=str)
def test_closed_forms_agree_with_autodiff(loss, x64):
    m, curve = np.linspace(-40, 40, 799) + 1e-3, curve_of(loss)

    def forms(curve, e):
        return [curve.value(e), curve.slope(e), *curve.derivatives(e)]

    hosted = on_host(lambda e: forms(curve, e), m - curve.kink)
    traced = forms(curve, jnp.asarray(m - curve.kink))
    for *found, expected in zip(hosted, traced, forms(Curve(loss), m), strict=True):
        assert_close(found[0], expected, 1e-12)
        assert_close(found[1], expected, 1e-12)


@pytest.mark.parametrize("most", [1, 4, 100])
def test_a_batch_in_numpy_is_each_problem_alone(most):
    shared, own, start = f64(normal(0, 7, 3)), f64(normal(1, 5, 1, 3)), np.exp(normal(2, 1, 2) * 3)

    def one(operands):
        u, value = operands
        scores = xp.matmul(shared, u)
        gram = xp.matmul(shared.T, scores[:, None] * shared)
        state = xp.queued(
            lambda floor, state: state[0] > floor,
            lambda _, state: (state[0] / 2, state[1] + 1),
            xp.abs(xp.max(scores)) / 100,
            (value, xp.int32(0)),
            lanes=2,
        )
        return xp.matmul(u, gram), xp.take(shared, xp.top_k(scores, 2)), *state

    with in_numpy():
        found = xp.map_axes(one, (own, start), (5, 2), (0, 1), most)
    for i, j in np.ndindex(5, 2):
        scores = shared @ own[i, 0]
        halvings = max(np.ceil(np.log2(start[0, j] / abs(scores.max()) * 100)), 0)
        top = shared[np.sort(np.argsort(-scores)[:2])]
        expected = scores**2 @ shared, top, f32(start[0, j] / 2**halvings), halvings
        assert_close(tuple(a[i, j] for a in found), expected, 1e-6)
