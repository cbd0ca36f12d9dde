"""Buffers that one step hands to the next."""

from collections import defaultdict

import torch
from torch import Tensor

from gradcomp.engine.memory import allocate


class Scratch:
    """Fresh memory costs several copies in page faults. A buffer that a whole step did not ask for
    is freed, so a warm-up's do not outlive it.
    """

    def __init__(self) -> None:
        self._free: dict[object, list[Tensor]] = {}
        self._lent: dict[object, list[Tensor]] = defaultdict(list)

    def take(self, device: torch.device, numel: int, dtype: torch.dtype) -> Tensor:
        kind = device, numel, dtype
        free = self._free.get(kind)
        buffer = free.pop() if free else allocate(numel, dtype, device)
        self._lent[kind].append(buffer)
        return buffer

    def recycle(self) -> None:
        """Call it once no collective can still be using what was lent."""
        self._free, self._lent = self._lent, defaultdict(list)
