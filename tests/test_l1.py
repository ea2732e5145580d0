"""`l1_ratio`, against closed forms, scikit-learn's saga and the reference of the soak."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from scipy import sparse
from scipy.special import entr, expit
from sklearn.linear_model import ElasticNet, LogisticRegression

import jaxdisc as jd
from benchmarks import soak
from jaxdisc import Status

from helpers import (
    KINDS,
    assert_close,
    coins,
    column,
    compilations,
    f32,
    f64,
    normal,
    objective64,
    on_cpu,
    overlapping,
    pick,
    signs,
    small_problems,
    unscaled,
    working,
)
from oracles.claims import FalseClaim
from oracles.l1 import LOSSES, Binary, Multinomial, check_l1, l1_optimum

SMOOTH = ["logistic", "squared_hinge", "smooth_hinge", "exponential", "squared"]
X, Y = overlapping(120, 8)
CLASSES = np.argmax(X[:, :3] + normal(3, 120, 3), axis=1)


def assert_optimal(result, x, y, ratio, C=1.0, loss="logistic", weight=1.0, fit_intercept=True):
    assert result.status == Status.CONVERGED
    x = working(x.toarray() if sparse.issparse(x) else x)
    cost = working(working(C) * working(weight) * np.ones(len(x), x.dtype))
    check_l1(x, np.asarray(y), cost, loss, ratio, fit_intercept, jax.device_get(result))


def wide(n, d):
    x = np.maximum(normal(0, n, 12) @ normal(1, 12, d) / 3, 0)
    return x, x[:, 0] - x[:, 1] + normal(2, n) / 2 > 0


def test_l1_sets_all_to_zero_up_to_the_first_useful_c(rtol):
    result = jd.solve(working(column([-1, 1])), [-1, 1], C=working([0.9, 1, 2]), l1_ratio=1)
    assert np.all(result.status == Status.CONVERGED)
    assert_close(result.plane.w[:, 0], [0, 0, np.log(3)], rtol**0.5)


@pytest.mark.parametrize("ratio", [1, 0.5])
def test_the_first_useful_c_gives_zero_whatever_its_rounding(ratio):
    first = ratio / np.abs((f64(Y) - f64(Y).mean()) @ f64(X)).max()
    result = jd.solve(X, Y, C=f32([first, 1.01 * first]), l1_ratio=ratio)
    assert np.count_nonzero(result.plane.w, axis=1).tolist() == [0, 1]
    assert_close(result.plane.b[0], np.log(Y.mean() / (1 - Y.mean())), 1e-3)


@pytest.mark.parametrize("ratio", [1, 0.3, 0])
@pytest.mark.parametrize("loss", SMOOTH)
def test_each_smooth_loss_reaches_its_optimum_on_unscaled_data(loss, ratio, rtol):
    x = working(unscaled(X))
    with compilations() as compiled:
        result = jd.solve(x, Y, loss=getattr(jd.losses, loss), C=0.2, l1_ratio=ratio)
    assert not compiled or jax.default_backend() != "cpu"
    assert_optimal(result, x, Y, ratio, 0.2, loss)


@pytest.mark.parametrize("ratio", [1, 0.5])
@pytest.mark.parametrize("labels", [Y, CLASSES], ids=["binary", "softmax"])
def test_the_plane_and_its_zeros_are_those_of_saga(labels, ratio):
    with warnings.catch_warnings(action="ignore"):  # `penalty` is needed up to 1.7, and then goes.
        old = LogisticRegression().get_params().get("penalty") == "l2"
        peer = LogisticRegression(C=0.15, l1_ratio=ratio, solver="saga", tol=1e-9, max_iter=9999)
        peer.set_params(random_state=0, **{"penalty": "elasticnet"} if old else {})
        peer.fit(f64(X), labels)
    solve = jd.solve if labels is Y else jd.solve_softmax
    w, b = solve(X, labels, C=0.15, l1_ratio=ratio).plane
    assert (peer.coef_ == 0).any()
    assert_close(np.atleast_2d(w), peer.coef_, 0.01)
    assert_close(np.atleast_1d(b), peer.intercept_, 0, 0.003)


def test_the_squared_loss_gives_the_elastic_net_of_a_regression():
    C, ratio = 0.05, 0.8
    peer = ElasticNet(1 / (2 * C * len(X)), l1_ratio=ratio, tol=1e-12).fit(f64(X), signs(Y))
    result = jd.solve(X, Y, loss=jd.losses.squared, C=C, l1_ratio=ratio)
    assert_close(result.plane, (peer.coef_, peer.intercept_), 0.01)


@pytest.mark.parametrize("ratio", [1, 0.5])
def test_a_few_lines_of_numpy_check_the_gap(ratio):
    result = jd.solve(X, Y, l1_ratio=ratio)
    w, alpha = f64(result.plane.w), f64(result.dual)
    v = (alpha * signs(Y)) @ (f64(X) - f64(X).mean(axis=0))
    dual = np.sum(entr(alpha) + entr(1 - alpha))
    if ratio == 1:
        assert np.abs(v).max() <= 1
    else:
        dual -= np.sum(np.maximum(np.abs(v) - ratio, 0) ** 2) / (2 * (1 - ratio))
    primal = objective64(result.plane, X, Y) + ratio * (np.abs(w).sum() - w @ w / 2)
    assert abs(primal - dual) - 1e-6 * primal <= result.gap <= 1e-4 * primal
    assert_close(jd.objective(result.plane, X, Y, l1_ratio=ratio), primal)


@settings(max_examples=40)
@given(
    st.sampled_from(KINDS).flatmap(small_problems),
    st.sampled_from(SMOOTH),
    st.sampled_from([1, 0.9, 0.1]),
    st.sampled_from([0.03, 1, 30]),
    st.booleans(),
)
def test_any_small_problem_is_solved(problem, loss, ratio, C, fit_intercept):
    x, y = f32(problem[0]), problem[1]
    options = {"loss": getattr(jd.losses, loss), "fit_intercept": fit_intercept}
    result = jd.solve(x, y, C=C, l1_ratio=ratio, **options)
    assert_optimal(result, x, y, ratio, C, loss, fit_intercept=fit_intercept)


def test_a_batch_over_ratios_cs_and_folds_gives_each_optimum():
    ratios, Cs, masks = f32([1, 0.4]), f32([0.02, 0.2, 2]), coins(0, 2, len(X), p=0.7)
    x = np.where(masks.any(axis=0)[:, None], X, np.nan)
    weight = f32(np.arange(len(X)) % 3)
    options = {"where": masks, "sample_weight": weight}
    results = jd.solve(x, Y, C=Cs[:, None], l1_ratio=ratios[:, None, None], **options)
    assert results.plane.w.shape == (2, 3, 2, 8)
    for i, j, k in np.ndindex(2, 3, 2):
        assert_optimal(pick(results, (i, j, k)), x, Y, ratios[i], Cs[j], weight=weight * masks[k])


@on_cpu
def test_a_path_on_wide_data_chains_its_starts():
    (x, y), Cs = wide(80, 1500), f32(np.logspace(-1, 0.5, 8))
    path, last = (jd.solve(x, y, C=C, l1_ratio=1) for C in (Cs, Cs[-1]))
    assert path.steps[-1] < last.steps
    for i, C in enumerate(Cs):
        assert_optimal(pick(path, i), x, y, 1, C)


def test_init_changes_only_the_steps():
    cold = jd.solve(X, Y, l1_ratio=1)
    warm = jd.solve(X, Y, l1_ratio=1, init=cold)
    assert warm.steps < cold.steps
    bad = jd.Hyperplane(f32([[np.nan] * 8, [1e30] * 8, [0.01] * 8]), 0.0)
    results = jd.solve(X, Y, l1_ratio=1, init=bad)
    for result in (warm, *(pick(results, i) for i in range(3))):
        assert_optimal(result, X, Y, 1)


def test_many_rows_take_few_steps_with_a_sampled_hessian():
    x, y = overlapping(30_000, 30)
    x[:, 0] *= np.arange(len(x)) < 20
    result = jd.solve(x, y, l1_ratio=1)
    assert_optimal(result, x, y, 1)
    assert result.steps <= 20


@pytest.mark.parametrize("form", [sparse.csr_array, np.asarray], ids=["sparse", "dense"])
def test_an_elastic_net_may_keep_more_features_than_a_gram_matrix_holds(form):
    x, y, ratio = normal(0, 150, 4000) * coins(1, 150, 4000, p=0.03), coins(2, 150), 0.01
    w, b = map(f64, jd.solve(form(x), y, l1_ratio=ratio).plane)
    v = (y - expit(f64(x) @ w + b)) @ f64(x)
    expected = np.sign(v) * np.maximum(np.abs(v) - ratio, 0) / (1 - ratio)
    assert 3000 < np.count_nonzero(w) < 4000
    assert np.linalg.norm(w - expected) <= 0.01 * np.linalg.norm(w)


@pytest.mark.parametrize("d", [40, 1200])
def test_sparse_x_gives_the_optimum_of_its_dense_form(d):
    x = sparse.csr_array(normal(0, 200, d) * coins(1, 200, d, p=0.1))
    y = x @ normal(2, d) > 0
    assert_optimal(jd.solve(x, y, l1_ratio=1), x, y, 1)
    classes = np.argmax(x @ normal(3, d, 3), axis=1)
    assert_optimal(jd.solve_softmax(x, classes, l1_ratio=1), x, classes, 1, loss="softmax")


@pytest.mark.parametrize("ratio", [1, 0.5])
@pytest.mark.parametrize("data", ["unscaled", "wide"])
def test_a_softmax_reaches_its_optimum_though_a_fold_lacks_a_class(data, ratio, rtol):
    x = working(unscaled(X) if data == "unscaled" else wide(120, 1100)[0])
    masks = np.stack([CLASSES >= 0, CLASSES != 1])
    results = jd.solve_softmax(x, CLASSES, C=0.1, l1_ratio=ratio, where=masks)
    for i, mask in enumerate(masks):
        assert_optimal(pick(results, i), x, CLASSES, ratio, 0.1, "softmax", mask)


def test_a_column_of_dollars_is_certified_in_float32():
    x, y = overlapping(5000, 5)
    x[:, 0] = 1e5 * np.exp(x[:, 0])
    assert_optimal(jd.solve(x, y, C=10, l1_ratio=1), x, y, 1, 10)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_solve_that_is_cut_short_warns_and_keeps_a_true_gap(steps):
    with pytest.warns(jd.ConvergenceWarning, match="MAX_STEPS"):
        result = jd.solve(X, Y, l1_ratio=1, max_steps=steps)
    assert result.steps == steps
    check_l1(X, Y, np.ones(len(X)), "logistic", 1, True, jax.device_get(result))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 1.5}, r"must lie in \[0, 1\]"),
        ({"l1_ratio": [0.5, -0.1]}, r"must lie in \[0, 1\]"),
        ({"l1_ratio": np.nan}, r"must lie in \[0, 1\]"),
        ({"l1_ratio": [1, 1], "C": [1, 2, 3]}, r"l1_ratio has shape \(2,\)"),
        ({"l1_ratio": 1, "loss": jd.losses.hinge}, "needs a smooth loss"),
        ({"l1_ratio": 1, "C": np.inf}, "drops the penalty"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jd.solve(X, Y, **options)


def test_the_objective_broadcasts_over_ratios_and_takes_any_loss():
    plane, ratios = jd.Hyperplane(normal(0, 3, 8), normal(1, 3)), f32([[0], [0.25], [1]])
    extra = np.abs(f64(plane.w)).sum(axis=1) - np.sum(f64(plane.w) ** 2, axis=1) / 2
    expected = objective64(plane, X, Y, "hinge", C=0.1) + ratios * extra
    assert_close(jd.objective(plane, X, Y, loss=jd.losses.hinge, C=0.1, l1_ratio=ratios), expected)
    with pytest.raises(ValueError, match="must lie in"):
        jd.objective(plane, X, Y, l1_ratio=2)
    assert np.isnan(jax.jit(lambda r: jd.objective(plane, X, Y, l1_ratio=r))(2.0)).all()


def test_compiled_wide_problems_reach_their_optima_and_a_bad_ratio_gets_a_status():
    (x, y), ratios = wide(30, 1100), f32([1, 0.02, 1.5])
    results = jax.jit(jax.vmap(lambda ratio: jd.solve(x, y, l1_ratio=ratio)))(ratios)
    assert_optimal(pick(results, 0), x, y, 1)
    assert np.count_nonzero(results.plane.w[1]) > 200
    assert_optimal(pick(results, 1), x, y, ratios[1])
    assert results.status[2] == Status.BAD_C and np.isnan(results.plane.w[2]).all()


def reference_slope(loss, labels, arguments, tangents, output, start, step=1e-4):
    """Return the derivative of `output(w, b, objective)` along the tangents, by differences."""

    def at(t):
        x, C, weight, ratio = (a + t * da for a, da in zip(arguments, tangents, strict=True))
        term = (
            Multinomial(3, labels, C * weight)
            if loss == "softmax"
            else Binary(LOSSES[loss], labels, C * weight)
        )
        w, b = l1_optimum(x, term, ratio, True, start)
        penalty = ratio * np.abs(w).sum() + (1 - ratio) / 2 * np.sum(w * w)
        value = penalty + term.value(w @ x.T + b[:, None])
        return output(w, b - b.mean() * (len(b) > 1), value)

    return (4 * at(step) - 3 * at(0) - at(2 * step)) / (2 * step)


@pytest.mark.parametrize(("loss", "mode"), [("logistic", "forward"), ("softmax", "reverse")])
def test_derivatives_are_those_of_the_reference_optimum(loss, mode, x64):
    labels = CLASSES if loss == "softmax" else Y
    mixture = f64(normal(4, 3 if loss == "softmax" else 1, 9))

    def output(w, b, objective):
        return (mixture[:, :-1] * w).sum() + (mixture[:, -1] * b).sum() + objective / 10

    def run(x, C, weight, ratio):
        solve = jd.solve_softmax if loss == "softmax" else jd.solve
        result = solve(x, labels, C=C, sample_weight=weight, l1_ratio=ratio)
        plane = jnp.atleast_2d(result.plane.w), jnp.atleast_1d(result.plane.b)
        return output(*plane, result.objective), plane

    @jax.jit
    def slope(arguments, tangents):
        if mode == "forward":
            return jax.jvp(run, arguments, tangents, has_aux=True)[1:]
        gradient, plane = jax.grad(run, range(4), has_aux=True)(*arguments)
        return sum(jnp.vdot(g, t) for g, t in zip(gradient, tangents, strict=True)), plane

    directions = normal(5, *X.shape), f32(0.1), normal(6, len(X)), f32(-1)
    for ratio in (1, 0.5):
        arguments = f64(X), f64(0.15), f64(1 + np.arange(len(X)) % 2), f64(ratio)
        for moving in range(4):
            tangents = tuple(f64(t * (i == moving)) for i, t in enumerate(directions))
            found, plane = slope(arguments, tangents)
            assert 0 < np.count_nonzero(plane[0]) < plane[0].size
            expected = reference_slope(loss, labels, arguments, tangents, output, plane)
            assert_close(found, expected, 1e-5)


def test_compiled_sparse_x_has_the_gradient_of_the_envelope_theorem_and_of_the_plane():
    x = normal(0, 60, 1100) * coins(1, 60, 1100, p=0.05)
    y, matrix = x @ normal(2, 1100) > 0, BCOO.fromdense(x)

    def length(C):
        result = jd.solve(matrix, y, C=C, l1_ratio=1)
        return jnp.abs(result.plane.w).sum(), result

    slope, result = jax.jit(jax.grad(length, has_aux=True))(2.0)
    assert_optimal(result, x, y, 1, 2)
    start = result.plane.w[None], result.plane.b[None]
    terms = (Binary(LOSSES["logistic"], y, np.full(60, C)) for C in (2.0001, 1.9999))
    above, below = (np.abs(l1_optimum(f64(x), t, 1, True, start)[0]).sum() for t in terms)
    assert_close(slope, (above - below) / 2e-4, 1e-3)


@pytest.mark.parametrize(
    ("corrupt", "claim"),
    [
        (lambda r: r._replace(dual=1.001 * r.dual), "infeasible"),
        (lambda r: r._replace(dual=0.99 * r.dual), "gap understated"),
        (lambda r: r._replace(objective=1.001 * r.objective), "objective wrong"),
        (lambda r: r._replace(plane=r.plane._replace(w=r.plane.w + f32(1e-12))), "w not 0"),
    ],
)
def test_the_soak_catches_a_corrupted_result(corrupt, claim):
    result = jax.device_get(jd.solve(X, Y, C=0.1, l1_ratio=1))
    with pytest.raises(FalseClaim, match=claim):
        assert_optimal(corrupt(result), X, Y, 1, 0.1)


def test_the_soak_catches_a_wrong_w_that_the_gap_hides():
    C = f32(1.001 / np.abs((f64(Y) - f64(Y).mean()) @ f64(X)).max())
    result = jax.device_get(jd.solve(X, Y, C=C, l1_ratio=1))
    assert_optimal(result, X, Y, 1, C)
    with pytest.raises(FalseClaim, match="w off"):
        assert_optimal(
            result._replace(plane=result.plane._replace(w=1.02 * result.plane.w)), X, Y, 1, C
        )


def test_no_claim_of_a_slice_of_the_soak_is_false():
    (program,) = (program for program in soak.PROGRAMS if program.name == "l1_logistic.120x10")
    records = soak.run(program, batches=1, direct=True)
    assert {r.name: r.false or r.unchecked for r in records if r.false or r.unchecked} == {}
    assert sum(r.short for r in records) <= len(records) / 20


def test_a_large_job_with_no_support_gets_the_exact_intercept(x64):
    x, y = f64(normal(0, 12_000, 40)), np.arange(12_000) % 7 == 0
    result = jd.solve(x, y, C=1e-9, l1_ratio=1.0)
    assert result.status == Status.CONVERGED and not result.plane.w.any()
    assert_close(result.plane.b, np.log(y.sum() / (~y).sum()), 1e-12, 0)


def test_a_mapped_tolerance_is_not_taken_for_a_path():
    (x, y), rtols = wide(30, 60), f32([0.5, 1e-5])
    results = jax.vmap(lambda rtol: jd.solve(x, y, l1_ratio=1.0, rtol=rtol))(rtols)
    assert np.all(results.status == Status.CONVERGED)
    assert np.all(results.gap <= rtols * results.objective)
