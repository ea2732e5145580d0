import functools
import gc
import os

import jax
import numpy as np
import pytest
import threadpoolctl
from hypothesis import settings

import jaxdisc as jd
from jaxdisc._inputs.arguments import as_rows
from jaxdisc._inputs.data import report
from jaxdisc._runtime import door, programs
from jaxdisc._runtime.convert import as_matrix, as_numbers

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("fixed", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("fixed")

pytest.register_assert_rewrite("helpers", "closed_forms64")


# A file of tests takes turns among more programs than a user would.
programs.BUDGET *= 2

QUICK = {"jax_disable_most_optimizations": True, "jax_traceback_in_locations_limit": 0}


def pytest_addoption(parser):
    parser.addoption(
        "--optimised",
        action="store_true",
        help="compile as users' programs are, which is slower and changes the rounding",
    )


def pytest_configure(config):
    # Tracing makes millions of objects that live on, and each collection would walk them all.
    gc.set_threshold(200_000, 50, 100)
    if hasattr(config, "workerinput"):  # The other workers have the other cores.
        threadpoolctl.threadpool_limits(1)
    if config.getoption("optimised"):
        return
    # The suite's time goes into compiling. This spares LLVM's passes, and leaves XLA's in place.
    for name, value in QUICK.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    flags = " --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + flags


def pytest_collection_finish():
    gc.freeze()  # Evicting a program collects garbage, which need not walk the imported modules.


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["float32", "x64"])
def rtol(request):
    """Run a test in each precision, and give it the solvers' default tolerance there."""
    with jax.enable_x64(request.param):
        yield 1e-8 if request.param else 1e-4


STATIC = "loss", "fit_intercept", "max_steps", "n_classes"
SOLUTION_ADVICE = "The objective is still within the gap of its optimum."
BOUNDS_ADVICE = "The bounds still hold. A verdict of UNDECIDED says nothing about the data."
ADVICE = {
    "solve": SOLUTION_ADVICE,
    "solve_softmax": SOLUTION_ADVICE,
    "max_margin": BOUNDS_ADVICE,
    "separability": BOUNDS_ADVICE,
}


# A program holds memory maps, of which a process may have only so many. JAX frees it with its
# function, so each signature gets a function of its own.
@functools.lru_cache(maxsize=12)
def jitted(solver, static, signature):
    return jax.jit(lambda arrays: solver(**arrays, **dict(static)))


def is_transformed(arguments):
    # `jit` traces a call even if it closes over all the arguments, and then traces this too.
    leaves = jax.tree.leaves((jax.device_put(0.0), arguments))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def split(options):
    """Return the static options, and the others as arguments that `jit` takes."""
    static, arrays = {}, {}
    for name, value in options.items():
        # C=inf chooses the method, so it can't be traced.
        if name in STATIC or (name == "C" and isinstance(value, float) and value == np.inf):
            static[name] = value
        elif name == "init" or value is None or type(value) in (int, float):
            arrays[name] = value
        else:
            arrays[name] = as_numbers(name, value)
    return tuple(sorted(static.items())), arrays


def under_jit(solver, advice):
    """Return a solver that runs under `jax.jit`, and then raises or warns as a direct call does."""

    @functools.wraps(solver)
    def run(x, y, **options):
        if is_transformed((x, y, options)):
            return solver(x, y, **options)
        x, (static, arrays) = as_matrix(x), split(options)
        arrays |= {"x": x, "y": as_numbers("y", y)}
        leaves, structure = jax.tree.flatten(arrays)
        result = jitted(solver, static, (structure, *map(jax.typeof, leaves)))(arrays)
        report(result, x, as_rows(x, y, options.get("sample_weight"), options.get("where")), advice)
        return result

    return run


@pytest.fixture(params=["numpy", "compiled"], scope="module")
def way(request):
    """Run a file's calls of the solvers directly, and then each under `jax.jit`."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "compiled":
            for name, advice in ADVICE.items():
                patch.setattr(jd, name, under_jit(getattr(jd, name), advice))
        yield request.param
    jitted.cache_clear()


@pytest.fixture(params=["numpy", "compiled"], scope="module")
def measured(request):
    """Run a file's direct calls that measure planes in NumPy, and then as an accelerator does."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "compiled":
            patch.setattr(door, "is_direct", lambda _: False)
        yield request.param
