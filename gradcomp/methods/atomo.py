"""Spectral ATOMO (Wang et al., 2018)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.allreduce import allreduce_waiting
from gradcomp.methods.coded import Coded, CodedOptions
from gradcomp.methods.coder import Coder
from gradcomp.methods.exchanges import gathering_pays
from gradcomp.methods.shards import Shards
from gradcomp.ops import lowrank
from gradcomp.ops.reference.common import accumulate, random_key
from gradcomp.protocol import Context, Exchange, Route
from gradcomp.segments import Layout, Segments, Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LEAST_SINGULAR_VALUE = 1e-7  # over the largest; a Gram matrix in float64 shows none below it


class Atomo(Coded):
    """Samples each matrix's singular triples, without bias and with the least variance.

    Args:
        rank: The triples that are sent. Vectors, and matrices that it would not shrink, go dense.
    """

    needs_shapes = True
    rounds_values = False

    def __init__(self, rank: int = 4, **options: Unpack[CodedOptions]) -> None:
        self.rank = arguments.count("rank", rank, least=1)
        super().__init__(**options)

    def route(self, slot: Slot) -> Route:
        return super().route(slot) if lowrank.shrinks(slot, self.rank) else self.exchange_small

    def coder(self, layout: Layout) -> Coder:
        return _Triples(self.rank, 8 * sum(_lengths(layout, self.rank)) / layout.numel)

    def prefers_sharded(self, ranks: int, gathered_cost: float) -> bool:
        return False  # every piece would need a right factor of its own

    def exchange(self, context: Context) -> Exchange:
        layout = context.gradients.layout
        if self.is_sharded(context.gradients.layout, context.size):
            pieces = layout.derived(Shards, context.size, context.rank).layout
            pays = sum(_lengths(pieces, self.rank)) < layout.nbytes
        else:
            pays = gathering_pays(context, sum(_lengths(layout, self.rank)) / layout.nbytes)
        if pays:
            return super().exchange(context)
        return allreduce_waiting(context, *self.feedback(context))


@dataclass(frozen=True)
class _Triples(Coder):
    """A tensor's part is its left factor, then its right one."""

    rank: int
    bits: float = 0.0

    def sizes(self, layout: Layout) -> Sequence[int]:
        lengths = _lengths(layout, self.rank)
        return [left + right for left, right in zip(lengths[::2], lengths[1::2])]

    def encode(self, tensors: Segments, feedback: ops.Feedback, key: int, payload: Tensor) -> None:
        layout = tensors.layout
        places = payload.split(_lengths(layout, self.rank))
        for i, (waiting, residual, _) in enumerate(accumulate(tensors, feedback)):
            matrix = waiting.view(-1, layout.row_lengths[i])
            draw = (random_key(key, layout.keys[i]) >> 11) / 2**53 if residual is None else None
            left, right = (
                place.view(waiting.dtype).view(self.rank, -1) for place in places[2 * i : 2 * i + 2]
            )
            if len(matrix) <= matrix.shape[1]:
                _factorise(matrix, draw, left, right)
            else:
                _factorise(matrix.t(), draw, right, left)
            if residual is not None:
                torch.addmm(matrix, left.t(), right, alpha=-1, out=residual.view_as(matrix))

    def decode(
        self,
        payloads: Tensor,
        peers: int,
        output: Segments,
        divisor: float,
        scale: Sequence[float],
        status: Tensor,
    ) -> None:
        parts = payloads.view(peers, -1).split(_lengths(output.layout, self.rank), 1)
        left, right = (
            torch.cat([part.flatten() for part in parts[side::2]]).view(output.layout.state_dtype)
            for side in (0, 1)
        )
        factors = lowrank.Factors(peers * self.rank, left, right)
        lowrank.reconstruct(factors, output, divisor, scale, status)


def _lengths(layout: Layout, rank: int) -> list[int]:
    """The bytes of each tensor's left factor, and then of its right one."""
    pairs = zip(*(side.sizes for side in lowrank.factor_layouts(layout, rank)))
    return [size * layout.state_dtype.itemsize for size in itertools.chain(*pairs)]


def _factorise(wide: Tensor, draw: float | None, left: Tensor, right: Tensor) -> None:
    """With the triples that a uniform `draw` samples, or else with the largest.

    The Gram matrix gives the left vectors, at a small part of the cost of a whole SVD.
    """
    largest, rank = wide.abs().amax(), len(left)
    matrix = (wide.double() / largest).nan_to_num_(0, 0, 0)
    gram = matrix @ matrix.t()
    squares, vectors = (each.flip(-1) for each in torch.linalg.eigh(gram))
    values = squares.clamp(min=0).sqrt()
    values *= values > _LEAST_SINGULAR_VALUE * values[0]

    # Points a unit apart pick each triple with its own chance, and always `rank` of them.
    chances = (values > 0).double() if draw is None else _chances(values, rank)
    points = torch.arange(rank, dtype=torch.float64, device=wide.device) + (draw or 0.0)
    picked = torch.searchsorted(chances.cumsum(0), points, right=True)
    weights = torch.cat([chances, chances.new_full((1,), torch.inf)])[picked].reciprocal()
    basis = vectors.t()[picked.clamp(max=len(values) - 1)] * (gram.diagonal() > 0)
    left.copy_(basis)
    right.copy_(basis @ matrix * weights.unsqueeze(1) * largest)


def _chances(values: Tensor, budget: int) -> Tensor:
    """min(1, value / limit), with the limit at which they sum to `budget`. Values must decrease."""
    tails = torch.cat([values.flip(0).cumsum(0).flip(0), values.new_zeros(1)])[:budget]
    limit = (tails / (budget - torch.arange(len(tails), device=values.device))).min()
    return (values / limit).clamp(max=1).where(values > 0, 0)
