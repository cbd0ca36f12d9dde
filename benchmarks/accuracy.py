"""Test accuracy on Fashion-MNIST, through hvd.DistributedOptimizer with each method's defaults.

horovodrun -np 8 --gloo python -m benchmarks.accuracy [method ...] [--seeds 3] [--epochs 5]

The data is Zalando Research's, from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import statistics
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import Tensor, nn

import gradcomp

METHODS = {"Dense": gradcomp.Dense, "DGC": gradcomp.DGC, "TopK": gradcomp.TopK}
BATCH = 128  # over all ranks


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


def train(method: gradcomp.Method, seed: int, epochs: int, data: Path) -> float:
    """The percentage of test images that the trained model gets right."""
    images, labels = load(data, "train")
    torch.manual_seed(seed)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression=method)
    steps = len(images) // BATCH
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
            mine = batch[hvd.rank() :: hvd.size()]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(normalise(images[mine])), labels[mine]).backward()
            optimizer.step()
            schedule.step()

    images, labels = load(data, "t10k")
    mine = slice(hvd.rank(), None, hvd.size())
    with torch.no_grad():
        right = (model(normalise(images[mine])).argmax(1) == labels[mine]).sum()
    return 100 * hvd.allreduce(right, op=hvd.Sum).item() / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", metavar="method", help=", ".join(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - METHODS.keys():
        parser.error(f"no such method: {', '.join(unknown)}")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is missing; run: apt-get install dataset-fashion-mnist")

    hvd.init()
    torch.set_num_threads(1)
    if hvd.rank() == 0:
        print("| Method | Accuracy, % | By seed | Payload ratio, whole run |\n|---|---|---|---|")
    for name in arguments.methods or METHODS:
        methods = [METHODS[name]() for _ in range(arguments.seeds)]
        scores = [
            train(method, seed, arguments.epochs, arguments.data)
            for seed, method in enumerate(methods)
        ]
        if hvd.rank() == 0:
            each = ", ".join(f"{score:.2f}" for score in scores)
            ratio = methods[0].stats().ratio
            print(f"| {name} | {statistics.mean(scores):.2f} | {each} | {ratio:.0f} |", flush=True)


if __name__ == "__main__":
    main()
