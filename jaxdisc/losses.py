"""Elementwise losses of a margin `m`.

`solve` takes `logistic`, `hinge`, `squared_hinge`, `smooth_hinge`, `exponential` and `squared`.
Those and `perceptron` are convex. `hinge`, `perceptron`, `ramp` and `zero_one` are not smooth.
`margin_loss`, `objective`, `fit` and `search` also take any elementwise function of your own.

>>> jd.losses.hinge([-1.0, 0.5, 2.0])
Array([2. , 0.5, 0. ], dtype=float32)
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdisc._plane import ArrayLike
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.convert import as_array
from jaxdisc._runtime.numerics import float_dtype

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
        m = as_array("m", m)
        return self.value(jnp.asarray(m, float_dtype(m)))

    def __repr__(self) -> str:
        return f"losses.{self.name}"

    def __reduce__(self) -> str | tuple[type, tuple[Any, ...]]:
        # Lambdas don't pickle, and a copy would compile again, so these losses travel by name.
        if globals().get(self.name) is self:
            return self.name
        return Loss, tuple(getattr(self, field.name) for field in dataclasses.fields(self))


@jax.custom_jvp
def _sigmoid(m: Array) -> Array:
    return jax.nn.sigmoid(-m)


@jax.custom_jvp
def _bell(m: Array) -> Array:
    """Return s(1 − s) for s = σ(m), which as written would cancel to 0 where s rounds to 1."""
    tail = jnp.exp(-jnp.abs(m))
    return tail / jnp.square(1 + tail)


_sigmoid.defjvps(lambda dm, _, m: -_bell(m) * dm)
_bell.defjvps(lambda dm, bell, m: -bell * jnp.tanh(m / 2) * dm)


@jax.custom_jvp
def _logistic(m: Array) -> Array:
    # log(1 + t) = 2 artanh(t / (2 + t)). Each term of that series adds three bits, and on a CPU
    # the whole of it is three times as fast as `log1p`.
    tail = jnp.exp(-jnp.abs(m))
    s, series = tail / (2 + tail), jnp.zeros_like(m)
    for k in range(jnp.finfo(m.dtype).nmant // 3, 0, -1):
        series = s * s * (series + 2 / (2 * k + 1))
    return jnp.where(m > 0, 0, -m) + (tail - s * (tail - series))


_logistic.defjvps(lambda dm, _, m: -_sigmoid(m) * dm)


# Each `where` below sends NaN to the branch that keeps it, and fixes the slope at a kink.
def _hinge(m: Array) -> Array:
    return jnp.where(m >= 1, 0, 1 - m)


def _ramp(m: Array) -> Array:
    return jnp.where(m < 0, 1, _hinge(m))


def _smooth_hinge(m: Array) -> Array:
    return jnp.where(m < 0, 0.5 - m, 0.5 * jnp.square(_ramp(m)))


def _zero_one(m: Array) -> Array:
    return jnp.where(jnp.isnan(m), m, (m <= 0).astype(m.dtype))


def _u_log_u(u: Array) -> Array:
    return u * xp.log(xp.where(u == 0, 1, u))


def _entropy(u: Array) -> Array:
    return -_u_log_u(u) - (1 - u) * xp.log1p(-xp.where(u == 1, 0, u))


#: max(0, 1 − m), for the support vector machine.
hinge = Loss("hinge", _hinge, convex=True, conjugate=lambda u: u, softness=0.0)
#: max(0, 1 − m)².
squared_hinge = Loss(
    "squared_hinge",
    lambda m: jnp.square(_hinge(m)),
    convex=True,
    smooth=True,
    conjugate=lambda u: u - u * u / 4,
    dual_limit=jnp.inf,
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
    lambda m: jnp.exp(-m),
    convex=True,
    smooth=True,
    conjugate=lambda u: u - _u_log_u(u),
    dual_limit=jnp.inf,
)
#: (1 − m)², for the ridge classifier. It rises past m = 1, where its multipliers are negative.
squared = Loss(
    "squared",
    lambda m: jnp.square(1 - m),
    convex=True,
    smooth=True,
    conjugate=lambda u: u - u * u / 4,
    dual_limit=jnp.inf,
)
#: max(0, −m), with slope −1 at 0, so that a search can leave the zero plane.
perceptron = Loss("perceptron", lambda m: jnp.where(m > 0, 0, 0 - m), convex=True)
#: 1 − m, clipped to [0, 1].
ramp = Loss("ramp", _ramp)
#: 1 / (1 + eᵐ).
sigmoid = Loss("sigmoid", _sigmoid, smooth=True)
#: 1 / (1 + e²ᵐ)².
savage = Loss("savage", lambda m: jnp.square(_sigmoid(2 * m)), smooth=True)
#: 1 if m ≤ 0, else 0. It evaluates a plane and can't be minimised.
zero_one = Loss("zero_one", _zero_one, has_slope=False)
