"""What a program is sized for: a plan and a number of devices, chosen once at the door."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxdisc._runtime import plan

_PLATFORMS = "cpu", "cuda", "gpu", "rocm", "tpu"


class Target(NamedTuple):
    """A plan, and the number of devices that rows or problems may be sharded over.

    The `platform` is known only once the program is being lowered.
    """

    plan: plan.Plan
    devices: int
    platform: str | None = None


#: Sets the target within a `with`. JAX's caches tell its values apart.
using = jax.make_user_context(None)


def plan_for(platform: str, *, devices: int = 1) -> contextlib.AbstractContextManager[None]:
    """Size the programs traced in this context for a platform, whatever this host has.

    Put it around `jax.export.export`, or around any call and all its transformations. It sets how
    much work is done at a time, and neither where the work runs nor what the answer means. With
    "tpu" and without x64, compiled solvers keep to float32 wherever they run.

    Args:
        platform: "cpu", or any accelerator: "cuda", "gpu", "rocm" or "tpu".
        devices: How many devices the arguments are sharded over, if they carry no mesh, as with
            `jax.jit(..., in_shardings=...)`.

    >>> x, y = jax.ShapeDtypeStruct((1000, 10), "float32"), jax.ShapeDtypeStruct((1000,), "bool")
    >>> with jd.plan_for("cuda"):
    ...     jax.export.export(jax.jit(jd.solve), platforms=["cuda"])(x, y).platforms
    ('cuda',)
    """
    if platform not in _PLATFORMS:
        raise ValueError(f"platform must be one of {', '.join(_PLATFORMS)}, not {platform!r}")
    if not isinstance(devices, int) or devices < 1:
        raise ValueError(f"devices must be a positive integer, not {devices!r}")
    return using(Target(_plan(platform), devices))


def current() -> Target:
    """Return the target that was set, or one for any data on this host's default devices."""
    return using.value or Target(_plan(jax.default_backend()), jax.device_count())


def of(arrays: list[Any]) -> Target:
    """Return the target of a call with these arguments."""
    traced = [a for a in arrays if isinstance(a, jax.core.Tracer)]
    placed = [a for a in arrays if _is_placed(a)]
    chosen, devices, _ = current()
    if placed and using.value is None:
        chosen = _plan(next(iter(placed[0].sharding.device_set)).platform)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in traced)]
    seen = [_automatic_size(mesh) for mesh in meshes if not mesh.empty]
    seen += [a.sharding.num_devices for a in placed if a.sharding.num_devices > 1]
    # An argument of `jit` shows no mesh if its sharding comes from `in_shardings`.
    hidden = traced and devices > 1 and isinstance(jax.device_put(0.0), jax.core.Tracer)
    return Target(chosen, max(seen, default=devices if hidden else 1))


def remembered(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Return a rule of a transformation that keeps the present target, however late it runs."""
    target = current()

    @functools.wraps(rule)
    def run(*arguments: Any) -> Any:
        with using(target):
            return rule(*arguments)

    return run


def on_one_cpu(tree: Any) -> bool:
    """Return whether every JAX array of a pytree is concrete, and lies on one CPU."""
    return all(
        not isinstance(a, jax.core.Tracer) and [d.platform for d in a.devices()] == ["cpu"]
        for a in jax.tree.leaves(tree)
        if isinstance(a, jax.Array)
    )


def _plan(platform: str) -> plan.Plan:
    return {"cpu": plan.CPU, "tpu": plan.TPU}.get(platform, plan.ACCELERATOR)


def _is_placed(a: Any) -> bool:
    return isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer) and a.committed


def _automatic_size(mesh: Any) -> int:
    """Return over how many devices an array may lie. `shard_map` has split it over the others."""
    return math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
