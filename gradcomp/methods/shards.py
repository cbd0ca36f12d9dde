"""Cuts each tensor of a bucket among the ranks.

A cut depends on the tensor and the world size alone, so that a shard's state can be keyed by name.
"""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from gradcomp import ops
from gradcomp.segments import Layout, Parts, Segments, Slot, State

Item = TypeVar("Item")

_LEAST_PIECE = 2048  # elements, so that a piece's header stays a small part of it
_LONGEST_ROW = 16384  # longer rows are cut, if there are too few to go round


class Shards:
    """`layout` has all pieces, rank after rank. `owned` has one rank's, as its state's type."""

    def __init__(self, whole: Layout, size: int, rank: int) -> None:
        by_owner: list[list[tuple[int, Slot]]] = [[] for _ in range(size)]
        for source, slot in enumerate(whole.slots):
            # Small tensors have few pieces, which should not all fall to the same ranks.
            first = zlib.crc32(slot.name.encode(errors="replace"))
            for owner, piece in enumerate(_pieces(slot, size), first):
                by_owner[owner % size].append((source, piece))
        self._sources, pieces = zip(*itertools.chain(*by_owner))
        self._starts = [piece.start for piece in pieces]
        self._count = len(whole)
        self._edges = [0, *itertools.accumulate(map(len, by_owner))]
        self.layout = Layout(pieces)
        mine = [dataclasses.replace(piece, dtype=whole.state_dtype) for _, piece in by_owner[rank]]
        self.owned = Layout(mine) if mine else None

    @functools.cached_property
    def by_owner(self) -> list[Layout | None]:
        runs = (self.layout.slots[start:stop] for start, stop in itertools.pairwise(self._edges))
        return [Layout(run) if run else None for run in runs]

    def cut(self, segments: Segments) -> Segments:
        return Parts(self.layout, segments.tensors, self._sources, self._starts)

    def cut_feedback(self, feedback: ops.Feedback) -> ops.Feedback:
        residual, momentum = (
            state and State(*map(self.cut, state))
            for state in (feedback.residual, feedback.momentum)
        )
        gain, beta = self.spread(feedback.gain), self.spread(feedback.beta)
        return ops.Feedback(gain, residual, momentum, beta, self.spread(feedback.nesterov))

    def spread(self, by_tensor: Sequence[Item]) -> Sequence[Item]:
        return [by_tensor[source] for source in self._sources] if by_tensor else ()

    def sum_by_rank(self, by_piece: Sequence[int]) -> list[int]:
        return [sum(by_piece[start:stop]) for start, stop in itertools.pairwise(self._edges)]

    def sum_by_tensor(self, by_piece: Sequence[int]) -> list[int]:
        sums = [0] * self._count
        for source, value in zip(self._sources, by_piece):
            sums[source] += value
        return sums


def _pieces(slot: Slot, size: int) -> Iterator[Slot]:
    """At most `size`. Each is whole rows or a part of one, since some scales belong to rows."""
    row = slot.row_length
    rows = slot.numel // row
    if rows == 1 or (rows < size and row > _LONGEST_ROW):
        for first in range(0, slot.numel, row):
            for start, stop in _runs(row, _LEAST_PIECE, size // rows):
                shape = torch.Size((stop - start,))
                yield Slot(slot.name, shape, slot.dtype, slot.device, start=first + start)
    else:
        for start, stop in _runs(rows, -(-_LEAST_PIECE // row), size):
            shape = torch.Size((stop - start, *slot.row_shape))
            yield dataclasses.replace(slot, shape=shape, row=row, start=start * row)


def _runs(length: int, unit: int, most: int) -> Iterator[tuple[int, int]]:
    """Cuts range(length) into at most `most` nearly equal runs, at multiples of `unit`."""
    units = -(-length // unit)
    count = min(most, units)
    return itertools.pairwise(min(length, units * i // count * unit) for i in range(count + 1))
