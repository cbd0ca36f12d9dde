"""Test accuracy on Fashion-MNIST with 8 ranks and each method's defaults.

horovodrun -np 8 --gloo python -m benchmarks.accuracy [method ...] [--seeds 3] [--epochs 5]

With no launcher the ranks are threads that call `average_`, which on few cores is far quicker.
The data is Zalando Research's, from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import os
import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import Tensor, nn

import gradcomp
from gradcomp.transports import Horovod, Transport, run_in_threads

RANKS, BATCH = 8, 128  # the batch is over all ranks


@dataclass(frozen=True)
class Recipe:
    make: Callable[..., gradcomp.Method]
    rate: float = 0.05
    momentum: float = 0.9
    takes_momentum: bool = False  # from SGD, or with `average_` as an argument


RECIPES = {
    "Dense": Recipe(gradcomp.Dense),
    "DGC": Recipe(gradcomp.DGC, takes_momentum=True),
    "TopK": Recipe(gradcomp.TopK),
    "RandomK": Recipe(gradcomp.RandomK),
    "Threshold": Recipe(partial(gradcomp.Threshold, 0.02)),
    "TernGrad": Recipe(gradcomp.TernGrad),
    "QSGD": Recipe(gradcomp.QSGD),
    "OneBit": Recipe(gradcomp.OneBit),
    "ScaledSign": Recipe(gradcomp.ScaledSign),
    "SignSGD": Recipe(gradcomp.SignSGD, rate=1e-3, momentum=0),
    "Signum": Recipe(gradcomp.Signum, rate=1e-3, takes_momentum=True),
    "FP16": Recipe(gradcomp.FP16),
    "BF16": Recipe(gradcomp.BF16),
    "PowerSGD": Recipe(gradcomp.PowerSGD),
}
_SEEDING = threading.Lock()  # threads share the generator that initialises layers


def load(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def normalise(images: Tensor) -> Tensor:
    return (images / 255 - 0.286) / 0.353


def make_model() -> nn.Module:
    """421K parameters, of which 99.6% are in tensors large enough to compress."""
    layers = [
        *(nn.Conv2d(1, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    ]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def train(
    recipe: Recipe, seed: int, epochs: int, data: dict[str, tuple[Tensor, Tensor]], ranks: Transport
) -> tuple[float, float]:
    """The percentage of test images that the trained model gets right, and the payload ratio."""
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
    for _ in range(epochs):
        order = torch.randperm(len(images), generator=generator)
        for batch in order[: steps * BATCH].view(steps, BATCH):
            mine = batch[ranks.rank :: ranks.size]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(normalise(images[mine])), labels[mine]).backward()
            if not launched:
                gradcomp.average_([p.grad for p in model.parameters()], method, ranks)
            optimizer.step()
            schedule.step()

    images, labels = data["t10k"]
    mine = slice(ranks.rank, None, ranks.size)
    with torch.no_grad():
        right = (model(normalise(images[mine])).argmax(1) == labels[mine]).double().sum().view(1)
    return 100 * ranks.allreduce(right, "score").wait().item() / len(labels), method.stats().ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", metavar="method", help=", ".join(RECIPES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - RECIPES.keys():
        parser.error(f"no such method: {', '.join(unknown)}")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is missing; run: apt-get install dataset-fashion-mnist")

    torch.set_num_threads(1)
    data = {split: load(arguments.data, split) for split in ("train", "t10k")}
    launched = "HOROVOD_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    if launched:
        hvd.init()
    speaks = not launched or hvd.rank() == 0
    if speaks:
        print("| Method | Accuracy, % | By seed | Payload ratio, whole run |\n|---|---|---|---|")
    for name in arguments.methods or RECIPES:
        runs = [
            partial(train, RECIPES[name], seed, arguments.epochs, data)
            for seed in range(arguments.seeds)
        ]
        results = [run(Horovod()) if launched else run_in_threads(RANKS, run)[0] for run in runs]
        if speaks:
            scores, ratios = zip(*results)
            each = ", ".join(f"{score:.2f}" for score in scores)
            print(
                f"| {name} | {statistics.mean(scores):.2f} | {each} | {ratios[0]:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
