"""The payload of the sparse methods: each tensor's list of indices, and the values at those."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods.coded import Coded
from gradcomp.methods.coder import Coder
from gradcomp.segments import Layout, Segments, Slot, State

_TYPICAL = Layout([Slot("", torch.Size((1 << 24,)), torch.float32, torch.device("cpu"))])


@dataclasses.dataclass(frozen=True)
class Entries(Coder):
    """Of the largest magnitudes. Values are float32, or else what `values` makes of them."""

    density: float
    values: Coded | None = None
    masking: bool = False

    @property
    def bits(self) -> float:
        keep = counts(_TYPICAL.sizes, self.density)
        index_bits = 32 * ops.indices.words(_TYPICAL.sizes, keep, 1)[0] / keep[0]
        value_bits = 32 if self.values is None else self.values.coder(_TYPICAL).bits
        return self.density * (index_bits + value_bits)

    def keep(self, layout: Layout) -> tuple[int, ...]:
        return counts(layout.sizes, self.density)

    def sizes(self, layout: Layout) -> Sequence[int]:
        return layout.derived(_sizes, self.density, self.values)

    def encode(self, tensors: Segments, feedback: ops.Feedback, key: int, payload: Tensor) -> None:
        self.write(self.choose(tensors, feedback, key), tensors.layout, feedback, payload)

    def decode(
        self,
        payloads: Tensor,
        peers: int,
        output: Segments,
        divisor: float,
        scale: Sequence[float],
        status: Tensor,
    ) -> None:
        entries = as_bytes(self.read(payloads, peers, output.layout, status))
        ops.scatter_mean(entries, peers, self.keep(output.layout), output, divisor, scale, status)

    def choose(self, tensors: Segments, feedback: ops.Feedback, key: int) -> Tensor:
        """The entries to send, as int32 rows of an index and the bits of a value."""
        entries = self.room(tensors.layout)
        ops.select(tensors, feedback, self.keep(tensors.layout), as_bytes(entries), self.masking)
        return entries

    def room(self, layout: Layout) -> Tensor:
        return torch.empty(sum(self.keep(layout)), 2, dtype=torch.int32, device=layout.device)

    def write(
        self, entries: Tensor, layout: Layout, feedback: ops.Feedback, payload: Tensor
    ) -> None:
        """What the values lose in rounding goes back to the new residual."""
        keep = self.keep(layout)
        if self.values is None:
            ops.indices.pack(entries, layout.sizes, keep, payload)
            return
        assert feedback.residual is not None
        chosen, ones = layout.derived(_of_values, self.density, 1), [1.0] * len(layout)
        lengths = layout.derived(_lengths, self.density, self.values)
        rounded, listed = (payload.new_empty(sum(lengths[start::2])) for start in (0, 1))
        indices, values = entries.t().contiguous()
        errors = torch.empty_like(values), torch.zeros_like(values)
        given, new, old = (chosen.parts(each.view(torch.float32)) for each in (values, *errors))
        self.values.coder(chosen).encode(given, ops.Feedback(ones, State(old, new)), 0, rounded)
        lost = torch.stack([indices, errors[0]], 1)
        ops.add_entries(as_bytes(lost), keep, feedback.residual.new, ones)
        ops.indices.pack(indices.view(-1, 1), layout.sizes, keep, listed)
        parts = zip(rounded.split(lengths[::2]), listed.split(lengths[1::2]))
        torch.cat(list(itertools.chain(*parts)), out=payload)

    def read(self, payloads: Tensor, peers: int, layout: Layout, status: Tensor) -> Tensor:
        """All peers' entries, which `ops.scatter_mean` checks."""
        keep = self.keep(layout)
        if self.values is None:
            return ops.indices.unpack(payloads, peers, layout.sizes, keep, width=2)
        chosen = layout.derived(_of_values, self.density, peers)
        parts = payloads.view(peers, -1).split(
            layout.derived(_lengths, self.density, self.values), 1
        )
        rounded, listed = (torch.cat(parts[start::2], 1).flatten() for start in (0, 1))
        values = payloads.new_empty(chosen.numel, dtype=torch.float32)
        ones = [1.0] * len(chosen)
        self.values.coder(chosen).decode(rounded, 1, chosen.parts(values), 1, ones, status)
        indices = ops.indices.unpack(listed, peers, layout.sizes, keep, width=1)
        return torch.stack([indices.flatten(), values.view(torch.int32)], 1)


def as_bytes(entries: Tensor) -> Tensor:
    return entries.view(-1).view(torch.uint8)


@functools.lru_cache(maxsize=256)
def counts(sizes: tuple[int, ...], density: float) -> tuple[int, ...]:
    # Just under the product, or 7% of 100 would round up to 8.
    return tuple(min(size, max(1, math.ceil(size * density * (1 - 1e-14)))) for size in sizes)


def _of_values(layout: Layout, density: float, peers: int) -> Layout:
    """A vector for each tensor's chosen values, peer after peer."""
    pairs = zip(layout.names, counts(layout.sizes, density))
    slots = [Slot(name, torch.Size((k,)), torch.float32, layout.device) for name, k in pairs]
    return Layout(slots * peers)


def _lengths(layout: Layout, density: float, values: Coded) -> list[int]:
    """The bytes of each tensor's values, and then of its indices."""
    chosen = layout.derived(_of_values, density, 1)
    listed = (4 * words for words in ops.indices.words(layout.sizes, chosen.sizes, 1))
    return list(itertools.chain(*zip(values.coder(chosen).sizes(chosen), listed)))


def _sizes(layout: Layout, density: float, values: Coded | None) -> list[int]:
    if values is None:
        keep = counts(layout.sizes, density)
        return [4 * words for words in ops.indices.words(layout.sizes, keep, 2)]
    lengths = _lengths(layout, density, values)
    return [first + second for first, second in zip(lengths[::2], lengths[1::2])]
