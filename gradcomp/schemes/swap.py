"""One bucket's trade with a rank's neighbours."""

from collections.abc import Generator, Mapping
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods.exchanges import call_key, encode, key_for
from gradcomp.methods.messages import from_messages, to_message
from gradcomp.protocol import Context, Neighbours, Round, swap_ragged
from gradcomp.schemes.pairing import Codec
from gradcomp.segments import Segments, State


class Heard(NamedTuple):
    """The mean of what some neighbours sent, and the sum of their weights."""

    weight: float
    values: Segments


class Swap:
    """Making it encodes the context's tensors, plus the old side of any `residual`.

    With a residual a codec rounds to the nearest, and the new side gets what was not sent.
    """

    def __init__(self, context: Context, codec: Codec | None, residual: State | None) -> None:
        self._context, values = context, context.gradients
        self._layout = layout = values.layout
        self._ones = [1.0] * len(layout)
        self._coder = None if codec is None else codec.coder(layout)
        feedback = ops.Feedback(self._ones, residual)
        if codec is None or self._coder is None:
            flat = context.scratch(layout.numel, layout.dtype)
            ops.flatten(values, feedback, self._ones, flat)
            self._payload = flat.view(torch.uint8)
        else:
            # Draws that differ average out, but under a residual they would part equal models.
            key = call_key(codec.seed, context.step) if residual else key_for(context, codec.seed)
            self._payload = encode(context, self._coder, values, feedback, key)
        self.own = self._decode(self._payload, 1)  # with the bits that neighbours will get

    def rounds(self, neighbours: Mapping[int, float]) -> Generator[Round, Tensor, list[Heard]]:
        """A run of neighbours with one weight is decoded in one pass."""
        context, coder, payload, peers = self._context, self._coder, self._payload, [*neighbours]
        if coder is not None and coder.varies:
            messages = yield from swap_ragged(to_message(coder, payload, self._layout), peers)
            answer = from_messages(context, coder, messages, [self._layout] * len(peers))
        else:
            sizes = [len(payload)] * len(peers)
            shares = None if coder is None else coder.sizes(self._layout)
            room = context.scratch(sum(sizes), torch.uint8)
            answer = yield Neighbours(payload, shares, peers=peers, sizes=sizes, room=room)
        weights = neighbours.values()
        runs = [[w] for w in weights] if coder is None else [[*r] for _, r in groupby(weights)]
        parts = answer.split([len(run) * len(payload) for run in runs])
        return [Heard(sum(run), self._decode(part, len(run))) for run, part in zip(runs, parts)]

    def _decode(self, payloads: Tensor, count: int) -> Segments:
        context, layout = self._context, self._layout
        if self._coder is None:
            return layout.parts(payloads.view(layout.dtype))
        mean = wide_scratch(context)  # or sums over the ranks would not cancel
        self._coder.decode(payloads, count, mean, count, self._ones, context.status)
        return mean


def wide_scratch(context: Context) -> Segments:
    """Room for the context's tensors in the type of state, for this step alone."""
    layout = context.gradients.layout
    wide = layout.retyped(layout.state_dtype)
    return wide.parts(context.scratch(wide.numel, wide.dtype))
