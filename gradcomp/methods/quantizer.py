"""The methods that round every element to a few bits."""

from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from gradcomp import ops
from gradcomp.methods.coded import Coded
from gradcomp.methods.coder import Coder
from gradcomp.protocol import Context, Exchange, Route
from gradcomp.segments import Layout, Segments, Slot


class Quantizer(Coded):
    @abstractmethod
    def packing(self) -> ops.Packing: ...

    def route(self, slot: Slot) -> Route:
        shrinks = self.packing().bits < 8 * slot.dtype.itemsize
        return super().route(slot) if shrinks else self.exchange_small

    def exchange(self, context: Context) -> Exchange:
        packing = self.packing()
        return self.send(context, Packed(packing), self.is_sharded(context, packing.bits))


class Packed(Coder):
    def __init__(self, packing: ops.Packing) -> None:
        self._packing = packing
        self.has_few_bits_set = packing.rule == "threshold"

    def for_means(self) -> Coder:
        # A mean is clipped already. Its largest elements are those that the ranks agree on.
        return Packed(ops.Packing("ternary", 2)) if self._packing.rule == "ternary" else self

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
