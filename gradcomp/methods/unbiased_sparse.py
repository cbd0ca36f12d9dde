"""Unbiased sparsification (Wangni et al., 2018)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from gradcomp import ops
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.coder import EntropyCoder
from gradcomp.methods.entries import Entries, as_bytes
from gradcomp.methods.sparsifier import Sparsifier
from gradcomp.segments import Layout, Segments

if TYPE_CHECKING:
    from typing_extensions import Unpack


class UnbiasedSparse(Sparsifier):
    """Keeps each entry with a chance that follows its magnitude, and divides it by that chance.

    Args:
        density: The fraction of each tensor that is sent.
    """

    error_feedback = False

    def __init__(self, density: float = 0.1, **options: Unpack[CodedOptions]) -> None:
        super().__init__(density, None, **options)

    def coder(self, layout: Layout) -> Entries:
        return _Thinned(self.density)


class _Thinned(Entries, EntropyCoder):
    def choose(self, tensors: Segments, feedback: ops.Feedback, key: int) -> Tensor:
        if feedback.residual:
            return super().choose(tensors, feedback, key)
        entries = self.room(tensors.layout)
        ops.thin(tensors, feedback.gain, self.keep(tensors.layout), as_bytes(entries), key)
        return entries

    def code(self, layout: Layout) -> ops.entropy.Code:
        return ops.entropy.Code("repeats", 32, self.keep(layout), self.sizes(layout))
