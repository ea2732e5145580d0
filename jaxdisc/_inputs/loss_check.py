"""The check that a user's `Loss` is what it declares, since `solve` takes its fields on trust.

The method follows from `smooth` and `softness`, and the proof from `conjugate` and `dual_limit`.
All are compared with `value` at a fixed set of margins.
"""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdisc.losses import Loss, is_built_in

# Sixteenths where losses bend, then quarter octaves far into both tails.
_NEAR = 4
_TAIL = _NEAR * 2 ** (np.arange(1, 65) / 4)
_MARGINS = np.r_[-_TAIL[::-1], np.linspace(-_NEAR, _NEAR, 32 * _NEAR + 1), _TAIL]
# An unbounded dual domain is sampled between these.
_LEAST_DUAL, _LARGEST_DUAL = 1e-4, 1e4
# Values agree within a tenth of the default rtol, by the bytes of the float.
_AGREEMENT = {4: 1e-5, 8: 1e-9}
# A slope that still changes by this share across an interval halved so often has a kink.
_JUMP, _HALVINGS = 1e-2, 16

_Sampler = Callable[[np.ndarray], np.ndarray]


def check_solvable(loss: Any) -> None:
    """Raise a `ValueError` that says what to declare, unless `solve` can prove this loss."""
    if not isinstance(loss, Loss) or loss.conjugate is None:
        raise ValueError(
            f"solve can't prove an optimum for loss={loss!r}; pass hinge, squared_hinge, "
            "smooth_hinge, logistic, exponential or squared from jd.losses, or a convex Loss that "
            "declares its conjugate, or use fit"
        )
    if not is_built_in(loss) and (fault := _fault(loss, jnp.result_type(float))):
        raise ValueError(f"solve can't prove an optimum for Loss({loss.name!r}): {fault}")


@functools.lru_cache(maxsize=128)
@np.errstate(all="ignore")  # A loss may overflow in a tail.
def _fault(loss: Loss, dtype: np.dtype) -> str | None:
    """Return the first way in which the loss is not what it declares."""
    limit, q = loss.dual_limit, loss.softness
    if not (isinstance(limit, Real) and limit > 0):
        return f"dual_limit must be a positive number or inf, but is {limit!r}"
    if q is not None and not (isinstance(q, Real) and 0 <= q < np.inf):
        return f"softness must be None or a finite number of at least 0, but is {q!r}"
    assert loss.conjugate is not None
    primal = _sampler(lambda m: jnp.stack(jax.jvp(loss.value, (m,), (-jnp.ones_like(m),))), dtype)
    conjugate, tol = _sampler(loss.conjugate, dtype), _AGREEMENT[dtype.itemsize]
    m = _MARGINS.astype(dtype).astype(float)
    try:
        (value, u), _ = primal(m), conjugate(m)
    except (jax.errors.TracerArrayConversionError, jax.errors.UnexpectedTracerError):
        return "value and conjugate must be JAX functions that close over no traced value"
    finite = np.isfinite(value) & np.isfinite(u)
    if (broken := ~finite & (np.abs(m) <= _NEAR)).any():
        return f"value or its slope is not finite at m = {m[broken][0]:g}"
    value, u = np.where(finite, [value, u], np.nan)
    return (
        _shape_fault(m, value, u, tol)
        or _method_fault(loss, m, value, _kink(primal, m, u), tol)
        or _dual_fault(loss, conjugate, m, value, u, tol)
    )


def _sampler(f: Callable[[jax.Array], jax.Array], dtype: np.dtype) -> _Sampler:
    """Return `f` as a function of NumPy arrays, which runs at once even while JAX is tracing."""
    compiled = jax.jit(lambda a: f(a))

    def sample(a: np.ndarray) -> np.ndarray:
        with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
            return np.asarray(compiled(a.astype(dtype)), float)

    return sample


def _shape_fault(m: np.ndarray, value: np.ndarray, u: np.ndarray, tol: float) -> str | None:
    """Check that φ is convex, never rises and is not negative. u is −φ′."""
    slack = tol * (np.abs(u) + np.abs(u[m == 0]))
    faults = {
        "is not convex": np.r_[np.diff(u) > slack[1:], False],
        "rises": u < -slack,
        "is negative": value < -tol * np.abs(value[m == 0]),
    }
    for fault, holds in faults.items():
        if holds.any():
            return (
                f"value {fault} at m = {_nearest(m, holds):g}, by its values and autodiff slopes. "
                "It must be convex, never rise and never be negative; otherwise use fit"
            )
    return None


