"""Collectives on torch.distributed's Gloo and NCCL backends."""

from __future__ import annotations

import atexit
import functools
import itertools
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp.transports.base import Handle, Transport
from gradcomp.transports.forks import never_free_after_fork
from gradcomp.transports.sharded_sum import ShardedSum
from gradcomp.transports.staging import on_host, room_on_host

_LONGEST_SHORT_PART = 32 << 10  # bytes; up to here, Gloo's own gather is as quick as messages
_shared: weakref.WeakKeyDictionary[Any, _Backends] = weakref.WeakKeyDictionary()  # by group


class TorchDistributed(Transport):
    """The ranks of a process group; by default all of them. Call `init_process_group` first.

    CUDA tensors travel by NCCL if the group has it. All else travels by Gloo.
    """

    def __init__(self, group: Any = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "call torch.distributed.init_process_group() before using it as a transport"
            )
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not in this process group")
        self._group: Any = dist.group.WORLD if group is None else group
        if not isinstance(self._group, dist.ProcessGroup):
            raise TypeError(f"group must be a torch.distributed process group, not {group!r}")
        self._ranks = tuple(dist.get_process_group_ranks(self._group))
        self._own: _Backends | None = None
        self._sums_in_shards = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchDistributed) and self._group is other._group

    def __hash__(self) -> int:
        return hash(self._ranks)

    @property
    def rank(self) -> int:
        return int(self._group.rank())

    @property
    def size(self) -> int:
        return len(self._ranks)

    def private(self) -> TorchDistributed:
        other = TorchDistributed(self._group)
        other._own = _Backends(self._group)
        return other

    def for_long_delays(self) -> Transport:
        other = self.private()
        other._sums_in_shards = True  # Gloo's ring takes a round trip for each of 2(n - 1) hops
        return other

    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        backend, carried = self._carrier(payload)
        if self._sums_in_shards and carried.is_cpu:
            return _Work([_Sum(self._backends(), carried)], carried, payload.device)
        return _Work([backend.allreduce([carried])], carried, payload.device)

    def allgather(self, payload: Tensor, sizes: Sequence[int], tag: str) -> Handle:
        backend, carried = self._carrier(payload)
        if carried.is_cpu and max(sizes) > _LONGEST_SHORT_PART:
            return self._gather_by_messages(carried, sizes, payload.device)
        if min(sizes) < max(sizes):  # the backends gather only equal parts
            return self.alltoall(payload.repeat(self.size), [len(payload)] * self.size, sizes, tag)
        gathered = carried.new_empty(sum(sizes))
        return _Work([backend._allgather_base(gathered, carried)], gathered, payload.device)

    def alltoall(
        self, payload: Tensor, sent: Sequence[int], received: Sequence[int], tag: str
    ) -> Handle:
        backend, carried = self._carrier(payload)
        parts = carried.new_empty(sum(received))
        work = backend.alltoall_base(
            parts, carried, list(received), list(sent), dist.AllToAllOptions()
        )
        return _Work([work], parts, payload.device)

    def neighbours(
        self, payload: Tensor, peers: Sequence[int], sizes: Sequence[int], room: Tensor, tag: str
    ) -> Handle:
        _, carried = self._carrier(payload)
        if carried.is_cuda:  # NCCL's all-to-all is a group of sends and receives
            return super().neighbours(payload, peers, sizes, room, tag)
        room, messages = room_on_host(room), _Messages(self._backends())
        works = messages.receive(zip(peers, room.split(list(sizes))))
        works += messages.send((peer, carried) for peer in peers)
        return _Work(works, room, payload.device)

    def _gather_by_messages(
        self, own: Tensor, sizes: Sequence[int], device: torch.device
    ) -> Handle:
        """Gloo's own gather sends before it asks to receive. A late rank's request then queues
        behind its data, and the two directions take turns. These messages are never seen to be
        `done` until they are waited for.
        """
        gathered, messages = own.new_empty(sum(sizes)), _Messages(self._backends())
        places = gathered.split(list(sizes))
        works = messages.receive(enumerate(places))
        works += messages.send(((self.rank + i) % self.size, own) for i in range(1, self.size))
        places[self.rank].copy_(own)
        return _Work(works, gathered, device)

    def _backends(self) -> _Backends:
        if self._own is None and self._group not in _shared:
            _shared[self._group] = _Backends(self._group)
        return self._own or _shared[self._group]

    def _carrier(self, payload: Tensor) -> tuple[Any, Tensor]:
        """The backend for a payload, and the payload where that backend needs it."""
        backends = self._backends()
        if payload.is_cuda and backends.nccl is not None:
            return backends.nccl, payload
        return backends.gloo, on_host(payload)


