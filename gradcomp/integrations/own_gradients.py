"""A copy of this rank's gradients, which their exchange overwrites."""

from collections.abc import Iterable

import torch
from torch import Tensor


class OwnGradients:
    def __init__(self) -> None:
        self._buffers: dict[Tensor, Tensor] = {}  # by parameter, from step to step
        self._kept: dict[Tensor, Tensor] | None = None

    def forget(self) -> None:
        """`restore` does nothing until the next `keep`."""
        self._kept = None

    @torch.no_grad()
    def keep(self, parameters: Iterable[Tensor]) -> None:
        given = {p: p.grad for p in parameters if p.grad is not None}
        dense = {p: gradient for p, gradient in given.items() if not gradient.is_sparse}
        for parameter, gradient in dense.items():
            buffer = self._buffers.get(parameter)
            if buffer is None or (buffer.dtype, buffer.device) != (gradient.dtype, gradient.device):
                self._buffers[parameter] = torch.empty_like(parameter)
        copies = {parameter: self._buffers[parameter] for parameter in dense}
        if dense:
            torch._foreach_copy_(list(copies.values()), list(dense.values()))
        self._kept = given | copies  # a sparse gradient is replaced, not overwritten

    @torch.no_grad()
    def restore(self, parameters: Iterable[Tensor]) -> None:
        if self._kept is None:
            return
        for parameter in parameters:
            own, result = self._kept.get(parameter), parameter.grad
            if own is None or own.is_sparse or result is None:
                parameter.grad = own
            else:
                result.copy_(own)
