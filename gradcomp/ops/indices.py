"""Increasing indices in the code of Elias and Fano. docs/payloads.md has the layout.

Entries are int32, in rows of an index alone, or of an index and a word that travels as it is. Each
list has `keep` of them, with indices below its size.
"""

import functools

import torch
from torch import Tensor

from gradcomp import _native
from gradcomp.ops import backend
from gradcomp.ops.reference import indices as reference


@functools.lru_cache(maxsize=256)
def words(sizes: tuple[int, ...], keep: tuple[int, ...], width: int) -> tuple[int, ...]:
    """Each list's length, in 32-bit words."""
    if len(keep) != len(sizes) or not all(0 <= k <= n < 2**31 for k, n in zip(keep, sizes)):
        raise ValueError("keep needs a count from 0 to its size for each list")
    if width not in (1, 2):
        raise ValueError(f"an entry has 1 or 2 words, not {width}")
    return tuple(sum(reference.sections(size, count, width)) for size, count in zip(sizes, keep))


def pack(entries: Tensor, sizes: tuple[int, ...], keep: tuple[int, ...], payload: Tensor) -> None:
    """Fills `payload` with the lists, whose indices must be in order and in range."""
    width = entries.shape[1]
    lengths = words(sizes, keep, width)
    backend.check_buffer("the entries", entries, torch.int32, width * sum(keep), payload)
    backend.check_buffer("the index lists", payload, torch.uint8, 4 * sum(lengths), payload)
    backend.check_aligned("the index lists", payload)
    if kernels := backend.kernels_for(payload):
        table = _native.Table(_native.DType.float32, sizes, (), keep=keep, words=lengths)
        kernels.pack_indices(table, entries.data_ptr(), width, payload.data_ptr())
    else:
        reference.pack(entries, sizes, keep, payload)


def unpack(
    payloads: Tensor, peers: int, sizes: tuple[int, ...], keep: tuple[int, ...], width: int
) -> Tensor:
    """All peers' entries. Damage can put indices out of order or out of range, and whatever reads
    them must check: a list with the wrong number of marks gives -1 throughout.
    """
    lengths = words(sizes, keep, width)
    expected = 4 * peers * sum(lengths)
    backend.check_buffer("the index lists", payloads, torch.uint8, expected, payloads)
    payloads = backend.aligned(payloads)
    entries = payloads.new_empty(peers * sum(keep), width, dtype=torch.int32)
    if kernels := backend.kernels_for(payloads):
        table = _native.Table(_native.DType.float32, sizes, (), keep=keep, words=lengths)
        kernels.unpack_indices(table, payloads.data_ptr(), peers, entries.data_ptr(), width)
    else:
        reference.unpack(payloads, sizes * peers, keep * peers, entries)
    return entries
