import jax
import pytest

from jaxdisc._batch import map_axes

from helpers import assert_close, normal


@pytest.mark.parametrize("most", [1, 4, 100])
def test_groups_of_any_size_give_each_problem_its_own_result(most):
    a, b = normal(0, 5, 2, 1, 7), normal(1, 1, 2, 3, 7)

    @jax.jit
    def products(a, b):
        return map_axes(lambda ab: (ab[0] * ab[1]).sum(-1), (a, b), (5, 2, 3), (0, 2), most)

    assert_close(products(a, b), (a * b).sum(-1), atol=1e-6)
