"""The rows of the solver benchmark. Each measures jaxdisc and its peers, and returns a `Row`.

A row's `winner` is the `Setting` to time, or the `Peer` whose settings to search, or None for all.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCSR
from joblib import cpu_count

import jaxdisc as jd
from benchmarks.speed import data, ours, peers
from benchmarks.speed.contest import LONGEST, Contest, Run, fastest
from benchmarks.speed.problems import ACCURACY, Problems
from benchmarks.speed.worker import Setting, Worker
from benchmarks.timing import first_call, once

FIT_ACCURACY = 1e-3


class Call(NamedTuple):
    """The time and the outcome of one way to call jaxdisc."""

    seconds: float
    error: float
    statuses: str


class Row(NamedTuple):
    """Our calls and the peers' runs. `also` names a peer that gets a ratio too.

    `direct` is the first call of a fresh process, and None for a job that always compiles.
    `compiling` is the time of the first compiled call, and `warm` the best of the later ones.
    """

    job: str
    direct: Call | None
    compiling: float
    warm: Call
    runs: list
    notes: list
    also: peers.Peer | None = None


def _scored(problems, optimum, seconds, result):
    error = float(np.max(problems.objective(ours.planes(result)) / optimum - 1))
    return Call(seconds, error, ours.tally(result.status))


def _compare(job, loss, x, y, winner, *, sample=None, trials=None, **options):
    """Race `solve` against the peers.

    They choose their settings on the first `sample` problems, or take them from `trials`.
    """
    problems, arguments = Problems.pose(loss, x, y, **options), {"x": x, "y": y, **options}
    solve, mapped = functools.partial(ours.solve, loss), x.ndim == 3
    first = None if mapped else first_call(functools.partial(solve, **arguments))
    counted = functools.partial(solve, n_classes=int(y.max()) + 1) if loss == "softmax" else solve
    program = jax.jit(jax.vmap(solve) if mapped else counted)
    given = {"x": BCSR.from_scipy_sparse(x.copy())} if scipy.sparse.issparse(x) else {}
    on_device = jax.block_until_ready(jax.device_put(arguments | given))
    compiling, seconds, result = ours.first_and_warm(lambda: program(**on_device))
    optimum, gap = ours.optimum(problems, arguments)
    direct = first and _scored(problems, optimum, *first)
    warm = _scored(problems, optimum, seconds, result)
    field = [winner] if winner else peers.BY_LOSS[loss]
    with Worker(problems) as worker:
        contest = Contest(worker, problems, optimum, ACCURACY)
        if isinstance(winner, Setting):
            runs = [contest.resume(winner)]
        elif trials:
            runs = contest.final(trials, "on one class")
        elif sample and sample < contest.count:
            heat = Contest(worker, problems.first(sample), optimum, ACCURACY)
            runs = contest.final(heat.race(field), f"on {sample} problems")
        else:
            runs = contest.race_from_defaults(field) if loss == "hinge" else contest.race(field)
    notes = [f"Most steps: {np.max(result.steps)}.", f"The optimum is proved to {gap:.0e}."]
    if not all(call.error <= ACCURACY for call in (direct, warm) if call):
        notes.append(f"jaxdisc misses {ACCURACY:.0e}, so the accuracy is not equal.")
    job = f"{job}, {' × '.join(f'{size:,}' for size in x.shape[-2:])}, {loss.replace('_', ' ')}"
    return Row(job, direct, compiling, warm, runs, notes)


@functools.cache
def shirt(loss, folder, shrink, winner):
    x, classes = data.fashion(folder, 60_000 // shrink)
    return _compare("shirt against the rest", loss, x, classes == data.SHIRT, winner)


def ten_classes(folder, shrink, winner):
    x, classes = data.fashion(folder, 60_000 // shrink)
    y = classes == np.arange(10)[:, None]
    trials = None if isinstance(winner, Setting) else shirt("logistic", folder, shrink, winner).runs
    return _compare("ten classes against the rest", "logistic", x, y, winner, trials=trials)


def splits(loss, folder, shrink, winner):
    x, classes = data.pooled(folder, max(4096 // shrink, 256))
    y = data.splits(classes, max(511 // shrink, 2))
    return _compare(f"{len(y)} splits of the classes", loss, x, y, winner, sample=8 * cpu_count())


def folds(folder, shrink, winner):
    x, classes = data.pooled(folder, max(4096 // shrink, 256))
    train = np.arange(len(x)) % 5 != np.arange(5)[:, None]
    y, C = classes == data.SHIRT, np.logspace(-3, 1, 10)[:, None]
    return _compare("5 folds × 10 values of C", "logistic", x, y, winner, C=C, where=train)


def different_x(folder, shrink, winner):
    x, y = data.gaussian(max(1024 // shrink, 2), 512, 64)
    job = f"`vmap` over {len(x)} different x"
    return _compare(job, "logistic", x, y, winner, sample=32 * cpu_count())


def unscaled(loss, folder, shrink, winner):
    return _compare("unscaled", loss, *data.unscaled(max(4601 // shrink, 200)), winner)


def wide(loss, folder, shrink, winner):
    x, classes = data.relu_features(folder, 200, max(16_000 // shrink, 400))
    return _compare("wide ReLU features", loss, x, classes == data.SHIRT, winner)


def square(folder, shrink, winner):
    x, classes = data.relu_features(folder, 10_000 // shrink, 4096 // shrink)
    y = classes == data.SHIRT
    return _compare("ReLU features at C = 0.01", "logistic", x, y, winner, C=0.01)


def text(loss, C, folder, shrink, winner):
    x, classes = data.wordnet(shrink)
    y = classes == data.ARTIFACT
    return _compare(f"WordNet at C = {C:g}", loss, x, y, winner, C=C)


def text_classes(folder, shrink, winner):
    x, classes = data.wordnet(shrink)
    y = classes == np.arange(classes.max() + 1)[:, None]
    job = f"WordNet, {len(y)} classes against the rest"
    return _compare(job, "logistic", x, y, winner, sample=2 * cpu_count())


def softmax(n, folder, shrink, winner):
    return _compare("ten classes", "softmax", *data.fashion(folder, n // shrink), winner)


def text_softmax(folder, shrink, winner):
    return _compare("WordNet's classes", "softmax", *data.wordnet(shrink), winner)


def l1_shirt(folder, shrink, winner):
    x, classes = data.fashion(folder, 60_000 // shrink)
    return _compare("shirt at C = 0.1", "l1_logistic", x, classes == data.SHIRT, winner, C=0.1)


def l1_wide(C, folder, shrink, winner):
    x, classes = data.relu_features(folder, 2000 // shrink, 8192 // shrink)
    job = f"a path of {len(C)} values of C" if np.ndim(C) else f"ReLU features at C = {C}"
    return _compare(job, "l1_logistic", x, classes == data.SHIRT, winner, C=C)


def separability(folder, shrink, winner):
    """Here the error is the share of verdicts that contradict HiGHS."""
    x, y = data.random_labels(max(2048 // shrink, 2), 64, 31)
    decide, arguments = jax.jit(jax.vmap(jd.separability)), jax.device_put((x, y))
    compiling, seconds, result = ours.first_and_warm(lambda: decide(*arguments))

    def settings(*field):
        return [Setting(p, "float64", m, None) for p in field for m in p.modes(len(x), x[0].size)]

    field = [winner] if winner else [peers.HIGHS, peers.NNLS]
    times, verdicts, cap = {}, {}, 10 * LONGEST
    with Worker(Problems.pose(None, x, y)) as worker:
        for setting in field if isinstance(winner, Setting) else settings(*field):
            first, verdicts[setting.peer] = worker.run(setting, len(x), cap)
            times[setting] = worker.least_time(setting, len(x), cap, first)
        truth = verdicts.get(peers.HIGHS)
        if truth is None:
            _, truth = worker.run(settings(peers.HIGHS)[0], len(x), cap)

    def wrong(separable, overlapping):
        return float(np.mean(separable & (truth == 0) | overlapping & (truth == 1)))

    runs = [
        fastest([Run(s, t, wrong(v == 1, v == 0), True) for s, t in times.items() if s.peer == p])
        for p, v in verdicts.items()
    ]
    verdict = np.asarray(result.verdict)
    error = wrong(verdict == jd.Verdict.SEPARABLE, verdict == jd.Verdict.NOT_SEPARABLE)
    notes = [
        "The error is the share of verdicts that contradict HiGHS, which left "
        f"{np.isnan(truth).sum()} open. Ours: {ours.tally(verdict, jd.Verdict)}."
    ]
    job = f"`separability` of {len(x)} problems, 64 × 31"
    warm = Call(seconds, error, ours.tally(result.status))
    return Row(job, None, compiling, warm, runs, notes, peers.HIGHS)


def fit(folder, shrink, winner):
    """`fit` compiles itself, so it has no direct call."""
    x, classes = data.fashion(folder, 60_000 // shrink)
    problems = Problems.pose("logistic", x, classes == data.SHIRT)
    arguments = {"x": x, "y": classes == data.SHIRT}
    run = functools.partial(jd.fit, **jax.block_until_ready(jax.device_put(arguments)), C=1.0)
    compiling, seconds, result = ours.first_and_warm(run)
    optimum, _ = ours.optimum(problems, arguments)
    warm = _scored(problems, optimum, seconds, result)
    with Worker(problems) as worker:
        contest = Contest(worker, problems, optimum, FIT_ACCURACY)
        settled = isinstance(winner, Setting)
        runs = [contest.resume(winner)] if settled else contest.race(peers.BY_LOSS["logistic"])
    note = f"No rtol brings `fit` within {FIT_ACCURACY:.0e}."
    for rtol in 1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5:
        seconds, error, _ = _scored(problems, optimum, *once(functools.partial(run, rtol=rtol)))
        if error <= FIT_ACCURACY:
            note = (
                f"With rtol={rtol:g}, the loosest that reaches {FIT_ACCURACY:.0e}, `fit` takes "
                f"{seconds:.3g} s to an error of {error:.1e}: "
                f"{fastest(runs).seconds / seconds:.3g}× the fastest peer."
            )
            break
    job = f"`fit`, {len(x):,} × 784, logistic, to {FIT_ACCURACY:.0e}"
    return Row(job, None, compiling, warm, runs, [note], peers.LBFGS)


def _each_loss(name, row, losses=("logistic", "squared_hinge", "hinge")):
    return {f"{name}-{loss.replace('_', '-')}": functools.partial(row, loss) for loss in losses}


ROWS = {
    **_each_loss("shirt", shirt),
    "ten-classes": ten_classes,
    **_each_loss("splits", splits, ("logistic", "squared_hinge")),
    "folds": folds,
    "vmap": different_x,
    "separability": separability,
    "fit": fit,
    **_each_loss("unscaled", unscaled),
    **_each_loss("wide", wide),
    "square": square,
    **{f"text-{C}": functools.partial(text, "logistic", float(C)) for C in (1, 30)},
    "text-squared-hinge": functools.partial(text, "squared_hinge", 1.0),
    "text-hinge": functools.partial(text, "hinge", 1.0),
    "text-classes": text_classes,
    "softmax": functools.partial(softmax, 60_000),
    **{f"softmax-{n}": functools.partial(softmax, n) for n in (10_000, 30_000)},
    "text-softmax": text_softmax,
    "l1-shirt": l1_shirt,
    "l1-wide": functools.partial(l1_wide, 0.1),
    "l1-path": functools.partial(l1_wide, np.geomspace(0.005, 1, 20)),
}
