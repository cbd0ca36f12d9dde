"""Keeps MPI's messages moving, and keeps a rank's end from hanging the others."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from mpi4py import MPI
from torch import Tensor

from gradcomp.transports.base import nap_until, this_thread
from gradcomp.transports.forks import never_free_after_fork
from gradcomp.transports.sharded_sum import Phase

Phases = Iterator[Phase]

LONGEST_MESSAGE = 1 << 30  # bytes; MPI counts in C ints
# Over TCP, Open MPI sends up to 64 kB at once, and waits a round trip before anything longer.
_EAGER_MESSAGE, _MOST_SENT_EAGERLY = 64_000, 8 << 20
_FAREWELL = 32767  # the largest tag that every MPI has. Collectives cycle through those below.
_POLL, _EAGER = 1e-3, 0.1  # seconds

_changed = threading.Condition()  # guards all below, and all of this module's calls of MPI
_stopped = threading.Event()  # set once MPI is being finalised
_unfinished: list[_Collective] = []
_open: weakref.WeakSet[Channel] = weakref.WeakSet()


class Channel:
    """A private copy of a communicator, whose collectives are matched by their order.

    One that is `eager` cuts messages so that they need not wait for the receiver.
    """

    last_calls: ClassVar[list[Callable[[], None]]] = []  # before MPI is finalised

    def __init__(self, comm: Any, eager: bool = False) -> None:
        self.comm, self._is_eager = comm.Dup(), eager
        self.rank, self.size = self.comm.rank, self.comm.size
        self._started = 0
        self._left_at: int | None = None  # the first collective that the previous rank left undone
        weakref.finalize(self, self.comm.free).atexit = False
        _open.add(self)
        never_free_after_fork(self)
        _start_helper()

    @classmethod
    def shared(cls, comm: Any) -> Channel:
        if comm.Get_attr(_attribute_key()) is None:
            comm.Set_attr(_attribute_key(), cls(comm))
        channel: Channel = comm.Get_attr(_attribute_key())
        return channel

    @staticmethod
    def has_helper() -> bool:
        return bool(MPI.Query_thread() == MPI.THREAD_MULTIPLE)

    def start(self, phases: Phases, result: Tensor, device: torch.device) -> _Collective:
        with _changed:
            collective = _Collective(self, self._started, phases, result, device)
            self._started += 1
            _unfinished.append(collective)
            _move_all()
            _changed.notify()
        return collective

    def say_farewell(self) -> None:
        """Tells the next rank. If that needs this one, it raises, which ends the job."""
        undone = [each.number for each in _unfinished if each.channel is self]
        if self.size > 1:
            self.comm.send(min(undone, default=self._started), self._neighbour(1), _FAREWELL)

    def check_neighbour(self, number: int) -> None:
        previous = self._neighbour(-1)
        if self.comm.Iprobe(previous, _FAREWELL):
            self._left_at = self.comm.recv(source=previous, tag=_FAREWELL)
        if self._left_at is not None and self._left_at <= number:
            raise RuntimeError(f"rank {previous} has exited, while rank {self.rank} waits for it")

    def post(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], tag: int) -> list[Any]:
        requests = []
        for distance in range(1, self.size):  # so that not all ranks start with the same one
            source, target = self._neighbour(-distance), self._neighbour(distance)
            requests += [self.comm.Irecv(each, source, tag) for each in self._cut(incoming[source])]
            requests += [self.comm.Isend(each, target, tag) for each in self._cut(outgoing[target])]
        return requests

    def _cut(self, tensor: Tensor) -> Iterator[list[Any]]:
        is_short = self._is_eager and tensor.nbytes <= _MOST_SENT_EAGERLY
        longest = _EAGER_MESSAGE if is_short else LONGEST_MESSAGE
        for start in range(0, tensor.nbytes, longest):
            length = min(longest, tensor.nbytes - start)
            yield [MPI.buffer.fromaddress(tensor.data_ptr() + start, length), MPI.BYTE]

    def _neighbour(self, distance: int) -> int:
        return int(self.rank + distance) % int(self.size)


class _Collective:
    def __init__(
        self, channel: Channel, number: int, phases: Phases, result: Tensor, device: torch.device
    ) -> None:
        self.channel, self.number = channel, number
        self._phases, self._result, self._device = phases, result, device
        self._phase: Phase | None = None  # keeps its memory
        self._requests: list[Any] = []
        self._error: Exception | None = None
        self.finished = False
        self._ended = threading.Event()

    def move(self) -> None:
        try:
            if _stopped.is_set():
                raise RuntimeError("MPI was finalised with an exchange under way")
            while not self.finished and MPI.Request.Testall(self._requests):
                with torch.inference_mode():  # the caller's mode does not reach the helper
                    self._phase = next(self._phases, None)
                if self._phase is None:
                    self.finished = True
                else:
                    self._requests = self.channel.post(*self._phase, self.number % _FAREWELL)
        except Exception as error:  # which belongs to whoever waits for this collective
            self._error, self.finished = error, True
        if self.finished:
            self._ended.set()

    def done(self) -> bool:
        # Backward should not wait while the helper adds up a shard.
        if not self.finished and _changed.acquire(blocking=False):
            try:
                _move_all()
            finally:
                _changed.release()
        return self.finished

    def wait(self) -> Tensor:
        while this_thread.is_beside_training and not self._done_or_deserted():
            self._ended.wait(_EAGER)  # for the helper
        # Messages stand still during a nap, so naps are for a peer that is long in coming.
        eager_until = time.perf_counter() + _EAGER
        while not self._done_or_deserted() and time.perf_counter() < eager_until:
            os.sched_yield()
        nap_until(self._done_or_deserted)
        if self._error is not None:
            raise self._error
        return self._result.to(self._device, non_blocking=True)

    def _done_or_deserted(self) -> bool:
        with _changed:
            if not self.done():
                self.channel.check_neighbour(self.number)
        return self.finished


def _move_all() -> None:
    for collective in _unfinished:
        collective.move()
    _unfinished[:] = [collective for collective in _unfinished if not collective.finished]


@functools.cache
def _attribute_key() -> int:
    return int(MPI.Comm.Create_keyval())


@functools.cache
def _start_helper() -> None:
    """MPI moves a message only while it is being called, so a thread does that during backward."""

    def keep_moving() -> None:
        while True:
            time.sleep(_POLL)
            with _changed:
                _changed.wait_for(lambda: _unfinished or _stopped.is_set())
                if _stopped.is_set():
                    return
                _move_all()

    def leave(*_: object) -> None:
        while Channel.last_calls:
            Channel.last_calls.pop()()
        with _changed:
            if not _stopped.is_set():
                _stopped.set()
                _changed.notify()
                for channel in list(_open):
                    channel.say_farewell()

    # A program may finalise MPI itself, which first deletes COMM_SELF's attributes.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=leave), True)
    atexit.register(leave)
    if Channel.has_helper():
        helper = threading.Thread(target=keep_moving, name="gradcomp MPI", daemon=True)
        helper.start()


@functools.cache
def abort_on_uncaught_errors() -> None:
    """Otherwise the rank waits in MPI_Finalize for ranks that are waiting for it."""
    report = sys.excepthook

    def report_and_abort(*error: Any) -> None:
        try:
            report(*error)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
                MPI.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort
