"""Solve seeded problems from hard families, and check every claim of every result.

A result is false if its gap, bounds, witness, verdict or w is not what it says. It is short if it
ended STALLED or MAX_STEPS, and unchecked if the reference solver could not certify itself.
The exit status is 1 if any is false.

A problem is named program-family-seed-index, and `problem_named` draws it again from that name.
"""

import argparse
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

import exact
import jax
import numpy as np
from soak_checks import SHORT, FalseClaim, check_bounds, check_solution
from soak_families import FAMILIES, Problem, draw
from soak_l1 import check_l1
from soak_softmax import check_softmax
from soak_unpenalised import check_unpenalised

import jaxdisc as jd
from jaxdisc._runtime.sparse import Sparse

SMOOTH = ("logistic", "squared_hinge", "smooth_hinge", "exponential")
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
#: The jobs behind each column of the table.
GROUPS = {"smooth": SMOOTH, **{job: (job,) for job in ("hinge", "max_margin", "separability")}}
GROUPS |= {"l1": tuple(L1), "softmax": ("softmax",), "ridge": ("squared",), "C=inf": ("inf",)}
JOBS = [job for jobs in GROUPS.values() for job in jobs]
# Problems in one call. Few, since all wait for the slowest.
BATCH = 8
# Short problems that `--save` keeps from each program and family.
SHORT_SAVED = 2


class Program(NamedTuple):
    """One compiled call. `share` is its relative number of problems."""

    job: str
    n: int
    d: int
    share: float = 1
    fit_intercept: bool = True
    shared_x: bool = False
    sparse: bool = False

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
]


class Record(NamedTuple):
    """How one problem ended. `false` and `unchecked` hold a reason, or are empty."""

    name: str
    job: str
    family: str
    steps: int
    short: bool
    separable: bool
    false: str
    unchecked: str


def three_classes(problem):
    """Return labels that part the positive rows by their first two features."""
    return (problem.y > 0) * (1 + (problem.x[:, 0] > problem.x[:, 1]))


def as_sparse(x):
    """Return x as the solvers hold a sparse matrix. SciPy's or JAX's would be made dense."""
    n, d = x.shape
    rows, columns = np.divmod(np.arange(n * d, dtype=np.int32), np.int32(d))
    return Sparse(x.ravel(), rows, columns, d * np.arange(n + 1, dtype=np.int32), d)


def call(job, fit_intercept, problem, sparse=False):
    """Run a job on a problem, or on a batch that shares x."""
    x, y, where, weight, C = problem
    x = as_sparse(x) if sparse else x
    options = {"where": where, "fit_intercept": fit_intercept}
    if job == "inf":
        return jd.solve(x, y, C=np.inf, sample_weight=weight, **options)
    if job in L1 or job in ("softmax", "squared"):
        loss, ratio = L1.get(job, (job, None))
        options |= {"C": C, "l1_ratio": ratio, "sample_weight": weight}
        if loss == "softmax":
            return jd.solve_softmax(x, three_classes(problem), n_classes=3, **options)
        return jd.solve(x, y, loss=getattr(jd.losses, loss), **options)
    if job in exact.LOSSES:
        return jd.solve(x, y, loss=getattr(jd.losses, job), C=C, sample_weight=weight, **options)
    return getattr(jd, job)(x, y, **options)


def check(job, fit_intercept, problem, result):
    """Raise `FalseClaim` or `exact.Uncertified` unless all that the result says is true."""
    y = three_classes(problem) if "softmax" in job else problem.y
    cost = np.where(problem.where, problem.C * problem.weight, 0)
    if job in L1 or job == "squared":
        check_l1(problem.x, y, cost, *L1.get(job, (job, 0.0)), fit_intercept, result)
    elif job == "softmax":
        check_softmax(problem.x, y, cost, fit_intercept, result)
    elif job == "inf":
        check_unpenalised(problem.x, y, np.where(problem.where, problem.weight, 0), result)
    elif job in exact.LOSSES:
        check_solution(problem, result, job, fit_intercept)
    else:
        check_bounds(problem, result, job == "max_margin", fit_intercept)


@functools.cache
def compiled(program):
    one = functools.partial(call, program.job, program.fit_intercept, sparse=program.sparse)
    return jax.jit(one if program.shared_x else jax.vmap(one))


def batch_of(program, family, seed, number, dtype):
    """Return the problems of one call, which no filter or count of problems changes."""
    words = [zlib.crc32(word.encode()) for word in (program.name, family)]
    rng = np.random.default_rng([seed, number, *words])
    if program.shared_x:
        return draw(rng, family, program.n, program.d, dtype, BATCH)
    problems = [draw(rng, family, program.n, program.d, dtype) for _ in range(BATCH)]
    return Problem(*map(np.stack, zip(*problems, strict=True)))


def lane_of(batch, lane):
    x = batch.x if batch.x.ndim == 2 else batch.x[lane]
    return Problem(x, *(field[lane] for field in batch[1:]))


def problem_named(name, dtype=np.float32):
    """Return the program and the problem of a name that the soak printed or saved."""
    program_name, family, seed, index = name.split("-")
    (program,) = (program for program in PROGRAMS if program.name == program_name)
    number, lane = divmod(int(index), BATCH)
    return program, lane_of(batch_of(program, family, int(seed), number, dtype), lane)


