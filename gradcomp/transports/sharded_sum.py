"""An allreduce in two phases of point-to-point messages."""

from collections.abc import Sequence

from torch import Tensor

from gradcomp.segments import even_parts

# What goes to each rank, and where each rank's message lands. One's own are skipped.
Phase = tuple[Sequence[Tensor], Sequence[Tensor]]


class ShardedSum:
    """Each rank sums one shard of `total` and sends it to all, which is a ring allreduce's traffic.

    Perform `scatter`, call `add`, and perform `gather`.
    """

    def __init__(self, total: Tensor, rank: int, size: int) -> None:
        shards = total.split(even_parts(len(total), size))
        self._mine = mine = shards[rank]
        self._theirs = theirs = list(total.new_empty(size - 1, len(mine)))
        self.scatter: Phase = shards, [*theirs[:rank], mine, *theirs[rank:]]
        self.gather: Phase = [mine] * size, shards

    def add(self) -> None:
        wide = self._mine.float() if self._mine.itemsize < 4 else self._mine
        for part in self._theirs:
            wide += part
        self._mine.copy_(wide)
