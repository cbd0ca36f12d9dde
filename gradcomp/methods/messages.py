"""Payloads that travel shortened. Each message ends in a checksum, since one wrong bit in it could
move every value that follows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp.methods.coder import Coder
from gradcomp.ops.backend import aligned
from gradcomp.protocol import DAMAGED, Context
from gradcomp.segments import Layout

_WORD = 4


def to_message(coder: Coder, payload: Tensor, layout: Layout | None) -> Tensor:
    """No layout stands for a shard that is empty."""
    if layout is None:
        return payload
    body = coder.shorten(payload, layout)
    return torch.cat([body, _checksum(body).view(torch.uint8)])


def from_messages(
    context: Context, coder: Coder, messages: Sequence[Tensor], layouts: Sequence[Layout | None]
) -> Tensor:
    """The payloads, end to end. They hold rubbish if this sets DAMAGED in the context's status."""
    sizes = [0 if layout is None else sum(coder.sizes(layout)) for layout in layouts]
    payloads, status = context.scratch(sum(sizes), torch.uint8), context.status
    for message, payload, layout in zip(messages, payloads.split(sizes), layouts):
        if len(message) % _WORD or (len(message) == 0) != (layout is None):
            status |= DAMAGED
        elif layout is not None:
            body, checksum = aligned(message).tensor_split([-_WORD])
            status |= (_checksum(body) != checksum.view(torch.int32)) * DAMAGED
            coder.restore(body, payload, layout, status)
    return payloads


def _checksum(body: Tensor) -> Tensor:
    """The sum of its words and their number, modulo 2^32."""
    words = body.view(torch.int32)
    return words.sum(0, keepdim=True, dtype=torch.int32) + len(words)
