"""The cost of a whole `average_` step in one process, in copies of the gradient.

python -m benchmarks.codec [case ...] [--threads N] [--no-reference]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor

import gradcomp
from benchmarks import shapes
from gradcomp.transports import Handle, Lone, Transport
from gradcomp.transports.base import Finished

METHODS: dict[str, Callable[..., gradcomp.Method]] = {
    "DGC 0.1%": lambda **options: gradcomp.DGC(momentum=0.9, warmup_steps=0, **options),
    "TopK 1%": lambda **options: gradcomp.TopK(warmup_steps=0, **options),
    "Dense": gradcomp.Dense,
}


@dataclass(frozen=True)
class Case:
    shapes: list[shapes.Shape]
    dtype: torch.dtype = torch.float32
    peers: int = 1
    min_numel: int = 8192
    used_rows: float = 1.0  # of the first tensor; an embedding's other rows are zero


CASES = {
    "resnet50": Case(shapes.resnet50()),
    "resnet50-bf16": Case(shapes.resnet50(), torch.bfloat16),
    "resnet50-x10": Case(shapes.resnet50() * 10),
    "resnet50-8-peers": Case(shapes.resnet50(), peers=8),
    "resnet50-64-peers": Case(shapes.resnet50(), peers=64),
    "gpt2": Case(shapes.gpt2()),
    "gpt2-few-rows": Case(shapes.gpt2(), used_rows=0.01),
    "1000-small": Case([(32, 32 + i % 64) for i in range(1000)]),
    "1000-small-compressed": Case([(32, 32 + i % 64) for i in range(1000)], min_numel=0),
}


class Replay(Transport):
    """Rank 0 of many, whose peers are its own earlier payloads: all the decoding, no network."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._gathered: dict[str, Tensor] = {}
        self._turn: dict[str, int] = {}

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return self._size

    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        return Finished(payload)

    def allgather(self, payload: Tensor, sizes: Sequence[int], tag: str) -> Handle:
        if tag not in self._gathered:
            self._gathered[tag] = payload.repeat(self._size, 1)
        self._turn[tag] = (self._turn.get(tag, 0) + 1) % self._size
        self._gathered[tag][self._turn[tag]] = payload
        return Finished(self._gathered[tag].flatten())


class Bench:
    """Times a step beside a copy, in turns. The copy also refills the gradients."""

    def __init__(self, case: Case) -> None:
        generator = torch.Generator().manual_seed(0)
        self._case, self._turn = case, 0
        # Longer than needed, so that each step can see other values at every position.
        self._pools = [
            shapes.heavy_tailed((torch.Size(shape).numel() + 16 * 128,), generator).to(case.dtype)
            for shape in case.shapes
        ]
        self._unused = torch.rand(case.shapes[0][0], generator=generator) > case.used_rows
        self.gradients = [torch.empty(shape, dtype=case.dtype) for shape in case.shapes]

    def run(self, step: Callable[[], object], warm: int, repeats: int) -> tuple[float, float]:
        """The median seconds of a copy, and of a step."""
        copies, steps = [], []
        for _ in range(warm + repeats):
            self._turn += 1
            start = 16 * (self._turn % 128)
            pairs = [
                (gradient, pool[start : start + gradient.numel()].view_as(gradient))
                for gradient, pool in zip(self.gradients, self._pools)
            ]
            copies.append(_seconds(lambda pairs=pairs: [a.copy_(b) for a, b in pairs]))
            if self._case.used_rows < 1:
                self.gradients[0][self._unused] = 0
            steps.append(_seconds(step))
        return statistics.median(copies[warm:]), statistics.median(steps[warm:])

    def average(self, make: Callable[..., gradcomp.Method]) -> Callable[[], None]:
        method = make(min_numel=self._case.min_numel)
        transport = Replay(self._case.peers) if self._case.peers > 1 else Lone()
        return lambda: gradcomp.average_(self.gradients, method, transport)

    def cast(self) -> None:
        """What Horovod's fp16 compression does to every gradient."""
        for gradient in self.gradients:
            gradient.set_(gradient.half().to(gradient.dtype))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-reference", action="store_true", help="skip the slow plain torch")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    torch.set_num_threads(arguments.threads)

    print("| Case | Copy, ms | " + " | ".join(METHODS) + " | fp16 cast |")
    print("|---" * (len(METHODS) + 3) + "|")
    for name in arguments.cases or CASES:
        case = CASES[name]
        bench, cells = Bench(case), []
        for make in METHODS.values():
            copy, step = bench.run(bench.average(make), warm=max(5, case.peers), repeats=21)
            cells.append(f"{step / copy:.1f}")
            if not arguments.no_reference:
                with mock.patch.dict(os.environ, GRADCOMP_CPU="reference"):
                    slow_copy, step = bench.run(bench.average(make), warm=1, repeats=3)
                cells[-1] += f" ({step / slow_copy:.0f})"
        cast_copy, step = bench.run(bench.cast, warm=2, repeats=7)
        cells.append(f"{step / cast_copy:.1f}")
        print(f"| {name} | {copy * 1e3:.1f} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
