"""A bucket's tensors, in the form that kernels take them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MAX_NUMEL = 2**31 - 1024  # indices are int32, and kernels count a little past the end

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Slot:
    """One parameter's place in the exchange. Its name keys its state."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    channels_last: bool = False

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
    """Slots of one type and device, with what every step asks about them worked out once."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = tuple(slots)
        self.dtype, self.device = slots[0].dtype, slots[0].device
        self.state_dtype = torch.promote_types(self.dtype, torch.float32)
        self.names = [slot.name for slot in slots]
        self.shapes = [slot.shape for slot in slots]
        self.formats = [slot.memory_format for slot in slots]
        self.sizes = tuple(slot.numel for slot in slots)
        self.numel = sum(self.sizes)
        self.nbytes = self.numel * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.slots)

    def views(self, flat: Tensor, padded: Sequence[int] | None = None) -> Segments:
        """The slots laid end to end in `flat`, each taking its size or its `padded` size."""
        strides = (
            torch.empty(shape, device="meta", memory_format=form).stride()
            for shape, form in zip(self.shapes, self.formats)
        )
        parts = zip(flat.split(list(padded or self.sizes)), self.shapes, strides)
        return Segments(self, [part.as_strided(*view) for part, *view in parts], flat.dtype)


class MisfitError(ValueError):
    """A tensor cannot be used as it is for its slot."""


class Segments:
    """One tensor for each slot of a layout, checked so that its address can go to a kernel."""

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


class State(NamedTuple):
    """A piece of state for a bucket. Read `old` and fill `new`, which a taken step keeps."""

    old: Segments
    new: Segments
