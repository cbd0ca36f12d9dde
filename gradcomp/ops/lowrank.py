"""Products of each tensor, as a matrix M, with thin factors.

A bucket's factors lie end to end in one flat tensor. Each is `rank` vectors, which are as long as
M's columns in a left factor P, and as its rows in a right factor Q.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp.ops import backend
from gradcomp.ops.feedback import Feedback
from gradcomp.ops.reference import lowrank as reference
from gradcomp.segments import Layout, Segments, Slot


class Factors(NamedTuple):
    rank: int
    left: Tensor
    right: Tensor


def shrinks(slot: Slot, rank: int) -> bool:
    """Whether its two factors take fewer bytes than the tensor."""
    sides = slot.numel and slot.row_length + slot.numel // slot.row_length
    return rank * sides * max(4, slot.dtype.itemsize) < slot.numel * slot.dtype.itemsize


def factor_layouts(layout: Layout, rank: int) -> tuple[Layout, Layout]:
    """Of the left factors, and of the right."""
    return layout.derived(_factor_layouts, rank)


def multiply(gradients: Segments, feedback: Feedback, factors: Factors) -> None:
    """Sets P = MQ for the waiting values M, and leaves M in the new residual."""
    layout = gradients.layout
    columns = feedback.columns(gradients, needs_residual=True)
    arguments = _checked(layout, factors)
    if kernels := backend.kernels_for(layout):
        table = backend.table(gradients, row=layout.row_lengths, **columns)
        kernels.multiply(table, *arguments)
    else:
        reference.multiply(gradients, feedback, *_views(layout, factors))


def project(matrices: Segments, factors: Factors) -> None:
    """Sets Q = MᵀP, and takes PQᵀ out of M, which is float32 or float64."""
    layout = matrices.layout
    if matrices.dtype is not layout.state_dtype:
        raise ValueError(f"the matrices should be {layout.state_dtype}, not {matrices.dtype}")
    arguments = _checked(layout, factors)
    if kernels := backend.kernels_for(layout):
        table = backend.table(matrices, row=layout.row_lengths)
        kernels.project(table, *arguments)
    else:
        reference.project(matrices, *_views(layout, factors))


def reconstruct(
    factors: Factors, output: Segments, divisor: float, scale: Sequence[float], status: Tensor
) -> None:
    """Overwrites `output` with PQᵀ * scale / divisor, and sets NON_FINITE if that is not."""
    layout = output.layout
    arguments = _checked(layout, factors)
    backend.check_status(status, layout)
    if kernels := backend.kernels_for(layout):
        table = backend.table(output, row=layout.row_lengths, scale=scale)
        kernels.reconstruct(table, *arguments, divisor, status.data_ptr())
    else:
        reference.reconstruct(*_views(layout, factors), output, divisor, scale, status)


def orthonormalise(flat: Tensor, layout: Layout, key: int | None = None) -> None:
    """Makes the vectors of each factor in one of `factor_layouts` orthonormal, in place.

    A vector that adds no direction becomes zero, or with `key` a random one that does.
    """
    backend.check_buffer("the factors", flat, layout.state_dtype, layout.numel, layout)
    if kernels := backend.kernels_for(layout):
        table = backend.table(layout.parts(flat), row=layout.row_lengths, key=layout.keys)
        kernels.orthonormalise(table, key is not None, key or 0)
    else:
        reference.orthonormalise(layout.views(flat).tensors, layout, key)


def _factor_layouts(layout: Layout, rank: int) -> tuple[Layout, Layout]:
    if rank < 1 or 0 in layout.sizes:
        raise ValueError("factors need a rank of at least 1, and tensors that are not empty")

    def factor(slot: Slot, length: int) -> Slot:
        shape = torch.Size((rank, length))
        return Slot(slot.name, shape, layout.state_dtype, slot.device, row=length)

    lefts = [factor(slot, slot.numel // slot.row_length) for slot in layout.slots]
    return Layout(lefts), Layout([factor(slot, slot.row_length) for slot in layout.slots])


def _checked(layout: Layout, factors: Factors) -> tuple[int, int, int]:
    for flat, side in zip(factors[1:], factor_layouts(layout, factors.rank)):
        backend.check_buffer("the factors", flat, side.dtype, side.numel, layout)
    return factors.rank, factors.left.data_ptr(), factors.right.data_ptr()


def _views(layout: Layout, factors: Factors) -> tuple[list[Tensor], list[Tensor]]:
    lefts, rights = factor_layouts(layout, factors.rank)
    return lefts.views(factors.left).tensors, rights.views(factors.right).tensors
