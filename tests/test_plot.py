"""What the plots draw, read back from the artists and compared with NumPy."""

import functools
import importlib
import sys
import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import jaxdisc as jd
from jaxdisc import plot

from helpers import LOSSES, assert_close, coins, distances64, f64, normal, signs

mpl.use("agg")

# The signed distances are -1, -3, 1, 1, 4 and -2.
PLANE = ([3.0, 4.0], -5.0)
X = np.array([[0, 0], [-2, -1], [2, 1], [-2, 4], [3, 4], [1, -2]], float)
Y = np.array([0, 0, 1, 1, 1, 0])
NAN = np.nan


def axes():
    return Figure().subplots()


@pytest.fixture
def ax():
    return axes()


def artist(ax, label):
    (found,) = (a for a in ax.get_children() if str(a.get_label()).startswith(label))
    return found


def points(ax, label):
    return f64(artist(ax, label).get_offsets())


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def shown(text):
    """Return the string that matplotlib renders, which must not be mathematics."""
    assert not mpl.cbook.is_math_text(text)
    return text.replace(r"\$", "$").strip()


def in_view(ax, p):
    """Return points in coordinates where the view is the unit square."""
    return (p - ax.viewLim.p0) / ax.viewLim.size


def record(loss):
    return SimpleNamespace(loss=f64(loss), margin=-f64(loss))


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_plane_draws_points_boundary_band_and_nearest(ax, scale):
    assert plot.plane((scale * f64(PLANE[0]), scale * PLANE[1]), X, Y, ax=ax) is ax
    assert legend(ax) == ["negative", "positive", "boundary", "margin 1", "nearest"]
    assert_close(points(ax, "negative"), X[Y == 0])
    assert_close(points(ax, "positive"), X[Y == 1])
    assert_close(points(ax, "nearest"), X[[0, 2, 3]])
    assert_close(distances64(PLANE, artist(ax, "boundary").get_xydata()), [0, 0], atol=1e-12)
    assert_close(distances64(PLANE, artist(ax, "margin").get_xy()[:4]), [-1, -1, 1, 1])
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_aspect()) == ("feature 0", "feature 1", 1)


def test_each_class_has_its_own_marker_and_its_colour_tints_its_side(ax):
    plot.plane(PLANE, X, Y, ax=ax)
    classes = artist(ax, "negative"), artist(ax, "positive")
    assert len({len(c.get_paths()[0].vertices) for c in classes}) == 2
    for k, drawn in enumerate(classes):
        colour = to_rgb(drawn.get_facecolor()[0])
        (tint,) = (p for p in ax.patches if to_rgb(p.get_facecolor()) == colour)
        assert tint.get_path().contains_points(X[[1, 4]]).tolist() == [k == 0, k == 1]


@pytest.mark.parametrize(
    ("plane", "y", "missed", "nearest"),
    [
        (PLANE, [0, 0, 1, 1, 0, 0], 1, [0, 2, 3]),
        (PLANE, 1 - Y, 6, [0, 2, 3]),
        (([3, 4], 0), Y, 1, [0]),
    ],
    ids=["one wrong", "all wrong", "one on the plane"],
)
def test_a_plane_that_does_not_separate_has_no_band(ax, plane, y, missed, nearest):
    plot.plane(plane, X, y, ax=ax)
    assert legend(ax) == ["negative", "positive", f"boundary, misses {missed} of 6", "nearest"]
    assert len(ax.patches) == 2
    assert_close(points(ax, "nearest"), X[nearest])


