"""Est-K, reconstructed from a talk by Adikari and Draper (2021).

Each rank predicts its own momentum, and sends the largest entries of what that has missed. The
prediction decays as the momentum does, so a rank keeps only their difference, which obeys the usual
rule. Receivers keep only the mean of all ranks' predictions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.base import Options
from gradcomp.methods.entries import Entries, as_bytes
from gradcomp.methods.exchanges import exchange_gathered, gathering_pays
from gradcomp.methods.halves import BF16, FP16
from gradcomp.methods.own_momentum import Temporal
from gradcomp.protocol import AllGather, Context, Exchange

if TYPE_CHECKING:
    from typing_extensions import Unpack

_AGE_BITS = 4
_OLDEST, _STEPS_BETWEEN_CAPS = 1 << 14, 1 << 10  # which keeps an age within 16 bits


class EstK(Temporal):
    """Top-k of each rank's momentum, less a prediction from the values that it has sent.

    Args:
        density: The fraction of each tensor that is sent.
        momentum: None takes it from the wrapped SGD. A number is for any other optimizer, or for
            `average_`. The nearer it is to 1, the more the prediction helps.
        values: `FP16()` or `BF16()` for the values that are sent. None sends float32.
    """

    error_feedback = True
    without_momentum = "TopK"

    def __init__(
        self,
        density: float = 0.01,
        momentum: float | None = None,
        values: FP16 | BF16 | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.density = arguments.density(density)
        self.momentum = arguments.momentum(momentum)
        if not isinstance(values, FP16 | BF16 | None):
            raise TypeError(
                "values must be None, gradcomp.FP16() or gradcomp.BF16(), since the prediction "
                f"would magnify a coarser rounding, not {values!r}"
            )
        self.values = values
        super().__init__(**options)

    def exchange(self, context: Context) -> Exchange:
        coder = Entries(self.density, self.values)
        bits = coder.bits + _AGE_BITS * self.density
        share = bits / 8 / context.gradients.dtype.itemsize
        if self.density == 1 or not gathering_pays(context, share):
            return self.exchange_early(context)
        feedback, scale = self.feedback(context)
        exchange = _exchange_predicted if feedback.momentum else exchange_gathered
        return exchange(context, coder, feedback, scale)


def _exchange_predicted(
    context: Context, coder: Entries, feedback: ops.Feedback, scale: Sequence[float]
) -> Exchange:
    assert feedback.momentum is not None
    gradients, size, status = context.gradients, context.size, context.status
    layout = gradients.layout
    keep, sizes = coder.keep(layout), coder.sizes(layout)
    length, count = sum(sizes), sum(keep)

    entries = coder.choose(gradients, feedback, key=0)
    payload = context.scratch(length + 4 * -(-count * _AGE_BITS // 32), torch.uint8)
    coder.write(entries, layout, feedback, payload[:length])
    halves = payload.new_zeros(2, len(payload) - length)
    halves.view(-1)[:count] = _log_ages(context, entries[:, 0].long().split(list(keep)))
    torch.add(halves[0], halves[1], alpha=1 << _AGE_BITS, out=payload[length:])
    shares = [nbytes + k * _AGE_BITS / 8 for nbytes, k in zip(sizes, keep)]
    payloads = (yield AllGather(payload, shares)).view(size, -1)

    # An entry is what its prediction has missed since it was last sent. Its mean corrects that.
    entries = coder.read(payloads[:, :length].flatten(), size, layout, status)
    both = payloads[:, length:]
    log_ages = torch.cat([both & (1 << _AGE_BITS) - 1, both >> _AGE_BITS], 1)[:, :count]
    corrections = entries.clone().view(size, count, 2)
    corrections.view(torch.float32)[..., 1].div_(1 << log_ages.int())

    # Nesterov's update has beta times the momentum in it.
    betas = feedback.beta
    carried = [beta if nesterov else 1.0 for beta, nesterov in zip(betas, feedback.nesterov)]
    inverses = [1 / each for each in carried]
    own = as_bytes(corrections[context.rank])
    ops.add_entries(own, keep, feedback.momentum.new, [-each for each in inverses])
    old, new = context.state("mean prediction")
    ops.scatter_mean(
        as_bytes(corrections), size, keep, new, size, inverses, status, ops.Base(old, betas)
    )
    summed = size / context.divisor
    base = ops.Base(old, [a * b * c * summed for a, b, c in zip(scale, betas, carried)])
    ops.scatter_mean(as_bytes(entries), size, keep, gradients, context.divisor, scale, status, base)


def _log_ages(context: Context, indices: Sequence[Tensor]) -> Tensor:
    """The nearest power of two to the steps since each entry was last sent, as its exponent."""
    old, new = context.state("age", context.gradients.layout.retyped(torch.int16), scaled=False)
    ages = []
    for before, after, chosen in zip(old.flat(), new.flat(), indices):
        torch.add(before, 1, out=after)
        if context.step % _STEPS_BETWEEN_CAPS == 0:
            after.clamp_(max=_OLDEST)
        ages.append(after.index_select(0, chosen))
        after.index_fill_(0, chosen, 0)
    return torch.cat(ages).float().log2_().round_()
