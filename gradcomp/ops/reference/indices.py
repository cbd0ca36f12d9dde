"""Lists of indices."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradcomp.ops.reference.bits import to_bits, to_bytes


def sections(size: int, count: int, width: int) -> tuple[int, int, int]:
    """The words of a list's values, of its indices' low bits, and of its marks."""
    low_bits = _low_bits(size, count)
    marks = count and count + (size - 1 >> low_bits)
    return count * (width - 1), -(-count * low_bits // 32), -(-marks // 32)


def pack(entries: Tensor, sizes: Sequence[int], keep: Sequence[int], payload: Tensor) -> None:
    for rows, low_bits, (values, lows, highs) in _lists(entries, sizes, keep, payload):
        indices = rows[:, 0].long()
        values.view(torch.int32).copy_(rows[:, 1:].flatten())
        lows.copy_(to_bytes(to_bits(indices, low_bits)))
        marks = (indices >> low_bits) + torch.arange(len(rows), device=rows.device)
        highs.copy_(to_bytes(highs.new_zeros(8 * len(highs)).index_fill_(0, marks, 1)))


def unpack(payloads: Tensor, sizes: Sequence[int], keep: Sequence[int], entries: Tensor) -> None:
    for rows, low_bits, (values, lows, highs) in _lists(entries, sizes, keep, payloads):
        count = len(rows)
        rows[:, 1:] = values.view(torch.int32).view_as(rows[:, 1:])
        marks = to_bits(highs, 8).nonzero().flatten()
        if len(marks) != count:
            rows[:, 0] = -1
            continue
        bits = to_bits(lows, 8)[: count * low_bits].view(count, low_bits).long()
        low = (bits << torch.arange(low_bits, device=rows.device)).sum(1)
        high = marks - torch.arange(count, device=rows.device)
        rows[:, 0] = (high << low_bits | low).clamp(max=2**31 - 1)


def _low_bits(size: int, count: int) -> int:
    return count and (size // count).bit_length() - 1


def _lists(
    entries: Tensor, sizes: Sequence[int], keep: Sequence[int], payload: Tensor
) -> Iterator[tuple[Tensor, int, Sequence[Tensor]]]:
    for rows, size in zip(entries.split(list(keep)), sizes):
        lengths = [4 * words for words in sections(size, *rows.shape)]
        part, payload = payload.tensor_split([sum(lengths)])
        if len(rows):
            yield rows, _low_bits(size, len(rows)), part.split(lengths)
