"""Gradient shapes of well-known models, and values to fill them with."""

import torch
from torch import Tensor

Shape = tuple[int, ...]


def resnet50() -> list[Shape]:
    """161 tensors, 25,557,032 elements."""

    def convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def gpt2() -> list[Shape]:
    """148 tensors, 124M elements, 39M of them in one embedding."""
    width = 768
    norm: list[Shape] = [(width,), (width,)]
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = 2 * norm + [shape for linear in linears for shape in (linear, linear[:1])]
    return [(50257, width), (1024, width), *block * 12, *norm]


def heavy_tailed(shape: Shape, generator: torch.Generator) -> Tensor:
    """Normal times log-normal, as real gradients roughly are."""
    values, spread = (
        torch.randn(shape, generator=generator, device=generator.device) for _ in range(2)
    )
    return values.mul_(spread.exp_()).mul_(1e-3)
