"""Run another library's loops and branches under the checks of `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxdisc._runtime.control_flow import varying_alike


# optax 0.2.9: its line searches start from constants, which vary over no axis of the mesh, and so
# fail the checks. Delete this once `optax.lbfgs` runs in a `shard_map` by itself.
def on_each_shard(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, traced as if no argument varied between shards.

    It must not communicate, or be differentiated. Its results vary as the arguments do.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return function(*arguments)
    types = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=jax.typeof(a).weak_type),
        arguments,
    )
    # The inner `jit` keeps the types that it was traced with. The outer one marks its results as
    # varying before an eager `shard_map` could take one shard's for all.
    with jax.disable_jit(False):
        program, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(*types)
        run = jax.jit(lambda *leaves: varying_alike(jaxpr_as_fun(program)(*leaves), leaves))
        return jax.tree.unflatten(jax.tree.structure(shapes), run(*jax.tree.leaves(arguments)))