@pytest.mark.parametrize(
    ("w", "b", "unit", "offset"),
    [
        ([1, 0], -0.5, 1, 0),
        ([0, -2], 1, 1, 0),
        ([1, 1], 100, 1, 0),
        ([0, 1], -100, 1, 0),
        ([3, 4], -5, [1e6, 1e-4], 0),
        ([3, 4], -5, 1, [1e9, -1e10]),
    ],
    ids=["vertical", "horizontal", "far away", "far above", "unscaled", "beyond float32"],
)
def test_the_view_holds_the_points_and_the_boundary_crosses_it(ax, w, b, unit, offset):
    x, w = X * unit + offset, f64(w) / unit
    plane = w, b - np.sum(w * offset)
    plot.plane(plane, x, Y, ax=ax)
    np.testing.assert_array_equal(points(ax, "positive"), x[Y == 1])
    ends = artist(ax, "boundary").get_xydata()
    assert_close((ends - offset) @ w + b, [0, 0], atol=1e-4)
    corners = np.sign(distances64(plane, ax.viewLim.corners()))
    assert corners.min() == -1 and corners.max() == 1
    assert np.all(np.abs(in_view(ax, x) - 0.5) < 0.5)
    reach = np.abs(in_view(ax, ends) - 0.5).max(axis=1)
    assert np.all((reach > 1) & (reach < 100))
    assert abs(b) == 100 or np.ptp(in_view(ax, x), axis=0).min() > 0.8


def test_one_feature_is_drawn_against_the_class(ax):
    plot.plane(([-2.0], 3.0), [[0], [1], [2.5]], [1, 1, 0], class_names=["no", "yes"], ax=ax)
    assert_close(points(ax, "yes"), [[0, 1], [1, 1]])
    assert_close(points(ax, "nearest"), [[1, 1]])
    assert_close(artist(ax, "boundary").get_xdata(), [1.5, 1.5])
    assert_close(artist(ax, "margin").get_xy()[:4, 0], [2, 2, 1, 1])
    assert [t.get_text() for t in ax.get_yticklabels()] == ["no", "yes"]


@pytest.mark.parametrize("shape", [(40, 5), (12, 20_000)], ids=["tall", "wide"])
def test_more_features_give_distance_against_the_main_direction(ax, shape):
    w, x = f64(normal(0, shape[1])), f64(normal(1, *shape))
    unit = w / np.linalg.norm(w)
    x = x + 30 * np.outer(normal(2, len(x)), unit) + 1000  # Most of the spread is across the plane.
    plane = w, -w @ x.mean(axis=0)
    distance = distances64(plane, x)
    y = distance > 0
    tracemalloc.start()
    plot.plane(plane, x, y, ax=ax)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # A d × d matrix of the wide data takes 3.2 GB.

    feet = x - np.outer(distance, unit)
    u, s, vt = np.linalg.svd(feet - feet.mean(axis=0), full_matrices=False)
    along = u[:, 0] * s[0] * np.sign(vt[0, np.abs(vt[0]).argmax()])
    assert_close(points(ax, "positive"), np.c_[along, distance][y])
    assert_close(points(ax, "negative"), np.c_[along, distance][~y])
    assert_close(artist(ax, "boundary").get_ydata(), [0, 0], atol=1e-12)
    band = np.abs(distance).min() * f64([-1, -1, 1, 1])
    assert_close(artist(ax, "margin").get_xy()[:4, 1], band)


def test_rounding_is_not_drawn_as_a_direction(ax):
    w = f64([0.1, 0.7, 0.3])
    plot.plane((w, 0.0), np.outer([1, 2, 7], w), [1, 1, 1], ax=ax)
    assert_close(points(ax, "positive"), np.outer([1, 2, 7], [0, np.linalg.norm(w)]))


@pytest.mark.parametrize("f", [plot.plane, plot.margins])
@pytest.mark.parametrize("where", [Y == 1, np.arange(6) == 2], ids=["one class", "one row"])
def test_one_class(ax, f, where):
    f(PLANE, X, Y, where=where, ax=ax).figure.draw_without_rendering()
    assert legend(ax)[:3] == ["positive", "boundary", "margin 1"]


