import os

import jax
import pytest
from hypothesis import settings

from jaxdisc._runtime import programs

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("fixed", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("fixed")

pytest.register_assert_rewrite("helpers", "closed_forms64")


# A file of tests takes turns among more programs than a user would.
programs.BUDGET *= 2


def pytest_addoption(parser):
    parser.addoption(
        "--optimised",
        action="store_true",
        help="compile as users' programs are, which is slower and changes the rounding",
    )


def pytest_configure(config):
    # The suite's time goes into compiling. This spares LLVM's passes, and leaves XLA's in place.
    if not config.getoption("optimised"):
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        if jax.__version_info__ < (0, 11):
            os.environ["XLA_FLAGS"] = (
                os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
            )


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["float32", "x64"])
def rtol(request):
    """Run a test in each precision, and give it the solvers' default tolerance there."""
    with jax.enable_x64(request.param):
        yield 1e-8 if request.param else 1e-4


@pytest.fixture(params=["numpy", "compiled"], scope="module")
def way(request):
    """Run a file's direct calls as on a CPU, and then compiled as on an accelerator."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "compiled":
            for module in ("_solve", "_max_margin"):
                patch.setattr(f"jaxdisc.{module}.is_direct", lambda _: False)
        yield request.param
