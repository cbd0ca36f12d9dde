"""A method of your own, in plain torch: each tensor as int8, with error feedback.

Run it with: python examples/custom_method.py
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import gradcomp


class Int8(gradcomp.Codec):
    def encode(self, values: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        step = (values.abs().max() / 127).clamp(min=torch.finfo(values.dtype).tiny)
        return (values / step).round().to(torch.int8), step

    def decode(self, parts: Sequence[Tensor], numel: int) -> Tensor:
        levels, step = parts
        return levels * step


def work(transport: gradcomp.transports.Transport) -> tuple[float, float]:
    method, gradient = Int8(), torch.linspace(-1, 1, 100_000) * transport.rank
    gradcomp.average_([gradient], method, transport)
    error = (gradient - torch.linspace(-1, 1, 100_000) * 3.5).abs().max().item()
    return error, method.stats().ratio


if __name__ == "__main__":
    error, ratio = gradcomp.transports.run_in_threads(8, work)[0]
    print(f"8 ranks: largest error {error:.3f}, with {ratio:.1f} times fewer bytes")
