import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdisc as jd
from jaxdisc._runtime import door
from jaxdisc._runtime import programs as _programs
from jaxdisc._runtime.programs import LIGHT, bounded_jit

from helpers import assert_close, compilations, distances64, normal, on_cpu

PLANE = np.float32([3.0, 4.0]), -5.0


@pytest.fixture(autouse=True)
def room_for_three(monkeypatch):
    monkeypatch.setattr(door, "is_direct", lambda _: False)  # As on an accelerator.
    monkeypatch.setattr(_programs, "_programs", {})
    monkeypatch.setattr(_programs, "BUDGET", 3 * LIGHT)
    monkeypatch.setattr(_programs, "SLACK", 0)


def decide(n):
    x = np.arange(2 * n, dtype=np.float32).reshape(n, 2)
    assert_close(np.asarray(jd.decision(PLANE, x)), 3 * x[:, 0] + 4 * x[:, 1] - 5)


def compiles(f, *arguments):
    with compilations() as events:
        f(*arguments)
    return len(events)


def test_the_least_recently_used_program_goes_first():
    assert [compiles(decide, n) for n in (1, 2, 3, 1, 4)] == [1, 1, 1, 0, 1]
    assert [compiles(decide, n) for n in (1, 3, 4, 2)] == [0, 0, 0, 1]


def test_a_heavy_program_displaces_several_of_another_function():
    heavy = bounded_jit(maps=2 * LIGHT)(lambda a: -a)
    for n in (1, 2, 3):
        decide(n)
    heavy(1.0)
    assert [compiles(decide, n) for n in (3, 2)] == [0, 1]


def test_static_arguments_and_dtypes_count_but_values_do_not():
    power = bounded_jit("k")(lambda a, k: a**k)
    assert [power(a, 2) for a in (1.0, 2.0, 3.0, 4.0)] == [1, 4, 9, 16]
    assert len(_programs._programs) == 1
    assert [power(2.0, 3), power(np.int32(2), 3)] == [8, 8]
    assert len(_programs._programs) == 3


def test_an_evicted_program_is_freed_even_from_a_reference_cycle():
    def function(a):
        return -a

    function.cycle = function
    alive = weakref.ref(function)
    bounded_jit()(function)(1.0)
    del function
    for n in (1, 2, 3, 4):
        decide(n)
    assert alive() is None


@on_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_evicted_programs_release_their_memory_maps():
    def maps_after(sizes):
        for n in sizes:
            jd.margin(PLANE, normal(0, n, 2), np.arange(n) % 2)
        return len(Path("/proc/self/maps").read_text().splitlines())

    gc.collect()
    one, three, nine = maps_after([40]), maps_after([41, 42]), maps_after(range(43, 49))
    assert nine - three < three - one


def test_each_batch_size_of_a_vmap_counts_as_a_program():
    double = jax.vmap(bounded_jit()(lambda a: 2 * a))
    assert [compiles(double, np.ones((n, 2), np.float32)) for n in (1, 2, 3, 4, 4, 1)] == [
        1,
        1,
        1,
        1,
        0,
        1,
    ]


@on_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_vmap_of_solve_at_many_batch_sizes_holds_bounded_maps(monkeypatch):
    monkeypatch.setattr(_programs, "BUDGET", _programs.HEAVY)

    def maps_after(sizes):
        for n in sizes:
            jax.vmap(jd.solve, (0, None))(normal(0, n, 10, 2), np.arange(10) % 2)
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    none, one, five = maps_after([]), maps_after([2]), maps_after([3, 4, 5, 6])
    assert five - one < one - none


def test_the_users_own_programs_outlive_eviction():
    x = normal(0, 7, 2)
    own = jax.jit(jax.vmap(lambda row: jd.signed_distance(PLANE, row)))
    own(x)
    for n in (1, 2, 3):
        decide(n)
    assert compiles(own, x) == 0
    assert_close(own(x), distances64(PLANE, x))


def test_threads_that_evict_each_others_programs_get_right_results():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decide, [1, 2, 3, 4, 5] * 3))
    assert len(_programs._programs) == 3
