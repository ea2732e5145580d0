"""Solve seeded problems from hard families, and check every claim of every result.

A result is false if its gap, bounds, witness, verdict or w is not what it says. It is short if it
ended STALLED or MAX_STEPS, and unchecked if the reference solver could not certify itself.
A short ending is needless if the reference optimum meets the tolerance once w is
rounded to the result's dtype and b is refitted and rounded, or if C = inf is clearly unbounded.
A closed form is false if it differs from the exact one, and short if it is refused or NaN.
The exit status is 1 if any result is false, or if over 0.1% of a model's are needless.

A problem is named program-family-seed-index, and `problem_named` draws it again from that name.
"""

import argparse
import contextlib
import functools
import multiprocessing
import sys
import time
import warnings
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdisc as jd
from jaxdisc._runtime.sparse import Sparse

from oracles import exact
from oracles.claims import SHORT, FalseClaim
from oracles.closed_forms import Outcome, check_eraser, check_plane
from oracles.families import FAMILIES, Problem, draw
from oracles.hinge import check_solution
from oracles.l1 import check_l1
from oracles.margins import check_bounds
from oracles.regression import check_regression
from oracles.smooth import ALLOWANCE, TPU_ALLOWANCE, check_smooth
from oracles.unpenalised import check_unpenalised

SMOOTH = ("logistic", "squared_hinge", "smooth_hinge", "exponential")
#: The loss of each job at C = inf.
INF = {"inf": "logistic", "inf_squared": "squared", "inf_softmax": "softmax"}
#: The jobs with a smooth loss and no L1 penalty.
SMOOTH_MODELS = (*SMOOTH, "squared", "softmax", *INF)
#: The loss and the `l1_ratio` of each job that has one.
L1 = {
    "l1_logistic": ("logistic", 1.0),
    "l1_smooth_hinge": ("smooth_hinge", 1.0),
    "l1_exponential": ("exponential", 1.0),
    "l1_squared": ("squared", 1.0),
    "l1_softmax": ("softmax", 1.0),
    "net_logistic": ("logistic", 0.5),
    "net_squared_hinge": ("squared_hinge", 0.9),
    "net_softmax": ("softmax", 0.5),
}
#: The loss and the `l1_ratio` of each job with an offset, and whether it has penalty factors.
REGRESSION = {
    "offset_logistic": ("logistic", None, False),
    "offset_net": ("smooth_hinge", 0.5, False),
    "factor_logistic": ("logistic", None, True),
    "factor_squared_hinge": ("squared_hinge", None, True),
    "factor_smooth_hinge": ("smooth_hinge", None, True),
    "factor_net_hinge": ("smooth_hinge", 0.5, True),
    "factor_net": ("logistic", 0.8, True),
    "factor_squared": ("squared", 0.5, True),
}
CLOSED = "mean_difference", "fisher", "fisher_unshrunk", "fisher_shrunk", "eraser"
#: The jobs behind each column of the table.
GROUPS = {"smooth": SMOOTH, **{job: (job,) for job in ("hinge", "max_margin", "separability")}}
GROUPS |= {"l1": tuple(L1), "softmax": ("softmax",), "ridge": ("squared",), "C=inf": tuple(INF)}
GROUPS |= {"offsets and factors": tuple(REGRESSION), "closed forms": CLOSED}
JOBS = [job for jobs in GROUPS.values() for job in jobs]
#: Names that `--jobs` takes for several jobs.
SHORTHANDS = {"smooth": SMOOTH_MODELS, "unpenalised": tuple(INF), "l1": tuple(L1)}
SHORTHANDS |= {"regression": tuple(REGRESSION)}
SHORTHANDS |= {"closed": CLOSED, "solvers": [job for job in JOBS if job not in CLOSED]}
#: The greatest share of a model's problems that may end short needlessly.
MOST_NEEDLESS = 1e-3
# Problems in one call. Few, since all wait for the slowest.
BATCH = 8
# Short problems that `--save` keeps from each program and family.
SHORT_SAVED = 2
# Needless endings that the report names for each job.
NEEDLESS_NAMED = 5


class Program(NamedTuple):
    """One compiled call. `share` is its relative number of problems, and `lanes` a call's."""

    job: str
    n: int
    d: int
    share: float = 1
    fit_intercept: bool = True
    shared_x: bool = False
    sparse: bool = False
    lanes: int = BATCH

    @property
    def shape(self):
        return f"{self.n}x{self.d}"

    @property
    def name(self):
        tags = [self.job, self.shape] + ["origin"] * (not self.fit_intercept)
        return ".".join(tags + ["shared"] * self.shared_x + ["sparse"] * self.sparse)


