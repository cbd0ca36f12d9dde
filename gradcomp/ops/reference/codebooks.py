"""The levels that are not evenly spaced. csrc/common/codebooks.h explains them."""

from collections.abc import Iterator

import torch
from torch import Tensor

# By the width of a code, in increasing order. Magnitudes take the Gray codes 0, 1, 3 and 2.
_GAUSSIAN_EDGES = {1: [], 2: [0.9816], 3: [0.50055, 1.04995, 1.7479]}
_GAUSSIAN_LEVELS = {1: [0.7979], 2: [0.4528, 1.5104], 3: [0.2451, 0.756, 1.3439, 2.1519]}


def tree_codes(values: Tensor) -> Tensor:
    magnitudes, codes = values.abs(), torch.zeros_like(values)
    for cells, top, cell in _decades():
        below = top / 10 - cell / 10 if cells > 1 else 0
        within = (magnitudes * (1 / cell) + cells * 8 / 9).clamp(max=2 * cells - 1)
        codes = within.where(magnitudes >= (below + top / 10 + cell / 2) / 2, codes)
    return (-codes).where(values < 0, codes).int()


def tree_values(codes: Tensor) -> Tensor:
    """Of codes that are given as floats."""
    values = torch.zeros_like(codes)
    for _, top, cell in _decades():
        values = values.maximum(codes.abs() * cell + (cell / 2 - 0.8 * top))
    return (-values).where(codes < 0, values)


def gaussian_codes(values: Tensor, deviation: Tensor, bits: int) -> Tensor:
    level = torch.zeros_like(values, dtype=torch.int32)
    for edge in _GAUSSIAN_EDGES[bits]:
        level += values.abs() > deviation * edge
    return (level ^ level >> 1) - ((values < 0).int() << bits - 1)


def gaussian_magnitudes(codes: Tensor, bits: int, like: Tensor) -> Tensor:
    gray = codes & (1 << bits - 1) - 1
    return like.new_tensor(_GAUSSIAN_LEVELS[bits])[gray ^ gray >> 1]


def _decades() -> Iterator[tuple[int, float, float]]:
    tops = [1.0]
    while len(tops) < 7:
        tops.insert(0, tops[0] / 10)
    return ((1 << i, top, 0.9 * top / (1 << i)) for i, top in enumerate(tops))
