"""Which plan a program gets, and the answers of the accelerator's plan when a CPU runs it."""

import jax
import numpy as np
import pytest

import jaxdisc as jd
from jaxdisc._runtime import costs, plan, target
from jaxdisc._runtime.backend import xp

from helpers import (
    assert_close,
    coins,
    f32,
    logistic_optimum,
    margin64,
    normal,
    objective64,
    overlapping,
    pick,
    spec,
)

JOB = (spec(512, 4), spec(512)), spec(9001, 4), spec(9001)


def test_the_caches_tell_the_plans_apart():
    margin = jax.jit(lambda *arguments: jd.margin(*arguments))

    def is_blocked():
        return "stablehlo.while" in margin.lower(*JOB).as_text()

    small_blocks = target.Target(plan.CPU._replace(block=2**16), 1)
    one_block = target.Target(plan.CPU._replace(block=2**40), 1)
    for chosen in (small_blocks, one_block, small_blocks):
        with target.using(chosen):
            assert is_blocked() == (chosen is small_blocks)


def test_a_rule_that_runs_after_tracing_keeps_the_target():
    @jax.jit
    def longest_path(a):
        with jd.plan_for("tpu"):
            return xp.grouped(lambda _, a: a + xp.current_plan().path, 2)(None, a)

    assert np.all(jax.vmap(longest_path)(np.zeros(4)) == plan.ACCELERATOR.path)


@pytest.mark.parametrize(("platform", "devices"), [("h100", 1), ("cuda", 0), ("tpu", 2.0)])
def test_bad_targets_are_refused(platform, devices):
    with pytest.raises(ValueError, match=r"(platform|devices) must be"):
        jd.plan_for(platform, devices=devices)


@pytest.fixture
def accelerator():
    with jd.plan_for("cuda"):
        yield


@pytest.mark.usefixtures("accelerator")
class TestTheAcceleratorsPlan:
    def test_many_planes(self):
        planes, x, y = (normal(0, 512, 4), normal(1, 512)), normal(2, 9001, 4), coins(3, 9001)
        assert_close(jd.margin(planes, x, y), margin64(planes, x, y))

    @pytest.mark.parametrize("solver", [jd.solve, jd.fit])
    def test_a_batch(self, solver):
        (x, y), Cs = overlapping(3000, 40), f32(np.logspace(-3, 1, 20))
        results = jax.jit(lambda x: solver(x, y, C=Cs))(x)
        assert np.all(results.status == jd.Status.CONVERGED)
        for i in (0, 10, 19):
            best = objective64(logistic_optimum(x, y, C=float(Cs[i])), x, y, C=Cs[i])
            assert_close(objective64(pick(results, i).plane, x, y, C=Cs[i]), best, 1e-4)

    @pytest.mark.parametrize("nonzeros", [None, 10**7])
    def test_a_group_and_its_queue_each_fit_in_half_of_the_budget(self, nonzeros):
        size = costs.Size(100_000, 300, nonzeros, True)
        own = costs.hessian_values(size) + (nonzeros or 0)
        assert 1 < plan.lanes(size) <= plan.BUDGET / 2 / (4 * own)
        assert plan.lanes(size) <= plan.queue_capacity(size) <= plan.BUDGET / 2 / (4 * 14 * size.n)

    def test_thousands_of_small_problems_step_together(self):
        assert plan.shared_lanes(costs.Size(4096, 196, None, True)) >= 4096
