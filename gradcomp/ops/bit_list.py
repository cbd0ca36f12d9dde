"""A lossless shortening of payloads in which few bits are set."""

import torch
from torch import Tensor

from gradcomp.ops import backend, indices
from gradcomp.ops.reference import bits as reference
from gradcomp.protocol import DAMAGED

_LONGEST = (1 << 28) - 4  # bytes whose bits an index can count
_MOST_BITS_IN_A_BYTE = 1.5  # on average; with more, a list would save little for its time


def shorten(bitmap: Tensor) -> Tensor:
    """The number of set bits and their positions if that is shorter, or else `bitmap` itself."""
    _check(bitmap)
    if not 0 < len(bitmap) <= _LONGEST:
        return bitmap
    positions = _list(bitmap, int(_MOST_BITS_IN_A_BYTE * len(bitmap)))
    if positions is None or (length := _length(bitmap, len(positions))) >= len(bitmap):
        return bitmap
    message = bitmap.new_empty(length)
    message[:4].view(torch.int32).fill_(len(positions))
    indices.pack(positions.view(-1, 1), (8 * len(bitmap),), (len(positions),), message[4:])
    return message


def restore(message: Tensor, bitmap: Tensor, status: Tensor) -> None:
    """Undoes `shorten` into `bitmap`, or sets DAMAGED in `status` and writes nothing."""
    _check(bitmap)
    backend.check_buffer("the message", message, torch.uint8, len(message), bitmap)
    backend.check_status(status, bitmap)
    if len(message) == len(bitmap):
        bitmap.copy_(message)
        return
    is_list = 4 <= len(message) < len(bitmap) <= _LONGEST
    count = int(backend.aligned(message[:4]).view(torch.int32)) if is_list else -1
    if not 0 <= count <= 8 * len(bitmap) or len(message) != _length(bitmap, count):
        status |= DAMAGED
        return
    positions = indices.unpack(message[4:], 1, (8 * len(bitmap),), (count,), width=1)
    if kernels := backend.kernels_for(bitmap):
        words = len(bitmap) // 4
        kernels.set_bits(positions.data_ptr(), count, bitmap.data_ptr(), words, status.data_ptr())
    elif not reference.set_bits(positions.flatten(), bitmap):
        status |= DAMAGED


def _list(bitmap: Tensor, room: int) -> Tensor | None:
    if (kernels := backend.kernels_for(bitmap)) is None:
        return reference.list_bits(bitmap, room)
    listed = bitmap.new_empty(room, dtype=torch.int32)  # only pages that are written cost anything
    found = bitmap.new_empty(1, dtype=torch.int64)
    words = len(bitmap) // 4
    kernels.list_bits(bitmap.data_ptr(), words, listed.data_ptr(), room, found.data_ptr())
    count = int(found)
    return listed[:count] if count <= room else None


def _length(bitmap: Tensor, count: int) -> int:
    return 4 + 4 * indices.words((8 * len(bitmap),), (count,), 1)[0]


def _check(bitmap: Tensor) -> None:
    backend.check_buffer("the bitmap", bitmap, torch.uint8, len(bitmap) // 4 * 4, bitmap)
    backend.check_aligned("the bitmap", bitmap)
