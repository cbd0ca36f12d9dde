"""Deep Gradient Compression (Lin et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.allreduce import allreduce_gradients, allreduce_waiting
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.feedback import feedback_for, momentum_rules
from gradcomp.methods.largest import Sparsifier
from gradcomp.protocol import Context, Exchange

if TYPE_CHECKING:
    from typing_extensions import Unpack

_RAMP_STAGES = 4


class DGC(Sparsifier):
    """Top-k of each rank's own momentum, with a density that falls over the first 200 steps.

    Args:
        density: The fraction of each tensor that is sent after the warm-up.
        momentum: None takes it from the wrapped SGD. A number is for any other optimizer, or for
            `average_`. Zero leaves momentum to the optimizer, as TopK does.
        masking: Whether sending an entry also clears its momentum.
        clip_norm: A threshold for the norm of the whole mean gradient. Each of n ranks clips its
            own to clip_norm * sqrt(n) first. Nothing can then be sent until backward ends.
    """

    def __init__(
        self,
        density: float = 0.001,
        momentum: float | None = None,
        masking: bool = True,
        clip_norm: float | None = None,
        **options: Unpack[CodedOptions],
    ) -> None:
        if clip_norm is not None:
            clip_norm = arguments.number("clip_norm", clip_norm, lambda x: x > 0, "above 0")
        self.density = arguments.density(density)
        self.momentum = arguments.momentum(momentum)
        self.masking = arguments.flag("masking", masking)
        self.clip_norm = clip_norm
        options.setdefault("warmup_steps", 200)
        super().__init__(**options)

    def exchange(self, context: Context) -> Exchange:
        return self.send_largest(context, self.density, self.masking)

    def exchange_early(self, context: Context) -> Exchange:
        """The paper's ramp: at 0.1%, equal stages of 25%, 6.3%, 1.6% and 0.4%."""
        stage = context.step * _RAMP_STAGES // self.warmup_steps
        density = self.density ** ((stage + 1) / (_RAMP_STAGES + 1))
        if density < 1 and self.pays(context, density):
            return self.send_largest(context, density, self.masking)
        # Dense is then both smaller and exact. Masking all of it would mean no momentum at all.
        return allreduce_waiting(context, *self.feedback(context))

    def exchange_small(self, context: Context) -> Exchange:
        rules = momentum_rules(context, self.momentum, large=False)
        if not any(rule.beta for rule in rules):
            return allreduce_gradients(context)
        return allreduce_waiting(context, *feedback_for(context, rules, residual=False))

    @property
    def overlaps(self) -> bool:
        return self.clip_norm is None

    def prepare(self, contexts: Sequence[Context]) -> None:
        assert self.clip_norm is not None
        if not contexts:
            return
        sums = [ops.sum_squares(context.gradients) for context in contexts]
        squares = sum(torch.cat([each.to(sums[0].device) for each in sums]).tolist())
        for context in contexts:
            norm = math.sqrt(squares) / context.loss_scale()
            limit = self.clip_norm * math.sqrt(context.size)
            if limit < norm < math.inf:
                context.gain *= limit / norm

    def feedback(self, context: Context) -> tuple[ops.Feedback, list[float]]:
        return feedback_for(context, momentum_rules(context, self.momentum, large=True))
