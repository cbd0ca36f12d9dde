"""An allreduce in two phases of point-to-point messages."""

import itertools
from collections.abc import Sequence

from torch import Tensor

# What goes to each rank, and where each rank's message lands. One's own are skipped.
Phase = tuple[Sequence[Tensor], Sequence[Tensor]]


class ShardedSum:
    """Each rank sums one shard of `total` and sends it to all, which is a ring allreduce's traffic.

    Perform `scatter`, call `add`, and perform `gather`.
    """

    def __init__(self, total: Tensor, rank: int, size: int) -> None:
        edges = [len(total) * each // size for each in range(size + 1)]
        shards = [total[start:stop] for start, stop in itertools.pairwise(edges)]
        self._mine = mine = shards[rank]
        self._theirs = theirs = list(total.new_empty(size - 1, len(mine)))
        self.scatter: Phase = shards, [*theirs[:rank], mine, *theirs[rank:]]
        self.gather: Phase = [mine] * size, shards

    def add(self) -> None:
        wide = self._mine.float() if self._mine.itemsize < 4 else self._mine
        for part in self._theirs:
            wide += part
        self._mine.copy_(wide)
