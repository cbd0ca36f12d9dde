"""Ranks inside one process, for studying and testing methods without a launcher."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradcomp.transports.base import Finished, Handle, Transport

Result = TypeVar("Result")


@dataclass(frozen=True)
class Lone(Transport):
    """A world of one."""

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return 1

    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        return Finished(payload)

    def allgather(self, payload: Tensor, sizes: Sequence[int], tag: str) -> Handle:
        return Finished(payload)

    def alltoall(
        self, payload: Tensor, sent: Sequence[int], received: Sequence[int], tag: str
    ) -> Handle:
        return Finished(payload)


def run_in_threads(size: int, work: Callable[[Transport], Result]) -> list[Result]:
    """Calls `work(transport)` as each of `size` ranks, and returns their results in rank order.

    Collectives are matched by order, as in MPI. If a rank raises, or returns while others wait for
    it, they raise too, and the first error is raised here.
    """
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    world = _World(size)
    errors: list[BaseException] = []

    def run(rank: int) -> Result:
        try:
            return work(_Thread(world, rank))
        except BaseException as error:
            errors.append(error)
            raise
        finally:
            with world.changed:
                world.left.add(rank)
                world.changed.notify_all()

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    if errors:
        raise errors[0]
    return [future.result() for future in futures]


@dataclass
class _Meeting:
    tag: str
    payloads: dict[int, Any] = field(default_factory=dict)
    results: list[Tensor] | None = None


class _World:
    def __init__(self, size: int) -> None:
        self.size = size
        self.changed = threading.Condition()
        self.channels: Counter[int] = Counter()  # the private ones that each rank has made
        self.open: dict[tuple[int, int], _Meeting] = {}  # by channel and position in its order
        self.left: set[int] = set()


class _Thread(Transport):
    def __init__(self, world: _World, rank: int, channel: int = 0) -> None:
        self._world, self._rank = world, rank
        self._positions = zip(itertools.repeat(channel), itertools.count())

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._world.size

    def private(self) -> Transport:
        with self._world.changed:
            self._world.channels[self._rank] += 1
            return _Thread(self._world, self._rank, self._world.channels[self._rank])

    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        return self._join(
            payload, tag, lambda ranks: [functools.reduce(torch.add, ranks)] * self.size
        )

    def allgather(self, payload: Tensor, sizes: Sequence[int], tag: str) -> Handle:
        return self._join(payload, tag, lambda ranks: [torch.cat(ranks)] * self.size)

    def alltoall(
        self, payload: Tensor, sent: Sequence[int], received: Sequence[int], tag: str
    ) -> Handle:
        def deal(ranks: list[Sequence[Tensor]]) -> list[Tensor]:
            return [torch.cat(parts) for parts in zip(*ranks)]

        return self._join(payload.split(list(sent)), tag, deal)

    def _join(self, payload: Any, tag: str, combine: Callable[[list[Any]], list[Tensor]]) -> Handle:
        """`combine` turns all ranks' payloads into all ranks' results."""
        world = self._world
        _settled(payload[0] if isinstance(payload, tuple) else payload)
        with world.changed:
            position = next(self._positions)
            meeting = world.open.setdefault(position, _Meeting(tag))
            if meeting.tag != tag:
                raise RuntimeError(f"rank {self._rank} issued {tag}, and another {meeting.tag}")
            meeting.payloads[self._rank] = payload
            if len(meeting.payloads) == world.size:
                meeting.results = combine([meeting.payloads[rank] for rank in range(world.size)])
                _settled(meeting.results[0])
                del world.open[position]
                world.changed.notify_all()
        return _Ticket(world, meeting, self._rank)


@dataclass(frozen=True)
class _Ticket:
    world: _World
    meeting: _Meeting
    rank: int

    def done(self) -> bool:
        return self.meeting.results is not None

    def wait(self) -> Tensor:
        with self.world.changed:
            while self.meeting.results is None:
                if absent := self.world.left - self.meeting.payloads.keys():
                    raise RuntimeError(f"rank {min(absent)} left before {self.meeting.tag}")
                self.world.changed.wait()
        return _settled(self.meeting.results[self.rank].clone())


def _settled(tensor: Tensor) -> Tensor:
    """Ranks may work on CUDA streams of their own, and they read each other's memory."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor
