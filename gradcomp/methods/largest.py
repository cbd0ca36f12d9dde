"""The exchange of each tensor's largest entries, which TopK and DGC share."""

import functools
import math
from collections.abc import Sequence

from gradcomp import ops
from gradcomp.methods.allreduce import allreduce_flat, allreduce_waiting, early_divisor
from gradcomp.protocol import AllGather, Context, Exchange


def exchange_largest(
    context: Context,
    density: float,
    feedback: ops.Feedback,
    scale: Sequence[float],
    masking: bool = False,
) -> Exchange:
    gradients, layout = context.gradients, context.gradients.layout
    keep = _entries(layout.sizes, density)
    if keep == layout.sizes:
        yield from allreduce_waiting(context, feedback, scale, masking)
        return

    payload = ops.select(gradients, feedback, keep, masking)
    if sparse_pays(context, density):
        payloads = yield AllGather(payload, shares=[ops.ENTRY_BYTES * count for count in keep])
        ops.scatter_mean(
            payloads, context.size, keep, gradients, context.divisor, scale, context.status
        )
    else:  # the same selection, with its zeros, is the smaller message
        flat = context.scratch(layout.numel, layout.dtype)
        ops.scatter_mean(
            payload, 1, keep, layout.views(flat), early_divisor(context), scale, context.status
        )
        yield from allreduce_flat(context, flat)


def sparse_pays(context: Context, density: float) -> bool:
    """Whether gathering n ranks' entries moves no more than a ring allreduce of the bucket."""
    layout = context.gradients.layout
    payload_bytes = ops.ENTRY_BYTES * sum(_entries(layout.sizes, density))
    return context.size == 1 or context.size * payload_bytes <= 2 * layout.nbytes


@functools.lru_cache(maxsize=256)
def _entries(sizes: tuple[int, ...], density: float) -> tuple[int, ...]:
    # Just under the product, or 7% of 100 would round up to 8.
    return tuple(min(size, max(1, math.ceil(size * density * (1 - 1e-14)))) for size in sizes)
