"""Every decoder, on damaged payloads. tests/emulator/run repeats this under AddressSanitizer."""

import contextlib
import importlib
import random
from unittest import mock

import pytest
import torch

import gradcomp
from gradcomp import _native, ops
from gradcomp.methods.coded import Coded
from gradcomp.ops import backend
from gradcomp.protocol import DAMAGED
from gradcomp.segments import DTYPES, Segments
from gradcomp.transports import Lone
from gradcomp.transports.base import Finished
from tests.devices import DEVICE, emulated
from tests.kernels import new_status
from tests.scenarios.world import METHODS, assert_same, build, local_state

VARIANTS = {name: lambda name=name, **options: build(name, **options) for name in METHODS}
VARIANTS |= {
    "Elias, 4 bits": lambda **options: gradcomp.QSGD(4, elias=True, **options),
    "Elias, 7 bits": lambda **options: gradcomp.QSGD(7, elias=True, **options),
    "16-bit values": lambda **options: gradcomp.TopK(0.1, gradcomp.FP16(), **options),
}
VARYING = ["Threshold", "ThreeLC", "UnbiasedSparse", "QDiff", "Elias, 4 bits", "Elias, 7 bits"]
SHAPES = [(1,), (5,), (33, 31), (511,), (512,), (40, 40), (4, 8, 3, 3), (2100,)]


@contextlib.contextmanager
def sanitized():
    fastest = backend.CPU_BACKENDS[-1]
    kernels = importlib.import_module("_sanitized").with_decoders(_native.supported[fastest])
    with mock.patch.dict(_native.supported, {fastest: kernels}):
        yield


@pytest.fixture(autouse=True, params=["cpu", "cuda"] if DEVICE == "emulator" else ["cpu"])
def kernels(request):
    with contextlib.ExitStack() as stack:
        if DEVICE == "emulator":
            stack.enter_context(sanitized())
        if request.param == "cuda":
            stack.enter_context(emulated())
        yield request.param


def damage(data, chance):
    """A copy in memory of its own, so that the sanitizer knows where it ends."""
    data, kind = data.clone(), chance.randrange(4)
    at = chance.randrange(len(data))
    if kind == 0:
        data[at] ^= 1 << chance.randrange(8)
    elif kind == 1:
        data[at : at + chance.choice([4, 64, len(data)])] = chance.choice([0, 0x7F, 0xFF])
    elif kind == 2:
        data[at:] = torch.randint(256, (len(data) - at,))
    else:
        data = data.roll(chance.choice([1, 4]))
    return data


def gradients(chance):
    dtype = chance.choice(DTYPES)
    shapes = chance.choices(SHAPES, k=chance.randint(1, 3))
    return [(torch.randn(shape) * torch.randn(shape).exp() / 4).to(dtype) for shape in shapes]


class Faulty(Lone):
    """Changes the answer to one round of a step."""

    def __init__(self):
        vars(self).update(fault=[])

    def answer(self, payload):
        if self.fault and len(payload) > 8:  # neither the census nor a length
            data = payload.view(torch.uint8)
            payload = self.fault.pop()(data).view(payload.dtype)
        return Finished(payload)

    allreduce = allgather = alltoall = lambda self, payload, *_: self.answer(payload)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_damaged_step_stays_in_bounds_and_raises_if_its_length_varies(name, kernels):
    chance = random.Random(0)
    for _ in range(25 if kernels == "cpu" else 2):
        method, transport, tensors = VARIANTS[name](min_numel=0), Faulty(), gradients(chance)
        gradcomp.average_([each.clone() for each in tensors], method, transport)
        state, truncate, changed = local_state(method), chance.random() < 0.2, []

        def fault(data, truncate=truncate, changed=changed):
            damaged = data[:-8] if truncate else damage(data, chance)
            changed.append(not torch.equal(damaged, data))
            return damaged

        transport.fault.append(fault)
        try:
            gradcomp.average_(tensors, method, transport)
        except RuntimeError as error:
            assert "arrived damaged" in str(error) and any(changed)
            assert_same(local_state(method), state)
        else:
            assert not (any(changed) and (truncate or name in VARYING))


@pytest.mark.parametrize("name", [name for name in VARYING if name != "QDiff"])
def test_a_message_is_checked_even_if_its_checksum_is_right(name, kernels):
    chance, verdicts, method = random.Random(0), set(), VARIANTS[name]()
    assert isinstance(method, Coded)
    for _ in range(300 if kernels == "cpu" else 10):
        tensors = Segments.of(gradients(chance))
        layout, coder = tensors.layout, method.coder(tensors.layout)
        payload = torch.empty(sum(coder.sizes(layout)), dtype=torch.uint8)
        coder.encode(tensors, ops.Feedback([1.0] * len(layout)), 0, payload)
        message = coder.shorten(payload, layout)
        cut, longer = (
            message[: chance.randrange(len(message))],
            message.repeat(2)[: len(message) + 4],
        )
        for given, refused in ((damage(message, chance), None), (cut, True), (longer, True)):
            restored, status = torch.zeros_like(payload), new_status()
            coder.restore(given.clone(), restored, layout, status)
            if refused and len(payload) not in (len(message), len(given)):
                assert status == DAMAGED
            coder.decode(restored, 1, tensors, 1, [1.0] * len(layout), status)
            verdicts.add(bool(status & DAMAGED))
    assert verdicts == {False, True}
