"""Collectives within nodes and between them, each made of all-to-alls over all ranks.

A transport therefore needs no subgroups, which Horovod could not add while it runs.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp.protocol import AllGather, AllReduce, AllToAll, Round, Rounds
from gradcomp.segments import even_parts


@dataclasses.dataclass(frozen=True)
class Group:
    """Some of the ranks, as `rank` sees them. One that is not a member sends and gets nothing."""

    members: Sequence[int]
    rank: int
    size: int
    within_nodes: bool

    def deal(self, parts: Sequence[Tensor], received: Sequence[int]) -> AllToAll:
        """The round that sends each member its part."""
        both_ways = [0] * self.size, [0] * self.size
        payload = parts[0].new_empty(0, dtype=torch.uint8)
        if self.rank in self.members:
            payload = torch.cat(list(parts)).view(torch.uint8)
            for member, part, length in zip(self.members, parts, received):
                both_ways[0][member], both_ways[1][member] = part.nbytes, length
        return AllToAll(
            payload,
            followed=True,
            relayed=True,
            sent=both_ways[0],
            received=both_ways[1],
            within_nodes=self.within_nodes,
        )

    def sum(self, flat: Tensor, standing_for: Round | None = None) -> Rounds:
        """Each member adds up a shard, and sends that to all."""
        count = len(self.members)
        shards = flat.split(even_parts(len(flat), count))
        mine = shards[self.members.index(self.rank)] if self.rank in self.members else flat[:0]
        request = self.deal(shards, [mine.nbytes] * count)
        parts = yield dataclasses.replace(request, standing_for=standing_for)
        total = parts.view(flat.dtype).view(count, len(mine)).sum(0)
        return (yield self.deal([total] * count, [shard.nbytes for shard in shards]))


class Nodes:
    """Each node's first rank speaks for it."""

    def __init__(self, nodes: Sequence[int], rank: int) -> None:
        self.index, self.count = nodes[rank], max(nodes) + 1
        self.largest = max(Counter(nodes).values())
        near = [other for other, node in enumerate(nodes) if node == self.index]
        speakers = [nodes.index(node) for node in range(self.count)]
        self.own = Group(near, rank, len(nodes), within_nodes=True)
        self._speakers = Group(speakers, rank, len(nodes), within_nodes=False)

    def perform(self, request: Round) -> Rounds:
        """Answers a round whose ranks are nodes, on every rank."""
        payload, speakers = request.payload, self._speakers
        if isinstance(request, AllReduce):
            length = payload.nbytes
            answer = yield from speakers.sum(payload, request)
        else:
            if isinstance(request, AllToAll):
                parts, received = payload.split(list(request.sent)), request.received
            elif isinstance(request, AllGather):
                parts = [payload] * self.count
                received = request.sizes or [len(payload)] * self.count
            else:
                raise TypeError(f"Hierarchical cannot carry {request!r}")
            length = sum(received)
            answer = yield dataclasses.replace(speakers.deal(parts, received), standing_for=request)
        count = len(self.own.members)
        relay = self.own.deal([answer] * count, [length] + [0] * (count - 1))
        answer = yield dataclasses.replace(relay, followed=request.followed)
        return answer.view(payload.dtype)
