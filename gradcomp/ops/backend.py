"""Chooses the kernels for a device, and checks what is handed to them."""

import os
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp import _native
from gradcomp.segments import DTYPES, Layout, Segments

REFERENCE = "reference"
CPU_BACKENDS = (REFERENCE, *_native.supported)  # slowest first
THREADED = _native.threaded

_NATIVE_DTYPES = {
    dtype: getattr(_native.DType, str(dtype).removeprefix("torch.")) for dtype in DTYPES
}


def cpu_backend() -> str:
    """The fastest that this processor runs, unless GRADCOMP_CPU names another."""
    name = os.environ.get("GRADCOMP_CPU", "").strip().lower() or CPU_BACKENDS[-1]
    if name not in CPU_BACKENDS:
        raise ValueError(f"GRADCOMP_CPU is {name!r}; this machine has {', '.join(CPU_BACKENDS)}")
    return name


def kernels_for(like: Layout | Tensor) -> _native.Kernels | None:
    """None means the plain-torch reference."""
    if like.device.type == "cpu":
        return _native.supported.get(cpu_backend())
    warnings.warn(
        f"gradcomp has no kernels for {like.device.type} and uses slower plain torch there",
        stacklevel=1,  # one place, so that it is said once
    )
    return None


def table(gradients: Segments, **columns: Sequence[float]) -> _native.Table:
    layout = gradients.layout
    return _native.Table(
        _NATIVE_DTYPES[gradients.dtype], layout.sizes, gradients.pointers, **columns
    )


def check_buffer(
    what: str, buffer: Tensor, dtype: torch.dtype, numel: int, like: Layout | Tensor
) -> None:
    if (buffer.dtype, buffer.numel(), buffer.device) != (dtype, numel, like.device):
        raise ValueError(
            f"{what} should be {numel} elements of {dtype} on {like.device}, "
            f"not {buffer.numel()} of {buffer.dtype} on {buffer.device}"
        )
    if not buffer.is_contiguous():
        raise ValueError(f"{what} should be contiguous")


def check_status(status: Tensor, like: Layout) -> None:
    check_buffer("the status", status, torch.int32, 1, like)


def aligned(payload: Tensor) -> Tensor:
    """For a payload that is read as words."""
    return payload.clone() if payload.storage_offset() % 4 else payload
