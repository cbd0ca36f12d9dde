"""Times a training step, and when in its backward each gradient is ready."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradcomp.planning.link import wait_for
from gradcomp.planning.timeline import Pace
from gradcomp.segments import Slot


class Stopwatch:
    def __init__(self) -> None:
        self.laps: list[Pace] = []
        self._start: float | None = None
        self._ready: dict[str, Callable[[float], float]] = {}

    @property
    def pace(self) -> Pace:
        """That of the median lap, since the first ones also set things up."""
        laps = sorted(self.laps, key=lambda lap: lap.step)
        return laps[(len(laps) - 1) // 2] if laps else Pace()

    def start(self) -> None:
        self._start, self._ready = time.perf_counter(), {}

    def notice(self, name: str, gradient: Tensor | None) -> None:
        if self._start is not None and gradient is not None:
            self._ready[name] = _age_of_now(gradient.device)

    def stop(self, device: torch.device) -> None:
        if self._start is None:
            return
        wait_for(device)
        now = time.perf_counter()
        step, self._start = now - self._start, None
        ages = {name: age(now) for name, age in self._ready.items()}
        backward = min(step, max(ages.values(), default=0.0))
        self.laps.append(Pace(step, backward, {name: backward - age for name, age in ages.items()}))


def assumed_pace(slots: Sequence[Slot], backward: float | None, overlaps: bool) -> Pace:
    """Backward passes through the model at an even rate, and is two thirds of the step."""
    total = max(1, sum(slot.numel for slot in slots))
    if backward is None:  # about that of a small batch
        backward = sum(s.numel * (8e-9 if s.device.type == "cpu" else 1e-9) for s in slots)
    if not overlaps:
        return Pace(1.5 * backward)
    ready, done = {}, 0
    for slot in reversed(slots):
        done += slot.numel
        ready[slot.name] = backward * done / total
    return Pace(1.5 * backward, backward, ready)


def _age_of_now(device: torch.device) -> Callable[[float], float]:
    """Will tell, at a later time, how long ago the device got through its work so far."""
    if device.type != "cuda":
        moment = time.perf_counter()
        return lambda now: now - moment

    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
        return event

    def age(_: float) -> float:
        (later := mark()).synchronize()
        return float(earlier.elapsed_time(later)) / 1e3

    earlier = mark()
    return age
