"""All methods in one table and one plot, and the papers' claims, from benchmarks.accuracy's runs.

python -m benchmarks.catalogue [--plots FOLDER]

It measures time and state itself, on ResNet-50's shapes. The plots need matplotlib.
"""

import argparse
import gc
import json
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import gradcomp
from benchmarks.codec import CASES, Bench
from benchmarks.recipes import DEFAULTS, RESULTS, Recipe

Runs = dict[str, dict[int, dict[str, float]]]  # by recipe and seed

CLAIMS = {
    "DGC against top-k": ["DGC", "TopK, 0.1%"],
    "Compensation": [
        *("ScaledSign", "ScaledSign, no compensation"),
        *("DoubleSqueeze(TernGrad)", "TernGrad"),
    ],
    "Layer-wise or entire": ["TopK, 0.1% of every tensor", "EntireModel(TopK), 0.1%"],
    "At momentum 0.99": [
        f"{name}, momentum 0.99" for name in ("Dense", "QDiff", "EstK, 1%", "Top-k, 2%")
    ],
}


def mean(runs: Runs, name: str, figure: str) -> float:
    return statistics.mean(run[figure] for run in runs[name].values())


def accuracies(runs: Runs, name: str) -> list[float]:
    return [run["accuracy"] for run in runs[name].values()]


def accuracy_cell(runs: Runs, name: str) -> str:
    each = accuracies(runs, name)
    return f"{statistics.mean(each):.2f} ± {(max(each) - min(each)) / 2:.2f}"


def cost(bench: Bench, recipe: Recipe) -> tuple[float, float]:
    """Copies for a step, and bytes of state for a parameter."""
    method = recipe.make(**{"momentum": recipe.momentum} if recipe.takes_momentum else {})
    method.warmup_steps = 0
    copy, step = bench.average(method, 3 if isinstance(method, gradcomp.Atomo) else 15)
    return step / copy, method.stats().state_bytes / sum(map(torch.numel, bench.gradients))


def all_methods(runs: Runs, plot: Path) -> None:
    print("| Method | Accuracy, % | Payload bits | Wire bits | Copies | State bytes |")
    print("|---" * 6 + "|")
    bench, rows = Bench(CASES["resnet50"]), {}
    for name in sorted(DEFAULTS.keys() & runs.keys(), key=lambda name: mean(runs, name, "bits")):
        copies, state = cost(bench, DEFAULTS[name])
        gc.collect()  # a method and its engine refer to each other
        bits, wire = mean(runs, name, "bits"), mean(runs, name, "wire_bits")
        rows[name] = bits, copies, state
        cells = accuracy_cell(runs, name), f"{bits:.2f} | {wire:.2f} | {copies:.1f} | {state:.1f}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    figure, (first, *others) = plt.subplots(
        1, 4, sharey=True, figsize=(11, 6), layout="constrained"
    )
    plot_accuracy(first, runs, list(rows), "Dense")
    labels = "Payload bits an element", "Codec time, in copies", "State bytes a parameter"
    for axes, label, values in zip(others, labels, zip(*rows.values())):
        axes.bar_label(axes.barh(list(rows), values), fmt=" {:.3g}", fontsize="x-small")
        axes.set(xlabel=label, xscale="linear" if "State" in label else "log")
        axes.margins(x=0.2)
    figure.savefig(plot, dpi=90)


def claims(runs: Runs, plot: Path) -> None:
    print("\n| Recipe | Accuracy, % | Payload bits | In the large tensors | Squared residual |")
    print("|---" * 5 + "|")
    heights = list(map(len, CLAIMS.values()))
    figure, grid = plt.subplots(len(CLAIMS), height_ratios=heights, layout="constrained")
    for axes, (claim, names) in zip(grid, CLAIMS.items()):
        for name in names:
            figures = (f"{mean(runs, name, each):.3g}" for each in ("bits", "large_bits", "error"))
            print(f"| {name} | {accuracy_cell(runs, name)} | {' | '.join(figures)} |")
        plot_accuracy(axes, runs, names, "Dense")
        axes.set(xlabel="", ylim=(len(names) - 0.5, -0.5))
        axes.set_title(claim, loc="left", fontsize="medium")
    figure.supxlabel("Accuracy by seed, %; the line is dense training", fontsize="medium")
    figure.savefig(plot, dpi=100)


def plot_accuracy(axes: plt.Axes, runs: Runs, names: list[str], baseline: str) -> None:
    for name in names:
        each = accuracies(runs, name)
        axes.plot(each, [name] * len(each), ".", color="C0")
    axes.axvline(mean(runs, baseline, "accuracy"), color="grey", lw=0.7)
    axes.set(xlabel="Accuracy by seed, %")
    axes.grid(axis="y", lw=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plots", type=Path, default=RESULTS.parent)
    arguments = parser.parse_args()
    runs: Runs = defaultdict(dict)
    for line in arguments.results.read_text().splitlines() if arguments.results.exists() else ():
        run = json.loads(line)
        runs[run["recipe"]][run["seed"]] = run
    if missing := {"Dense"}.union(*CLAIMS.values()) - runs.keys():
        parser.error(f"run benchmarks.accuracy first, for {'; '.join(sorted(missing))}")
    torch.set_num_threads(1)
    all_methods(runs, arguments.plots / "methods.png")
    claims(runs, arguments.plots / "claims.png")


if __name__ == "__main__":
    main()
