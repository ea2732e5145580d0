import jax
import pytest
from hypothesis import settings

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# The suite's time goes into compiling. This spares LLVM's passes, and leaves XLA's own in place.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile("fixed", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("fixed")

pytest.register_assert_rewrite("helpers")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["float32", "x64"])
def rtol(request):
    """Run a test in each precision, and give it the solvers' default tolerance there."""
    with jax.enable_x64(request.param):
        yield 1e-8 if request.param else 1e-4


@pytest.fixture(scope="module")
def optimised():
    """Compile a file's tests as users' programs are, since LLVM's passes change the rounding."""
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", True)
