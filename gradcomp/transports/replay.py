"""A stand-in for any number of ranks, for timing a method in one process. Results mean nothing."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from gradcomp.transports.base import Finished, Handle, Transport


class Replay(Transport):
    """Rank 0 of many, whose peers are its own earlier payloads: all the decoding, no network."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._gathered: dict[str, Tensor] = {}
        self._turn: dict[str, int] = {}
        self._scattered: dict[str, list[Tensor]] = defaultdict(list)  # by bucket

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return self._size

    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        return Finished(payload)

    def allgather(self, payload: Tensor, sizes: Sequence[int], tag: str) -> Handle:
        # What was scattered has the form of what the owners of the shards would send back.
        if scattered := self._scattered[tag.rpartition(".")[0]]:
            return Finished(scattered.pop(0))
        if len(payload) <= 8:  # a length, which must be this step's
            return Finished(payload.repeat(self._size))
        if len(self._gathered.get(tag, [()])[0]) != len(payload):
            self._gathered[tag] = payload.repeat(self._size, 1)
        self._turn[tag] = (self._turn.get(tag, 0) + 1) % self._size
        self._gathered[tag][self._turn[tag]] = payload
        return Finished(self._gathered[tag].flatten())

    def alltoall(
        self, payload: Tensor, sent: Sequence[int], received: Sequence[int], tag: str
    ) -> Handle:
        self._scattered[tag.rpartition(".")[0]].append(payload)
        return Finished(payload[: sent[0]].repeat(self._size))
