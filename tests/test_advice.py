"""A message's advice does the caller's job, and a loss may be given by name."""

import numpy as np
import optax
import pytest

import jaxdisc as jd

from helpers import assert_same, normal, overlapping

X, Y = overlapping(60, 4)
CLASSES, PLANE = np.arange(60) % 5, (normal(0, 4), 0.0)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda y: jd.accuracy(PLANE, X, y), "use class_accuracy"),
        (lambda y: jd.auc(PLANE, X, y), "pass y == k$"),
        (lambda y: jd.fisher(X, y), "use lda"),
        (lambda y: jd.mean_difference(X, y), r"planes at once y == np.unique\(y\)\[:, None\]"),
        (lambda y: jd.eraser(X, y), r"erase them all y == np.unique\(y\)\[:, None\]"),
        (lambda y: jd.solve(X, y), "use solve_softmax"),
    ],
)
def test_many_classes(call, advice):
    with pytest.raises(ValueError, match=f"5 distinct labels.*{advice}"):
        call(CLASSES)
    call(np.unique(CLASSES)[:, None] == CLASSES)


def test_one_row_to_a_step():
    s = jd.search(optax.sgd(1.0))
    with pytest.raises(ValueError, match=r"for one row pass x\[None\], and its label as \[y\]"):
        s.step(s.init(PLANE), X[0], 1)
    assert s.step(s.init(PLANE), X[0][None], [1])[1].loss > 0
    with pytest.raises(ValueError, match=r"for one feature pass x\[:, None\]"):
        jd.margin(([1.0], 0.0), X[:, 0], Y)


def test_no_bound_is_promised_where_there_is_no_optimum():
    with pytest.warns(jd.ConvergenceWarning, match="UNBOUNDED.*use max_margin$"):
        jd.solve([[-1.0], [1.0]], [0, 1], C=np.inf)


def test_whitening_is_not_advised_against_a_constraint():
    optimizer = optax.chain(optax.sgd(1.0), optax.keep_params_nonnegative())
    with pytest.warns(
        jd.ConvergenceWarning, match="unless the optimizer has constraints or weight"
    ):
        result = jd.fit(X, X[:, 0] - X[:, 1] + normal(1, 60) > 0, optimizer=optimizer)
    assert result.plane.w.min() == 0


def step(loss):
    s = jd.search(optax.sgd(1.0), loss=loss)
    return s.step(s.init(PLANE), X, Y)


@pytest.mark.parametrize(
    "call",
    [
        lambda loss: jd.solve(X, Y, loss=loss),
        lambda loss: jd.fit(X, Y, loss=loss),
        lambda loss: jd.margin_loss(PLANE, X, Y, loss=loss),
        lambda loss: jd.objective(PLANE, X, Y, loss=loss),
        step,
    ],
)
def test_a_loss_by_name(call):
    assert_same(call("squared_hinge"), call(jd.losses.squared_hinge))
    with pytest.raises(ValueError, match="one of 'hinge', .*but is 'log_loss'"):
        call("log_loss")


def test_a_name_is_checked_as_its_loss_is():
    with pytest.raises(ValueError, match="can't prove an optimum for loss=losses.ramp"):
        jd.solve(X, Y, loss="ramp")
    with pytest.raises(ValueError, match="zero_one is flat"):
        jd.fit(X, Y, loss="zero_one")
