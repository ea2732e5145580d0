"""Find each peer's fastest setting that comes close enough to the optimum."""

import math
from typing import NamedTuple

import numpy as np

from benchmarks.speed.worker import Setting

# A peer within this factor of the best time gets its other settings tried.
CLOSE = 1.3
# Seconds that a run always gets, since a new worker costs more than waiting.
GRACE = 2
# Seconds that any run may take, for each problem of a small batch.
LONGEST = 60
# Seconds after which a search for a tolerance ends, where the default runs are the fallback.
PATIENCE = 2


class Run(NamedTuple):
    """A timed run. `error` is the worst problem's, and None if the run was killed."""

    setting: Setting
    seconds: float
    error: float | None
    qualifies: bool = False
    note: str = ""


def fastest(runs):
    """Return the fastest qualifying run, or else the fastest default run, or else None."""
    defaults = [run for run in runs if run.setting.tol is None and run.error is not None]
    pool = [run for run in runs if run.qualifies] or defaults
    return min(pool, key=lambda run: run.seconds, default=None)


class Contest:
    """Peers racing on `problems`, the first of those that `worker` holds."""

    def __init__(self, worker, problems, optimum, accuracy):
        self.worker, self.problems, self.accuracy = worker, problems, accuracy
        self.count, self.best = len(problems.C), math.inf
        self.optimum = optimum[: self.count]

    @property
    def reach(self):
        """The seconds beyond which a peer is out. Short runs get slack, as overheads sway them."""
        return self.best + min(self.best, 0.3)

    def modes(self, peer):
        return peer.modes(self.count, math.prod(self.problems.x.shape[-2:]))

    def run(self, setting, cap=None):
        cap = cap or max(GRACE, min(CLOSE * self.best, LONGEST * min(self.count, 3)))
        outcome = self.worker.run(setting, self.count, cap)
        if outcome is None:
            return Run(setting, cap, None, note=f"stopped at {cap:.3g} s")
        seconds, planes = outcome
        error = float(np.max(self.problems.objective(planes) / self.optimum - 1))
        # A contender is repeated as jaxdisc is. A default run contends until a peer qualifies.
        contends = error <= self.accuracy or (setting.tol is None and self.best == math.inf)
        if contends and seconds < max(2 * self.best, 0.2):
            seconds = self.worker.least_time(setting, self.count, cap, seconds)
        if error <= self.accuracy:
            self.best = min(self.best, seconds)
        return Run(setting, seconds, error, error <= self.accuracy)

    def climb(self, setting, cap=None, factor=10):
        """Tighten the tolerance until a run qualifies, is too slow, or gets no better."""
        runs = []
        while True:
            run = self.run(setting, cap)
            if run.qualifies:
                if runs and factor == 10 and runs[-1].seconds < self.best:
                    between = self.run(setting._replace(tol=3 * setting.tol), cap)
                    return fastest([run, between])
                return run
            if run.error is None or run.seconds > self.reach:
                note = f"slower than {run.seconds:.3g} s, not yet at {self.accuracy:.0e}"
                return run._replace(note=note)
            runs.append(run)
            flat = len(runs) > 2 and not run.error < 0.9 * runs[-3].error
            # Loose tolerances may all end at the first check, which is no plateau.
            if setting.tol < 1e-9 or (flat and (setting.tol < 1e-5 or run.error < 1e-2)):
                return run._replace(note=f"gets no closer than {run.error:.1e}")
            setting = setting._replace(tol=setting.tol / factor)

    def tune(self, peer, cap=None):
        """Return a peer's best run over tolerances, precisions and ways to use the cores."""
        mode, *other_modes = self.modes(peer)
        runs = []
        for dtype in peer.dtypes:
            runs.append(run := self.climb(Setting(peer, dtype, mode, peer.loosest), cap))
            # Too slow in float32 is too slow in float64, unless rounding was what held it up.
            if run.seconds > self.reach and run.setting.tol > 2e-5:
                break
        best = fastest(runs) or runs[-1]
        if best.qualifies and best.seconds < max(CLOSE * self.best, self.reach):
            best = fastest([best, *(self.run(best.setting._replace(mode=m)) for m in other_modes)])
        return best

    def default(self, peer, cap=None):
        return self.run(Setting(peer, peer.dtypes[0], self.modes(peer)[0], None), cap)

    def resume(self, setting):
        """Run the setting of an earlier search, tightening its tolerance if it falls short."""
        return self.climb(setting, factor=3) if setting.tol else self.run(setting)

    def race(self, peers):
        """Return a run for each peer: its best, or its default if no tolerance is enough."""
        runs = []
        for peer in peers:
            run = self.tune(peer)
            if not run.qualifies and run.error is not None and run.seconds < self.best:
                run = self.default(peer)._replace(note=run.note)
            runs.append(run)
        return runs

    def race_from_defaults(self, peers):
        """As `race`, where peers seldom qualify: each default run is always taken to its end."""
        runs = []
        for peer in peers:
            run = self.default(peer, LONGEST)
            if run.qualifies or run.seconds < PATIENCE:
                tuned = self.tune(peer, max(PATIENCE, 2 * run.seconds))
                run = fastest([run, tuned]) or run
                run = run if run.qualifies else run._replace(note=f"tighter: {tuned.note}")
            runs.append(run)
        return runs

    def final(self, trials, where):
        """Run the leaders of `trials`, a race on some of these problems, from their settings."""
        ranked = sorted(trials, key=lambda run: (not run.qualifies, run.seconds))
        runs = []
        for trial in ranked:
            setting, modes = trial.setting, self.modes(trial.setting.peer)
            close = len(runs) < 2 and trial.seconds < CLOSE * ranked[0].seconds
            if trial.qualifies and (close or self.best == math.inf):
                setting = setting if setting.mode in modes else setting._replace(mode=modes[0])
                runs.append(self.resume(setting))
            elif not runs:
                runs.append(self.default(setting.peer))
            else:
                note = "; ".join(filter(None, [f"only {where}", trial.note]))
                # With a tolerance of 0 it can't pass for a default run on all the problems.
                setting = setting._replace(tol=setting.tol or 0)
                runs.append(trial._replace(setting=setting, qualifies=False, note=note))
        return runs
