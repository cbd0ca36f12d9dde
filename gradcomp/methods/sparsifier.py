"""What the methods that send a few of each tensor's entries share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp.methods import arguments
from gradcomp.methods.allreduce import allreduce_flat, allreduce_waiting, early_divisor
from gradcomp.methods.coded import Coded, CodedOptions
from gradcomp.methods.coder import Coder
from gradcomp.methods.entries import Entries
from gradcomp.methods.exchanges import encode, gathering_pays, key_for
from gradcomp.protocol import Context, Exchange
from gradcomp.segments import Layout

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Sparsifier(Coded):
    error_feedback = True
    rounds_values = False

    def __init__(
        self, density: float, values: Coded | None, **options: Unpack[CodedOptions]
    ) -> None:
        self.density = arguments.density(density)
        if not (values is None or (isinstance(values, Coded) and values.rounds_values)):
            raise TypeError(
                "values must be None, or a quantizer with magnitudes and a fixed size, such as "
                f"gradcomp.FP16() or gradcomp.QSGD(), not {values!r}"
            )
        self.values = values
        super().__init__(**options)

    def coder(self, layout: Layout) -> Entries:
        return Entries(self.density, self.values)

    def exchange(self, context: Context) -> Exchange:
        return self.send_entries(context, self.coder(context.gradients.layout))

    def prefers_sharded(self, ranks: int, gathered_cost: float) -> bool:
        # Late, since a second selection keeps only one rank's worth of all the ranks' entries.
        return gathered_cost > (0.5 if ranks > 16 else 1)

    def pays(self, context: Context, coder: Coder) -> bool:
        """Whether its payloads move no more than a ring allreduce of the bucket."""
        layout = context.gradients.layout
        payload_bytes = sum(coder.sizes(layout))
        if self.is_sharded(layout, context.size):
            return payload_bytes < layout.nbytes
        return gathering_pays(context, payload_bytes / layout.nbytes)

    def send_entries(self, context: Context, coder: Entries) -> Exchange:
        layout = context.gradients.layout
        if coder.values is None and coder.keep(layout) == layout.sizes:
            return allreduce_waiting(context, *self.feedback(context), coder.masking)
        if self._exchange_choice or self.pays(context, coder):
            return self.send(context, coder)
        return self._send_with_zeros(context, coder)

    def _send_with_zeros(self, context: Context, coder: Coder) -> Exchange:
        layout, (feedback, scale) = context.gradients.layout, self.feedback(context)
        payload = encode(context, coder, context.gradients, feedback, key_for(context, self.seed))
        flat = context.scratch(layout.numel, layout.dtype)
        coder.decode(payload, 1, layout.parts(flat), early_divisor(context), scale, context.status)
        return allreduce_flat(context, flat)
