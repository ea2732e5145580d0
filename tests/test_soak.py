"""A slice of the soak, and tests of its checks and reference solvers."""

import jax
import numpy as np
import pytest

import jaxdisc as jd
from benchmarks import soak
from jaxdisc import Status, Verdict

from helpers import f32, f64, hinge_optimum, logistic_optimum, objective64, overlapping, signs
from oracles import exact
from oracles.claims import FalseClaim
from oracles.exact_newton import LOSSES, Binary, Model, Multinomial
from oracles.families import FAMILIES, Problem

PROGRAMS = {program.name: program for program in soak.PROGRAMS}


def faults(records):
    reasons = {r.name: r.false or r.unchecked or "needless" * r.needless for r in records}
    return {name: reason for name, reason in reasons.items() if reason}


@pytest.mark.parametrize(
    "name", ["logistic.200x10", "hinge.120x10", "hinge.24x60", "max_margin.100x14"]
)
@pytest.mark.parametrize("direct", [True, False], ids=["numpy", "compiled"])
def test_no_claim_is_false(name, direct):
    records = soak.run(PROGRAMS[name], batches=1, direct=direct)
    assert {record.family for record in records} == set(FAMILIES)
    assert faults(records) == {}


@pytest.mark.parametrize(
    "name",
    [
        "softmax.80x6",
        "squared.16x40",
        "squared_hinge.12x200",
        "logistic.150x10.sparse",
        "inf.200x5",
        "inf.150x6.sparse",
        "inf_squared.60x6",
        "inf_softmax.200x4",
        "separability.90x9",
        "l1_logistic.120x10",
        "offset_net.100x8",
        "factor_squared_hinge.100x8",
        "factor_net.100x8",
        "factor_logistic.24x60",
        "mean_difference.60x8",
        "fisher.60x8",
        "fisher_unshrunk.14x32",
        "eraser.60x8",
    ],
)
def test_no_claim_of_the_other_models_is_false_in_numpy(name):
    records = soak.run(PROGRAMS[name], batches=1, direct=True)
    assert faults(records) == {}


@pytest.mark.parametrize("name", ["logistic.200x10", "inf_softmax.200x4", "factor_squared.100x8"])
def test_no_claim_of_the_plan_for_a_tpu_is_false(name):
    assert faults(soak.run(PROGRAMS[name], batches=2, tpu=True)) == {}


HARD = {
    "narrowing ends unbalanced": "hinge.8000x24-copies-0-3",
    "sentinels make v look like rounding": "hinge.12x2-raw-0-45",
    "the gradient is far under the curvature": "net_squared_hinge.20x30.origin-raw-0-8",
    "a column with one large entry": "l1_smooth_hinge.60x5-raw-0-13",
    "far rows thin the plane": "separability.90x9-raw-0-147",
    "a far row spoils the witness": "separability.90x9-raw-0-18",
    "rounding moves the least margin": "separability.90x9-collinear-0-287",
    "a far support point of wide rows": "max_margin.24x60-outliers-2-50",
    "a softmax's class has no row and no intercept": "softmax.16x24.origin-raw-1-33",
}


@pytest.mark.parametrize("kind", HARD)
def test_a_hard_problem_converges(kind):
    program, problem = soak.problem_named(HARD[kind])
    result = jax.device_get(soak.call(program.job, program.fit_intercept, problem))
    soak.check(program.job, program.fit_intercept, problem, result)
    assert result.status == Status.CONVERGED


@pytest.mark.filterwarnings("ignore::jaxdisc.ConvergenceWarning")
def test_rows_whose_side_the_intercept_hides_give_no_false_plane():
    # The classes balance and w is 1e-7, so ten margins differ only in the last digit of b.
    _, problem = soak.problem_named("hinge.24x60-outliers-1-4")
    soak.check("hinge", True, problem, soak.call("hinge", True, problem))


@pytest.mark.parametrize("name", ["hinge.12x2", "hinge.64x16.shared"])
def test_a_name_draws_its_problem_again(name):
    program, problem = soak.problem_named(f"{name}-census-3-{2 * soak.BATCH + 1}")
    expected = soak.lane_of(soak.batch_of(PROGRAMS[name], "census", 3, 2, np.float32), 1)
    assert program == PROGRAMS[name]
    np.testing.assert_equal(problem, expected)


@pytest.mark.parametrize(("direct", "dtype"), [(True, np.float64), (False, np.float32)])
def test_a_raw_table_is_unrounded_only_in_a_direct_call(direct, dtype):
    _, problem = soak.problem_named("logistic.200x10-raw-0-0", direct=direct)
    assert (problem.x.dtype, problem.weight.dtype) == (dtype, np.float32)


