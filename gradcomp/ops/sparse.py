"""Ways to choose entries, and their mean. An entry is an int32 index, then a float32 value."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp.ops import backend
from gradcomp.ops.feedback import Feedback, check_state
from gradcomp.ops.reference import sparse as reference
from gradcomp.segments import Layout, Segments

ENTRY_BYTES = 8


class Base(NamedTuple):
    """Tensors of a state's type, and what to multiply each by."""

    tensors: Segments
    gain: Sequence[float]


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


def thin(
    gradients: Segments, gain: Sequence[float], keep: Sequence[int], payload: Tensor, key: int
) -> None:
    """Fills `payload` with an unbiased sample of each tensor times its `gain`.

    An element's priority is its magnitude over a uniform draw. Those with the `keep` highest are
    sent, with their magnitudes raised to the next highest. Only the CPU has a kernel.
    """
    layout = gradients.layout
    _check_payload(layout, keep, payload)
    if layout.device.type == "cpu" and backend.cpu_backend() != backend.REFERENCE:
        priorities = layout.parts(payload.new_empty(layout.numel, dtype=layout.state_dtype))
        table = backend.table(
            gradients, keep=keep, key=layout.keys, gain=gain, new_residual=priorities.pointers
        )
        backend.cpu_kernels().thin(table, payload.data_ptr(), key)
    else:
        reference.thin(gradients, gain, keep, key, payload)


def add_entries(
    payload: Tensor, keep: Sequence[int], state: Segments, scale: Sequence[float]
) -> None:
    """Adds each value times `scale` to its element of `state`. No index may come twice."""
    layout = state.layout
    _check_payload(layout, keep, payload)
    check_state("state", state, layout)
    if kernels := backend.kernels_for(layout):
        kernels.add_entries(backend.table(state, keep=keep, scale=scale), payload.data_ptr())
    else:
        reference.add_entries(payload, keep, state, scale)


def scatter_mean(
    payloads: Tensor,
    peers: int,
    keep: Sequence[int],
    output: Segments,
    divisor: float,
    scale: Sequence[float],
    status: Tensor,
    base: Base | None = None,
) -> None:
    """Overwrites `output` with the sum, in rank order, of each value / divisor * scale, and `base`.

    Sets NON_FINITE in `status` if the output is not finite. If an index is out of order or out of
    range it sets DAMAGED and writes nothing.
    """
    layout = output.layout
    expected = peers * _payload_bytes(layout, keep)
    backend.check_buffer("the sparse payloads", payloads, torch.uint8, expected, layout)
    backend.check_status(status, layout)
    payloads = backend.aligned(payloads)
    columns: dict[str, Sequence[float]] = {}
    if base is not None:
        check_state("base", base.tensors, layout)
        columns = {"residual": base.tensors.pointers, "gain": base.gain}
    if kernels := backend.kernels_for(layout):
        table = backend.table(output, keep=keep, scale=scale, **columns)
        kernels.scatter_mean(table, payloads.data_ptr(), peers, divisor, status.data_ptr())
    else:
        reference.scatter_mean(payloads, peers, keep, output, divisor, scale, status, base)


def _checked(
    gradients: Segments, feedback: Feedback, keep: Sequence[int], payload: Tensor
) -> dict[str, Sequence[float]]:
    columns = feedback.columns(gradients, needs_residual=True)
    _check_payload(gradients.layout, keep, payload)
    return columns


def _check_payload(layout: Layout, keep: Sequence[int], payload: Tensor) -> None:
    expected = _payload_bytes(layout, keep)
    backend.check_buffer("the sparse payload", payload, torch.uint8, expected, layout)
    backend.check_aligned("the sparse payload", payload)


def _payload_bytes(layout: Layout, keep: Sequence[int]) -> int:
    if len(keep) != len(layout) or min(keep) < 0 or any(map(operator.gt, keep, layout.sizes)):
        raise ValueError("keep needs a count from 0 to its size for each tensor")
    return ENTRY_BYTES * sum(keep)
