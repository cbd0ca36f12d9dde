"""QSGD (Alistarh et al., 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.coder import Coder
from gradcomp.methods.quantizer import PackedAndCoded, Quantizer
from gradcomp.segments import Layout

if TYPE_CHECKING:
    from typing_extensions import Unpack


class QSGD(Quantizer):
    """Rounds at random, without bias, to even steps up to the largest of every 512 elements.

    Args:
        bits: From 2 to 8, sign included.
        elias: Whether to send only the levels that are not zero, in Elias's omega code.
    """

    def __init__(self, bits: int = 4, elias: bool = False, **options: Unpack[CodedOptions]) -> None:
        self.bits = arguments.count("bits", bits, least=2, most=8)
        self.elias = arguments.flag("elias", elias)
        super().__init__(**options)

    @property
    def rounds_values(self) -> bool:  # type: ignore[override]
        return not self.elias

    def packing(self) -> ops.Packing:
        return ops.Packing("levels", self.bits)

    def coder(self, layout: Layout) -> Coder:
        return PackedAndCoded(self.packing()) if self.elias else super().coder(layout)
