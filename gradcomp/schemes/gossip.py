"""What the decentralized schemes share: each rank talks only to its neighbours."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from gradcomp import checkpoint, ops
from gradcomp.engine.context import Contexts
from gradcomp.engine.flight import Flight
from gradcomp.engine.plan import Plan
from gradcomp.methods import Method, arguments
from gradcomp.protocol import Context
from gradcomp.schemes import holdings, pairing
from gradcomp.schemes.base import NamedParameters, Scheme
from gradcomp.schemes.holdings import Holdings, Model
from gradcomp.schemes.pairing import Codec
from gradcomp.schemes.swap import Heard, Swap
from gradcomp.schemes.topology import Topology
from gradcomp.segments import Segments
from gradcomp.transports import Transport
from gradcomp.transports.detect import chosen

_PULL = "pull"  # what has been heard, and is to be added to the weights after the next step


class Trade(NamedTuple):
    """One bucket's exchange."""

    bucket: int
    codec: Codec | None
    own: Segments  # what this rank sent, as its neighbours decode it
    flight: Flight[list[Heard]]

    def differences(self, rate: float = 1.0) -> ops.Terms:
        """The weighted sum of theirs less this rank's, which is zero where all sent the same."""
        terms = []
        for weight, theirs in self.flight.complete():
            terms += [(rate * weight, theirs), (-rate * weight, self.own)]
        return terms


class Gossip(Scheme):
    """A subclass says what to send, and how the answer pulls the weights.

    With `overlap`, an exchange lasts through the next forward and backward.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        method: Method,
        topology: Any,
        transport: Transport | None,
        overlap: bool,
        named_parameters: NamedParameters,
    ) -> None:
        transport = chosen(transport)
        self.topology = Topology(topology, transport.size)
        self._neighbours = self.topology.neighbours(transport.rank)
        self._overlap = arguments.flag("overlap", overlap)
        self._flying: tuple[Contexts, list[Trade]] | None = None
        super().__init__(optimizer, method, transport, named_parameters)

    def _first_holdings(self) -> Holdings:
        return {}

    @abstractmethod
    def _swap(self, bucket: int, context: Context, codec: Codec | None) -> Swap:
        """The context's tensors are the bucket's weights."""

    @abstractmethod
    def _hear(self, trade: Trade) -> tuple[Sequence[ops.Assignment], ops.Terms]:
        """The changes to `_held`, and then what to add to the weights."""

    def _settings(self) -> dict[str, object]:
        topology = f"{self.topology.name}, {self._fingerprint():08x}"
        return {"the topology": topology, "overlap": self._overlap}

    def _fingerprint(self) -> int:
        weights = self.topology.matrix.clone().fill_diagonal_(0)  # whose sums may round apart
        return checkpoint.crc_of(weights)

    def _begin(self, plan: Plan, saved: Holdings | None) -> None:
        self._held = self._first_holdings() if saved is None else saved

    def _communicate(self, model: Model) -> None:
        self._apply_all(model)
        self._send(model)
        if not self._overlap:
            self._apply_all(model)

    def _send(self, model: Model) -> None:
        plan, step = self._plan, self._steps - 1
        assert plan is not None
        plan.scratch.recycle()
        contexts, trades = Contexts(plan, step, self._link, self._store, plan.scratch), []
        for bucket, weights in enumerate(model):
            layout, tag = weights.layout, f"{plan.channel}.{bucket}"
            codec = pairing.codec_for(self.compression, layout.slots[0], step)
            with self._meter.coding():
                swap = self._swap(bucket, contexts.make(weights), codec)
            rounds = swap.rounds(self._neighbours)
            flight = Flight(rounds, self._link, tag, self._meter, layout)
            trades.append(Trade(bucket, codec, swap.own, flight))
            self._meter.averaged(layout)
        for trade in trades:  # so that one rank alone can wait for what is left
            while trade.flight.followed:
                trade.flight.advance()
        self._store.commit(unused=(), rescale=1.0)
        self._flying = contexts, trades

    def _apply_all(self, model: Model) -> None:
        for bucket, kept in enumerate(self._held.pop(_PULL, ())):
            ops.combine(*self._pulling(model, bucket, [(1, kept)]))
        for trade in self._land():
            changes, pull = self._hear(trade)
            ops.combine(*changes, *self._pulling(model, trade.bucket, pull))

    def _pulling(self, model: Model, bucket: int, pull: ops.Terms) -> list[ops.Assignment]:
        return [(model[bucket], [*pull, (1, model[bucket])])] if pull else []

    def _settle(self) -> None:
        for trade in self._land():
            changes, pull = self._hear(trade)
            if pull and _PULL not in self._held:
                self._held[_PULL] = holdings.zeros(self._weights.layouts)
            ops.combine(*changes, *([(self._held[_PULL][trade.bucket], pull)] if pull else ()))

    def _land(self) -> list[Trade]:
        if self._flying is None:
            return []
        contexts, trades = self._flying
        for trade in trades:
            trade.flight.complete()
        if any(trade.codec for trade in trades):
            contexts.read_status()
        self._flying = None
        return trades

    def _forget(self) -> None:
        self._flying = None
