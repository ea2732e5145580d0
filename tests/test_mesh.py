"""Many devices and many processes. Both are simulated on the CPU, in processes of their own."""

import contextlib
import os
import pickle
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import on_mesh
import pytest
from on_mesh import APART, CLASSES, CS, MASKS, PLANES, X, Y
from sklearn.metrics import roc_auc_score

import jaxdisc as jd

from closed_forms64 import fisher64, leace64, midplane64
from helpers import (
    assert_close,
    f64,
    hinge_gradient,
    hinge_optimum,
    largest_margin,
    logistic_optimum,
    margin64,
    normal,
    objective64,
    pick,
    scores64,
)
from oracles.softmax import check_softmax

ROOT = Path(__file__).parent.parent
KINDS = ["Explicit", "Auto"]
# The processes talk over loopback, which must not go through a proxy.
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    file = tmp_path_factory.mktemp("mesh") / "results.pickle"
    command = [sys.executable, ROOT / "tests/on_mesh.py", file]
    run = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr
    results = pickle.loads(file.read_bytes())

    def get(name):
        if isinstance(results[name], Exception):
            raise results[name]
        return results[name]

    return get


def test_closed_forms_of_sharded_rows(outcome):
    expected = midplane64(X, Y), fisher64(X, Y, "auto"), leace64(X, Y, X)
    assert_close(outcome("closed forms rows"), expected, atol=1e-5)


def test_many_classes_and_a_regression_on_sharded_rows_match_a_direct_call(outcome):
    direct = {"classes": on_mesh.many_classes(X, CLASSES), "regression": on_mesh.regression(X, Y)}
    for name, expected in direct.items():
        found = tuple(jax.tree.leaves(outcome(f"{name} rows")))
        assert_close(found, tuple(jax.tree.leaves(expected)), 1e-3, 1e-4)


def assert_optimal(result, C):
    assert result.status == jd.Status.CONVERGED
    best = objective64(logistic_optimum(X, Y, C=float(C)), X, Y, C=C)
    assert_close(objective64(result.plane, X, Y, C=C), best, 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_and_search_match_one_device(outcome, kind):
    by_problem, held = outcome(f"evaluate problems {kind}")
    assert held == 1
    for found in (outcome(f"evaluate rows {kind}"), by_problem):
        assert_close(found["margin"], margin64(PLANES, X, Y))
        expected = jax.tree.leaves(outcome("evaluate alone"))
        assert_close(tuple(jax.tree.leaves(found)), expected, 1e-5, 1e-6)


def test_auc_ranks_rows_across_devices(outcome):
    by_problem, held = outcome("auc problems")
    expected = [roc_auc_score(Y, f) for f in scores64(PLANES, X)]
    assert held == 1
    assert_close((outcome("auc rows"), by_problem), (expected, expected))


def test_a_program_is_cut_into_shards_only_if_its_data_may_be(outcome):
    whole = dict.fromkeys(["host", "one device", "vmap", "plan_for", "shard_map"], 1)
    cut = dict.fromkeys(["sharded", "sharded under jit", "in_shardings"], 8)
    assert outcome("devices seen") == whole | cut


def test_fit_on_sharded_rows_gives_the_optimum(outcome):
    assert_optimal(outcome("fit rows"), 0.1)


def test_solve_on_sharded_rows_gives_the_optimum_and_its_gradient(outcome):
    gradient, result = outcome("hinge rows")
    assert result.status == jd.Status.CONVERGED
    assert_close(objective64(result.plane, X, Y, "hinge", C=0.1), hinge_optimum(X, Y, 0.1), 1e-4)
    expected = hinge_gradient(X, Y, np.full(len(X), 0.1), np.ones(X.shape[1] + 1))
    assert_close(gradient, expected, 0, 1e-3 * np.abs(expected).max())


def test_the_logistic_on_sharded_rows_has_the_gradient_of_its_optimum(outcome):
    (gradient, result), change = outcome("logistic rows"), f64(normal(7, *X.shape))
    assert result.status == jd.Status.CONVERGED
    low, high = (np.hstack(logistic_optimum(X + t * change, Y, C=0.1)).sum() for t in (-1e-4, 1e-4))
    assert_close(np.sum(gradient * change), (high - low) / 2e-4, 1e-3)


def test_a_softmax_on_sharded_rows_gives_the_optimum(outcome):
    assert outcome("softmax rows").status == jd.Status.CONVERGED
    check_softmax(X, CLASSES, np.ones(len(X)), True, outcome("softmax rows"))


def test_rows_and_problems_sharded_together_give_the_largest_margins(outcome):
    results, held = outcome("max_margin on two axes")
    assert held == (1, 1000)
    for i, mask in enumerate(MASKS):
        result, data = pick(results, i), [a[mask] for a in APART]
        assert (result.status, result.verdict) == (jd.Status.CONVERGED, jd.Verdict.SEPARABLE)
        assert_close(margin64(result.plane, *data), largest_margin(*data), 1e-4)


@pytest.mark.parametrize("how", ["fit", "solve", "vmap"])
def test_sharded_problems_stay_sharded_and_reach_their_optima(outcome, how):
    results, held = outcome(f"{how} problems")
    assert held == 1
    for i, C in enumerate(CS):
        assert_optimal(pick(results, i), C)


@pytest.mark.parametrize(
    "name",
    ["evaluate", "fit", "max_margin", "solve and gradient", "logistic and gradient", "softmax"],
)
def test_the_messages_between_devices_do_not_grow_with_the_rows(outcome, name):
    # One value for each block of rows would be more than this.
    assert 0 < outcome(f"{name} traffic") < 5000


def test_two_processes_with_half_of_the_rows_each_find_the_optimum():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = ROOT / "examples/many_hosts.py"
    with contextlib.ExitStack() as stack:
        processes = []
        for index in "01":
            command = [sys.executable, script, "--coordinator", address, "--processes", "2"]
            process = subprocess.Popen(
                [*command, "--index", index], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]

    x, y = runpy.run_path(str(script))["load"](0, 8192)
    best = objective64(logistic_optimum(x, y, C=1.0), x, y)
    for output in outputs:
        assert "holds 4096 of 8192 rows" in output and "CONVERGED" in output
        assert_close(f64(re.search(r"objective ([\d.]+)", output)[1]), best, 1e-4)