@pytest.mark.parametrize(
    ("plane", "x", "y", "where"),
    [
        (PLANE, X.tolist(), Y.tolist(), None),
        (jd.Hyperplane(jnp.array([3.0, 4.0]), jnp.array(-5.0)), jnp.array(X), Y == 1, None),
        (([[3, 4]], [-5]), X.astype(np.int32), (2 * Y - 1)[:, None], None),
        (PLANE, pd.DataFrame(X), pd.Series(Y, dtype="uint8"), pd.Series([True] * 6)),
        (PLANE, np.r_[[[NAN, np.inf]], X], np.r_[9, Y], np.arange(7) > 0),
        (
            PLANE,
            pd.DataFrame([[None, 0], *X], dtype="Float64"),
            pd.Series([None, *Y], dtype="Int64"),
            [False] + [True] * 6,
        ),
    ],
    ids=["lists", "jax and bool", "a batch of one", "pandas", "masked NaN", "masked NA"],
)
def test_containers_labels_and_masks(plane, x, y, where):
    ax = plot.plane(plane, x, y, where=where, ax=axes())
    assert_close(points(ax, "negative"), X[Y == 0])
    assert_close(points(ax, "nearest"), X[[0, 2, 3]])
    ax = plot.margins(plane, x, y, where=where, bins=3, ax=axes())
    assert_close(artist(ax, "positive").get_data().values, [2, 0, 1])


def test_many_points_are_all_drawn_and_neither_class_is_on_top(ax):
    x, y = normal(0, 21_000, 2), coins(1, 21_000)
    plot.plane(PLANE, x, y, ax=ax)
    layers = ax.collections[:-1]
    assert len(layers) > 20 and all(layer.get_rasterized() for layer in layers)
    for k in range(2):
        drawn = np.concatenate([layer.get_offsets() for layer in layers[k::2]])
        assert_close(np.unique(f64(drawn), axis=0), np.unique(x[y == k], axis=0))
    assert len(legend(ax)) == 4


def test_names_are_shown_as_written():
    names = ["_cost in $ or $^", r"$\x$"]
    ax = plot.plane(PLANE, pd.DataFrame(X, columns=names), Y, class_names=names, ax=axes())
    assert [shown(ax.get_xlabel()), shown(ax.get_ylabel())] == names
    for drawn in (
        ax,
        plot.margins(PLANE, X, Y, class_names=names, ax=axes()),
        plot.plane((np.eye(2), 0.0), X, Y, class_names=names, ax=axes()),
        plot.path(([[2.0, 1.0]], 0.0), [1.0], feature_names=names, ax=axes()),
        plot.history(record([[2, 1], [3, 1]]), labels=names, ax=axes()),
        plot.losses(jd.losses.hinge, jd.losses.ramp, labels=names, ax=axes()),
    ):
        drawn.legend(loc="lower left")  # The user's own legend keeps them too.
        drawn.figure.draw_without_rendering()
        assert [shown(text) for text in legend(drawn)[:2]] == names


def tints(ax):
    """Return each class's region, found by the colour of its points."""
    classes = [c for c in ax.collections if c.get_label().startswith("class")]
    owner = {to_rgb(c.get_facecolor()[0]): int(c.get_label().split()[1]) for c in classes}
    assert len(owner) == len(classes)
    return {owner[to_rgb(p.get_facecolor())]: p.get_path() for p in ax.patches}


@pytest.mark.parametrize(
    ("count", "unit", "offset"), [(2, 1, 0), (10, 1, 0), (4, [1e6, 1e-4], 0), (4, 1, [1e9, -1e10])]
)
def test_each_region_is_where_its_plane_scores_highest(ax, count, unit, offset):
    w, b, z = f64(normal(0, count, 2)), f64(normal(1, count)), f64(normal(2, 500, 2))
    best, y, x = (z @ w.T + b).argmax(axis=1), np.arange(500) % count, z * unit + offset
    planes = w / unit, b - (w / unit * offset).sum(axis=1)
    assert plot.plane(planes, x, y, ax=ax) is ax
    missed = f"boundary, misses {np.sum(best != y)} of 500"
    assert legend(ax) == [*(f"class {k}" for k in range(count)), missed]
    assert tints(ax).keys() >= set(best)
    for k, region in tints(ax).items():
        np.testing.assert_array_equal(points(ax, f"class {k}"), x[y == k])
        np.testing.assert_array_equal(region.contains_points(x), best == k)
    ends = (np.concatenate(artist(ax, "boundary").get_segments()) - offset) / unit
    top = np.sort(ends @ w.T + b, axis=1)
    assert_close(top[:, -1], top[:, -2], atol=1e-4)
    assert np.ptp(in_view(ax, x), axis=0).min() > 0.8


