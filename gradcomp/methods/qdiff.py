"""Q-diff, reconstructed from a talk by Adikari and Draper (2021)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.base import Options
from gradcomp.methods.exchanges import encode, gathering_pays
from gradcomp.methods.messages import from_messages, to_message
from gradcomp.methods.own_momentum import Temporal
from gradcomp.methods.quantizer import Packed
from gradcomp.protocol import Context, Exchange, gather_ragged
from gradcomp.segments import Layout, Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class QDiff(Temporal):
    """Quantizes each rank's momentum, which changes slowly, and sends the bits that have changed.

    Args:
        bits: From 1 to 3, for each element's level.
        momentum: None takes it from the wrapped SGD. A number is for any other optimizer, or for
            `average_`. The nearer it is to 1, the less is sent.
    """

    error_feedback = False
    without_momentum = "QSGD"

    def __init__(
        self, bits: int = 2, momentum: float | None = None, **options: Unpack[Options]
    ) -> None:
        self.bits = arguments.count("bits", bits, least=1, most=3)
        self.momentum = arguments.momentum(momentum)
        super().__init__(**options)

    def exchange(self, context: Context) -> Exchange:
        gradients, layout, size = context.gradients, context.gradients.layout, context.size
        if not gathering_pays(context, self.bits / 8 / layout.dtype.itemsize):
            yield from self.exchange_early(context)
            return
        packing = ops.Packing("gaussian", self.bits)
        coder, (feedback, scale) = Packed(packing), self.feedback(context)
        payload = encode(context, coder, gradients, feedback, key=0)

        # Every rank has every rank's last payload, as it was packed.
        copied = layout.derived(_copies, packing, size)
        copies = context.state("last payloads", copied, scaled=False)
        payloads = context.scratch(copied.numel, torch.uint8)
        by_rank = torch.cat(copies.old.tensors, 1, out=payloads.view(size, -1))
        payload ^= by_rank[context.rank]
        messages = yield from gather_ragged(to_message(coder, payload, layout))
        payloads ^= from_messages(context, coder, messages, [layout] * size)
        torch._foreach_copy_(copies.new.tensors, by_rank.split(list(coder.sizes(layout)), 1))
        coder.decode(payloads, size, gradients, context.divisor, scale, context.status)


def _copies(layout: Layout, packing: ops.Packing, ranks: int) -> Layout:
    shapes = (torch.Size((ranks, nbytes)) for nbytes in packing.sizes(layout))
    pairs = zip(layout.names, shapes)
    return Layout([Slot(name, shape, torch.uint8, layout.device) for name, shape in pairs])
