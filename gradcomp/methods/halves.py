"""Gradients as 16-bit floats, summed in full precision."""

from gradcomp import ops
from gradcomp.methods.quantizer import Quantizer


class FP16(Quantizer):
    """float16 with a scale for every 512 elements, so that nothing overflows or becomes zero."""

    def packing(self) -> ops.Packing:
        return ops.Packing("float16", 16)


class BF16(Quantizer):
    """bfloat16, which has the range of float32 and 8 bits of precision."""

    def packing(self) -> ops.Packing:
        return ops.Packing("bfloat16", 16)
