"""pandas and polars alike: a frame gives the result of its numbers, or an error names a column."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxdisc as jd
from jaxdisc.sklearn import MarginClassifier, MaxMarginClassifier

from helpers import assert_close, f64, overlapping

X, Y = overlapping(40, 2)
DAYS = [datetime.datetime(2024, 1, 1) + datetime.timedelta(i) for i in range(40)]
PLANE = np.ones(3), 0.0
CALLS = {
    "solve": lambda x, y: jd.solve(x, y).plane,
    "solve_softmax": lambda x, y: jd.solve_softmax(x, y).plane,
    "max_margin": lambda x, y: jd.max_margin(x, y).verdict,
    "mean_difference": jd.mean_difference,
    "fisher": jd.fisher,
    "eraser": jd.eraser,
    "margin": lambda x, y: jd.margin(PLANE, x, y),
    "estimator": lambda x, y: MarginClassifier().fit(x, y).coef_,
}
FITS = [name for name in CALLS if name not in ("margin", "estimator")]
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(params=[pd, pl], ids=["pandas", "polars"])
def library(request):
    return request.param


def frame(library, odd):
    return library.DataFrame({"a": f64(X[:, 0]), "odd one": odd, "b": f64(X[:, 1])})


@each_call
@pytest.mark.parametrize(
    "odd",
    [[decimal.Decimal(i % 7) / 4 for i in range(40)], [i % 3 == 0 for i in range(40)], range(40)],
    ids=["decimal", "bool", "integer"],
)
def test_a_column_of_any_numbers_is_read(library, name, odd):
    clean = np.c_[X[:, 0], [float(value) for value in odd], X[:, 1]]
    assert_close(CALLS[name](frame(library, odd), library.Series(Y > 0)), CALLS[name](clean, Y))


@each_call
@pytest.mark.parametrize(
    "odd",
    [["red", "blue"] * 20, DAYS, [day.date() for day in DAYS], [day - DAYS[0] for day in DAYS]],
    ids=["text", "datetime", "date", "duration"],
)
def test_a_column_of_no_numbers_is_named(library, name, odd):
    with pytest.raises((TypeError, ValueError), match="column 'odd one' of [xX] must hold"):
        CALLS[name](frame(library, odd), Y)


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("values", [[1.5, 2.5, 0.5], [True, False, True]], ids=["float", "bool"])
def test_a_missing_value_is_named(library, name, values):
    with pytest.raises(ValueError, match=r"x\[3, 1\] is not finite.* column 'odd one'"):
        CALLS[name](frame(library, [*values, None] * 10), Y)


def test_a_far_column_is_named(library):
    x = frame(library, 1e9 + f64(Y))
    for fit in jd.fit, jd.fisher:
        with pytest.raises(ValueError, match="column 'odd one' of x runs from"):
            fit(x, Y)
    with pytest.warns(jd.ConvergenceWarning, match="column 'odd one' of x runs") as warned:
        jd.solve(x, Y)
    assert warned[0].filename == __file__
    with pytest.raises(ValueError, match="column 1 of x runs from"):
        jd.fisher(np.asarray(x), Y)


@pytest.mark.parametrize("fit", [jd.solve, MarginClassifier().fit, MaxMarginClassifier().fit])
def test_integers_that_float64_loses_are_named(library, fit):
    with pytest.raises(ValueError, match="column 'id' of x .* lost in float64"):
        fit(library.DataFrame({"id": 2**62 + np.arange(40)}), Y)


def test_labels_that_are_text_are_shown(library):
    with pytest.raises(ValueError, match="y must hold numbers, but holds 'no', 'yes'.*y == k"):
        jd.solve(X, library.Series(["no", "yes"] * 20))
