"""Test accuracy on Fashion-MNIST with 8 ranks, and the bytes that it took.

horovodrun -np 8 --gloo python -m benchmarks.accuracy [recipe ...] [--seeds 3] [--epochs 5]

With no launcher the ranks are threads that call `average_`, which on few cores is far quicker.
Each run adds a line to a file, from which benchmarks/catalogue.py makes tables and plots.
The data is Zalando Research's, from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import json
import os
import statistics
import threading
from functools import partial
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import Tensor, nn

import gradcomp
from benchmarks.recipes import RECIPES, RESULTS, Recipe
from gradcomp.transports import Horovod, Transport, run_in_threads

RANKS, BATCH = 8, 128  # the batch is over all ranks
_SEEDING = threading.Lock()  # threads share the generator that initialises layers


def load(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def normalise(images: Tensor) -> Tensor:
    return (images / 255 - 0.286) / 0.353


def make_model() -> nn.Module:
    """111K parameters, of which 99% are in tensors large enough to compress."""
    layers = [
        *(nn.Conv2d(1, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    ]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def train(
    recipe: Recipe, seed: int, epochs: int, data: dict[str, tuple[Tensor, Tensor]], ranks: Transport
) -> dict[str, float]:
    """The percentage of test images that the trained model gets right, and the ranks' means of:
    bits of payload and on the wire, for an element and a step; bits of payload in the tensors that
    are compressed by default; and the squared norm of the residuals.
    """
    with _SEEDING:
        torch.manual_seed(seed)
        model = make_model()
        generator = torch.Generator().set_state(torch.get_rng_state())
    launched = isinstance(ranks, Horovod)
    moved = recipe.takes_momentum and not launched
    method = recipe.make(momentum=recipe.momentum) if moved else recipe.make()
    optimizer = torch.optim.SGD(model.parameters(), recipe.rate, 0 if moved else recipe.momentum)
    if launched:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), method)

    images, labels = data["train"]
    steps = len(images) // BATCH
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    errors = []
    for _ in range(epochs):
        order = torch.randperm(len(images), generator=generator)
        for step, batch in enumerate(order[: steps * BATCH].view(steps, BATCH)):
            mine = batch[ranks.rank :: ranks.size]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(normalise(images[mine])), labels[mine]).backward()
            if not launched:
                gradcomp.average_([p.grad for p in model.parameters()], method, ranks)
            optimizer.step()
            schedule.step()
            if step % 20 == 19:
                errors.append(method.stats().residual_norm ** 2)

    images, labels = data["t10k"]
    mine = slice(ranks.rank, None, ranks.size)
    with torch.no_grad():
        right = (model(normalise(images[mine])).argmax(1) == labels[mine]).sum().item()
    stats = method.stats()
    large = [
        layer
        for layer in stats.layers.values()
        if layer.gradient_bytes >= 4 * gradcomp.Dense().min_numel * epochs * steps
    ]
    own = {
        "accuracy": 100 * right * ranks.size / len(labels),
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
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - RECIPES.keys():
        parser.error(f"no recipe {unknown.pop()!r}; there are {'; '.join(RECIPES)}")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is missing; run: apt-get install dataset-fashion-mnist")

    torch.set_num_threads(1)
    data = {split: load(arguments.data, split) for split in ("train", "t10k")}
    launched = "HOROVOD_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    if launched:
        hvd.init()
    arguments.results.parent.mkdir(exist_ok=True)
    for name in arguments.recipes or RECIPES:
        for seed in range(arguments.seeds):
            run = partial(train, RECIPES[name], seed, arguments.epochs, data)
            result = run(Horovod()) if launched else run_in_threads(RANKS, run)[0]
            if not launched or hvd.rank() == 0:
                line = json.dumps({"recipe": name, "seed": seed, **result})
                print(line, flush=True)
                with arguments.results.open("a") as file:
                    print(line, file=file)


if __name__ == "__main__":
    main()