def test_an_absent_class_and_a_repeated_plane_have_no_region(ax):
    planes = [[0, 0], [1, 0], [-1, 0], [1, 0]], [-np.inf, 0, 0, 0]
    x, y = [[0, 5], [1, 0], [-1, 1], [2, 2], [NAN, NAN]], [0, 1, 2, 3, -1]
    plot.plane(planes, x, y, where=np.arange(5) < 4, ax=ax).figure.draw_without_rendering()
    assert tints(ax).keys() == {1, 2} and legend(ax)[-1] == "boundary, misses 2 of 4"
    assert np.abs(np.concatenate(artist(ax, "boundary").get_segments())[:, 0]).max() < 1e-12


def test_the_regions_of_one_feature_are_intervals(ax):
    plot.plane(([[-1], [0], [1]], [1, 0, -3]), [[0], [2], [4]], [0, 1, 2], ax=ax)
    assert_close(points(ax, "class 2"), [[4, 2]])
    cuts = np.concatenate(artist(ax, "boundary").get_segments())[:, 0]
    assert_close(np.unique(cuts.round(9)), [1, 3])
    assert legend(ax)[-1] == "boundary"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plane": (np.eye(3), 0.0), "x": np.ones((6, 3))}, "one or two features, but x has 3"),
        ({"plane": (np.eye(3, 2), [0, NAN, 0])}, "holds NaN or inf"),
        ({"plane": (np.eye(3, 2), [0, np.inf, 0])}, "holds NaN or inf"),
        ({"plane": (np.eye(3, 2), -np.inf)}, "holds NaN or inf"),
        ({"y": 2 * Y - 1}, "integers from 0 to 2, but holds -1"),
        ({"y": Y / 2}, "but holds 0.5"),
        ({"y": [Y, Y, Y]}, r"batch of shape \(3,\)"),
        ({"class_names": ["a", "b"]}, "class_names must have length 3"),
    ],
)
def test_bad_regions(change, message):
    with pytest.raises(ValueError, match=message):
        plot.plane(**{"plane": (np.eye(3, 2), 0.0), "x": X, "y": Y} | change)


def test_path_sorts_C_leaves_gaps_and_drops_what_is_always_zero(ax):
    w = [[3, 0, -9], [0, 0, 0], [NAN, NAN, NAN], [1, 0, 0], [4, 0, -20]]
    assert plot.path((w, 0.0), [100, 0.1, 10, 1, np.inf], ax=ax) is ax
    assert legend(ax) == ["feature 2", "feature 0"] and ax.get_xscale() == "log"
    np.testing.assert_array_equal(
        artist(ax, "feature 2").get_xydata(), [[0.1, 0], [1, 0], [10, NAN], [100, -9]]
    )
    assert_close(f64(ax.collections[0].get_offsets())[:, 1], [-20, 4])
    ax.figure.draw_without_rendering()
    assert ax.get_ylim()[0] < -20 and 0.05 < ax.get_xlim()[0] < 0.1 and ax.get_xlim()[1] < 200


def test_path_names_ten_features_and_draws_all(ax):
    w = np.outer([1, 2], np.arange(15.0))
    plot.path((w, 0.0), [1, 10], ax=ax)
    assert legend(ax) == [*(f"feature {j}" for j in range(14, 4, -1)), "4 more"]
    assert_close(f64(artist(ax, "4 more").get_segments())[..., 1], w.T[4:0:-1])
    assert plot.path((0 * w, 0.0), [1, 10], ax=axes()).get_legend() is None


def test_margins_counts_each_class(ax):
    x, y = normal(0, 300, 2), coins(1, 300)
    gamma = signs(y) * distances64(PLANE, x)
    assert plot.margins(PLANE, x, y, bins=12, ax=ax) is ax
    for label, rows in ("negative", ~y), ("positive", y):
        counts, edges, _ = artist(ax, label).get_data()
        assert_close(counts, np.histogram(gamma[rows], edges)[0])
        assert counts.sum() == rows.sum() and 0 in edges and len(counts) == 13
    assert_close(artist(ax, "margin").get_xdata(), [gamma.min()] * 2)
    assert f"boundary, misses {np.sum(gamma <= 0)} of 300" in legend(ax)


