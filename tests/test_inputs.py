import functools

import jax
import numpy as np
import pytest

import jaxdisc as jd

from helpers import all_nan, assert_close, f32, margin64, normal

PLANE, X, Y = (normal(0, 3), f32(0.4)), normal(1, 6, 3), f32([0, 1, 1, 0, 1, 0])
LABELLED = [
    jd.functional_margins,
    jd.geometric_margins,
    jd.margin,
    jd.separates,
    jd.accuracy,
    functools.partial(jd.smooth_margin, temperature=0.5),
    jd.margin_loss,
    jd.objective,
]
BAD_LABELS = {
    r"\(0, 1, 2\)": [0, 1, 2, 0, 1, 0],
    r"\(-1, 0, 1\)": [0, 1, -1, 0, 1, 0],
    r"\(1, 2\)": [1, 2, 2, 1, 2, 1],
    r"\(0, 0.5, 1\)": [0, 1, 0.5, 0, 1, 0],
    r"\(0, 1, nan\)": [0, 1, np.nan, 0, 1, 0],
}
direct_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["direct", "jit"])


@direct_and_jit
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[:, :2]}, ValueError, r"x has shape \(6, 2\), but w has shape \(3,\)"),
        ({"x": X[0]}, ValueError, r"x must have shape \[n, d\], but has shape \(3,\)"),
        ({"x": X[None]}, ValueError, r"x must have shape \[n, d\], but has shape \(1, 6, 3\)"),
        ({"x": X[:0], "y": Y[:0]}, ValueError, "x has no rows"),
        ({"x": X.astype(np.complex64)}, TypeError, "x must hold real numbers"),
        ({"x": None}, TypeError, "x must be an array"),
        ({"y": Y[:5]}, ValueError, r"y has shape \(5,\), but x has shape \(6, 3\)"),
        ({"y": f32(1)}, ValueError, r"y has shape \(\), but x has shape \(6, 3\)"),
        ({"sample_weight": Y[:5]}, ValueError, r"sample_weight has shape \(5,\), but x has"),
        ({"where": Y[:5] > 0}, ValueError, r"where has shape \(5,\), but x has shape \(6, 3\)"),
        ({"where": np.arange(6)}, TypeError, "where must be a bool mask"),
        ({"plane": PLANE[0]}, TypeError, "plane must be a Hyperplane"),
        ({"plane": (f32(1), 0.0)}, ValueError, r"w must have shape \[..., d\]"),
        ({"plane": (X, Y[:5])}, ValueError, r"b has shape \(5,\), but w has shape \(6, 3\)"),
        (
            {"plane": (X, Y), "y": np.stack([Y, Y])},
            ValueError,
            r"w has shape \(6, 3\), y has shape \(2, 6\)",
        ),
    ],
)
def test_wrong_shapes_and_types_are_named(wrap, change, error, message):
    with pytest.raises(error, match=message):
        wrap(jd.margin_loss)(**{"plane": PLANE, "x": X, "y": Y, **change})


@direct_and_jit
@pytest.mark.parametrize(
    "f", [jd.decision, jd.side, jd.predict, jd.distance, jd.project, jd.reflect, jd.clearance]
)
def test_points_must_have_the_features_of_the_plane(wrap, f):
    with pytest.raises(ValueError, match=r"x has shape \(6, 2\), but w has shape \(3,\)"):
        wrap(f)(PLANE, X[:, :2])


@pytest.mark.parametrize("f", LABELLED)
def test_bad_labels_raise_directly_and_give_nan_under_jit(f):
    for shown, y in BAD_LABELS.items():
        with pytest.raises(ValueError, match=shown + ".*y == k"):
            f(PLANE, X, y)
        value = jax.jit(f)(PLANE, X, f32(y))
        assert not value if f is jd.separates else all_nan(value)


@direct_and_jit
def test_only_a_proof_counts_as_separable(wrap):
    verdict = np.int32([[jd.Verdict.SEPARABLE, jd.Verdict.NOT_SEPARABLE, jd.Verdict.UNDECIDED]])
    bounds = jd.MarginBounds._make([jax.device_put(verdict)] * len(jd.MarginBounds._fields))
    separable = wrap(lambda bounds: bounds.separable)(bounds)
    assert separable.dtype == bool and separable.tolist() == [[True, False, False]]


def test_bad_labels_never_separate():
    x = f32([[-1], [1], [2]])
    assert not jax.jit(jd.separates)(([1.0], 0.0), x, f32([0, 1, 2]))


def test_bad_labels_spoil_their_own_problem_and_its_gradient():
    y = np.stack([Y, 2 * Y, 2 * Y - 1])
    both = jax.jit(jax.vmap(jax.value_and_grad(jd.margin), (None, None, 0)))
    value, (dw, _) = both(PLANE, X, y)
    assert_close(value, margin64(PLANE, X, Y) * np.array([1, np.nan, 1]))
    assert np.isnan(dw).all(axis=1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match=r"problem 1 .*\(0, 2\)"):
        jd.margin(PLANE, X, y)


def test_data_that_jit_closes_over_counts_as_traced():
    assert np.isnan(jax.jit(lambda: jd.margin(PLANE, X, 2 * Y))())


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_bad_weights(weight):
    weights = f32([1, 1, weight, 1, 1, 1])
    with pytest.raises(ValueError, match="row 2 has weight"):
        jd.margin_loss(PLANE, X, Y, sample_weight=weights)
    assert np.isnan(jax.jit(jd.margin_loss)(PLANE, X, Y, sample_weight=weights))


@pytest.mark.parametrize(
    ("f", "name", "value"),
    [
        (functools.partial(jd.side, PLANE, X), "atol", -1.0),
        (functools.partial(jd.smooth_margin, PLANE, X, Y), "temperature", 0.0),
        (functools.partial(jd.objective, PLANE, X, Y), "C", -1.0),
    ],
)
def test_bad_options_raise_directly_and_give_nan_under_jit(f, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        f(**{name: value})
    assert all_nan(jax.jit(f)(**{name: value}))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.margin(PLANE, X, list("ababab")), ValueError, "'a', 'b'.*y == k"),
        (lambda: jd.decision(PLANE, [[1, 2, 3], [1]]), ValueError, "x must be a rectangular"),
        (lambda: jd.project(PLANE, X, offset=Y[:5]), ValueError, r"offset has shape \(5,\)"),
        (lambda: jd.side(PLANE, X, atol=Y), ValueError, "atol must be a scalar"),
        (lambda: jd.from_augmented([1.0]), ValueError, "w_hat must have shape"),
        (lambda: jd.random_plane(jax.random.key(0), 0), ValueError, "d must be at least 1"),
        (lambda: jd.margin_loss(PLANE, X, Y, loss=1), TypeError, "loss must be a function"),
    ],
)
def test_other_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_dates_are_refused_with_the_way_to_pass_them():
    with pytest.raises(TypeError, match=r'timedelta64\(1, "D"\) turns times into numbers of days'):
        jd.solve(np.zeros((2, 1), "datetime64[s]"), [0, 1])
