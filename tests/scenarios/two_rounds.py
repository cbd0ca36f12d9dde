"""A method in plain torch with several rounds and payloads of varying size."""

import torch

import gradcomp
from gradcomp.protocol import AllReduce, gather_ragged


class TwoRounds(gradcomp.Method):
    """Agrees on a mean magnitude, then averages only the entries that are above it."""

    def exchange(self, context):
        parts = context.gradients.flat()
        flat = torch.cat(parts)
        total = yield AllReduce(flat.abs() / context.size, followed=True)
        indices = (flat.abs() > total.mean()).nonzero().flatten()
        entries = torch.stack([indices.float(), flat[indices]], dim=1)
        result = torch.zeros_like(flat)
        for theirs in (yield from gather_ragged(entries.view(torch.uint8).flatten())):
            indices, values = theirs.view(torch.float32).view(-1, 2).t()
            result[indices.long()] += values / context.divisor
        for part, values in zip(parts, result.split(list(context.gradients.layout.sizes))):
            part.copy_(values)
