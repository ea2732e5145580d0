"""Run on meshes with explicit axes, where the compiler lays out all but the results."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.sharding import NamedSharding, PartitionSpec

Function = TypeVar("Function", bound=Callable[..., Any])
Names = tuple[Any, ...]


def on_mesh(layout: Callable[..., Any]) -> Callable[[Function], Function]:
    """Let a function's arguments be sharded over explicit axes.

    `layout` takes the same positional arguments, and returns a `PartitionSpec` for the leading
    axes of the results, or a prefix tree of them.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            arrays = {i: a for i, a in enumerate(leaves) if isinstance(a, jax.Array)}
            meshes = [jax.typeof(a).sharding.mesh for a in arrays.values()]
            mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
            if mesh is None:
                return function(*arguments)

            def of_arrays(arrays: dict[int, Any]) -> Any:
                merged = [arrays.get(i, a) for i, a in enumerate(leaves)]
                return function(*jax.tree.unflatten(structure, merged))

            results = jax.tree.map(lambda spec: NamedSharding(mesh, spec), layout(*arguments))
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(
                    of_arrays, axes=mesh.explicit_axes, out_sharding=results
                )(arrays)

        return cast(Function, run)

    return decorate


def leading(*vectors: Any, scalars: Any = None) -> Names:
    """Return the mesh axes of the batch of some arrays. `vectors` end in one more axis."""
    specs = [tuple(jax.typeof(a).sharding.spec)[:-1] for a in jax.tree.leaves(vectors)]
    specs += [tuple(jax.typeof(a).sharding.spec) for a in jax.tree.leaves(scalars)]
    rank = max(map(len, specs), default=0)
    columns = zip(*((None,) * (rank - len(spec)) + spec for spec in specs), strict=True)
    return tuple(next((name for name in column if name is not None), None) for column in columns)


def joined(*groups: Names) -> PartitionSpec:
    """Return the spec of these axes in a row. A mesh axis shards only the first to ask."""
    names, taken = [], set[Any]()
    for name in (name for group in groups for name in group):
        parts = set(name) if isinstance(name, tuple) else {name}
        names.append(None if parts & taken else name)
        taken |= parts
    return PartitionSpec(*names)
