"""Every primitive in plain torch: the kernels' specification, and the path for other devices.

Each product and sum is its own operation, since torch fuses `alpha=` into one rounding.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradcomp.ops.feedback import Feedback
from gradcomp.protocol import DAMAGED, NON_FINITE
from gradcomp.segments import Segments

_FLOAT32_MAX = torch.finfo(torch.float32).max


def select(
    gradients: Segments, feedback: Feedback, keep: Sequence[int], masking: bool, payload: Tensor
) -> None:
    indices, values = _entries(payload, keep)
    for i, (waiting, residual, momentum) in enumerate(_accumulate(gradients, feedback)):
        assert residual is not None
        chosen = _largest(waiting, keep[i])
        sent = waiting[chosen]
        indices[i].copy_(chosen)
        values[i].copy_(sent.clamp(-_FLOAT32_MAX, _FLOAT32_MAX).where(sent.isfinite(), sent))
        residual.copy_(waiting)
        residual[chosen] = sent - values[i]
        if masking and momentum is not None:
            momentum[chosen] = 0


def scatter_mean(
    payloads: Tensor,
    peers: int,
    keep: Sequence[int],
    output: Segments,
    divisor: float,
    scale: Sequence[float],
    status: Tensor,
) -> None:
    entries = [_entries(payload, keep) for payload in payloads.tensor_split(peers)]
    for indices, _ in entries:
        for index, size in zip(indices, output.layout.sizes):
            if (index[1:] <= index[:-1]).any() or (index < 0).any() or (index >= size).any():
                status |= DAMAGED
                return
    for i, tensor in enumerate(output.flat()):
        total = torch.zeros_like(tensor, dtype=output.layout.state_dtype)
        for indices, values in entries:
            total[indices[i].long()] += _divide(values[i].to(total.dtype), divisor) * scale[i]
        _write(tensor, total, status)


def flatten(
    gradients: Segments, feedback: Feedback, scale: Sequence[float], masking: bool, flat: Tensor
) -> None:
    parts = flat.split(list(gradients.layout.sizes))
    for i, (waiting, residual, momentum) in enumerate(_accumulate(gradients, feedback)):
        parts[i].copy_(waiting * scale[i])
        if residual is not None:
            residual.zero_()
        if masking and momentum is not None:
            momentum.zero_()


def unflatten(flat: Tensor, output: Segments, divisor: float, status: Tensor) -> None:
    for tensor, part in zip(output.flat(), flat.split(list(output.layout.sizes))):
        _write(tensor, _divide(part.to(output.layout.state_dtype), divisor), status)


def sum_squares(segments: Segments) -> Tensor:
    return torch.stack([tensor.double().square().sum() for tensor in segments.tensors])


def _accumulate(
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


def _largest(values: Tensor, count: int) -> Tensor:
    """The positions of the `count` largest magnitudes, in increasing order."""
    integer = torch.int64 if values.dtype is torch.float64 else torch.int32
    keys = values.view(integer) & torch.iinfo(integer).max
    if count == 0:
        return torch.empty(0, dtype=torch.int64, device=values.device)
    least = keys.topk(count, sorted=False).values.min()
    above = (keys > least).nonzero().flatten()
    tied = (keys == least).nonzero().flatten()[: count - len(above)]
    return torch.cat([above, tied]).sort().values


def _entries(payload: Tensor, keep: Sequence[int]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    indices, values = payload.view(torch.int32).tensor_split(2)
    return indices.split(list(keep)), values.view(torch.float32).split(list(keep))


def _divide(values: Tensor, divisor: float) -> Tensor:
    # Given a number, some devices multiply by its reciprocal, which rounds differently.
    return values / values.new_full((1,), divisor)


def _write(output: Tensor, values: Tensor, status: Tensor) -> None:
    output.copy_(values)
    status |= ~output.isfinite().all() * NON_FINITE