PROGRAMS = [
    Program("logistic", 200, 10, 4),
    Program("logistic", 16, 40, 3),
    Program("logistic", 80, 12, 3, shared_x=True),
    Program("squared_hinge", 100, 8, 4),
    Program("squared_hinge", 12, 30, 3, fit_intercept=False),
    Program("smooth_hinge", 60, 5, 4),
    Program("smooth_hinge", 20, 24, 3),
    Program("exponential", 50, 6, 3, fit_intercept=False),
    Program("exponential", 14, 32, 3),
    Program("hinge", 12, 2, 6),
    Program("hinge", 120, 10, 6),
    Program("hinge", 40, 6, 4, fit_intercept=False),
    Program("hinge", 24, 60, 5),
    Program("hinge", 1200, 12, 1),
    Program("hinge", 8000, 24, 0.05, lanes=2),
    Program("hinge", 100, 2000, 0.02, lanes=2),
    Program("hinge", 64, 16, 3, shared_x=True),
    Program("max_margin", 100, 14, 5),
    Program("max_margin", 30, 8, 3, fit_intercept=False),
    Program("max_margin", 24, 60, 4),
    Program("max_margin", 1200, 12, 1),
    Program("max_margin", 6000, 10, 0.5),
    Program("separability", 90, 9, 5),
    Program("separability", 20, 36, 3),
    Program("separability", 5000, 16, 0.5, fit_intercept=False),
    Program("l1_logistic", 120, 10, 2),
    Program("l1_logistic", 16, 40, 2),
    Program("l1_logistic", 12000, 40, 0.03, lanes=2),
    Program("l1_logistic", 120, 1500, 0.02, lanes=2),
    Program("l1_smooth_hinge", 60, 5, 1),
    Program("l1_exponential", 50, 6, 1, fit_intercept=False),
    Program("l1_squared", 60, 8, 1),
    Program("l1_softmax", 60, 5, 1),
    Program("net_logistic", 80, 12, 2, shared_x=True),
    Program("net_squared_hinge", 20, 30, 1, fit_intercept=False),
    Program("net_softmax", 20, 24, 1),
    Program("softmax", 80, 6, 2),
    Program("softmax", 16, 24, 1, fit_intercept=False),
    Program("squared", 60, 8, 1, shared_x=True),
    Program("squared", 16, 40, 1),
    Program("inf", 200, 5, 1),
    Program("logistic", 150, 10, 1, sparse=True),
    Program("logistic", 20, 40, 0.5, sparse=True),
    Program("hinge", 20, 40, 0.25, sparse=True),
    Program("separability", 20, 40, 0.25, sparse=True),
    Program("logistic", 12, 200, 1),
    Program("squared_hinge", 12, 200, 1),
    Program("softmax", 12, 100, 1),
    Program("logistic", 20000, 40, 0.03, lanes=2),
    Program("squared_hinge", 20000, 40, 0.03, lanes=2),
    Program("softmax", 4000, 30, 0.03, lanes=2),
    Program("logistic", 150, 3000, 0.03, lanes=2),
    Program("logistic", 1500, 60, 0.25, shared_x=True),
    Program("inf_softmax", 200, 4, 0.5),
    Program("inf_squared", 60, 6, 0.5),
    Program("inf", 150, 6, 0.5, sparse=True),
    *(Program(job, 100, 8, 0.5) for job in REGRESSION),
    Program("factor_logistic", 24, 60, 0.5),
    Program("factor_net", 24, 60, 0.5),
    Program("factor_logistic", 150, 10, 0.25, sparse=True),
    Program("offset_logistic", 20000, 40, 0.03, lanes=2),
    *(Program(job, n, d, 0.5) for job in CLOSED for n, d in [(60, 8), (14, 32)]),
]


class Record(NamedTuple):
    """How one problem ended. `false` and `unchecked` hold a reason, or are empty."""

    name: str
    job: str
    family: str
    steps: int
    short: bool
    needless: bool
    separable: bool
    false: str
    unchecked: str


#: The fields of a `Record` that are counted.
KINDS = "false", "unchecked", "short", "needless"


def count(records, kind):
    return sum(bool(getattr(record, kind)) for record in records)


