"""Deep Gradient Compression (Lin et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.allreduce import allreduce_waiting
from gradcomp.methods.coded import Coded, CodedOptions
from gradcomp.methods.entries import Entries
from gradcomp.methods.feedback import feedback_for, momentum_rules
from gradcomp.methods.own_momentum import allreduce_small
from gradcomp.methods.sparsifier import Sparsifier
from gradcomp.protocol import Context, Exchange
from gradcomp.segments import Layout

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
        values: A quantizer for the values that are sent, such as `FP16()`. None sends float32.
    """

    def __init__(
        self,
        density: float = 0.001,
        momentum: float | None = None,
        masking: bool = True,
        clip_norm: float | None = None,
        values: Coded | None = None,
        **options: Unpack[CodedOptions],
    ) -> None:
        if clip_norm is not None:
            clip_norm = arguments.number("clip_norm", clip_norm, lambda x: x > 0, "above 0")
        self.momentum = arguments.momentum(momentum)
        self.masking = arguments.flag("masking", masking)
        self.clip_norm = clip_norm
        options.setdefault("warmup_steps", 200)
        super().__init__(density, values, **options)

    def coder(self, layout: Layout) -> Entries:
        return Entries(self.density, self.values, self.masking)

    def exchange_early(self, context: Context) -> Exchange:
        """The paper's ramp: at 0.1%, equal stages of 25%, 6.3%, 1.6% and 0.4%."""
        stage = context.step * _RAMP_STAGES // self.warmup_steps
        density = self.density ** ((stage + 1) / (_RAMP_STAGES + 1))
        coder = Entries(density, self.values, self.masking)
        # The final density chooses the exchange, so that no stage leaves a shard's residual behind.
        if density < 1 and self.pays(context, coder):
            return self.send_entries(context, coder)
        # Dense is then both smaller and exact. Masking all of it would mean no momentum at all.
        return allreduce_waiting(context, *self.feedback(context))

    def exchange_small(self, context: Context) -> Exchange:
        return allreduce_small(context, self.momentum)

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
