"""The small job that the with_*.py examples share: an MLP on scikit-learn's handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import gradcomp

EPOCHS, BATCH = 3, 32

_pixels, _digits = load_digits(return_X_y=True)
IMAGES, LABELS = torch.tensor(_pixels, dtype=torch.float32) / 8 - 1, torch.tensor(_digits)
TRAINING = TensorDataset(IMAGES[300:], LABELS[300:])


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        )

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.cross_entropy(self.layers(images), labels)}


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def batches(rank: int, ranks: int, epoch: int) -> torch.utils.data.DataLoader:
    sampler = torch.utils.data.DistributedSampler(TRAINING, ranks, rank)
    sampler.set_epoch(epoch)
    return torch.utils.data.DataLoader(TRAINING, BATCH, sampler=sampler)


def report(model: Model, method: gradcomp.Method) -> None:
    guesses = model.cpu().layers(IMAGES[:300]).argmax(1)
    accuracy = (guesses == LABELS[:300]).float().mean()
    print(f"Test accuracy {accuracy:.1%}, with {method.stats().ratio:.0f} times fewer bytes")
