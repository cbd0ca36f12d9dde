"""QSGD (Alistarh et al., 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.quantizer import Quantizer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class QSGD(Quantizer):
    """Rounds at random, without bias, to even steps up to the largest of every 512 elements.

    Args:
        bits: From 2 to 8, sign included.
    """

    def __init__(self, bits: int = 4, **options: Unpack[CodedOptions]) -> None:
        self.bits = arguments.count("bits", bits, least=2, most=8)
        super().__init__(**options)

    def packing(self) -> ops.Packing:
        return ops.Packing("levels", self.bits)
