"""Draw the ratios of the solver benchmark."""

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

FASTER, SLOWER = "#0072B2", "#E69F00"


def draw(records, hardware, path):
    """Save a bar for each row that has a ratio, from 1 to that ratio on a log axis."""
    records = [record for record in records if record["ratio"]]
    ratios = [record["ratio"] for record in records]
    figure = Figure(figsize=(10, 1.6 + 0.42 * len(records)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{r['job'].replace('`', '')}\nagainst {r['fastest']['peer']}" for r in records]
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
    axes.bar_label(bars, [f"{ratio:.3g}×" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(min([1, *ratios]) / 2.5, max([1, *ratios]) * 2.5), ylabel="Job")
    axes.set_xlabel("Fastest peer's time / jaxdisc's warm time (above 1, jaxdisc is faster)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"jaxdisc against the fastest peer\n{hardware}", fontsize=10)
    figure.savefig(path, dpi=130)
