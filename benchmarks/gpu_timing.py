"""What the GPU benchmarks share. With `--device cpu` they rehearse, on small inputs."""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import shapes

Work = Callable[[], object]

_CYCLES_A_SECOND = 2e9


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--device", type=torch.device, default="cuda")
    return made


def print_row(*cells: object, heading: bool = False) -> None:
    print("\n" * heading + "| " + " | ".join(map(str, cells)) + " |", flush=True)
    if heading:
        print("|---" * len(cells) + "|")


@contextlib.contextmanager
def table(*headings: str) -> Iterator[dict[str, list[str]]]:
    """Rows to fill a column at a time, which are printed even if a later column fails."""
    rows: dict[str, list[str]] = defaultdict(list)
    try:
        yield rows
    finally:
        print_row(*headings, heading=True)
        for name, cells in rows.items():
            print_row(name, *cells)


class Timer:
    """Times work on `gradients`, which have new values each time and are not in the L2 cache."""

    def __init__(self, model: Sequence[shapes.Shape], device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.gradients = [torch.empty(shape, device=device) for shape in model]
        self.numel = sum(map(torch.numel, self.gradients))
        generator = torch.Generator(device).manual_seed(0)
        self._pool = shapes.heavy_tailed((self.numel + 4096,), generator)
        self._cache_full = torch.zeros(32 << 20 if self.on_gpu else 1, device=device)
        self._repeats = 1 if not self.on_gpu else 5 if self.numel > 1e8 else 15
        self._turn = 0
        self._end: Any = None

    def mark_end(self) -> None:
        """For work that goes on to wait for the GPU: all of it has been queued by now."""
        if self.on_gpu:
            self._end = torch.cuda.Event(enable_timing=True)
            self._end.record()

    def wall(self, work: Work) -> float:
        """Seconds from the call, on an idle GPU, until the GPU has finished."""

        def once() -> float:
            self._refill()
            start = time.perf_counter()
            work()
            self._wait()
            return time.perf_counter() - start

        return self._median(once)

    def gpu(self, work: Work) -> float:
        """Seconds between events, with the GPU held back until the host has queued the work."""
        wall = self.wall(work)

        def once() -> float:
            self._refill()
            torch.cuda._sleep(int(min(2 * wall + 2e-4, 0.01) * _CYCLES_A_SECOND))
            start, self._end = torch.cuda.Event(enable_timing=True), None
            start.record()
            work()
            if self._end is None:
                self.mark_end()
            self._wait()
            return start.elapsed_time(self._end) / 1e3

        return self._median(once) if self.on_gpu else wall

    def copy(self) -> float:
        """The GPU's seconds for one flat copy of as many bytes."""
        target = torch.empty_like(self._pool[: self.numel])
        return self.gpu(lambda: target.copy_(self._pool[: self.numel]))

    def _median(self, once: Callable[[], float]) -> float:
        return statistics.median([once() for _ in range(2 + self._repeats)][2:])

    def _refill(self) -> None:
        self._turn += 1
        values = self._pool[self._turn % 64 * 64 :][: self.numel]
        parts: Sequence[Tensor] = values.split([each.numel() for each in self.gradients])
        torch._foreach_copy_([each.view(-1) for each in self.gradients], parts)
        self._cache_full.sum()
        self._wait()

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
