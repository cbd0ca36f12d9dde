"""signSGD with majority vote, and Signum (Bernstein et al., 2018)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.base import Method
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.feedback import feedback_for
from gradcomp.methods.own_momentum import needed_momentum
from gradcomp.methods.quantizer import Quantizer
from gradcomp.protocol import Context, Momentum

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SignSGD(Quantizer):
    """The ranks' majority vote on each sign. The result is 1, -1 or 0, so it needs a learning rate
    like Adam's. Small tensors vote too, so that one rate suits them all.
    """

    rounds_values = False

    def __init__(self, **options: Unpack[CodedOptions]) -> None:
        options.setdefault("min_numel", 0)
        super().__init__(**options)

    def compensated(self) -> Method:
        raise ValueError("a vote has no magnitude, so it cannot keep a residual; use ScaledSign")

    def packing(self) -> ops.Packing:
        return ops.Packing("vote", 1)

    def feedback(self, context: Context) -> tuple[ops.Feedback, Sequence[float]]:
        context.voted = True
        return feedback_for(context, residual=False)


class Signum(SignSGD):
    """The majority vote on the sign of each rank's momentum.

    Args:
        momentum: None takes it from the wrapped SGD. A number is for any other optimizer, or for
            `average_`. Zero is SignSGD.
    """

    def __init__(self, momentum: float | None = None, **options: Unpack[CodedOptions]) -> None:
        self.momentum = arguments.momentum(momentum)
        super().__init__(**options)

    def feedback(self, context: Context) -> tuple[ops.Feedback, Sequence[float]]:
        rules = needed_momentum(context, self, self.momentum, instead="SignSGD")
        feedback, scale = feedback_for(context, rules, residual=False)
        if context.applied_momentum:  # the vote is the whole update, and weight decay adds to it
            context.applied_momentum = [rule and Momentum() for rule in context.applied_momentum]
        return feedback, [context.loss_scale()] * len(scale)
