"""Rounding to codes of a few bits, and the mean of such payloads."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp import _native
from gradcomp.ops import backend
from gradcomp.ops.feedback import Feedback
from gradcomp.ops.packing import Packing
from gradcomp.ops.reference import packed as reference
from gradcomp.segments import Segments


def pack(
    gradients: Segments, feedback: Feedback, packing: Packing, key: int, payload: Tensor
) -> None:
    """Fills `payload` with the rounded waiting values. A new residual gets the rounding error.

    `key` chooses the random draws, and its low bit the side on which a vote's zeros fall. With a
    residual, rounding is to the nearest. A tensor with a value that is not finite decodes to one
    that is not.
    """
    if packing.rule == "vote" and feedback.residual:
        raise ValueError("a vote has no magnitude, so it cannot keep a residual")
    layout = gradients.layout
    columns, sizes = feedback.columns(gradients), packing.sizes(layout)
    backend.check_buffer("the packed payload", payload, torch.uint8, sum(sizes), layout)
    backend.check_aligned("the packed payload", payload)
    if kernels := backend.kernels_for(layout):
        rows = packing.row_lengths(layout)
        table = backend.table(gradients, keep=sizes, row=rows, key=layout.keys, **columns)
        kernels.pack(table, _for_kernel(packing), key, payload.data_ptr())
    else:
        reference.pack(gradients, feedback, packing, key, payload)


def unpack_mean(
    payloads: Tensor,
    peers: int,
    packing: Packing,
    output: Segments,
    divisor: float,
    scale: Sequence[float],
    status: Tensor,
) -> None:
    """Overwrites `output` with the sum, in rank order, of each peer's values * scale / divisor.

    Under the rule "vote", every peer counts as having voted with the majority, or as zero in a
    tie. Sets NON_FINITE in `status` if the output is not finite. Any bytes can be decoded.
    """
    layout = output.layout
    sizes = packing.sizes(layout)
    backend.check_buffer("the packed payloads", payloads, torch.uint8, peers * sum(sizes), layout)
    backend.check_status(status, layout)
    payloads = backend.aligned(payloads)
    if kernels := backend.kernels_for(layout):
        table = backend.table(output, keep=sizes, row=packing.row_lengths(layout), scale=scale)
        arguments = payloads.data_ptr(), peers, divisor, status.data_ptr()
        kernels.unpack_mean(table, _for_kernel(packing), *arguments)
    else:
        reference.unpack_mean(payloads, peers, packing, output, divisor, scale, status)


@functools.lru_cache
def _for_kernel(packing: Packing) -> _native.Packing:
    rule = getattr(_native.Rule, packing.rule)
    return _native.Packing(rule, packing.bits, packing.parameter, packing.stretch)
