"""Ways to choose entries, and their mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp.ops.feedback import Feedback
from gradcomp.ops.reference.common import LEAST_SCALE, accumulate, divide, draw, random_key, write
from gradcomp.protocol import DAMAGED
from gradcomp.segments import Segments

_FLOAT32_MAX = torch.finfo(torch.float32).max


def select(
    gradients: Segments, feedback: Feedback, keep: Sequence[int], masking: bool, payload: Tensor
) -> None:
    indices, values = _entries(payload, keep)
    for i, (waiting, residual, momentum) in enumerate(accumulate(gradients, feedback)):
        chosen = _largest(waiting, keep[i])
        _take(waiting, chosen, indices[i], values[i], residual)
        if masking and momentum is not None:
            momentum[chosen] = 0


def sample(
    gradients: Segments, feedback: Feedback, keep: Sequence[int], key: int, payload: Tensor
) -> None:
    indices, values = _entries(payload, keep)
    for i, (waiting, residual, _) in enumerate(accumulate(gradients, feedback)):
        size, count = len(waiting), keep[i]
        draws = draw(random_key(key, gradients.layout.keys[i]), count + 1, waiting.device)
        edges = torch.arange(count + 1, device=waiting.device) * size // max(1, count)
        chosen = edges[:-1] + (draws[:-1] * edges.diff() >> 32) + (draws[-1] * size >> 32)
        _take(waiting, (chosen % max(1, size)).sort().values, indices[i], values[i], residual)
        values[i][:1].masked_fill_(~waiting.isfinite().all(), torch.nan)


def thin(
    gradients: Segments, gain: Sequence[float], keep: Sequence[int], key: int, payload: Tensor
) -> None:
    indices, values = _entries(payload, keep)
    for i, (waiting, _, _) in enumerate(accumulate(gradients, Feedback(gain))):
        draws = draw(random_key(key, gradients.layout.keys[i]), len(waiting), waiting.device)
        divisors = (draws >> 9) + 1
        priorities = waiting / divisors
        chosen = _largest(priorities, keep[i])
        others = priorities.abs().index_fill(0, chosen, 0)
        floor = torch.cat([others, others.new_zeros(1)]).max() * 2.0**23
        sent = priorities[chosen] * divisors[chosen]
        indices[i].copy_(chosen)
        values[i].copy_(_entry_values(sent.abs().maximum(floor).copysign(sent)))


def add_entries(
    payload: Tensor, keep: Sequence[int], state: Segments, scale: Sequence[float]
) -> None:
    for tensor, index, value, factor in zip(state.flat(), *_entries(payload, keep), scale):
        inside = (index >= 0) & (index < len(tensor))
        tensor[index[inside].long()] += value[inside].to(tensor.dtype) * factor


def scatter_mean(
    payloads: Tensor,
    peers: int,
    keep: Sequence[int],
    output: Segments,
    divisor: float,
    scale: Sequence[float],
    status: Tensor,
    base: tuple[Segments, Sequence[float]] | None,
) -> None:
    entries = [_entries(payload, keep) for payload in payloads.tensor_split(peers)]
    for indices, _ in entries:
        for index, size in zip(indices, output.layout.sizes):
            if (index[1:] <= index[:-1]).any() or (index < 0).any() or (index >= size).any():
                status |= DAMAGED
                return
    bases = base[0].flat() if base else []
    for i, tensor in enumerate(output.flat()):
        total = torch.zeros_like(tensor, dtype=output.layout.state_dtype)
        for indices, values in entries:
            total[indices[i].long()] += divide(values[i].to(total.dtype), divisor) * scale[i]
        if base:
            total += bases[i].masked_fill(bases[i].abs() < LEAST_SCALE[total.dtype], 0) * base[1][i]
        write(tensor, total, status)


def _take(
    waiting: Tensor, chosen: Tensor, indices: Tensor, values: Tensor, residual: Tensor | None
) -> None:
    assert residual is not None
    sent = waiting[chosen]
    indices.copy_(chosen)
    values.copy_(_entry_values(sent))
    residual.copy_(waiting)
    residual[chosen] = sent - values


def _entry_values(values: Tensor) -> Tensor:
    return values.clamp(-_FLOAT32_MAX, _FLOAT32_MAX).where(values.isfinite(), values)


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
    indices, values = payload.view(torch.int32)[::2], payload.view(torch.float32)[1::2]
    return indices.split(list(keep)), values.split(list(keep))
