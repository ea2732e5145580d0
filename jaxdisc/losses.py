"""Elementwise losses of a margin `m`.

`solve` takes `logistic`, `hinge`, `squared_hinge`, `smooth_hinge`, `exponential` and `squared`.
Those and `perceptron` are convex. `hinge`, `perceptron`, `ramp` and `zero_one` are not smooth.
`margin_loss`, `objective`, `fit` and `search` also take any elementwise function of your own.
Wherever a function takes one of these losses, it takes its name too, as in `loss="hinge"`.

>>> jd.losses.hinge([-1.0, 0.5, 2.0])
Array([2. , 0.5, 0. ], dtype=float32)
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdisc._plane import ArrayLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import as_array, as_numbers
from jaxdisc._runtime.direct import is_direct
from jaxdisc._runtime.door import direct_or_compiled
from jaxdisc._runtime.mesh import joined
from jaxdisc._runtime.numerics import float_dtype
from jaxdisc._runtime.tangents import custom_jvp

__all__ = [
    "Loss",
    "exponential",
    "hinge",
    "logistic",
    "perceptron",
    "ramp",
    "savage",
    "sigmoid",
    "smooth_hinge",
    "squared",
    "squared_hinge",
    "zero_one",
]

Elementwise = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Loss:
    """A loss `φ(m)` that says what it can do.

    `solve` takes a loss of your own if it is convex, never rises, is not negative, declares its
    conjugate, and is either smooth or exactly the hinge. It chooses its method and its proof from
    the fields. So the first use compares them with `value` at 257 margins, and raises a
    `ValueError` that says what to declare. The functions can't close over a traced value.

    Attributes:
        name: The name in `jaxdisc.losses`.
        value: φ, on a float array.
        convex: Whether φ is convex.
        smooth: Whether φ′ is continuous.
        has_slope: Whether φ′ is anywhere nonzero, so that an optimizer can follow it.
        conjugate: `ψ(u) = −φ*(−u)`, the loss's term in the dual objective, or None. It is the
            least value of `φ(m) + u m` over m.
        dual_limit: ψ is defined on `0 ≤ u ≤ dual_limit`, so this is the largest −φ′, or inf.
        softness: q, if `ψ(u) = u − q u²/2`: the width over which the hinge's kink is rounded.
            It is 0 for the hinge, and None for a loss of another form.

    >>> from jax.scipy.special import entr
    >>> steep = jd.losses.Loss(
    ...     "steep",
    ...     lambda m: jnp.exp(-2 * m),
    ...     convex=True,
    ...     smooth=True,
    ...     conjugate=lambda u: u / 2 + entr(u / 2),
    ...     dual_limit=np.inf,
    ... )
    >>> round(float(jd.solve([[-1.0], [1.0]], [0, 1], loss=steep).plane.w[0]), 1)
    0.8
    """

    name: str
    value: Elementwise
    convex: bool = False
    smooth: bool = False
    has_slope: bool = True
    conjugate: Elementwise | None = None
    dual_limit: float = 1.0
    softness: float | None = None

    def __call__(self, m: ArrayLike) -> Array:
        m = as_numbers("m", m)
        if is_built_in(self) and is_direct(m):
            return _evaluated(m, value=self.value)
        m = as_array("m", m)
        return self.value(jnp.asarray(m, float_dtype(m)))

    def __repr__(self) -> str:
        return f"losses.{self.name}"

    def __reduce__(self) -> str | tuple[type, tuple[Any, ...]]:
        # Lambdas don't pickle, and a copy would compile again, so these losses travel by name.
        if is_built_in(self):
            return self.name
        return Loss, tuple(getattr(self, field.name) for field in dataclasses.fields(self))


def is_built_in(loss: Any) -> bool:
    """Return whether a loss is one of this module's, and so holds no JAX code of a user's."""
    return isinstance(loss, Loss) and BY_NAME.get(loss.name) is loss


@direct_or_compiled(lambda m, value: joined())
def _evaluated(m: Array, *, value: Elementwise) -> Array:
    return value(m)


@custom_jvp
def _sigmoid(m: Array) -> Array:
    return xp.sigmoid(-m)


@custom_jvp
def _bell(m: Array) -> Array:
    """Return s(1 − s) for s = σ(m), which as written would cancel to 0 where s rounds to 1."""
    tail = xp.plain_exp(-xp.abs(m))
    return tail / xp.square(1 + tail)


_sigmoid.defjvps(lambda dm, _, m: -_bell(m) * dm)
_bell.defjvps(lambda dm, bell, m: -bell * xp.tanh(m / 2) * dm)


@custom_jvp
def _logistic(m: Array) -> Array:
    return xp.relu(-m) + xp.log1p_of_fraction(xp.plain_exp(-xp.abs(m)))


_logistic.defjvps(lambda dm, _, m: -_sigmoid(m) * dm)


def _hinge(m: Array) -> Array:
    return xp.relu(1 - m)


# Each `where` below sends NaN to the branch that keeps it, and fixes the slope at a kink.
def _ramp(m: Array) -> Array:
    return xp.where(m < 0, 1, _hinge(m))


def _smooth_hinge(m: Array) -> Array:
    return xp.where(m < 0, 0.5 - m, 0.5 * xp.square(_ramp(m)))


def _zero_one(m: Array) -> Array:
    return xp.where(xp.isnan(m), m, (m <= 0).astype(m.dtype))


def _u_log_u(u: Array) -> Array:
    return u * xp.log(xp.where(u == 0, 1, u))


def _entropy(u: Array) -> Array:
    return -_u_log_u(u) - (1 - u) * xp.log1p(-xp.where(u == 1, 0, u))


#: max(0, 1 − m), for the support vector machine.
hinge = Loss("hinge", _hinge, convex=True, conjugate=lambda u: u, softness=0.0)
#: max(0, 1 − m)².
squared_hinge = Loss(
    "squared_hinge",
    lambda m: xp.square(_hinge(m)),
    convex=True,
    smooth=True,
    conjugate=lambda u: u - u * u / 4,
    dual_limit=math.inf,
    softness=0.5,
)
#: ½ − m up to 0, ½(1 − m)² up to 1, then 0.
smooth_hinge = Loss(
    "smooth_hinge",
    _smooth_hinge,
    convex=True,
    smooth=True,
    conjugate=lambda u: u - u * u / 2,
    softness=1.0,
)
#: log(1 + e⁻ᵐ), for logistic regression.
logistic = Loss("logistic", _logistic, convex=True, smooth=True, conjugate=_entropy)
#: e⁻ᵐ.
exponential = Loss(
    "exponential",
    lambda m: xp.plain_exp(-m),
    convex=True,
    smooth=True,
    conjugate=lambda u: u - _u_log_u(u),
    dual_limit=math.inf,
)
#: (1 − m)², for the ridge classifier. It rises past m = 1, where its multipliers are negative.
squared = Loss(
    "squared",
    lambda m: xp.square(1 - m),
    convex=True,
    smooth=True,
    conjugate=lambda u: u - u * u / 4,
    dual_limit=math.inf,
)
#: max(0, −m), with slope −1 at 0, so that a search can leave the zero plane.
perceptron = Loss("perceptron", lambda m: xp.where(m > 0, 0, 0 - m), convex=True)
#: 1 − m, clipped to [0, 1].
ramp = Loss("ramp", _ramp)
#: 1 / (1 + eᵐ).
sigmoid = Loss("sigmoid", _sigmoid, smooth=True)
#: 1 / (1 + e²ᵐ)².
savage = Loss("savage", lambda m: xp.square(_sigmoid(2 * m)), smooth=True)
#: 1 if m ≤ 0, else 0. It evaluates a plane and can't be minimised.
zero_one = Loss("zero_one", _zero_one, has_slope=False)

BY_NAME = {name: loss for name, loss in list(globals().items()) if isinstance(loss, Loss)}
