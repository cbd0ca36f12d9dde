"""The CUDA kernels, on a tensor's device and torch's current stream there."""

import functools
import importlib
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from gradcomp import _native


@functools.cache
def module() -> ModuleType | None:
    """None if gradcomp was built without nvcc. Importing it needs no driver."""
    try:
        return importlib.import_module("gradcomp._cuda")
    except ModuleNotFoundError:
        return None


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run there, if they cannot."""
    if (kernels := module()) is None:
        return "it was built without nvcc; install it again with a CUDA toolkit on PATH"
    if torch.version.cuda is None:
        return "this torch is not a CUDA build"
    with torch.cuda.device(device):
        reason: str | None = kernels.obstacle()
    return reason and f"{reason}; install it again with a CUDA toolkit that suits this GPU"


def kernels_on(device: torch.device) -> _native.Kernels:
    """For a device with no obstacle."""
    if device.index != torch._C._cuda_getDevice():
        return cast(_native.Kernels, _OnAnotherDevice(device))
    # The public call makes a Stream object, which takes longer than a launch.
    return bind(module(), device, torch._C._cuda_getCurrentRawStream(device.index))


@functools.lru_cache
def bind(kernels: Any, device: torch.device, stream: int) -> _native.Kernels:
    def allocate(nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    return cast(_native.Kernels, kernels.Kernels(stream, allocate))


class _OnAnotherDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: object) -> None:
            with torch.cuda.device(self._device):
                getattr(kernels_on(self._device), name)(*arguments)

        return call
