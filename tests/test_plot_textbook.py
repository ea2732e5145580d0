"""`plot.geometry`, an SVM's picture, overlays and legends, read back from the artists."""

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.svm import SVC
from test_plot import artist, axes, legend, points, shown

import jaxdisc as jd
from jaxdisc import plot

from helpers import assert_close, coins, f64, normal, scores64

mpl.use("agg")

Y = coins(0, 60)
X = f64(normal(1, 60, 2)) + 2.2 * Y[:, None]


@pytest.mark.parametrize("scale", [1, 1e-200])
def test_geometry(scale):
    ax = plot.geometry((scale * f64([3, 4]), scale * -10), [[3, 4], [-1, 0]], ax=axes())
    texts = {text.get_text(): f64(text.xy) for text in ax.texts}
    assert legend(ax) == ["f = 0", "f < 0", "f > 0", "projection"] and ax.get_aspect() == 1
    assert_close(points(ax, "projection"), [[1.2, 1.6], [0.56, 2.08]])
    assert_close((texts["x₀"], texts["0"], texts["+3"]), ([1.2, 1.6], [0, 0], [3, 4]))
    way = texts["w"] - texts["x₀"]
    assert_close(way / np.linalg.norm(way), [0.6, 0.8])
    assert artist(ax, "f > 0").get_path().contains_points([[3, 4], [0, 0]]).tolist() == [
        True,
        False,
    ]
    assert all(ax.viewLim.contains(*place) for place in texts.values()) and "−2.6" in texts


@pytest.mark.parametrize("seed", range(4))
def test_the_distances_of_close_points_are_written_apart(seed):
    x = [5, 1.6] + 0.4 * normal(seed, 6, 2)
    ax = plot.geometry(([1, 1], -6.6), x, ax=Figure(layout="constrained").subplots())
    ax.figure.draw_without_rendering()
    written = [text for text in ax.texts if text.get_text()[:1] in ("+", "−")]
    for text in written:
        distance = float(text.get_text().replace("−", "-"))
        assert_close(distance, (sum(text.xy) - 6.6) / np.sqrt(2), 1e-2)
    boxes = [Text.get_window_extent(text) for text in written]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 6
    assert not any(box.count_contains(ax.transData.transform(x)) for box in boxes)


@pytest.mark.parametrize("given", [None, [0, 0], normal(0, 13, 2)], ids=["none", "one", "many"])
def test_geometry_through_the_origin(given):
    ax = plot.geometry(([0, 2], 0), given, ax=axes())
    assert {text.get_text() for text in ax.texts} - {"", "0"} == {"w", "x₀ = 0"}
    assert np.all(ax.viewLim.size > 0)


@pytest.mark.parametrize(
    ("plane", "given", "message"),
    [
        (([1, 2, 3], 0), None, "two dimensions"),
        (([0, 0], 1), None, "w is 0"),
        (([1, 2], 0), [[1, 2, 3]], "must agree"),
        (([1, 2], 0), [[1, 2], [np.nan, 0]], "point 1 holds NaN"),
    ],
)
def test_geometry_refuses_what_has_no_picture(plane, given, message):
    with pytest.raises(ValueError, match=message):
        plot.geometry(plane, given, ax=axes())


@pytest.mark.parametrize("C", [0.05, 1.0])
def test_a_hinge_has_its_support_points_and_its_two_lines(C):
    kept = np.arange(60) % 6 != 0
    result = jd.solve(X, Y, loss="hinge", C=C, where=kept)
    ax = plot.plane(result, X, Y, where=kept, ax=axes())
    support = np.sort(SVC(kernel="linear", C=C, tol=1e-9).fit(X[kept], Y[kept]).support_)
    assert_close(points(ax, "support"), X[kept][support])
    dashed = [line.get_xydata() for line in ax.lines if line.get_linestyle() == "--"]
    assert_close(scores64(result.plane, np.concatenate(dashed)), [-1, -1, 1, 1])
    assert legend(ax).count("f = ±1") == 1


def test_the_largest_margin_has_its_support_points():
    ax = plot.plane(
        jd.max_margin([[0, 0], [2, 0], [5, 1]], [0, 1, 1]),
        [[0, 0], [2, 0], [5, 1]],
        [0, 1, 1],
        ax=axes(),
    )
    assert_close(points(ax, "support"), [[0, 0], [2, 0]])
    assert "margin 1" in legend(ax)


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge", "smooth_hinge", "squared"])
@pytest.mark.parametrize("C", [1e-3, 1.0])
def test_other_results_are_drawn_as_their_planes(loss, C):
    result = jd.solve(X, Y, loss=loss, C=C)
    assert legend(plot.plane(result, X, Y, ax=axes())) == legend(
        plot.plane(result.plane, X, Y, ax=axes())
    )


def test_a_hinge_on_other_rows_marks_no_support_points():
    result = jd.solve(X, Y, loss="hinge")
    for rows in slice(30), slice(None, None, -1):
        assert legend(plot.plane(result, X[rows], Y[rows], ax=axes()))[-1] == "nearest"


def test_planes_overlay_in_their_own_colours():
    ax, names = axes(), ["$a$", "_b", "c"]
    for name, w in zip(names, [[1, 1], [1, 0], [0, 1]], strict=True):
        plot.plane((w, -1.1 * sum(w)), X, Y, label=name, ax=ax)
    entries = [shown(text).split(",")[0] for text in legend(ax)]
    assert sorted(entries) == sorted(["negative", "positive", "nearest", *names])
    assert len({to_rgb(line.get_color()) for line in ax.lines}) == 3
    assert len(ax.patches) == 2 and len(ax.collections) == 2 + 3


def test_planes_in_many_features_do_not_overlay():
    x = normal(0, 60, 3)
    ax = plot.plane(([1, 0, 0], 0), x, Y, label="a", ax=axes())
    with pytest.raises(ValueError, match="one or two features"):
        plot.plane(([0, 1, 0], 0), x, Y, label="b", ax=ax)


@pytest.mark.parametrize("size", [(6.4, 4.8), (4, 3)])
@pytest.mark.parametrize("seed", range(4))
def test_a_legend_covers_no_point_or_bar(seed, size):
    n = [60, 300, 3000, 25_000][seed]
    y = coins(seed, n)
    x = normal(seed + 1, n, 2) + y[:, None] * normal(seed + 2, 2) * 3
    plane = jd.solve(x, y).plane
    for draw in plot.plane, plot.margins:
        ax = draw(plane, x, y, ax=Figure(size, layout="constrained").subplots())
        ax.figure.draw_without_rendering()
        box = ax.get_legend().get_window_extent().transformed(ax.transData.inverted())
        if draw is plot.plane:
            assert not box.count_contains(x)
        else:
            assert not any(bars.get_path().intersects_bbox(box) for bars in ax.patches)


def test_lone_axes_with_no_layout_make_room_for_their_legend():
    x, ax = np.tanh(normal(0, 400, 2)), Figure().subplots()
    y = x[:, 0] > x[:, 1]
    for C in 0.01, 1, 100:
        plot.plane(jd.solve(x, y, C=C), x, y, label=f"C = {C}", ax=ax)
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert ax.bbox.x1 <= box.x0 and box.x1 <= ax.figure.bbox.x1
