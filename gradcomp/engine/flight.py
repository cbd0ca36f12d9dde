"""Performs the rounds that one exchange asks for."""

import contextlib
from collections.abc import Generator
from typing import Generic, TypeVar

import torch
from torch import Tensor

from gradcomp.engine.meter import Meter
from gradcomp.protocol import AllGather, AllReduce, AllToAll, Neighbours, Round
from gradcomp.segments import Layout
from gradcomp.transports import Handle, Transport
from gradcomp.transports.base import Finished

Result = TypeVar("Result")


class Flight(Generic[Result]):
    """An exchange under way. Making it issues the first round."""

    def __init__(
        self,
        exchange: Generator[Round, Tensor, Result],
        transport: Transport,
        tag: str,
        meter: Meter,
        layout: Layout | None = None,
    ) -> None:
        self._exchange, self._transport, self._tag = exchange, transport, tag
        self._meter, self._layout = meter, layout
        self._issued = self._answer_length = 0
        self._handle: Handle | None = None
        self.followed = False  # whether the round in flight says that another comes next
        self._resume(None)

    @property
    def landed(self) -> bool:
        return self._handle is None

    def answered(self) -> bool:
        """Whether `advance` would not have to wait."""
        return self._handle is None or self._handle.done()

    def advance(self) -> None:
        """Waits for the round in flight, then runs the exchange to its next round or its end."""
        if self._handle is not None:
            self._resume(self._wait(self._handle))

    def abandon(self) -> None:
        """Lets the round in flight end, and throws its answer away."""
        if self._handle is not None:
            self._wait(self._handle)

    def complete(self) -> Result:
        while not self.landed:
            self.advance()
        return self._result

    def _wait(self, handle: Handle) -> Tensor:
        self._handle, self.followed = None, False
        with self._meter.waiting():
            answer = handle.wait()
        if answer.numel() != self._answer_length:
            raise RuntimeError(
                f"a payload arrived damaged, with {answer.numel()} elements "
                f"in place of {self._answer_length}; the step was dropped"
            )
        if answer.is_cuda:  # the transport may have allocated it on another stream
            answer.record_stream(torch.cuda.current_stream(answer.device))
        return answer

    def _resume(self, answer: Tensor | None) -> None:
        try:
            with self._meter.coding(), torch.no_grad(), self._without_autocast():
                request = next(self._exchange) if answer is None else self._exchange.send(answer)
        except StopIteration as end:
            self._result: Result = end.value
            return
        self._handle, self.followed = self._issue(request), request.followed
        if self._layout is not None:
            self._meter.charge(self._layout, request.standing_for or request)

    def _without_autocast(self) -> contextlib.AbstractContextManager[object]:
        kind = self._layout and self._layout.device.type
        if kind and torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return contextlib.nullcontext()

    def _issue(self, request: Round) -> Handle:
        transport, tag = self._transport, f"{self._tag}.{self._issued}"
        self._issued += 1
        size = transport.size
        if isinstance(request, AllReduce):
            self._answer_length = request.payload.numel()
            if not self._answer_length:
                return Finished(request.payload)
            self._meter.sent(ring_bytes(transport.allreduce_bytes(request.payload), size))
            return transport.allreduce(request.payload, tag)
        if not isinstance(request, AllGather | AllToAll | Neighbours):
            raise TypeError(f"an exchange must yield AllReduce, AllGather or AllToAll: {request!r}")
        if request.payload.dtype is not torch.uint8 or request.payload.dim() != 1:
            kind = type(request).__name__
            raise TypeError(f"{kind} takes a flat uint8 tensor; use .view(torch.uint8)")
        if isinstance(request, Neighbours):
            payload, peers = request.payload, request.peers
            self._answer_length = sum(request.sizes)
            if not peers:
                return Finished(request.room)
            self._meter.sent(len(payload) * len(peers))
            return transport.neighbours(payload, peers, request.sizes, request.room, tag)
        if isinstance(request, AllToAll):
            sent, received = request.sent, request.received
            if not len(sent) == len(received) == size or sum(sent) != len(request.payload):
                raise ValueError("AllToAll needs the length of each rank's part, both ways")
            self._answer_length = sum(received)
            self._meter.sent(0 if request.within_nodes else sum(sent) - sent[transport.rank])
            return transport.alltoall(request.payload, sent, received, tag)
        sizes = request.sizes or [request.payload.numel()] * size
        self._answer_length = sum(sizes)
        if not self._answer_length:
            return Finished(request.payload)
        # Round a ring, each rank passes on every part but that of the rank that it sends to.
        self._meter.sent(sum(sizes) - sizes[(transport.rank + 1) % size])
        return transport.allgather(request.payload, sizes, tag)


def ring_bytes(nbytes: int, size: int) -> int:
    """What each rank sends in a ring allreduce."""
    return 2 * nbytes * (size - 1) // size


def to_payload(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(payload: Tensor) -> bytes:
    return bytes(payload.tolist())
