"""Top-k selection and the mean of sparse payloads. docs/internals.md has the payload's layout."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp.ops import backend, reference
from gradcomp.ops.feedback import Feedback
from gradcomp.segments import Layout, Segments

ENTRY_BYTES = 8


def select(
    gradients: Segments, feedback: Feedback, keep: Sequence[int], masking: bool = False
) -> Tensor:
    """A payload of each tensor's `keep` largest waiting values; the rest is the new residual.

    NaN is larger than infinity, and ties go to whichever comes first in memory. With `masking`,
    the new momentum is zero where a value was sent.
    """
    layout = gradients.layout
    columns = feedback.columns(gradients)
    if feedback.residual is None:
        raise ValueError("select needs a residual")
    payload = torch.empty(_payload_bytes(layout, keep), dtype=torch.uint8, device=layout.device)
    if kernels := backend.kernels_for(layout):
        table = backend.table(gradients, keep=keep, **columns)
        kernels.select(table, payload.data_ptr(), masking, torch.get_num_threads())
    else:
        reference.select(gradients, feedback, keep, masking, payload)
    return payload


def scatter_mean(
    payloads: Tensor,
    peers: int,
    keep: Sequence[int],
    output: Segments,
    divisor: float,
    scale: Sequence[float],
    status: Tensor,
) -> None:
    """Overwrites `output` with the sum, in rank order, of each value / divisor * scale.

    Sets NON_FINITE in `status` if the output is not finite. If an index is out of order or out of
    range it sets DAMAGED and writes nothing.
    """
    layout = output.layout
    expected = peers * _payload_bytes(layout, keep)
    backend.check_buffer("the sparse payloads", payloads, torch.uint8, expected, layout)
    backend.check_buffer("the status", status, torch.int32, 1, layout)
    if payloads.storage_offset() % 4:
        payloads = payloads.clone()  # entries are read as words
    if kernels := backend.kernels_for(layout):
        table = backend.table(output, keep=keep, scale=scale)
        kernels.scatter_mean(
            table, payloads.data_ptr(), peers, divisor, status.data_ptr(), torch.get_num_threads()
        )
    else:
        reference.scatter_mean(payloads, peers, keep, output, divisor, scale, status)


def _payload_bytes(layout: Layout, keep: Sequence[int]) -> int:
    if len(keep) != len(layout) or min(keep) < 0 or any(map(operator.gt, keep, layout.sizes)):
        raise ValueError("keep needs a count from 0 to its size for each tensor")
    return ENTRY_BYTES * sum(keep)