class _Backends:
    """New connections between a group's ranks.

    Unlike `new_group`, this needs no rank outside the group, and is freed with its last user.
    """

    def __init__(self, group: Any) -> None:
        rank, size = group.rank(), group.size()
        c10d: Any = dist.distributed_c10d
        store = c10d.PrefixStore("gradcomp", c10d._get_process_group_store(group))
        number = store.add(f"made by {rank}", 1)
        options = getattr(group._get_backend(group._device_types[0]), "options", None)
        timeout = getattr(options, "_timeout", c10d.default_pg_timeout)

        def connect(backend: Any) -> Any:
            own = c10d.PrefixStore(f"{backend.__name__} {number}", store)
            return backend(own, rank, size, timeout)

        never_free_after_fork(self)
        _pause_at_exit()
        self.gloo = connect(c10d.ProcessGroupGloo)
        self.tags = itertools.cycle(range(1 << 20))
        self.nccl = None
        if "nccl" in dist.get_backend_config(group):
            self.nccl = connect(c10d.ProcessGroupNCCL)


@functools.cache
def _pause_at_exit() -> None:
    """Gloo's threads take the GIL to let go of a finished collective's tensors. If Python has begun
    to shut down by then, the process aborts.
    """
    atexit.register(time.sleep, 0.05)


class _Messages:
    """One phase of point-to-point messages on Gloo. Each is paired with a rank."""

    def __init__(self, backends: _Backends) -> None:
        self._gloo, self._tag = backends.gloo, next(backends.tags)

    def send(self, messages: Iterable[tuple[int, Tensor]]) -> list[Any]:
        return self._post(self._gloo.send, messages)

    def receive(self, places: Iterable[tuple[int, Tensor]]) -> list[Any]:
        return self._post(self._gloo.recv, places)

    def _post(self, call: Any, pairs: Iterable[tuple[int, Tensor]]) -> list[Any]:
        own = self._gloo.rank()
        return [call([each], rank, self._tag) for rank, each in pairs if rank != own and len(each)]


class _Sum:
    """Gloo sends only once it hears of the receive, so both phases' are posted at the start."""

    def __init__(self, backends: _Backends, total: Tensor) -> None:
        self._plan = plan = ShardedSum(total, backends.gloo.rank(), backends.gloo.size())
        first, self._second = _Messages(backends), _Messages(backends)
        self._scatter = first.receive(enumerate(plan.scatter[1]))
        self._gather = self._second.receive(enumerate(plan.gather[1]))
        self._scatter += first.send(enumerate(plan.scatter[0]))

    def is_completed(self) -> bool:
        return False

    def wait(self) -> None:
        for work in self._scatter:
            work.wait()
        self._plan.add()
        for work in self._second.send(enumerate(self._plan.gather[0])) + self._gather:
            work.wait()


@dataclass(frozen=True)
class _Work:
    works: Sequence[Any]
    result: Tensor
    device: torch.device

    def done(self) -> bool:
        # For NCCL only the stream waits. Its collectives then start at the same point on all ranks.
        return self.result.is_cuda or all(work.is_completed() for work in self.works)

    def wait(self) -> Tensor:
        for work in self.works:
            work.wait()
        return self.result.to(self.device, non_blocking=True)
