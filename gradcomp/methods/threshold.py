"""Threshold quantization (Strom, 2015)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.quantizer import Quantizer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Threshold(Quantizer):
    """Sends one quantum wherever gradient plus residual passes it, and keeps the rest.

    Args:
        tau: The quantum, without any loss scale. No element moves by more in one step.
    """

    error_feedback = True
    rounds_values = False

    def __init__(self, tau: float, **options: Unpack[CodedOptions]) -> None:
        self.tau = arguments.number("tau", tau, lambda x: 1e-30 <= x <= 1e30, "from 1e-30 to 1e30")
        super().__init__(**options)

    def prefers_sharded(self, ranks: int, gathered_cost: float) -> bool:
        # Late, since that cost is the worst case, and a second threshold holds the mean back.
        return gathered_cost > 0.5

    def packing(self) -> ops.Packing:
        return ops.Packing("threshold", 2, self.tau)