@pytest.mark.parametrize(
    ("where", "left"), [(None, 1), (np.arange(6) == 0, 1), (np.arange(6) > 0, 0)]
)
def test_margins_counts_a_point_on_the_plane_as_missed(ax, where, left):
    plot.margins(([3, 4], 0), X, Y, where=where, ax=ax)
    counts, edges, _ = artist(ax, "negative").get_data()
    assert counts[edges[1:] <= 0].sum() == left


@pytest.mark.parametrize("f", [plot.plane, plot.margins])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"plane": (np.ones((3, 2)), 0.0), "y": Y > 0},
            ValueError,
            r"one plane.*batch of shape \(3,\)",
        ),
        ({"y": [Y, Y]}, ValueError, r"batch of shape \(2,\)"),
        ({"plane": ([0.0, 0.0], 1.0)}, ValueError, "w is 0"),
        ({"plane": ([NAN, 1.0], 1.0)}, ValueError, "plane holds NaN"),
        ({"plane": ([1.0, 1.0], np.inf)}, ValueError, "plane holds NaN or inf"),
        ({"plane": SimpleNamespace(coef_=X[:1])}, TypeError, r"pass \(model\.coef_\[k\]"),
        ({"x": np.where(X == 3, NAN, X)}, ValueError, "row 4 of x holds NaN"),
        ({"x": X[:, :1]}, ValueError, r"x has shape \(6, 1\), but w"),
        ({"y": np.arange(6) % 3}, ValueError, "3 distinct labels"),
        ({"where": np.zeros(6, bool)}, ValueError, "masks every row"),
        ({"where": Y}, TypeError, "bool mask"),
        ({"class_names": "ab"}, ValueError, "class_names must have length 2, but has length 1"),
        ({"ax": np.empty(2, object)}, TypeError, "one matplotlib Axes"),
    ],
)
def test_bad_planes_and_data_are_refused_before_a_figure_opens(f, change, error, message):
    before = plt.get_fignums()
    with pytest.raises(error, match=message):
        f(**{"plane": PLANE, "x": X, "y": Y} | change)
    assert plt.get_fignums() == before


def test_history_of_a_fit():
    result = jd.fit([[-1.0], [1.0]], [0, 1], optimizer=optax.sgd(1.0), max_steps=9, history=True)
    (line,) = plot.history(result, ax=axes()).lines
    assert_close(line.get_xydata(), [[0, np.log(2)], [1, LOSSES["logistic"](0.5)]])
    ax = plot.history(result.history, quantity="margin", ax=axes())
    assert_close(ax.lines[0].get_ydata(), [NAN, 1])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("step", "margin") and ax.get_xlim()[0] <= 0
    with pytest.raises(ValueError, match="history=True"):
        plot.history(result._replace(history=None))


def test_history_of_a_batch_drops_the_padding_and_keeps_gaps(ax):
    loss = [[[4, 2, 1, NAN], [3, NAN, NAN, NAN]], [[NAN] * 4, [5, np.inf, 2, NAN]]]
    assert plot.history(record(loss), ax=ax) is ax
    assert [line.get_ydata().tolist() for line in ax.lines] == [[4, 2, 1], [3], [], [5, np.inf, 2]]
    assert legend(ax) == ["problem 0, 0", "problem 0, 1", "problem 1, 0", "problem 1, 1"]
    ax.figure.draw_without_rendering()
    assert ax.get_xlim()[1] < 3


def test_a_large_batch_has_no_legend(ax):
    plot.history(record(np.ones((11, 3))), ax=ax)
    assert len(ax.lines) == 11 and ax.get_legend() is None


