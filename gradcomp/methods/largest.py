"""The exchange of each tensor's largest entries, which TopK and DGC share."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradcomp import ops
from gradcomp.methods.allreduce import allreduce_flat, allreduce_waiting, early_divisor
from gradcomp.methods.coded import Coded
from gradcomp.methods.coder import Coder
from gradcomp.methods.exchanges import encode
from gradcomp.protocol import Context, Exchange
from gradcomp.segments import Layout, Segments


class Sparsifier(Coded):
    error_feedback = True
    density: float

    def prefers_sharded(self, ranks: int, gathered_cost: float) -> bool:
        # Late, since a second selection keeps only one rank's worth of all the ranks' entries.
        return gathered_cost > (0.5 if ranks > 16 else 1)

    def pays(self, context: Context, density: float) -> bool:
        """Whether entries at this density move no more than a ring allreduce of the bucket."""
        layout = context.gradients.layout
        payload_bytes = ops.ENTRY_BYTES * sum(entries(layout.sizes, density))
        if self._is_sharded(context):
            return payload_bytes < layout.nbytes
        return context.size == 1 or context.size * payload_bytes <= 2 * layout.nbytes

    def send_largest(self, context: Context, density: float, masking: bool = False) -> Exchange:
        layout, coder = context.gradients.layout, Largest(density, masking)
        if entries(layout.sizes, density) == layout.sizes:
            return allreduce_waiting(context, *self.feedback(context), masking)
        if self._exchange_choice or self.pays(context, density):
            return self.send(context, coder, self._is_sharded(context))
        return self._send_with_zeros(context, coder)

    def _is_sharded(self, context: Context) -> bool:
        # By the final density, so that no stage of a ramp leaves a shard's residual behind.
        return self.is_sharded(context, 8 * ops.ENTRY_BYTES * self.density)

    def _send_with_zeros(self, context: Context, coder: Coder) -> Exchange:
        layout, (feedback, scale) = context.gradients.layout, self.feedback(context)
        payload = encode(context, coder, context.gradients, feedback, key=0)
        flat = context.scratch(layout.numel, layout.dtype)
        coder.decode(payload, 1, layout.parts(flat), early_divisor(context), scale, context.status)
        return allreduce_flat(context, flat)


@dataclass(frozen=True)
class Largest(Coder):
    density: float
    masking: bool

    def sizes(self, layout: Layout) -> Sequence[int]:
        return [ops.ENTRY_BYTES * count for count in entries(layout.sizes, self.density)]

    def encode(self, tensors: Segments, feedback: ops.Feedback, key: int, payload: Tensor) -> None:
        keep = entries(tensors.layout.sizes, self.density)
        ops.select(tensors, feedback, keep, payload, self.masking)

    def decode(
        self,
        payloads: Tensor,
        peers: int,
        output: Segments,
        divisor: float,
        scale: Sequence[float],
        status: Tensor,
    ) -> None:
        keep = entries(output.layout.sizes, self.density)
        ops.scatter_mean(payloads, peers, keep, output, divisor, scale, status)


@functools.lru_cache(maxsize=256)
def entries(sizes: tuple[int, ...], density: float) -> tuple[int, ...]:
    # Just under the product, or 7% of 100 would round up to 8.
    return tuple(min(size, max(1, math.ceil(size * density * (1 - 1e-14)))) for size in sizes)
