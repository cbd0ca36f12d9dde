"""What a link costs, and how that is measured."""

import statistics
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp.engine.flight import Flight, ring_bytes
from gradcomp.engine.meter import Meter
from gradcomp.planning.units import format_rate, format_seconds
from gradcomp.protocol import AllReduce, Round
from gradcomp.transports import Transport

USUAL_LATENCY = 1e-4  # of a local network

_SMALLEST_PROBE, _LARGEST_PROBE = 64 << 10, 32 << 20  # bytes
_LONG_ENOUGH = 0.025  # seconds, for a probe to show the bandwidth


@dataclass(frozen=True)
class Link:
    """Where the network's threads share cores with training, traffic also takes time from it."""

    bandwidth: float  # bits a second that each rank can send
    latency: float  # seconds for one hop of a ring, which takes a round trip
    taken_by_byte: float = 0.0  # seconds of the training thread
    taken_by_hop: float = 0.0
    origin: str = "as given"

    @property
    def measured(self) -> bool:
        return self.origin == "measured"

    def __str__(self) -> str:
        rate, delay = format_rate(self.bandwidth), format_seconds(self.latency)
        return f"{rate} with a latency of {delay}, {self.origin}"


def measure_link(transport: Transport, device: torch.device, meter: Meter) -> Link:
    """All of two or more ranks call it together."""
    probe, hops = _Probe(transport, device, meter), 2 * (transport.size - 1)
    least = 64 * transport.size  # bytes; with only an element a rank, Gloo skips half its hops
    delay = probe.best(least, 9)

    def is_telling(seconds: float) -> bool:
        return size >= _LARGEST_PROBE or seconds >= _LONG_ENOUGH + 4 * delay

    # A first try can be slow by chance, so the best of three more must be long enough too.
    size = _SMALLEST_PROBE
    while not (is_telling(probe.best(size, 1)) and is_telling(whole := probe.best(size, 3))):
        size = min(4 * size, _LARGEST_PROBE)
    sending, wire_bytes = max(whole - delay, whole / 10), ring_bytes(size, transport.size)

    taken_by_small = taken_by_large = 0.0
    if device.type == "cpu":
        taken_by_small, taken_by_large = probe.taken(least, delay), probe.taken(size, whole)
    return Link(
        bandwidth=8 * wire_bytes / sending,
        latency=delay / hops,
        taken_by_byte=max(0.0, taken_by_large - taken_by_small) / wire_bytes,
        taken_by_hop=taken_by_small / hops,
        origin="measured",
    )


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class _Probe:
    def __init__(self, transport: Transport, device: torch.device, meter: Meter) -> None:
        self._transport, self._device, self._meter = transport, device, meter
        self._zeros = torch.zeros(0, dtype=torch.float32, device=device)

    def best(self, nbytes: int, tries: int) -> float:
        """The seconds of the quickest allreduce, since a busy machine only ever adds to them."""
        return min(self._agreed([self._seconds(nbytes) for _ in range(tries)]))

    def taken(self, nbytes: int, seconds: float) -> float:
        """What an allreduce that lasts `seconds` takes from a thread that is busy meanwhile."""
        window, losses = 1.5 * seconds, []
        for _ in range(3):
            payload = self._payload(nbytes)
            start = time.perf_counter()
            flight = self._sum(payload)
            worked = _work(window, flight.answered)
            flight.complete()
            losses.append(time.perf_counter() - start - worked)
        return min(seconds, statistics.median(self._agreed(losses)))

    def _agreed(self, seconds: list[float]) -> list[float]:
        """The ranks' means, which have the same bits on all."""
        own = torch.tensor(seconds, dtype=torch.float64, device=self._device)
        return [total / self._transport.size for total in self._sum(own).complete().tolist()]

    def _seconds(self, nbytes: int) -> float:
        payload = self._payload(nbytes)
        start = time.perf_counter()
        self._sum(payload).complete()
        wait_for(self._device)
        return time.perf_counter() - start

    def _payload(self, nbytes: int) -> Tensor:
        if len(self._zeros) < nbytes // 4:
            self._zeros = self._zeros.new_zeros(nbytes // 4)
            wait_for(self._device)
        return self._zeros[: nbytes // 4]

    def _sum(self, payload: Tensor) -> Flight[Tensor]:
        def exchange() -> Generator[Round, Tensor, Tensor]:
            return (yield AllReduce(payload))

        return Flight(exchange(), self._transport, "gradcomp.probe", self._meter)


def _work(seconds: float, poll: Callable[[], object]) -> float:
    """Stays busy for so long, as backward would. Returns how much of that time it had a core."""
    values, worked = torch.ones(16384, dtype=torch.float32, device="cpu"), 0.0
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        start = time.thread_time()
        for _ in range(8):
            values.sqrt_()
        worked += time.thread_time() - start
        poll()
    return worked
