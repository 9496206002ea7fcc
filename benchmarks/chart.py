"""The README's chart: the time of each PCA workload, for dimfold and for each peer."""

from pathlib import Path

from benchmarks.contest import Record, format_seconds

OURS, PEERS = "#0b6bcb", "#a9b1ba"


def draw(records: dict[str, Record], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    shown = [record for name, record in records.items() if name.startswith("pca/") and record["peers"]]
    if not shown:
        raise SystemExit("The chart needs results of the pca/ cases.")
    n_rows = -(-len(shown) // 3)
    n_bars = 1 + max(len(record["peers"]) for record in shown)
    figure = Figure(figsize=(10, n_rows * (0.55 + 0.27 * n_bars) + 0.3), layout="constrained")
    figure.suptitle("Time of a centred PCA of a sparse matrix (shorter is better)", fontsize=12)
    for number, record in enumerate(shown, 1):
        times = {"dimfold": record["ours"]["seconds"]}
        times |= dict(sorted(((name, peer["seconds"]) for name, peer in record["peers"].items()), key=lambda p: p[1]))
        axes = figure.add_subplot(n_rows, 3, number)
        bars = axes.barh(list(times), list(times.values()), color=[OURS] + [PEERS] * len(record["peers"]))
        axes.bar_label(bars, [format_seconds(seconds) for seconds in times.values()], padding=3, fontsize=9)
        axes.set_title(record["title"].replace("`", ""), loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.25 * max(times.values())), ylim=(n_bars - 0.4, -0.6))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "dimfold"}):  # the same results give the same file
        figure.savefig(path, dpi=150, metadata={"Date": None})