def _kink(primal: _Sampler, m: np.ndarray, u: np.ndarray) -> float | None:
    """Return a margin where the slope jumps, by bisecting towards the larger change in it."""
    left, right = np.stack([m, u]), np.roll(np.stack([m, u]), -1, axis=1)
    right[:, -1] = left[:, -1]
    for _ in range(_HALVINGS):
        middle = (left[0] + right[0]) / 2
        centre = np.stack([middle, primal(middle)[1]])
        first = left[1] - centre[1] > centre[1] - right[1]
        left, right = np.where(first, left, centre), np.where(first, centre, right)
    jumps = left[1] - right[1] > _JUMP * (left[1] + u[m == 0])
    return round(_nearest(left[0], jumps), 3) + 0.0 if jumps.any() else None


def _method_fault(
    loss: Loss, m: np.ndarray, value: np.ndarray, kink: float | None, tol: float
) -> str | None:
    """Check `smooth` and `softness`."""

    def is_rounded_hinge(q: float, limit: float) -> np.ndarray:
        u = np.clip((1 - m) / q, 0, limit) if q else limit * (m < 1)
        expected = u * (1 - m - q * u / 2)
        return np.abs(value - expected) <= tol * (1 + expected)

    if is_rounded_hinge(0, 1).all():
        if loss.smooth or loss.softness != 0 or loss.dual_limit != 1:
            return "value is the hinge; declare smooth=False, softness=0.0 and dual_limit=1.0"
    elif kink is not None:
        return (
            f"value has a kink at m = {kink:g}, and the only such loss that solve takes is "
            "max(0, 1 − m). For a·max(0, t − m), pass losses.hinge with C·a/t and multiply the "
            "plane by t; otherwise use fit"
        )
    elif not loss.smooth:
        return "value has no kink, but smooth=False stands for the hinge; declare smooth=True"
    elif loss.softness is not None and not is_rounded_hinge(loss.softness, loss.dual_limit).all():
        return (
            f"value is not the hinge that softness={loss.softness} and dual_limit="
            f"{loss.dual_limit} describe, with ψ(u) = u − softness·u²/2; declare softness=None, "
            "or the numbers that match"
        )
    return None


def _dual_fault(
    loss: Loss, conjugate: _Sampler, m: np.ndarray, value: np.ndarray, u: np.ndarray, tol: float
) -> str | None:
    """Check ψ(u) ≤ φ(m) + u m on the whole dual domain, with equality at u = −φ′(m)."""
    limit, steepest = loss.dual_limit, np.nanmax(u)
    if steepest > limit * (1 + tol):
        return (
            f"the slope of value reaches −{steepest:g}, beyond dual_limit={limit}; declare "
            "dual_limit as the largest −φ′, or inf if there is none"
        )
    definition = "declare conjugate as ψ(u) = min over m of value(m) + u·m"
    scale = np.abs(value[m == 0])
    u = np.clip(u, 0, limit)
    found, expected = conjugate(np.nan_to_num(u)), value + u * m
    size = scale + np.abs(value) + np.abs(u * m)
    wrong = ~(np.abs(found - expected) <= tol * size) & (u <= max(_LARGEST_DUAL, u[m == 0][0]))
    if wrong.any():
        i = int(np.argmax(m == _nearest(m, wrong)))
        return f"conjugate({u[i]:g}) is {found[i]:.9g}, not {expected[i]:.9g}; {definition}"

    domain = np.linspace(0, limit, len(m))
    if limit == np.inf:
        domain = np.r_[0, np.geomspace(_LEAST_DUAL, _LARGEST_DUAL, len(m) - 1)]
    tangents = np.outer(domain, m)
    ceiling = np.nanmin(value + tangents + tol * (scale + np.abs(value) + np.abs(tangents)), axis=1)
    found = conjugate(domain)
    if (wrong := ~(np.isfinite(found) & (found <= ceiling))).any():
        return (
            f"conjugate({domain[wrong][0]:g}) is {found[wrong][0]:g}, which is no bound on value; "
            f"{definition}, and dual_limit as the largest −φ′, which seems to be {steepest:g}"
        )
    return None


def _nearest(m: np.ndarray, flags: np.ndarray) -> float:
    """Return the flagged margin nearest to 0."""
    return float(min(m[flags], key=abs))
