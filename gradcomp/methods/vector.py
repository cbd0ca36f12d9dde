"""A bucket's tensors as one vector, whose state is still kept by tensor."""

import torch
from torch import Tensor

from gradcomp.methods.exchanges import SHARD_RESIDUAL
from gradcomp.protocol import Context
from gradcomp.segments import Layout, Parts, Segments, Slot, State


class Vector:
    """It lasts as long as its bucket's layout does, and goes by the first tensor's name."""

    def __init__(self, tensors: Layout) -> None:
        shape = torch.Size((tensors.numel,))
        self.layout = Layout([Slot(tensors.names[0], shape, tensors.dtype, tensors.device)])
        self._has_settled = False

    def state(self, context: Context, piece: str, part: Layout, **use: bool) -> State:
        """For `part` of the vector. State of any other shape is kept as it is."""
        (slot,) = part.slots
        if len(slot.shape) > 1:
            return context.state(piece, part, **use)
        old, new = _by_tensor(context, piece, slot.dtype, **use)
        if piece == SHARD_RESIDUAL and not self._has_settled:
            _reclaim(context, old, slot)
            self._has_settled = True
        # An unused tensor's state stays put, and must not take the others' place in a selection.
        tensors = context.gradients.layout
        if not context.unused.isdisjoint(tensors.names):
            old = context.scratch(len(old), old.dtype).copy_(old)
            for name, stretch in zip(tensors.names, old.split(list(tensors.sizes))):
                if name in context.unused:
                    stretch.zero_()
        return State(*(Parts(part, [side], [0], [slot.start]) for side in (old, new)))


def _by_tensor(context: Context, piece: str, dtype: torch.dtype, **use: bool) -> list[Tensor]:
    """Both sides of a piece, each as one vector."""

    def joined(side: Segments) -> Tensor:
        return side.tensors[0].as_strided((side.layout.numel,), (1,))

    layout = context.gradients.layout.retyped(dtype, adjoining=True)
    return list(map(joined, context.state(piece, layout, **use)))


def _reclaim(context: Context, held: Tensor, shard: Slot) -> None:
    """A new tensor moves the shards. What this rank held for others joins its own residual, on
    both sides, since the step may yet be dropped.
    """
    residuals = _by_tensor(context, "residual", context.gradients.dtype)
    for outside in (slice(shard.start), slice(shard.start + shard.numel, None)):
        for residual in residuals:
            residual[outside].add_(held[outside], alpha=context.size)
        held[outside] = 0