def test_histories_overlay_and_a_zero_loss_stays_visible(ax):
    assert plot.history(record([1, 0.5]), labels="a", ax=ax).get_yscale() == "linear"
    assert plot.history(record([1, 1e-4]), labels="b", ax=ax).get_yscale() == "log"
    assert plot.history(record([1, 0]), labels="c", ax=ax).get_yscale() == "linear"
    assert ax.get_ylim()[0] < 0 and legend(ax) == ["a", "b", "c"]
    assert len({line.get_color() for line in ax.lines}) == 3


def test_losses_follow_their_definitions_in_distinct_styles(ax):
    assert plot.losses([getattr(jd.losses, name) for name in LOSSES], ax=ax) is ax
    assert legend(ax) == list(LOSSES)
    for line, definition in zip(ax.lines, LOSSES.values(), strict=True):
        m, value = line.get_xydata().T
        assert (m[0], m[-1]) == (-1.5, 2.5)
        assert_close(value, definition(m), atol=1e-7)
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines}) == len(LOSSES)
    usual = {"hinge", "squared_hinge", "smooth_hinge", "logistic", "exponential", "zero_one"}
    assert set(legend(plot.losses(ax=axes()))) == usual | {"squared"}


def test_users_losses(ax):
    def _power(m, p=2):
        return jnp.abs(1 - m) ** p

    plot.losses(_power, lambda m: -m, functools.partial(_power, p=1), limits=(-0.7, 1.9), ax=ax)
    assert [shown(text) for text in legend(ax)] == ["_power", "loss 1", "_power"]
    m = ax.lines[0].get_xdata()
    assert_close(f64([line.get_ydata() for line in ax.lines]), [(1 - m) ** 2, -m, abs(1 - m)])
    assert 0 in m and 1 in m


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plot.plane(PLANE, X, Y, feature_names=["a"]), ValueError, "must have length 2"),
        (lambda: plot.path((X, 0.0), [1, 2]), ValueError, r"they have \(6, 2\) and \(2,\)"),
        (lambda: plot.path((X[:2], 0.0), [0, 1]), ValueError, "C must be positive"),
        (lambda: plot.path((X[:1], 0.0), [np.inf]), ValueError, "some must be finite"),
        (lambda: plot.path((X[:1] * NAN, 0.0), [1]), ValueError, "every plane holds NaN"),
        (lambda: plot.path(SimpleNamespace(plane=PLANE), [1]), TypeError, r"pass its \.plane"),
        (lambda: plot.margins(PLANE, X, Y, bins=0), ValueError, "positive integer"),
        (lambda: plot.history([1.0, 0.5]), TypeError, "result of fit.*not list"),
        (lambda: plot.history(record(1.0)), ValueError, "axis of steps"),
        (lambda: plot.history(record([NAN])), ValueError, "no finite loss"),
        (lambda: plot.history(record([1]), quantity="gap"), ValueError, "'loss' or 'margin'"),
        (lambda: plot.history(record([1]), labels=[1, 2]), ValueError, "must have length 1"),
        (lambda: plot.losses(1), TypeError, "function such as"),
        (lambda: plot.losses([]), ValueError, "empty"),
        (lambda: plot.losses(jnp.sum), ValueError, "elementwise"),
        (lambda: plot.losses(limits=(1, NAN)), ValueError, "two finite margins"),
    ],
)
def test_bad_options(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_each_call_opens_one_labelled_figure_and_changes_no_setting():
    before, settings = plt.get_fignums(), (dict(mpl.rcParams), dict(jax.config.values))
    drawn = (
        plot.plane(PLANE, X, Y),
        plot.margins(PLANE, X, Y),
        plot.history(record([1])),
        plot.losses(),
        plot.path(([[1.0]], 0.0), [1.0]),
    )
    assert plt.get_fignums() == [*before, *(ax.figure.number for ax in drawn)]
    assert (dict(mpl.rcParams), dict(jax.config.values)) == settings
    for ax in drawn:
        assert ax.get_xlabel() and ax.get_ylabel()
        plt.close(ax.figure)


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "jaxdisc.plot")
    with pytest.raises(ImportError, match="the extra 'plot'"):
        importlib.import_module("jaxdisc.plot")
