"""What every transport owes the engine, and `broadcast_parameters`."""

import pytest
import torch
from torch import nn

import gradcomp
from tests.scenarios.registry import Registry
from tests.scenarios.world import assert_same, noise

COLLECTIVES = Registry()
scenario = COLLECTIVES.scenario


@scenario()
def sums_for_long_delays_have_the_same_bits_everywhere(world):
    link = world.transport.for_long_delays()
    shapes = [(1,), (7,), (100_003,)]
    given = [noise(shapes, rank) for rank in range(world.size)]
    handles = [link.allreduce(each.clone(), f"far {i}") for i, each in enumerate(given[world.rank])]
    sums = [handle.wait() for handle in handles]
    torch.testing.assert_close(sums, list(map(sum, zip(*given))))
    world.assert_agreed(sums)


@scenario()
def long_gathers_may_be_ragged_and_in_flight_together(world):
    ranks = range(world.size)
    rounds = [
        [torch.full((length(rank),), 16 * i + rank, dtype=torch.uint8) for rank in ranks]
        for i, length in enumerate([lambda _: 100_000, lambda rank: rank % 3 * 70_001, lambda _: 9])
    ]
    handles = [
        world.transport.allgather(parts[world.rank], list(map(len, parts)), str(i))
        for i, parts in enumerate(rounds)
    ]
    assert_same([handle.wait() for handle in handles[::-1]], list(map(torch.cat, rounds[::-1])))


@scenario()
def collectives_carry_any_lengths(world):
    transport, ranks = world.transport, range(world.size)

    def part(source, target):
        return torch.full(((3 * source + target) % 4 * 50,), 16 * source + target).byte()

    mine, for_me = [part(world.rank, r) for r in ranks], [part(r, world.rank) for r in ranks]
    firsts = [part(rank, 0) for rank in ranks]
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    ramps = [(torch.arange(n) % 4).to(dtype) for n in (1, 7, 1001) for dtype in dtypes]
    handles = [
        transport.alltoall(torch.cat(mine), list(map(len, mine)), list(map(len, for_me)), "a"),
        transport.allgather(firsts[world.rank], list(map(len, firsts)), "b"),
        transport.alltoall(mine[0][:0], [0] * world.size, [0] * world.size, "c"),
        *(transport.allreduce(ramp * (world.rank + 1), str(i)) for i, ramp in enumerate(ramps)),
    ]
    sums = [ramp * (sum(ranks) + world.size) for ramp in ramps]
    expected = [torch.cat(for_me), torch.cat(firsts), mine[0][:0], *sums]
    assert_same([handle.wait() for handle in handles[::-1]], expected[::-1])


@scenario()
def neighbours_swap_any_lengths(world):
    def message(rank, turn):
        return torch.full(((rank + turn) % 3 * 70_001,), 10 * rank + turn).byte()

    peers = [rank for rank in (world.rank - 1, world.rank + 1) if rank in range(world.size)]
    expected = [[message(peer, turn) for peer in peers] for turn in range(3)]
    link = world.transport.for_long_delays()
    handles = [
        link.neighbours(message(world.rank, i), peers, [*map(len, each)], room, f"swap {i}")
        for i, each in enumerate(expected)
        for room in [torch.zeros_like(torch.cat(each))]
    ]
    assert_same([handle.wait() for handle in handles], list(map(torch.cat, expected)))


@scenario()
def private_transports_keep_orders_of_their_own(world):
    pair = [world.transport.private() for _ in range(2)]
    order = [1, 0] if world.rank % 2 else [0, 1]
    handles = {i: pair[i].allreduce(torch.full((5,), 1.0 + 99 * i), f"p{i}") for i in order}
    assert [handles[i].wait()[0] for i in (0, 1)] == [world.size, 100 * world.size]


@scenario()
def broadcast_copies_parameters_and_buffers(world):
    def model(rank):
        layers = nn.Sequential(nn.Conv2d(3, 5, 3).half(), nn.BatchNorm2d(5), nn.Linear(7, 3))
        layers.register_buffer("flags", torch.tensor([rank == 1] * 3))
        layers.register_buffer("nothing", torch.empty(0))
        for tensor in layers.state_dict().values():
            if tensor.dtype is not torch.bool:
                tensor.copy_(10 * noise([tensor.shape], rank)[0])
        return layers.to(memory_format=torch.channels_last) if rank % 2 else layers

    mine = model(world.rank)
    gradcomp.broadcast_parameters(mine, 1, world.transport)
    assert_same(mine.state_dict(), model(1).state_dict())
    last = world.rank == world.size - 1
    with pytest.raises(ValueError, match=r"tensor 'w' is \(3,\) .* but \(4,\)"):
        gradcomp.broadcast_parameters({"w": torch.ones(3 + last)}, 0, world.transport)
    with pytest.raises(ValueError, match="root_rank is 0 on rank 0, but 1"):
        gradcomp.broadcast_parameters(mine, int(last), world.transport)
    with pytest.raises(ValueError, match="root_rank must be"):
        gradcomp.broadcast_parameters(mine, world.size, world.transport)
