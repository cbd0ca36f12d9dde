"""TernGrad (Wen et al., 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.quantizer import Quantizer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TernGrad(Quantizer):
    """Rounds each element at random to 0 or plus or minus its tensor's largest magnitude.

    Args:
        clip: Magnitudes are first limited to this many times the RMS of the tensor's non-zero
            elements. None leaves them, which makes the method unbiased, and noisier.
    """

    def __init__(self, clip: float | None = 2.5, **options: Unpack[CodedOptions]) -> None:
        if clip is not None:
            clip = arguments.number("clip", clip, lambda x: x > 0, "above 0")
        self.clip = clip
        super().__init__(**options)

    def packing(self) -> ops.Packing:
        return ops.Packing("ternary", 2, self.clip or 0.0)
