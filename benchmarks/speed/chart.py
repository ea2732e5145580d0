"""Draw the ratios of the solver benchmark."""

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

# Each kind of call has a legend, a colour and an offset within its row.
BARS = {"direct": ("First call", "#0072B2", -0.2), "warm": ("Warm, compiled", "#E69F00", 0.2)}


def draw(records, hardware, path):
    """Save a bar for each ratio of each row, from 1 to that ratio on a log axis."""
    records = [record for record in records if record["fastest"]]
    figure = Figure(figsize=(10, 2 + 0.5 * len(records)), layout="constrained")
    axes = figure.subplots()
    ratios = []
    for kind, (label, colour, offset) in BARS.items():
        shown = {i + offset: r[kind]["ratio"] for i, r in enumerate(records) if r[kind]}
        if shown:
            widths = [ratio - 1 for ratio in shown.values()]
            bars = axes.barh(list(shown), widths, left=1, color=colour, height=0.38, label=label)
            axes.bar_label(bars, [f"{r:.3g}×" for r in shown.values()], padding=3, fontsize=8)
            ratios += shown.values()
    labels = [f"{r['job'].replace('`', '')}\nagainst {r['fastest']['peer']}" for r in records]
    axes.set_yticks(range(len(records)), labels)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(min([1, *ratios]) / 2.5, max([1, *ratios]) * 2.5), ylabel="Job")
    axes.set_xlabel("Fastest peer's time / jaxdisc's (above 1, jaxdisc is faster)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"jaxdisc against the fastest peer\n{hardware}", fontsize=10)
    figure.savefig(path, dpi=130)
