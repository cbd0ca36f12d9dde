"""The order of rounds, damaged messages and memory."""

import gc
import random
import time
import tracemalloc
import weakref

import pytest
import torch

from gradcomp import DGC, TopK, average_
from gradcomp.engine import Engine
from gradcomp.integrations.average import _Tensors
from gradcomp.transports import Lone, run_in_threads
from gradcomp.transports.base import Finished
from tests.scenarios.two_rounds import TwoRounds
from tests.scenarios.world import METHODS, assert_same, build, local_state, noise

SHAPES = [(50 + i,) for i in range(20)]


def two_rounds(transport, gradients, chance=None):
    """Steps as backward would drive them, with gradients ready in any order and at any time."""
    method = TwoRounds(min_numel=0, bucket_bytes=1)
    source = _Tensors(method, transport)
    engine, results = Engine(method, source, transport), []
    for step in range(3):
        source.tensors = {str(i): tensor for i, tensor in enumerate(gradients(step))}
        for name in chance.sample(list(source.tensors), 18) if chance else ():
            time.sleep(chance.random() * 0.002)
            engine.ready(name)
        engine.finish()
        engine.commit()
        results.append(source.tensors)
    return results


def test_rounds_keep_one_order_whatever_the_timing():
    def work(transport, chance=None):
        return two_rounds(transport, lambda step: noise(SHAPES, transport.rank, step), chance)

    expected = run_in_threads(3, work)[0]
    delayed = run_in_threads(3, lambda transport: work(transport, random.Random(transport.rank)))
    assert_same(delayed, [expected] * 3)


def test_a_second_round_starts_during_backward():
    method = TwoRounds(min_numel=0, bucket_bytes=1)
    source = _Tensors(method, Lone())
    source.tensors = dict(zip("abc", noise(SHAPES[:3])))
    engine = Engine(method, source, Lone())
    engine.finish()
    before = method.stats().collectives
    engine.ready("c")
    engine.ready("b")
    assert method.stats().collectives - before == 3


@pytest.mark.parametrize("senders", [(), (1,)])
def test_payloads_may_be_empty_on_some_ranks_or_all(senders):
    def work(transport):
        gradient = torch.tensor([0.0, 6.0]) * (transport.rank in senders)
        return two_rounds(transport, lambda _: [gradient.clone()])[-1]["0"].tolist()

    assert run_in_threads(3, work) == [[0, 2 * len(senders)]] * 3


class Damaging(Lone):
    """Passes what it gathers under a tag through the function set for that tag's ending."""

    def __init__(self):
        object.__setattr__(self, "damage", {})

    def allgather(self, payload, sizes, tag):
        for ending, damage in self.damage.items():
            payload = damage(payload) if tag.endswith(ending) else payload
        return Finished(payload)


@pytest.mark.parametrize(
    ("ending", "damage"),
    [
        (".0.0", lambda payload: payload[:-3]),
        (".0.0", lambda payload: payload.repeat(2)),
        (".0.0", lambda payload: torch.full_like(payload, 0x7F)),
        (".0.0", torch.zeros_like),
        ("census.0", lambda payload: payload[:0]),
        ("census.0", lambda payload: payload.repeat(2)),
    ],
)
def test_a_damaged_payload_raises_and_leaves_state_as_it_was(ending, damage):
    method, transport = TopK(), Damaging()
    average_(noise([(9000,)]), method, transport)
    before = local_state(method)
    transport.damage[ending] = damage
    with pytest.raises(RuntimeError, match="damaged"):
        average_(noise([(9000,)]), method, transport)
    assert_same(local_state(method), before)
    transport.damage.clear()
    average_(noise([(9000,)]), method, transport)
    assert method.stats().steps == 2


def test_a_fuzzed_handshake_raises():
    chance = random.Random(0)

    def flip(payload):
        payload[chance.randrange(2, len(payload) - 5)] ^= 1 << chance.randrange(8)
        return payload

    for _ in range(50):
        transport = Damaging()
        transport.damage["handshake.1"] = flip
        with pytest.raises(RuntimeError, match="damaged"):
            average_([torch.ones(3)], TopK(), transport)


def test_a_rank_that_raises_in_a_thread_frees_the_others():
    def work(transport):
        if transport.rank == 1:
            raise KeyError("mine")
        average_([torch.ones(3)], TopK(), transport)

    with pytest.raises(KeyError, match="mine"):
        run_in_threads(3, work)


def test_memory_is_flat_over_a_thousand_steps():
    method, tensors = DGC(momentum=0.9, warmup_steps=8), [torch.empty(9000), torch.empty(5)]

    def held_after(steps):
        for _ in range(steps):
            average_([tensor.normal_() for tensor in tensors], method)
        gc.collect()
        live = sum(type(item) is torch.Tensor for item in gc.get_objects())
        return live, method.stats().state_bytes, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(20), held_after(1000)
    finally:
        tracemalloc.stop()
    assert late[:2] == early[:2]
    assert late[1] == 16 * 9000 + 8 * 5
    assert late[2] - early[2] < 8000  # less than a pointer a step


@pytest.mark.parametrize("name", METHODS)
def test_gradients_are_freed_without_the_cyclic_collector(name):
    """A GPU that is short of memory does not set it off."""
    method = build(name, warmup_steps=1)
    gc.disable()
    try:
        for step in range(3):
            gradients = noise([(100, 100), (5,)], step)
            average_(gradients, method, Lone())
            references = list(map(weakref.ref, gradients))
            del gradients
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
