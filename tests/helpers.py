"""Seeded data, float64 references and probes that the test files share."""

import contextlib
import tracemalloc

import clarabel
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse
from scipy.optimize import linprog
from scipy.special import expit

EPS = float(np.finfo(np.float32).eps)
#: Marks a test of what only a CPU promises: its block sizes, or its NumPy path.
#: The condition is a string, since importing this file must not start a backend.
on_cpu = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="concerns the CPU alone")

#: Each loss of `jd.losses` by its definition.
LOSSES = {
    "hinge": lambda m: np.maximum(0, 1 - m),
    "squared_hinge": lambda m: np.maximum(0, 1 - m) ** 2,
    "smooth_hinge": lambda m: np.where(m < 0, 0.5 - m, np.maximum(0, 1 - m) ** 2 / 2),
    "logistic": lambda m: np.logaddexp(0, -m),
    "exponential": lambda m: np.exp(-m),
    "perceptron": lambda m: np.maximum(0, -m),
    "ramp": lambda m: np.clip(1 - m, 0, 1),
    "sigmoid": lambda m: expit(-m),
    "savage": lambda m: expit(-2 * m) ** 2,
    "zero_one": lambda m: np.where(m <= 0, 1.0, 0.0),
}


def f32(a):
    return np.asarray(a, np.float32)


def f64(a):
    return np.asarray(a, np.float64)


def column(values):
    """Return x with one feature."""
    return f32(values)[:, None]


def normal(seed, *shape):
    return f32(np.random.default_rng(seed).normal(size=shape))


def coins(seed, *shape, p=0.5):
    return np.random.default_rng(seed).random(shape) < p


def signs(y):
    return np.where(f64(y) > 0, 1.0, -1.0)


def separable(n, d, *, gap=0.1, seed=0):
    """Return x and 0/1 labels that a plane separates with a margin of at least `gap`."""
    x, w = f64(normal(seed, n, d)), f64(normal(seed + 1, d))
    w /= np.linalg.norm(w)
    y = x @ w > 0.2
    return f32(x + gap * np.outer(signs(y), w)), f32(y)


def overlapping(n, d, *, seed=0):
    """Return x and 0/1 labels drawn from a logistic model."""
    x = normal(seed, n, d)
    chance = expit(x @ normal(seed + 1, d) / np.sqrt(d) + 0.3)
    return x, f32(np.random.default_rng(seed + 2).random(n) < chance)


def unscaled(x, *, seed=0):
    """Return x with correlated, offset features whose units span five orders of magnitude."""
    d = x.shape[1]
    mixed = x + 3 * x.mean(axis=1, keepdims=True) + 5 * normal(seed, d)
    return f32(mixed * np.logspace(-2, 3, d))


def grid(*shape):
    """Return a strategy for arrays of eighths, whose sums and products are exact in float32."""
    return arrays(np.int32, shape, elements=st.integers(-64, 64), fill=st.nothing()).map(
        lambda a: f32(a / 8)
    )


def grid_planes(d):
    return st.tuples(grid(d).filter(np.any), grid())


def scores64(plane, x):
    w, b = map(f64, plane)
    return w @ f64(x).T + b[..., None]


def distances64(plane, x):
    return scores64(plane, x) / np.linalg.norm(f64(plane[0]), axis=-1, keepdims=True)


def margin64(plane, x, y, where=True):
    return np.where(where, signs(y) * distances64(plane, x), np.inf).min(axis=-1)


def margin_loss64(plane, x, y, loss="logistic", weight=1.0, geometric=False):
    m = signs(y) * (distances64 if geometric else scores64)(plane, x)
    weight = f64(weight) * np.ones_like(m)
    return np.sum(weight * LOSSES[loss](m), axis=-1) / weight.sum(axis=-1)


def objective64(plane, x, y, loss="logistic", C=1.0, weight=1.0):
    total = np.sum(f64(weight) * LOSSES[loss](signs(y) * scores64(plane, x)), axis=-1)
    return np.sum(f64(plane[0]) ** 2, axis=-1) / 2 + C * total


