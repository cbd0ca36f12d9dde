"""What the tests of kernels share."""

import contextlib
import os
from unittest import mock

import torch

from gradcomp import ops
from gradcomp.ops.backend import CPU_BACKENDS
from gradcomp.segments import Segments, State
from tests.devices import DEVICE, ops_on_device

NATIVE = ("device",) if DEVICE else CPU_BACKENDS[1:]
BACKENDS = ("reference", *NATIVE)
# Either side of a vector, a block, a run of blocks, the sampled size, a tile and a chunk.
EDGES = (4, 8, 16, 64, 128, 256, 2048, 4096, 8192, 32768, 131072)
SIZES = [0, 1, 2, *(edge + step for edge in EDGES for step in (-1, 0, 1))]


@contextlib.contextmanager
def backend(name, threads=1):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with (
            ops_on_device() if name == "device" else mock.patch.dict(os.environ, GRADCOMP_CPU=name)
        ):
            yield
    finally:
        torch.set_num_threads(before)


def guarded(sizes, dtype):
    """Unaligned tensors between guard values, and a check that those are intact."""
    guard = 20 if dtype is torch.uint8 else 17  # payloads start on a word
    wholes = [torch.full((size + 2 * guard,), 7.0, dtype=dtype) for size in sizes]

    def intact():
        return all((whole[:guard] == 7).all() and (whole[-guard:] == 7).all() for whole in wholes)

    return [whole[guard:-guard] for whole in wholes], intact


def make_state(layout, old=None):
    def side(values):
        tensors = [torch.zeros(shape, dtype=layout.state_dtype) for shape in layout.shapes]
        for tensor, value in zip(tensors, values or ()):
            tensor.view(-1).copy_(value)
        return Segments(layout, tensors, layout.state_dtype)

    return State(side(old), side([torch.tensor(float("nan"))] * len(layout)))


def make_feedback(layout, values):
    count = len(layout)
    return ops.Feedback(
        gain=[0.3 + i / 7 for i in range(count)],
        residual=make_state(layout, values),
        momentum=make_state(layout, [value.flip(0) for value in values]),
        beta=[0.9 - i / 100 for i in range(count)],
        nesterov=[i % 2 == 0 for i in range(count)],
    )


def new_status():
    return torch.zeros(1, dtype=torch.int32)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