def judge(name, program, family, problem, result):
    false = unchecked = ""
    try:
        check(program.job, program.fit_intercept, problem, result)
    except FalseClaim as error:
        false = str(error)
    except exact.Uncertified as error:
        unchecked = str(error)
    separable = int(getattr(result, "verdict", jd.Verdict.UNDECIDED)) == jd.Verdict.SEPARABLE
    steps, short = int(result.steps), int(result.status) in SHORT
    return Record(name, program.job, family, steps, short, separable, false, unchecked)


def save(folder, record, program, problem):
    folder.mkdir(parents=True, exist_ok=True)
    kind = "false" if record.false else "unchecked" if record.unchecked else "short"
    np.savez(
        folder / f"{kind}-{record.name}.npz",
        **problem._asdict(),
        job=program.job,
        fit_intercept=program.fit_intercept,
        reason=record.false or record.unchecked or "short",
    )


def solved_directly(program, batch):
    """Return the results of direct calls, which NumPy runs."""
    one = functools.partial(call, program.job, program.fit_intercept, sparse=program.sparse)
    with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
        if program.shared_x:
            return one(batch)
        results = [one(lane_of(batch, lane)) for lane in range(BATCH)]
    return jax.tree.map(lambda *each: np.stack(each), *results)


def run_family(program, family, batches, seed, dtype, folder, direct):
    records, short = [], 0
    for number in range(batches):
        batch = batch_of(program, family, seed, number, dtype)
        results = solved_directly(program, batch) if direct else compiled(program)(batch)
        results = jax.device_get(results)
        for lane in range(BATCH):
            name = f"{program.name}-{family}-{seed}-{number * BATCH + lane}"
            problem = lane_of(batch, lane)
            result = jax.tree.map(lambda field, lane=lane: field[lane], results)
            record = judge(name, program, family, problem, result)
            short += record.short
            sample = record.short and short <= SHORT_SAVED
            if folder and (record.false or record.unchecked or sample):
                save(folder, record, program, problem)
            records.append(record)
    return records


def run(program, batches, families=FAMILIES, seed=0, x64=False, folder=None, direct=False):
    """Solve and check `batches` calls from each family. Return a `Record` of each problem."""
    records, start = [], time.perf_counter()
    with jax.enable_x64(x64):
        for family in families:
            dtype = np.float64 if x64 else np.float32
            records += run_family(program, family, batches, seed, dtype, folder, direct)
    false, short = sum(bool(r.false) for r in records), sum(r.short for r in records)
    counts = f"{len(records)} problems, {false} false, {short} short"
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
        str(sum(bool(r.false) for r in records)),
        str(sum(bool(r.unchecked) for r in records)),
        *(mean([r.short for r in group], ".1%") for group in [*groups, separable]),
        " / ".join(mean([r.steps for r in group], ".0f") for group in groups),
    ]


def report(records, families):
    """Print the table, then each kind of false claim with one problem that shows it."""
    header = ["Family", "Problems", "False", "Unchecked", *(f"Short: {name}" for name in GROUPS)]
    header += ["Short: max_margin, if separable", "Mean steps, in that order"]
    rows = [table_row(family, [r for r in records if r.family == family]) for family in families]
    for row in [header, ["---"] * len(header), *rows, table_row("all", records)]:
        print("| " + " | ".join(row) + " |")

    faults = [r for r in records if r.false or r.unchecked]
    kinds = [(r.job, r.false.split(":")[0] or "unchecked") for r in faults]
    print()
    for kind, count in Counter(kinds).most_common():
        first = faults[kinds.index(kind)]
        print(f"- {count} × {', '.join(kind)}. `{first.name}`: {first.false or first.unchecked}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = list(dict.fromkeys(program.shape for program in PROGRAMS))
    parser.add_argument("--problems", type=int, default=100_000, help="rounded up to whole calls")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--x64", action="store_true", help="solve in float64")
    parser.add_argument("--direct", action="store_true", help="call directly, not under vmap")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write faults as .npz files")
    parser.add_argument("--workers", type=int, default=1, help="processes to share the programs")
    options = parser.parse_args(arguments)
    programs = [p for p in PROGRAMS if p.job in options.jobs and p.shape in options.shapes]
    if not programs:
        parser.error("no program has one of those jobs and one of those shapes")
    if options.problems < 1 or options.workers < 1 or options.seed < 0:
        parser.error("--problems and --workers must be positive, and --seed not negative")

    families = list(dict.fromkeys(options.families))
    unit = options.problems / (sum(p.share for p in programs) * len(families) * BATCH)
    batches = [int(np.ceil(unit * program.share)) for program in programs]
    work = functools.partial(
        run,
        families=families,
        seed=options.seed,
        x64=options.x64,
        folder=options.save,
        direct=options.direct,
    )
    if options.workers == 1:
        parts = list(map(work, programs, batches))
    else:
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
            parts = list(pool.map(work, programs, batches))
    records = [record for part in parts for record in part]
    report(records, families)
    return int(any(record.false for record in records))


if __name__ == "__main__":
    sys.exit(main())
