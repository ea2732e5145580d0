import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdisc._runtime.batching import map_axes, queued

from helpers import assert_close, normal


@pytest.mark.parametrize("most", [1, 4, 100])
def test_groups_of_any_size_give_each_problem_its_own_result(most):
    a, b = normal(0, 5, 2, 1, 7), normal(1, 1, 2, 3, 7)

    @jax.jit
    def products(a, b):
        return map_axes(lambda ab: (ab[0] * ab[1]).sum(-1), (a, b), (5, 2, 3), (0, 2), most)

    assert_close(products(a, b), (a * b).sum(-1), atol=1e-6)


def halvings(value, floor, lanes):
    """Halve a value until it is at the floor, and count how often."""
    return queued(
        lambda problem, state: state[0] > problem[0],
        lambda problem, state: (state[0] / problem[1], state[1] + 1),
        (floor, 2),
        (value, jnp.int32(0)),
        lanes,
    )[1]


@pytest.mark.parametrize("lanes", [1, 3, 100])
def test_a_queue_gives_each_problem_its_own_number_of_turns(lanes):
    values, floors = np.exp(3 * normal(0, 11)), np.float32([0.1, 1, 1e6])
    expected = np.maximum(np.ceil(np.log2(values[None] / floors[:, None])), 0)
    each_value = jax.vmap(lambda v, floor: halvings(v, floor, lanes), (0, None))
    each_floor = jax.vmap(lambda v, floor: halvings(v, floor, lanes), (None, 0))
    assert halvings(jnp.float32(9), jnp.float32(1), lanes) == 4
    np.testing.assert_array_equal(jax.vmap(each_value, (None, 0))(values, floors), expected)
    np.testing.assert_array_equal(jax.vmap(each_floor, (0, None))(values, floors), expected.T)
