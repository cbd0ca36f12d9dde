"""Flat buffers and reductions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp.ops.feedback import Feedback
from gradcomp.ops.reference.common import accumulate, divide, write
from gradcomp.segments import Segments


def flatten(
    gradients: Segments, feedback: Feedback, scale: Sequence[float], masking: bool, flat: Tensor
) -> None:
    parts = flat.split(list(gradients.layout.sizes))
    for i, (waiting, residual, momentum) in enumerate(accumulate(gradients, feedback)):
        parts[i].copy_(waiting * scale[i])
        if residual is not None:
            residual.zero_()
        if masking and momentum is not None:
            momentum.zero_()


def unflatten(flat: Tensor, output: Segments, divisor: float, status: Tensor) -> None:
    for tensor, part in zip(output.flat(), flat.split(list(output.layout.sizes))):
        write(tensor, divide(part.to(output.layout.state_dtype), divisor), status)


def sum_squares(segments: Segments) -> Tensor:
    return torch.stack([tensor.double().square().sum() for tensor in segments.tensors])


def combine(assignments: Sequence[tuple[Segments, Sequence[tuple[float, Segments]]]]) -> None:
    for output, terms in assignments:
        weighted = [(weight, term.flat()) for weight, term in terms]
        for i, tensor in enumerate(output.flat()):
            total = torch.zeros_like(tensor, dtype=output.layout.state_dtype)
            for weight, tensors in weighted:
                total += tensors[i].to(total.dtype) * weight
            tensor.copy_(total)
