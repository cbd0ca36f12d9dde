"""1-bit SGD (Seide et al., 2014)."""

from gradcomp import ops
from gradcomp.methods.quantizer import Quantizer


class OneBit(Quantizer):
    """Sends signs, with the mean of each row's positive entries and that of its negative ones."""

    error_feedback = True

    def packing(self) -> ops.Packing:
        return ops.Packing("two_means", 1)
