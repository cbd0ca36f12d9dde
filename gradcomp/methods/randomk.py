"""Random-k with error feedback."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.allreduce import allreduce_waiting
from gradcomp.methods.base import Method, Options
from gradcomp.methods.coder import Coder
from gradcomp.methods.entries import Entries, as_bytes, counts
from gradcomp.methods.exchanges import call_key
from gradcomp.methods.feedback import feedback_for
from gradcomp.protocol import AllReduce, Context, Exchange
from gradcomp.segments import Layout, Segments

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RandomK(Method):
    """All ranks send the same random entries, so no indices travel, and keep the rest for later.

    Args:
        density: The fraction of each tensor that is sent.
        seed: Chooses the entries.
    """

    pipelines = True

    def __init__(self, density: float = 0.1, *, seed: int = 0, **options: Unpack[Options]) -> None:
        self.density = arguments.density(density)
        self.seed = arguments.count("seed", seed)
        super().__init__(**options)

    def compensated(self) -> Method:
        return self  # its sum loses nothing

    def coder(self, layout: Layout) -> Coder:
        """For ranks that talk to neighbours. It sends indices too, as other sparse codecs do."""
        return _Sampled(self.density)

    def exchange(self, context: Context) -> Exchange:
        gradients, (feedback, scale) = context.gradients, feedback_for(context)
        keep = counts(gradients.layout.sizes, self.density)
        shares = [torch.float32.itemsize * count for count in keep]
        if keep == gradients.layout.sizes or sum(shares) >= gradients.layout.nbytes:
            yield from allreduce_waiting(context, feedback, scale)
            return
        payload = context.scratch(ops.ENTRY_BYTES * sum(keep), torch.uint8)
        ops.sample(gradients, feedback, keep, payload, call_key(self.seed, context.step))
        values = payload.view(torch.float32)[1::2]
        flat = context.scratch(len(values), torch.float32).copy_(values)
        values.copy_((yield AllReduce(flat, shares)))
        ops.scatter_mean(payload, 1, keep, gradients, context.divisor, scale, context.status)


class _Sampled(Entries):
    def choose(self, tensors: Segments, feedback: ops.Feedback, key: int) -> Tensor:
        entries = self.room(tensors.layout)
        ops.sample(tensors, feedback, self.keep(tensors.layout), as_bytes(entries), key)
        return entries
