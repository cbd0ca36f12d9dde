"""The task that accuracy is measured on: a small convolutional network, and Fashion-MNIST.

The data is Zalando Research's, from Debian's package dataset-fashion-mnist.
"""

import gzip
import json
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from gradcomp.transports import Transport

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128  # over all ranks
_SEEDING = threading.Lock()  # threads share the generator that initialises layers

Data = dict[str, tuple[Tensor, Tensor]]  # images and labels, of "train" and "t10k"


def load(folder: Path = FOLDER) -> Data:
    if not folder.is_dir():
        sys.exit(f"{folder} is missing; run: apt-get install dataset-fashion-mnist")

    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    return {
        split: (
            read(f"{split}-images-idx3", 16).view(-1, 1, 28, 28),
            read(f"{split}-labels-idx1", 8).long(),
        )
        for split in ("train", "t10k")
    }


def normalise(images: Tensor) -> Tensor:
    return (images / 255 - 0.286) / 0.353


def seeded_model(seed: int) -> tuple[nn.Module, torch.Generator]:
    """111K parameters, of which 99% are in tensors large enough to compress. The generator goes
    on from there.
    """
    with _SEEDING:
        torch.manual_seed(seed)
        model = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
        )
        generator = torch.Generator().set_state(torch.get_rng_state())
    return model.to(memory_format=torch.channels_last), generator


def batches(images: int, epochs: int, generator: torch.Generator) -> Iterator[Tensor]:
    """The indices of each step's images, for all ranks together."""
    for _ in range(epochs):
        order = torch.randperm(images, generator=generator)
        yield from order[: images - images % BATCH].view(-1, BATCH)


@torch.no_grad()
def accuracy(model: nn.Module, data: Data, ranks: Transport) -> float:
    """On this rank's share of the test images. The ranks' mean of it is the percentage."""
    images, labels = data["t10k"]
    mine = slice(ranks.rank, None, ranks.size)
    right = (model(normalise(images[mine])).argmax(1) == labels[mine]).sum().item()
    return 100 * right * ranks.size / len(labels)


def record(results: Path, run: dict[str, object]) -> None:
    results.parent.mkdir(exist_ok=True)
    print(line := json.dumps(run), flush=True)
    with results.open("a") as file:
        print(line, file=file)
