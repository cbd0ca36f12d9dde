"""Test accuracy on Fashion-MNIST with 8 ranks, and the bytes that it took.

horovodrun -np 8 --gloo python -m benchmarks.accuracy [recipe ...] [--seeds 3] [--epochs 5]

With no launcher the ranks are threads that call `average_`, which on few cores is far quicker.
Each run adds a line to a file, from which benchmarks/catalogue.py makes tables and plots.
"""

import argparse
import os
import statistics
from functools import partial
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import nn

import gradcomp
from benchmarks import fashion
from benchmarks.recipes import RECIPES, RESULTS, Recipe
from gradcomp.transports import Horovod, Transport, run_in_threads

RANKS = 8


def train(
    recipe: Recipe, seed: int, epochs: int, data: fashion.Data, ranks: Transport
) -> dict[str, float]:
    """The percentage of test images that the trained model gets right, and the ranks' means of:
    bits of payload and on the wire, for an element and a step; bits of payload in the tensors that
    are compressed by default; and the squared norm of the residuals.
    """
    model, generator = fashion.seeded_model(seed)
    launched = isinstance(ranks, Horovod)
    moved = recipe.takes_momentum and not launched
    method = recipe.make(momentum=recipe.momentum) if moved else recipe.make()
    optimizer = torch.optim.SGD(model.parameters(), recipe.rate, 0 if moved else recipe.momentum)
    if launched:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), method)

    images, labels = data["train"]
    steps = len(images) // fashion.BATCH
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    errors = []
    for step, batch in enumerate(fashion.batches(len(images), epochs, generator)):
        mine = batch[ranks.rank :: ranks.size]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(fashion.normalise(images[mine])), labels[mine]).backward()
        if not launched:
            gradcomp.average_([p.grad for p in model.parameters()], method, ranks)
        optimizer.step()
        schedule.step()
        if step % steps % 20 == 19:
            errors.append(method.stats().residual_norm ** 2)

    stats = method.stats()
    large = [
        layer
        for layer in stats.layers.values()
        if layer.gradient_bytes >= 4 * gradcomp.Dense().min_numel * epochs * steps
    ]
    own = {
        "accuracy": fashion.accuracy(model, data, ranks),
        "bits": 32 / stats.ratio,
        "wire_bits": 32 * stats.wire_bytes / stats.gradient_bytes,
        "large_bits": 32
        * sum(layer.payload_bytes for layer in large)
        / sum(layer.gradient_bytes for layer in large),
        "error": statistics.mean(errors),
    }
    sums = ranks.allreduce(torch.tensor([*own.values()], dtype=torch.float64), "score").wait()
    return dict(zip(own, (sums / ranks.size).tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="recipe")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - RECIPES.keys():
        parser.error(f"no recipe {unknown.pop()!r}; there are {'; '.join(RECIPES)}")

    torch.set_num_threads(1)
    data = fashion.load(arguments.data)
    launched = "HOROVOD_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    if launched:
        hvd.init()
    for name in arguments.recipes or RECIPES:
        for seed in range(arguments.seeds):
            run = partial(train, RECIPES[name], seed, arguments.epochs, data)
            result = run(Horovod()) if launched else run_in_threads(RANKS, run)[0]
            if not launched or hvd.rank() == 0:
                fashion.record(arguments.results, {"recipe": name, "seed": seed, **result})


if __name__ == "__main__":
    main()
