"""What a method is handed for each bucket, before any optimizer or loss scale bears on it."""

import functools

import torch
from torch import Tensor

from gradcomp.engine.plan import Plan
from gradcomp.engine.scratch import Scratch
from gradcomp.engine.store import Store
from gradcomp.protocol import DAMAGED, Context
from gradcomp.segments import Segments
from gradcomp.transports import Transport


class Contexts:
    """Those of one exchange's buckets, which share a status on each device."""

    def __init__(
        self, plan: Plan, number: int, transport: Transport, store: Store, scratch: Scratch
    ) -> None:
        self._nodes, self._number, self._transport = plan.nodes, number, transport
        self._store, self._scratch = store, scratch
        self._status: dict[torch.device, Tensor] = {}

    def make(self, tensors: Segments) -> Context:
        layout, size = tensors.layout, self._transport.size
        store = self._store  # a closure on `self` would keep the tensors alive in a cycle
        if layout.device not in self._status:
            self._status[layout.device] = torch.zeros(1, dtype=torch.int32, device=layout.device)
        return Context(
            gradients=tensors,
            step=self._number,
            rank=self._transport.rank,
            size=size,
            nodes=self._nodes,
            divisor=size,
            status=self._status[layout.device],
            state=lambda piece, layout=layout, **use: store.state(layout, piece, **use),
            scratch=functools.partial(self._scratch.take, layout.device),
            loss_scale=lambda: 1.0,
            optimizer_momentum=lambda: None,
        )

    def read_status(self) -> int:
        """Raises RuntimeError if a payload was damaged."""
        status = functools.reduce(int.__or__, map(int, self._status.values()), 0)
        if status & DAMAGED:
            raise RuntimeError("a payload arrived damaged; the step was dropped")
        return status
