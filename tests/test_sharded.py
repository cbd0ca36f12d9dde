"""The sharded exchange: its cuts, its traffic and when it is chosen."""

import random

import pytest
import torch

import gradcomp
from gradcomp.methods.shards import Shards
from gradcomp.segments import Layout, Slot
from gradcomp.transports import run_in_threads
from tests.scenarios.world import METHODS, averaged, build, local_state, noise

CODED = [name for name in METHODS if "exchange" in build(name).settings() and "-" not in name]


def test_shards_cover_every_element_once():
    chance = random.Random(0)
    for _ in range(100):
        lengths = [1, 2, 3, 17, 64, 1000, 20_000]
        shapes = [chance.choices(lengths, k=chance.randint(0, 2)) + [1] * (i % 2) for i in range(4)]
        tensors = [torch.empty(shape, device="meta") for shape in shapes]
        layout = Layout([Slot.of(str(i), tensor) for i, tensor in enumerate(tensors)])
        size = chance.choice([1, 2, 3, 8, 13])
        owned = [Shards(layout, size, rank).owned for rank in range(size)]
        for slot in layout.slots:
            pieces = [p for each in owned if each for p in each.slots if p.name == slot.name]
            edges = sorted((piece.start, piece.start + piece.numel) for piece in pieces)
            assert [start for start, _ in edges] + [slot.numel] == [0] + [end for _, end in edges]


def traffic(name, size, **options):
    """The busiest rank's bytes in a step, over those of a dense ring allreduce."""

    def work(transport):
        method, (gradient,) = build(name, **options), noise([(1024, 512)], transport.rank % 4)
        averaged(gradient, method, transport)
        before = method.stats()
        averaged(gradient, method, transport)
        return (method.stats().wire_bytes - before.wire_bytes) / before.dense_wire_bytes

    return max(run_in_threads(size, work))


@pytest.mark.parametrize(
    ("name", "bits"), [("SignSGD", 1), ("TernGrad", 2), ("QSGD", 4), ("FP16", 16)]
)
def test_default_traffic_stays_flat_as_ranks_grow(name, bits):
    for size in (2, 8, 64):
        assert bits / 32 < traffic(name, size) < 1.1 * bits / 32
    assert traffic(name, 8, exchange="allgather") > 4 * bits / 32


@pytest.mark.parametrize("name", CODED)
def test_the_default_changes_over_before_allgather_stops_paying(name):
    for size in (3, 4, 9, 17):
        assert traffic(name, size) < 0.55


def test_no_rank_sends_over_two_payloads_even_where_few_own_a_piece():
    def work(transport):
        method = gradcomp.FP16()
        averaged(torch.ones(128, 64), method, transport)
        before = method.stats()
        averaged(torch.ones(128, 64), method, transport)
        return (method.stats().wire_bytes - before.wire_bytes) / before.payload_bytes

    assert max(run_in_threads(16, work)) == pytest.approx(2, abs=0.001)  # with the census


def test_top_k_is_sharded_only_among_many_ranks():
    assert traffic("TopK", 16, density=0.1) == pytest.approx(0.93, rel=0.02)
    assert traffic("TopK", 17, density=0.1) == pytest.approx(0.117, rel=0.1)
    assert traffic("TopK", 8, density=0.3) == pytest.approx(0.34, rel=0.02)


def test_a_shards_residual_survives_a_change_of_plan():
    def work(transport):
        method, sent = gradcomp.ScaledSign(), 0
        for step in range(60):
            tensors = {"w": noise([(9000,)], transport.rank)[0] * (step == 0)}
            if step % 2:
                tensors["other"] = torch.ones(20_000)
            gradcomp.average_(tensors, method, transport)
            sent += tensors["w"]
        held = local_state(method)["w"]
        return sent, held["residual"].double().sum() / 5 + held["shard residual"].double().sum()

    sent, held = zip(*run_in_threads(5, work))
    given = sum(noise([(9000,)], rank)[0] for rank in range(5)) / 5
    assert abs(sent[0].double().sum() + sum(held) - given.double().sum()) < 1e-3
    assert (sent[0] - given).norm() < 0.1 * given.norm()


def test_damage_to_one_shard_reaches_every_rank():
    def work(transport):
        method, send = gradcomp.TopK(exchange="sharded"), transport.alltoall
        if transport.rank == 0:
            transport.alltoall = lambda payload, sent, *rest: send(
                payload.where(torch.arange(len(payload)) >= sent[0], 0x7F), sent, *rest
            )
        try:
            return averaged(torch.ones(9000), method, transport).isfinite().all().item()
        except RuntimeError as error:
            return str(error)

    assert run_in_threads(3, work) == [
        "a payload arrived damaged; the step was dropped",
        False,
        False,
    ]
