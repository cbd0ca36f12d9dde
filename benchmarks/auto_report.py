"""The tables and the plot of docs/auto-benchmarks.md, from auto_steps and time_to_accuracy.

python -m benchmarks.auto_report [--plot FILE]
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import auto_steps, time_to_accuracy
from benchmarks.contenders import PEERS
from gradcomp.planning.units import bits_a_second, format_rate

Run = dict[str, Any]

MARGIN = 0.5  # points below dense training's final accuracy
CONTENDERS = [*PEERS, "Auto"]
COLOURS = dict(zip(CONTENDERS, ["dimgrey", "darkgrey", "skyblue", "tab:blue", "tab:orange"]))
LABELS = {
    "cnn": "CNN",
    "transformer": "Transformer",
    "wide_cnn": "Wide CNN",
    "language_model": "Language model",
}


def latest(path: Path, *keys: str) -> list[Run]:
    runs = map(json.loads, path.read_text().splitlines())
    return list({tuple(run[key] for key in keys): run for run in runs}.values())


def label(run: Run) -> str:
    link = "loopback" if run["rate"] == "loopback" else format_rate(bits_a_second(run["rate"]))
    delay = f", {run['round_trip']:g} ms" if run.get("round_trip") else ""
    return f"{LABELS[run['task']]}, {link}{delay}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def steps(runs: Sequence[Run]) -> None:
    columns = [auto_steps.ALONE, auto_steps.BARRIER, *CONTENDERS]

    def row(run: Run) -> list[str]:
        times, alone = run["steps"], run["steps"][auto_steps.ALONE]
        best, ours = min(times[name] for name in PEERS), times["Auto"]
        ratios = [f"{ours / best:.2f}", f"{(ours - alone) / (best - alone):.2f}"]
        return [label(run), *(ms(times[name]) for name in columns), *ratios, run["uses"][0]]

    header = ["Step, ms", *columns, "step / best", "added / best", "mostly"]
    table(header, map(row, runs))
    names = list(dict.fromkeys(name for run in runs for name in run["predicted"]))
    errors = [{n: p / run["steps"][n] - 1 for n, p in run["predicted"].items()} for run in runs]
    cells = [[f"{each[n]:+.0%}" if n in each else "" for n in names] for each in errors]
    table(["Error", *names], ([label(run), *row] for run, row in zip(runs, cells)))
    sizes = [abs(error) for each in errors for error in each.values()]
    within = sum(size <= 0.2 for size in sizes)
    print(f"\n{within} of {len(sizes)} within 20%; median {statistics.median(sizes):.0%}")


def accuracy(runs: Sequence[Run], plot: Path) -> None:
    finals = defaultdict(dict)  # a seed's accuracy depends on the link only under Auto
    for run in runs:
        name = f"Auto, {run['rate']}" if run["name"] == "Auto" else run["name"]
        finals[run["task"], name][run["seed"]] = run["curve"][-1][1]
    rows = [
        [task, name, f"{statistics.mean(each.values()):.2f}", str(dict(sorted(each.items())))]
        for (task, name), each in sorted(finals.items())
    ]
    table(["Task", "Averaging", "Final accuracy", "By seed"], rows)

    panels: dict[str, dict[str, Run]] = defaultdict(dict)
    linked = (run for run in runs if run["rate"] != "loopback")
    for run in sorted(linked, key=lambda run: (bits_a_second(run["rate"]), run["task"])):
        if run["seed"] == 0 and run["name"] in CONTENDERS:
            panels[label(run)][run["name"]] = run
    figure, rows = Figure(figsize=(10, 4.6), layout="constrained"), []
    grid = figure.subplots(2, (len(panels) + 1) // 2, sharey=True)
    for axes, (title, panel) in zip(grid.flat, panels.items()):
        target = statistics.mean(finals[panel["dense"]["task"], "dense"].values()) - MARGIN
        curves = [panel[name]["curve"] for name in CONTENDERS]
        reached = [next((time for time, got in curve if got >= target), None) for curve in curves]
        cells = [f"{time:.0f}" if time else "never" for time in reached]
        ratio = reached[-1] and reached[-1] / min(filter(None, reached[:-1]))
        rows.append([title, f"{target:.2f}", *cells, f"{ratio:.2f}" if ratio else ""])
        bars = axes.barh(CONTENDERS, [time or 0 for time in reached], color=COLOURS.values())
        axes.bar_label(bars, [f"{t:.0f} s" if t else "not reached" for t in reached], padding=3)
        axes.set(title=title, xticks=[], ylim=(len(CONTENDERS) - 0.5, -0.5))
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Time to within {MARGIN} points of dense accuracy, on 2 ranks under DDP")
    figure.savefig(plot, dpi=110)
    table(["Seconds", "target", *CONTENDERS, "Auto / best"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("build/time-to-accuracy.png"))
    plot = parser.parse_args().plot
    measured = latest(auto_steps.RESULTS, "task", "rate", "round_trip")
    steps(sorted(measured, key=lambda run: list(LABELS).index(run["task"])))
    accuracy(latest(time_to_accuracy.RESULTS, "task", "rate", "name", "seed"), plot)
