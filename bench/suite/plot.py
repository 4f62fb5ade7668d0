"""Draws the comparison with NFS-Ganesha."""

from pathlib import Path

# Times Ganesha, by workload and then by transport.
Bars = dict[str, dict[str, float]]


def draw(bars: Bars, path: Path) -> None:
    # It is installed only when a plot is asked for.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    transports = list(next(iter(bars.values())))
    width = 0.8 / len(transports)
    for index, transport in enumerate(transports):
        places = [group - 0.4 + (index + 0.5) * width for group in range(len(bars))]
        heights = [times[transport] for times in bars.values()]
        axes.bar_label(axes.bar(places, heights, width, label=transport), fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="NFS-Ganesha, TCP")
    axes.set_xticks(range(len(bars)), [title.replace(", ", "\n") for title in bars])
    axes.set_ylabel("flitfs, times NFS-Ganesha")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path)
