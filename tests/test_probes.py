"""The probes example, on synthetic activations whose best accuracy is known."""

import io
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import jax
import joblib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.stats import norm

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/probes.py")))

N, D = 600, 12
#: In each layer the classes are unit Gaussians at ± this distance, so the best accuracy is Φ of it.
SHIFTS = np.array([0.0, 1.5, 0.6])
#: Three standard errors of an accuracy near chance.
NOISE = 3 * 0.5 / np.sqrt(N)


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    y = np.arange(N) % 2 == 1
    signal = SHIFTS[:, None, None] * (2 * y - 1)[:, None] / np.sqrt(D)
    layers = np.float32(rng.normal(size=(len(SHIFTS), N, D)) + signal)
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        joblib.parallel_config(backend="sequential"),
        redirect_stdout(io.StringIO()) as printed,
    ):
        figure = example.study(layers, y, rng)
        timing, *tables = printed.getvalue().split("\n\n")
        probes, _, erasure = (np.loadtxt(re.findall(r"(?m)^ +\d.*", table)) for table in tables)
        yield SimpleNamespace(
            layers=layers, y=y, timing=timing, probes=probes, erasure=erasure, figure=figure
        )
    plt.close(figure)


def test_probes_find_what_each_layer_holds_and_controls_find_nothing(study):
    _, accuracy, _, shuffled, highest, _ = study.probes.T
    np.testing.assert_allclose(accuracy, norm.cdf(SHIFTS), atol=NOISE)
    np.testing.assert_allclose(shuffled, 0.5, atol=NOISE / 2)
    assert np.all(accuracy[1:] > highest[1:])


def test_scikit_learn_solves_the_same_problems(study):
    errors = [float(error) for error in re.findall(r"within (\S+)", study.timing)]
    assert len(errors) == 2 and max(errors) <= 1e-4
    np.testing.assert_allclose(study.probes[:, 1], study.probes[:, 2], atol=0.01)


def test_erasing_takes_the_best_layer_to_chance(study):
    rows, own, unseen = study.erasure.T[:3]
    assert rows.tolist() == [0, 60, 120, 240, 360, 480]
    best = norm.cdf(np.sqrt(2) * SHIFTS[1])
    np.testing.assert_allclose([own[0], unseen[0]], best, atol=0.02)
    np.testing.assert_allclose(own[1:], 0.5, atol=0.02)
    assert unseen[-1] == pytest.approx(0.5, abs=2 * NOISE)


def test_the_eraser_sees_no_held_out_row_and_changes_as_little_as_leace(study):
    x, train = np.float64(study.layers[1]), np.arange(N) % 5 != 0
    centred, z = x - x[train].mean(axis=0), study.y[train] - study.y[train].mean()
    direction, readout = z @ centred[train], np.linalg.lstsq(centred[train], z)[0]
    change = (centred @ readout / (direction @ readout)) ** 2 * (direction @ direction)
    expected = np.array([change[train].mean(), change[~train].mean()]) / x.var(axis=0).sum()
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        table = example.erasure(study.layers[1], study.y ^ ~train, train)
    np.testing.assert_allclose(table[-1, 3:], expected, rtol=1e-4)


def test_a_sparse_probe_names_the_neurons_that_hold_the_label(study, capsys):
    x, train = np.random.default_rng(1).normal(size=(N, D)), np.arange(N) % 5 != np.c_[:5]
    x[:, [7, 2]] += np.outer(2 * study.y - 1, [0.6, 0.6])
    x[:, 2], x[:, 5] = x[:, 2] / 1000, 3.0
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        planes, accuracy = example.sparse_probes(np.float32(x), study.y, train)
    best = norm.cdf(np.hypot(0.6, 0.6))  # Either neuron alone keeps only 74% of this lead.
    assert accuracy[-1] == pytest.approx(best, abs=NOISE)
    example.name_neurons(np.asarray(planes.w), accuracy, best)
    assert sorted(capsys.readouterr().out.split("the strongest first:")[1].split()) == ["2", "7"]
    example.name_neurons(np.asarray(planes.w), np.full_like(accuracy, 0.5), best)
    assert "No sparse probe reaches" in capsys.readouterr().out


def test_the_figure_shows_the_printed_values(study):
    left, _, right = study.figure.axes
    np.testing.assert_allclose(left.lines[0].get_xydata(), study.probes[:, :2], atol=1e-3)
    for line, column in zip(right.lines, (2, 1), strict=False):
        np.testing.assert_allclose(line.get_xydata(), study.erasure[:, [0, column]], atol=1e-3)


def test_phrases_are_distinct_and_their_labels_are_true():
    texts, swapped = example.phrases(np.random.default_rng(0))
    source = " ".join(" ".join(example.topics.values()).lower().split())
    assert len({frozenset(text.split()[3:5]) for text in texts}) == example.PHRASES
    assert swapped.mean() == 0.5
    for text, label in zip(texts, swapped, strict=True):
        words = text.split()
        restored = " ".join([*words[:3], words[4], words[3], *words[5:]])
        assert restored != text and (restored if label else text) in source


@pytest.mark.parametrize("package", ["torch", "transformers"])
def test_a_missing_package_names_the_extra(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match="extra 'probes'"):
        example.activations(["a phrase"])


def test_a_softmax_probe_scores_the_commonest_first_words():
    words, classes = example.first_words(
        [f"{word} x" for word in "a" * 40 + "b" * 40 + "c" * 40 + "d" * 40 + "e" * 40 + "fg"]
    )
    assert words == list("abcde") and classes[-3:].tolist() == [4, -1, -1]
    noise = np.random.default_rng(0).normal(size=(len(classes), 5))
    chance, perfect = example.many_classes([0 * noise, noise + 20 * np.eye(5)[classes]], classes)
    assert perfect[0] == 1 and perfect[1] < 0.01 and chance[1] >= np.log(5) - 1e-3
