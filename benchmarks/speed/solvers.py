"""The solvers against cyanure, adelie, scikit-learn, LIBLINEAR, Snap ML, skglm and SciPy.

A first call is direct, on NumPy arrays, in a fresh process after its imports. A warm call is under
`jax.jit`. An error is the worst problem's float64 objective over the optimum, less 1. jaxdisc runs
with default arguments. Each peer gets every core and the loosest tolerance that brings it within
1e-4. A ratio is the time of the fastest such peer, or with none of the fastest default run, over
ours. Searching all the peers takes over half an hour, which
`--peers benchmarks/speed/peers.json` avoids. docs/benchmarks.md says what to install.
"""

import json
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import jaxdisc as jd
from benchmarks.speed import data, winners
from benchmarks.speed.contest import fastest
from benchmarks.speed.rows import ROWS
from benchmarks.timing import hardware, print_table

PACKAGES = "cyanure", "adelie", "scikit-learn", "liblinear-multicore", "snapml", "skglm", "scipy"
HEADER = ["Job", "First call (s)", "Ratio", "Error", "Statuses"]
HEADER += ["Warm, compiled (s)", "Ratio", "Error", "Statuses", "First compiled call (s)"]
HEADER += ["Fastest peer", "Its setting", "Its time (s)", "Its error"]


def as_record(name, row):
    """Return a row as plain values, with its ratios."""

    def plain(run):
        return run._asdict() | {"peer": str(run.setting.peer), "setting": str(run.setting)}

    def with_ratio(call):
        return call and call._asdict() | {"ratio": best and best.seconds / call.seconds}

    best = fastest(row.runs)
    notes = row.notes + [
        f"{kind} ratio to {row.also}: "
        f"{'over ' * (run.error is None)}{run.seconds / call.seconds:.3g}×."
        for kind, call in (("First-call", row.direct), ("Warm", row.warm))
        for run in row.runs
        if call and run.setting.peer == row.also
    ]
    if best and not best.qualifies:
        notes.append("No peer is accurate enough, so the ratio is to the fastest default run.")
    return {
        "name": name,
        "job": row.job,
        "direct": with_ratio(row.direct),
        "warm": with_ratio(row.warm),
        "compiling": row.compiling,
        "fastest": best and plain(best),
        "peers": [plain(run) for run in row.runs],
        "notes": notes,
    }


def peer_cells(run):
    error = "" if run["error"] is None else f"{run['error']:.1e}"
    return [run["peer"], run["setting"], f"{run['seconds']:.3g}", error]


def call_cells(call):
    if not call:
        return [""] * 4
    ratio = f"{call['ratio']:.3g}×" if call["ratio"] else ""
    return [f"{call['seconds']:.3g}", ratio, f"{call['error']:.1e}", call["statuses"]]


def cells(record):
    own = [*call_cells(record["direct"]), *call_cells(record["warm"]), f"{record['compiling']:.3g}"]
    peer = peer_cells(record["fastest"]) if record["fastest"] else ["none finished", "", "", ""]
    return [record["job"], *own, *peer]


def main():
    parser = data.parser(__doc__)
    parser.add_argument("--rows", default=",".join(ROWS), help=f"some of: {', '.join(ROWS)}")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    parser.add_argument("--peers", type=Path, metavar="FILE", help="time only the peers named here")
    parser.add_argument(
        "--save-peers", type=Path, metavar="FILE", help="record each row's winning setting here"
    )
    options = parser.parse_args()
    try:
        known = winners.load(options.peers) if options.peers else {}
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"--peers needs a file like benchmarks/speed/peers.json: {error}")
    names = options.rows.split(",")
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"no row is named {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    for path in filter(None, (options.chart, options.json, options.save_peers)):
        path.parent.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", jd.ConvergenceWarning)  # The table has the statuses.

    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    print(f"{hardware()}\n{versions}\n", flush=True)
    records = []
    for name in names:
        start = time.perf_counter()
        row = ROWS[name](options.folder, options.shrink, known.get(name))
        if options.save_peers and (best := fastest(row.runs)):
            winners.save(options.save_peers, name, best.setting)
        record = as_record(name, row)
        records.append(record)
        print(f"## {name} (measured in {time.perf_counter() - start:.0f} s)\n")
        print_table(HEADER, [cells(record)])
        print(*record["notes"], end="\n\n")
        lines = [[*peer_cells(run), run["note"]] for run in record["peers"]]
        print_table(["Peer", "Setting", "Time (s)", "Error", "Note"], lines)
        if options.json:
            report = {"hardware": hardware(), "versions": versions, "shrink": options.shrink}
            options.json.write_text(json.dumps(report | {"rows": records}, indent=1) + "\n")
    print("## All rows\n")
    print_table(HEADER, map(cells, records))
    if options.chart:
        from benchmarks.speed.chart import (
            draw,  # Each fresh process imports this script, and needs no Matplotlib.
        )

        draw(records, hardware(), options.chart)


if __name__ == "__main__":
    main()
