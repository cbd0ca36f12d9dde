"""Models with their optimizers and data, for the benchmarks of `Auto`.

Each name in `__all__` is also a factory for `python -m gradcomp compare benchmarks.tasks:NAME`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

__all__ = ["cnn", "cnn_without_momentum", "language_model", "transformer", "wide_cnn"]

IMAGES, TOKENS, VOCABULARY = 64, 64, 256  # the first two for each rank and step

Task = tuple[nn.Module, Tensor, torch.optim.Optimizer]


def cnn(hidden: int = 128) -> Task:
    """421K parameters for Fashion-MNIST, and SGD."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
    )
    return model, _images(), torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def wide_cnn() -> Task:
    """3.2M parameters."""
    return cnn(hidden=1024)


def cnn_without_momentum() -> Task:
    model, images, _ = cnn()
    return model, images, torch.optim.SGD(model.parameters(), 0.2)


def transformer() -> Task:
    """424K parameters for Fashion-MNIST, and AdamW."""
    model = _VisionTransformer()
    return model, _images(), torch.optim.AdamW(model.parameters(), 1e-3)


def language_model(width: int = 512, layers: int = 6) -> Task:
    """19.2M parameters in 75 tensors, and SGD."""
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, width), *_blocks(width, layers), nn.Linear(width, VOCABULARY)
    )
    tokens = torch.randint(VOCABULARY, (1, TOKENS))
    return model, tokens, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


TASKS: dict[str, Callable[[], Task]] = {name: globals()[name] for name in __all__}


class _VisionTransformer(nn.Module):
    """Its tokens are the four quarters of an image."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(4, width))
        self.embedding = nn.Linear(14 * 14, width)
        self.blocks = nn.Sequential(*_blocks(width, 2, norm_first=True))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images: Tensor) -> Tensor:
        quarters = images.view(-1, 2, 14, 2, 14).transpose(2, 3).reshape(-1, 4, 14 * 14)
        return self.head(self.blocks(self.embedding(quarters) + self.positions).mean(1))


def _blocks(width: int, layers: int, norm_first: bool = False) -> list[nn.Module]:
    options = {"dropout": 0.0, "batch_first": True, "norm_first": norm_first}
    return [nn.TransformerEncoderLayer(width, 8, 4 * width, **options) for _ in range(layers)]


def _images() -> Tensor:
    return torch.randn(IMAGES, 1, 28, 28)
