"""Sends the tests' CPU tensors through the CUDA kernels.

GRADCOMP_TEST_DEVICE is "emulator", or a device of torch's. With "cpu" it rehearses a GPU's run.
"""

import contextlib
import dataclasses
import importlib
import os
from unittest import mock

import torch

from gradcomp import ops
from gradcomp.ops import backend, bit_list, cuda, indices, lowrank
from gradcomp.segments import Layout, Segments

DEVICE = os.environ.get("GRADCOMP_TEST_DEVICE")
TENSORS_ON = torch.device("cpu" if DEVICE in (None, "emulator") else DEVICE)

_OPS = {
    ops: "select sample thin add_entries scatter_mean pack unpack_mean "
    "flatten unflatten sum_squares combine",
    bit_list: "shorten restore",
    indices: "pack unpack",
    ops.entropy.Code: "shorten restore",
    lowrank: "multiply project reconstruct orthonormalise",
}


def emulated():
    """Within it, all kernels are the emulator's, which `make test-cuda-emulated` builds."""
    kernels = cuda.bind(importlib.import_module("_cuda"), torch.device("cpu"), 0)
    return mock.patch.object(backend, "kernels_for", lambda like: kernels)


@contextlib.contextmanager
def ops_on_device():
    with contextlib.ExitStack() as patches:
        if DEVICE == "emulator":
            patches.enter_context(emulated())
        else:
            for module, names in _OPS.items():
                for name in names.split():
                    op = _on_device(getattr(module, name))
                    patches.enter_context(mock.patch.object(module, name, op))
        yield


def _on_device(op):
    def call(*arguments, **keywords):
        mirror = _Mirror()
        result = op(*mirror.of(arguments), **keywords)
        mirror.copy_back()
        return None if result is None else result.cpu()

    return call


class _Mirror:
    """Copies whole storages, which keeps each tensor's alignment and the guards around it."""

    def __init__(self):
        self._storages = {}

    def of(self, item):
        if isinstance(item, torch.Tensor):
            return self._tensor(item)
        if isinstance(item, Segments):
            return Segments(self.of(item.layout), self.of(item.tensors), item.dtype)
        if isinstance(item, Layout):
            device = torch.empty(0, device=TENSORS_ON).device
            return Layout([dataclasses.replace(slot, device=device) for slot in item.slots])
        if isinstance(item, ops.Feedback):
            return ops.Feedback(*map(self.of, vars(item).values()))
        if isinstance(item, list | tuple):
            return getattr(item, "_make", type(item))(map(self.of, item))
        return item

    def _tensor(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            self._storages[storage.data_ptr()] = whole, whole.to(TENSORS_ON, copy=True)
        copy = self._storages[storage.data_ptr()][1]
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return copy.new_empty(0, dtype=tensor.dtype).set_(copy.untyped_storage(), *place)

    def copy_back(self):
        for whole, copy in self._storages.values():
            whole.copy_(copy)