def labels_of(job, problem):
    """Return the job's labels. A softmax parts the positive rows into two classes."""
    if "softmax" not in job:
        return problem.y
    # The cut of a plane would leave few problems with an optimum at C = inf.
    x = problem.x
    third = np.arange(len(x)) % 2 == 0 if job in INF else x[:, 0] > x[:, 1]
    return (problem.y > 0).astype(np.int32) * (1 + third.astype(np.int32))


def as_sparse(x):
    """Return x as the solvers hold a sparse matrix. SciPy's or JAX's would be made dense."""
    n, d = x.shape
    rows, columns = np.divmod(np.arange(n * d, dtype=np.int32), np.int32(d))
    return Sparse(x.ravel(), rows, columns, d * np.arange(n + 1, dtype=np.int32), d)


def shrinkage_of(job, problem):
    """Return a closed form's shrinkage, or None if it has none. That of C runs from 1e-10 to 1."""
    shrunk = problem.C / (1 + problem.C)
    return {"fisher": "auto", "fisher_unshrunk": 0.0, "fisher_shrunk": shrunk}.get(job)


def concepts_of(problem):
    return jnp.stack([problem.y > 0, np.arange(len(problem.y)) % 3 == 0])


def closed_form(job, problem):
    """Return a closed form as a solver's result, with NaN and `STALLED` if it is refused."""

    def run(x):
        if job == "eraser":
            return jd.eraser(x, concepts_of(problem), where=problem.where)
        options = {"sample_weight": problem.weight, "where": problem.where}
        if job == "mean_difference":
            return jd.mean_difference(x, problem.y, **options)
        return jd.fisher(x, problem.y, shrinkage=shrinkage_of(job, problem), **options)

    try:
        value = run(problem.x)
    except ValueError as error:
        if "lost in float" not in str(error):
            raise
        value = jax.tree.map(lambda a: np.nan * a, run(np.zeros_like(problem.x)))
    return Outcome(value, jnp.where(jnp.isnan(value[0][0]), int(jd.Status.STALLED), 0))


def regression_terms(job, x):
    """Return a job's offset and penalty factors. The first and the last feature are unpenalised."""
    n, d = x.shape
    factor = np.r_[0, np.resize([1, 0.01, 30], d - 2), 0] if REGRESSION[job][2] else None
    return np.float32(1 + 2 * np.sin(np.arange(n))), factor


def call(job, fit_intercept, problem, sparse=False):
    """Run a job on a problem, or on a batch that shares x."""
    if job in CLOSED:
        return closed_form(job, problem)
    x, y, where, weight, C = problem
    x = as_sparse(x) if sparse else x
    options = {"where": where, "fit_intercept": fit_intercept}
    if job in REGRESSION:
        (loss, ratio, _), (offset, factor) = REGRESSION[job], regression_terms(job, x)
        options |= {"l1_ratio": ratio, "offset": offset, "penalty_factor": factor}
        return jd.solve(x, y, loss=loss, C=C, sample_weight=weight, **options)
    if job in L1 or job in INF or job in ("softmax", "squared"):
        loss, ratio = L1.get(job, (INF.get(job, job), None))
        options |= {"C": np.inf if job in INF else C, "l1_ratio": ratio, "sample_weight": weight}
        if loss == "softmax":
            return jd.solve_softmax(x, labels_of(job, problem), n_classes=3, **options)
        return jd.solve(x, y, loss=getattr(jd.losses, loss), **options)
    if job in exact.LOSSES:
        return jd.solve(x, y, loss=getattr(jd.losses, job), C=C, sample_weight=weight, **options)
    return getattr(jd, job)(x, y, **options)


def check(job, fit_intercept, problem, result, tpu=False):
    """Raise `FalseClaim` or `exact.Uncertified`, or say whether it ended short needlessly."""
    x, y, allowance = problem.x, labels_of(job, problem), TPU_ALLOWANCE if tpu else ALLOWANCE
    weight = np.where(problem.where, problem.weight, 0).astype(float)
    cost = float(problem.C) * weight
    if job == "eraser":
        needless = check_eraser(x, np.asarray(concepts_of(problem)), problem.where, result.value)
    elif job in CLOSED:
        needless = check_plane(x, y, weight, shrinkage_of(job, problem), result.value)
    elif job in REGRESSION:
        terms = *regression_terms(job, x), *REGRESSION[job][:2]
        needless = check_regression(x, y, cost, *terms, result, allowance)
    elif job in INF:
        needless = check_unpenalised(x, y, weight, result, INF[job], allowance)
    elif job in SMOOTH_MODELS:
        needless = check_smooth(x, y, cost, job, fit_intercept, result, allowance)
    elif job in L1:
        needless = check_l1(x, y, cost, *L1[job], fit_intercept, result, allowance)
    elif job == "hinge":
        needless = check_solution(problem, result, job, fit_intercept, allowance)
    else:
        needless = check_bounds(problem, result, job == "max_margin", fit_intercept, allowance)
    # Float32 arithmetic may stall where float32 could hold the answer.
    return bool(needless) and not tpu


