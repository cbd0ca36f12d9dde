"""A lossless shortening of payloads in which few bits are set."""

import torch
from torch import Tensor

from gradcomp.ops import backend
from gradcomp.ops.reference import bits as reference
from gradcomp.protocol import DAMAGED

_LONGEST = 1 << 29  # bytes whose bits a 32-bit position can count


def shorten(bitmap: Tensor) -> Tensor:
    """The 32-bit positions of the set bits if that is shorter, or else `bitmap` itself."""
    _check(bitmap)
    if not 0 < len(bitmap) <= _LONGEST:
        return bitmap
    words = len(bitmap) // 4
    if kernels := backend.kernels_for(bitmap):
        listed = torch.empty_like(bitmap)  # only the pages that are written cost anything
        found = torch.empty(1, dtype=torch.int64, device=bitmap.device)
        kernels.list_bits(bitmap.data_ptr(), words, listed.data_ptr(), words - 1, found.data_ptr())
        count = int(found)
        return listed[: 4 * count] if count < words else bitmap
    positions = reference.list_bits(bitmap, words - 1)
    return bitmap if positions is None else positions


def restore(message: Tensor, bitmap: Tensor, status: Tensor) -> None:
    """Undoes `shorten` into `bitmap`, or sets DAMAGED in `status` and writes nothing."""
    _check(bitmap)
    backend.check_buffer("the message", message, torch.uint8, len(message), bitmap)
    backend.check_status(status, bitmap)
    if len(message) == len(bitmap):
        bitmap.copy_(message)
        return
    if len(message) > len(bitmap) or len(message) % 4:
        status |= DAMAGED
        return
    message = backend.aligned(message)
    if kernels := backend.kernels_for(bitmap):
        listed, words = len(message) // 4, len(bitmap) // 4
        kernels.set_bits(message.data_ptr(), listed, bitmap.data_ptr(), words, status.data_ptr())
    elif not reference.set_bits(message, bitmap):
        status |= DAMAGED


def _check(bitmap: Tensor) -> None:
    backend.check_buffer("the bitmap", bitmap, torch.uint8, len(bitmap) // 4 * 4, bitmap)
    backend.check_aligned("the bitmap", bitmap)
