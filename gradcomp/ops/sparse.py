"""Top-k, random-k and the mean of sparse payloads. docs/payloads.md has the layout."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp.ops import backend
from gradcomp.ops.feedback import Feedback
from gradcomp.ops.reference import sparse as reference
from gradcomp.segments import Layout, Segments

ENTRY_BYTES = 8


def select(
    gradients: Segments,
    feedback: Feedback,
    keep: Sequence[int],
    payload: Tensor,
    masking: bool = False,
) -> None:
    """Fills `payload` with each tensor's `keep` largest waiting values; the rest is the residual.

    NaN is larger than infinity, and ties go to whichever comes first in memory. With `masking`,
    the new momentum is zero where a value was sent.
    """
    columns = _checked(gradients, feedback, keep, payload)
    if kernels := backend.kernels_for(gradients.layout):
        table = backend.table(gradients, keep=keep, **columns)
        kernels.select(table, payload.data_ptr(), masking)
    else:
        reference.select(gradients, feedback, keep, masking, payload)


def sample(
    gradients: Segments, feedback: Feedback, keep: Sequence[int], payload: Tensor, key: int
) -> None:
    """As `select`, with entries that `key` chooses, each element with the same chance.

    If any of a tensor's waiting values is not finite, its first entry is NaN.
    """
    columns = _checked(gradients, feedback, keep, payload)
    if kernels := backend.kernels_for(gradients.layout):
        table = backend.table(gradients, keep=keep, key=gradients.layout.keys, **columns)
        kernels.sample(table, payload.data_ptr(), key)
    else:
        reference.sample(gradients, feedback, keep, key, payload)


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
    backend.check_status(status, layout)
    payloads = backend.aligned(payloads)
    if kernels := backend.kernels_for(layout):
        table = backend.table(output, keep=keep, scale=scale)
        kernels.scatter_mean(table, payloads.data_ptr(), peers, divisor, status.data_ptr())
    else:
        reference.scatter_mean(payloads, peers, keep, output, divisor, scale, status)


def _checked(
    gradients: Segments, feedback: Feedback, keep: Sequence[int], payload: Tensor
) -> dict[str, Sequence[float]]:
    layout, columns = gradients.layout, feedback.columns(gradients, needs_residual=True)
    expected = _payload_bytes(layout, keep)
    backend.check_buffer("the sparse payload", payload, torch.uint8, expected, layout)
    backend.check_aligned("the sparse payload", payload)
    return columns


def _payload_bytes(layout: Layout, keep: Sequence[int]) -> int:
    if len(keep) != len(layout) or min(keep) < 0 or any(map(operator.gt, keep, layout.sizes)):
        raise ValueError("keep needs a count from 0 to its size for each tensor")
    return ENTRY_BYTES * sum(keep)
