"""A user's `Loss` gives its own optimum, or an error that says what to declare."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import entr
from jax.sharding import PartitionSpec

import jaxdisc as jd
from jaxdisc._inputs.loss_check import check_solvable
from jaxdisc.losses import Loss, exponential, hinge, logistic, smooth_hinge, squared_hinge
from jaxdisc.sklearn import MarginClassifier, MarginClassifierCV

from helpers import assert_close, compilations, logistic_optimum, objective64, overlapping

X, Y = overlapping(40, 3)
BUILT_IN = [hinge, squared_hinge, smooth_hinge, logistic, exponential]


def entropy(u):
    return entr(u) + entr(1 - u)


def sharp(beta):
    """Return log(1 + exp(−βm))/β, which tends to a kink."""
    return Loss(
        "sharp",
        lambda m: jax.nn.softplus(-beta * m) / beta,
        smooth=True,
        conjugate=lambda u: entropy(u) / beta,
    )


FALSE = [
    (Loss("mine", logistic.value, conjugate=logistic.conjugate), "declare smooth=True"),
    (replace(squared_hinge, smooth=False), "declare smooth=True"),
    (Loss("mine", hinge.value, conjugate=hinge.conjugate), "declare smooth=False, softness=0.0"),
    (replace(hinge, smooth=True), "declare smooth=False"),
    (replace(hinge, dual_limit=2.0), "dual_limit=1.0"),
    (replace(hinge, value=lambda m: jax.nn.relu(2 - m)), "kink at m = 2,"),
    (replace(hinge, value=lambda m: 2 * hinge.value(m), dual_limit=2.0), "kink at m = 1,"),
    (replace(logistic, value=lambda m: jax.nn.relu(0.3 - m)), "kink at m = 0.3,"),
    (replace(logistic, softness=0.0), "declare softness=None"),
    (replace(logistic, softness=1.0), "declare softness=None"),
    (replace(squared_hinge, softness=1.0), "declare softness=None"),
    (replace(squared_hinge, dual_limit=1.0), "the numbers that match"),
    (replace(exponential, dual_limit=1.0), "declare dual_limit"),
    (replace(logistic, dual_limit=np.inf), "dual_limit as the largest −φ′, which seems to be 1"),
    (replace(smooth_hinge, softness=None, dual_limit=2.0), "which seems to be 1"),
    (replace(logistic, conjugate=lambda u: 1.001 * entropy(u)), "declare conjugate"),
    (replace(logistic, conjugate=lambda u: -entropy(u)), "declare conjugate"),
    (replace(hinge, conjugate=lambda u: u + u * (1 - u)), "declare conjugate"),
    (replace(logistic, conjugate=None), "declares its conjugate"),
    (replace(logistic, value=jd.losses.sigmoid.value), "is not convex"),
    (replace(logistic, value=lambda m: (1 - m) ** 2), "rises"),
    (replace(logistic, value=lambda m: logistic.value(m) - 1), "is negative"),
    (replace(logistic, value=lambda m: -jnp.log(m)), "not finite"),
    (replace(logistic, value=np.negative), "must be JAX functions"),
    (replace(logistic, dual_limit=0), "dual_limit must be"),
    (replace(hinge, softness=-1.0), "softness must be"),
]


@pytest.mark.parametrize(("loss", "message"), FALSE)
def test_a_false_declaration_is_named(loss, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda x: jd.solve(x, Y, loss=loss))(X)
    with pytest.raises(ValueError, match=message):
        jd.solve(X, Y, loss=loss)
    for estimator in MarginClassifier, MarginClassifierCV:
        with pytest.raises(ValueError, match=message):
            estimator(loss=loss).fit(X, Y)


@pytest.mark.parametrize(
    "loss",
    [
        *(replace(loss, convex=False) for loss in BUILT_IN),
        replace(hinge, value=lambda m: jnp.maximum(0, 1 - m)),
        replace(logistic, value=lambda m: jnp.log(1 + jnp.exp(-m))),
        replace(squared_hinge, softness=None),
        sharp(0.01),
        sharp(100.0),
    ],
)
def test_a_true_declaration_is_checked_once(rtol, loss):
    check_solvable(loss)
    with compilations() as events:
        check_solvable(loss)
    assert events == []


def test_a_built_in_loss_is_not_evaluated():
    with compilations() as events:
        for loss in BUILT_IN:
            check_solvable(loss)
    assert events == []


def test_an_own_loss_reaches_its_own_optimum_under_jit():
    # With v = 3w, the objective is 1/9 of the logistic's at C = 3.
    best = logistic_optimum(X, Y, C=3.0)
    result = jax.jit(lambda x: jd.solve(x, Y, loss=sharp(3.0), rtol=1e-6))(X)
    assert int(result.status) == jd.Status.CONVERGED
    assert_close(result.plane.w, best[0] / 3, 1e-2)
    assert_close(result.objective, objective64(best, X, Y, C=3.0) / 9)


def test_an_own_hinge_with_a_narrow_kink_gives_the_midpoint_of_b_and_its_derivative():
    narrow = Loss(
        "narrow",
        lambda m: jnp.where(m < 0.9, 0.95 - m, 5 * jax.nn.relu(1 - m) ** 2),
        smooth=True,
        conjugate=lambda u: u - u**2 / 20,
        softness=0.1,
    )

    def intercept(C, weight):
        x, y = np.float32([[-3], [0], [1], [8]]), [-1, -1, 1, 1]
        return jd.solve(x, y, loss=narrow, C=C, sample_weight=weight).plane.b

    # Every row is at its bound, so w = 12 C. b runs from 3w − 0.9 to 0.9 − 8w.
    b, (in_C, in_weight) = jax.jit(jax.value_and_grad(intercept, (0, 1)))(0.01, jnp.ones(4))
    assert_close((b, in_C), (-0.3, -30.0))
    assert np.isnan(in_weight).all()


def test_the_check_runs_inside_a_shard_map():
    def f(x):
        return jd.solve(x, Y, loss=replace(sharp(2.0), smooth=False)).gap

    mesh, whole = jax.make_mesh((1,), ("i",)), PartitionSpec()
    with pytest.raises(ValueError, match="declare smooth=True"):
        jax.eval_shape(jax.shard_map(f, mesh=mesh, in_specs=whole, out_specs=whole), X)


def test_a_loss_that_closes_over_a_traced_value_is_refused():
    with pytest.raises(ValueError, match="close over no traced value"):
        jax.jit(lambda beta: jd.solve(X, Y, loss=sharp(beta)))(2.0)
