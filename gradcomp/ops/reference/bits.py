"""The layout of packed codes, and a bitmap as the list of its set bits."""

import torch
from torch import Tensor

from gradcomp.ops.packing import TILE, TILE_COLUMNS


def to_bits(values: Tensor, width: int) -> Tensor:
    """Each value's low bits along the last dimension, lowest first."""
    shifts = torch.arange(width, dtype=values.dtype, device=values.device)
    return (values.unsqueeze(-1) >> shifts & 1).to(torch.uint8).flatten(-2)


def to_bytes(bits: Tensor) -> Tensor:
    """Flat bits, padded to whole 32-bit words."""
    padded = torch.nn.functional.pad(bits, (0, -len(bits) % 32)).view(-1, 8)
    return (padded << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(1).byte()


def pack_codes(codes: Tensor, width: int) -> Tensor:
    tiles = len(codes) // TILE
    columns = codes[: tiles * TILE].view(tiles, 32, TILE_COLUMNS).transpose(1, 2)
    words = to_bits(columns, width).view(tiles, TILE_COLUMNS, width, 32).transpose(1, 2)
    return to_bytes(torch.cat([words.flatten(), to_bits(codes[tiles * TILE :], width)]))


def unpack_codes(data: Tensor, count: int, width: int) -> Tensor:
    """With each code's top bit as its sign."""
    tiles, bits = count // TILE, to_bits(data, 8)[: count * width]
    words = bits[: tiles * TILE * width].view(tiles, width, TILE_COLUMNS, 32).transpose(1, 2)
    rows = words.reshape(tiles, TILE_COLUMNS, 32, width).transpose(1, 2)
    bits = torch.cat([rows.flatten(), bits[tiles * TILE * width :]]).view(count, width)
    worth = 1 << torch.arange(width, dtype=torch.int32, device=data.device)
    worth[-1] *= -1
    return (bits * worth).sum(1, dtype=torch.int32)


def list_bits(bitmap: Tensor, room: int) -> Tensor | None:
    positions = to_bits(bitmap, 8).nonzero().flatten()
    return positions.int() if len(positions) <= room else None


def set_bits(listed: Tensor, bitmap: Tensor) -> bool:
    positions = listed.long() & 2**32 - 1
    if (positions.diff() <= 0).any() or (positions >= 8 * len(bitmap)).any():
        return False
    bitmap.copy_(to_bytes(bitmap.new_zeros(8 * len(bitmap)).index_fill_(0, positions, 1)))
    return True
