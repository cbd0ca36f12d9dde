"""The prologue, the random draws and the writing of a result."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcomp.ops.feedback import Feedback
from gradcomp.protocol import NON_FINITE
from gradcomp.segments import Segments

LEAST_SCALE = {torch.float32: 2.0**-110, torch.float64: 2.0**-1000}
_WORD, _LONG = 2**32 - 1, 2**64 - 1


def accumulate(
    gradients: Segments, feedback: Feedback
) -> Iterator[tuple[Tensor, Tensor | None, Tensor | None]]:
    """For each tensor: what waits to be sent, the new residual to fill, and the new momentum."""
    residuals = [side.flat() for side in feedback.residual or ()]
    momenta = [side.flat() for side in feedback.momentum or ()]
    for i, gradient in enumerate(gradients.flat()):
        waiting = gradient.to(gradients.layout.state_dtype) * feedback.gain[i]
        residual = momentum = None
        if momenta:
            beta = feedback.beta[i]
            momentum = momenta[1][i].copy_(momenta[0][i] * beta + waiting)
            waiting = waiting + momentum * beta if feedback.nesterov[i] else momentum
        if residuals:
            waiting, residual = residuals[0][i] + waiting, residuals[1][i]
        yield waiting, residual, momentum


def random_key(call: int, segment: int) -> int:
    bits = (call + segment * 0x9E3779B97F4A7C15) & _LONG
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _LONG
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _LONG
    return bits ^ bits >> 31


def draw(key: int, count: int, device: torch.device) -> Tensor:
    """The first `count` 32-bit draws of csrc/common/random.h."""
    bits = (torch.arange(count, device=device) * 0x9E3779B9 + (key & _WORD)) & _WORD
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & _WORD
    return (bits ^ bits >> 15 ^ key >> 32) * 0x735A2D97 & _WORD


def divide(values: Tensor, divisor: float) -> Tensor:
    # Given a number, some devices multiply by its reciprocal, which rounds differently.
    return values / values.new_full((), divisor)


def write(output: Tensor, values: Tensor, status: Tensor) -> None:
    output.copy_(values)
    status |= ~output.isfinite().all() * NON_FINITE
