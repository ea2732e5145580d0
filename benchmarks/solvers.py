"""The solvers against scikit-learn, LIBLINEAR, Snap ML and SciPy, in about twenty minutes.

An error is the worst problem's float64 objective over the optimum, less 1. jaxdisc runs with
default arguments. Each peer gets every core and the loosest tolerance that brings it within 1e-4.
A ratio is the time of the fastest such peer, or with none of the fastest default run, over our
warm time. Needs `pip install -e '.[benchmark]'`.
"""

import json
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import data
from chart import draw
from contest import fastest
from rows import ROWS
from timing import hardware, print_table

import jaxdisc as jd

PACKAGES = "scikit-learn", "liblinear-multicore", "snapml", "scipy"
HEADER = ["Job", "Warm (s)", "First call (s)", "Error", "Statuses"]
HEADER += ["Fastest peer", "Its setting", "Its time (s)", "Its error", "Ratio"]


def as_record(name, row):
    """Return a row as plain values, with its ratios."""

    def plain(run):
        return run._asdict() | {"peer": str(run.setting.peer), "setting": str(run.setting)}

    best = fastest(row.runs)
    notes = row.notes + [
        f"Ratio to {row.also}: {'over ' * (run.error is None)}{run.seconds / row.warm:.3g}×."
        for run in row.runs
        if run.setting.peer == row.also
    ]
    if best and not best.qualifies:
        notes.append("No peer is accurate enough, so the ratio is to the fastest default run.")
    return {
        "name": name,
        **{key: getattr(row, key) for key in ("job", "warm", "first", "error", "statuses")},
        "fastest": best and plain(best),
        "ratio": best and best.seconds / row.warm,
        "peers": [plain(run) for run in row.runs],
        "notes": notes,
    }


def peer_cells(run):
    error = "" if run["error"] is None else f"{run['error']:.1e}"
    return [run["peer"], run["setting"], f"{run['seconds']:.3g}", error]


def cells(record):
    own = [f"{record['warm']:.3g}", f"{record['first']:.3g}", f"{record['error']:.1e}"]
    peer = ["none finished", "", "", "", ""]
    if record["fastest"]:
        peer = [*peer_cells(record["fastest"]), f"{record['ratio']:.3g}×"]
    return [record["job"], *own, record["statuses"], *peer]


def main():
    parser = data.parser(__doc__)
    parser.add_argument("--rows", default=",".join(ROWS), help=f"some of: {', '.join(ROWS)}")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    options = parser.parse_args()
    names = options.rows.split(",")
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"no row is named {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    for path in filter(None, (options.chart, options.json)):
        path.parent.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", jd.ConvergenceWarning)  # The table has the statuses.

    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    print(f"{hardware()}\n{versions}\n", flush=True)
    records = []
    for name in names:
        start = time.perf_counter()
        record = as_record(name, ROWS[name](options.folder, options.shrink))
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
        draw(records, hardware(), options.chart)


if __name__ == "__main__":
    main()
