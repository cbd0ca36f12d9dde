"""Memory that lasts from step to step."""

import contextlib
import itertools
import mmap

import torch
from torch import Tensor

from gradcomp.segments import Layout, Segments

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
# Buffers that are streamed side by side must not start at one place in their huge pages, or they
# compete for the same sets of the cache, which can make a kernel three times slower.
_STARTS = itertools.cycle(range(0, 32 * 17 * _CACHE_LINE, 17 * _CACHE_LINE))


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Flat and uninitialised. On Linux it asks for huge pages, which stream faster."""
    nbytes = numel * dtype.itemsize
    with torch.inference_mode(False):  # later steps may run outside it
        if device.type != "cpu" or nbytes < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(numel, dtype=dtype, device=device)
        start = next(_STARTS)
        pages = mmap.mmap(-1, start + nbytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without them
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=dtype, offset=start)


def allocate_state(layout: Layout) -> Segments:
    """A tensor for each slot, each starting on a cache line, as streaming stores need, unless
    the slots adjoin.
    """
    line = 1 if layout.adjoining else _CACHE_LINE // layout.state_dtype.itemsize
    padded = [-(-size // line) * line for size in layout.sizes]
    with torch.inference_mode(False):
        return layout.views(allocate(sum(padded), layout.state_dtype, layout.device), padded)
