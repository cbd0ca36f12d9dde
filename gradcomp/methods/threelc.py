"""3LC (Lim et al., 2019)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.quantizer import PackedAndCoded, Quantizer
from gradcomp.segments import Layout

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ThreeLC(Quantizer):
    """Rounds to the nearest of 0 and plus or minus a scale, and sends the runs of zeros briefly.

    Args:
        sparsity: The scale over the tensor's largest magnitude. More gives more zeros.
    """

    error_feedback = True
    rounds_values = False

    def __init__(self, sparsity: float = 1.0, **options: Unpack[CodedOptions]) -> None:
        self.sparsity = arguments.number("sparsity", sparsity, lambda x: 1 <= x < 2, "in [1, 2)")
        super().__init__(**options)

    def packing(self) -> ops.Packing:
        return ops.Packing("ternary", 2, stretch=self.sparsity)

    def coder(self, layout: Layout) -> PackedAndCoded:
        return PackedAndCoded(self.packing())
