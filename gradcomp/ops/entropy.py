"""Lossless codes of varying length, which run on the CPU. docs/payloads.md describes each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradcomp import _native
from gradcomp.ops import backend

_SPARE_BYTES = 8  # that the kernels may write past a message


@dataclass(frozen=True)
class Code:
    """For a payload with parts of `sizes` bytes, each of which starts with `counts` fields of
    `bits` bits: ternary codes for "zero_runs", levels for "omega", and float32 for "repeats".
    """

    scheme: Literal["zero_runs", "omega", "repeats"]
    bits: int
    counts: Sequence[int]
    sizes: Sequence[int]

    def shorten(self, payload: Tensor) -> Tensor:
        """The coded message if that is shorter, or else `payload` itself."""
        arguments, source = self._checked(payload), payload.cpu()
        message = source.new_empty(len(payload) + _SPARE_BYTES)
        length = source.new_empty(1, dtype=torch.int64)
        pointers = map(Tensor.data_ptr, (source, message, length))
        backend.cpu_kernels().shorten(*arguments, *pointers)
        used = int(length)
        return message[:used].to(payload.device) if used < len(payload) else payload

    def restore(self, message: Tensor, payload: Tensor, status: Tensor) -> None:
        """Undoes `shorten` into `payload`. If it sets DAMAGED in `status`, that holds rubbish."""
        arguments = self._checked(payload)
        backend.check_buffer("the message", message, torch.uint8, len(message), payload)
        backend.check_status(status, payload)
        if len(message) == len(payload):
            payload.copy_(message)
            return
        source = message.cpu()
        target = payload if payload.is_cpu else source.new_empty(len(payload))
        found = source.new_zeros(1, dtype=torch.int32)
        backend.cpu_kernels().restore(
            *arguments, source.data_ptr(), len(source), target.data_ptr(), found.data_ptr()
        )
        payload.copy_(target)
        status |= int(found)

    def _checked(self, payload: Tensor) -> tuple[_native.Table, _native.Scheme, int]:
        widths = {"zero_runs": [2], "omega": range(2, 9), "repeats": [32]}[self.scheme]
        fits = (
            size % 4 == 0 and count >= 0 and 8 * size >= (count and count * self.bits + 32)
            for count, size in zip(self.counts, self.sizes, strict=True)
        )
        if self.bits not in widths or not all(fits):
            raise ValueError(f"these parts cannot be coded as {self.scheme!r}")
        backend.check_buffer("the payload", payload, torch.uint8, sum(self.sizes), payload)
        backend.check_aligned("the payload", payload)
        words = [size // 4 for size in self.sizes]
        table = _native.Table(_native.DType.float32, self.counts, (), words=words)
        return table, getattr(_native.Scheme, self.scheme), self.bits
