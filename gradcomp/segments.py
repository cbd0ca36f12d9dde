"""A bucket's tensors, in the form that kernels take them."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MAX_NUMEL = 2**31 - 1024  # indices are int32, and kernels count a little past the end

Derived = TypeVar("Derived")

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Slot:
    """One parameter's place in the exchange. Its name keys its state."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    channels_last: bool = False
    # For a slot that stands for a part of its tensor: where that starts, and the length of a row.
    start: int = 0
    row: int = 0

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Slot:
        if tensor.dtype not in DTYPES:
            raise TypeError(
                f"{name!r} is {tensor.dtype}; gradcomp takes float16, bfloat16, float32 and float64"
            )
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(f"{name!r} is {tensor.layout}; gradcomp takes dense and COO tensors")
        if tensor.numel() > MAX_NUMEL:
            raise ValueError(
                f"{name!r} has {tensor.numel():,} elements; the limit is {MAX_NUMEL:,} a tensor"
            )
        channels_last = (
            tensor.layout is torch.strided
            and tensor.dim() in _CHANNELS_LAST
            and not tensor.is_contiguous()
            and tensor.is_contiguous(memory_format=_CHANNELS_LAST[tensor.dim()])
        )
        return cls(name, tensor.shape, tensor.dtype, tensor.device, channels_last)

    @property
    def numel(self) -> int:
        return self.shape.numel()

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def row_shape(self) -> torch.Size:
        """A row is what lies under one index of the first dimension, or all of a vector."""
        shape = self.shape
        while len(shape) > 1 and shape[0] == 1 and not self.channels_last:
            shape = shape[1:]
        return shape[1:] if len(shape) > 1 else shape

    @property
    def row_length(self) -> int:
        return self.row or self.row_shape.numel()

    @property
    def memory_format(self) -> torch.memory_format:
        return _CHANNELS_LAST[len(self.shape)] if self.channels_last else torch.contiguous_format

    def empty(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(
            self.shape,
            dtype=dtype or self.dtype,
            device=self.device,
            memory_format=self.memory_format,
        )

    def describes(self, tensor: Tensor) -> bool:
        """Whether `tensor` has this shape, type and device, however it lies in memory."""
        return (tensor.shape, tensor.dtype, tensor.device) == (self.shape, self.dtype, self.device)

    def is_flat(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one run of memory in this slot's order."""
        return tensor.layout is torch.strided and tensor.is_contiguous(
            memory_format=self.memory_format
        )


class Layout:
    """Slots of one type and device, with what every step asks about them worked out once.

    State for `adjoining` slots lies end to end, so that it can also be seen as one tensor.
    """

    def __init__(self, slots: Sequence[Slot], adjoining: bool = False) -> None:
        self.slots, self.adjoining = tuple(slots), adjoining
        self.dtype, self.device = slots[0].dtype, slots[0].device
        is_half = self.dtype in (torch.float16, torch.bfloat16)
        self.state_dtype = torch.float32 if is_half else self.dtype
        self.names = [slot.name for slot in slots]
        self.shapes = [slot.shape for slot in slots]
        self.formats = [slot.memory_format for slot in slots]
        self.sizes = tuple(slot.numel for slot in slots)
        self.numel = sum(self.sizes)
        self.nbytes = self.numel * self.dtype.itemsize
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def row_lengths(self) -> tuple[int, ...]:
        return tuple(slot.row_length for slot in self.slots)

    @cached_property
    def keys(self) -> tuple[int, ...]:
        """What gives each slot random draws of its own."""
        return tuple(
            zlib.crc32(slot.name.encode(errors="replace")) << 32 | slot.start for slot in self.slots
        )

    def derived(self, make: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """`make(self, *arguments)`, called once and kept for as long as this layout is."""
        key = make, arguments
        if key not in self._derived:
            self._derived[key] = make(self, *arguments)
        result: Derived = self._derived[key]
        return result

    def retyped(self, dtype: torch.dtype, adjoining: bool = False) -> Layout:
        return self.derived(_retyped, dtype, adjoining)

    def __len__(self) -> int:
        return len(self.slots)

    def views(self, flat: Tensor, padded: Sequence[int] | None = None) -> Segments:
        """The slots laid end to end in `flat`, each taking its size or its `padded` size."""
        strides = (
            torch.empty(shape, device="meta", memory_format=form).stride()
            for shape, form in zip(self.shapes, self.formats)
        )
        parts = zip(flat.split(list(padded or self.sizes)), self.shapes, strides)
        views = Segments(self, [part.as_strided(*view) for part, *view in parts], flat.dtype)
        views.whole = None if padded else flat
        return views

    def parts(self, flat: Tensor) -> Segments:
        """As `views`, but flat, and at far less cost."""
        if flat.numel() != self.numel or not flat.is_contiguous() or flat.device != self.device:
            raise MisfitError("a flat buffer must match its layout")
        parts = Parts(self, [flat], [0] * len(self), [0, *itertools.accumulate(self.sizes[:-1])])
        parts.whole = flat
        return parts


def _retyped(layout: Layout, dtype: torch.dtype, adjoining: bool) -> Layout:
    return Layout([replace(slot, dtype=dtype) for slot in layout.slots], adjoining)


def even_parts(total: int, count: int) -> list[int]:
    """`count` lengths that add up to `total`, and differ by at most one."""
    return [total * (i + 1) // count - total * i // count for i in range(count)]


class MisfitError(ValueError):
    """A tensor cannot be used as it is for its slot."""


class Segments:
    """One tensor for each slot of a layout, checked so that its address can go to a kernel."""

    whole: Tensor | None = None  # a flat buffer of gradcomp's own, if the tensors fill one

    def __init__(
        self, layout: Layout, tensors: Sequence[Tensor | None], dtype: torch.dtype | None = None
    ) -> None:
        self.layout = layout
        self.dtype = dtype = dtype or layout.dtype
        device, strided = layout.device, torch.strided
        self.tensors = [
            tensor
            for tensor, shape, form in zip(tensors, layout.shapes, layout.formats)
            if tensor is not None
            and tensor.dtype is dtype
            and tensor.shape == shape
            and tensor.device == device
            and tensor.layout is strided
            and tensor.is_contiguous(memory_format=form)
        ]
        if not len(self.tensors) == len(tensors) == len(layout):
            raise MisfitError("tensors must be dense and match their slots")
        self.pointers = list(map(Tensor.data_ptr, self.tensors))
        if 0 in self.pointers:
            for slot, pointer in zip(layout.slots, self.pointers):
                if slot.numel and not pointer:
                    raise TypeError(f"{slot.name!r} has no memory of its own; pass a plain tensor")

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> Segments:
        return cls(Layout([Slot.of(str(i), tensor) for i, tensor in enumerate(tensors)]), tensors)

    def flat(self) -> list[Tensor]:
        """One-dimensional views, in memory order."""
        return [tensor.as_strided((tensor.numel(),), (1,)) for tensor in self.tensors]


class Parts(Segments):
    """Runs of memory inside checked tensors. Slot i starts at `starts[i]` in `sources[i]`."""

    def __init__(
        self,
        layout: Layout,
        wholes: Sequence[Tensor],
        sources: Sequence[int],
        starts: Sequence[int],
    ) -> None:
        self.layout, self.dtype = layout, wholes[0].dtype
        self._wholes, self._sources, self._starts = wholes, sources, starts
        bases, width = list(map(Tensor.data_ptr, wholes)), self.dtype.itemsize
        self.pointers = [bases[source] + width * start for source, start in zip(sources, starts)]

    @cached_property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        wholes = [whole.as_strided((whole.numel(),), (1,)) for whole in self._wholes]
        places = zip(self._sources, self._starts, self.layout.sizes)
        return [wholes[source].narrow(0, start, size) for source, start, size in places]


class State(NamedTuple):
    """A piece of state for a bucket. Read `old` and fill `new`, which a taken step keeps."""

    old: Segments
    new: Segments
