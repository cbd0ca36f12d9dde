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
        count = kernels.list_bits(bitmap.data_ptr(), words, listed.data_ptr(), words - 1)
        return bitmap if count < 0 else listed[: 4 * count]
    positions = reference.list_bits(bitmap, words - 1)
    return bitmap if positions is None else positions


def restore(message: Tensor, bitmap: Tensor, status: Tensor) -> None:
    """Undoes `shorten` into `bitmap`, or sets DAMAGED in `status` and writes nothing."""
    _check(bitmap)
    backend.check_buffer("the message", message, torch.uint8, len(message), bitmap)
    if len(message) == len(bitmap):
        bitmap.copy_(message)
        return
    intact = len(message) < len(bitmap) and len(message) % 4 == 0
    if intact:
        message = backend.aligned(message)
        if kernels := backend.kernels_for(bitmap):
            listed, words = len(message) // 4, len(bitmap) // 4
            intact = kernels.set_bits(message.data_ptr(), listed, bitmap.data_ptr(), words)
        else:
            intact = reference.set_bits(message, bitmap)
    if not intact:
        status |= DAMAGED


def _check(bitmap: Tensor) -> None:
    backend.check_buffer("the bitmap", bitmap, torch.uint8, len(bitmap) // 4 * 4, bitmap)
    if bitmap.storage_offset() % 4:
        raise ValueError("the bitmap should start on a word")
