"""The accurate sums and their error bounds, against exact rational arithmetic."""

import functools
from fractions import Fraction

import jax
import numpy as np
import pytest
from jaxdisc._linalg.compensated import (
    _plain_sums,
    _split_sums,
    exact_sum,
    exact_sums,
    plane_scores,
)

from jaxdisc import Hyperplane
from jaxdisc._linalg.design import Design
from jaxdisc._runtime.direct import on_host

from helpers import f64, working

exact = np.vectorize(Fraction, otypes=[object])
HAZARDS = {
    "plain": lambda g, x: x,
    "column scales": lambda g, x: x * 10 ** g.uniform(-6, 6, x.shape[1]),
    "offsets": lambda g, x: x + 8e5 * g.choice([-1, 0, 1], x.shape[1]),
    "heavy tails": lambda g, x: x / g.normal(size=x.shape) ** 2,
    "outliers": lambda g, x: x * np.where(g.random((len(x), 1)) < 0.02, 1e7, 1),
    "one sign": lambda g, x: np.exp(x),
    "rare features": lambda g, x: x * (g.random(x.shape) < 0.05),
    "tiny": lambda g, x: 1e-12 * x,
}


def sums_and_scores(plane, x, r, centre, how=exact_sums):
    sums = how(Design(x, centre), plane.w, r)
    return sums, *plane_scores(plane, centre, sums)


WAYS = {
    "compiled": jax.jit(sums_and_scores),
    "compiled, compensated": jax.jit(functools.partial(sums_and_scores, how=_split_sums)),
    "numpy": functools.partial(on_host, sums_and_scores),
    "numpy, plain": functools.partial(on_host, functools.partial(sums_and_scores, how=_plain_sums)),
}


def assert_within(found, true, bound):
    assert np.all(abs(exact(f64(found)) - true) <= exact(f64(bound)))


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("shape", [(600, 4), (12, 200)], ids=["tall", "wide"])
def test_the_error_bounds_hold(shape, hazard, rtol):
    for seed in range(2):
        g = np.random.default_rng(seed)
        x = working(HAZARDS[hazard](g, g.normal(size=shape)))
        centre = working(np.median(x, axis=0))
        w = working(g.normal(size=shape[1]) / np.where(seed % 2, x.std(axis=0) + 1e-3, 1))
        b = working(g.normal() - f64(w) @ f64(centre))
        # Sorted signs make the partial sums far larger than their total.
        r = np.sort(g.normal(size=len(x)) * 10 ** g.uniform(-4 * seed, 0, len(x)))
        r = working(r - r.mean())
        z, eps = exact(f64(x)) - exact(f64(centre)), np.finfo(x.dtype).eps
        centred, rows = z @ exact(f64(w)), exact(f64(r)) @ z
        at_centre = exact(f64(centre)) @ exact(f64(w)) + Fraction(float(b))
        for way, run in WAYS.items():
            sums, scores, errors = jax.device_get(run(Hyperplane(w, b), x, r, centre))
            assert_within(sums.scores, centred, sums.errors)
            assert_within(scores, centred + at_centre, errors)
            assert_within(sums.rows, rows, sums.rows_error)
            assert_within(sums.total, exact(f64(r)).sum(), 1e-3 * eps * np.abs(r).sum())
            np.testing.assert_allclose(sums.spread, f64(abs(r)) @ abs(f64(z)), 1e-5)
            if hazard in ("plain", "offsets", "column scales") and "plain" not in way:
                assert np.all(sums.rows_error <= eps * (np.abs(sums.rows) + 0.01 * sums.spread))
                assert np.all(sums.errors <= eps * (np.abs(sums.scores) + sums.sizes.max()))


def test_a_sum_keeps_what_cancels(rtol):
    large = 4 / np.finfo(working(0).dtype).eps
    terms = working(np.random.default_rng(0).permutation([large, -large, 0.25] * 100))
    assert jax.jit(exact_sum)(terms) == on_host(exact_sum, terms) == 25
