"""The plane record and the types that public functions accept."""

from typing import Any, NamedTuple, TypeAlias

from jax import Array

#: A JAX or NumPy array, a nested list, a pandas object or a CPU torch tensor.
ArrayLike: TypeAlias = Any


class Hyperplane(NamedTuple):
    """The points where `w·x + b = 0`. `w` is `[*P, d]` and `b` is `[*P]`, for planes `P`."""

    w: Array
    b: Array


PlaneLike: TypeAlias = Hyperplane | tuple[ArrayLike, ArrayLike]
