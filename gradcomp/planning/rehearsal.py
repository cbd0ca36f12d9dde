"""Runs a method in this process as one of any number of ranks, to see what it costs."""

import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp.engine.context import Contexts
from gradcomp.engine.flight import Flight
from gradcomp.engine.handshake import Agreement
from gradcomp.engine.meter import Meter
from gradcomp.engine.plan import Bucket, Plan
from gradcomp.engine.store import Store
from gradcomp.methods import Method
from gradcomp.planning.link import wait_for
from gradcomp.planning.timeline import Transfer, Work
from gradcomp.protocol import Context, Momentum
from gradcomp.segments import Segments, Slot
from gradcomp.transports.base import Handle
from gradcomp.transports.replay import Replay

_SETTLING = 2  # steps that fault memory in: state has two sides
_TIMED = 3
_CACHE_BYTES = 16 << 20
_PATIENCE = 3.0  # seconds, after which no further step is timed
_PAST_WARM_UP = 1 << 30


class Rehearsed(NamedTuple):
    works: list[Work]
    payload_bytes: int
    state_bytes: int


@torch.no_grad()
def rehearse(method: Method, gradients: Mapping[str, Tensor], ranks: int) -> Rehearsed:
    """The median of a few steps under SGD with momentum. `gradients` are left as they are."""
    slots = [Slot.of(name, tensor) for name, tensor in gradients.items()]
    method.survey(slots)
    plan = Plan(method, Agreement(slots, 0, True, "", tuple(range(ranks))), gradual=True)
    store, transport = Store(), _Counting(ranks)
    tensors = {slot.name: slot.empty() for slot in slots}
    # A real exchange finds its code and state pushed out of the nearer caches.
    elsewhere = torch.zeros(_CACHE_BYTES, dtype=torch.uint8, device="cpu")
    played: list[list[Work]] = []
    deadline = time.perf_counter() + _PATIENCE
    for step in range(_SETTLING + _TIMED):
        for name, tensor in tensors.items():
            _fill(tensor, gradients[name], shift=97 * step)
        maker = Contexts(plan, _PAST_WARM_UP + step, transport, store, plan.scratch)
        contexts = [_context(maker, bucket, tensors) for bucket in plan.buckets]
        if not plan.overlaps:
            method.prepare(contexts)
        meter = Meter()
        elsewhere.add_(1)
        played.append([_play(*each, transport, meter) for each in zip(plan.buckets, contexts)])
        plan.scratch.recycle()
        store.commit((), 1.0)
        if step >= _SETTLING and time.perf_counter() > deadline:
            break
    works = [
        turns[-1]._replace(codec_seconds=statistics.median(each.codec_seconds for each in turns))
        for turns in zip(*played[_SETTLING:])
    ]
    return Rehearsed(works, meter.totals.payload_bytes, store.nbytes())


class _Counting(Replay):
    allreduces = 0

    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        self.allreduces += 1
        return super().allreduce(payload, tag)


def _fill(tensor: Tensor, values: Tensor, shift: int) -> None:
    """Rotated, so that each step has other values at each position."""
    target, source = tensor.as_strided((tensor.numel(),), (1,)), values.reshape(-1)
    cut = len(source) - shift % max(1, len(source))
    torch.cat([source[cut:], source[:cut]], out=target)


def _context(maker: Contexts, bucket: Bucket, tensors: Mapping[str, Tensor]) -> Context:
    layout = bucket.layout
    context = maker.make(Segments(layout, [tensors[name] for name in layout.names]))
    context.optimizer_momentum = lambda: [Momentum(0.9)] * len(layout)
    return context


def _play(bucket: Bucket, context: Context, transport: _Counting, meter: Meter) -> Work:
    layout, totals = bucket.layout, meter.totals
    wait_for(layout.device)
    coded, sent, summed = totals.codec_seconds, totals.wire_bytes, transport.allreduces
    flight = Flight(bucket.route(context), transport, str(id(bucket)), meter, layout)
    transfers = []
    while not flight.landed:
        transfers.append(Transfer(totals.wire_bytes - sent, 1 + transport.allreduces - summed))
        sent, summed = totals.wire_bytes, transport.allreduces
        flight.advance()
    with meter.coding():
        wait_for(layout.device)
    return Work(layout.names, totals.codec_seconds - coded, transfers)
