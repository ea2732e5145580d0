"""Budgets for what makes a solver slow: its steps, and the size of the program to compile.

They stand about a fifth above today's counts, and they time nothing.
"""

import functools
import re

import jax
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

import jaxdisc as jd

from helpers import overlapping, separable, spec

DATA = {
    "unscaled": lambda: load_breast_cancer(return_X_y=True),
    "tall": lambda: overlapping(20_000, 100),
    "wide": lambda: overlapping(50, 2000),
}
STEPS = {
    "logistic": {"unscaled": 11, "tall": 9, "wide": 5},
    "squared_hinge": {"unscaled": 10, "tall": 10, "wide": 2},
    "hinge": {"unscaled": 17, "tall": 24, "wide": 12},
}
PROGRAMS = {
    "logistic": (jd.solve, 1900),
    "hinge": (functools.partial(jd.solve, loss=jd.losses.hinge), 3000),
    "max_margin": (jd.max_margin, 5000),
    "separability": (jd.separability, 1500),
    "fit": (jd.fit, 2400),
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("loss", STEPS)
def test_the_steps_of_a_solve(loss, data):
    assert jd.solve(*DATA[data](), loss=getattr(jd.losses, loss)).steps <= STEPS[loss][data]


def test_the_steps_of_the_hard_margin():
    x, y = separable(2000, 20)
    assert np.all(np.array([f(x, y).steps for f in (jd.separability, jd.max_margin)]) <= [4, 36])


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_operations_in_a_program(name):
    function, budget = PROGRAMS[name]
    text = jax.jit(function).lower(spec(200, 10), spec(200)).as_text()
    assert len(re.findall(r"= (?:stablehlo|chlo)\.(?!constant|broadcast|reshape)", text)) <= budget
