"""Collectives on Horovod's public API."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcomp.transports.base import Handle, Transport, nap_until

_MAX_COUNT = 2**31 - 1  # Horovod hands counts to MPI as C ints
# The transports in use for allreduces. By id, since those of the same ranks compare equal.
_summing: weakref.WeakValueDictionary[int, Horovod] = weakref.WeakValueDictionary()
_queues = threading.RLock()  # one thread may wait for an operation while another adds the next


class Horovod(Transport):
    """The ranks of a Horovod process set; by default all of them. Call `hvd.init()` first."""

    def __init__(self, process_set: Any = None) -> None:
        try:
            import horovod.torch as hvd
        except ImportError as error:
            raise ImportError(
                "Horovod is missing; build it with `python -m gradcomp install-horovod`"
            ) from error
        if not hvd.is_initialized():
            raise RuntimeError("call hvd.init() before using Horovod as a transport")
        if process_set is None:
            process_set = hvd.global_process_set
        if not isinstance(process_set, hvd.ProcessSet):
            raise TypeError(f"process_set must be an hvd.ProcessSet, not {process_set!r}")
        if process_set.process_set_id is None or not process_set.included():
            raise ValueError(f"rank {hvd.rank()} is not in a registered {process_set}")
        self._hvd = hvd
        self._set = process_set
        self._allreduces: list[_Operation] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Horovod) and self._set.ranks == other._set.ranks

    def __hash__(self) -> int:
        return hash(tuple(self._set.ranks))

    @property
    def rank(self) -> int:
        return int(self._set.rank())

    @property
    def size(self) -> int:
        return int(self._set.size())

    def private(self) -> Transport:
        return Horovod(self._set)

    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        hvd = self._hvd
        carried = payload.float() if payload.dtype is torch.bfloat16 else payload

        def start() -> Any:
            return hvd.allreduce_async_(carried, name=tag, op=hvd.Sum, process_set=self._set)

        if self.size <= 2:  # a sum of two has only one order
            return _Operation(hvd, start, payload.dtype, queue=[])
        # Horovod fuses allreduces that happen to meet, which changes the order of the sum from run
        # to run, so they go one at a time. Backward may reach two optimizers in another order on
        # each rank, which would block a common queue; all ranks wait in the same order.
        _summing[id(self)] = self
        shared = any(other is not self and other == self for other in _summing.values())
        return _Operation(hvd, start, payload.dtype, self._allreduces, held=shared)

    def allgather(self, payload: Tensor, sizes: Sequence[int], tag: str) -> Handle:
        _check_count(sum(sizes))
        hvd = self._hvd
        return _Operation(
            hvd,
            lambda: hvd.allgather_async(payload, name=tag, process_set=self._set),
            payload.dtype,
            queue=[],
        )

    def alltoall(
        self, payload: Tensor, sent: Sequence[int], received: Sequence[int], tag: str
    ) -> Handle:
        _check_count(max(sum(sent), sum(received)))
        hvd = self._hvd
        return _Operation(
            hvd,
            lambda: hvd.alltoall_async(payload, list(sent), name=tag, process_set=self._set),
            payload.dtype,
            queue=[],
        )

    def allreduce_bytes(self, payload: Tensor) -> int:
        return payload.nbytes * (2 if payload.dtype is torch.bfloat16 else 1)


def _check_count(nbytes: int) -> None:
    if nbytes > _MAX_COUNT:
        raise ValueError(
            f"Horovod cannot move {nbytes:,} bytes at once; compress more, or lower bucket_bytes"
        )


class _Operation:
    """A collective that starts once those ahead of it in `queue` are done.

    One that is `held` also waits until something in the queue is waited for.
    """

    def __init__(
        self,
        hvd: Any,
        start: Callable[[], int],
        dtype: torch.dtype,
        queue: list[_Operation],
        held: bool = False,
    ) -> None:
        self._hvd, self._start, self._dtype, self._queue = hvd, start, dtype, queue
        self._handle: int | None = None
        self._held, self._finished = held, False
        with _queues:
            queue.append(self)
            self.done()

    def done(self) -> bool:
        with _queues:
            while self._queue and self._queue[0]._poll():
                del self._queue[0]
        return self._finished

    def wait(self) -> Tensor:
        with _queues:
            for operation in self._queue:
                operation._held = False
        nap_until(self.done)  # Horovod's own wait spins
        answer = self._hvd.synchronize(self._handle)
        result: Tensor = answer[0] if isinstance(answer, tuple) else answer  # with its splits
        return result.to(self._dtype)

    def _poll(self) -> bool:
        if self._held:
            return False
        if self._handle is None:
            self._handle = self._start()
        self._finished = bool(self._hvd.poll(self._handle))
        return self._finished
