"""The 8-bit dynamic tree (Dettmers, 2016)."""

from gradcomp import ops
from gradcomp.methods.quantizer import Quantizer


class Dynamic8Bit(Quantizer):
    """The nearest of 128 magnitudes, which span seven decades below each tensor's largest."""

    def packing(self) -> ops.Packing:
        return ops.Packing("tree", 8)