@functools.cache
def compiled(program):
    one = functools.partial(call, program.job, program.fit_intercept, sparse=program.sparse)
    return jax.jit(one if program.shared_x else jax.vmap(one))


def batch_of(program, family, seed, number, dtype, direct=False):
    """Return the problems of one call, which no filter or count of problems changes."""
    words = [zlib.crc32(word.encode()) for word in (program.name, family)]
    rng = np.random.default_rng([seed, number, *words])
    unrounded = direct and family == "raw"
    one = functools.partial(draw, rng, family, program.n, program.d, dtype, unrounded=unrounded)
    if program.shared_x:
        return one(program.lanes)
    return Problem(*map(np.stack, zip(*(one() for _ in range(program.lanes)), strict=True)))


def lane_of(batch, lane):
    x = batch.x if batch.x.ndim == 2 else batch.x[lane]
    return Problem(x, *(field[lane] for field in batch[1:]))


def problem_named(name, dtype=np.float32, direct=False):
    """Return the program and the problem of a name that the soak printed or saved."""
    program_name, family, seed, index = name.split("-")
    (program,) = (program for program in PROGRAMS if program.name == program_name)
    number, lane = divmod(int(index), program.lanes)
    return program, lane_of(batch_of(program, family, int(seed), number, dtype, direct), lane)


def judge(name, program, family, problem, result, tpu):
    false, unchecked, needless = "", "", False
    try:
        needless = check(program.job, program.fit_intercept, problem, result, tpu)
        # The docs state that the hinges and the margins may end short where there is no Hessian.
        needless &= not (program.sparse and program.d > program.n and program.job not in SMOOTH)
    except FalseClaim as error:
        false = str(error)
    except exact.Uncertified as error:
        unchecked = str(error)
    separable = int(getattr(result, "verdict", jd.Verdict.UNDECIDED)) == jd.Verdict.SEPARABLE
    steps, short = int(result.steps), int(result.status) in SHORT
    return Record(name, program.job, family, steps, short, needless, separable, false, unchecked)


def save(folder, record, program, problem):
    folder.mkdir(parents=True, exist_ok=True)
    kinds = "false", "unchecked", "needless", "short"
    kind = next(kind for kind in kinds if getattr(record, kind))
    np.savez(
        folder / f"{kind}-{record.name}.npz",
        **problem._asdict(),
        job=program.job,
        fit_intercept=program.fit_intercept,
        reason=record.false or record.unchecked or kind,
    )


def solved_directly(program, batch):
    """Return the results of direct calls, which NumPy runs."""
    one = functools.partial(call, program.job, program.fit_intercept, sparse=program.sparse)
    with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
        if program.shared_x:
            return one(batch)
        results = [one(lane_of(batch, lane)) for lane in range(program.lanes)]
    return jax.tree.map(lambda *each: np.stack(each), *results)


def run_family(program, family, batches, seed, dtype, folder, direct, tpu):
    records, short = [], 0
    for number in range(batches):
        batch = batch_of(program, family, seed, number, dtype, direct)
        results = solved_directly(program, batch) if direct else compiled(program)(batch)
        results = jax.device_get(results)
        for lane in range(program.lanes):
            name = f"{program.name}-{family}-{seed}-{number * program.lanes + lane}"
            problem = lane_of(batch, lane)
            result = jax.tree.map(lambda field, lane=lane: field[lane], results)
            record = judge(name, program, family, problem, result, tpu)
            short += record.short
            sample = record.short and short <= SHORT_SAVED
            if folder and (record.false or record.unchecked or record.needless or sample):
                save(folder, record, program, problem)
            records.append(record)
    return records


