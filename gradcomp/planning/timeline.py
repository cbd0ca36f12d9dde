"""The cost model: a step played through in the engine's order, on one thread and one link."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradcomp.planning.link import Link

# About what hooks and checks take in Python, once backward has emptied the caches.
_SECONDS_A_STEP, _SECONDS_A_BUCKET, _SECONDS_A_TENSOR = 1e-3, 1e-3, 3e-5


class Transfer(NamedTuple):
    wire_bytes: float  # that a rank sends
    laps: int  # of the ring: two for an allreduce, and one for the others


class Work(NamedTuple):
    """One bucket's exchange."""

    names: Sequence[str]
    codec_seconds: float
    transfers: Sequence[Transfer]


@dataclass(frozen=True)
class Pace:
    """A step with no communication, in seconds."""

    step: float = 0.0
    backward: float = 0.0  # from its first gradient to the moment when the results are needed
    ready: Mapping[str, float] = field(default_factory=dict)  # from that start; by default its end


def step_seconds(works: Sequence[Work], link: Link, ranks: int, pace: Pace) -> float:
    """Of a whole step, whose buckets leave in the order of `works`."""
    clock = _Clock(link, ranks, pace.backward)
    flights: list[_Flight] = []
    tensors = sum(len(work.names) for work in works)
    for work in works:
        clock.compute_until(max(pace.ready.get(name, pace.backward) for name in work.names))
        earlier = [flight for flight in flights if flight.is_followed]
        flights.append(_Flight(work, clock))
        for flight in earlier:
            flight.advance()
    clock.compute_until(pace.backward)
    census = Transfer((ranks - 1) * (tensors // 4 + 1), laps=1)
    clock.wait_until(clock.send(census))
    while flights := [flight for flight in flights if not flight.landed]:
        for flight in flights:
            flight.advance()
    python = _SECONDS_A_STEP + len(works) * _SECONDS_A_BUCKET + tensors * _SECONDS_A_TENSOR
    return pace.step - pace.backward + clock.now + python


def wire_bytes(works: Iterable[Work]) -> float:
    return sum(transfer.wire_bytes for work in works for transfer in work.transfers)


class _Clock:
    """Time on the training thread, which goes on with backward whenever it has to wait."""

    def __init__(self, link: Link, ranks: int, backward: float) -> None:
        self._link, self._hops, self._backward = link, ranks - 1, backward
        self.now = self._computed = self._link_is_free = 0.0

    def compute_until(self, progress: float) -> None:
        self.wait_until(self.now + progress - self._computed)

    def wait_until(self, moment: float) -> None:
        if moment > self.now:
            self._computed = min(self._backward, self._computed + moment - self.now)
            self.now = moment

    def send(self, transfer: Transfer) -> float:
        """Returns when its answer will have come."""
        link, hops = self._link, transfer.laps * self._hops
        sending = 8 * transfer.wire_bytes / link.bandwidth
        self._link_is_free = max(self.now, self._link_is_free) + sending
        self.now += transfer.wire_bytes * link.taken_by_byte + hops * link.taken_by_hop
        return self._link_is_free + hops * link.latency


class _Flight:
    """Its codec time is spread evenly before, between and after its rounds."""

    def __init__(self, work: Work, clock: _Clock) -> None:
        self._clock, self._waiting = clock, list(work.transfers)
        self._stage = work.codec_seconds / (len(work.transfers) + 1)
        self._answered, self.landed = 0.0, False
        self.advance()

    @property
    def is_followed(self) -> bool:
        return bool(self._waiting)

    def advance(self) -> None:
        self._clock.wait_until(self._answered)
        self._clock.now += self._stage
        if self._waiting:
            self._answered = self._clock.send(self._waiting.pop(0))
        else:
            self.landed = True