def logistic_optimum(x, y, *, C=None, weight=1.0, fit_intercept=True):
    """Return the plane of least logistic loss, penalised if `C` is given, by damped Newton."""
    n, d = x.shape
    a = signs(y)[:, None] * np.c_[f64(x), np.full(n, float(fit_intercept))]
    ridge = np.r_[np.full(d, 0 if C is None else 1 / C), float(not fit_intercept)]
    weight = f64(weight) * np.ones(n)

    def value(v):
        return weight @ np.logaddexp(0, -a @ v) + ridge @ v**2 / 2

    v = np.zeros(d + 1)
    for _ in range(100):
        p = expit(-a @ v)
        grad = ridge * v - (weight * p) @ a
        step = np.linalg.solve((a.T * (weight * p * (1 - p))) @ a + np.diag(ridge), grad)
        if grad @ step < 1e-13 * value(v):
            v = v - step
            return v[:-1], v[-1]
        while value(v - step) > value(v):
            step /= 2
        v = v - step
    raise AssertionError("Newton's method did not converge")


def finite_differences(f, *args, step=1e-6):
    """Return the gradient of a scalar function in each argument, by float64 central differences."""
    args = [np.array(a, np.float64) for a in args]
    grads = [np.zeros_like(a) for a in args]
    for a, grad in zip(args, grads, strict=True):
        for index in np.ndindex(a.shape):
            centre = a[index]
            for direction in (1, -1):
                a[index] = centre + direction * step
                grad[index] += direction * float(f(*map(np.copy, args))) / (2 * step)
            a[index] = centre
    return grads


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    """Compare arrays, or tuples of arrays, in shape and value. NaN equals only an expected NaN."""
    if isinstance(actual, tuple):
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, rtol, atol)
        return
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(f64(actual), f64(expected), rtol=rtol, atol=atol)


def assert_same(actual, expected):
    """Compare two pytrees of arrays exactly."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, e)


def all_nan(tree):
    return all(np.isnan(a).all() for a in jax.tree.leaves(tree))


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def working_memory(f, *specs):
    """Return the bytes that the compiled `f` needs besides its arguments and results."""
    return jax.jit(f).lower(*specs).compile().memory_analysis().temp_size_in_bytes


@contextlib.contextmanager
def compilations():
    """Yield a list that gains an entry for each program compiled."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


#: Small problems are padded to this shape, because each new shape takes seconds to compile.
ROWS, COLUMNS = 1000, 30


def working(a):
    """Return `a` rounded to the precision that JAX now works in."""
    return np.asarray(a, np.float64 if jax.config.jax_enable_x64 else np.float32)


def table(x):
    """Return x as the solver sees it, in float64. A flat list is one feature."""
    return f64(working(x)).reshape(len(x), -1)


def padded(x, y, shape=(ROWS, COLUMNS)):
    """Return x, y and `where`, with columns of zeros and masked rows of NaN added."""
    x, (rows, columns) = table(x), shape
    n, d = x.shape
    x = np.pad(
        np.pad(x, [(0, 0), (0, columns - d)]), [(0, rows - n), (0, 0)], constant_values=np.nan
    )
    return (
        working(x),
        working(np.pad(f64(y), (0, rows - n), constant_values=9)),
        np.arange(rows) < n,
    )


def pick(result, index):
    """Return one problem of a batch."""
    return jax.tree.map(lambda a: np.asarray(a)[index], result)


