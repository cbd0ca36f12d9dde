"""The methods that round every element to a few bits."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from gradcomp import ops
from gradcomp.methods.coded import Coded
from gradcomp.methods.coder import Coder, EntropyCoder
from gradcomp.protocol import Route
from gradcomp.segments import Layout, Segments, Slot


class Quantizer(Coded):
    @abstractmethod
    def packing(self) -> ops.Packing: ...

    def route(self, slot: Slot) -> Route:
        shrinks = self.packing().bits < 8 * slot.dtype.itemsize
        return super().route(slot) if shrinks else self.exchange_small

    def coder(self, layout: Layout) -> Coder:
        return Packed(self.packing())


class Packed(Coder):
    def __init__(self, packing: ops.Packing) -> None:
        self._packing = packing
        self.varies = self.varies or packing.rule == "threshold"

    @property
    def bits(self) -> float:
        return self._packing.bits

    def for_means(self) -> Coder:
        # A mean is clipped already. Its largest elements are those that the ranks agree on.
        return type(self)(ops.Packing("ternary", 2)) if self._packing.rule == "ternary" else self

    def sizes(self, layout: Layout) -> Sequence[int]:
        return self._packing.sizes(layout)

    def encode(self, tensors: Segments, feedback: ops.Feedback, key: int, payload: Tensor) -> None:
        ops.pack(tensors, feedback, self._packing, key, payload)

    def decode(
        self,
        payloads: Tensor,
        peers: int,
        output: Segments,
        divisor: float,
        scale: Sequence[float],
        status: Tensor,
    ) -> None:
        ops.unpack_mean(payloads, peers, self._packing, output, divisor, scale, status)


class PackedAndCoded(Packed, EntropyCoder):
    def code(self, layout: Layout) -> ops.entropy.Code:
        scheme: Literal["zero_runs", "omega"]
        scheme = "zero_runs" if self._packing.rule == "ternary" else "omega"
        return ops.entropy.Code(scheme, self._packing.bits, layout.sizes, self.sizes(layout))