def test_the_soak_fails_on_a_false_claim_or_too_many_needless_endings():
    good = soak.Record("name", "logistic", "raw", 1, False, False, False, "", "")
    needless = good._replace(short=True, needless=True)
    assert not soak.fails([needless] + 999 * [good])
    assert soak.fails([needless] + 998 * [good] + 1000 * [good._replace(job="hinge")])
    assert soak.fails([good._replace(false="w off")] + 9999 * [good])


@pytest.mark.parametrize("job", soak.CLOSED)
def test_a_spoiled_closed_form_is_a_false_claim(job):
    _, problem = soak.problem_named(f"{job}.60x8-gaussian-0-0")
    result = jax.device_get(soak.call(job, True, problem))
    soak.check(job, True, problem, result)
    field = "probes" if job == "eraser" else "w"
    wrong = getattr(result.value, field) * f32(np.where(np.arange(8) % 2, 1.2, 1))
    with pytest.raises(FalseClaim):
        soak.check(
            job, True, problem, result._replace(value=result.value._replace(**{field: wrong}))
        )


def problem_of(x, y, C=1.0):
    return Problem(f32(x), f32(y), np.ones(len(y), bool), np.ones(len(y), np.float32), f32(C))


def optimum_of(job, x, y, cost):
    if job == "hinge":
        return exact.hinge_optimum(x, y, cost, True)
    return exact.smooth_optimum(x, y, cost, job, True)


def model_of(job, problem):
    loss, penalty = soak.INF.get(job, job), float(job not in soak.INF)
    cost = np.full(len(problem.y), float(problem.C))
    if loss == "softmax":
        return Model(problem.x, Multinomial(3, soak.labels_of(job, problem), cost), True, penalty)
    return Model(problem.x, Binary(LOSSES[loss], problem.y, cost), True, penalty)


def result_at(model, theta, gap=1e-5, status=Status.CONVERGED):
    """Return θ in float32 with its true objective, θ's multipliers, and that share as the gap."""
    term, (w, b) = model.term, map(f32, model.plane(theta))
    objective, pull = model.objective(model.theta(w, b)), term.pull(theta @ model.z.T)
    if isinstance(term, Binary):
        w, b, dual = w[0], b[0], term.sign * pull[0]
    else:
        dual = term.truth - pull / term.cost
    values = f32(dual), f32(objective), f32(gap * objective)
    return jd.Solution(jd.Hyperplane(w, b), *values, 1, status)


def solved(job, C=1.0):
    """Return a problem and a true result for it, which owes nothing to the solvers."""
    x, y = overlapping(60, 3)
    problem = problem_of(x, signs(y), C)
    if job != "hinge":
        model = model_of(job, problem)
        return problem, result_at(model, model.optimum())
    x, y, C = f64(problem.x), f64(problem.y), float(problem.C)
    w, b, alpha = optimum_of(job, x, y, C)
    objective = objective64((w, b), x, y, job, C)
    values = f32(alpha), f32(objective), f32(1e-5 * objective)
    return problem, jd.Solution(jd.Hyperplane(f32(w), f32(b)), *values, 1, Status.CONVERGED)


def with_w(result, factor):
    return result._replace(plane=result.plane._replace(w=factor * result.plane.w))


@pytest.mark.parametrize("job", [*LOSSES, "softmax"])
@pytest.mark.parametrize("factor", [-1, 0, 1.02])
def test_a_wrong_w_is_caught_where_the_gap_hides_it(job, factor):
    problem, result = solved(job, 1e-9)
    soak.check(job, True, problem, with_w(result, 1.005))
    with pytest.raises(FalseClaim, match="w off"):
        soak.check(job, True, problem, with_w(result, factor))


@pytest.mark.parametrize("job", ["hinge", "logistic"])
@pytest.mark.parametrize(
    ("corrupt", "claim"),
    [
        (lambda r: with_w(r, 1.1)._replace(status=Status.STALLED), "gap under|objective wrong"),
        (lambda r: r._replace(objective=1.001 * r.objective), "objective wrong"),
        (lambda r: r._replace(gap=1e-3 * r.objective), "open gap"),
        (lambda r: r._replace(gap=np.nan), "gap understated"),
        (lambda r: r._replace(dual=-r.dual), "outside its box"),
        (lambda r: r._replace(dual=r.dual * (np.arange(60) != r.dual.argmax())), "unbalanced"),
        (lambda r: r._replace(status=Status.NOT_FINITE), "good input"),
    ],
)
def test_a_corrupted_solution_is_caught(job, corrupt, claim):
    problem, result = solved(job, 1.0)
    soak.check(job, True, problem, result)
    with pytest.raises(FalseClaim, match=claim):
        soak.check(job, True, problem, corrupt(result))