@st.composite
def small_problems(draw, kind):
    """Draw x and y with both classes. x holds eighths, so low rank survives rounding."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    n = {"two rows": 2, "one positive": 1000}.get(kind) or draw(st.integers(3, 40))
    d = 1 if kind == "one column" else draw(st.integers(2, 8))
    x = np.round(8 * rng.normal(size=(n, d))) / 8
    if kind == "repeated rows":
        x = x[rng.integers(max(n // 3, 2), size=n)]
    if kind == "low rank":
        x = x[:, : d // 2] @ rng.integers(-2, 3, size=(d // 2, d))
    score = x @ rng.normal(size=d) + draw(st.sampled_from([0, 1])) * rng.normal(size=n)
    y = (score > np.median(score)) & (kind != "one positive")
    order = np.argsort(score)
    y[order[0]], y[order[-1]] = False, True
    return x, y


KINDS = ["plain", "repeated rows", "low rank", "one positive", "two rows", "one column"]


def _quadratic_program(diagonal, linear, a, bound):
    """Return the least ½ Σ diagonal·v² + linear·v with a v ≥ bound, by Clarabel."""
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-10
    cones = [clarabel.NonnegativeConeT(len(bound))]
    p, a = sparse.diags(diagonal, format="csc"), sparse.csc_matrix(-a)
    solution = clarabel.DefaultSolver(p, linear, a, -bound, cones, settings).solve()
    assert str(solution.status) == "Solved"
    return solution.obj_val


def _signed_rows(x, y, fit_intercept):
    return signs(y)[:, None] * np.c_[f64(x), np.ones((len(x), int(fit_intercept)))]


def hinge_optimum(x, y, C):
    """Return the least objective of the hinge, with a slack variable for each row."""
    (n, d), eye = x.shape, sparse.eye(len(x))
    a = sparse.bmat([[sparse.csc_matrix(_signed_rows(x, y, True)), eye], [None, eye]])
    diagonal, linear = np.r_[np.ones(d), np.zeros(n + 1)], np.r_[np.zeros(d + 1), np.full(n, C)]
    return _quadratic_program(diagonal, linear, a, np.r_[np.ones(n), np.zeros(n)])


def hinge_gradient(x, y, cost, output):
    """Return the gradient in x of `output · (w, b)`, from Clarabel's support points."""
    (n, d), eye = x.shape, sparse.eye(len(x))
    a, penalty = signs(y)[:, None] * np.c_[f64(x), np.ones(n)], np.r_[np.ones(d), 0]
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-13
    solution = clarabel.DefaultSolver(
        sparse.diags(np.r_[penalty, np.zeros(n)], format="csc"),
        np.r_[np.zeros(d + 1), cost],
        -sparse.bmat([[sparse.csc_matrix(a), eye], [None, eye]], format="csc"),
        -np.r_[np.ones(n), np.zeros(n)],
        [clarabel.NonnegativeConeT(2 * n)],
        settings,
    ).solve()
    plane, alpha = f64(solution.x[: d + 1]), f64(solution.z[:n])
    free = np.abs(a @ plane - 1) < 1e-7
    system = np.block([[np.diag(penalty), a[free].T], [a[free], np.zeros((free.sum(),) * 2)]])
    adjoint, pull = np.linalg.solve(system, np.r_[output, np.zeros(free.sum())]), np.zeros(n)
    pull[free] = adjoint[d + 1 :]
    return signs(y)[:, None] * (np.outer(alpha, adjoint[:d]) - np.outer(pull, plane[:d]))


def largest_margin(x, y, fit_intercept=True):
    """Return the largest margin of separable data."""
    a = _signed_rows(x, y, fit_intercept)
    diagonal = f64(np.arange(a.shape[1]) < x.shape[1])
    return (2 * _quadratic_program(diagonal, 0 * diagonal, a, np.ones(len(x)))) ** -0.5


def highs_separates(x, y, fit_intercept=True):
    """Return whether HiGHS finds a plane with every functional margin at least 1."""
    a = _signed_rows(x, y, fit_intercept)
    status = linprog(np.zeros(a.shape[1]), -a, -np.ones(len(x)), bounds=(None, None)).status
    assert status in (0, 2)
    return status == 0


def peak_memory(solver, *arguments, **options):
    """Return the most bytes that a direct call holds at once."""
    tracemalloc.start()
    try:
        solver(*arguments, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
