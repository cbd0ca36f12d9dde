"""Reductions of each tensor in a bucket."""

import torch
from torch import Tensor

from gradcomp.ops import backend
from gradcomp.ops.reference import dense as reference
from gradcomp.segments import Segments


def sum_squares(segments: Segments) -> Tensor:
    """Each tensor's sum of squares, in float64."""
    kernels = backend.kernels_for(segments.layout)
    if kernels is None:
        return reference.sum_squares(segments)
    sums = torch.empty(len(segments.layout), dtype=torch.float64, device=segments.layout.device)
    kernels.sum_squares(backend.table(segments), sums.data_ptr())
    return sums