JUDGED = pytest.mark.parametrize("job", soak.SMOOTH_MODELS)
PENALISED = pytest.mark.parametrize("job", [j for j in soak.SMOOTH_MODELS if j not in soak.INF])


@JUDGED
@pytest.mark.parametrize("status", [Status.STALLED, Status.MAX_STEPS])
def test_a_needless_ending_is_caught(job, status):
    problem, result = solved(job)
    assert not soak.check(job, True, problem, result)
    assert soak.check(job, True, problem, result._replace(status=status))
    assert not soak.check(job, True, problem, result._replace(status=status), tpu=True)


@pytest.mark.parametrize("job", ["logistic", "squared", "inf"])
def test_a_short_ending_is_needed_where_float32_cannot_hold_b(job):
    problem, _ = solved(job)
    problem = problem._replace(x=f64(problem.x) + 1e9)
    model = model_of(job, problem)
    result = result_at(model, model.zero(), gap=1e3, status=Status.STALLED)
    assert not soak.check(job, True, problem, result)


@JUDGED
def test_a_gap_below_the_true_excess_is_caught(job):
    problem, best = solved(job)
    model = model_of(job, problem)
    result = result_at(model, 0.8 * model.optimum(), status=Status.STALLED)._replace(dual=best.dual)
    excess = result.objective - best.objective
    soak.check(job, True, problem, result._replace(gap=1.01 * excess))
    with pytest.raises(FalseClaim, match="gap"):
        soak.check(job, True, problem, result._replace(gap=0.9 * excess))


@PENALISED
def test_a_feasible_dual_that_misses_the_gap_is_caught(job):
    problem, result = solved(job)
    model = model_of(job, problem)
    with pytest.raises(FalseClaim, match="dual misses the gap"):
        soak.check(job, True, problem, result._replace(dual=result_at(model, model.zero()).dual))


@JUDGED
def test_an_objective_that_is_wrong_or_worse_than_no_plane_is_caught(job):
    problem, result = solved(job)
    model = model_of(job, problem)
    with pytest.raises(FalseClaim, match="objective wrong"):
        soak.check(job, True, problem, result._replace(objective=1.00001 * result.objective))
    with pytest.raises(FalseClaim, match="worse than w = 0"):
        soak.check(job, True, problem, result_at(model, -model.optimum(), 1e3, Status.STALLED))


def test_w_may_be_0_only_at_the_rounding_of_x_as_given():
    problem = problem_of([[1], [2], [1], [2 + 2**-20]], [-1, -1, 1, 1])
    model = model_of("logistic", problem)
    result = result_at(model, model.zero())
    soak.check("logistic", True, problem, result)
    with pytest.raises(FalseClaim, match="w off"):
        soak.check("logistic", True, problem._replace(x=f64(problem.x)), result)


@pytest.mark.parametrize("job", ["inf", "inf_squared"])
def test_rounding_taken_for_data_is_caught(job):
    problem, _ = solved(job)
    x = problem.x
    summed = problem._replace(x=np.c_[x, x[:, 0] + x[:, 1]])
    model, best = model_of(job, summed), model_of(job, problem).optimum()
    w, b = model_of(job, problem).plane(best)
    w, null = np.append(w, 0), np.array([1, 1, 0, -1]) / np.sqrt(3)
    least = w - (w @ null) * null
    soak.check(job, True, summed, result_at(model, model.theta(least, b)))
    with pytest.raises(FalseClaim, match="w off"):
        soak.check(job, True, summed, result_at(model, model.theta(least + null, b)))


@pytest.mark.parametrize("job", ["inf", "inf_softmax"])
def test_only_an_unbounded_problem_may_be_called_so(job):
    problem, result = solved(job)
    with pytest.raises(FalseClaim, match="no direction of recession"):
        soak.check(job, True, problem, result._replace(status=Status.UNBOUNDED))

    problem = problem._replace(y=f32(signs(problem.x[:, 2] > 0)))
    model = model_of(job, problem)
    result = result_at(model, model.zero())
    assert not soak.check(job, True, problem, result._replace(status=Status.UNBOUNDED))
    assert soak.check(job, True, problem, result._replace(status=Status.STALLED))
    with pytest.raises(FalseClaim, match="no optimum"):
        soak.check(job, True, problem, result)


