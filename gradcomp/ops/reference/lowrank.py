"""The products with thin factors, and their orthonormalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp.ops.feedback import Feedback
from gradcomp.ops.reference.common import accumulate, draw, random_key, write
from gradcomp.segments import Layout, Segments


def multiply(
    gradients: Segments, feedback: Feedback, lefts: Sequence[Tensor], rights: Sequence[Tensor]
) -> None:
    for (waiting, residual, _), left, right in zip(accumulate(gradients, feedback), lefts, rights):
        assert residual is not None
        residual.copy_(waiting)
        torch.mm(right, waiting.view(-1, right.shape[1]).t(), out=left)


def project(matrices: Segments, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> None:
    for flat, left, right in zip(matrices.flat(), lefts, rights):
        matrix = flat.view(-1, right.shape[1])
        torch.mm(left, matrix, out=right)
        matrix.addmm_(left.t(), right, alpha=-1)


def reconstruct(
    lefts: Sequence[Tensor],
    rights: Sequence[Tensor],
    output: Segments,
    divisor: float,
    scale: Sequence[float],
    status: Tensor,
) -> None:
    for tensor, left, right, factor in zip(output.flat(), lefts, rights, scale):
        total = left.new_zeros(left.shape[1], right.shape[1])
        # Term by term, since a matrix product's order of sums may differ from rank to rank.
        for weights, vector in zip(left * (factor / divisor), right):
            total += weights.outer(vector)
        write(tensor, total.flatten(), status)


def orthonormalise(factors: Sequence[Tensor], layout: Layout, key: int | None) -> None:
    tolerance = 8 * torch.finfo(layout.dtype).eps
    for factor, segment_key in zip(factors, layout.keys):
        basis = factor.to(torch.float64, copy=True)
        if key is not None:
            draws = draw(random_key(key, segment_key), basis.numel(), basis.device)
            spares = draws.view_as(basis).double() * 2.0**-32
        for k in range(len(basis)):
            basis[k] = _extend(basis[:k], basis[k], tolerance)
            if key is not None:
                spare = _extend(basis[:k], spares[k] - 0.5, tolerance)
                basis[k] = basis[k].where(basis[k].any(), spare)
        factor.copy_(basis)


def _extend(basis: Tensor, vector: Tensor, tolerance: float) -> Tensor:
    vector = vector / vector.abs().max().clamp(min=2.0**-1000)
    before = vector.norm()
    for _ in range(2):
        vector = vector - ((basis * vector).sum(1, keepdim=True) * basis).sum(0)
    after = vector.norm()
    return torch.where(after <= tolerance * before, 0, vector / after)
