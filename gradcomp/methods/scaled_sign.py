"""Scaled sign with error feedback (Karimireddy et al., 2019)."""

from gradcomp import ops
from gradcomp.methods.quantizer import Quantizer


class ScaledSign(Quantizer):
    """Sends signs, with each tensor's mean magnitude, and keeps the error for later steps."""

    error_feedback = True

    def packing(self) -> ops.Packing:
        return ops.Packing("scaled_sign", 1)
