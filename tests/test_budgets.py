"""Budgets for what makes a solver slow: its steps, and the size of the program to compile.

They stand about a fifth above today's counts, and they time nothing.
"""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_breast_cancer

import jaxdisc as jd

from helpers import on_cpu, overlapping, separable, spec

DATA = {
    "unscaled": lambda: load_breast_cancer(return_X_y=True),
    "tall": lambda: overlapping(20_000, 100),
    "wide": lambda: overlapping(50, 2000),
}
STEPS = {
    "logistic": {"unscaled": 8, "tall": 9, "wide": 7},
    "squared_hinge": {"unscaled": 8, "tall": 9, "wide": 2},
    "hinge": {"unscaled": 29, "tall": 31, "wide": 12},
}
PROGRAMS = {
    "logistic": (jd.solve, 780),
    "its gradient": (jax.grad(lambda x, y: jd.solve(x, y).plane.b), 1340),
    "softmax": (functools.partial(jd.solve_softmax, n_classes=3), 960),
    "hinge": (functools.partial(jd.solve, loss=jd.losses.hinge), 3000),
    "max_margin": (jd.max_margin, 5000),
    "separability": (jd.separability, 1500),
    "fit": (jd.fit, 1670),
    "fit with Adam": (functools.partial(jd.fit, optimizer=optax.adam(0.1)), 490),
    "fisher": (jd.fisher, 1240),
}


@on_cpu
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("loss", STEPS)
def test_the_steps_of_a_solve(loss, data):
    assert jd.solve(*DATA[data](), loss=getattr(jd.losses, loss)).steps <= STEPS[loss][data]


def test_the_steps_of_the_hard_margin():
    x, y = separable(2000, 20)
    assert np.all(np.array([f(x, y).steps for f in (jd.separability, jd.max_margin)]) <= [4, 36])


def operations(function, *specs):
    text = jax.jit(function).lower(*specs).as_text()
    return len(re.findall(r"= (?:stablehlo|chlo)\.(?!constant|broadcast|reshape)", text))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_operations_in_a_program(name):
    function, budget = PROGRAMS[name]
    assert operations(function, spec(200, 10), spec(200)) <= budget


def test_the_operations_in_a_large_batch():
    assert operations(jd.solve, spec(60_000, 400), spec(32, 60_000)) <= 2550
