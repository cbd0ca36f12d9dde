"""Takes gradients in whatever form they come, and sorts out their results."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp.engine.flight import to_bytes, to_payload
from gradcomp.engine.source import Outcome
from gradcomp.protocol import AllGather, Round
from gradcomp.segments import Layout, MisfitError, Segments, Slot


@dataclass(frozen=True)
class Census:
    """What the ranks hold in this step. Bit i stands for the plan's i-th tensor."""

    stale: bool  # some rank needs a new plan
    dense: int  # some rank has a dense gradient
    sparse: int  # some rank has a sparse one
    nbytes: int


class Intake:
    """Most gradients are used where they lie. The others get a dense stand-in."""

    def __init__(self) -> None:
        self._count = 0
        self.misfit = False  # whether some tensor's shape, type or device was not its slot's
        self._addresses: set[int] = set()
        self._in_place: list[Tensor] = []
        # Position in the plan, slot, the gradient as it was given, and its stand-in.
        self._stand_ins: list[tuple[int, Slot, Tensor | None, Tensor]] = []

    def take(self, layout: Layout, given: Sequence[Tensor | None]) -> Segments:
        """Call it for each bucket, in the plan's order."""
        try:
            segments = Segments(layout, given)
            addresses = set(segments.pointers)
            if len(addresses) < len(layout) or not self._addresses.isdisjoint(addresses):
                raise MisfitError("two gradients share memory")
            self._addresses |= addresses
        except MisfitError:
            segments = Segments(layout, list(self._one_by_one(layout, given)))
        self._count += len(layout)
        self._in_place += segments.tensors
        return segments

    def _one_by_one(self, layout: Layout, given: Sequence[Tensor | None]) -> Iterator[Tensor]:
        for position, (slot, gradient) in enumerate(zip(layout.slots, given), self._count):
            if gradient is not None and not slot.describes(gradient):
                self.misfit, gradient = True, None
            if (
                gradient is not None
                and slot.is_flat(gradient)
                and gradient.data_ptr() not in self._addresses
            ):
                self._addresses.add(gradient.data_ptr())
                yield gradient
                continue
            stand_in = slot.empty()
            if gradient is None:
                stand_in.zero_()
            elif gradient.layout is torch.strided:
                stand_in.copy_(gradient.detach())
            else:
                stand_in.zero_().add_(gradient.detach())
            self._stand_ins.append((position, slot, gradient, stand_in))
            yield stand_in

    def census(self, stale: bool) -> Generator[Round, Tensor, Census]:
        """The round in which ranks tell each other what they hold: two bits a tensor, and one."""
        count = self._count
        dense, sparse = (1 << count) - 1, 0
        for position, _, gradient, _ in self._stand_ins:
            if gradient is None or gradient.layout is not torch.strided:
                dense ^= 1 << position
                sparse |= (gradient is not None) << position
        width = count // 4 + 1
        bits = (sparse << count | dense) << 1 | (stale or self.misfit)
        gathered = to_bytes((yield AllGather(to_payload(bits.to_bytes(width, "little")))))
        for start in range(0, len(gathered), width):
            bits |= int.from_bytes(gathered[start : start + width], "little")
        return Census(bool(bits & 1), bits >> 1 & (1 << count) - 1, bits >> 1 + count, width)

    def deliver(self, census: Census, outcome: Outcome) -> None:
        # Kernels write behind autograd's back, and it should notice as it would any other write.
        torch.autograd.graph.increment_version(self._in_place)
        for position, slot, _, result in self._stand_ins:
            if census.dense >> position & 1:
                outcome.replaced[slot.name] = result
            elif census.sparse >> position & 1:
                outcome.replaced[slot.name] = result.to_sparse(min(1, result.dim()))
        outcome.unused = self.unused(census)

    def write_back(self) -> None:
        """For tensors that were changed on this rank alone, and so need no census."""
        torch.autograd.graph.increment_version(self._in_place)
        for *_, given, stand_in in self._stand_ins:
            if given is not None:
                given.detach().copy_(stand_in)

    def unused(self, census: Census) -> set[str]:
        held = census.dense | census.sparse
        return {slot.name for position, slot, *_ in self._stand_ins if not held >> position & 1}
