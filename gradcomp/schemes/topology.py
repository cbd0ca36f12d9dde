"""Who talks to whom, and with what weight."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradcomp.methods import arguments

_TOLERANCE = 1e-5  # which a third passes when it is typed with six digits


def _ring(rank: int, size: int) -> set[int]:
    return {(rank - 1) % size, (rank + 1) % size}


def _torus(rank: int, size: int) -> set[int]:
    height = max(each for each in range(1, math.isqrt(size) + 1) if size % each == 0)
    width = size // height
    row, column = divmod(rank, width)
    return {row * width + other for other in _ring(column, width)} | {
        other * width + column for other in _ring(row, height)
    }


def _exponential(rank: int, size: int) -> set[int]:
    distances = [1 << power for power in range((size // 2).bit_length())]
    return {(rank + side * distance) % size for distance in distances for side in (1, -1)}


def _complete(rank: int, size: int) -> set[int]:
    return set(range(size))


_NAMED: dict[str, Callable[[int, int], set[int]]] = {
    "ring": _ring,
    "torus": _torus,
    "exponential": _exponential,
    "complete": _complete,
}


class Topology:
    """A checked mixing matrix for `size` ranks.

    Args:
        graph: "ring", "torus", "exponential" or "complete", in which a rank weighs itself and its
            neighbours alike. Or a matrix that is symmetric, doubly stochastic and connected.
    """

    def __init__(self, graph: Any, size: int) -> None:
        self.size = arguments.count("size", size, least=1)
        if isinstance(graph, str):
            self.name = graph.strip().lower()
            self.matrix = _of_name(self.name, size)
            return
        self.name = graph.name if isinstance(graph, Topology) else "custom"
        self.matrix = _checked(graph.matrix if isinstance(graph, Topology) else graph, size)
        if self.spectral_gap < 1e-9:
            raise ValueError(
                "with this topology ranks would trade models for ever, and never agree; "
                "give each some weight of its own, on the diagonal"
            )

    @property
    def spectral_gap(self) -> float:
        """The least share of the ranks' disagreement that one round of mixing removes."""
        return 1 - float(self._eigenvalues.abs().max())

    @property
    def gain(self) -> float:
        """The most by which mixing moves the ranks, for each unit of their disagreement."""
        return 1 - float(self._eigenvalues.min())

    @cached_property
    def _eigenvalues(self) -> Tensor:
        """With zero for that of the mean, which mixing leaves alone."""
        values: Tensor = torch.linalg.eigvalsh(self.matrix - 1 / self.size)
        return values

    def neighbours(self, rank: int) -> dict[int, float]:
        """Their weights, in rank order."""
        row = enumerate(self.matrix[rank].tolist())
        return {other: weight for other, weight in row if weight and other != rank}

    def __repr__(self) -> str:
        return f"Topology({self.name!r}, {self.size} ranks, spectral gap {self.spectral_gap:.3g})"


def _of_name(name: str, size: int) -> Tensor:
    if name not in _NAMED:
        raise ValueError(f"topology must be a matrix or one of {', '.join(_NAMED)}, not {name!r}")
    matrix = torch.zeros(size, size, dtype=torch.float64, device="cpu")
    for rank in range(size):
        linked = list(_NAMED[name](rank, size) | {rank})
        matrix[rank, linked] = 1 / len(linked)
    return matrix


def _checked(given: Any, size: int) -> Tensor:
    """Exactly symmetric, with a diagonal that makes up each row's sum."""
    try:
        matrix = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach().to_dense()
    except (TypeError, ValueError) as error:
        raise TypeError(f"topology must be a name or a matrix of numbers: {error}") from error
    if matrix.shape != (size, size):
        shape = tuple(matrix.shape)
        raise ValueError(f"the topology of {size} ranks must be {size} by {size}, not {shape}")
    for i, j in (~(matrix >= -_TOLERANCE)).nonzero()[:1].tolist():
        raise ValueError(
            f"the topology's weights must be 0 or more; [{i}][{j}] is {matrix[i, j]:g}"
        )
    for i, j in ((matrix - matrix.t()).abs() > _TOLERANCE).nonzero()[:1].tolist():
        raise ValueError(
            f"the topology must be symmetric, but [{i}][{j}] is {matrix[i, j]:g} "
            f"and [{j}][{i}] is {matrix[j, i]:g}"
        )
    for (i,) in ((matrix.sum(1) - 1).abs() > _TOLERANCE).nonzero()[:1].tolist():
        raise ValueError(
            f"the topology must be doubly stochastic, but row {i} sums to {matrix[i].sum():g}"
        )
    matrix = ((matrix + matrix.t()) / 2).clamp(min=0).fill_diagonal_(0)
    reached = torch.arange(size, device="cpu") == 0
    while (grown := reached | matrix[reached].any(0)).sum() > reached.sum():
        reached = grown
    for (i,) in (~reached).nonzero()[:1].tolist():
        raise ValueError(f"the topology must be connected, but no path leads from rank 0 to {i}")
    return matrix + (1 - matrix.sum(1)).diag()