def run(
    program, batches, families=FAMILIES, seed=0, x64=False, folder=None, direct=False, tpu=False
):
    """Solve and check `batches` calls from each family. Return a `Record` of each problem."""
    records, start = [], time.perf_counter()
    with jax.enable_x64(x64), jd.plan_for("tpu") if tpu else contextlib.nullcontext():
        for family in families:
            dtype = np.float64 if x64 else np.float32
            records += run_family(program, family, batches, seed, dtype, folder, direct, tpu)
    counts = ", ".join(f"{count(records, kind)} {kind}" for kind in KINDS)
    counts = f"{len(records)} problems, {counts}"
    names = (r.name.split("-", 1)[1] for r in records if r.false or r.needless)
    counts += "".join(f", {name}" for name in list(names)[:NEEDLESS_NAMED])
    print(f"{program.name}: {counts}, {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return records


def table_row(label, records):
    def mean(values, form):
        return format(np.mean(values), form) if values else "–"

    groups = [[r for r in records if r.job in jobs] for jobs in GROUPS.values()]
    separable = [r for r in records if r.job == "max_margin" and r.separable]
    return [
        label,
        str(len(records)),
        *(str(count(records, kind)) for kind in ("false", "unchecked", "needless")),
        *(mean([r.short for r in group], ".1%") for group in [*groups, separable]),
        " / ".join(mean([r.steps for r in group], ".0f") for group in groups),
    ]


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def by_model(records):
    groups = {name: [r for r in records if r.job in jobs] for name, jobs in GROUPS.items()}
    return {name: group for name, group in groups.items() if group}


def report_models(records):
    """Print the counts of each model, and name its first needless endings."""
    rows = [
        [name, str(len(group)), *(str(count(group, kind)) for kind in KINDS)]
        for name, group in (by_model(records) | {"all": records}).items()
    ]
    print_table(["Model", "Problems", *map(str.capitalize, KINDS)], rows)
    for name, group in by_model(records).items():
        if names := [f"`{r.name}`" for r in group if r.needless]:
            print(f"- {len(names)} × {name}, needless: {', '.join(names[:NEEDLESS_NAMED])}")


def report(records, families):
    """Print the tables, then each kind of false claim with one problem that shows it."""
    header = ["Family", "Problems", "False", "Unchecked", "Needless"]
    header += [f"Short: {name}" for name in GROUPS]
    header += ["Short: max_margin, if separable", "Mean steps, in that order"]
    rows = [table_row(family, [r for r in records if r.family == family]) for family in families]
    print_table(header, [*rows, table_row("all", records)])
    report_models(records)

    faults = [r for r in records if r.false or r.unchecked]
    kinds = [(r.job, r.false.split(":")[0] or "unchecked") for r in faults]
    for kind, number in Counter(kinds).most_common():
        first = faults[kinds.index(kind)]
        print(f"- {number} × {', '.join(kind)}. `{first.name}`: {first.false or first.unchecked}")


def fails(records):
    shares = (count(group, "needless") / len(group) for group in by_model(records).values())
    return count(records, "false") > 0 or max(shares) > MOST_NEEDLESS


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = list(dict.fromkeys(program.shape for program in PROGRAMS))
    parser.add_argument("--problems", type=int, default=100_000, help="rounded up to whole calls")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, *SHORTHANDS], default=JOBS)
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--x64", action="store_true", help="solve in float64")
    parser.add_argument("--direct", action="store_true", help="call directly, not under vmap")
    parser.add_argument("--tpu", action="store_true", help="compile a TPU's plan, for the CPU")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write faults as .npz files")
    parser.add_argument("--workers", type=int, default=1, help="processes to share the programs")
    options = parser.parse_args(arguments)
    jobs = {job for name in options.jobs for job in SHORTHANDS.get(name, [name])}
    programs = [p for p in PROGRAMS if p.job in jobs and p.shape in options.shapes]
    if not programs:
        parser.error("no program has one of those jobs and one of those shapes")
    if options.problems < 1 or options.workers < 1 or options.seed < 0:
        parser.error("--problems and --workers must be positive, and --seed not negative")
    if options.tpu and (options.direct or options.x64):
        parser.error("--tpu is compiled and in float32, so it takes neither --direct nor --x64")

    families = list(dict.fromkeys(options.families))
    unit = options.problems / (sum(p.share for p in programs) * len(families))
    batches = [int(np.ceil(unit * program.share / program.lanes)) for program in programs]
    work = functools.partial(
        run,
        families=families,
        seed=options.seed,
        x64=options.x64,
        folder=options.save,
        direct=options.direct,
        tpu=options.tpu,
    )
    if options.workers == 1:
        parts = list(map(work, programs, batches))
    else:
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
            parts = list(pool.map(work, programs, batches))
    records = [record for part in parts for record in part]
    report(records, families)
    return int(fails(records))


if __name__ == "__main__":
    sys.exit(main())
