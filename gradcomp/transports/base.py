"""What the engine needs of a transport."""

from __future__ import annotations

import atexit
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

_LONGEST_NAP = 1e-3  # seconds


class _ThisThread(threading.local):
    is_beside_training = False  # if so, it must not spin while it waits


this_thread = _ThisThread()


class Handle(Protocol):
    """A collective in flight."""

    def done(self) -> bool:
        """Whether `wait` would return at once."""

    def wait(self) -> Tensor: ...


@dataclass(frozen=True)
class Finished:
    """The handle of a collective that had nothing to wait for."""

    result: Tensor

    def done(self) -> bool:
        return True

    def wait(self) -> Tensor:
        return self.result


class Transport(ABC):
    """Every rank issues the same collectives in the same order, under the same tags.

    No two collectives in flight share a tag, and only an all-to-all can be empty on all ranks.
    Transports that connect the same ranks compare equal.
    """

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        """The sum, with the same bits on every rank and in every run. May overwrite `payload`."""

    @abstractmethod
    def allgather(self, payload: Tensor, sizes: Sequence[int], tag: str) -> Handle:
        """All ranks' bytes end to end, given how many each has."""

    @abstractmethod
    def alltoall(
        self, payload: Tensor, sent: Sequence[int], received: Sequence[int], tag: str
    ) -> Handle:
        """Sends each rank its `sent` bytes, and gives the `received` ones end to end."""

    def neighbours(
        self, payload: Tensor, peers: Sequence[int], sizes: Sequence[int], room: Tensor, tag: str
    ) -> Handle:
        """Sends bytes to each of `peers`, and gives theirs end to end, perhaps in `room`."""
        sent, received = [0] * self.size, [0] * self.size
        for peer, size in zip(peers, sizes):
            sent[peer], received[peer] = len(payload), size
        return self.alltoall(payload.repeat(len(peers)), sent, received, tag)

    def before_closing(self, finish: Callable[[], None]) -> None:
        """Calls `finish` at the program's end, while it can still wait for a collective."""
        atexit.register(finish)

    def check_threads(self) -> None:  # noqa: B027
        """Raises RuntimeError unless threads other than the main one may use it."""

    def private(self) -> Transport:
        """The same ranks, with an order of collectives that is independent of this transport's.

        All ranks call it together. One that matches collectives by tag needs nothing new.
        """
        return self

    def for_long_delays(self) -> Transport:
        """As `private`, for a user that would rather have more messages than more round trips.

        All ranks must wait for its collectives in one order, since some move only then.
        """
        return self.private()

    def allreduce_bytes(self, payload: Tensor) -> int:
        """The size in which `allreduce` carries `payload`."""
        return payload.nbytes


def nap_until(done: Callable[[], bool]) -> None:
    """Spinning would take a core from the threads that do the work."""
    start = time.perf_counter()
    while not done():
        time.sleep(min((time.perf_counter() - start) / 16, _LONGEST_NAP))
