"""The dense exchange, which every method needs for small tensors and its warm-up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods.feedback import no_feedback
from gradcomp.protocol import AllReduce, Context, Exchange


def allreduce_gradients(context: Context) -> Exchange:
    """The plain mean, with no state."""
    flat = context.gradients.whole
    if flat is not None and context.gain == early_divisor(context) == 1:
        return allreduce_flat(context, flat)
    return allreduce_waiting(context, *no_feedback(context))


def allreduce_waiting(
    context: Context, feedback: ops.Feedback, scale: Sequence[float], masking: bool = False
) -> Exchange:
    """The mean of everything that waits to be sent, times `scale`."""
    if (early := early_divisor(context)) != 1:
        scale = [value / early for value in scale]
    flat = context.scratch(context.gradients.layout.numel, context.gradients.dtype)
    ops.flatten(context.gradients, feedback, scale, flat, masking)
    yield from allreduce_flat(context, flat)


def allreduce_flat(context: Context, flat: Tensor) -> Exchange:
    """The mean of a flat buffer that has been divided by `early_divisor`."""
    total = yield AllReduce(flat)
    divisor = context.divisor // early_divisor(context)
    ops.unflatten(total, context.gradients, divisor, context.status)


def early_divisor(context: Context) -> int:
    """A sum in float16 overflows long before the mean does, so that type is divided first."""
    return context.divisor if context.gradients.dtype is torch.float16 else 1
