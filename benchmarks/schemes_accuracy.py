"""Test accuracy of the delayed and decentralized schemes on Fashion-MNIST, with ranks in threads.

python -m benchmarks.schemes_accuracy [recipe ...] [--seeds 0 ...]
python -m benchmarks.schemes_accuracy --report     prints the table, and draws docs/gossip.png

Each run adds a line to a file. The model and the data are those of benchmarks/accuracy.py.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks import fashion
from gradcomp import DCD, DPSGD, QSGD, Choco, DeepSqueeze, DelayedAveraging, ScaledSign, TopK
from gradcomp.schemes.swap import Swap
from gradcomp.transports import Transport, run_in_threads

RESULTS = Path("build/schemes-accuracy.jsonl")
STEPS_A_POINT = 78  # of a loss curve


class Naive(DeepSqueeze):
    """D-PSGD in which each rank takes its neighbours' compressed weights for the real ones."""

    def _swap(self, bucket, context, codec):
        swap = Swap(context, codec, None)
        swap.own = context.gradients
        return swap


class Recipe(NamedTuple):
    wrap: Callable[..., Any]
    ranks: int = 8
    epochs: int = 5
    unlike: bool = False  # whether each batch is dealt out sorted by class


def using(scheme: Callable[..., Any], make: Callable[[], Any], **options: Any) -> Callable:
    return lambda optimizer, **more: scheme(optimizer, compression=make(), **options, **more)


_SYNCHRONOUS = partial(DelayedAveraging, delay=0, period=1)
_DELAY_10 = partial(DelayedAveraging, delay=10)
_TWO_BITS = partial(QSGD, 2)
RECIPES = {
    "Synchronous, 15 epochs": Recipe(_SYNCHRONOUS, 4, 15),
    "Delay 10, 15 epochs": Recipe(_DELAY_10, 4, 15),
    "Delay 20, 15 epochs": Recipe(DelayedAveraging, 4, 15),
    "Synchronous, 5 epochs": Recipe(_SYNCHRONOUS, 4),
    "Delay 10, 5 epochs": Recipe(_DELAY_10, 4),
    "Delay 10, 5 epochs, QSGD": Recipe(using(_DELAY_10, QSGD), 4),
    "Delay 10, 5 epochs, unlike data": Recipe(_DELAY_10, 4, unlike=True),
    "DPSGD": Recipe(DPSGD),
    "DCD, 4 bits": Recipe(using(DCD, QSGD)),
    "DeepSqueeze, 2 bits": Recipe(using(DeepSqueeze, _TWO_BITS)),
    "Naive, 2 bits": Recipe(using(Naive, _TWO_BITS, gamma=1)),
    "Choco, scaled sign": Recipe(using(Choco, ScaledSign)),
    "Naive, scaled sign": Recipe(using(Naive, ScaledSign, gamma=1)),
    "Choco, top 1%": Recipe(using(Choco, TopK)),
    "Choco, scaled sign, unlike data": Recipe(using(Choco, ScaledSign), unlike=True),
}


def train(recipe: Recipe, seed: int, data: fashion.Data, ranks: Transport) -> dict[str, Any]:
    """The mean model's accuracy; bits on the wire, for an element and a step; and the ranks' mean
    training loss as it goes.
    """
    model, generator = fashion.seeded_model(seed)
    optimizer = recipe.wrap(torch.optim.SGD(model.parameters(), 0.05, 0.9), transport=ranks)
    images, labels = data["train"]
    steps = recipe.epochs * (len(images) // fashion.BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for batch in fashion.batches(len(images), recipe.epochs, generator):
        if recipe.unlike:
            mine = batch[labels[batch].argsort(stable=True)].chunk(ranks.size)[ranks.rank]
        else:
            mine = batch[ranks.rank :: ranks.size]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(fashion.normalise(images[mine])), labels[mine])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    optimizer.drain(model)

    curve = torch.tensor(losses).view(-1, STEPS_A_POINT).mean(1)
    own = torch.cat([torch.tensor([fashion.accuracy(model, data, ranks)]), curve])
    accuracy, *curve = (ranks.allreduce(own, "score").wait() / ranks.size).tolist()
    bits = 8 * optimizer.stats().wire_bytes / steps / sum(p.numel() for p in model.parameters())
    gamma = getattr(optimizer, "gamma", None)
    return {"accuracy": accuracy, "wire_bits": bits, "gamma": gamma, "losses": curve}


def report(results: Path) -> None:
    from matplotlib import pyplot

    runs = defaultdict(list)
    for run in map(json.loads, results.read_text().splitlines()):
        runs[run["recipe"]].append(run)
    print("| Scheme | Accuracy, % | Seeds | Bits on the wire | gamma |\n|---|---|---|---|---|")
    for name in filter(runs.__contains__, RECIPES):
        first, mean = runs[name][0], statistics.mean(run["accuracy"] for run in runs[name])
        cells = f"{mean:.2f}", len(runs[name]), f"{first['wire_bits']:.3g}", first["gamma"] or ""
        print(f"| {name} | " + " | ".join(map(str, cells)) + " |")

    figure, sides = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axes, scheme, codec in zip(sides, ("DeepSqueeze", "Choco"), ("2 bits", "scaled sign")):
        for name in (f"Naive, {codec}", f"{scheme}, {codec}", "DPSGD"):
            losses = runs[name][0]["losses"]
            steps = [STEPS_A_POINT * (i + 1) for i in range(len(losses))]
            axes.plot(steps, losses, label=f"{name}: {runs[name][0]['accuracy']:.1f}%")
        axes.set(xlabel="Step", yscale="log", ylim=(0.1, 5))
        axes.legend()
    sides[0].set_ylabel("Training loss, on a ring of 8")
    figure.savefig("docs/gossip.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="recipe")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("--report", action="store_true")
    arguments = parser.parse_args()
    if arguments.report:
        return report(arguments.results)
    if unknown := set(arguments.recipes) - RECIPES.keys():
        parser.error(f"no recipe {unknown.pop()!r}; there are {'; '.join(RECIPES)}")
    torch.set_num_threads(1)
    data = fashion.load(arguments.data)
    for name in arguments.recipes or RECIPES:
        for seed in arguments.seeds:
            run = partial(train, RECIPES[name], seed, data)
            result = run_in_threads(RECIPES[name].ranks, run)[0]
            fashion.record(arguments.results, {"recipe": name, "seed": seed, **result})


if __name__ == "__main__":
    main()