def test_the_span_of_the_rows_gives_the_same_optimum():
    x = np.random.default_rng(0).normal(size=(12, 100)) * np.logspace(-3, 6, 100)
    y = signs(np.arange(12) < 5)
    model = Model(x, Binary(LOSSES["logistic"], y, np.ones(12)), True)
    expected = optimum_of("logistic", x, y, 1.0).w
    assert exact.norm(model.optimum()[0, :-1] - expected) <= exact.ACCURACY * exact.norm(expected)


def test_the_hinge_must_return_its_zeros_exactly():
    def check(problem, w, b, dual, objective):
        plane, gap = jd.Hyperplane(f32([w]), f32(b)), 1e-5 * objective
        result = jd.Solution(plane, f32(dual), objective, gap, 1, Status.CONVERGED)
        soak.check("hinge", True, problem, result)

    surrounded = problem_of([[0], [1], [2]], [-1, 1, -1])
    check(surrounded, 0, -1, [0.5, 1, 0.5], 2)
    with pytest.raises(FalseClaim, match="w not 0"):
        check(surrounded, 1e-12, -1, [0.5, 1, 0.5], 2)
    apart = problem_of([[-1], [1], [3]], [-1, 1, 1])
    check(apart, 1, 0, [0.5, 0.5, 0], 0.5)
    with pytest.raises(FalseClaim, match="beyond the margin"):
        check(apart, 1, 0, [0.5, 0.5, 1e-12], 0.5)


@pytest.mark.parametrize(
    ("change", "claim"),
    [
        ({"verdict": Verdict.NOT_SEPARABLE, "lower": 0.0}, "class means that differ"),
        ({"verdict": Verdict.UNDECIDED}, "CONVERGED with UNDECIDED"),
        ({"plane": jd.Hyperplane([-2.0], 1.0), "lower": -np.inf}, "without a separating plane"),
        ({"lower": 0.500001}, "lower above"),
        ({"upper": 0.499999}, "upper below"),
        ({"upper": 0.501}, "open bounds"),
        ({"witness": [1, 0.5, 0]}, "sum to 1"),
        ({"plane": jd.Hyperplane([4.0], -2.0)}, "functional margin"),
    ],
)
def test_corrupted_bounds_are_caught(change, claim):
    problem, plane = problem_of([[0], [1], [1e8]], [-1, 1, 1]), jd.Hyperplane([2.0], -1.0)
    result = jd.MarginBounds(plane, 0.5, 0.5, [1, 1, 0], Verdict.SEPARABLE, 1, Status.CONVERGED)
    soak.check("max_margin", True, problem, result)
    with pytest.raises(FalseClaim, match=claim):
        soak.check("max_margin", True, problem, result._replace(**change))


@pytest.mark.parametrize(
    ("job", "x", "y", "C", "w", "b"),
    [
        ("hinge", [99, 101], [-1, 1], 1, 1, -100),
        ("hinge", [-1, 1], [-1, 1], 1e-10, 2e-10, 0),
        ("hinge", [0, 1, 2], [-1, 1, -1], 1e4, 0, -1),
        ("logistic", [-1, 1], [-1, 1], 1, 0.6748316, 0),
        ("logistic", [0, 0, 0, 0], [1, 1, 1, -1], 1e-3, 0, np.log(3)),
        ("squared_hinge", [-1, 1], [-1, 1], 1, 0.8, 0),
        ("squared_hinge", [-1e9, 1e9], [-1, 1], 1e4, 1e-9, 0),
        ("smooth_hinge", [-1, 1], [-1, 1], 1, 2 / 3, 0),
        ("exponential", [-1, 1], [-1, 1], np.e / 2, 1, 0),
    ],
)
def test_references_find_known_optima(job, x, y, C, w, b):
    found = optimum_of(job, f64(x)[:, None], y, C)
    np.testing.assert_allclose(found.w, [w], rtol=1e-6)
    np.testing.assert_allclose(found.b, b, atol=1e-6)


def test_references_agree_with_other_solvers():
    x, y = overlapping(80, 4)
    x, y = f64(x), signs(y)
    w, b, _ = optimum_of("hinge", x, y, 2.0)
    np.testing.assert_allclose(objective64((w, b), x, y, "hinge", 2.0), hinge_optimum(x, y, 2.0))
    expected = logistic_optimum(x, y, C=2.0)
    np.testing.assert_allclose(optimum_of("logistic", x, y, 2.0).w, expected[0], rtol=1e-6)
