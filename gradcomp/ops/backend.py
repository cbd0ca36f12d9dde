"""Chooses the kernels for a device, and checks what is handed to them."""

import functools
import os
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp import _native
from gradcomp.ops import cuda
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


def cpu_kernels() -> _native.Kernels:
    """For work that has no reference, the baseline stands in for that."""
    return _cpu_kernels(cpu_backend(), torch.get_num_threads())


@functools.cache
def _cpu_kernels(name: str, threads: int) -> _native.Kernels:
    return _native.Kernels(_native.supported.get(name, _native.supported["baseline"]), threads)


def kernels_for(like: Layout | Tensor) -> _native.Kernels | None:
    """None means the plain-torch reference."""
    device = like.device
    if device.type == "cpu":
        name = cpu_backend()
        return None if name == REFERENCE else _cpu_kernels(name, torch.get_num_threads())
    reason = cuda.obstacle(device) if device.type == "cuda" else "it has no kernels for that device"
    if reason is None:
        return cuda.kernels_on(device)
    _say_once(f"gradcomp uses slower plain torch on {device.type}: {reason}")
    return None


@functools.cache
def _say_once(text: str) -> None:
    warnings.warn(text, stacklevel=1)


def table(gradients: Segments, **columns: Sequence[float]) -> _native.Table:
    layout = gradients.layout
    return _native.Table(
        _NATIVE_DTYPES[gradients.dtype], layout.sizes, gradients.pointers, **columns
    )


def sizes_table(layout: Layout) -> _native.Table:
    """For a kernel that is given its addresses apart."""
    return _native.Table(_NATIVE_DTYPES[layout.dtype], layout.sizes, ())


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


def check_status(status: Tensor, like: Layout | Tensor) -> None:
    check_buffer("the status", status, torch.int32, 1, like)


def check_aligned(what: str, payload: Tensor) -> None:
    """For a payload that is written as words."""
    if payload.storage_offset() % 4:
        raise ValueError(f"{what} should start on a word")


def aligned(payload: Tensor) -> Tensor:
    """For a payload that is read as words."""
    return payload.clone() if payload.storage_offset() % 4 else payload
